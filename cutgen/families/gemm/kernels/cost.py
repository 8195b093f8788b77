"""What every GEMM kernel's cost model is made from."""

import math
from functools import lru_cache

from cutgen.core.spec import Config, Problem, Spec
from cutgen.epilogue.expr import fold
from cutgen.families.gemm.compute import functor

_SFU_COST = 10  # the instructions of an inexact operation, which goes through the special-function unit


@lru_cache(maxsize=256)
def epilogue_work(spec: Spec) -> tuple[int, int]:
    """Returns the epilogue's instructions for each output, and its number of M x N inputs."""
    count: int = fold(functor(spec).expr, lambda _: 0, lambda op, args: sum(args) + (_SFU_COST if op.error else 1))
    return count, sum(item.shape == "mn" for item in spec.inputs)


def sizes_of(problem: Problem) -> tuple[int, int, int, int]:
    sizes = dict(problem.sizes)
    return sizes["m"] or 1, sizes["n"] or 1, sizes["k"] or 1, sizes["batch"] or 1


def blocks_of(config: Config, problem: Problem) -> int:
    """Returns the number of output tiles, rounded up to whole clusters."""
    m, n, _, batch = sizes_of(problem)
    (tile_m, tile_n, _), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    return math.ceil(rows / tile_m / cluster_m) * math.ceil(cols / tile_n / cluster_n) * cluster_m * cluster_n * batch


def together(sharpness: float, *times: float) -> float:
    """Returns the time of work that overlaps: the longest part's, and more where another comes close."""
    scale, total = sum(times), 0.0
    for time in times:
        total += (time / scale) ** sharpness
    overlapped: float = scale * total ** (1 / sharpness)
    return overlapped
