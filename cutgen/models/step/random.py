"""Makes up a step's weights for timing. They keep every activation near 1, and so route tokens evenly."""

import math
import zlib
from collections.abc import Iterator
from functools import cache

import numpy as np

from cutgen import fp4
from cutgen.core.dtypes import DTYPES
from cutgen.fp4.weight import scale_values
from cutgen.models.layer import Layer
from cutgen.models.step.graph import Absorbed, Computed, Linear, Step

_PERIOD = 1_048_573  # a prime, so that no two rows of a weight are alike
_CODE_SPREAD = {"e4m3": 64.0, "e5m2": 64.0, "int8": 32.0, "int32": 4.6}  # of random quantised values
_E2M1_SPREAD = 2.9


@cache
def _pool(dtype: str, deviation: float, mean: float) -> np.ndarray:
    generator = np.random.default_rng(0)
    if dtype == "int32":
        return generator.integers(-(2**31), 2**31, 2 * _PERIOD, np.int32)
    values: np.ndarray = generator.standard_normal(2 * _PERIOD, np.float32) * deviation + mean
    return values.clip(-127, 127).astype(DTYPES[dtype].numpy)


def pattern(name: str, dtype: str, deviation: float = 1, mean: float = 0) -> np.ndarray:
    """Returns values to repeat until an array is full. Each name has its own."""
    return _pool(dtype, deviation, mean)[zlib.crc32(name.encode()) % _PERIOD :][:_PERIOD]


def _statistics(layer: Layer, stored: str) -> dict[str, tuple[float, float]]:
    """Returns the deviation and the mean of each part of a layer whose weight is an array of type `stored`."""
    wanted, spread = 0.5 * layer.k**-0.5, _CODE_SPREAD.get(stored)
    if not layer.quantised or (b_dtype := layer.quantised.b_dtype) not in fp4.GROUP_SIZES:
        return {"weight": (spread or wanted, 0), "scale": (0, wanted / (spread or 1)), "zero": (0, 8)}
    scale = wanted / _E2M1_SPREAD
    byte = np.argmax(scale_values(b_dtype) >= (1 if b_dtype == "nvfp4" else scale))
    return {"scale": (0, int(byte)), "global_scale": (0, scale)}


def patterns(step: Step) -> Iterator[tuple[str, np.ndarray]]:
    """Returns each weight's name and pattern."""

    def drawn(name: str, deviation: float, mean: float = 0) -> tuple[str, np.ndarray]:
        return name, pattern(name, step.weights[name].dtype, deviation, mean)

    for source in step.sources:
        if isinstance(source, Computed):
            dtype, shape = step.weights[source.weight]
            yield source.weight, np.array(source.values[: math.prod(shape)], DTYPES[dtype].numpy)
        elif isinstance(source, Absorbed):
            for name in (source.for_queries, source.for_values):
                yield drawn(name, 0.5 * step.weights[name].shape[-1] ** -0.5)
        elif not isinstance(source, Linear):
            is_table = len(step.weights[source.weight].shape) == 2
            yield drawn(source.weight, 1) if is_table else drawn(source.weight, 0, 1)
        else:
            usual = _statistics(source.layer, step.weights[source.weights["weight"]].dtype)
            for part, name in source.weights.items():
                yield drawn(name, *usual.get(part, (0, 1 / 32)))
