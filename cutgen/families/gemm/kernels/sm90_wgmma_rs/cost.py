"""A rough time for the Hopper kernel for 4-bit weights, to order candidates.

Its rates are a least-squares fit to an H200's times on the Llama-8B weights, with M from 1 to 4096.
"""

from cutgen.core.arch import HOPPER
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.families.gemm.kernels import cost
from cutgen.families.gemm.kernels.sm90.cost import planned_splits
from cutgen.families.gemm.kernels.sm90_wgmma_rs import shape

_CYCLES_PER_SECOND = 1.75e9
_DRAM_BYTES, _L2_BYTES = 2500, 8300  # a cycle, for the whole card

# Cycles. A wgmma and the conversion of its weights take longer where a scheduler has few warps to choose from.
_WGMMA = {1: 56, 2: 25, 3: 25, 4: 22.5}
_TOKEN = 0.54  # of a wgmma alone
_STEP = 18
_LAUNCH = 3300
_COLD_START = 700  # of a block that fills an SM, and so cannot load while the kernel before it runs
_NEXT_TILE = 5600
_CLUSTER_SUM = 1260
_OUTPUT = 0.22
_SHALLOW = 1.05  # a factor, for three stages or fewer


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
    m, n, k, batch = cost.sizes_of(problem)
    (tile_m, tile_n, tile_k), tiles = config.tile, cost.blocks_of(config, problem)
    splits = launch.split_k or planned_splits(spec, tiles, k)
    sms = HOPPER.typical_sms if splits <= 2 else 120 if splits == 4 else 104  # a cluster stays within one GPC
    turns = -(-tiles * splits // sms)  # of the busiest SM
    resident = shape.blocks_per_sm(spec, config)
    sharing = min(turns, resident)
    steps, tokens = -(-k // (tile_k * splits)), min(m, tile_n)

    wgmma = cost.together(3, _WGMMA[min(shape.warps(spec, config).groups * sharing, 4)], tile_n * _TOKEN)
    mainloop = turns * steps * (tile_m * tile_k / (64 * 16) * wgmma + _STEP) * (_SHALLOW if config.stages <= 3 else 1)
    dram = (n * k / 2 + 2 * m * (n + k)) * batch / _DRAM_BYTES
    l2 = tiles * k * (tile_m / 2 + 2 * tokens) / _L2_BYTES
    output = _OUTPUT * tile_m * tokens + _CLUSTER_SUM * (splits > 1)
    ends = _LAUNCH + _COLD_START * (resident == 1) + turns / sharing * (output + _NEXT_TILE) - _NEXT_TILE
    return (cost.together(4, mainloop, dram, l2) + ends) / _CYCLES_PER_SECOND
