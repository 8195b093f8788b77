"""Finds the cheapest way to store a tile, and the ways worth comparing."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cutgen.core.errors import Refused
from cutgen.cute.access import Access, access_name, make_access
from cutgen.cute.banks import BANK_BYTES, LINE_BYTES, Conflicts, count_conflicts
from cutgen.cute.layout import Swizzle
from cutgen.cute.tile import ZIGZAG_COLS, Tile


@dataclass(frozen=True)
class Choice:
    """One way to store a tile, with the conflicts of writing it and of reading it."""

    read: Conflicts
    write: Conflicts

    @property
    def tile(self) -> Tile:
        return self.read.tile

    @property
    def conflict_free(self) -> bool:
        return self.read.ways == self.write.ways == 1

    @property
    def cost(self) -> tuple[int, int]:
        return self.read.ways + self.write.ways, self.tile.wasted_bytes


def write_access(tile: Tile, read: Access, pattern: str | None, width: int | None) -> Access:
    """By rows unless given. Rows and columns are written as wide as they are read, unless a width is given."""
    if width is None and tile.cols % read.vector == 0 and access_name(pattern or "row") in ("row", "column"):
        width = read.width
    return make_access(tile, pattern or "row", width, stores=True)


class _Search:
    def __init__(self, tile: Tile, read: Access, write: Access) -> None:
        self.tile, self.read, self.write = tile, read, write
        self.vector = max(read.vector, write.vector)
        self.line = LINE_BYTES * 8 // tile.element.bits
        self.can_zigzag = tile.cols > ZIGZAG_COLS and tile.cols % ZIGZAG_COLS == 0

    def stored(self, **storage: Any) -> Tile:
        return Tile(self.tile.rows, self.tile.cols, self.tile.element.name, **storage)

    def judge(self, tile: Tile) -> Choice:
        return Choice(count_conflicts(tile, self.read), count_conflicts(tile, self.write))

    def pads(self) -> list[int]:
        """Beyond one line of banks, padding repeats itself."""
        return [pad for pad in range(self.line + 1) if (self.tile.cols + pad) % self.vector == 0]

    def swizzles(self) -> list[Swizzle]:
        """Those that keep vectors whole and flip only bits that choose a bank, the narrowest first."""
        lowest = max(self.vector, BANK_BYTES * 8 // self.tile.element.bits).bit_length() - 1
        top, highest = self.line.bit_length() - 1, (self.tile.rows * self.tile.cols).bit_length() + 1
        return [
            Swizzle(bits, base, shift)
            for bits in range(1, top - lowest + 1)
            for base in range(lowest, top - bits + 1)
            for shift in range(bits, highest - base)
        ]

    def candidates(self) -> Iterator[Tile]:
        """The least padding first; and with the same padding, the simplest arithmetic."""
        rounding = {-self.tile.cols % (1 << bits) for bits in range(self.line.bit_length())}
        for pad in self.pads():
            for zigzag in [False, True] if self.can_zigzag and not pad else [False]:
                for xor in [None, *(self.swizzles() if pad in rounding else ())]:
                    yield self.stored(pad=pad, xor=xor, zigzag=zigzag)

    def best(self, tiles: Iterable[Tile]) -> Choice | None:
        """Of tiles in order of padding, the first with the fewest conflicts and then the least waste."""
        best = None
        for tile in tiles:
            least_waste = tile.pad * tile.rows * tile.element.bits // 8
            if best and best.conflict_free and best.tile.wasted_bytes <= least_waste:
                break
            with suppress(Refused):  # it splits or misaligns a vector
                # A few instructions give a bound, which spares most candidates the whole count.
                if best and (_bound(tile, self.read) + _bound(tile, self.write), least_waste) >= best.cost:
                    continue
                choice = self.judge(tile)
                best = choice if not best or choice.cost < best.cost else best
        return best


def _bound(tile: Tile, access: Access) -> int:
    return count_conflicts(tile, access.instructions(slice(None, None, (len(access.rows) // 16) | 1))).ways


def _search(tile: Tile, read: str, width: int | None, write: str | None, write_width: int | None) -> _Search:
    reading = make_access(tile, read, width)
    return _Search(tile, reading, write_access(tile, reading, write, write_width))


def suggest(
    tile: Tile, read: str, width: int | None = None, write: str | None = None, write_width: int | None = None
) -> Choice:
    """The storage with no conflicts that wastes least; or, if there is none, the one with the fewest conflicts.

    `read` and `write` are as for `conflicts`. By default the write is by rows, as wide as the read.
    """
    search = _search(tile, read, width, write, write_width)
    if tile.args:
        raise Refused(f"--suggest chooses how the tile is stored, so leave out {tile.args[0]}, or use --compare.")
    return search.best(search.candidates()) or search.judge(tile)


def compare(
    tile: Tile, read: str, width: int | None = None, write: str | None = None, write_width: int | None = None
) -> dict[str, Choice]:
    """The tile plain, padded, swizzled and as a zigzag. Each is as `tile` has it, or else the best of its kind."""
    search = _search(tile, read, width, write, write_width)
    stored, swizzles = search.stored, search.swizzles()
    found = {
        "plain": search.judge(stored()),
        "padded": search.best(stored(pad=pad) for pad in search.pads() if pad),
        "swizzled": search.best(stored(xor=xor) for xor in swizzles),
    }
    if search.can_zigzag:  # it is laid out for the read, whatever that does to the write
        for_read = _Search(tile, search.read, search.read)
        best = for_read.best(stored(zigzag=True, xor=xor) for xor in [None, *swizzles])
        with suppress(Refused):
            found["zigzag"] = best and search.judge(best.tile)
    if tile.zigzag or tile.given or (tile.formula and tile.pad):
        found["zigzag" if tile.zigzag else "given"] = search.judge(tile)
    else:
        if tile.pad:
            found["padded"] = search.judge(stored(pad=tile.pad))
        if tile.xor or tile.formula:
            found["swizzled"] = search.judge(stored(xor=tile.xor, formula=tile.formula.text if tile.formula else None))
    return {kind: choice for kind, choice in found.items() if choice}
