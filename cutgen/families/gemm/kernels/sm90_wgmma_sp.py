"""Hopper's 2:4 sparse kernels: split-K with no cluster, and otherwise persistent. Tile M counts rows of the weight."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.base import Assessment
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import promotes, weight_format
from cutgen.families.gemm.kernels import cost
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.gemm.kernels.sm90.cost import planned_splits, second_launch, usable_sms
from cutgen.families.gemm.kernels.sm90_wgmma import FEWEST_STAGES, Sm90Wgmma
from cutgen.families.shared_memory import ceil_div
from cutgen.sparse.weight import TYPES

# The split-K kernel's room by tile M: of 255 registers a thread with 5 warps, 168 with 9, and 128 with 13.
_SPLIT_ROOM = {64: 208, 128: 128, 192: 96}
_CONSUMER_REGISTERS = 202  # of a consumer's 232, for the accumulators, the metadata and the epilogue's values


def _accumulators(spec: Spec, config: Config) -> int:
    """Returns a thread's accumulators, with a promoted kernel's partial accumulators for 64 rows."""
    m, n, _ = config.tile
    return ((2 if m == 256 else 1) + promotes(spec)) * n // 2


def _register_room(spec: Spec, config: Config) -> int:
    """Returns the accumulators that fit beside the metadata, and what the epilogue holds of each input."""
    m, n, k = config.tile
    if wgmma.is_split(config):
        return _SPLIT_ROOM.get(m, _SPLIT_ROOM[128])
    per_input = {"scalar": 1, "n": 2 if spec.gated or m == 128 else 4, "m": ceil_div(n, 32), "mn": 0}
    throughout = m // 128 * k // 64 + sum(per_input[read.input.shape] for read in functor(spec).reads)
    # These are live only after the mainloop, when the partial accumulators are not.
    matrices = wgmma.direct_matrices(spec, config)
    at_the_end = wgmma.MATRIX_INPUT_REGISTERS * matrices - (n // 2 if promotes(spec) else 0)
    return _CONSUMER_REGISTERS - throughout - max(at_the_end, 0)


class Rates(NamedTuple):
    """Fitted to plain bf16 kernels on an H200, but for `instruction` and `promotion`, which are guesses."""

    # Bytes a cycle, for one SM.
    smem_bytes: float = 216
    dram_bytes: float = 21.8
    l2_bytes: float = 112
    # Cycles.
    latency: float = 998
    restart: float = 3910  # of the pipeline, in each wave of the split-K kernel
    k_tile: float = 82.8
    launch: float = 2900
    hidden_launch: float = 1540
    cluster_launch: float = 840
    # Cycles for each output of a tile.
    store: float = 0.218
    split_store: float = 0.181
    split_reduction: float = 0.33
    instruction: float = 0.01
    promotion: float = 0.012
    # Factors.
    hiding: float = 0.338  # of a K tile's own cycles, behind another warpgroup's work
    shared_weights: float = 1.32  # that several blocks fetch separately
    # The power of the mean that joins overlapping times.
    k_tile_sharpness: float = 2.39
    card_sharpness: float = 4.17


_CYCLES_PER_SECOND = 1.7e9


def _folded(problem: Problem) -> Problem:
    """Returns a batch as one taller GEMM, as the planner runs it, since the weight is shared."""
    return Problem.gemm(problem["m"] * problem["batch"], problem["n"], problem["k"])


_SMALL_M = 64
_SPLIT_UP_TO_TILES = 2 * HOPPER.typical_sms  # of 256 x 128. Past that, the persistent kernel is the one to try.


def _depths(spec: Spec) -> tuple[int, ...]:
    """Returns the values of tile K that fill whole 128-byte lines, and divide a unit of the packed weight."""
    return (64, 128, 256) if DTYPES[spec.dtype].bits == 16 else (128, 256)


def _sides(problem: Problem | None, splits: bool) -> list[tuple[int, int]]:
    """Returns tile M and N. The split-K kernel's N cuts the tokens into a few even parts."""
    if not splits:
        return [(m, n) for m in (256, 128) for n in range(256, 63, -8)]
    tokens = max(problem["m"], 1) if problem else 16
    fitted = {min(ceil_div(tokens, 8 * parts) * 8, 256) for parts in range(1, 3 if tokens <= _SMALL_M else 5)}
    widths = sorted(fitted | {128} if tokens > 256 else fitted)
    return [(m, n) for m in (64, 128, 192, 256) for n in widths if m <= 128 or n > 32]


