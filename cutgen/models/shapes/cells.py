"""Reads the cells of a list of shapes, and keeps track of what is left unread."""

import csv
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from cutgen.core.errors import Refused, quoted
from cutgen.core.spellings import MAX_SIZE
from cutgen.models.layer import EPILOGUE_OPTIONS, SCHEME_OPTIONS

MAX_ROWS = 10_000
_LINES_SHOWN = 5

_TYPES = ("dtype", "b_dtype", "out_dtype", "accumulate")
OPTIONS = (*_TYPES, *EPILOGUE_OPTIONS, *SCHEME_OPTIONS)
_OWN_COLUMNS = ("m", "n", "k", "count", "groups", "top_k", "runs_in", "all_experts", "scales", "sparse", "batch")
_COLUMNS = {
    **{name.replace("_", ""): name for name in (*OPTIONS, *_OWN_COLUMNS)},
    **dict.fromkeys(("name", "layer", "layername", "label", "op", "module"), "name"),
    **dict.fromkeys(("shape", "mnk", "mxnxk", "nk", "nxk", "size"), "shape"),
    **dict.fromkeys(("tokens", "batchsize"), "m"),
    **dict.fromkeys(("outfeatures", "outputsize"), "n"),
    **dict.fromkeys(("infeatures", "inputsize"), "k"),
    **dict.fromkeys(("calls", "repeats", "layers"), "count"),
    **dict.fromkeys(("type", "datatype", "precision"), "dtype"),
}
COMMENTS = ("#", "//")
TOO_MANY = f"it has more than {MAX_ROWS:,} rows. List each distinct GEMM once, with a count."
EXAMPLE = "Start with a header such as name,n,k,count, and give one GEMM a line."

Row = tuple[str, dict[str, Any]]  # where it is, and its cells by column


@dataclass
class Unread:
    """Collects what a file holds besides its shapes, and what it leaves unsaid. The plan names all of it."""

    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    reasons: dict[str, list[int]] = field(default_factory=dict)  # the lines that were skipped for each
    caveats: set[str] = field(default_factory=set)

    def skip(self, number: int, cells: list[str]) -> None:
        if filled := filled_cells(cells):
            self.rows.append(f"line {number}, {quoted(' '.join(filled))}")

    def skip_because(self, number: int, reason: str) -> None:
        self.reasons.setdefault(reason, []).append(number)

    @property
    def notes(self) -> list[str]:
        notes = [f"These columns are ignored: {', '.join(dict.fromkeys(self.columns))}."] if self.columns else []
        if self.rows:
            notes.append(f"Skipped: {'; '.join(self.rows)}.")
        notes += [f"Skipped {_lines(numbers)}: {reason}" for reason, numbers in self.reasons.items()]
        return notes + sorted(self.caveats)


def _lines(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"line {numbers[0]}"
    shown, rest = ", ".join(map(str, numbers[:_LINES_SHOWN])), numbers[_LINES_SHOWN:]
    return f"lines {shown} and {len(rest):,} more" if rest else f"lines {shown}"


@contextmanager
def refusing_at(where: str) -> Iterator[None]:
    """Adds a row's place in its file to a refusal."""
    try:
        yield
    except Refused as error:
        raise Refused(f"in {where}, {str(error).removeprefix('--')}") from None


def filled_cells(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip("-: ")]


def column_of(heading: object) -> str | None:
    bare = re.sub(r"\(.*\)|\[.*\]", "", str(heading).lower())
    return _COLUMNS.get(re.sub(r"[\W_]", "", bare))


def positive_int(value: object, what: str) -> int:
    text = str(value).strip().removeprefix("=").strip("\"'").removeprefix("+")
    if re.fullmatch(r"\d{1,3}([.,])000", text):
        raise Refused(f"{what} is {text}, which may mean {text[:-4]} or {text[:-4]}000. Write it with digits only.")
    if re.fullmatch(r"[1-9]\d{0,2}([,.' _\u2009\u202f\u2019])\d{3}(\1\d{3})*((?!\1)[.,]0+)?", text):
        text = re.sub(r"\D", "", re.sub(r"(?<=\d{3})[.,]0{1,2}$", "", text))
    text = text.replace(",", ".")
    if re.fullmatch(r"\d{1,12}(\.\d{0,20})?([eE]\+?0?\d)?", text, re.ASCII) and not isinstance(value, bool):
        number = Decimal(text)
        if "e" in text.lower() and int(number.as_tuple().exponent) > 0:
            raise Refused(f"{what} is {text}, which a spreadsheet may have rounded. Write it with digits only.")
        if number == int(number) and 1 <= number <= MAX_SIZE:
            return int(number)
    raise Refused(f"{what} is {quoted(value)}, but must be a whole number from 1 to {MAX_SIZE}.")


def sizes_of(value: object) -> dict[str, object]:
    parts = value if isinstance(value, list) else re.split(r"\s*[xX*,\u00d7]\s*|\s+", str(value).strip("()[] "))
    if len(parts) not in (2, 3):
        raise Refused(f"{quoted(value)} is not a shape. Give NxK or MxNxK.")
    return dict(zip("mnk"[-len(parts) :], parts, strict=True))


def split_lines(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    lines = [line.strip() if delimiter == " " else line for line in text.splitlines(keepends=True)]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
