"""Reads a list of GEMM shapes from CSV or JSON, as people save one."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from cutgen.core.errors import Refused, quoted
from cutgen.core.options import parse_options
from cutgen.core.spellings import MAX_SIZE, switch
from cutgen.models.layer import EPILOGUE_OPTIONS, SCHEME_OPTIONS, Layer, Names, Plan
from cutgen.models.schemes import Weights

MAX_ROWS = 10_000
_HEADER_LINES = 50  # how far down a header is looked for

_TYPES = ("dtype", "b_dtype", "out_dtype", "accumulate")
_OPTIONS = (*_TYPES, *EPILOGUE_OPTIONS, *SCHEME_OPTIONS)
_OWN_COLUMNS = ("m", "n", "k", "count", "groups", "top_k", "runs_in", "scales", "sparse", "batch")
_COLUMNS = {
    **{name.replace("_", ""): name for name in (*_OPTIONS, *_OWN_COLUMNS)},
    **dict.fromkeys(("name", "layer", "layername", "label", "op", "module"), "name"),
    **dict.fromkeys(("shape", "mnk", "mxnxk", "nk", "nxk", "size"), "shape"),
    **dict.fromkeys(("tokens", "batchsize"), "m"),
    **dict.fromkeys(("outfeatures", "outputsize"), "n"),
    **dict.fromkeys(("infeatures", "inputsize"), "k"),
    **dict.fromkeys(("calls", "repeats", "layers"), "count"),
    **dict.fromkeys(("type", "datatype", "precision"), "dtype"),
}
# In the JSON of `cutgen plan`, which reads back.
_PLAN_KEYS = ("ok", "name", "architecture", "tp", "notes", "covered", "not_covered", "note", "step", "why_no_step")
_SHAPE = re.compile(r"\s*\d+\s*([x*\u00d7]\s*\d+\s*){1,2}", re.IGNORECASE)
_COMMENTS = ("#", "//")
_TOO_MANY = f"it has more than {MAX_ROWS:,} rows. List each distinct GEMM once, with a count."
_EXAMPLE = "Start with a header such as name,n,k,count, and give one GEMM a line."

Row = tuple[str, dict[str, Any]]  # where it is, and its cells by column


@dataclass
class _Unread:
    """Collects what a file holds besides its shapes. The plan names all of it."""

    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)

    def skip(self, number: int, cells: list[str]) -> None:
        if filled := _filled(cells):
            self.rows.append(f"line {number}, {quoted(' '.join(filled))}")

    @property
    def notes(self) -> list[str]:
        notes = [f"These columns are ignored: {', '.join(dict.fromkeys(self.columns))}."] if self.columns else []
        return [*notes, f"Skipped: {'; '.join(self.rows)}."] if self.rows else notes


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip("-: ")]


def _column(heading: object) -> str | None:
    bare = re.sub(r"\(.*\)|\[.*\]", "", str(heading).lower())
    return _COLUMNS.get(re.sub(r"[\W_]", "", bare))


def _positive_int(value: object, what: str) -> int:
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


def _sizes(value: object) -> dict[str, object]:
    parts = value if isinstance(value, list) else re.split(r"\s*[xX*,\u00d7]\s*|\s+", str(value).strip("()[] "))
    if len(parts) not in (2, 3):
        raise Refused(f"{quoted(value)} is not a shape. Give NxK or MxNxK.")
    return dict(zip("mnk"[-len(parts) :], parts, strict=True))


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
    columns = [_column(cell) for cell in cells]
    return columns if "shape" in columns or {"n", "k"} <= set(columns) else None


def _split(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    lines = [line.strip() if delimiter == " " else line for line in text.splitlines(keepends=True)]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]


def _table(text: str, unread: _Unread) -> Iterator[Row]:
    if len(re.findall(r"\w.*", text)) > 2 * MAX_ROWS:  # spares reading it with every delimiter
        raise Refused(_TOO_MANY)
    try:
        readings = [_split(text, delimiter) for delimiter in "\t;|, "]
    except csv.Error as error:
        raise Refused(f"it is not CSV: {error}. {_EXAMPLE}") from None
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
            is_comment = "".join(cells).startswith(_COMMENTS)
            if not is_comment and (row := _bare_row(cells)):
                started = True
                yield f"line {number}", row
            elif any(cells) and not is_comment and (started or sum(map(bool, cells)) > 1):
                shown = quoted(" ".join(cells))
                raise Refused(f"line {number}, {shown}, is neither a shape nor a header with N and K. {_EXAMPLE}")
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
        if not (filled := _filled(cells)) or _header(cells) == columns:
            continue
        is_remark = len(filled) == 1 and not re.match(r"\d", filled[0]) and " " in filled[0]
        is_total = re.fullmatch(r"(grand |sub-?)?(total|sum)s?:?", filled[0], re.IGNORECASE)
        if number < start or filled[0].startswith(_COMMENTS) or is_remark or is_total:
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


def _entries(document: object, unread: _Unread) -> Iterator[Row]:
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
            unread.columns += [key for key in item if not _column(key) and key not in _PLAN_KEYS]
            filled = {key: value for key, value in item.items() if value not in (None, "", [])}
            row = {column: value for key, value in filled.items() if (column := _column(key))}
        else:
            row = (_bare_row(item) if isinstance(item, list) else None) or {"shape": item}
        yield f"entry {number}", {**row, "name": row.get("name") or name}


def _rows(text: str, unread: _Unread) -> Iterator[Row]:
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


def _name(cell: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(cell or "")).split())


def _layer(row: Mapping[str, Any], dtype: str | None) -> Layer:
    sizes = {**(_sizes(row["shape"]) if "shape" in row else {}), **row}
    if missing := [axis.upper() for axis in "nk" if axis not in sizes]:
        raise Refused(f"there is no {missing[0]}.")
    if _positive_int(row.get("batch", 1), "batch") != 1:
        raise Refused(
            "a tuned layer has one weight and no batch. Call the column m if it counts rows, or use `cutgen sweep`."
        )
    n, k, listed = _positive_int(sizes["n"], "N"), _positive_int(sizes["k"], "K"), sizes.get("m", [])
    given = {name: row[name] for name in _OPTIONS if name in row and str(row[name]).lower() not in ("none", "n/a", "-")}
    options, quantised = {"dtype": "bf16", **given}, None
    if dtype:
        options = {name: value for name, value in options.items() if name in ("accumulate", *EPILOGUE_OPTIONS)}
        options["dtype"] = dtype
    elif row.get("scales") and not any(name in options for name in SCHEME_OPTIONS):  # a scheme with no kernels
        b_dtype, own = str(options.pop("b_dtype", options["dtype"])), str(options["dtype"])
        served = options.get("out_dtype", "bf16")
        options["dtype"] = served
        quantised = Weights(b_dtype, str(row["scales"]), own if own != served else None)
    parsed = parse_options(options)
    options |= {name: parsed[name] for name in parsed if name != "input"}
    options["dtype"] = parsed.get("dtype", "bf16")
    options["input"] = [":".join(filter(None, parts)) for parts in parsed.get("input", ())]
    if row.get("scales") and not dtype and not quantised:
        scheme = {name: options.pop(name) for name in SCHEME_OPTIONS if name in options}
        quantised = Weights(options.get("b_dtype", options["dtype"]), str(row["scales"]), options=scheme)
    if bool(row.get("runs_in")) != ("top_k" in row):
        raise Refused("runs_in names an expert layer's call, and top_k counts a token's experts. Give both or neither.")
    try:
        is_sparse = switch(row.get("sparse", False)) and not dtype
    except ValueError:
        raise Refused(f"sparse is {quoted(row['sparse'])}, but must be true, for a 2:4 weight, or false.") from None
    if is_sparse and _positive_int(row.get("groups", 1), "groups") > 1:
        raise Refused("there are no sparse kernels for experts. Leave sparse out, to tune them dense.")
    layer = Layer(
        name=_name(row.get("name")) or f"{n}x{k}",
        n=n,
        k=k,
        count=_positive_int(row.get("count", 1), "count"),
        options=options,
        groups=_positive_int(row.get("groups", 1), "groups"),
        quantised=quantised,
        m=tuple(_positive_int(m, "M") for m in (listed if isinstance(listed, list) else [listed])),
        top_k=_positive_int(row["top_k"], "top_k") if "top_k" in row else None,
        runs_in=_name(row.get("runs_in")) or None,
        is_sparse=is_sparse,
    )
    if layer.fused.gated and n % 2:
        raise Refused(f"N counts both gate and up, so it must be even, and {n} is not.")
    return layer


def _merged(layers: list[Layer]) -> list[Layer]:
    """Merges rows that differ only in M, adds up the counts of repeated rows, and makes the names distinct."""
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(repr(replace(layer, m=(), count=1)), []).append(layer)
    merged = []
    unique = Names(layer.runs_in for layer in layers if layer.runs_in)  # a call is tuned under its own name
    for same in groups.values():
        counts: Counter[tuple[int, ...]] = Counter()
        for layer in same:
            counts[layer.m] += layer.count
        sizes = tuple(sorted({m for ms in counts for m in ms}))
        merged.append(replace(same[0], name=unique.take(same[0].name), count=max(counts.values()), m=sizes))
    return merged


def read_shapes(path: Path, text: str, dtype: str | None) -> Plan:
    layers: list[Layer] = []
    unread = _Unread()
    try:
        for where, row in _rows(text, unread):
            try:
                layers.append(_layer(row, dtype))
            except Refused as error:
                raise Refused(f"in {where}, {str(error).removeprefix('--')}") from None
            if len(layers) > MAX_ROWS:
                raise Refused(_TOO_MANY)
        if not layers:
            raise Refused(" ".join(["it lists no shapes.", *unread.notes, _EXAMPLE]))
    except Refused as error:
        raise Refused(f"{path}: {error}") from None
    return Plan(path.stem, None, 1, _merged(layers), unread.notes)
