"""Describes how a warp goes over a tile: which lane touches which elements, in each instruction."""

from dataclasses import dataclass, replace

import numpy as np

from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.text import counted
from cutgen.cute.atoms import WARP
from cutgen.cute.formula import Formula
from cutgen.cute.layout import Ints
from cutgen.cute.tile import Tile

PATTERNS = ("row", "column", "ldmatrix", "stmatrix", "accumulator")
WIDTHS = (1, 2, 4, 8, 16)

_SPELLINGS = {"rows": "row", "col": "column", "columns": "column", "ldsm": "ldmatrix", "stsm": "stmatrix"}


@dataclass(frozen=True, eq=False)
class Access:
    """`rows` and `cols` hold, for each instruction, where each lane's `vector` elements start. Row -1 is idle."""

    name: str
    width: int  # the bytes of one lane
    vector: int
    rows: Ints
    cols: Ints
    summary: str
    stores: bool

    @property
    def is_matrix(self) -> bool:
        return self.name in ("ldmatrix", "stmatrix")

    def instructions(self, chosen: slice) -> "Access":
        return replace(self, rows=self.rows[chosen], cols=self.cols[chosen])


def _along(lines: int, length: int) -> tuple[Ints, Ints, int]:
    """Runs lanes along lines. Short lines share a warp, and a long one takes several instructions."""
    together, lanes = max(WARP // length, 1), np.arange(WARP)
    first_line, first_place = (grid.reshape(-1, 1) for grid in np.mgrid[0:lines:together, 0:length:WARP])
    line, place = first_line + lanes // length, first_place + lanes % length
    active = (lanes < together * length) & (line < lines) & (place < length)
    return np.where(active, line, -1), np.where(active, place, -1), min(together, lines)


def _blocks(tile: Tile, name: str, shape: tuple[int, int], rows: Ints, cols: Ints) -> tuple[Ints, Ints]:
    """Repeats one instruction's lanes over the tile."""
    if tile.rows % shape[0] or tile.cols % shape[1]:
        raise Refused(
            f"{name} covers {tile.element} in blocks of {shape[0]} rows by {shape[1]} columns, which do not tile "
            f"{tile.rows}x{tile.cols}."
        )
    top, left = (grid.reshape(-1, 1) for grid in np.mgrid[0 : tile.rows : shape[0], 0 : tile.cols : shape[1]])
    return np.where(rows >= 0, top + rows, -1), left + cols


def _custom(tile: Tile, text: str, vector: int) -> tuple[Ints, Ints]:
    results = Formula(text).evaluate({"t": np.arange(WARP)}, {"t": "t", "lane": "t"})
    if len(results) != 2:
        raise Refused(f"an access is lane t's row and column, such as 't % 16, t // 16 * 8', not {quoted(text)}.")
    (rows, _), (cols, _) = results
    if (outside := np.flatnonzero((rows < 0) | (rows >= tile.rows) | (cols < 0) | (cols + vector > tile.cols))).size:
        lane = outside[0]
        raise Refused(
            f"lane {lane}, at ({rows[lane]}, {cols[lane]}), reaches outside the {tile.rows}x{tile.cols} tile."
        )
    return rows[None, :], cols[None, :]


def _width(tile: Tile, name: str, given: int | None) -> int:
    fixed = {"ldmatrix": 16, "stmatrix": 16, "accumulator": tile.element.bits // 4}.get(name)
    width = (fixed or max(tile.element.bits // 8, 1)) if given is None else given
    if fixed and width != fixed:
        raise Refused(f"{name} moves {fixed} bytes for each lane, not {quoted(width)}. Leave out the width.")
    if width not in WIDTHS or width * 8 < tile.element.bits:
        raise Refused(f"a lane moves 1, 2, 4, 8 or 16 bytes, in whole elements; not {quoted(width)} of {tile.element}.")
    return int(width)


def access_name(pattern: str) -> str:
    name = " ".join(str(pattern).split())
    if "," not in name and (name := _SPELLINGS.get(name.lower(), name.lower())) not in PATTERNS:
        raise Refused(f"there is no access {quoted(pattern)}. {suggest(name, PATTERNS)}")
    return name


def make_access(tile: Tile, pattern: str, width: int | None = None, stores: bool = False) -> Access:
    """Returns the access for a pattern, which is a name or a formula for the row and column of lane `t`."""
    name = access_name(pattern)
    width = _width(tile, name, width)
    vector, lanes = width * 8 // tile.element.bits, np.arange(WARP)
    each = f"{counted(width, 'byte')} a lane"
    if name in ("row", "column"):
        if tile.cols % vector:
            raise Refused(f"{width} bytes are {vector} elements, which do not divide a row of {tile.cols}.")
        if name == "row":
            rows, vectors, together = _along(tile.rows, tile.cols // vector)
        else:
            vectors, rows, together = _along(tile.cols // vector, tile.rows)
        sharing = f", {together} {name}s to a warp" if together > 1 else ""
        cols, summary = vectors * vector, f"{name}, {each}{sharing}"
    elif name == "accumulator":
        rows, cols = _blocks(tile, name, (8, 8), lanes // 4, lanes % 4 * 2)  # four lanes to a row, a pair each
        summary = f"accumulator pairs, {each}"
    elif name in PATTERNS:
        height, across = 8 if tile.rows % 16 else 16, 1 if tile.cols % (2 * vector) else 2
        down = np.where(lanes < height * across, lanes % height, -1)
        rows, cols = _blocks(tile, name, (height, across * vector), down, lanes // height * vector)
        summary = f"{name}.x{height * across // 8}, 16 bytes a row"
    else:
        (rows, cols), summary = _custom(tile, name, vector), f"lane t at ({name}), {each}"
    return Access(name, width, vector, rows, cols, summary, stores or name == "stmatrix")
