"""The mainloop that CUTLASS's CollectiveBuilder makes: its rules and its template context."""

import math
from collections.abc import Iterator
from typing import Any

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case
from cutgen.families.gemm import cost, hopper, hopper_choices
from cutgen.families.gemm.stages import check_stages, most_stages, stage_bytes

NAME = "builder"
TEMPLATE = "gemm/builder.cu.j2"
PLANNER_NEEDS_NVCC = True
COMPILE_BYTES = 4 << 30
COMPILE_SECONDS = 55
LAUNCH_LIMITS = hopper_choices.LAUNCH_LIMITS

serves, suits, estimate = hopper.serves, hopper_choices.suits, cost.estimate

ELEMENTS = {"bf16": "cutlass::bfloat16_t", "fp16": "cutlass::half_t", "tf32": "float", "fp32": "float"}
ELEMENTS |= {"e4m3": "cutlass::float_e4m3_t", "e5m2": "cutlass::float_e5m2_t"}
_SWIZZLE_BYTES = {"128": 128, "64": 64, "32": 32, "none": 16}


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def source_dtype(spec: Spec) -> str | None:
    """The first M x N input is loaded as CUTLASS's C."""
    return next((item.dtype for item in spec.inputs if item.shape == "mn"), None)


def row_major_output(spec: Spec, config: Config) -> bool:
    return (spec.layout[2] == "r") != config.swap


def _widest_swizzle(line_bytes: int) -> int:
    return math.gcd(line_bytes, 128)


def smem_bytes(spec: Spec, config: Config, stages: int) -> int:
    """The size of CUTLASS's SharedStorage: barriers, the epilogue's buffers and vectors, then the stages."""
    m, n, _ = config.tile
    pingpong = config.schedule == "pingpong"
    rows, cols = min(m, 64 if pingpong else 128), math.gcd(n, min(n, 32))
    subtiles = m // rows * (n // cols)
    out, source = DTYPES[spec.out_dtype].size, source_dtype(spec)
    out_stages, source_stages = min(subtiles, 2), min(subtiles, 4)
    if source is None:
        buffers = out * out_stages
    elif DTYPES[source].size == out:
        source_stages = max(source_stages, out_stages + 1)
        buffers = out * source_stages
    else:
        buffers = out * out_stages + DTYPES[source].size * source_stages

    lengths = dict(zip("nm" if config.swap else "mn", (m, n), strict=True))
    vectors = max(16, 4 * sum(lengths.get(item.shape, 0) for item in spec.inputs))
    widest = max(out, DTYPES[source].size if source else 0)
    alignment = 8 * _widest_swizzle(widest * (cols if row_major_output(spec, config) else rows))
    barriers = hopper.BARRIER_BYTES * (stages + source_stages + 2 + 2 * pingpong)
    epilogue = _round_up(rows * cols * buffers + vectors, alignment)
    return _round_up(_round_up(barriers, alignment) + epilogue + stages * stage_bytes(spec, config), alignment)


def auto_stages(spec: Spec, config: Config) -> int:
    return most_stages(lambda stages: smem_bytes(spec, config, stages), HOPPER.smem_per_block)


