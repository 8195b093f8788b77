"""The sparse kernels' candidates and rules. With no cluster it is the split-K kernel, and otherwise the persistent."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Spec
from cutgen.families.base import Assessment
from cutgen.families.gemm import cute, hopper, hopper_choices
from cutgen.families.gemm.stages import check_stages
from cutgen.families.sparse import cost, tiles
from cutgen.families.sparse.compute import check_limits, folded

LAUNCH_LIMITS = {
    "split_k": "K is split up to 8 ways with --cluster 1x1, and never when batch-invariant",
    "pdl": "every sparse kernel has dependent launch",
    "raster": "a kernel with no cluster has one tile order",
    "swizzle": "a kernel with no cluster has one tile order",
}

supports, estimate = cute.supports, cost.estimate

_SMALL_M = 64
_LEAST_STAGES = 3  # of a tile that nobody asked for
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


def _stage_counts(spec: Spec, config: Config) -> list[int]:
    """The most that fit two blocks on an SM, where that leaves a pipeline, and the most that fit one."""
    shared = replace(config, stages=tiles.stages_within(spec, config, 2))
    both = shared.stages >= _LEAST_STAGES and tiles.blocks_per_sm(spec, shared) == 2
    return [*[shared.stages] * both, max(tiles.stages_within(spec, config, 1), 2)]


def candidates(spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
    check_limits(given)
    found, problem = [], problem and folded(problem)
    for cluster in _clusters(given, problem):
        seeds = [(*side, k) for side, k in itertools.product(_sides(problem, cluster == (1, 1)), _depths(spec))]
        for tile in [given["tile"]] if "tile" in given else seeds:
            config = Config(given["arch"], "cute", tile, 2, cluster, "cooperative", swap=True)
            counts = [given["stages"]] if "stages" in given else _stage_counts(spec, config)
            found += [replace(config, stages=stages) for stages in counts]
    return iter([c for c in found if c.stages >= _LEAST_STAGES] or found)


def launches(spec: Spec, config: Config, problem: Problem) -> list[dict[str, Any]]:
    if len(supports(spec, config)["split_k"]) == 1:
        return [{}]
    return [{"split_k": splits} for splits in (1, *hopper_choices.useful_splits(config, folded(problem)))]


def _check_tile(spec: Spec, config: Config, found: Assessment) -> None:
    m, n, k = config.tile
    rows = hopper.MMA_ROWS * (1 if hopper.is_split(config) else 2) * (2 if spec.gated else 1)
    reasons = ["is gated"] * spec.gated + ["has a cluster"] * (not hopper.is_split(config))
    reason = "rows of the weight" + f" when the kernel {' and '.join(reasons)}" * bool(reasons)
    hopper.check_multiple(found, "M", m, rows, reason, "cluster")
    hopper.check_multiple(found, "N", n, 8, "tokens")
    hopper.check_cluster(found, config)
    depths = [depth for depth in _depths(spec) if tiles.weight_bytes(spec, m, depth) % 1024 == 0]
    if depths and m % hopper.MMA_ROWS == 0:
        message = (
            f"tile K is {k}, but with {m} rows of a {spec.dtype} weight it is one of {', '.join(map(str, depths))}."
        )
        found.require(k in depths, "tile-k", message, "tile")


def assess(spec: Spec, config: Config, found: Assessment) -> None:
    _check_tile(spec, config, found)
    if not found.problems:
        check_stages(found, config, lambda stages: tiles.smem_bytes(spec, config, stages))
        hopper.check_registers(found, config, tiles.accumulators(spec, config), tiles.register_room(spec, config))
