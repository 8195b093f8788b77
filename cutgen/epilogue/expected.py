"""How a reference reads a kernel's arguments, and states what the kernel must have stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from cutgen.epilogue.bounds import Array, Bounds

Positions = Any  # along one axis: a list or an array of them, or None for all


class Reader(Protocol):
    def __call__(self, name: str, /, *index: Positions) -> Array:
        """Returns part of an argument in its `full_shape`, as float64; or as int64, for an index argument.

        An axis that is absent or shared stays of length 1.
        """


def picked_rows(
    read: Reader, table: str, count: int, batches: Positions, ids: Array, columns: Positions = None
) -> Array:
    """Returns the rows of a table that ids of shape (batches, rows, 1) pick. An id outside it picks zeros."""
    exists = (ids >= 0) & (ids < count)
    wanted, places = np.unique(np.where(exists, ids, 0).astype(np.int64), return_inverse=True)
    return np.where(
        exists, np.take_along_axis(read(table, batches, wanted, columns), places.reshape(ids.shape), 1), 0.0
    )


@dataclass(frozen=True)
class Expected:
    """The bounds of part of an output. `index` is as a Reader takes it.

    A quantised output is compared using the scales that it was stored with. `scales` reads them after the run.
    Where several choices are right, `bounds` is a function too, which reads the one that the kernel made.
    """

    name: str
    index: tuple[Positions, ...]
    bounds: Bounds | Callable[[Reader], Bounds]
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
    sizes: Mapping[str, int] = field(default_factory=dict)
    # If the part lacks some columns, this gives the bounds of any that are asked for.
    other_columns: Callable[[Reader, Array], Bounds] | None = None

    @property
    def columns(self) -> Array:
        return np.arange(self.out.value.shape[-1]) if self.index[2] is None else self.index[2]

    def block_of_each_column(self, block: int) -> Array:
        return np.floor_divide(self.columns, block)

    def index_of_blocks(self, block: int) -> tuple[Positions, ...]:
        """Returns the index of an output that has one value for each `block` columns of this part."""
        return *self.index[:2], np.unique(self.block_of_each_column(block))
