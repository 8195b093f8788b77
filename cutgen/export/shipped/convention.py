"""Maps PyTorch's tensors to a Signature's arguments: tokens are on any leading axes, and weights are as stored.

Sizes may be symbolic here, so nothing may depend on the value of one. This module does not import PyTorch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from .shapes import Shape, infer_sizes, packed_strides, tensor_strides
from .signature import Argument, Extent, Signature

T = TypeVar("T")
_LINEAR_NAMES = {"a": "x", "b": "weight"}


class Parameter(NamedTuple):
    """Describes an argument as a call sees it. With `has_tokens`, its rows are the first tensor's leading axes."""

    argument: Argument
    name: str
    has_tokens: bool
    is_transposed: bool

    def reordered(self, values: Sequence[T]) -> tuple[T, ...]:
        """Reorders a value for each axis, from the kernel's order to the call's, or back."""
        return (*values[:-2], values[-1], values[-2]) if self.is_transposed else tuple(values)

    def shape(self, sizes: Mapping[str, int], tokens: Shape) -> Shape:
        own = self.reordered([extent.of(sizes) for extent in self.argument.axes])
        return (*tokens, *own[1:]) if self.has_tokens else own

    @property
    def extents(self) -> str:
        own = self.reordered(list(map(str, self.argument.axes)))
        return f"[{', '.join(('...', *own[1:]) if self.has_tokens else own)}]" if own else "scalar"


class Sized(NamedTuple):
    sizes: dict[str, int]
    tokens: Shape


def _is_transposed(argument: Argument) -> bool:
    """Returns whether a call gives the argument with K last, as checkpoints hold weights and square blocks' scales."""
    rows, cols = argument.rows, argument.cols
    if not rows or not cols or argument.inner or {rows.size, cols.size} != {"n", "k"}:
        return False
    if rows.group > 1 or cols.group > 1:
        return rows.group == cols.group
    return argument.role == "weight" and bool(rows == Extent("k") or argument.stack or not argument.row_major)


class Convention:
    """A call passes the tensors of `given` in order, then the Signature's keywords. It returns those of `fresh`."""

    def __init__(self, signature: Signature) -> None:
        # The tokens are the rows of the first tensor, or of the ids that gather from it.
        self.signature, self._leader = (
            signature,
            next((i for i, own in enumerate(signature.positional) if own.is_flat), 0),
        )
        first = signature.arguments[self._leader]
        tokens = None if first.stack or first.inner or not (first.cols or first.is_flat) else first.rows
        taken = {argument.name for argument in signature.arguments}

        def parameter(argument: Argument) -> Parameter:
            is_packed = argument.role == "weight" and not _is_transposed(argument)
            name = argument.name if is_packed else _LINEAR_NAMES.get(argument.name, argument.name)
            has_tokens = bool(tokens) and argument.rows == tokens and not argument.stack and argument.role != "weight"
            unique = f"{name}_" if name != argument.name and name in taken else name
            return Parameter(argument, unique, has_tokens, _is_transposed(argument))

        self.parameters = list(map(parameter, signature.arguments))
        self.fresh = [own for own in self.parameters if own.argument.role == "output" and not own.argument.updated]
        self.given = [own for own in self.parameters if own not in self.fresh]

    def sizes(self, shapes: Sequence[Shape | None], keywords: Sequence[int]) -> Sized:
        """Returns the sizes that the shapes imply, or raises ValueError. A number, or None, has no shape."""
        leader, leading = self.given[self._leader], tuple(shapes[self._leader] or ())
        tokens = () if not leader.has_tokens else leading if leader.argument.is_flat else leading[:-1]
        supplied = [(own, shape) for own, shape in zip(self.given, shapes, strict=True) if shape is not None]
        seen = {}
        for own, shape in supplied:
            rank = len(own.argument.axes)
            if not rank:
                continue
            if own.has_tokens and len(shape) == len(tokens) + rank - 1:
                seen[own.argument.name] = (math.prod(tokens), *shape[len(tokens) :])
            elif not own.has_tokens and len(shape) == rank:
                seen[own.argument.name] = own.reordered(shape)
            elif rank > 1 and not self.signature.only_adds_sizes(own.argument):
                raise ValueError(f"{own.name} is {shape}, but must be {own.extents}{_hint(own)}.")
        named = dict(zip((name for name, _ in self.signature.keywords), keywords, strict=True))
        sizes = infer_sizes(self.signature, seen, named)[0]
        if missing := [name for name in self.signature.sizes if name not in sizes]:
            own, shape = next(pair for pair in supplied if missing[0] in (axis.size for axis in pair[0].argument.axes))
            raise ValueError(f"{own.name} is {shape}, but must be {own.extents}.")
        for own, shape in supplied:
            wanted = own.shape(sizes, tokens)
            # Checkpoints keep a column of scales as [N, 1], and a lone one as [1].
            accepted = [wanted, (*wanted, 1)] if len(own.argument.axes) < 2 else [wanted]
            if not any(len(shape) == len(other) and shape == other for other in accepted):
                raise ValueError(f"{own.name} is {shape}, but must be {wanted}: {own.extents}{_hint(own)}.")
        return Sized(sizes, tokens)


def _hint(own: Parameter) -> str:
    return ", as a Linear stores its weight" if own.is_transposed and own.argument.name == "b" else ""


def strides_of(own: Parameter, shape: Shape, strides: Sequence[int]) -> tuple[int, int, int]:
    """Returns the row, column and stack strides of a given tensor, whose tokens are on one axis."""
    rank = len(own.argument.axes)
    return tensor_strides(own.argument, own.reordered(shape[:rank]), own.reordered(strides[:rank]))


def packed(own: Parameter, sizes: Mapping[str, int]) -> tuple[int, int, int]:
    """Returns the row, column and stack strides of a fresh output."""
    argument = own.argument
    strides = list(packed_strides(argument, tuple(extent.of(sizes) for extent in argument.axes)))
    stack, rows, cols = (strides.pop(0) if axis else 0 for axis in (argument.stack, argument.rows, argument.cols))
    return rows, cols, stack


def order_of(own: Parameter, rank: int) -> tuple[int, ...] | None:
    """Returns a packed tensor's axes from the outermost in memory, or None where that is their own order."""
    argument = own.argument
    if not (argument.rows and argument.cols) or argument.row_major != own.is_transposed:
        return None
    cols, first = rank - 1 - bool(argument.inner), int(bool(argument.stack))
    return (*range(first), cols, *range(first, cols), *range(cols + 1, rank))