def _clusters(given: Options, problem: Problem | None) -> list[tuple[int, int]]:
    if "cluster" in given:
        return [given["cluster"]]
    persistent, split = [(2, 1), (1, 2)], [(1, 1)]
    if "split_k" in given or "raster" in given or "swizzle" in given:
        return split + persistent
    if "tile" in given:  # a narrow one is meant for small M
        return split + persistent if problem or given["tile"][1] > _SMALL_M else split
    if problem and problem["m"] <= _SMALL_M:
        return split
    is_large = not problem or (problem["m"] > 256 and problem["m"] * problem["n"] > _SPLIT_UP_TO_TILES * 256 * 128)
    return persistent if is_large else persistent + split


def _check_tile(spec: Spec, config: Config, assessment: Assessment) -> None:
    m, n, k = config.tile
    rows = wgmma.MMA_ROWS * (1 if wgmma.is_split(config) else 2) * spec.halves
    reason = "rows of the weight"
    if not wgmma.is_split(config):
        reason += " when the kernel is gated and has a cluster" if spec.gated else " when the kernel has a cluster"
    elif spec.gated:
        reason += " when the kernel is gated"
    wgmma.check_multiple(assessment, "M", m, rows, reason, "cluster")
    wgmma.check_multiple(assessment, "N", n, 8, "tokens")
    wgmma.check_cluster(assessment, config)
    depths = [depth for depth in _depths(spec) if weight_format(spec).value_bytes(m, depth) % 1024 == 0]
    if depths and m % wgmma.MMA_ROWS == 0:
        message = f"tile K is {k}, but with {m} rows of a {spec.dtype} weight it is one of"
        assessment.require(k in depths, "tile-k", f"{message} {', '.join(map(str, depths))}.", "tile")


def _instructions(spec: Spec, config: Config) -> dict[str, str]:
    """Returns CuTe's wrappers, by the names that the source gives them. The weight's type comes first."""
    types = "F32" + "".join(name.upper().replace("FP", "F") for name in (spec.b_dtype, spec.dtype))
    if DTYPES[spec.dtype].bits == 8:
        return {"Instruction": f"GMMA_64x{config.tile[1]}x64_{types}_SS_TN<>"}
    return {
        name: f"GMMA_64x{config.tile[1]}x32_{types}_SS<kK, kK, kPlus, kPlus, gmma::SparseSel::{selector}>"
        for name, selector in (("First", "Zero"), ("Second", "One"))
    }


