"""Chooses the tables that show a layout, an atom, an access or a kernel."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from cutgen.core.errors import Refused
from cutgen.cute.atoms import MMA, WARP, Copy, ThreadMap
from cutgen.cute.banks import BANK_BYTES, LINE_BYTES, Conflicts, banks_of, span
from cutgen.cute.kernel_parts import Buffer, KernelLayouts
from cutgen.cute.layout import Layout, Swizzle
from cutgen.cute.picture import Cell, Grid, Picture
from cutgen.cute.search import Choice
from cutgen.cute.tile import Tile
from cutgen.cute.tuples import show

_WRAP = 16  # cells in a line of a layout with one mode
_SLICES, _SMALL_SLICE = 4, 256  # this many slices are drawn, if each has at most so many cells
_COLOURS = 8
_CHUNK_BYTES = 16


def _index_grids(layout: Layout) -> list[Grid]:
    # Colours go by index, or by the pieces that a swizzle moves.
    unit = 1 << swizzle.base if (swizzle := layout.element_swizzle) else 1

    def cell(position: int) -> Cell:
        if position >= layout.size:
            return Cell("")
        index = layout(position)
        return Cell(str(index), index // unit % _COLOURS)

    if layout.rank == 1:
        rows, cols = -(-layout.size // _WRAP), min(layout.size, _WRAP)
        return [Grid("Index of each coordinate", rows, cols, lambda row, col: cell(row * _WRAP + col), _WRAP)]
    rows, cols = layout[0].size, layout[1].size
    slices = layout.size // (rows * cols)

    def grid(number: int) -> Grid:
        which = f", in slice {number} of {slices:,} of the other modes" if slices > 1 else ""
        title = f"Index of each coordinate: mode 0 down, mode 1 across{which}"
        return Grid(title, rows, cols, lambda row, col: cell(row + rows * (col + cols * number)))

    return [grid(number) for number in range(min(slices, _SLICES if rows * cols <= _SMALL_SLICE else 1))]


def _thread_grid(tv: ThreadMap) -> Grid:
    def cell(row: int, col: int) -> Cell:
        thread, value = tv.owner(row, col)
        return Cell(f"T{thread}V{value}", thread)

    shared = f"; the first of {tv.copies} holders" if tv.copies > 1 else ""
    title = f"{tv.name}: thread and value, {tv.axes[0]} down, {tv.axes[1]} across{shared}"
    return Grid(title, *tv.shape, cell)


def _keeps_vectors(tile: Tile, vector: int) -> bool:
    if tile.cols % vector:
        return False
    runs = tile.offsets.reshape(-1, vector)
    return bool((runs == runs[:, :1] // vector * vector + np.arange(vector)).all())


def _bank_grids(counted: Conflicts) -> tuple[Grid, Grid]:
    """Returns a table of physical columns and a table of banks. A cell is one lane's vector."""
    tile = counted.tile
    step = counted.access.vector if _keeps_vectors(tile, counted.access.vector) else 1
    width = max(step * tile.element.bits // 8, 1)
    marked = {(lane.row, lane.col) for lane in counted.worst_phase}
    same_rows = bool((tile.offsets // tile.pitch == np.arange(tile.rows)[:, None]).all())

    def banks(row: int, col: int) -> Cell:
        used = banks_of(int(tile.offsets[row, col * step]) * tile.element.bits // 8, width)
        return Cell(span(used), used[0], (row, col * step) in marked)

    def column(row: int, col: int) -> Cell:
        stored_row, stored_col = divmod(int(tile.offsets[row, col * step]), tile.pitch)
        text = str(stored_col) if same_rows else f"{stored_row}:{stored_col}"
        return Cell(text, stored_col // step * (4 if step > 1 else 1))

    place = "Physical column" if same_rows else "Physical row:column"
    unit = f"{step} logical columns" if step > 1 else "logical column"
    columns = Grid(f"{place} of each {unit}", tile.rows, tile.cols // step, column, col_step=step)
    title = f"Banks, with {'the worst' if counted.ways > 1 else 'one'} phase marked"
    return columns, replace(columns, title=title, cell=banks)


def _buffer_grid(buffer: Buffer) -> Grid:
    """Returns a table of one period of the swizzle: 8 lines of the first stage, in 16-byte pieces."""
    layout, element = buffer.layout, buffer.element
    assert layout and element
    along = int(layout.plain[0].leaves[0][1] != 1)  # the contiguous mode
    step, rest = _CHUNK_BYTES * 8 // element.bits, (0,) * (layout.rank - 2)

    def cell(line: int, piece: int) -> Cell:
        address = buffer.address(*((line, piece * step) if along else (piece * step, line)), *rest)
        return Cell(str(address), address % LINE_BYTES // BANK_BYTES)

    title = f"{buffer.name}: first byte of each 16, {buffer.axes[1 - along]} down, {buffer.axes[along]} across"
    return Grid(title, min(layout[1 - along].size, 8), min(layout[along].size // step, 8), cell, col_step=step)


def _warp_grid(tv: ThreadMap) -> Grid:
    rows, cols = tv.shape
    warps = [tv.owner(0, col)[0] // WARP for col in range(cols)]
    step = math.gcd(cols, *(col for col in range(1, cols) if warps[col] != warps[col - 1]))

    def cell(band: int, block: int) -> Cell:
        warp = tv.owner(16 * band, step * block)[0] // WARP
        return Cell(f"W{warp}", warp)

    return Grid(f"{tv.name}: the warp of each 16 by {step}", rows // 16, cols // step, cell, 16, step)


def _kernel_picture(kernel: KernelLayouts) -> Picture:
    grids = [_buffer_grid(buffer) for buffer in kernel.buffers if buffer.layout]
    if kernel.accumulators:
        tv = _thread_grid(kernel.accumulators)
        corner = replace(tv, title=f"{tv.title}; one corner", rows=min(tv.rows, 16), cols=min(tv.cols, 16))
        grids += [_warp_grid(kernel.accumulators), corner]
    return Picture(f"{kernel.stages} stages for {kernel.instruction}", grids, columns=2)


def draw(value: object) -> Picture:
    """Draws a Layout, Swizzle, MMA, Copy, ThreadMap, Conflicts, Choice, comparison or KernelLayouts."""
    match value:
        case Layout():
            return Picture(str(value), _index_grids(value))
        case Swizzle():
            period, line = 1 << (value.base + value.bits + abs(value.shift)), 1 << (value.base + abs(value.shift))
            step = 1 << value.base

            def cell(row: int, col: int) -> Cell:
                moved = value(row * line + col * step)
                return Cell(str(moved), moved // step % _COLOURS)

            return Picture(str(value), [Grid("Where each offset goes", period // line, line // step, cell, line, step)])
        case ThreadMap():
            return Picture(str(value.layout), [_thread_grid(value)])
        case MMA() | Copy():
            return Picture(str(value), [_thread_grid(tv) for tv in value.maps], columns=2)
        case Conflicts():
            return Picture(str(value), _bank_grids(value))
        case Choice():
            return draw(value.read)
        case KernelLayouts():
            return _kernel_picture(value)
        case Mapping() if value and all(isinstance(choice, Choice) for choice in value.values()):
            reads = [choice.read for choice in value.values()]
            grids = [replace(_bank_grids(read)[1], title=f"{read.tile.name}: {read.verdict}") for read in reads]
            tile, access = reads[0].tile, reads[0].access
            title = f"Banks of {tile.rows}x{tile.cols} {tile.element}; {access.summary}"
            return Picture(title, grids, columns=3 if len(grids) % 2 else 2)
    raise Refused(f"there is no picture of {show(value)[:80]}.")
