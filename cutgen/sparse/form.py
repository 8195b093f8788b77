"""Implements packed format 1, as formats/sparse/weight.hpp reads it, for numpy arrays and torch tensors."""

import math
from dataclasses import dataclass

import numpy as np

from cutgen.core.arrays import Array, interleaved, library, padded

FORMAT = 1
UNIT_ROWS, UNIT_DEPTH = 64, 256
UNIT_VALUES = UNIT_ROWS * UNIT_DEPTH // 2
UNIT_WORDS = UNIT_ROWS * UNIT_DEPTH // 32  # each group of four has two 2-bit positions


def bits_of(array: Array) -> Array:
    """Returns the same bytes as integers, which both libraries can compare and select whatever the floats were."""
    return array.view(getattr(library(array), f"int{8 * array.itemsize}"))


def magnitudes(bits: Array) -> Array:
    """Returns integers in the order of the floats' absolute values. Both zeros give 0, and NaN is the largest."""
    return bits & ((1 << 8 * bits.itemsize - 1) - 1)


def quarters(array: Array) -> list[Array]:
    """Returns the first, second, third and fourth elements of every group."""
    return [array[..., i::4] for i in range(4)]


def _permuted(array: Array, order: tuple[int, ...]) -> Array:
    """Reorders the last axes."""
    return library(array).moveaxis(array, [axis - len(order) for axis in order], list(range(-len(order), 0)))


@dataclass(frozen=True)
class Order:
    """Says how a unit is stored: its 64 rows, end to end, are read as `axes`, which then take the order `stored`."""

    axes: tuple[int, ...]
    stored: tuple[int, ...]

    def to_units(self, matrix: Array) -> Array:
        """Rearranges [halves, rows, columns] into a contiguous [halves, blocks, units, a unit's elements]."""
        (halves, rows, cols), size = matrix.shape, math.prod(self.axes)
        grid = halves, rows // UNIT_ROWS, cols * UNIT_ROWS // size
        units = matrix.reshape(*grid[:2], UNIT_ROWS, grid[2], size // UNIT_ROWS).swapaxes(2, 3)
        return _permuted(units.reshape(*grid, *self.axes), self.stored).reshape(-1).reshape(*grid, size)

    def from_units(self, units: Array) -> Array:
        halves, down, across, size = units.shape
        stored = units.reshape(halves, down, across, *(self.axes[axis] for axis in self.stored))
        rows = _permuted(stored, tuple(map(self.stored.index, range(len(self.axes)))))
        rows = rows.reshape(halves, down, across, UNIT_ROWS, size // UNIT_ROWS).swapaxes(2, 3)
        return rows.reshape(halves, down * UNIT_ROWS, across * size // UNIT_ROWS)

    def places(self) -> Array:
        """Returns where each element of each of a unit's rows is stored."""
        return self.from_units(np.arange(math.prod(self.axes)).reshape(1, 1, 1, -1))[0]


def value_order(size: int) -> Order:
    """Returns the order for values of `size` bytes: every row's first 16 bytes, then every row's next 16."""
    return Order((UNIT_ROWS, UNIT_DEPTH // 2 * size // 16, 16 // size), (1, 0, 2))


def metadata_order(size: int) -> Order:
    """Returns the order of the metadata's bytes: for each 64 of K, a word for each thread of a warpgroup.

    Four threads serve two rows that are 8 apart. Each has 16 of K for both rows; or in FP8, 32 of K for one.
    """
    warps, apart, lines, words = 4, 2, 8, UNIT_DEPTH // 64
    return Order((warps, apart, lines, words, 2 * size, 4 // size), (3, 0, 2, 4, 1, 5))


def pack(bits: Array) -> tuple[Array, Array]:
    """Returns the values and metadata of a 2:4 weight of [halves, rows, K], whose zeros are all +0."""
    xp, size = library(bits), bits.itemsize
    a, b, c, d = quarters(padded(bits, UNIT_ROWS, UNIT_DEPTH))
    # The two positions ascend. A group with fewer than two non-zeros fills up with zeros from its end.
    first_is_a = a != 0
    first_is_b, second_is_b = ~first_is_a & (b != 0), first_is_a & (b != 0)
    second_is_c = (first_is_a | first_is_b) & (c != 0)
    firsts = xp.where(first_is_a, a, xp.where(first_is_b, b, c))
    seconds = xp.where(second_is_b, b, xp.where(second_is_c, c, d))
    first = 2 - 2 * first_is_a.view(xp.uint8) - first_is_b.view(xp.uint8)
    second = 3 - 2 * second_is_b.view(xp.uint8) - second_is_c.view(xp.uint8)
    nibbles = first | second << 2
    metadata = metadata_order(size).to_units(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
    return value_order(size).to_units(interleaved([firsts, seconds])), _viewed(metadata, "int32", UNIT_WORDS)


def _viewed(units: Array, dtype: str, length: int) -> Array:
    xp = library(units)
    if not math.prod(units.shape):  # torch does not reinterpret an empty tensor
        return xp.zeros((*units.shape[:3], length), dtype=getattr(xp, dtype), device=units.device)
    return units.reshape(-1).view(getattr(xp, dtype)).reshape(*units.shape[:3], length)


def metadata_rows(metadata: Array, size: int) -> Array:
    """Returns the metadata as [halves, rows, K / 8], with a byte for each 8 of K."""
    return metadata_order(size).from_units(_viewed(metadata, "uint8", 4 * UNIT_WORDS))


def positions(metadata_bytes: Array) -> tuple[Array, Array]:
    """Returns where in each group of a row its first and its second value belong."""
    nibbles = interleaved([metadata_bytes & 15, metadata_bytes >> 4])
    return nibbles & 3, nibbles >> 2


def expand(kept: Array, metadata_bytes: Array) -> Array:
    """Rebuilds dense rows from their kept values and their metadata."""
    where, (first, second) = library(kept).where, positions(metadata_bytes)
    return interleaved([where(first == i, kept[..., ::2], where(second == i, kept[..., 1::2], 0)) for i in range(4)])


def unpack(values: Array, metadata: Array) -> Array:
    """Returns the bits of the weight as [halves, rows, K], with its padding."""
    return expand(value_order(values.itemsize).from_units(bits_of(values)), metadata_rows(metadata, values.itemsize))
