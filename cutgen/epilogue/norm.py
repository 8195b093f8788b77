"""The bounds of RMSNorm and LayerNorm in fp32, over the last axis."""

from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.epilogue.bounds import FP32_ROUNDING, Array, Bounds, bound, rounded
from cutgen.epilogue.expr import Call

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def as_stored(values: Bounds, dtype: str) -> Bounds:
    """Returns the bounds of values once they are rounded to a type, as a residual is before the norm sees it."""
    with np.errstate(all="ignore"):
        value, low, high = (rounded(end, DTYPES[dtype].numpy) for end in values.ends)
    return Bounds(value, low, high, values.may_be_nan)


def _mean(values: Array) -> Any:
    return np.sum(values, axis=-1, keepdims=True) / max(values.shape[-1], 1)


def _unit_bounds(values: Bounds, kind: str, eps: Array | float, additions: int | None, corrected: bool) -> Bounds:
    """Returns the bounds of each row divided by its spread, before the weight. `kind` is rms or layer.

    No term of a row's sum passes through more than `additions` of them. A LayerNorm is `corrected` if it also subtracts
    the mean of what its first mean left over; its error then hardly grows with the size of the mean.
    """
    with np.errstate(all="ignore"):
        x = np.asarray(values.value, np.float64)
        width = x.shape[-1]
        slack = ((additions or 160 + width // 512) + 4) * FP32_ROUNDING
        is_exact = (values.low == values.high) & (values.low == x) | np.isnan(x)
        radius = np.where(is_exact, 0.0, np.maximum(values.high - x, x - values.low))
        spread_error = np.sqrt(_mean(radius**2))  # the most that the inputs' errors can move the spread
        unsure = ~np.isfinite(spread_error)
        drift: Any = 0.0
        if kind == "layer":
            drift = slack * _mean(np.abs(x) + radius)  # of the first mean
            x = x - _mean(x)
            radius = radius + _mean(radius)
            size = np.abs(x) + radius
            radius = radius + 3 * FP32_ROUNDING * size + slack * (_mean(size) + 2 * drift) + drift * (not corrected)
        spread = np.sqrt(_mean(x**2))
        largest = (spread + spread_error) ** 2 + drift**2
        error = slack * (3 if kind == "layer" else 1) * largest + drift**2 * (not corrected) + _TINY
        least = (1 - 8 * FP32_ROUNDING) / np.sqrt((spread + spread_error) ** 2 + error + eps)
        most = (1 + 8 * FP32_ROUNDING) / np.sqrt(np.fmax(np.maximum(spread - spread_error, 0) ** 2 - error, 0) + eps)
        most = np.where(np.isfinite(spread), most, least)
        overflows = np.isfinite(spread) & (largest * width * (1 + slack) > _HUGE)
        unsure = unsure | overflows | np.isinf(most)
        low, high = x - radius, x + radius
        return Bounds(
            x / np.sqrt(spread**2 + eps),
            np.where(unsure, -np.inf, low * np.where(low < 0, most, least)),
            np.where(unsure, np.inf, high * np.where(high < 0, least, most)),
            unsure | np.any(np.broadcast_to(values.may_be_nan, x.shape), axis=-1, keepdims=True),
        )


def norm_bounds(
    values: Bounds,
    kind: str,
    eps: Array | float,
    weight: Array,
    bias: Array | None = None,
    offset: bool = False,
    additions: int | None = None,
    corrected: bool = True,
) -> Bounds:
    """Returns a whole norm's bounds, with its two products in either order. `offset` adds 1 to the weight."""
    unit, factor = _unit_bounds(values, kind, eps, additions, corrected), weight + float(offset)
    with np.errstate(all="ignore"):
        ends = unit.low * factor, unit.high * factor
        low, high = np.minimum(*ends), np.maximum(*ends)
        margin = 4 * FP32_ROUNDING * np.maximum(np.abs(low), np.abs(high)) + _TINY
        is_open = np.isinf(unit.low) & np.isinf(unit.high)
        low, high = np.where(is_open, -np.inf, low - margin), np.where(is_open, np.inf, high + margin)
        weighed = Bounds(unit.value * factor, low, high, unit.may_be_nan)
    return weighed if bias is None else bound(Call("add", ("y", "bias")), {"y": weighed, "bias": Bounds.exactly(bias)})
