"""Evaluates an expression in float64, and bounds every value that a correct fp32 functor can return for it.

The bounds are intervals, so a comparison that the accumulator's error could tip either way allows both outcomes,
and exact inputs through correctly rounded operations allow exactly one.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.epilogue.expr import Expr, fold
from cutgen.epilogue.ops import Op

Array = NDArray[Any]

FP32_ROUNDING = 2.0**-24  # the most relative error of one rounding to nearest
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Bounds:
    """The true value, and the range allowed around it. Where only NaN is allowed, `low` and `high` are NaN."""

    value: Any
    low: Any
    high: Any
    may_be_nan: Any = False

    @classmethod
    def exactly(cls, value: ArrayLike) -> "Bounds":
        value = np.asarray(value, np.float64)
        return cls(value, value, value)

    @classmethod
    def in_fp32(cls, value: ArrayLike) -> "Bounds":
        """Returns a value as a functor is given it. Only an integer beyond 2^24 is changed by that."""
        return cls.exactly(_to_fp32(value))

    @classmethod
    def around(cls, value: Any, radius: Any) -> "Bounds":
        return cls(value, _to_fp32(value - radius), _to_fp32(value + radius))

    @property
    def ends(self) -> tuple[Array, Array, Array]:
        return self.value, self.low, self.high

    def broadcast_to(self, shape: tuple[int, ...]) -> "Bounds":
        return Bounds(*(np.broadcast_to(part, shape) for part in (*self.ends, self.may_be_nan)))

    def map(self, function: Callable[[Array], Array]) -> "Bounds":
        """Returns the bounds once a function has moved or selected the elements."""
        return Bounds(*(function(np.broadcast_to(part, self.value.shape)) for part in (*self.ends, self.may_be_nan)))

    @classmethod
    def joined(cls, *pieces: "Bounds") -> "Bounds":
        """Returns pieces side by side, along the last axis."""
        whole = [piece.broadcast_to(piece.value.shape) for piece in pieces]
        return cls(
            *(np.concatenate(parts, -1) for parts in zip(*((*p.ends, p.may_be_nan) for p in whole), strict=True))
        )

    def allows(self, got: Array, dtype: DTypeLike) -> Any:
        """Returns which elements of `got` lie between the ends, once those are rounded to `dtype`."""
        if np.dtype(dtype).kind == "i" and np.dtype(dtype).itemsize > 1:  # fp32 may be too narrow for it
            return got == self.value
        with np.errstate(all="ignore"):
            low, high = (rounded(end, dtype) for end in (self.low, self.high))
            return np.where(np.isnan(got), self.may_be_nan | np.isnan(low), (low <= got) & (got <= high))


def rounded(values: ArrayLike, dtype: DTypeLike) -> Array:
    """Rounds fp32 values as a kernel stores them: to nearest, and in 8 bits saturated. An int8 NaN is 0."""
    values, dtype = np.asarray(values, np.float32), np.dtype(dtype)
    if dtype == np.int8:
        values = np.clip(np.rint(np.nan_to_num(values)), -128, 127)
    elif dtype.itemsize == 1:
        largest = next(value for name, value in LARGEST.items() if DTYPES[name].numpy == dtype)
        values = np.clip(values, -largest, largest)
    return values.astype(dtype).astype(np.float64)


def _to_fp32(values: ArrayLike) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(values, np.float32).astype(np.float64)


def are_small_integers(limit: int, *arrays: Array) -> bool:
    return all(np.all((values == np.round(values)) & (np.abs(values) <= limit)) for values in arrays)


def _extremes(op: Op, arg: Bounds, args: list[Bounds]) -> list[Any]:
    """Returns the values of one argument at which the operation can be least or greatest."""
    points = [arg.low]
    if arg.high is not arg.low:
        points.append(arg.high)
        extrema: list[Any] = [np.maximum(args[0].low, args[1].low)] if op.name in ("eq", "ne") else list(op.extrema)
        if op.turn is not None:
            # Any crest and trough will do for a whole period, whose ends may be too large to have a phase.
            is_whole = arg.high - arg.low >= 2 * np.pi
            first = op.turn + np.where(is_whole, 0, np.ceil((arg.low - op.turn) / np.pi)) * np.pi
            points += [np.where(is_whole, x, np.clip(x, arg.low, arg.high)) for x in (first, first + np.pi)]
        points += [np.clip(x, arg.low, arg.high) for x in extrema if np.any((arg.low < x) & (x < arg.high))]
        if np.isinf(arg.low).any() or np.isinf(arg.high).any():  # at infinity itself a function may be NaN
            points += [np.clip(end, arg.low, arg.high) for end in (-_LARGEST, _LARGEST)]
    if np.any(arg.may_be_nan):
        points.append(np.where(arg.may_be_nan, np.nan, arg.low))
    return points


def _apply(op: Op, args: list[Bounds]) -> Bounds:
    low: Any = None
    high: Any = None
    may_be_nan: Any = False
    for corner in itertools.product(*(_extremes(op, arg, args) for arg in args)):
        result = op.numpy(*corner)
        low, high = (result, result) if low is None else (np.fmin(low, result), np.fmax(high, result))
        may_be_nan = may_be_nan | np.isnan(result)
    if op.error:
        low, high = (
            np.where(np.isinf(end), end, end + sign * op.error(end)) for end, sign in ((low, -1.0), (high, 1.0))
        )
    if op.name in ("div", "rsqrt"):  # a pole, whose side depends even on the sign of a zero
        pole = (args[-1].low <= 0) & (args[-1].high >= 0)
        low, high, may_be_nan = np.where(pole, -np.inf, low), np.where(pole, np.inf, high), may_be_nan | pole
    least = _to_fp32(low)
    return Bounds(op.numpy(*(arg.value for arg in args)), least, least if high is low else _to_fp32(high), may_be_nan)


def bound(expr: Expr, values: Mapping[str, Bounds]) -> Bounds:
    with np.errstate(all="ignore"):
        return fold(expr, lambda leaf: values[leaf] if isinstance(leaf, str) else Bounds.exactly(leaf), _apply)
