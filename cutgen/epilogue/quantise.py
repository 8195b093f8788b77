"""The bounds of a quantiser's scales, and of the values that it stores. steps/scale_out.hpp is the C++."""

from typing import Any

import numpy as np

from cutgen.core.dtypes import LARGEST
from cutgen.epilogue.bounds import FP32_ROUNDING, Array, Bounds, bound
from cutgen.epilogue.expr import Call

BLOCK = 128  # the columns that share a 1x128 scale
SMALLEST_AMAX = float(np.float32(1e-10))  # so that a block of zeros has a scale to divide by


def over_groups(reduce: np.ufunc, values: Array, group: int | None) -> Any:
    """Reduces each `group` of neighbours along the last axis with a ufunc; with None, the whole axis."""
    if group is None or not values.shape[-1]:
        return reduce.reduce(values, axis=-1, keepdims=True, initial=0.0)[..., : int(group is None)]
    return reduce.reduceat(values, np.arange(0, values.shape[-1], group), axis=-1)


def sum_bounds(terms: Bounds, group: int | None) -> Bounds:
    """Returns the bounds of each group's sum of terms that are not negative, added in fp32 in any order."""
    value, low, high = (over_groups(np.add, end, group) for end in terms.ends)
    slack = ((group or terms.value.shape[-1]) + 8) * FP32_ROUNDING
    return Bounds(value, low * (1 - slack), high * (1 + slack))


def amax_bounds(values: Bounds, group: int | None) -> Bounds:
    """Returns the bounds of the largest magnitude in each group. A NaN does not count."""
    sizes = bound(Call("abs", ("x",)), {"x": values})
    least = np.where(sizes.may_be_nan, 0.0, sizes.low)
    return Bounds(*(over_groups(np.fmax, np.fmax(end, 0.0), group) for end in (sizes.value, least, sizes.high)))


def scale_bounds(values: Bounds, dtype: str, group: int | None) -> Bounds:
    """Returns the bounds of the scales computed for each group of columns, or with None for each row."""
    scale = Call("div", (Call("max", ("amax", SMALLEST_AMAX)), LARGEST[dtype]))
    return bound(scale, {"amax": amax_bounds(values, group)})
