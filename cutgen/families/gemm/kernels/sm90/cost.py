"""A rough time for a Hopper kernel, to order candidates. `python -m benchmarks.fit` fits its rates to a sweep."""

import math
from typing import NamedTuple

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import promotes
from cutgen.families.gemm.kernels.cost import blocks_of, epilogue_work, sizes_of, together
from cutgen.families.gemm.kernels.sm90 import wgmma

_CYCLES_PER_SECOND = 1.7e9
_LEAST_SPLIT_K = 512  # the shortest part of K that repays the cluster's reduction
_NORM_INSTRUCTIONS = 12  # for each output

# The SMs that clusters of each size can count on. A cluster stays within one GPC, and GPCs differ in size.
_USABLE_SMS = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}


class Rates(NamedTuple):
    """Fitted to timings on an H200. They trade off against each other, so none is a fact about the hardware."""

    # Bytes a cycle, for one SM.
    multiply_bytes: float = 5720  # of tile M x N x K
    sustained_bytes: float = 5520  # the same, when the whole card is at its power limit
    smem_bytes: float = 225
    l2_bytes: float = 908
    dram_bytes: float = 21.5
    # Cycles.
    latency: float = 1420
    k_tile: float = 50.8
    multicast_latency: float = 343
    launch: float = 2610
    hidden_launch: float = 1880
    cluster_launch: float = 316
    builder_launch: float = 1000
    tile: float = 1140
    cluster_reduction: float = 47.3
    stream_k: float = 8000
    # Cycles for each output of a tile.
    store: float = 0.0113
    swapped_store: float = 0.00111
    split_store: float = 0.127
    instruction: float = 0.0103
    matrix_input: float = 0.21
    swapped_input: float = 0.00185
    # Factors.
    lone_warpgroup: float = 1
    lone_epilogue: float = 1.5
    few_free_registers: float = 1.37
    other_order: float = 1.02
    hidden_epilogue: float = 0.651
    shared_weights: float = 1.22
    wide_cluster: float = 1.11
    # The power of the mean that joins overlapping times. The higher, the more only the longest counts.
    k_tile_sharpness: float = 17.3
    card_sharpness: float = 2.01
    # Factors for promoted FP8, whose adds hide only behind another warpgroup's products.
    promotion: float = 1.08
    lone_promotion: float = 1.6


FITTED = Rates()


def usable_sms(cluster: int) -> int:
    return _USABLE_SMS.get(cluster, HOPPER.typical_sms)


def planned_splits(spec: Spec, tiles: int, k: int) -> int:
    """Returns the split of K that gemm/sm90/split.hpp chooses when none is given."""
    fitting = (size for size, sms in _USABLE_SMS.items() if tiles * size <= sms and _LEAST_SPLIT_K * size <= k)
    return 1 if spec.batch_invariant else max(fitting, default=1)


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch, rates: Rates = FITTED) -> float:
    """Returns the seconds of one launch in a chain of launches."""
    m, n, k, batch = sizes_of(problem)
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    size, tiles = DTYPES[spec.dtype].size, blocks_of(config, problem)
    is_split = wgmma.is_split(config)
    splits = launch.split_k or (planned_splits(spec, tiles, k) if is_split else 1)
    blocks, cluster = tiles * splits, cluster_m * cluster_n * (splits if is_split else 1)
    sms = usable_sms(cluster)
    resident = wgmma.blocks_per_sm(spec, config) if is_split else 1
    evenly = config.schedule == "stream-k" and not launch.split_k
    waves = blocks / sms if evenly else math.ceil(blocks / sms)  # of the busiest SM
    sharing = min(resident, max(waves, 1))

    # One K tile. TMA writes a stage, and each wgmma reads its part. Rows past the edge are not fetched.
    depth = tile_k * size
    real_m, real_n = rows / math.ceil(rows / tile_m), cols / math.ceil(cols / tile_n)
    alone = sharing == 1 and (tile_m == 64 if is_split else config.schedule == "pingpong")
    promoted = (rates.lone_promotion if alone else rates.promotion) if promotes(spec) else 1
    k_tile = together(
        rates.k_tile_sharpness,
        tile_m * tile_n * depth / rates.multiply_bytes * (rates.lone_warpgroup if alone else 1) * promoted,
        (tile_m + tile_n + tile_m // 64 * (64 + tile_n)) * depth / rates.smem_bytes,
        (rates.latency + rates.multicast_latency * (cluster_m * cluster_n > 1)) / (config.stages - 1) / sharing,
    )
    k_tile += rates.k_tile / sharing
    k_tiles = math.ceil(math.ceil(k / tile_k) / splits)
    mainloop = k_tiles * k_tile
    power = blocks * k_tiles * tile_m * tile_n * depth / rates.sustained_bytes / HOPPER.typical_sms
    l2 = blocks * k_tiles * (real_m / cluster_n + real_n / cluster_m) * depth / rates.l2_bytes / HOPPER.typical_sms
    # Weights that several blocks fetch separately measure slower than the same bytes read once.
    readers = math.ceil(cols / tile_n / cluster_n if config.swap else rows / tile_m / cluster_m)
    elements = m * k + n * k * (rates.shared_weights if readers > 1 else 1) + m * n
    dram = elements * batch * size / rates.dram_bytes / HOPPER.typical_sms

    instructions, matrices = epilogue_work(spec)
    is_normed = bool(functor(spec).norm)
    is_fused = is_normed and n // spec.halves <= wgmma.normalised_width(spec, config)
    instructions += _NORM_INSTRUCTIONS * is_fused
    results = tile_m * (real_n if is_split else tile_n) / spec.halves
    each = rates.instruction * instructions + (rates.swapped_input if is_split else rates.matrix_input) * matrices
    if is_split:
        epilogue = results * ((rates.swapped_store + each) / splits + rates.split_store * (splits > 1))
        epilogue = epilogue * (2 if tile_m == 64 else 1) + rates.cluster_reduction * (splits > 1)
    else:
        threads = 128 if config.schedule == "pingpong" else 256
        each *= rates.few_free_registers if tile_m * tile_n > 160 * threads else 1
        epilogue = results * (rates.store + each) * (rates.lone_epilogue if threads == 128 else 1)
    between = epilogue + rates.tile
    if config.schedule == "pingpong":  # one warpgroup's epilogue runs during the other's mainloop
        between = together(rates.k_tile_sharpness, mainloop, between) - mainloop
    elif sharing > 1:
        between *= rates.hidden_epilogue
    busy = together(rates.card_sharpness, waves * mainloop + max(waves - 1, 0) * between, power + l2, dram)
    busy *= (rates.other_order if launch.raster else 1) * (rates.wide_cluster if cluster > 2 else 1)
    busy *= rates.wide_cluster if cluster_m * cluster_n > 4 else 1

    # The next kernel's first loads overlap this one's end, if its blocks find room.
    room = min(max(sms * resident - blocks, 0) / blocks, 1) if spec.constant_b and config.mainloop == "cute" else 0
    fixed = rates.launch + rates.hidden_launch * (1 - room) + rates.cluster_launch * (cluster_m * cluster_n > 1)
    fixed += rates.builder_launch * (config.mainloop == "builder") + rates.stream_k * (config.schedule == "stream-k")
    if is_normed and not is_fused:
        fixed += rates.launch + 8 * m * n * batch / rates.dram_bytes / HOPPER.typical_sms  # a second launch, on fp32
    return (busy + epilogue + fixed) / _CYCLES_PER_SECOND
