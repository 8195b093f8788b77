"""Draws tables of coloured cells as text or as SVG. What is too large is cut to its top left corner."""

import colorsys
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

_TEXT_ROWS, _TEXT_PARTS, _TEXT_LINES = 64, 3, 100
_SVG_SIDE, _SVG_CELLS = 256, 1 << 15

_CHAR, _LINE, _BASELINE, _MARGIN = 7, 18, 13, 10  # pixels, for an 11-pixel monospaced font
_SVG_WRAP = 1200
_BLACK = 16  # the first of a terminal's 6 x 6 x 6 cube of colours


@dataclass(frozen=True)
class Cell:
    """Cells with one `colour` number look alike. `marked` ones stand out."""

    text: str
    colour: int | None = None
    marked: bool = False


@dataclass(frozen=True)
class Grid:
    """Cells are made on demand. A row's label is its number times `row_step`, and a column's likewise."""

    title: str
    rows: int
    cols: int
    cell: Callable[[int, int], Cell]
    row_step: int = 1
    col_step: int = 1

    def corner(self, rows: int, cols: int) -> list[list[Cell]]:
        """Returns the top left cells, with the labels as the first row and the first column."""
        labels = [Cell(""), *(Cell(str(col * self.col_step)) for col in range(cols))]
        body = [[Cell(str(row * self.row_step)), *(self.cell(row, col) for col in range(cols))] for row in range(rows)]
        return [labels, *body]

    def cut(self, rows: int, cols: int) -> str:
        if (rows, cols) == (self.rows, self.cols):
            return ""
        return f"Too large to draw whole: these are the first {rows} by {cols} of {self.rows:,} by {self.cols:,} cells."


def _rgb(colour: int) -> tuple[int, int, int]:
    """Returns one of 32 light colours. Neighbours are far apart in hue, and so are multiples of 4."""
    four, one = divmod(colour % 32, 4)
    red, green, blue = colorsys.hls_to_rgb((four * 0.375 + one * 0.27) % 1, (0.78, 0.87)[four % 2], 0.75)
    return round(red * 255), round(green * 255), round(blue * 255)


def _paint(cell: Cell, text: str) -> str:
    if cell.colour is None:
        return text
    red, green, blue = (round(part / 255 * 5 - 0.3) for part in _rgb(cell.colour))
    bold, background = "1;" if cell.marked else "", _BLACK + 36 * red + 6 * green + blue
    return f"\x1b[{bold}38;5;{_BLACK};48;5;{background}m{text}\x1b[0m"


