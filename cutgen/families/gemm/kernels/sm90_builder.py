"""The mainloop that CUTLASS's CollectiveBuilder makes: its rules and its template context."""

import math
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.spec import Config, Problem, Spec
from cutgen.epilogue.quantise import BLOCK
from cutgen.epilogue.steps import Amax, ScaleOut, Step, Store
from cutgen.families.base import Assessment, Supports
from cutgen.families.gemm.form import promotes, weight_format
from cutgen.families.gemm.kernels.base import SWIZZLE_BYTES, TILE_ORDERS, GemmKernel
from cutgen.families.gemm.kernels.sm90 import choices, wgmma
from cutgen.families.shared_memory import STAGES, SharedMemory, round_up

ELEMENTS = {"bf16": "cutlass::bfloat16_t", "fp16": "cutlass::half_t", "tf32": "float", "fp32": "float"}
ELEMENTS |= {"e4m3": "cutlass::float_e4m3_t", "e5m2": "cutlass::float_e5m2_t", "int8": "int8_t", "int32": "int32_t"}
_MAX_SPLITS = 128
_SCALE_LOADERS = 32  # threads
_SCHEDULE_NAMES = {"pingpong": "Pingpong", wgmma.PLAIN: ""}


def source_dtype(spec: Spec) -> str | None:
    """Returns the type of the first M x N input, which is loaded as CUTLASS's C."""
    return next((item.dtype for item in spec.inputs if item.shape == "mn"), None)


def row_major_output(spec: Spec, config: Config) -> bool:
    return (spec.layout[2] == "r") != config.swap


def _widest_swizzle(line_bytes: int) -> int:
    return math.gcd(line_bytes, 128)


def _auto_epilogue_tile(spec: Spec, config: Config) -> tuple[int, int]:
    (m, n, _), groups = config.tile, wgmma.sharing_groups(config)
    widest = 64 if groups == 1 and DTYPES[spec.out_dtype].size == 1 and n % 64 == 0 else 32
    return min(m, wgmma.MMA_ROWS * groups), math.gcd(n, min(n, widest))


def epilogue_tile(spec: Spec, config: Config) -> tuple[int, int]:
    """Returns CUTLASS's choice, or else whole 128-byte lines where the stages leave room. Those halve the barriers."""
    rows, _ = auto = _auto_epilogue_tile(spec, config)
    wide = rows, wgmma.LINE_BYTES // 2
    suits = DTYPES[spec.out_dtype].size == 2 and not source_dtype(spec) and config.tile[1] % wide[1] == 0
    fits = suits and _laid_out(spec, config, config.stages, wide).total <= HOPPER.smem_per_block
    return wide if fits else auto


def vector_bytes(spec: Spec, config: Config, rows: int) -> int:
    """Returns the bytes of the epilogue's row and column vectors, as fp32. An empty struct still takes some."""
    lengths = dict(zip("nm" if config.swap else "mn", (rows, config.tile[1]), strict=True))
    return max(16, 4 * sum(lengths.get(item.shape, 0) for item in spec.inputs))


def _scale_rows(spec: Spec, config: Config) -> list[tuple[int, bool]]:
    """Returns the rows that share a block scale, and whether any are given, for each of the tile's operands."""
    given = weight_format(spec).block_scales
    sides = list(zip((1, BLOCK), given, strict=True))[:: -1 if config.swap else 1] if any(given) else []
    return [(rows if own else whole, own) for (rows, own), whole in zip(sides, config.tile, strict=False)]