class Sm90WgmmaSparse(Sm90Wgmma):
    TEMPLATE = "gemm/sm90_wgmma_sp.cu.j2"
    FEED = "2:4"
    LAUNCH_LIMITS: ClassVar = {
        "split_k": "K is split up to 8 ways with --cluster 1x1, and never when batch-invariant",
        **dict.fromkeys(("raster", "swizzle"), "a kernel with no cluster has one tile order"),
    }

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in TYPES

    def suits(self, config: Config, problem: Problem) -> bool:
        return True  # its candidates are made for the size

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        problem, rates = _folded(problem), Rates()
        m, n, k, _ = cost.sizes_of(problem)
        (rows, tokens, depth), (down, across), size = config.tile, config.cluster, DTYPES[spec.dtype].size
        count, is_split = cost.blocks_of(config, problem), wgmma.is_split(config)
        splits = launch.split_k or (planned_splits(spec, count, k) if is_split else 1)
        blocks, sms = count * splits, usable_sms(down * across * splits)
        resident, waves = self.blocks_per_sm(spec, config), math.ceil(blocks / sms)
        sharing, k_tiles = min(resident, waves), math.ceil(math.ceil(k / depth) / splits)

        # Shared memory sets the pace, as every 64 rows of the weight read all of the tokens again.
        weights, inputs = weight_format(spec).value_bytes(rows, depth), tokens * depth * size
        k_tile = cost.together(
            rates.k_tile_sharpness,
            (2 * weights + (1 + rows // wgmma.MMA_ROWS) * inputs) / rates.smem_bytes,
            rates.latency / (config.stages - 1) / sharing,
        )
        overhead = rates.k_tile + rates.promotion * promotes(spec) * rows * tokens
        k_tile += overhead / (1 + rates.hiding * (sharing > 1 or rows > wgmma.MMA_ROWS))
        l2 = blocks * k_tiles * (weights / across + inputs / down) / rates.l2_bytes / HOPPER.typical_sms
        fetched = weight_format(spec).value_bytes(n, k) * (rates.shared_weights if m > tokens * across else 1)
        dram = (fetched + m * k * size + 2 * m * n) / rates.dram_bytes / HOPPER.typical_sms

        each = rates.instruction * cost.epilogue_work(spec)[0] + (rates.split_store if is_split else rates.store)
        epilogue = rows * min(tokens, m) * (each / splits + rates.split_reduction * (splits > 1)) / sharing
        compute = waves * k_tiles * k_tile + (waves - 1) * (epilogue + rates.restart * is_split)
        busy = cost.together(rates.card_sharpness, compute, l2, dram)
        # The next kernel's first loads overlap this one's end, if its blocks find room.
        room = min(max(sms * resident - blocks, 0) / blocks, 1) if spec.constant_b else 0
        fixed = rates.launch + rates.hidden_launch * (1 - room) + rates.cluster_launch * (down * across * splits > 1)
        return (busy + epilogue + fixed) / _CYCLES_PER_SECOND + second_launch(spec, config, problem)

    def blocks_per_sm(self, spec: Spec, config: Config) -> int:
        small = wgmma.is_split(config) and _accumulators(spec, config) <= {64: 128, 128: 64}.get(config.tile[0], 0)
        return 2 if small and wgmma.shared_memory(spec, config, config.stages).total <= HOPPER.smem_for(2) else 1

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return self.candidates(spec, given, problem)

    def launches(self, spec: Spec, config: Config, problem: Problem) -> Sequence[Sequence[Options]]:
        return super().launches(spec, config, _folded(problem)) if wgmma.is_split(config) else []

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        configs, problem = [], problem and _folded(problem)
        for cluster in _clusters(given, problem):
            seeds = [(*side, k) for side, k in itertools.product(_sides(problem, cluster == (1, 1)), _depths(spec))]
            for tile in [given["tile"]] if "tile" in given else seeds:
                config = Config(given["arch"], "cute", tile, 2, cluster, "cooperative", swap=True)
                counts = [given["stages"]] if "stages" in given else self.stage_counts(spec, config)
                configs += [replace(config, stages=stages) for stages in counts]
        return iter([c for c in configs if c.stages >= FEWEST_STAGES] or configs)

    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        _check_tile(spec, config, assessment)
        if not assessment.problems:
            self.check_stages(spec, config, assessment)
            wgmma.check_registers(assessment, config, _accumulators(spec, config), _register_room(spec, config))

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        types = f"{spec.dtype} by a 2:4 sparse {spec.b_dtype} weight"
        return super().context(spec, config) | {
            "summary": f"A GEMM of {types} for {config.arch}, stored as {spec.out_dtype}:",
            "read_layouts": ["row_major", "col_major"],
            "macros": wgmma.macros(config.tile[1]),
            "instructions": _instructions(spec, config),
        }
