"""CollectiveBuilder's tcgen05 mainloop for sm_100a: its choices, rules, cost and template context.

As in CUTLASS, the tile is that of one instruction. In a cluster with an even M side, two SMs share it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from cutgen.core.arch import BLACKWELL, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case, Supports
from cutgen.families.gemm.kernels.base import TILE_ORDERS
from cutgen.families.gemm.kernels.cost import epilogue_work, sizes_of, together
from cutgen.families.gemm.kernels.sm90 import choices, wgmma
from cutgen.families.gemm.kernels.sm90_builder import (
    Builder,
    builder_context,
    row_major_output,
    source_dtype,
    vector_bytes,
)
from cutgen.families.shared_memory import STAGES, SharedMemory

_WIDTHS = (16, 32, 64, 128, 192, 256)  # those that the builder's epilogue cuts evenly
_TENSOR_MEMORY_WORDS = 128 * 512  # its lanes by its columns, each one fp32 accumulator
# From the data sheet and Hopper's figures; none is measured.
_SMEM_BYTES, _L2_BYTES, _LATENCY, _LAUNCH = 128, 72, 1400, 4000

# Swap, tile M and N, tile K in 128-byte lines, and cluster.
_SEEDS = (
    *((False, 256, n, 1, cluster) for n in (256, 128, 192) for cluster in ((2, 1), (2, 2))),
    *((False, 128, n, 1, cluster) for n in (256, 128, 64) for cluster in ((1, 1), (2, 1))),
    *((False, 64, n, 2, (1, 1)) for n in (128, 64)),
    *((True, m, n, 2, (1, 1)) for m in (64, 128) for n in (16, 32, 64)),
)


def needs_mma_sync(spec: Spec, given: Options) -> bool:
    """Returns whether a request needs mma.sync. A mistake in the tile is refused, and not run far slower."""
    return (
        spec.accumulate != "fp32" or given.get("split_k", 1) > 1 or bool(given.keys() & {"warp_tile", "smem_swizzle"})
    )


def sms_per_tile(config: Config) -> int:
    return 2 if config.cluster[0] % 2 == 0 and config.tile[0] > 64 else 1


def operands(spec: Spec, config: Config) -> tuple[wgmma.Operand, wgmma.Operand]:
    """Returns the two operands as one SM sees them: half of each, in a pair. tcgen05 reads either layout."""
    majors = [("A", spec.layout[0] == "r"), ("B", spec.layout[1] == "c")][:: -1 if config.swap else 1]
    (m, n, _), (down, across), pair = config.tile, config.cluster, sms_per_tile(config)
    return (
        wgmma.Operand(majors[0][0], "M", m // pair, majors[0][1], across),
        wgmma.Operand(majors[1][0], "N", n // pair, majors[1][1], down // pair),
    )


def _stage_bytes(spec: Spec, config: Config) -> int:
    return sum(operand.rows for operand in operands(spec, config)) * config.tile[2] * DTYPES[spec.dtype].size


def _has_tile(assessment: Assessment, spec: Spec, config: Config) -> bool:
    m, n, k = config.tile
    message = f"tile M is {m}, but tcgen05 takes 64 or 128 on one SM, and 128 or 256 on two, as with --cluster 2x1."
    blamed = ("cluster", "tile") if m == 256 else ("tile",)
    assessment.require(m in (64, 128, 128 * sms_per_tile(config)), "tile-m", message, *blamed)
    message = f"tile N is {n}, but must be one of {', '.join(map(str, _WIDTHS))} on {config.arch}."
    assessment.require(n in _WIDTHS, "tile-n", message, "tile")
    wgmma.check_multiple(assessment, "K", k, 64 // DTYPES[spec.dtype].size, f"for {spec.dtype} on {config.arch}")
    wgmma.check_cluster(assessment, config)
    return not assessment.problems


def _check_operand(assessment: Assessment, spec: Spec, config: Config, operand: wgmma.Operand) -> None:
    """Refuses tiles that hold less than a period of the swizzle, which on Hopper can give wrong results."""
    size = DTYPES[spec.dtype].size
    unit = 32 if size == 4 else 16 if operand.k_major else 64 // size
    reason = f"for this layout of {spec.dtype}" + (" on two SMs" if sms_per_tile(config) == 2 else "")
    if wgmma.check_multiple(
        assessment, operand.axis, operand.rows * sms_per_tile(config), unit * sms_per_tile(config), reason, "cluster"
    ):
        axis, length = (operand.axis, operand.rows) if operand.k_major else ("K", config.tile[2])
        wgmma.check_multicast(assessment, operand, axis, length, 8)


class Sm100Tcgen05(Builder):
    TEMPLATE = "gemm/sm100_tcgen05.cu.j2"
    LAUNCH_LIMITS: ClassVar = {"split_k": "the builder does not split K on sm_100a; --mainloop cute does"}

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == BLACKWELL and dtype in ("bf16", "fp16", "tf32", "e4m3", "e5m2")

    def shared_memory(self, spec: Spec, config: Config, stages: int) -> SharedMemory:
        """Returns CUTLASS's SharedStorage: barriers, the epilogue's buffers and vectors, then the stages."""
        rows, n, source = config.tile[0] // sms_per_tile(config), config.tile[1], source_dtype(spec)
        widest = max(DTYPES[spec.out_dtype].size, DTYPES[source].size if source else 0)
        if not source:
            cols = min(n, 4096 // rows)
        elif widest == 4:
            cols = min(n, 16 if rows > 64 and n <= 128 else 32)
        else:
            cols = min(n, 32 if n <= 128 else 64)
        out_stages = min(n // cols, 2)
        source_stages = max(min(n // cols, 4), out_stages + 1 if source else 0)
        buffers = rows * cols * widest * (source_stages if source else out_stages)

        if row_major_output(spec, config):
            # A pair's 64-row halves lie side by side in tensor memory, which halves a buffer's lines.
            alignment = 8 * math.gcd(widest * (cols // 2 if (rows, sms_per_tile(config)) == (64, 2) else cols), 128)
        else:  # the swizzle of transposed 32-bit elements repeats after 4 lines, not 8
            alignment = 128 * (4 if {spec.out_dtype, source or "fp32"} == {"fp32"} else 8)
        accumulator_stages = min(_TENSOR_MEMORY_WORDS // (rows * n), 4)
        barriers = wgmma.BARRIER_BYTES * (stages + source_stages + accumulator_stages + 9)
        memory = SharedMemory().add("barriers", barriers)
        memory.add("epilogue", buffers + vector_bytes(spec, config, rows), alignment)
        return memory.add(STAGES, stages * _stage_bytes(spec, config), alignment).add("end", 0, alignment)

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        line, small = 128 // DTYPES[spec.dtype].size, problem and problem["m"] <= choices.SWAP_UP_TO_M
        swaps = [given["swap"]] if "swap" in given else [False, True] if small else [False]
        fixed = {"mainloop": self.MAINLOOP, "schedule": "cooperative", "stages": 2}
        seeds = (
            Config.of(given, swap=swap, tile=(m, n, lines * line), cluster=cluster, **fixed)
            for swap, m, n, lines, cluster in _SEEDS
            if swap in swaps
        )
        for config in dict.fromkeys(seeds):
            # A given tile of 256 rows needs a pair, which the swapped seeds lack.
            if config.tile[0] > 128 and config.cluster[0] == 1 and "cluster" not in given:
                config = replace(config, cluster=(2, 1))
            if "stages" not in given and _has_tile(Assessment(), spec, config):
                config = replace(config, stages=max(self.most_stages(spec, config), 2))
            yield config

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        for swap in [given["swap"]] if "swap" in given else (False, True):
            yield from self.candidates(spec, {**given, "swap": swap}, None)

    def suits(self, config: Config, problem: Problem) -> bool:
        return choices.suits(config, problem) and (config.swap or config.tile[0] < 2 * max(problem["m"], 64))

    def supports(self, spec: Spec, config: Config) -> Supports:
        return {**TILE_ORDERS, "split_k": [1], "pdl": [False, True]}

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        for holds, rule, what, option in (
            (not spec.gated, "gated", "cannot gate", "activation"),
            (spec.accumulate == "fp32", "accumulate", "accumulates only in fp32", "accumulate"),
            (config.schedule == "cooperative", "schedule", "has only the cooperative schedule", "schedule"),
            (config.smem_swizzle == "auto", "smem-swizzle", "picks its own swizzle", "smem_swizzle"),
            (not config.warp_tile, "warp-tile", "has no warp tile", "warp_tile"),
        ):
            assessment.require(holds, rule, f"on {config.arch} the builder {what}.", "mainloop", option)
        if _has_tile(assessment, spec, config):
            for operand in operands(spec, config):
                _check_operand(assessment, spec, config, operand)
        if not assessment.problems:
            self.check_stages(spec, config, assessment)

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        m, n, k, batch = sizes_of(problem)
        size, (_, tile_n, tile_k), (down, across) = DTYPES[spec.dtype].size, config.tile, config.cluster
        first, second = operands(spec, config)
        rows, cols = (n, m) if config.swap else (m, n)
        blocks = math.ceil(rows / first.rows / down) * math.ceil(cols / tile_n / across) * down * across * batch
        usable = BLACKWELL.typical_sms * (0.85 if down * across > 2 else 1)  # a cluster stays within one GPC
        depth = tile_k * size
        stage = together(
            6,
            (128 if sms_per_tile(config) == 1 else first.rows) * tile_n * depth / 2 / BLACKWELL.tensor_products,
            (first.rows + second.rows) * depth / _SMEM_BYTES,
            (first.rows / first.sharers + second.rows / second.sharers) * depth / _L2_BYTES,
            _LATENCY / (config.stages - 1),
        )
        instructions, matrices = epilogue_work(spec)
        epilogue = first.rows * tile_n * (4 + instructions + 8 * matrices) / 128  # it overlaps the next tile
        busy = math.ceil(blocks / usable) * together(6, math.ceil(k / tile_k) * stage, epilogue) + epilogue
        dram = (m * k + n * k + m * n) * batch * size * BLACKWELL.clock / BLACKWELL.bytes_per_second
        return (together(3, busy * (1.02 if launch.raster else 1), dram) + _LAUNCH) / BLACKWELL.clock

    def cases(self, recipe: Recipe) -> list[Case]:
        """Returns a tile that ends within the first SM of a pair, and one that ends within the second."""
        m, n, k = recipe.config.tile
        sides = [(rows, n + 8)[:: -1 if recipe.config.swap else 1] for rows in (m + m // 4, m + 3 * m // 4)]
        return [Case(Problem.gemm(rows, cols, 3 * k)) for rows, cols in sides]

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        first, second = operands(spec, config)
        own = {"macros": ["CUTLASS_ENABLE_GDC_FOR_SM100"], "sms": sms_per_tile(config), "block_rows": first.rows}
        return builder_context(spec, config, first, second) | own
