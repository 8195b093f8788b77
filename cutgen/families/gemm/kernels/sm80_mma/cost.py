"""A rough time for an mma.sync kernel, from its chip's data sheet, to order candidates."""

import math

from cutgen.core.arch import ARCHS
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.gemm.kernels.cost import blocks_of, epilogue_work, sizes_of, together
from cutgen.families.gemm.kernels.sm80_mma import shape

# Bytes a cycle, for one SM.
_SMEM_BYTES, _L2_BYTES = 128, 40
_CONVERTED = 50  # 4-bit weights a cycle
_DRAM_SHARE = 0.85  # of the data sheet's rate, that a kernel reaches
_MOST_PRODUCTS = 1300  # a cycle: mma.sync cannot keep the larger tensor cores of later chips busy
# Cycles.
_LATENCY, _BARRIER, _TILE, _LAUNCH = 800, 70, 1500, 4000
_LONE_WARP = 1.15  # a scheduler with one warp has nothing to run while it waits


def planned_splits(spec: Spec, config: Config, problem: Problem, asked: int | None = None) -> int:
    """Returns the split of K that gemm/sm80/mma.hpp chooses."""
    k, per_sm = sizes_of(problem)[2], min(shape.blocks_per_sm(spec, config), 2) if config.tile[0] <= 32 else 1
    room = ARCHS[config.arch].typical_sms * per_sm // blocks_of(config, problem)
    auto = 1 if spec.batch_invariant else min(room, k * DTYPES[spec.dtype].size // 1024, 16)
    return min(asked or max(auto, 1), math.ceil(k / config.tile[2]))


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
    arch, size = ARCHS[config.arch], DTYPES[spec.dtype].size
    m, n, k, batch = sizes_of(problem)
    (tile_m, tile_n, tile_k), (warp_m, warp_n, _) = config.tile, shape.warp_tile(config)
    splits = planned_splits(spec, config, problem, launch.split_k)
    blocks = blocks_of(config, problem) * splits
    waves = math.ceil(blocks / arch.typical_sms)  # of the busiest SM
    sharing = min(shape.blocks_per_sm(spec, config), waves)
    per_scheduler = shape.warps(config) * sharing / 4  # warps

    # One stage. cp.async writes it once, and each warp reads its own rows of both operands.
    depth = tile_k * size
    fetched = shape.operand_bytes(spec, min(tile_m, m), min(tile_n, n), tile_k)
    read = shape.operand_bytes(spec, tile_m * tile_n // warp_n, tile_m * tile_n // warp_m, tile_k)
    converted = tile_m // warp_m * tile_n * tile_k * shape.is_packed(spec)
    products = (
        min(arch.tensor_products, _MOST_PRODUCTS) * min(per_scheduler, 1) / (_LONE_WARP if per_scheduler < 2 else 1)
    )
    stage = together(
        4,
        tile_m * tile_n * depth / 2 / products,
        (fetched + read) / _SMEM_BYTES,
        converted / _CONVERTED / min(per_scheduler, 1),
        fetched / _L2_BYTES,
        _LATENCY / (config.stages - 1.5) / sharing,
    )
    mainloop = math.ceil(math.ceil(k / tile_k) / splits) * (stage + _BARRIER / sharing)

    instructions, matrices = epilogue_work(spec)
    outputs = min(tile_m, m) * tile_n / spec.halves
    between = _TILE + outputs * (0.1 + instructions / 128 + 0.1 * matrices)
    busy = waves * mainloop + math.ceil(waves / sharing) * between
    bytes_a_cycle = _DRAM_SHARE * arch.bytes_per_second / arch.clock
    dram = (shape.operand_bytes(spec, m, n, k) + m * n * size) * batch / bytes_a_cycle
    reduce = _LAUNCH + _LATENCY + 2 * splits * m * n * batch * 4 / (_L2_BYTES * arch.typical_sms) if splits > 1 else 0
    return (together(3, busy * (1.02 if launch.raster else 1), dram) + reduce + _LAUNCH) / arch.clock