def candidates(spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
    return hopper_choices.candidates(NAME, auto_stages, spec, given, problem)


def searched(spec: Spec, given: Options) -> Iterator[Config]:
    return hopper_choices.searched(NAME, auto_stages, spec, given)


def splits(spec: Spec, config: Config, problem: Problem) -> list[int | None]:
    return [None, *hopper_choices.useful_splits(config, problem)[:3]]


def supports(spec: Spec, config: Config) -> dict[str, list[Any]]:
    stream_k = config.schedule == "stream-k"
    return {
        "raster": ["m", "n"],
        "swizzle": [1, 2, 4, 8],
        "split_k": list(range(1, 129)) if stream_k else [1],
        "pdl": [False] if stream_k else [False, True],
    }


def _swizzle(spec: Spec, config: Config, operand: hopper.Operand) -> int:
    line = config.tile[2] if operand.k_major else operand.rows
    return _SWIZZLE_BYTES.get(config.smem_swizzle, _widest_swizzle(line * DTYPES[spec.dtype].size))


def _fills_swizzle(spec: Spec, config: Config, operand: hopper.Operand) -> bool:
    """Whether a stage holds whole periods of the swizzle, as CuTe counts them.

    If not, slicing a stage out either fails to compile or drops part of the swizzle from the tensor map. The second
    compiles cleanly and gives wrong results.
    """
    size, swizzle = DTYPES[spec.dtype].size, _swizzle(spec, config, operand)
    if not operand.k_major or swizzle == _SWIZZLE_BYTES["none"]:
        return True
    period, slabs = 8 * size, config.tile[2] * size // swizzle
    return operand.rows % period == 0 or (period % operand.rows == 0 and operand.rows * slabs % period == 0)


def _check_operand(found: Assessment, spec: Spec, config: Config, operand: hopper.Operand) -> None:
    size, depth, swizzle = DTYPES[spec.dtype].size, config.tile[2], _swizzle(spec, config, operand)
    axis, line = ("K", depth) if operand.k_major else (operand.axis, operand.rows)
    if not found.require(
        line * size % swizzle == 0,
        "smem-swizzle",
        f"a {swizzle}-byte swizzle needs tile {axis}, which is {line}, to be a multiple of {swizzle // size}.",
        "smem_swizzle",
        "tile",
    ):
        return
    found.require(
        _fills_swizzle(spec, config, operand),
        f"tile-{operand.axis.lower()}",
        f"tile {operand.axis} is {operand.rows}, but the builder's swizzled {spec.dtype} layouts need a multiple of "
        f"{8 * size}; --mainloop cute takes any multiple of 8.",
        "tile",
        "mainloop",
    )
    # Sharers split a TMA box along its outer axis, and each part must start on a 128-byte boundary.
    hopper.check_multicast(
        found, operand, *((operand.axis, operand.rows) if operand.k_major else ("K", depth)), 128 // swizzle
    )


def _check(spec: Spec, config: Config, found: Assessment) -> None:
    m, n, k = config.tile
    pingpong = config.schedule == "pingpong"
    found.require(not spec.gated, "gated", "the builder cannot gate; use --mainloop cute.", "mainloop")
    found.require(
        not (spec.batch_invariant and config.schedule == "stream-k"),
        "batch-invariant",
        "stream-K cuts K differently for every M, so it cannot be batch-invariant.",
        "schedule",
    )
    rows = hopper.MMA_ROWS * (1 if pingpong else 2)
    hopper.check_multiple(found, "M", m, rows, f"for the {config.schedule} schedule", "schedule")
    hopper.check_multiple(found, "N", n, 8, "for wgmma")
    hopper.check_multiple(found, "K", k, 32 // DTYPES[spec.dtype].size, f"for wgmma on {spec.dtype}")
    hopper.check_cluster(found, config)
    if found.problems:
        return
    for operand in hopper.operands(spec, config):
        _check_operand(found, spec, config, operand)
    check_stages(found, config, lambda stages: smem_bytes(spec, config, stages))
    accumulators = m * n // (2 * rows) * DTYPES[spec.accumulate].size // 4
    hopper.check_registers(found, config, accumulators, 208)


def assess(spec: Spec, config: Config, found: Assessment) -> None:
    _check(spec, config, found)
    hopper.check_no_warp_tile(found, config)
    hopper.check_transposes(found, spec)


def cases(recipe: Recipe) -> list[Case]:
    return []


def context(spec: Spec, config: Config) -> dict[str, Any]:
    first, second = hopper.operands(spec, config)
    row_major = (first.k_major, not second.k_major, row_major_output(spec, config))
    pingpong, stream_k = config.schedule == "pingpong", config.schedule == "stream-k"
    atom = "INTER" if config.smem_swizzle == "none" else f"SW{config.smem_swizzle}"
    atoms = [f"Layout_{'K' if operand.k_major else 'MN'}_{atom}_Atom" for operand in (first, second)]
    source = source_dtype(spec)
    return {
        # CUTLASS's stream-K scheduler does not compile with dependent launch.
        "macros": hopper.macros(config) + ([] if stream_k else ["CUTLASS_ENABLE_GDC_FOR_SM90"]),
        "element": ELEMENTS[spec.dtype],
        "element_sum": ELEMENTS[spec.accumulate],
        "element_c": ELEMENTS[source] if source else "void",
        "element_d": ELEMENTS[spec.out_dtype],
        "cutlass_layouts": ["RowMajor" if rows else "ColumnMajor" for rows in row_major],
        "kernel_schedule": "KernelTmaWarpSpecialized" + ("Pingpong" if pingpong else "Cooperative"),
        "epilogue_schedule": "TmaWarpSpecialized" + ("" if pingpong else "Cooperative"),
        "scheduler": "StreamKScheduler" if stream_k else "PersistentScheduler",
        "smem_atoms": None if config.smem_swizzle == "auto" else atoms,
    }
