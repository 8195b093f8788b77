"""The mainloop that CUTLASS's CollectiveBuilder makes: its rules and its template context."""

import math
from collections.abc import Iterator
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Spec
from cutgen.families.base import Assessment, Supports
from cutgen.families.gemm.kernels.base import TILE_ORDERS, GemmKernel
from cutgen.families.gemm.kernels.sm90 import choices, cost, wgmma
from cutgen.families.shared_memory import STAGES, SharedMemory

ELEMENTS = {"bf16": "cutlass::bfloat16_t", "fp16": "cutlass::half_t", "tf32": "float", "fp32": "float"}
ELEMENTS |= {"e4m3": "cutlass::float_e4m3_t", "e5m2": "cutlass::float_e5m2_t"}
_SWIZZLE_BYTES = {"128": 128, "64": 64, "32": 32, "none": 16}


def source_dtype(spec: Spec) -> str | None:
    """The first M x N input is loaded as CUTLASS's C."""
    return next((item.dtype for item in spec.inputs if item.shape == "mn"), None)


def row_major_output(spec: Spec, config: Config) -> bool:
    return (spec.layout[2] == "r") != config.swap


def _widest_swizzle(line_bytes: int) -> int:
    return math.gcd(line_bytes, 128)


def epilogue_tile(config: Config) -> tuple[int, int]:
    m, n, _ = config.tile
    return min(m, 64 if config.schedule == "pingpong" else 128), math.gcd(n, min(n, 32))


def vector_bytes(spec: Spec, config: Config, rows: int) -> int:
    """Returns the bytes of the epilogue's row and column vectors, as fp32. An empty struct still takes some."""
    lengths = dict(zip("nm" if config.swap else "mn", (rows, config.tile[1]), strict=True))
    return max(16, 4 * sum(lengths.get(item.shape, 0) for item in spec.inputs))


def _shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    """Returns CUTLASS's SharedStorage: barriers, the epilogue's buffers and vectors, then the stages."""
    (m, n, _), (rows, cols), source = config.tile, epilogue_tile(config), source_dtype(spec)
    out_size, source_size = DTYPES[spec.out_dtype].size, DTYPES[source].size if source else 0
    subtiles = m // rows * (n // cols)
    out_stages, source_stages = min(subtiles, 2), min(subtiles, 4)
    alignment = 8 * _widest_swizzle(max(out_size, source_size) * (cols if row_major_output(spec, config) else rows))
    if source_size == out_size:  # it is loaded into the output's buffers
        out_stages = source_stages = max(source_stages, out_stages + 1)
        source_size = 0
    # Besides the stages' barriers: those that order the loads and pingpong's turns, and the scheduler's empty struct.
    barriers = stages + source_stages + (4 if config.schedule == "pingpong" else 2)
    memory = SharedMemory().add("barriers", wgmma.BARRIER_BYTES * barriers)
    memory.add("source", rows * cols * source_size * source_stages, alignment).add(
        "out", rows * cols * out_size * out_stages
    )
    memory.add("vectors", vector_bytes(spec, config, m))
    return memory.add(STAGES, stages * wgmma.stage_bytes(spec, config), alignment).add("end", 0, alignment)


def _swizzle(spec: Spec, config: Config, operand: wgmma.Operand) -> int:
    line = config.tile[2] if operand.k_major else operand.rows
    return _SWIZZLE_BYTES.get(config.smem_swizzle, _widest_swizzle(line * DTYPES[spec.dtype].size))


def _fills_swizzle(spec: Spec, config: Config, operand: wgmma.Operand) -> bool:
    """Whether a stage holds whole periods of the swizzle, as CuTe counts them.

    If not, slicing a stage out either fails to compile or drops part of the swizzle from the tensor map. The second
    compiles cleanly and gives wrong results.
    """
    size, swizzle = DTYPES[spec.dtype].size, _swizzle(spec, config, operand)
    if not operand.k_major or swizzle == _SWIZZLE_BYTES["none"]:
        return True
    period, slabs = 8 * size, config.tile[2] * size // swizzle
    return operand.rows % period == 0 or (period % operand.rows == 0 and operand.rows * slabs % period == 0)


