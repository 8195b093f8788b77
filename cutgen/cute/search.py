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

_SAMPLED = 16  # about this many instructions, an odd step apart, bound a candidate's conflicts


@dataclass(frozen=True)
class Choice:
    """Holds one way to store a tile, with the conflicts of writing it and of reading it."""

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
    """Returns the access that fills a tile. By default it goes by rows, and is as wide as the read."""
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

    def count(self, tile: Tile) -> Choice:
        return Choice(count_conflicts(tile, self.read), count_conflicts(tile, self.write))

    def pads(self) -> list[int]:
        """Returns the paddings that keep vectors aligned, up to one line of banks, beyond which they repeat."""
        return [pad for pad in range(self.line + 1) if (self.tile.cols + pad) % self.vector == 0]

    def swizzles(self) -> list[Swizzle]:
        """Returns the swizzles that split no vector and flip only bits that choose a bank, the narrowest first."""
        lowest = max(self.vector, BANK_BYTES * 8 // self.tile.element.bits).bit_length() - 1
        top, highest = self.line.bit_length() - 1, (self.tile.rows * self.tile.cols).bit_length() + 1
        return [
            Swizzle(bits, base, shift)
            for bits in range(1, top - lowest + 1)
            for base in range(lowest, top - bits + 1)
            for shift in range(bits, highest - base)
        ]

    def candidates(self) -> Iterator[Tile]:
        """Yields ways to store the tile: the least padding first, and then the simplest arithmetic."""
        rounding = {-self.tile.cols % (1 << bits) for bits in range(self.line.bit_length())}
        for pad in self.pads():
            for zigzag in [False, True] if self.can_zigzag and not pad else [False]:
                for xor in [None, *(self.swizzles() if pad in rounding else ())]:
                    yield self.stored(pad=pad, xor=xor, zigzag=zigzag)

    def best(self, tiles: Iterable[Tile]) -> Choice | None:
        """Returns the first tile with the fewest conflicts and then the least waste. They come in order of padding."""
        best = None
        for tile in tiles:
            least_waste = tile.pad * tile.rows * tile.element.bits // 8
            if best and best.conflict_free and best.tile.wasted_bytes <= least_waste:
                break
            with suppress(Refused):  # it splits or misaligns a vector
                # A few instructions give a bound, which spares most candidates the whole count.
                if best and (_bound(tile, self.read) + _bound(tile, self.write), least_waste) >= best.cost:
                    continue
                choice = self.count(tile)
                best = choice if not best or choice.cost < best.cost else best
        return best


def _bound(tile: Tile, access: Access) -> int:
    return count_conflicts(tile, access.instructions(slice(None, None, (len(access.rows) // _SAMPLED) | 1))).ways


def suggest(
    tile: Tile, read: str, width: int | None = None, write: str | None = None, write_width: int | None = None
) -> Choice:
    """Returns the conflict-free storage that wastes least or, if there is none, that with the fewest conflicts.

    `read` and `write` are as for `conflicts`. By default the write is by rows, as wide as the read.
    """
    reading = make_access(tile, read, width)
    search = _Search(tile, reading, write_access(tile, reading, write, write_width))
    if tile.args:
        raise Refused(f"--suggest chooses how the tile is stored, so leave out {tile.args[0]}, or use --compare.")
    return search.best(search.candidates()) or search.count(tile)


def compare(
    tile: Tile, read: str, width: int | None = None, write: str | None = None, write_width: int | None = None
) -> dict[str, Choice]:
    """Returns the tile plain, padded, swizzled and as a zigzag: each as `tile` has it, or else the best of its kind."""
    reading = make_access(tile, read, width)
    search = _Search(tile, reading, write_access(tile, reading, write, write_width))
    stored, swizzles = search.stored, search.swizzles()
    choices = {
        "plain": search.count(stored()),
        "padded": search.best(stored(pad=pad) for pad in search.pads() if pad),
        "swizzled": search.best(stored(xor=xor) for xor in swizzles),
    }
    if search.can_zigzag:  # it is laid out for the read, whatever that does to the write
        for_read = _Search(tile, reading, reading)
        best = for_read.best(stored(zigzag=True, xor=xor) for xor in [None, *swizzles])
        with suppress(Refused):
            choices["zigzag"] = best and search.count(best.tile)
    if tile.zigzag or tile.given or (tile.formula and tile.pad):
        choices["zigzag" if tile.zigzag else "given"] = search.count(tile)
    else:
        if tile.pad:
            choices["padded"] = search.count(stored(pad=tile.pad))
        if tile.xor or tile.formula:
            choices["swizzled"] = search.count(
                stored(xor=tile.xor, formula=tile.formula.text if tile.formula else None)
            )
    return {kind: choice for kind, choice in choices.items() if choice}