def _laid_out(spec: Spec, config: Config, stages: int, subtile: tuple[int, int]) -> SharedMemory:
    """Returns CUTLASS's SharedStorage: barriers, the epilogue's buffers and vectors, then the stages.

    In the plain schedule the stages come first, and the epilogue reuses them.
    """
    (m, n, _), (rows, cols), source = config.tile, subtile, source_dtype(spec)
    out_size, source_size = DTYPES[spec.out_dtype].size, DTYPES[source].size if source else 0
    subtiles = m // rows * (n // cols)
    out_stages, source_stages = min(subtiles, 2), min(subtiles, 4)
    alignment = 8 * _widest_swizzle(max(out_size, source_size) * (cols if row_major_output(spec, config) else rows))
    if source_size == out_size:  # it is loaded into the output's buffers
        out_stages = source_stages = max(source_stages, out_stages + 1)
        source_size = 0
    memory, stage_bytes = SharedMemory(), stages * wgmma.stage_bytes(spec, config)
    if config.schedule != wgmma.PLAIN:
        # Besides the stages' barriers: those that order the loads and the consumers, and the scheduler's empty struct.
        memory.add("barriers", wgmma.BARRIER_BYTES * (stages + source_stages + 4 // wgmma.sharing_groups(config)))
    memory.add("source", rows * cols * source_size * source_stages, alignment)
    memory.add("out", rows * cols * out_size * out_stages)
    memory.add("vectors", vector_bytes(spec, config, m))
    if config.schedule == wgmma.PLAIN:
        memory.overlay(STAGES, stage_bytes).add("barriers", wgmma.BARRIER_BYTES * (stages + source_stages), alignment)
    else:
        memory.add(STAGES, stage_bytes, alignment)
    if scales := [
        4 * stages * (own // rows) for own, (rows, _) in zip((m, n), _scale_rows(spec, config), strict=False)
    ]:
        memory.add("block scales", sum(round_up(own, wgmma.LINE_BYTES) for own in scales))
    return memory.add("end", 0, alignment)


def _shared_memory(spec: Spec, config: Config, stages: int) -> SharedMemory:
    return _laid_out(spec, config, stages, epilogue_tile(spec, replace(config, stages=stages)))


def _check_fp8(assessment: Assessment, spec: Spec, config: Config) -> None:
    """Applies the rules of CUTLASS's two mainloops that promote their accumulators."""
    scales, depth = _scale_rows(spec, config), config.tile[2]
    if scales or config.schedule == "stream-k":
        what = "block scales" if scales else "stream-K with promoted FP8"
        assessment.require(depth == BLOCK, "tile-k", f"the builder's tile K is {BLOCK} for {what}.", "tile")
    message = f"the builder promotes FP8 after every {BLOCK} of K, so tile K is 32, 64 or {BLOCK}."
    assessment.require(BLOCK % depth == 0, "tile-k", f"{message} --accumulate fast takes others.", "tile")
    if not scales:
        return
    message = f"CUTLASS's block-scaled mainloop has no {wgmma.PLAIN} schedule. Use pingpong."
    assessment.require(config.schedule != wgmma.PLAIN, "schedule", message, "schedule")
    message = "the builder's block-scaled mainloop picks its own swizzle. Drop --smem-swizzle."
    assessment.require(config.smem_swizzle == "auto", "smem-swizzle", message, "smem_swizzle")
    for axis, size, (rows, given) in zip("MN", config.tile, scales, strict=False):
        if given and (rows > 1 or size > _SCALE_LOADERS):
            wgmma.check_multiple(assessment, axis, size, max(rows, _SCALE_LOADERS), "for the builder's block scales")


def _swizzle(spec: Spec, config: Config, operand: wgmma.Operand) -> int:
    line = config.tile[2] if operand.k_major else operand.rows
    return SWIZZLE_BYTES.get(config.smem_swizzle, _widest_swizzle(line * DTYPES[spec.dtype].size))


def _fills_swizzle(spec: Spec, config: Config, operand: wgmma.Operand) -> bool:
    """Returns whether a stage holds whole periods of the swizzle, as CuTe counts them.

    If not, slicing a stage out either fails to compile or drops part of the swizzle from the tensor map. The second
    compiles cleanly and gives wrong results.
    """
    size, swizzle = DTYPES[spec.dtype].size, _swizzle(spec, config, operand)
    if not operand.k_major or swizzle == SWIZZLE_BYTES["none"]:
        return True
    period, slabs = 8 * size, config.tile[2] * size // swizzle
    return operand.rows % period == 0 or (period % operand.rows == 0 and operand.rows * slabs % period == 0)


def _check_operand(assessment: Assessment, spec: Spec, config: Config, operand: wgmma.Operand) -> None:
    size, depth, swizzle = DTYPES[spec.dtype].size, config.tile[2], _swizzle(spec, config, operand)
    axis, line = ("K", depth) if operand.k_major else (operand.axis, operand.rows)
    if line * size % swizzle:
        message = f"a {swizzle}-byte swizzle needs tile {axis}, which is {line}, to be a multiple of {swizzle // size}."
        assessment.refuse("smem-swizzle", message, "smem_swizzle", "tile")
        return
    if not _fills_swizzle(spec, config, operand):
        rule = f"the builder's swizzled {spec.dtype} layouts need a multiple of {8 * size}"
        message = f"tile {operand.axis} is {operand.rows}, but {rule}; --mainloop cute takes any multiple of 8."
        assessment.refuse(f"tile-{operand.axis.lower()}", message, "tile", "mainloop")
    # A cluster's blocks split a TMA box along its outer axis, and each part must start on a 128-byte boundary.
    outer_axis, length = (operand.axis, operand.rows) if operand.k_major else ("K", depth)
    wgmma.check_multicast(assessment, operand, outer_axis, length, 128 // swizzle)


def builder_context(spec: Spec, config: Config, first: wgmma.Operand, second: wgmma.Operand) -> dict[str, Any]:
    """Returns the element types and layouts that CollectiveBuilder takes on every chip."""
    row_major, source = (first.k_major, not second.k_major, row_major_output(spec, config)), source_dtype(spec)
    return {
        "elements": [ELEMENTS[spec.dtype], ELEMENTS[spec.b_dtype]][:: -1 if config.swap else 1],
        "element_c": ELEMENTS[source] if source else "void",
        "element_d": ELEMENTS[spec.out_dtype],
        "cutlass_layouts": ["RowMajor" if rows else "ColumnMajor" for rows in row_major],
    }


class Builder(GemmKernel):
    """A kernel that CollectiveBuilder makes, whose planner also needs CUTLASS's templates."""

    MAINLOOP = "builder"
    PLANNER_NEEDS_NVCC = True
    COMPILE_BYTES, COMPILE_SECONDS = 4 << 30, 55


class Sm90Builder(Builder, choices.Sm90Kernel):
    TEMPLATE = "gemm/sm90_builder.cu.j2"
    HAS_BLOCK_SCALES = True

    shared_memory = staticmethod(_shared_memory)

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in ("bf16", "fp16", "tf32", *LARGEST)

    def runs(self, step: Step) -> bool:
        return type(step) in (Amax, Store) or (isinstance(step, ScaleOut) and step.scaling == "tensor")

    def lacking(self, spec: Spec) -> dict[str, tuple[str, str]]:
        needs = super().lacking(spec)
        return needs | {ScaleOut.RULE: ("1x128 output scales", "scale_out")} if ScaleOut.RULE in needs else needs

    def splits(self, spec: Spec, config: Config, problem: Problem) -> list[int | None]:
        return [None, *choices.useful_splits(config, problem)[:3]]

    def supports(self, spec: Spec, config: Config) -> Supports:
        if config.schedule == "stream-k":
            return {**TILE_ORDERS, "split_k": list(range(1, _MAX_SPLITS + 1)), "pdl": [False]}
        orders: Supports = {"raster": ["m"], "swizzle": [1]} if config.schedule == wgmma.PLAIN else TILE_ORDERS
        return {**orders, "split_k": [1], "pdl": [False, True]}

    def check_config(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        m, n, k = config.tile
        assessment.require(not spec.gated, "gated", "the builder cannot gate; use --mainloop cute.", "mainloop")
        if spec.batch_invariant and config.schedule == "stream-k":
            message = "stream-K cuts K differently for every M, so it cannot be batch-invariant."
            assessment.refuse("batch-invariant", message, "schedule")
        rows = wgmma.MMA_ROWS * wgmma.sharing_groups(config)
        wgmma.check_multiple(assessment, "M", m, rows, f"for the {config.schedule} schedule", "schedule")
        wgmma.check_multiple(assessment, "N", n, 8, "for wgmma")
        wgmma.check_multiple(assessment, "K", k, 32 // DTYPES[spec.dtype].size, f"for wgmma on {spec.dtype}")
        if spec.out_dtype in LARGEST and row_major_output(spec, config):
            wgmma.check_multiple(assessment, "N", n, 16, "for an 8-bit output")
        if promotes(spec):
            _check_fp8(assessment, spec, config)
        wgmma.check_cluster(assessment, config)
        if assessment.problems:
            return
        for operand in wgmma.operands(spec, config):
            _check_operand(assessment, spec, config, operand)
        self.check_stages(spec, config, assessment)
        accumulators = wgmma.accumulators(config) * (2 if promotes(spec) else 1) // (1 + (spec.accumulate == "fp16"))
        room = wgmma.PROMOTED_ROOM if promotes(spec) else wgmma.MOST_ACCUMULATORS
        wgmma.check_registers(assessment, config, accumulators, room)

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        first, second = wgmma.operands(spec, config)
        stream_k = config.schedule == "stream-k"
        scales, subtile = _scale_rows(spec, config), epilogue_tile(spec, config)
        atom = "INTER" if config.smem_swizzle == "none" else f"SW{config.smem_swizzle}"
        atoms = [f"Layout_{'K' if operand.k_major else 'MN'}_{atom}_Atom" for operand in (first, second)]
        fp8 = "FP8Blockwise" if scales else "FP8FastAccum" if spec.accumulate == "fast" else ""
        return builder_context(spec, config, first, second) | {
            # CUTLASS's stream-K scheduler does not compile with dependent launch.
            "macros": wgmma.macros(config.tile[1]) + ([] if stream_k else ["CUTLASS_ENABLE_GDC_FOR_SM90"]),
            "element_sum": ELEMENTS.get(spec.accumulate, "float"),
            "kernel_schedule": f"KernelTmaWarpSpecialized{_SCHEDULE_NAMES.get(config.schedule, 'Cooperative')}{fp8}",
            "epilogue_schedule": "TmaWarpSpecialized" + ("Cooperative" if wgmma.sharing_groups(config) == 2 else ""),
            "epilogue_tile": subtile if subtile != _auto_epilogue_tile(spec, config) else None,
            "overlays": config.schedule == wgmma.PLAIN,
            "scales": [{"rows": rows, "given": given} for rows, given in scales],
            "scheduler": "StreamKScheduler" if stream_k else "PersistentScheduler",
            "smem_atoms": None if config.smem_swizzle == "auto" else atoms,
        }