def _check_operand(found: Assessment, spec: Spec, config: Config, operand: wgmma.Operand) -> None:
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
    wgmma.check_multicast(
        found, operand, *((operand.axis, operand.rows) if operand.k_major else ("K", depth)), 128 // swizzle
    )


class Builder(GemmKernel):
    """A kernel that CollectiveBuilder makes, whose planner also needs CUTLASS's templates."""

    MAINLOOP = "builder"
    PLANNER_NEEDS_NVCC = True
    COMPILE_BYTES, COMPILE_SECONDS = 4 << 30, 55


class Sm90Builder(Builder):
    TEMPLATE = "gemm/sm90_builder.cu.j2"
    LAUNCH_LIMITS = choices.LAUNCH_LIMITS

    shared_memory = staticmethod(_shared_memory)
    suits = staticmethod(choices.suits)
    estimate = staticmethod(cost.estimate)

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in ("bf16", "fp16", "tf32")

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return choices.candidates(self.MAINLOOP, self.most_stages, spec, given, problem)

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return choices.sweep_candidates(self.MAINLOOP, self.most_stages, spec, given)

    def splits(self, spec: Spec, config: Config, problem: Problem) -> list[int | None]:
        return [None, *choices.useful_splits(config, problem)[:3]]

    def supports(self, spec: Spec, config: Config) -> Supports:
        stream_k = config.schedule == "stream-k"
        return {
            **TILE_ORDERS,
            "split_k": list(range(1, 129)) if stream_k else [1],
            "pdl": [False] if stream_k else [False, True],
        }

    def _check(self, spec: Spec, config: Config, found: Assessment) -> None:
        m, n, k = config.tile
        pingpong = config.schedule == "pingpong"
        found.require(not spec.gated, "gated", "the builder cannot gate; use --mainloop cute.", "mainloop")
        found.require(
            not (spec.batch_invariant and config.schedule == "stream-k"),
            "batch-invariant",
            "stream-K cuts K differently for every M, so it cannot be batch-invariant.",
            "schedule",
        )
        rows = wgmma.MMA_ROWS * (1 if pingpong else 2)
        wgmma.check_multiple(found, "M", m, rows, f"for the {config.schedule} schedule", "schedule")
        wgmma.check_multiple(found, "N", n, 8, "for wgmma")
        wgmma.check_multiple(found, "K", k, 32 // DTYPES[spec.dtype].size, f"for wgmma on {spec.dtype}")
        wgmma.check_cluster(found, config)
        if found.problems:
            return
        for operand in wgmma.operands(spec, config):
            _check_operand(found, spec, config, operand)
        self.check_stages(spec, config, found)
        accumulators = m * n // (2 * rows) * DTYPES[spec.accumulate].size // 4
        wgmma.check_registers(found, config, accumulators, 208)

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        self._check(spec, config, found)
        wgmma.check_no_warp_tile(found, config)
        wgmma.check_transposes(found, spec)

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        first, second = wgmma.operands(spec, config)
        row_major = (first.k_major, not second.k_major, row_major_output(spec, config))
        pingpong, stream_k = config.schedule == "pingpong", config.schedule == "stream-k"
        atom = "INTER" if config.smem_swizzle == "none" else f"SW{config.smem_swizzle}"
        atoms = [f"Layout_{'K' if operand.k_major else 'MN'}_{atom}_Atom" for operand in (first, second)]
        source = source_dtype(spec)
        return {
            # CUTLASS's stream-K scheduler does not compile with dependent launch.
            "macros": wgmma.macros(config) + ([] if stream_k else ["CUTLASS_ENABLE_GDC_FOR_SM90"]),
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
