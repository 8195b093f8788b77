"""A rough time for a Hopper kernel, to order candidates. `python -m benchmarks.fit` fits its rates to sweeps."""

import json
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import promotes, weight_format
from cutgen.families.gemm.kernels.cost import epilogue_work, sizes_of, together
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.shared_memory import ceil_div

CYCLES_PER_SECOND = 1.7e9
_LEAST_SPLIT_K = 512  # the shortest part of K that repays the cluster's reduction
_DECODE_TOKENS, _FEW_TOKENS = 32, 96
_NORM_INSTRUCTIONS = 12  # for each output
_HANDED_ON_BYTES = 8  # an fp32 value is written and read
_WEIGHT_COLUMNS = 24  # what a tile's weights cost, in columns, as gemm/sm90/persistent.hpp has it
_TPCS = HOPPER.typical_sms // 2  # two SMs share a path to L2, and blocks go one to each such pair first
_LINE_PRODUCTS = 32  # of tile M x N, that the tensor cores do over one line of K in a cycle

# The SMs that clusters of each size can count on. A cluster stays within one GPC, and GPCs differ in size.
_USABLE_SMS = {1: 132, 2: 132, 3: 117, 4: 120, 5: 110, 6: 102, 7: 105, 8: 120}


class Kernel(NamedTuple):
    """What the model needs of a Spec and a Config. Each flag is used as 0 or 1."""

    stages: int
    lines: int  # of 128 bytes, in a K tile
    resident: int  # blocks on an SM
    parts: int  # the wgmmas that lie side by side in a tile
    scale_groups: int  # along a tile's columns
    is_split: bool
    is_pingpong: bool
    is_lone: bool  # one warpgroup multiplies at a time
    waits: bool  # for each K tile's wgmmas before it issues the next
    is_builder: bool
    is_stream_k: bool
    is_constant: bool
    multicasts: bool
    promotes: bool
    scales_columns: bool
    defers_stores: bool
    has_few_registers: bool
    instructions: int  # of the epilogue, for each output
    direct_matrices: int
    staged_matrices: int


class Work(NamedTuple):
    """What the model needs of one launch. Lines are those of K tiles, and the traffic is that of one block."""

    rows: int
    cols: int
    real_cols: float  # on average, within the matrix
    results: float
    k_tiles: int
    splits: int
    whole_waves: float
    wave_blocks: int
    last_blocks: int
    last_sharing: int  # the blocks on the busiest SM in the last wave
    weight_lines: float
    token_lines: float
    dram_weight_bytes: float
    dram_other_bytes: float
    extra_readers: float  # from 0 to 1, as more clusters fetch the same weights
    room: float  # the share of the next kernel's blocks that can start beside these
    leaves_idle: bool  # in decode, a quarter of the SMs; and all of the next kernel's blocks can start beside these
    is_reordered: bool
    norm_bytes: float  # of a second launch


class Rates(NamedTuple):
    """Fitted to timings on an H200. They trade off against each other, so none is a fact about the hardware."""

    # Cycles for each line of a K tile, or factors on the tensor cores' own cycles.
    multiply: float
    smem_read: float
    smem_write: float
    ingress: float
    weight_fetch: float
    token_fetch: float
    dram_fetch: float
    promotion: float
    waiting_promotion: float
    column_scales: float
    lone_promotion: float
    unit: float
    scale_group: float
    # Cycles for each K tile.
    k_tile: float
    promoted_k_tile: float
    issue: float
    wait: float
    latency: float
    multicast_latency: float
    shared_latency: float
    # Cycles of the whole card for each line, or for each of the tensor cores' cycles.
    l2_weight: float
    l2_token: float
    multiply_power: float
    l2_power: float
    smem_power: float
    # Bytes a cycle.
    dram_bytes: float
    # Cycles.
    launch: float
    constant_gain: float
    constant_room_gain: float
    cluster_launch: float
    persistent_launch: float
    builder_launch: float
    stream_k: float
    tile: float
    pingpong_tile: float
    restart: float
    rank_reduction: float
    early_cycles: float
    prefetch_cycles: float
    first_stage: float
    # Cycles for each output of a tile.
    store: float
    deferred_store: float
    split_store: float
    reduction: float
    instruction: float
    matrix_input: float
    staged_input: float
    split_input: float
    # Factors, or the amounts by which they exceed 1.
    lone_fetch: float
    crowding: float
    hidden_restart: float
    few_registers: float
    other_order: float
    shared_weights: float
    short_lines: float
    tall_tiles: float
    split_streams: float
    other_traffic: float
    early_fetch: float
    constant_fetch: float
    prefetch: float
    lockstep: float
    promoted_lockstep: float
    # The power of the mean that joins overlapping times. The higher, the more only the longest counts.
    dram_sharpness: float
    k_tile_sharpness: float
    card_sharpness: float


