"""Reads the rows of a list of shapes from CSV or JSON, as people save one."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from cutgen.core.errors import Refused, quoted
from cutgen.models.shapes.cells import (
    COMMENTS,
    EXAMPLE,
    MAX_ROWS,
    TOO_MANY,
    Row,
    Unread,
    column_of,
    filled_cells,
    split_lines,
)

_HEADER_LINES = 50  # how far down a header is looked for
# In the JSON of `cutgen plan`, which reads back.
_PLAN_KEYS = (
    *("ok", "name", "architecture", "source", "tp", "ep", "notes", "left_to_others", "step", "why_no_step"),
    *("covered", "not_covered", "note"),
)
_SHAPE = re.compile(r"\s*\d+\s*([x*\u00d7]\s*\d+\s*){1,2}", re.IGNORECASE)


def _bare_row(cells: list[Any]) -> dict[str, Any] | None:
    """Reads a row that has no header as an optional name and then N, K or M, N, K. Returns None if it is not one."""
    cells = [cell for cell in cells if str(cell).strip()]
    named = bool(cells) and not re.match(r"[\s(\[='\"+-]*\d", str(cells[0]))
    sizes = cells[named:]
    one_shape = len(sizes) == 1 and (isinstance(sizes[0], list) or _SHAPE.fullmatch(str(sizes[0])))
    if not one_shape and not (len(sizes) in (2, 3) and all(re.match(r"[\s='\"+-]*\d", str(size)) for size in sizes)):
        return None
    return {"name": cells[0] if named else None, "shape": sizes[0] if one_shape else sizes}


def _header(cells: list[str]) -> list[str | None] | None:
    columns = [column_of(cell) for cell in cells]
    return columns if "shape" in columns or {"n", "k"} <= set(columns) else None


def _table(text: str, unread: Unread) -> Iterator[Row]:
    if len(re.findall(r"\w.*", text)) > 2 * MAX_ROWS:  # spares reading it with every delimiter
        raise Refused(TOO_MANY)
    try:
        readings = [split_lines(text, delimiter) for delimiter in "\t;|, "]
    except csv.Error as error:
        raise Refused(f"it is not CSV: {error}. {EXAMPLE}") from None
    headed = [
        (number, -sum(map(bool, columns)), reading)
        for reading in readings
        for number, cells in reading[:_HEADER_LINES]
        if (columns := _header(cells))
    ]
    if not headed:
        reading = max(readings, key=lambda rows: sum(_bare_row(cells) is not None for _, cells in rows))
        started = False
        for number, cells in reading:
            is_comment = "".join(cells).startswith(COMMENTS)
            if not is_comment and (row := _bare_row(cells)):
                started = True
                yield f"line {number}", row
            elif any(cells) and not is_comment and (started or sum(map(bool, cells)) > 1):
                shown = quoted(" ".join(cells))
                raise Refused(f"line {number}, {shown}, is neither a shape nor a header with N and K. {EXAMPLE}")
            else:
                unread.skip(number, cells)
        return
    start, _, reading = min(headed, key=lambda header: header[:2])
    headings = next(cells for number, cells in reading if number == start)
    columns = _header(headings) or []
    if twice := [column for column, count in Counter(columns).items() if column and count > 1]:
        raise Refused(f"line {start} has two columns for {twice[0]}. Keep one.")
    unread.columns += [heading for heading, column in zip(headings, columns, strict=True) if heading and not column]
    for number, cells in reading:
        if not (filled := filled_cells(cells)) or _header(cells) == columns:
            continue
        is_remark = len(filled) == 1 and not re.match(r"\d", filled[0]) and " " in filled[0]
        is_total = re.fullmatch(r"(grand |sub-?)?(total|sum)s?:?", filled[0], re.IGNORECASE)
        if number < start or filled[0].startswith(COMMENTS) or is_remark or is_total:
            unread.skip(number, cells)
            continue
        if any(cells[len(columns) :]):
            raise Refused(f"line {number} has more cells than the header. Quote a cell that holds a comma.")
        yield f"line {number}", {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns a JSON object, or refuses one with a repeated key, of which `json` would keep only the last."""
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise Refused(f"an object has the key {quoted(twice[0])} twice. Rename one, or remove it.")
    return dict(pairs)


def _entries(document: object, unread: Unread) -> Iterator[Row]:
    if isinstance(document, dict):
        if listed := next((key for key in document if key.lower() in ("layers", "shapes", "gemms", "data")), None):
            unread.rows += [f"the key {quoted(key)}" for key in document if key not in (listed, *_PLAN_KEYS)]
            document = document[listed]
        elif _header(list(document)):
            document = [document]
    if not isinstance(document, list | dict):
        raise Refused('it holds no list. Write one such as [{"name": "qkv", "n": 6144, "k": 4096}].')
    named = document.items() if isinstance(document, dict) else ((None, item) for item in document)
    for number, (name, item) in enumerate(named, 1):
        if isinstance(item, dict):
            unread.columns += [key for key in item if not column_of(key) and key not in _PLAN_KEYS]
            filled = {key: value for key, value in item.items() if value not in (None, "", [])}
            row = {column: value for key, value in filled.items() if (column := column_of(key))}
        else:
            row = (_bare_row(item) if isinstance(item, list) else None) or {"shape": item}
        yield f"entry {number}", {**row, "name": row.get("name") or name}


def rows(text: str, unread: Unread) -> Iterator[Row]:
    text = re.sub(r"(?m)^[ \t]*```.*", "", text)  # a pasted code fence
    bare = re.sub(r"(?m)^[ \t]*//.*", "", text)
    if not bare.lstrip().startswith(("[", "{")):
        return _table(text, unread)
    parse = json.JSONDecoder(object_pairs_hook=_object).decode
    try:
        return _entries(parse(bare), unread)
    except Refused:
        raise
    except (ValueError, RecursionError) as error:
        try:
            return _entries([parse(line) for line in bare.splitlines() if line.strip()], unread)
        except (ValueError, RecursionError):
            raise Refused(f"it is not valid JSON: {error}.") from None
