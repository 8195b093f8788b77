"""Describes where a tile keeps each element in shared memory, and writes the C++ that says so."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from cutgen.core.errors import Refused, quoted
from cutgen.cute.elements import element
from cutgen.cute.formula import CPP_HELPERS, Formula
from cutgen.cute.layout import Ints, Layout, Swizzle, as_layout
from cutgen.cute.notation import evaluate

_OFFSET_BITS = 20
MAX_ELEMENTS = 1 << _OFFSET_BITS
ZIGZAG_COLS = 16

_NAMES = {"r": "r", "row": "r", "c": "c", "col": "c"}


def _swizzle(given: Swizzle | Sequence[int] | str) -> Swizzle:
    if isinstance(given, Swizzle):
        return given
    if isinstance(given, str):
        numbers = r" ?, ?".join([r"(-?\d{1,9})"] * 3)
        if parts := re.fullmatch(rf"(?:cute::)?(?:Swizzle|Sw|S)?[<(]? ?{numbers} ?[>)]?(?:{{}})?", given.strip()):
            return Swizzle(*map(int, parts.groups()))
    elif isinstance(given, Sequence) and len(given) == 3:
        return Swizzle(*given)
    raise Refused(f"--xor takes B,M,S, such as 3,3,3, and not {quoted(given)}. An expression goes in --formula.")


def _count(value: object, flag: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= MAX_ELEMENTS:
        raise Refused(f"{flag} is a whole number from {least} to {MAX_ELEMENTS:,}, and not {quoted(value)}.")
    return int(value)


class Tile:
    """A tile stores its rows one after another, unless the keywords say otherwise.

    `zigzag` keeps the tile as layers of 16 columns. `pad` adds elements to each stored row. `formula` gives an
    element's column in its stored row, from `r` and `c`; or `xor` swizzles its offset. Or `layout` says it all.
    """

    def __init__(
        self,
        rows: int,
        cols: int,
        dtype: object = "fp32",
        *,
        pad: int = 0,
        xor: Swizzle | Sequence[int] | str | None = None,
        formula: str | None = None,
        zigzag: bool = False,
        layout: Layout | str | None = None,
    ) -> None:
        self.rows, self.cols, self.pad = _count(rows, "--rows", 1), _count(cols, "--cols", 1), _count(pad, "--pad", 0)
        if self.rows * self.cols > MAX_ELEMENTS:
            raise Refused(
                f"{rows}x{cols} is far more than shared memory holds. The limit is {MAX_ELEMENTS:,} elements."
            )
        self.element, self.zigzag = element(dtype), zigzag
        self.xor = None if xor is None else _swizzle(xor)
        self.formula = None if formula is None else Formula(formula)
        self.given = None if layout is None else read_tile_layout(layout)
        if self.given and (pad or zigzag or self.xor or self.formula):
            raise Refused("--layout places every element, so leave out --pad, --xor, --formula and --zigzag.")
        if self.xor and self.formula:
            raise Refused("--xor and --formula are two ways to give the swizzle. Use one.")
        if zigzag and cols % ZIGZAG_COLS:
            raise Refused(f"--zigzag needs a multiple of {ZIGZAG_COLS} columns, and there are {cols}.")
        self.layer_cols = ZIGZAG_COLS if zigzag else self.cols
        self.pitch = self.layer_cols + self.pad
        if self.given or self.formula:
            self._check_places()

    def _check_places(self) -> None:
        if self.given and [mode.size for mode in self.given] != [self.rows, self.cols]:
            raise Refused(f"the layout {self.given} is not {self.rows}x{self.cols}.")
        if self.given and self.given.pointer_bits not in (0, self.element.bits):
            raise Refused(f"the layout is for {self.given.pointer_bits}-bit elements, unlike {self.element}.")
        flat = self.offsets.ravel()
        if flat.min() < 0 or flat.max() >> 31:
            raise Refused(f"the layout's offsets run from {flat.min()} to {flat.max()}, and must be ints from 0 up.")
        order = np.argsort(flat, kind="stable")
        if (same := np.flatnonzero(np.diff(flat[order]) == 0)).size:
            first, second = (divmod(int(place), self.cols) for place in order[same[0] : same[0] + 2])
            raise Refused(
                f"elements {first} and {second} collide: {self.name} puts both at offset {flat[order[same[0]]]}."
            )

    @cached_property
    def _columns(self) -> tuple[Ints, str]:
        """Returns the formula's values for one layer, and its C++."""
        assert self.formula
        variables = {"r": np.arange(self.rows)[:, None], "c": np.arange(self.layer_cols)[None, :]}
        if len(results := self.formula.evaluate(variables, _NAMES)) != 1:
            raise Refused("--formula is one expression: the physical column of row r and logical column c.")
        columns = results[0][0]
        if (outside := np.argwhere((columns < 0) | (columns >= self.pitch))).size:
            row, col = map(int, outside[0])
            raise Refused(
                f"the formula sends ({row}, {col}) to column {columns[row, col]}, outside a stored row of "
                f"{self.pitch}. It gives the column alone; --pad lengthens the row."
            )
        return results[0]

    @cached_property
    def _unswizzled(self) -> Layout:
        if self.layer_cols == self.cols:
            return Layout((self.rows, self.cols), (self.pitch, 1))
        shape = (self.rows, (self.layer_cols, self.cols // self.layer_cols))
        return Layout(shape, (self.pitch, (1, self.rows * self.pitch)))

    def at(self, rows: Ints, cols: Ints) -> Ints:
        """Returns the offsets, in elements, of arrays of coordinates."""
        if self.given:
            return self.given.at(rows + cols * self.rows)
        layers, columns = np.divmod(cols, self.layer_cols)
        columns = self._columns[0][rows, columns] if self.formula else columns
        offsets: Ints = (layers * self.rows + rows) * self.pitch + columns
        return self.xor(offsets) if self.xor else offsets

    @cached_property
    def offsets(self) -> Ints:
        return self.at(np.arange(self.rows)[:, None], np.arange(self.cols)[None, :])

    @cached_property
    def elements(self) -> int:
        """Returns the length of the array that holds it. The last row is padded too, as in `tile[32][33]`."""
        return max(self.cols // self.layer_cols * self.rows * self.pitch, int(self.offsets.max()) + 1)

    def _bytes(self, elements: int) -> int:
        return -(-elements * self.element.bits // 8)

    @property
    def bytes(self) -> int:
        return self._bytes(self.elements)

    @property
    def wasted_bytes(self) -> int:
        return self.bytes - self._bytes(self.rows * self.cols)

    @cached_property
    def swizzle(self) -> Swizzle | None:
        """Returns the swizzle that was given, or the one that the formula equals. One of no bits changes nothing."""
        if not self.formula:
            return self.given.element_swizzle if self.given else self.xor
        plain = self._unswizzled.indices()
        target = int(np.bitwise_or.reduce((plain ^ self.offsets).ravel()))
        if not target:
            return Swizzle(0, 0, 0)
        sources = (
            target << shift if shift > 0 else target >> -shift for shift in range(-_OFFSET_BITS, _OFFSET_BITS + 1)
        )
        candidates = filter(None, (Swizzle.between(source, target) for source in sources))
        return next((candidate for candidate in candidates if np.array_equal(candidate(plain), self.offsets)), None)

    @property
    def layout(self) -> Layout | None:
        """Returns the tile's CuTe layout, or None for a formula that equals no swizzle."""
        if self.given or (self.formula and not self.swizzle):
            return self.given
        swizzle = self.swizzle if self.swizzle and self.swizzle.bits else None
        return Layout(self._unswizzled.shape, self._unswizzled.stride, 0, swizzle)

    @property
    def name(self) -> str:
        padding = self.pad and f"pad {self.pad}"
        parts = (self.zigzag and "zigzag", padding, self.formula, self.xor and self.xor.cpp, self.given)
        return ", ".join(str(part) for part in parts if part) or "plain"

    @property
    def args(self) -> list[str]:
        """Returns the flags that ask for this way of storing the tile."""
        xor = self.xor and f"{self.xor.bits},{self.xor.base},{self.xor.shift}"
        values = {"--pad": self.pad, "--xor": xor, "--formula": self.formula, "--layout": self.given}
        words = [word for flag, value in values.items() if value for word in (flag, str(value))]
        return ["--zigzag", *words] if self.zigzag else words

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols} {self.element}, {self.name}"

    def __repr__(self) -> str:
        return f"<Tile {self}>"

    def offset_cpp(self) -> str:
        """Returns the C++ function `offset(r, c)`, after any that it calls. It needs no header."""
        qualifiers, body = "__host__ __device__ constexpr int", []
        if self.formula:
            layers = self.layer_cols != self.cols
            if layers:
                body += [f"int const row = c / {self.layer_cols} * {self.rows} + r;", f"c %= {self.layer_cols};"]
            linear = f"{'row' if layers else 'r'} * {self.pitch} + {self._columns[1]}"
        else:
            layout = self.given or self._unswizzled
            terms = [*_terms("r", layout[0]), *_terms("c", layout[1]), layout.offset]
            linear = " + ".join(str(term) for term in terms if term) or "0"
        if not self.formula and (swizzle := self.swizzle) and swizzle.bits:
            moved = f">> {swizzle.shift}" if swizzle.shift > 0 else f"<< {-swizzle.shift}"
            body += [f"int const i = {linear};", f"return i ^ ((i & {swizzle.source:#x}) {moved});"]
        else:
            body += [f"return {linear};"]
        lines = [
            f"{qualifiers} {name}(int a, int b) {{ return {value}; }}"
            for name, value in CPP_HELPERS.items()
            if name in linear
        ]
        return "\n".join([*lines, f"{qualifiers} offset(int r, int c) {{", *(f"  {line}" for line in body), "}"])

    def cpp(self) -> str:
        """Returns what to paste into a kernel: plain CUDA C++, and the same as a CuTe type."""
        array = f"{self.element.cpp} tile[{self.elements}]"
        if self.element.bits < 8:
            array = f"uint8_t tile[{self.bytes}]"
        lines = ["#include <cute/tensor.hpp>", "", f"// {self}. Element (r, c) is at offset(r, c).", self.offset_cpp()]
        lines += [f"__shared__ __align__(16) {array};"]
        if layout := self.layout:
            alias = re.sub(r"\b(?=[A-Za-z])", "cute::", layout.cpp).replace(", cute::Layout", ",\n    cute::Layout")
            lines += ["", "// The same in CuTe.", f"using SmemLayout = {alias};"]
        return "\n".join(lines)


def _terms(name: str, mode: Layout) -> list[str]:
    """Returns the C++ terms that one coordinate adds to an offset."""
    terms, below = [], 1
    for extent, stride in mode.leaves:
        if extent > 1 and stride:
            term = f"{name} / {below}" if below > 1 else name
            term = f"{term} % {extent}" if below * extent < mode.size else term
            terms.append(term if stride == 1 else f"{term} * {stride}")
        below *= extent
    return terms


def read_tile_layout(given: Layout | str) -> Layout:
    layout = as_layout(evaluate(given) if isinstance(given, str) else given)
    if layout.rank != 2:
        raise Refused(
            f"a tile's layout has two modes, rows and columns, and {layout} has {layout.rank}. Slice it: L(_,_,0)."
        )
    return layout
