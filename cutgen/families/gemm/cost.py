"""A rough time for a configuration, good for ordering the choices that were left out.

The constants are in clock cycles of one SM, and were fitted to timings on an H100.
"""

import math
from functools import lru_cache

from cutgen.arch import HOPPER
from cutgen.dtypes import DTYPES
from cutgen.epilogue.expr import fold
from cutgen.families.gemm.compute import functor
from cutgen.spec import Config, Launch, Problem, Recipe, Spec

# Bytes a cycle.
_MULTIPLY_BYTES = 8192  # of tile M x N x K, in the tensor cores
_SMEM_BYTES = 160
_L2_BYTES = 150
_DRAM_BYTES = 13.2

# Cycles.
_LATENCY = 1400
_STEP = 90
_TILE = 600
_CLUSTER_SUM = 3000

_EPILOGUE_INSTRUCTIONS = 77  # a cycle, one output each

# Factors.
_SHALLOW_PIPELINE = 1.12
_FEW_FREE_REGISTERS = 1.5
_UNSHARED_WEIGHTS = 1.04


def _both(*times: float) -> float:
    """Work that overlaps: the longest, and more where another comes close."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _step(spec: Spec, config: Config) -> float:
    m, n, k = config.tile
    depth = k * DTYPES[spec.dtype].size
    multiply = m * n * depth / _MULTIPLY_BYTES
    shared = (m + n + m // 64 * (64 + n)) * depth / _SMEM_BYTES  # TMA writes a stage, and each wgmma reads its part
    fetch = (m / config.cluster[1] + n / config.cluster[0]) * depth / _L2_BYTES
    cycles = _both(multiply, shared, fetch, _LATENCY / (config.stages - 0.5)) + _STEP
    return cycles * (_SHALLOW_PIPELINE if config.stages < 4 else 1)


def blocks_of(config: Config, problem: Problem) -> int:
    """Output tiles, in whole clusters."""
    m, n, batch = (max(problem[name], 1) for name in ("m", "n", "batch"))
    (tile_m, tile_n, _), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    return math.ceil(rows / tile_m / cluster_m) * math.ceil(cols / tile_n / cluster_n) * cluster_m * cluster_n * batch


@lru_cache(maxsize=256)
def _instructions(spec: Spec) -> int:
    return fold(functor(spec).expr, lambda _: 0, lambda op, args: sum(args) + (10 if op.error else 1))


def seconds(recipe: Recipe, problem: Problem) -> float:
    return estimate(recipe.spec, recipe.config, problem, recipe.launch) / 1.7e9


def estimate(spec: Spec, config: Config, problem: Problem, launch: Launch | None = None) -> float:
    m, n, k, batch = (max(problem[name], 1) for name in ("m", "n", "k", "batch"))
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    tiles = blocks_of(config, problem)
    splitting = config.swap and config.mainloop == "cute"
    # Clusters of more than two blocks leave some SMs of every GPC unused.
    usable = HOPPER.typical_sms * 4 // 5
    splits = 1
    if launch and launch.split_k:
        splits = launch.split_k
    elif splitting and not spec.batch_invariant:  # as the planner chooses
        fitting = max(usable // tiles, min(HOPPER.typical_sms // tiles, 2))
        splits = max(1, min(fitting, HOPPER.max_cluster, k // 512))
    waves = math.ceil(tiles * splits / (usable if splits * cluster_m * cluster_n > 2 else HOPPER.typical_sms))

    mainloop = math.ceil(k / tile_k / splits) * _step(spec, config)
    if cluster_m == 1 and tile_m < rows < cols and not config.swap:
        mainloop *= _UNSHARED_WEIGHTS
    instructions = _instructions(spec)
    epilogue = tile_m * min(tile_n, cols) / (2 if spec.gated else 1) * (3 + instructions) / _EPILOGUE_INSTRUCTIONS
    if splitting:
        busy = waves * (mainloop + 2 * epilogue + _TILE + _CLUSTER_SUM * (splits > 1))
    elif config.schedule == "pingpong":
        epilogue *= _FEW_FREE_REGISTERS if tile_m * tile_n > 128 * 160 and instructions else 1
        busy = waves * _both(mainloop, epilogue) + 1.5 * epilogue + _TILE
    else:
        busy = waves * (mainloop + epilogue + _TILE)
    memory = (m * k + n * k + m * n) * batch * DTYPES[spec.dtype].size / (_DRAM_BYTES * HOPPER.typical_sms)
    return _both(busy, memory)
