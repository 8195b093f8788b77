"""Defines layouts and swizzles, as frozen values that print as CuTe's do."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pycute
from numpy.typing import NDArray

from cutgen.core.errors import Refused
from cutgen.cute import tuples
from cutgen.cute.tuples import IntTuple, int_tuple, leaves, show, wrap

Ints: TypeAlias = NDArray[np.int64]
Offsets = TypeVar("Offsets", int, Ints)

MAX_LISTED = 1 << 22  # indices that are ever held in memory at once


@dataclass(frozen=True)
class Swizzle:
    """`Swizzle<B,M,S>` XORs the B bits from bit M up with the B bits that are S places above them."""

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for name in ("bits", "base", "shift"):
            if isinstance(value := int_tuple(getattr(self, name), "a swizzle"), tuple):
                raise Refused("a swizzle is three integers, as in Swizzle<3,3,3>.")
            object.__setattr__(self, name, value)
        if self.bits < 0 or self.base < 0:
            raise Refused(f"{self.cpp} is undefined: B and M cannot be negative.")
        if abs(self.shift) < self.bits:
            raise Refused(f"{self.cpp} is undefined: |S| must be at least B, or the two groups of bits overlap.")
        if self.base + self.bits + abs(self.shift) > 31:
            raise Refused(f"{self.cpp} is undefined: B + M + |S| must be at most 31, since CuTe's masks are ints.")

    @classmethod
    def between(cls, source: int, target: int) -> "Swizzle | None":
        """Returns the swizzle that XORs the bits of the mask `source` into those of `target`, if there is one."""
        if source <= 0 or target <= 0 or source & target or (source | target) >> 31:
            return None
        high, low = ((mask & -mask).bit_length() - 1 for mask in (source, target))
        bits = source.bit_count()
        if not source >> high == target >> low == (1 << bits) - 1:
            return None
        return cls(bits, min(high, low), high - low)

    @property
    def source(self) -> int:
        """Returns the mask of the bits that are read."""
        return ((1 << self.bits) - 1) << (self.base + max(self.shift, 0))

    @property
    def target(self) -> int:
        """Returns the mask of the bits that are flipped."""
        return ((1 << self.bits) - 1) << (self.base - min(self.shift, 0))

    @property
    def cpp(self) -> str:
        return f"Swizzle<{self.bits},{self.base},{self.shift}>"

    def __call__(self, offset: Offsets) -> Offsets:
        picked = offset & self.source
        return offset ^ (picked >> self.shift if self.shift >= 0 else picked << -self.shift)

    def __str__(self) -> str:
        return f"Sw<{self.bits},{self.base},{self.shift}>"


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """Maps a coordinate to `swizzle(offset + coordinate . stride)`. Without a stride, it is column-major.

    `offset` is what slicing adds to a tensor's pointer. With `pointer_bits`, the swizzle is on the byte addresses of
    elements of that many bits, as in CuTe's `smem_ptr[16b]`; indices still count elements.
    """

    shape: IntTuple
    stride: IntTuple
    offset: int
    swizzle: Swizzle | None
    pointer_bits: int

    def __init__(
        self,
        shape: IntTuple,
        stride: "IntTuple | None" = None,
        offset: int = 0,
        swizzle: Swizzle | None = None,
        pointer_bits: int = 0,
    ) -> None:
        shape = int_tuple(shape, "a shape")
        if min(leaves(shape)) < 1:
            raise Refused(f"every extent of a shape is at least 1, unlike in {show(shape)}.")
        if tuples.product(shape) > tuples.MAX_INDEX:
            raise Refused("a layout's size must fit in 64 bits.")
        stride = tuples.compact(shape) if stride is None else int_tuple(stride, "a stride")
        if not tuples.congruent(shape, stride):
            raise Refused(f"the shape {show(shape)} and the stride {show(stride)} are not congruent: they nest apart.")
        self.__dict__.update(shape=shape, stride=stride, offset=offset, swizzle=swizzle, pointer_bits=pointer_bits)
        if abs(offset) + self.cosize > tuples.MAX_INDEX:
            raise Refused("a layout's indices must fit in 64 bits.")
        if pointer_bits and (pointer_bits.bit_count() != 1 or (swizzle and pointer_bits > 8 << swizzle.base)):
            raise Refused(f"{swizzle} on addresses cannot hold elements of {pointer_bits} bits: it would split them.")

    @property
    def size(self) -> int:
        return tuples.product(self.shape)

    @property
    def cosize(self) -> int:
        """Returns the span of the strides. As in CuTe, the offset and the swizzle do not count."""
        return 1 + sum((extent - 1) * abs(step) for extent, step in self.leaves)

    @property
    def rank(self) -> int:
        return len(wrap(self.shape))

    @property
    def depth(self) -> int:
        return tuples.nesting(self.shape)

    @property
    def leaves(self) -> list[tuple[int, int]]:
        """Returns each innermost mode's extent and stride."""
        return list(zip(leaves(self.shape), leaves(self.stride), strict=True))

    @property
    def plain(self) -> "Layout":
        """Returns the layout without its offset and swizzle."""
        return Layout(self.shape, self.stride)

    @property
    def element_swizzle(self) -> Swizzle | None:
        """Returns the swizzle as it acts on indices, and not on byte addresses."""
        if not self.swizzle or not self.pointer_bits:
            return self.swizzle
        log2_bytes = self.pointer_bits.bit_length() - (8).bit_length()
        return replace(self.swizzle, base=self.swizzle.base - log2_bytes)

    def with_modes(self, modes: "Layout") -> "Layout":
        """Returns the shape and stride of `modes`, under this layout's offset and swizzle."""
        return replace(self, shape=modes.shape, stride=modes.stride)

    def __getitem__(self, mode: int) -> "Layout":
        if not isinstance(mode, int) or not 0 <= mode < self.rank:
            raise Refused(f"{self} has no mode {show(mode)}: its rank is {self.rank}.")
        return replace(self, shape=wrap(self.shape)[mode], stride=wrap(self.stride)[mode])

    def __iter__(self) -> Iterator["Layout"]:
        return (self[mode] for mode in range(self.rank))

    def __call__(self, *parts: Any) -> Any:
        """Returns the index at a coordinate or, if the coordinate has a None, the layout of that slice."""
        coord = int_tuple(parts[0] if len(parts) == 1 else parts, "a coordinate", wildcards=True)
        tuples.check_inside(coord, self.shape)
        index = self.offset + int(pycute.crd2idx(coord, self.shape, self.stride))
        if None in leaves(coord):
            shape, stride = (own if coord is None else pycute.slice_(coord, own) for own in (self.shape, self.stride))
            return replace(self, shape=shape, stride=stride, offset=index)
        return swizzle(index) if (swizzle := self.element_swizzle) else index

    def at(self, positions: Ints) -> Ints:
        """Returns the indices at an array of 1-D coordinates. Beyond the size, the last mode runs on."""
        indices = np.full_like(positions, self.offset)
        *inner, (_, last_step) = self.leaves
        for extent, step in inner:
            positions, digit = np.divmod(positions, extent)
            indices += digit * step
        indices += positions * last_step
        return swizzle(indices) if (swizzle := self.element_swizzle) else indices

    def indices(self) -> Ints:
        """Returns every index, in an array with an axis for each mode."""
        if self.size > MAX_LISTED or self.rank > 32:
            raise Refused(f"{self} is too large to list: the limits are {MAX_LISTED:,} elements and 32 modes.")
        return self.at(np.arange(self.size)).reshape([mode.size for mode in self], order="F")

    @property
    def cpp(self) -> str:
        """Returns the static C++ type, in namespace cute."""

        def spell(name: str, value: IntTuple) -> str:
            if isinstance(value, tuple):
                return f"{name}<{', '.join(spell(name, part) for part in value)}>"
            return f"Int<{value}>"

        modes = f"Layout<{spell('Shape', self.shape)}, {spell('Stride', self.stride)}>"
        if not self.swizzle:
            return modes
        middle = f"smem_ptr_flag_bits<{self.pointer_bits}>" if self.pointer_bits else f"Int<{self.offset}>"
        return f"ComposedLayout<{self.swizzle.cpp}, {middle}, {modes}>"

    def __str__(self) -> str:
        modes = f"{show(self.shape)}:{show(self.stride)}"
        if not self.swizzle:
            return modes
        middle = f"smem_ptr[{self.pointer_bits}b](unset)" if self.pointer_bits else self.offset
        return f"{self.swizzle} o {middle} o {modes}"

    @property
    def pointer_offset(self) -> int:
        """Returns the part of the offset that is not printed, because CuTe keeps it in a tensor's pointer."""
        return 0 if self.swizzle and not self.pointer_bits else self.offset

    def __repr__(self) -> str:
        return f"<Layout {self} at offset {self.offset}>" if self.pointer_offset else f"<Layout {self}>"


def as_layout(value: object) -> Layout:
    """Returns a layout as it is, or the column-major layout of a shape."""
    if isinstance(value, Layout):
        return value
    if isinstance(value, str):
        raise Refused("a layout is needed here, not text. `evaluate` reads CuTe's notation.")
    if not isinstance(value, int | tuple | np.integer):
        raise Refused(f"a layout, or a shape as a tuple, is needed here, not {show(value)[:80]}.")
    return Layout(int_tuple(value, "a shape"))


def as_plain(value: object, role: str) -> Layout:
    layout = as_layout(value)
    if layout.swizzle or layout.offset:
        raise Refused(f"{role} cannot have a swizzle or an offset, and {layout} has.")
    return layout


def join(*modes: Layout) -> Layout:
    """Returns the layout with these modes' shapes and strides."""
    return Layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))


def from_leaves(modes: list[tuple[int, int]]) -> Layout:
    """Returns a flat layout. One mode is not wrapped in a tuple, and none is 1:0."""
    if len(modes) > 1:
        return Layout(*zip(*modes, strict=True))  # type: ignore[arg-type]
    return Layout(*modes[0]) if modes else Layout(1, 0)
