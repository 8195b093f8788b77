"""What every GEMM kernel's cost model is made from."""

import math
from functools import lru_cache

from cutgen.core.spec import Config, Problem, Spec
from cutgen.epilogue.expr import fold
from cutgen.families.gemm.compute import functor


@lru_cache(maxsize=256)
def epilogue_work(spec: Spec) -> tuple[int, int]:
    """Instructions for each output, and M x N inputs."""
    instructions: int = fold(functor(spec).expr, lambda _: 0, lambda op, args: sum(args) + (10 if op.error else 1))
    return instructions, sum(item.shape == "mn" for item in spec.inputs)


def sizes_of(problem: Problem) -> tuple[int, int, int, int]:
    sizes = dict(problem.sizes)
    return sizes["m"] or 1, sizes["n"] or 1, sizes["k"] or 1, sizes["batch"] or 1


def blocks_of(config: Config, problem: Problem) -> int:
    """Output tiles, in whole clusters."""
    m, n, _, batch = sizes_of(problem)
    (tile_m, tile_n, _), (cluster_m, cluster_n) = config.tile, config.cluster
    rows, cols = (n, m) if config.swap else (m, n)
    return math.ceil(rows / tile_m / cluster_m) * math.ceil(cols / tile_n / cluster_n) * cluster_m * cluster_n * batch


def together(sharpness: float, *times: float) -> float:
    """Work that overlaps: the longest, and more where another comes close."""
    longest, total = max(times), 0.0
    for time in times:
        total += (time / longest) ** sharpness
    return longest * math.pow(total, 1 / sharpness)