def _text(grid: Grid, width: int, colour: bool) -> list[str]:
    """Returns a grid's lines. One that is too wide goes on below, if a few such parts show all of it."""
    rows = min(grid.rows, _TEXT_ROWS)
    parts = min(_TEXT_PARTS, _TEXT_LINES // rows)
    table = grid.corner(rows, min(grid.cols, max(parts * width // 2, 1)))
    label, gap = max(len(line[0].text) for line in table), 1 + any(cell.marked for line in table for cell in line)
    widths = (gap + max(len(cell.text) for cell in column) for column in list(zip(*table, strict=True))[1:])
    sizes = list(itertools.accumulate(widths, max))  # of a cell, for each count of columns shown
    room = width - label - 4
    if grid.cols == len(sizes) <= parts * (room // sizes[-1]):
        cols, across = grid.cols, -(-grid.cols // -(-grid.cols // (room // sizes[-1])))
    else:
        cols = across = max(sum(count * size <= room for count, size in enumerate(sizes, 1)), 1)

    def spell(cell: Cell) -> str:
        text = (f"*{cell.text}" if cell.marked else cell.text).rjust(sizes[cols - 1])
        return _paint(cell, text) if colour else text

    lines = [grid.title]
    for first in range(1, cols + 1, across):
        part = [(line[0].text, line[first : min(first + across, cols + 1)]) for line in table]
        head, *body = (f"  {name:>{label}} |{''.join(map(spell, cells))}".rstrip() for name, cells in part)
        lines += [f"\n{head}" if first > 1 else head, f"  {'-' * (label + 1)}+{'-' * (len(head) - label - 4)}", *body]
    return [*lines, *filter(None, [grid.cut(rows, cols)])]


def _svg(grid: Grid) -> tuple[int, int, list[str]]:
    """Returns a grid's width, height and SVG elements."""
    cols = min(grid.cols, _SVG_SIDE)
    rows = min(grid.rows, _SVG_SIDE, _SVG_CELLS // cols)
    table = grid.corner(rows, cols)
    left = _CHAR * (1 + max(len(line[0].text) for line in table))
    size = max(_CHAR * (1 + max(len(cell.text) for line in table for cell in line[1:])), _LINE)
    boxes: dict[str, list[str]] = defaultdict(list)
    marks, texts = [], []
    for row, (label, *cells) in enumerate(table):
        top = _LINE * (row + 1)
        spans = [f'<tspan x="{left // 2}" fill="#666">{escape(label.text)}</tspan>'] if row else []
        for col, cell in enumerate(cells):
            box = f"M{left + col * size} {top}h{size}v{_LINE}h-{size}z"
            if row and cell.text:
                boxes["#fff" if cell.colour is None else "#{:02x}{:02x}{:02x}".format(*_rgb(cell.colour))].append(box)
            if cell.marked:
                marks.append(box)
            if cell.text:
                spans.append(f'<tspan x="{left + col * size + size // 2}">{escape(cell.text)}</tspan>')
        grey = "" if row else ' fill="#666"'
        texts.append(f'<text y="{top + _BASELINE}" text-anchor="middle"{grey}>{"".join(spans)}</text>')
    height, cut = _LINE * (rows + 2), grid.cut(rows, cols)
    elements = [f'<text y="12" font-weight="bold">{escape(grid.title)}</text>']
    elements += [f'<path fill="{fill}" stroke="#fff" d="{"".join(paths)}"/>' for fill, paths in boxes.items()]
    if marks:
        elements.append(f'<path fill="none" stroke="#000" stroke-width="1.5" d="{"".join(marks)}"/>')
    if cut:
        texts.append(f'<text y="{height + _BASELINE}">{escape(cut)}</text>')
        height += _LINE
    return max(left + cols * size, _CHAR * len(grid.title), _CHAR * len(cut)), height, elements + texts


@dataclass(frozen=True)
class Picture:
    """Prints as text, and shows as SVG in a notebook."""

    title: str
    grids: Sequence[Grid]
    columns: int = 3  # grids side by side in the SVG, at most

    def text(self, width: int = 200, colour: bool = False) -> str:
        return "\n\n".join("\n".join(_text(grid, width, colour)) for grid in self.grids)

    def svg(self) -> str:
        groups, right = [], _MARGIN + _CHAR * len(self.title)
        x, y, bottom, placed = _MARGIN, _MARGIN + _LINE + 6, _MARGIN + _LINE, 0
        for width, height, elements in map(_svg, self.grids):
            if placed and (placed == self.columns or x + width > _SVG_WRAP):
                x, y, placed = _MARGIN, bottom + _LINE, 0
            groups += [f'<g transform="translate({x} {y})">', *elements, "</g>"]
            right, bottom, x, placed = max(right, x + width), max(bottom, y + height), x + width + 2 * _LINE, placed + 1
        width, height = right + _MARGIN, bottom + _MARGIN
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
                f'viewBox="0 0 {width} {height}" '
                'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="11">',
                f"<title>{escape(self.title)}</title>",
                '<rect width="100%" height="100%" fill="#fff"/>',
                f'<text x="{_MARGIN}" y="{_MARGIN + 12}">{escape(self.title)}</text>',
                *groups,
                "</svg>\n",
            ]
        )

    def __str__(self) -> str:
        return self.text()

    def _repr_svg_(self) -> str:
        return self.svg()
