"""The sparse kernels' candidates and rules. With no cluster it is the split-K kernel, and otherwise the persistent."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.base import Assessment, Supports
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import FP8, Form, promotes, weight_format
from cutgen.families.gemm.kernels.base import TILE_ORDERS, GemmKernel
from cutgen.families.gemm.kernels.sm90 import choices, wgmma
from cutgen.families.gemm.kernels.sm90_wgmma import FEWEST_STAGES, Sm90Wgmma
from cutgen.families.gemm.kernels.sm90_wgmma_sp import cost, shape
from cutgen.families.shared_memory import STAGES, SharedMemory, round_up
from cutgen.sparse.weight import TYPES

_LAUNCH_LIMITS = {
    "split_k": "K is split up to 8 ways with --cluster 1x1, and never when batch-invariant",
    "pdl": "every sparse kernel has dependent launch",
    "raster": "a kernel with no cluster has one tile order",
    "swizzle": "a kernel with no cluster has one tile order",
}


_SMALL_M = 64
_SPLIT_UP_TO_TILES = 2 * HOPPER.typical_sms  # of 256 x 128. Past that, the persistent kernel is the one to try.


def _depths(spec: Spec) -> tuple[int, ...]:
    """Tile K fills whole 128-byte lines of the tokens, and divides a unit of the packed weight."""
    return (64, 128, 256) if DTYPES[spec.dtype].bits == 16 else (128, 256)


def _sides(problem: Problem | None, splits: bool) -> list[tuple[int, int]]:
    """The split-K kernel's tokens cut M into a few even parts."""
    if not splits:
        return [(m, n) for m in (256, 128) for n in range(256, 63, -8)]
    tokens = max(problem["m"], 1) if problem else 16
    fitted = {min(-(-tokens // (8 * parts)) * 8, 256) for parts in ((1, 2) if tokens <= _SMALL_M else (1, 2, 3, 4))}
    return [
        (m, n)
        for m in (64, 128, 192, 256)
        for n in sorted(fitted | {128} if tokens > 256 else fitted)
        if m <= 128 or n > 32
    ]


def _clusters(given: Options, problem: Problem | None) -> list[tuple[int, int]]:
    if "cluster" in given:
        return [given["cluster"]]
    persistent, split = [(2, 1), (1, 2)], [(1, 1)]
    if "split_k" in given or "raster" in given or "swizzle" in given:
        return split + persistent
    if "tile" in given:  # a narrow one is meant for small M
        return split + persistent * bool(problem or given["tile"][1] > _SMALL_M)
    if problem and problem["m"] <= _SMALL_M:
        return split
    is_large = not problem or (problem["m"] > 256 and problem["m"] * problem["n"] > _SPLIT_UP_TO_TILES * 256 * 128)
    return persistent + split * (not is_large)


def _check_tile(spec: Spec, config: Config, found: Assessment) -> None:
    m, n, k = config.tile
    rows = wgmma.MMA_ROWS * (1 if wgmma.is_split(config) else 2) * spec.halves
    reasons = ["is gated"] * spec.gated + ["has a cluster"] * (not wgmma.is_split(config))
    reason = "rows of the weight" + f" when the kernel {' and '.join(reasons)}" * bool(reasons)
    wgmma.check_multiple(found, "M", m, rows, reason, "cluster")
    wgmma.check_multiple(found, "N", n, 8, "tokens")
    wgmma.check_cluster(found, config)
    depths = [depth for depth in _depths(spec) if weight_format(spec).value_bytes(m, depth) % 1024 == 0]
    if depths and m % wgmma.MMA_ROWS == 0:
        message = (
            f"tile K is {k}, but with {m} rows of a {spec.dtype} weight it is one of {', '.join(map(str, depths))}."
        )
        found.require(k in depths, "tile-k", message, "tile")


def _instructions(spec: Spec, config: Config) -> dict[str, str]:
    """CuTe's wrappers, by the names that the source gives them. The weights' type comes first."""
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
    LAUNCH_LIMITS = _LAUNCH_LIMITS

    def serves(self, arch: Arch, dtype: str) -> bool:
        return arch == HOPPER and dtype in TYPES

    def suits(self, config: Config, problem: Problem) -> bool:
        return True  # its candidates are made for the size

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        return cost.estimate(spec, config, problem, launch)

    def blocks_per_sm(self, spec: Spec, config: Config) -> int:
        return shape.blocks_per_sm(spec, config)

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        return self.candidates(spec, given, problem)

    def launches(self, spec: Spec, config: Config, problem: Problem) -> Sequence[Sequence[Options]]:
        return super().launches(spec, config, cost.folded(problem)) if wgmma.is_split(config) else []

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        found, problem = [], problem and cost.folded(problem)
        for cluster in _clusters(given, problem):
            seeds = [(*side, k) for side, k in itertools.product(_sides(problem, cluster == (1, 1)), _depths(spec))]
            for tile in [given["tile"]] if "tile" in given else seeds:
                config = Config(given["arch"], "cute", tile, 2, cluster, "cooperative", swap=True)
                counts = [given["stages"]] if "stages" in given else self.stage_counts(spec, config)
                found += [replace(config, stages=stages) for stages in counts]
        return iter([c for c in found if c.stages >= FEWEST_STAGES] or found)

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        _check_tile(spec, config, found)
        if not found.problems:
            self.check_stages(spec, config, found)
            wgmma.check_registers(found, config, shape.accumulators(spec, config), shape.register_room(spec, config))

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        types = f"{spec.dtype} by a 2:4 sparse {spec.b_dtype} weight"
        return super().context(spec, config) | {
            "summary": f"A GEMM of {types} for {config.arch}, stored as {spec.out_dtype}:",
            "read_layouts": ["row_major", "col_major"],
            "macros": wgmma.macros(config),
            "instructions": _instructions(spec, config),
        }
