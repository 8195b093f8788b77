"""Counts the shared-memory bank conflicts of an access to a tile.

There are 32 banks of 4 bytes, and a wavefront takes one word from each. Lanes that want the same word share it. An
instruction is served in phases of 128 bytes: the whole warp for up to 4 bytes a lane, halves for 8, quarters for 16.
"""

from dataclasses import dataclass

import numpy as np

from cutgen.core.errors import Refused
from cutgen.cute.access import Access, make_access
from cutgen.cute.atoms import WARP
from cutgen.cute.layout import Ints
from cutgen.cute.tile import Tile

BANKS, BANK_BYTES = 32, 4
LINE_BYTES = BANKS * BANK_BYTES
_MOST_PHASES = 4  # of an instruction: 32 lanes of 16 bytes fill four lines


@dataclass(frozen=True)
class Lane:
    lane: int
    row: int
    col: int
    address: int  # in bytes from the start of the tile
    banks: tuple[int, ...]


@dataclass(frozen=True)
class Conflicts:
    """`ways` is the worst phase's count of wavefronts, so 1 means no conflict. The other counts cover the tile."""

    tile: Tile
    access: Access
    ways: int
    instructions: int
    phases: int  # the wavefronts that there would be without conflicts
    wavefronts: int
    cycles: int  # more than the wavefronts if a plain load has idle phases, which still take a cycle
    broadcasts: int  # lanes that are served by another lane's word
    worst_instruction: int
    worst_phase: tuple[Lane, ...]

    @property
    def verdict(self) -> str:
        return "no conflicts (1-way)" if self.ways == 1 else f"{self.ways}-way conflict"

    def lane(self, instruction: int, lane: int) -> Lane:
        one = self.access.instructions(slice(instruction, instruction + 1))
        return _lane(one, 0, lane, addresses(self.tile, one)[0])

    def __str__(self) -> str:
        return f"{self.tile}; {self.access.summary}: {self.verdict}"

    def __repr__(self) -> str:
        return f"<Conflicts {self}>"


def banks_of(address: int, width: int) -> tuple[int, ...]:
    return tuple(word % BANKS for word in range(address // BANK_BYTES, (address + width - 1) // BANK_BYTES + 1))


def span(banks: tuple[int, ...]) -> str:
    return f"{banks[0]}-{banks[-1]}" if len(banks) > 1 else str(banks[0])


def _lane(access: Access, instruction: int, lane: int, starts: Ints) -> Lane:
    row, col, start = int(access.rows[instruction, lane]), int(access.cols[instruction, lane]), int(starts[lane])
    return Lane(lane, row, col, start, banks_of(start, access.width))


def addresses(tile: Tile, access: Access) -> Ints:
    """Returns each lane's first byte, or -1 if it is idle. Refuses a vector that the tile splits or misaligns."""
    active = access.rows >= 0
    rows, cols = access.rows[active], access.cols[active]
    offsets = tile.at(rows[:, None], cols[:, None] + np.arange(access.vector))
    split = (offsets != offsets[:, :1] + np.arange(access.vector)).any(axis=1)
    if (bad := np.flatnonzero(split | (offsets[:, 0] % access.vector != 0))).size:
        at, vector = bad[0], access.vector
        fault = (
            "are not adjacent and in order" if split[at] else f"start at offset {offsets[at, 0]}, which is misaligned"
        )
        raise Refused(
            f"{access.summary} cannot be used on {tile}: the {vector} elements from ({rows[at]}, {cols[at]}) {fault}. "
            f"Start, pad and move them in multiples of {vector}; for --xor, M is at least {vector.bit_length() - 1}."
        )
    starts = np.full(active.shape, -1)
    starts[active] = offsets[:, 0] * tile.element.bits // 8
    return starts


def lanes_per_phase(starts: Ints, access: Access) -> Ints:
    """Returns each instruction's lanes in a phase. A wide load doubles them if all ask in pairs for one address."""
    lanes = LINE_BYTES // max(access.width, BANK_BYTES)
    paired = np.zeros(len(starts), bool)
    if lanes < WARP and not access.is_matrix and not access.stores:
        for distance in (1, 2):
            other = starts[:, np.arange(WARP) ^ distance]
            paired |= ((starts == other) | (starts < 0) | (other < 0)).all(axis=1)
    return np.where(paired, 2 * lanes, lanes)


def count_conflicts(tile: Tile, access: Access) -> Conflicts:
    starts = addresses(tile, access)
    unit, together = max(access.width, BANK_BYTES), lanes_per_phase(starts, access)
    # Aligned vectors overlap wholly or not at all, so a run of banks can be counted as one.
    runs, active = LINE_BYTES // unit, starts >= 0
    phase = np.arange(len(starts))[:, None] * _MOST_PHASES + np.arange(WARP) // together[:, None]
    reach = (int(starts.max()) // LINE_BYTES + 1) * runs
    asked = np.sort(phase[active] * reach + starts[active] // unit)
    distinct = asked[np.diff(asked, prepend=-1) != 0]
    depths = np.bincount(distinct // reach * runs + distinct % runs, minlength=len(starts) * _MOST_PHASES * runs)
    ways = depths.reshape(-1, runs).max(axis=1)
    wavefronts = ways.reshape(-1, _MOST_PHASES).sum(axis=1)

    worst = int(ways.argmax())
    at = worst // _MOST_PHASES
    lanes = (
        _lane(access, at, lane, starts[at]) for lane in range(WARP) if active[at, lane] and phase[at, lane] == worst
    )
    return Conflicts(
        tile,
        access,
        ways=int(ways[worst]),
        instructions=len(starts),
        phases=int(np.count_nonzero(ways)),
        wavefronts=int(wavefronts.sum()),
        cycles=int(np.maximum(wavefronts, 0 if access.is_matrix else WARP // together).sum()),
        broadcasts=asked.size - distinct.size,
        worst_instruction=at,
        worst_phase=tuple(lanes),
    )


def conflicts(tile: Tile, access: str = "column", width: int | None = None, *, stores: bool = False) -> Conflicts:
    """Counts the conflicts of a warp that covers the tile with `width` bytes a lane, by default one element."""
    return count_conflicts(tile, make_access(tile, access, width, stores))
