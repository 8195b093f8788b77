"""A rough time for a configuration, good for ordering the choices that were left out."""

import math

from cutgen.arch import HOPPER
from cutgen.dtypes import DTYPES
from cutgen.epilogue.expr import fold
from cutgen.families.gemm.compute import functor
from cutgen.spec import Config, Problem, Spec

# One SM's rates, a clock cycle.
_MULTIPLY_ADD_BYTES = 8192
_L2_BYTES = 64
_DRAM_BYTES = 20


def _epilogue_cycles(spec: Spec, outputs: int) -> float:
    instructions: int = fold(functor(spec).expr, lambda _: 0, lambda op, args: sum(args) + (10 if op.error else 1))
    return 600 + outputs * (3 + instructions) / 100


def estimate(spec: Spec, config: Config, problem: Problem) -> float:
    """Clock cycles."""
    size = DTYPES[spec.dtype].size
    m, n, k, batch = (max(problem[name], 1) for name in ("m", "n", "k", "batch"))
    tile_m, tile_n, tile_k = config.tile
    rows, cols = (n, m) if config.swap else (m, n)
    cluster_m, cluster_n = config.cluster
    tiles = math.ceil(rows / tile_m / cluster_m) * cluster_m * math.ceil(cols / tile_n / cluster_n) * cluster_n * batch
    splits = 1
    if config.swap and config.mainloop == "cute" and not spec.batch_invariant:
        splits = max(1, min(HOPPER.typical_sms // tiles, HOPPER.max_cluster, k // 512))
    steps = math.ceil(k / tile_k / splits)
    waves = math.ceil(tiles * splits / HOPPER.typical_sms)

    multiply = tile_m * max(tile_n, 32) * tile_k * size / _MULTIPLY_ADD_BYTES
    fetch = (tile_m / cluster_n + tile_n / cluster_m) * tile_k * size / _L2_BYTES
    step = max(multiply, fetch) + 0.15 * min(multiply, fetch) + 0.02 * (tile_m + tile_n) * tile_k * size / 64 + 10
    epilogue = _epilogue_cycles(spec, tile_m * tile_n // (2 if spec.gated else 1))
    if config.schedule == "pingpong":
        busy = waves * max(steps * step * 1.01, epilogue) + 1.5 * epilogue
    else:
        busy = waves * (steps * step + epilogue * (2 if config.swap else 1))
    memory = (m * k + n * k + m * n) * batch * size / (_DRAM_BYTES * HOPPER.typical_sms)
    return max(busy, memory) + 0.2 * min(busy, memory)