RATES_FILE = Path(__file__).with_name("rates.json")
FITTED = {name: Rates(**own) for name, own in json.loads(RATES_FILE.read_bytes()).items()}


def regime_of(problem: Problem) -> str:
    """Returns the name of the rates for a problem. Streaming weights and multiplying have too little in common."""
    return "few tokens" if problem["m"] <= _FEW_TOKENS else "many tokens"


def usable_sms(cluster: int) -> int:
    return _USABLE_SMS.get(cluster, HOPPER.typical_sms)


def planned_splits(spec: Spec, tiles: int, k: int, resident: int = 1) -> int:
    """Returns the split of K that gemm/sm90/split.hpp chooses when none is given."""
    slots = {size: min(sms * resident, HOPPER.typical_sms) for size, sms in _USABLE_SMS.items()}
    fitting = (size for size in slots if tiles * size <= slots[size] and _LEAST_SPLIT_K * size <= k)
    return 1 if spec.batch_invariant else max(fitting, default=1)


def planned_width(widths: range, config: Config, strips: int, cols: int) -> int:
    """Returns the tile N that gemm/sm90/persistent.hpp chooses for `strips` rows of clusters."""
    size, across = config.cluster[0] * config.cluster[1], config.cluster[1]
    clusters = usable_sms(size) // size
    return min(
        reversed(widths), key=lambda n: ceil_div(strips * ceil_div(cols, n * across), clusters) * (n + _WEIGHT_COLUMNS)
    )


