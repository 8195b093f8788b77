"""A rough time for a kernel, good for ordering candidates. `python -m benchmarks.fit` fits its rates to a sweep."""

import math
from functools import lru_cache
from typing import NamedTuple

from cutgen.arch import HOPPER
from cutgen.dtypes import DTYPES
from cutgen.epilogue.expr import fold
from cutgen.families.gemm import cute
from cutgen.families.gemm.compute import functor
from cutgen.spec import Config, Launch, Problem, Recipe, Spec

_CYCLES_PER_SECOND = 1.7e9
_MULTIPLY_BYTES = 8192  # of tile M x N x K, in one SM's tensor cores each cycle

# The SMs that clusters of each size can fill. A cluster stays within one GPC, and GPCs differ in size.
_GPCS = (10, 16, 16, 18, 18, 18, 18, 18)
_USABLE_SMS = {size: sum(gpc // size * size for gpc in _GPCS) for size in range(1, HOPPER.max_cluster + 1)}


class Rates(NamedTuple):
    """Fitted to timings on an H200."""

    # Bytes a cycle, for one SM.
    smem_bytes: float = 191
    fetch_bytes: float = 3650
    l2_bytes: float = 588
    dram_bytes: float = 23.8
    # Cycles.
    latency: float = 908
    step: float = 21
    multicast_step: float = 2.58
    launch: float = 2180
    hidden_launch: float = 1640
    cluster_launch: float = 511
    builder_launch: float = 1000
    tile: float = 496
    cluster_sum: float = 269
    stream_k: float = 8000
    # Cycles for each output of a tile.
    store: float = 0.0194
    swapped_store: float = 0.05
    split_store: float = 0.1
    instruction: float = 0.00138
    matrix_input: float = 0.0965
    # Factors.
    lone_warpgroup: float = 0.835
    two_stages: float = 0.982
    idle_sms: float = 0.312
    other_order: float = 1.01
    hidden_epilogue: float = 0.232
    sharpness: float = 1.54


FITTED = Rates()


@lru_cache(maxsize=256)
def _epilogue_work(spec: Spec) -> tuple[int, int]:
    """Instructions for each output, and M x N inputs."""
    instructions: int = fold(functor(spec).expr, lambda _: 0, lambda op, args: sum(args) + (10 if op.error else 1))
    return instructions, sum(item.shape == "mn" for item in spec.inputs)


def _sizes(problem: Problem) -> list[int]:
    sizes = problem.to_json()
    return [sizes[name] or 1 for name in ("m", "n", "k", "batch")]


def blocks_of(config: Config, problem: Problem) -> int:
    """Output tiles, in whole clusters."""
    m, n, _, batch = _sizes(problem)
    (tile_m, tile_n, _), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    return math.ceil(rows / tile_m / cluster_m) * math.ceil(cols / tile_n / cluster_n) * cluster_m * cluster_n * batch


def planned_splits(spec: Spec, tiles: int, k: int) -> int:
    """What split.hpp chooses when the split is left to it."""
    fitting = (size for size, sms in _USABLE_SMS.items() if tiles * size <= sms and 512 * size <= k)
    return 1 if spec.batch_invariant else max(fitting, default=1)


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch, rates: Rates = FITTED) -> float:
    """Seconds for one of a chain of launches."""

    def together(*times: float) -> float:
        """Work that overlaps: the longest, and more where another comes close."""
        return float(sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness))

    m, n, k, batch = _sizes(problem)
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    size, tiles = DTYPES[spec.dtype].size, blocks_of(config, problem)
    is_split = config.swap and config.mainloop == "cute"
    splits = launch.split_k or (planned_splits(spec, tiles, k) if is_split else 1)
    blocks, cluster = tiles * splits, cluster_m * cluster_n * (splits if is_split else 1)
    sms = _USABLE_SMS.get(cluster, HOPPER.typical_sms)
    resident = cute.blocks_per_sm(spec, config) if is_split else 1
    evenly = config.schedule == "stream-k" and not launch.split_k
    turns = blocks / sms if evenly else math.ceil(blocks / sms)  # of the busiest SM
    sharing = min(resident, max(turns, 1))

    # One step of K. TMA writes a stage, and each wgmma reads its part. Rows past the edge are not fetched.
    depth = tile_k * size
    real_m, real_n = rows / math.ceil(rows / tile_m), cols / math.ceil(cols / tile_n)
    alone = sharing == 1 and (tile_m == 64 if is_split else config.schedule == "pingpong")
    step = together(
        tile_m * tile_n * depth / _MULTIPLY_BYTES * (rates.lone_warpgroup if alone else 1),
        (tile_m + tile_n + tile_m // 64 * (64 + tile_n)) * depth / rates.smem_bytes,
        (tile_m + tile_n) * depth / rates.fetch_bytes,
        rates.latency / (config.stages - 1) / sharing,
    )
    step += (rates.step + rates.multicast_step * (cluster_m * cluster_n > 1)) / sharing
    step *= rates.two_stages if config.stages == 2 else 1
    steps = math.ceil(math.ceil(k / tile_k) / splits)
    # With SMs idle the card clocks higher, and memory answers sooner.
    mainloop = steps * step * (blocks / turns / HOPPER.typical_sms) ** rates.idle_sms
    l2 = blocks * steps * (real_m / cluster_n + real_n / cluster_m) * depth / rates.l2_bytes / HOPPER.typical_sms
    dram = (m * k + n * k + m * n) * batch * size / rates.dram_bytes / HOPPER.typical_sms

    instructions, matrices = _epilogue_work(spec)
    outputs = tile_m * (real_n if is_split else tile_n) / (2 if spec.gated else 1)
    each = rates.instruction * instructions + rates.matrix_input * matrices
    if is_split:
        epilogue = outputs * ((rates.swapped_store + each) / splits + rates.split_store * (splits > 1))
        epilogue = epilogue * (2 if tile_m == 64 else 1) + rates.cluster_sum * (splits > 1)
    else:
        epilogue = outputs * (rates.store + each) * (2 if config.schedule == "pingpong" else 1)
    between = epilogue + rates.tile
    if config.schedule == "pingpong":  # one warpgroup's epilogue runs during the other's mainloop
        between = together(mainloop, between) - mainloop
    elif sharing > 1:
        between *= rates.hidden_epilogue
    busy = together(turns * mainloop + max(turns - 1, 0) * between, l2, dram)

    # The next kernel's first loads overlap this one's end, if its blocks find room.
    room = min(max(sms * resident - blocks, 0) / blocks, 1) if spec.constant_b and config.mainloop == "cute" else 0
    fixed = rates.launch + rates.hidden_launch * (1 - room) + rates.cluster_launch * (cluster_m * cluster_n > 1)
    fixed += rates.builder_launch * (config.mainloop == "builder") + rates.stream_k * (config.schedule == "stream-k")
    return (busy * (rates.other_order if launch.raster else 1) + epilogue + fixed) / _CYCLES_PER_SECOND


def seconds(recipe: Recipe, problem: Problem) -> float:
    return estimate(recipe.spec, recipe.config, problem, recipe.launch)
