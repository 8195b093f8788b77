"""How a reference reads a kernel's arguments, and states what the kernel must have stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cutgen.epilogue.bounds import Array, Bounds

Positions = Any  # along one axis: a list or an array of them, or None for all


class Reader(Protocol):
    def __call__(self, name: str, /, *index: Positions) -> Array:
        """Returns part of an argument in its `full_shape`, as float64; or as int64, for an index argument.

        An axis that is absent or shared stays of length 1.
        """


@dataclass(frozen=True)
class Expected:
    """The bounds of part of an output. `index` is as a Reader takes it.

    A quantised output is compared using the scales that it was stored with. `scales` reads them after the run.
    """

    name: str
    index: tuple[Positions, ...]
    bounds: Bounds
    scales: Callable[[Reader], Array] | None = None


@dataclass
class OutputPart:
    """The part of `out` that is being checked, as one epilogue step hands it to the next."""

    index: tuple[Positions, Positions, Positions]  # its batches, rows and columns
    out: Bounds
    read: Reader
    known: dict[str, Bounds]  # the names that an expression may read, and the matrices stored so far
    is_whole: bool = True
    scales: Callable[[Reader], Array] | None = None

    def block_of_each_column(self, block: int) -> Array:
        columns = self.index[2]
        return np.floor_divide(np.arange(self.out.value.shape[-1]) if columns is None else columns, block)

    def index_of_blocks(self, block: int) -> tuple[Positions, ...]:
        """Returns the index of an output that has one value for each `block` columns of this part."""
        return *self.index[:2], np.unique(self.block_of_each_column(block))
