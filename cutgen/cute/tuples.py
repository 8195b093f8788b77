"""Works on nested tuples of integers: shapes, strides and coordinates. None stands for CuTe's `_`."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any, TypeAlias

import pycute

from cutgen.core.errors import Refused

IntTuple: TypeAlias = "int | tuple[IntTuple, ...]"
Coord: TypeAlias = "int | tuple[Coord, ...] | None"

MAX_DEPTH = 24
MAX_LEAVES = 256
MAX_INDEX = 2**63 - 1


def show(value: object) -> str:
    """Returns a value as CuTe prints it, without the underscores that mark static integers."""
    if isinstance(value, tuple):
        return f"({','.join(map(show, value))})"
    return "_" if value is None else str(value)


def int_tuple(value: object, what: str, wildcards: bool = False) -> Any:
    """Converts a user's nested sequences to tuples of ints. A refusal calls them `what`."""
    count = itertools.count(1)

    def convert(item: object, level: int) -> Any:
        if isinstance(item, tuple | list) and item:
            if level >= MAX_DEPTH:
                raise Refused(f"{what} nests deeper than {MAX_DEPTH} levels.")
            return tuple(convert(part, level + 1) for part in item)
        if next(count) > MAX_LEAVES:
            raise Refused(f"{what} has more than {MAX_LEAVES} modes.")
        if item is None and wildcards:
            return None
        if isinstance(item, bool) or not isinstance(item, numbers.Integral):
            raise Refused(f"{what} is made of integers, and {show(item)[:80]} is not one.")
        if abs(int(item)) > MAX_INDEX:
            raise Refused(f"{what} has an integer beyond 64 bits.")
        return int(item)

    return convert(value, 0)


def leaves(value: Coord) -> tuple[int, ...]:
    return tuple(pycute.flatten(value))


def product(value: IntTuple) -> int:
    return int(pycute.product(value))


def wrap(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def nesting(value: IntTuple) -> int:
    return 1 + max(map(nesting, value)) if isinstance(value, tuple) else 0


def nest_like(pattern: IntTuple, values: Iterator[Any]) -> Any:
    """Returns the pattern, with each leaf replaced by the next value."""
    return tuple(nest_like(part, values) for part in pattern) if isinstance(pattern, tuple) else next(values)


def congruent(first: IntTuple, second: IntTuple) -> bool:
    return bool(nest_like(first, itertools.repeat(0)) == nest_like(second, itertools.repeat(0)))


def compact(shape: IntTuple, start: int = 1) -> Any:
    """Returns column-major strides. As in C++, and unlike pycute, a mode of size 1 gets stride 0."""
    strides = leaves(pycute.prefix_product(shape, start))
    return nest_like(shape, (0 if extent == 1 else step for extent, step in zip(leaves(shape), strides, strict=True)))


def check_inside(coord: Coord, shape: IntTuple) -> None:
    """Refuses a coordinate outside the shape, where CuTe would silently extend the last mode."""
    if isinstance(coord, tuple):
        if not isinstance(shape, tuple) or len(coord) != len(shape):
            raise Refused(f"the coordinate {show(coord)} does not have the modes of the shape {show(shape)}.")
        for part, extent in zip(coord, shape, strict=True):
            check_inside(part, extent)
    elif coord is not None and not 0 <= coord < product(shape):
        raise Refused(f"coordinate {coord} is outside the shape {show(shape)}, which takes 0 to {product(shape) - 1}.")