@lru_cache(maxsize=8192)
def _traits(spec: Spec, config: Config) -> tuple[Kernel, range, float]:
    """Returns a kernel's traits, the widths of its tile, and the widest row that it finishes itself."""
    is_split, is_pingpong, own = wgmma.is_split(config), config.schedule == "pingpong", wgmma.accumulators(config)
    width, buffers = wgmma.promotion(spec, config) if promotes(spec) else (0, 0)
    instructions, matrices = epilogue_work(spec)
    scales_tokens, scales_weights = weight_format(spec).block_scales
    direct = min(wgmma.direct_matrices(spec, config), matrices)
    kernel = Kernel(
        stages=config.stages,
        lines=max(config.tile[2] * DTYPES[spec.dtype].size // wgmma.LINE_BYTES, 1),
        resident=wgmma.blocks_per_sm(spec, config),
        parts=config.tile[1] // wgmma.instruction_width(spec, config),
        scale_groups=config.tile[1] // wgmma.scale_group(spec, config) * (scales_weights and not config.swap),
        is_split=is_split,
        is_pingpong=is_pingpong,
        is_lone=config.tile[0] == wgmma.MMA_ROWS if is_split else wgmma.sharing_groups(config) == 1,
        waits=buffers == 1 if buffers else own <= (16 if config.stages > 5 else 32),
        is_builder=config.mainloop == "builder",
        is_stream_k=config.schedule == "stream-k",
        is_constant=spec.constant_b and config.mainloop == "cute",
        multicasts=config.cluster != (1, 1),
        promotes=bool(buffers),
        scales_columns=config.swap and scales_tokens,
        defers_stores=not (is_split or is_pingpong) and own + own // (2 * spec.halves) + width * buffers // 2 <= 192,
        has_few_registers=own > 160,
        instructions=instructions,
        direct_matrices=direct,
        staged_matrices=matrices - direct,
    )
    return kernel, wgmma.widths(spec, config), wgmma.widest_in_one_launch(spec, config)


def describe(spec: Spec, config: Config, problem: Problem, launch: Launch) -> tuple[Kernel, Work]:
    kernel, widths, widest = _traits(spec, config)
    m, n, k, batch = sizes_of(problem)
    (tile_m, _, tile_k), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    down = ceil_div(rows, tile_m * cluster_m)
    width = planned_width(widths, config, down * batch, cols) if len(widths) > 1 else widths[0]
    across = ceil_div(cols, width * cluster_n)
    tiles = down * across * batch * cluster_m * cluster_n
    splits = launch.split_k or (planned_splits(spec, tiles, k, kernel.resident) if kernel.is_split else 1)
    blocks, cluster = tiles * splits, cluster_m * cluster_n * (splits if kernel.is_split else 1)
    sms = usable_sms(cluster)
    slots = sms * kernel.resident
    last = slots if kernel.is_stream_k and not launch.split_k else (blocks - 1) % slots + 1
    real_rows, real_cols = rows / (down * cluster_m), cols / (across * cluster_n)
    x_lines, y_lines = real_rows / cluster_n, real_cols / cluster_m  # rows past the edge are not fetched

    size = DTYPES[spec.dtype].size
    lowered, launches_twice = functor(spec), n // spec.halves > widest
    if (lowered.norm or lowered.row_steps) and not launches_twice:
        further = _NORM_INSTRUCTIONS if lowered.norm else sum(step.INSTRUCTIONS for step in lowered.row_steps)
        kernel = kernel._replace(instructions=kernel.instructions + further)
    return kernel, Work(
        rows=tile_m,
        cols=width,
        real_cols=real_cols,
        results=tile_m * (real_cols if kernel.is_split else width) / spec.halves,
        k_tiles=ceil_div(k, tile_k * splits),
        splits=splits,
        whole_waves=max(blocks - last, 0) / slots,
        wave_blocks=slots,
        last_blocks=last,
        last_sharing=ceil_div(last, sms),
        weight_lines=x_lines if config.swap else y_lines,
        token_lines=y_lines if config.swap else x_lines,
        dram_weight_bytes=n * k * batch * size / blocks,
        dram_other_bytes=(m * k * size + 2 * m * n // spec.halves) * batch / blocks,
        extra_readers=1 - 1 / (across if config.swap else down),
        room=min(max(HOPPER.typical_sms * kernel.resident - blocks, 0) / blocks, 1),
        leaves_idle=m <= _DECODE_TOKENS and blocks <= min(slots / 2, 0.75 * HOPPER.typical_sms),
        is_reordered=bool(launch.raster),
        norm_bytes=_HANDED_ON_BYTES * m * n * batch * launches_twice,
    )


def _k_tile(kernel: Kernel, work: Work, rates: Rates, sharing: float, pairing: float) -> float:
    """Returns a block's cycles for one K tile, with `sharing` blocks on its SM and `pairing` on its TPC."""
    products = work.rows * work.cols * kernel.lines / _LINE_PRODUCTS
    adds = rates.promotion + rates.waiting_promotion * kernel.waits + rates.column_scales * kernel.scales_columns
    adds += rates.lone_promotion * kernel.is_lone
    each_block = rates.unit * kernel.parts + rates.scale_group * kernel.scale_groups
    units = work.rows / wgmma.MMA_ROWS * kernel.lines * each_block
    multiply = products * rates.multiply + rates.k_tile
    multiply += kernel.promotes * (products * adds + units + rates.promoted_k_tile)
    loaded = (work.rows + work.real_cols) * kernel.lines
    fetch = (work.weight_lines * rates.weight_fetch + work.token_lines * rates.token_fetch) * kernel.lines
    fetch += work.dram_weight_bytes / (work.k_tiles * wgmma.LINE_BYTES) * rates.dram_fetch
    latency = rates.latency + rates.multicast_latency * kernel.multicasts + rates.shared_latency * work.extra_readers
    return together(
        rates.k_tile_sharpness,
        sharing * multiply,
        sharing * (_smem_lines(kernel, work) * rates.smem_read + loaded * rates.smem_write),
        sharing * loaded * rates.ingress,
        sharing * fetch * rates.lone_fetch,
        pairing * fetch,
        rates.issue + kernel.waits * (rates.wait + multiply / (2 - kernel.is_lone)),
        (latency + multiply * (2 - kernel.waits)) / kernel.stages,
    )


def _smem_lines(kernel: Kernel, work: Work) -> float:
    """Returns the lines that a K tile's wgmmas read. Each reads 64 rows of one operand, and all of the other."""
    return work.rows / wgmma.MMA_ROWS * (wgmma.MMA_ROWS * kernel.parts + work.cols) * kernel.lines


def _wave(kernel: Kernel, work: Work, rates: Rates, blocks: int, sharing: float, between: float) -> float:
    """Returns the cycles in which `blocks` blocks each do a tile, within the limits of an SM and of the whole card."""
    power = work.rows * work.real_cols / _LINE_PRODUCTS * rates.multiply_power
    power += (work.weight_lines + work.token_lines) * rates.l2_power
    power = power * kernel.lines + _smem_lines(kernel, work) * rates.smem_power
    l2 = (work.weight_lines * rates.l2_weight + work.token_lines * rates.l2_token) * kernel.lines
    waste = rates.shared_weights * work.extra_readers + rates.short_lines / kernel.lines
    waste += rates.tall_tiles * work.rows / wgmma.MAX_EXTENT + rates.split_streams * (1 - 1 / work.splits)
    dram = (work.dram_weight_bytes * (1 + waste) + work.dram_other_bytes * rates.other_traffic) / rates.dram_bytes
    own = work.k_tiles * _k_tile(kernel, work, rates, sharing, ceil_div(blocks, _TPCS) + sharing % 1) + between
    on_chip = together(rates.card_sharpness, own, blocks * work.k_tiles * power, blocks * work.k_tiles * l2)
    return together(rates.dram_sharpness, on_chip, blocks * dram)


def cycles(kernel: Kernel, work: Work, rates: Rates) -> float:
    """Returns the cycles of one launch. It has no branch, so that a fit can give it arrays in place of numbers."""
    is_persistent, is_spread = 1 - kernel.is_split, work.splits > 1
    each = rates.instruction * kernel.instructions + rates.staged_input * kernel.staged_matrices
    each += kernel.direct_matrices * (rates.matrix_input * is_persistent + rates.split_input * kernel.is_split)
    computing = work.results * each * (1 + rates.few_registers * kernel.has_few_registers) * (1 + kernel.is_lone / 2)
    store = rates.store * is_persistent + rates.split_store * kernel.is_split
    epilogue = (computing + work.results * store) / work.splits
    epilogue += is_spread * (work.results * rates.reduction + rates.rank_reduction * work.splits)

    # Between two tiles. Under pingpong, one warpgroup's epilogue runs during the other's mainloop.
    mainloop = work.k_tiles * work.rows * work.cols * kernel.lines / _LINE_PRODUCTS
    exposed = epilogue - kernel.defers_stores * work.results * (rates.store - rates.deferred_store) + rates.tile
    uncovered = together(rates.k_tile_sharpness, mainloop, epilogue) - mainloop + rates.pingpong_tile
    between = kernel.is_pingpong * uncovered + (1 - kernel.is_pingpong) * exposed + kernel.is_split * rates.restart
    between /= 1 + rates.hidden_restart * (kernel.resident - 1)

    # Where two blocks fit on an SM, the launch may pair them while other SMs are still busy with the previous kernel.
    crowded = (
        work.last_sharing
        + rates.crowding * (kernel.resident - work.last_sharing) * work.last_blocks / HOPPER.typical_sms
    )
    busy = work.whole_waves * _wave(kernel, work, rates, work.wave_blocks, kernel.resident, between)
    busy += _wave(kernel, work, rates, work.last_blocks, crowded, 0)
    busy *= 1 + rates.other_order * work.is_reordered
    busy *= 1 + kernel.multicasts * (rates.lockstep + rates.promoted_lockstep * kernel.promotes)

    # The next kernel's start overlaps this one's end, if its blocks find room. They then fetch on the idle SMs.
    busy /= 1 + work.room * (rates.early_fetch + rates.constant_fetch * kernel.is_constant) / (
        1 + busy / rates.early_cycles
    )
    # Weights that are not constant are only prefetched into L2. That pays where all of its blocks start early.
    early = (1 - kernel.is_constant) * kernel.is_split * work.leaves_idle
    busy /= 1 + early * rates.prefetch / (1 + busy / rates.prefetch_cycles)
    fixed = rates.launch + rates.persistent_launch * is_persistent
    fixed += rates.first_stage * (work.rows + work.cols) * kernel.lines + rates.cluster_launch * kernel.multicasts
    fixed -= kernel.is_constant * (rates.constant_gain + rates.constant_room_gain * work.room)
    fixed += rates.builder_launch * kernel.is_builder + rates.stream_k * kernel.is_stream_k
    return busy + epilogue + fixed + rates.launch * (work.norm_bytes > 0) + work.norm_bytes / rates.dram_bytes


def second_launch(spec: Spec, config: Config, problem: Problem) -> float:
    """Returns the seconds of the norm kernel after a GEMM, for the cost models of packed weights."""
    (m, n, _, batch), rates = sizes_of(problem), FITTED[regime_of(problem)]
    if n // spec.halves <= wgmma.widest_in_one_launch(spec, config):
        return 0
    return (rates.launch + _HANDED_ON_BYTES * m * n * batch / rates.dram_bytes) / CYCLES_PER_SECOND


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
    """Returns the seconds of one launch in a chain of launches."""
    return cycles(*describe(spec, config, problem, launch), FITTED[regime_of(problem)]) / CYCLES_PER_SECOND
