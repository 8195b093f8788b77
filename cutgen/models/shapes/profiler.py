"""Reads the GEMMs in a CUTLASS profiler's CSV report, which has a row for each kernel that it tried on a problem."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from cutgen.core.errors import Refused, quoted
from cutgen.models.schemes import blocked
from cutgen.models.shapes.cells import COMMENTS, Row, Unread, column_of, filled_cells, positive_int, split_lines
from cutgen.models.shapes.recorded import COMPLEX, FP8, OTHER_TYPE, Skipped, check_unbatched, distinct_rows, type_named

HOW_TO_RECORD = "Write a report with `cutlass_profiler --operation=gemm --output=NAME`."

_DELIMITERS = ",;\t|"
_TENSOR_CELL = re.compile(r"\w:(row|column|[nt]k\d|n[cd]?hw)", re.IGNORECASE)
_HEADER_LINE = re.compile(rf'(?im)^(?=(.*[{_DELIMITERS}])?[ "]*(a|b|filter)[ "]*([{_DELIMITERS}]|$)).*')
# What decides the result. The other columns describe a kernel or its speed.
_NEEDED = ("m", "n", "k", "a", "b", "c", "d", "alpha", "beta", "batchcount", "accum", "opclass", "operationkind")
_FLOATS = {"bf16": "bf16", "f16": "fp16", "f32": "fp32"}
_EIGHT_BIT = {"fe4m3": "e4m3", "fe5m2": "e5m2", "e4m3": "e4m3", "e5m2": "e5m2", "s8": "int8"}
_OPERANDS = _FLOATS | _EIGHT_BIT | {"tf32": "tf32"}
_INPUTS = _FLOATS | {"s32": "int32"}
_LAYOUTS = {"row": "r", "column": "c"}
_FAILURES = ("failed", "incorrect", "invalid_problem", "not_supported")


class _Record(NamedTuple):
    cells: dict[str, str]  # by heading, in lower case and without punctuation
    own: dict[str, str]  # the columns of a plain list, which `--tags` or the user added


class _Tensor(NamedTuple):
    type: str
    layout: str


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _is_header(cells: list[str]) -> bool:
    keys = set(map(_key, cells))
    return {"a", "b", "n", "k"} <= keys or ("operationkind" in keys and not keys.isdisjoint(("a", "b", "filter")))


def _delimiter(text: str) -> str | None:
    """Returns the delimiter of the first header that has the profiler's columns of tensors."""
    for line in _HEADER_LINE.finditer(text):
        for delimiter in _DELIMITERS:
            if _is_header(line[0].split(delimiter)):
                return delimiter
    return None


def is_report(text: str) -> bool:
    """Returns whether text has the profiler's table. A plain list may have columns A and B that mean something else."""
    return bool(("operationkind" in text.lower() or _TENSOR_CELL.search(text)) and _delimiter(text))


def _records(text: str, unread: Unread) -> Iterator[tuple[int, _Record]]:
    """Yields the rows under each header. Joined reports may have different ones, and the console's output between."""
    try:
        lines = split_lines(text, _delimiter(text) or ",")
    except csv.Error as error:
        raise Refused(f"it is not CSV: {error}. {HOW_TO_RECORD}") from None
    keys: list[str] = []
    own: dict[int, str] = {}
    for number, cells in lines:
        if not (filled := filled_cells(cells)):
            continue
        row = dict(zip_longest(keys, map(str.lower, cells[: len(keys)]), fillvalue=""))
        if not _TENSOR_CELL.search(row.get("a", "")) and _is_header(cells):
            keys = list(map(_key, cells))
            own = {index: name for index, cell in enumerate(cells) if (name := column_of(cell)) and name not in _NEEDED}
            if twice := [key for key, count in Counter(keys).items() if key in _NEEDED and count > 1]:
                raise Refused(f"line {number} has two columns for {twice[0]}. Keep one.")
        elif filled[0].startswith(COMMENTS) or not (row.get("operationkind") or row.get("a")):
            unread.skip_because(number, "only the rows of the profiler's table are read.")
        elif any(cells[len(keys) :]) and row.get("operationkind") != "grouped_gemm":  # whose sizes hold commas
            raise Refused(f"line {number} has more cells than the header. Put its own run's header above it.")
        else:
            yield number, _Record(row, {own[index]: cell for index, cell in enumerate(cells) if cell and index in own})


def _tensor(cells: dict[str, str], name: str) -> _Tensor:
    element, _, layout = (part.strip() for part in cells[name].partition(":"))
    if not element or not layout:
        raise Refused(f"{name.upper()} is {quoted(cells[name])}, but must be a type and a layout, such as f16:column.")
    if element in ("f8", "f6", "f4"):  # on Blackwell, one kernel takes several types of a width
        element = cells.get(f"runtimeinputdatatype{name}") or element
    return _Tensor(element, layout)


def _scalar(cells: dict[str, str], name: str, default: float) -> float:
    try:
        return float(cells[name].replace(",", ".")) if name in cells else default
    except ValueError:
        raise Refused(f"{name} is {quoted(cells[name])}, but must be a number.") from None


def _check_kind(cells: dict[str, str]) -> None:
    kind, variant = cells.get("operationkind") or "gemm", cells.get("gemmkind") or "gemm"
    if "spgemm" in (kind, variant) or "spgemm" in cells.get("operation", "") or cells.get("opclass") == "sptensorop":
        raise Skipped("CUTLASS's sparse operand is A, and cutgen's is B. List it with M and N swapped and `sparse`.")
    if kind == "grouped_gemm" or variant == "grouped":
        raise Skipped("a grouped GEMM's groups may differ in N and K. List experts with the column `groups`.")
    if kind not in ("gemm", "blockwise_gemm"):
        raise Skipped(f"cutgen has no kernels for the operation kind {quoted(kind)}.")
    if variant not in ("gemm", "universal"):
        raise Skipped(f"cutgen has no kernels for the gemm_kind {quoted(variant)}.")


def _check_whole(cells: dict[str, str]) -> None:
    if absent := [name for name in ("m", "n", "k", "a", "b") if name not in cells]:
        raise Refused(f"the header has no column {absent[0].upper()}. Keep the profiler's columns.")
    if "c" not in cells and "d" not in cells:
        raise Refused("the header has no column C or D, which gives the output. Keep the profiler's columns.")
    if empty := [name for name in _NEEDED if cells.get(name) == ""]:
        if cells.get("disposition") in _FAILURES or cells.get("status", "") not in ("success", ""):
            raise Skipped("the kernel failed before the profiler recorded its problem.")
        raise Refused(f"the cell under {empty[0]} is empty. If a run was cut short there, delete the line.")


def _operand_type(cells: dict[str, str], a: _Tensor) -> str:
    """Returns A's type. Only the kernel's name tells what tensor cores make of fp32 arrays."""
    dtype, kernel = type_named(a.type, _OPERANDS, "operands"), cells.get("operation", "")
    if dtype != "fp32" or "tensorop" not in cells.get("opclass", kernel):
        return dtype
    if "tf32" not in kernel:
        raise Skipped(f"the kernel emulates fp32 on tensor cores, or rounds it to 16 bits. {OTHER_TYPE}")
    return "tf32"


def _types(cells: dict[str, str], a: _Tensor, b: _Tensor, d: _Tensor) -> dict[str, Any]:
    dtype, kernel = _operand_type(cells, a), cells.get("operation", "")
    options: dict[str, Any] = {"dtype": dtype, "out_dtype": type_named(d.type, _INPUTS | _EIGHT_BIT, "an output")}
    if b.type != a.type:
        if dtype not in FP8 or _OPERANDS.get(b.type) not in FP8:
            raise Skipped(
                f"cutgen has no kernels for {quoted(a.type)} times {quoted(b.type)} as CUTLASS has them. {OTHER_TYPE}"
            )
        options["b_dtype"] = _OPERANDS[b.type]
    usual = "s32" if dtype == "int8" else "f32"
    if (accumulator := cells.get("accum", usual)) != usual:
        options["accumulate"] = type_named(accumulator, {"f16": "fp16"}, "accumulators")
    elif dtype in FP8 and "fastaccum" in kernel:
        options["accumulate"] = "fast"
    if cells.get("operationkind") == "blockwise_gemm":
        if not re.search(r"_1x128f32x\w+_128x128f32x", kernel):
            raise Skipped(f"cutgen's block scales are 1x128 for A and 128x128 for B. {OTHER_TYPE}")
        weights = blocked(dtype, (128, 128), dtype, is_1x128=True)
        options |= {"scales": weights.scales, **weights.options}
    if d.type in _EIGHT_BIT:
        options["scale_out"] = "tensor"
    return options


def _row(record: _Record, dtype: str | None) -> dict[str, Any]:
    cells, dtype = record.cells, dtype or record.own.get("dtype")
    _check_kind(cells)
    _check_whole(cells)
    row: dict[str, Any] = {axis: positive_int(cells[axis], axis.upper()) for axis in "mnk"}
    check_unbatched(cells.get("batchcount", "1"))
    a, b = _tensor(cells, "a"), _tensor(cells, "b")
    c = _tensor(cells, "c" if "c" in cells else "d")
    d = _tensor(cells, "d") if "d" in cells else c  # CUTLASS 2 has no column D
    if a.type.startswith("c"):
        raise Skipped(COMPLEX)
    if others := [tensor.layout for tensor in (a, b, d) if tensor.layout not in _LAYOUTS]:
        raise Skipped(f"cutgen's operands are row-major or column-major, and not {quoted(others[0])}.")
    row["layout"] = "".join(_LAYOUTS[tensor.layout] for tensor in (a, b, d))
    row |= {"dtype": dtype} if dtype else _types(cells, a, b, d)
    if _scalar(cells, "beta", 0) != 0 and c.type != "void":
        if c.layout != d.layout:
            raise Skipped("cutgen reads C in the layout of D, and the two differ.")
        row["epilogue"] = "alpha * acc + beta * c"
        if not dtype:
            row["input"] = [f"c:mn:{type_named(c.type, _INPUTS, 'a C')}"]
    elif _scalar(cells, "alpha", 1) != 1:
        row["epilogue"] = "alpha * acc"
    return row | record.own | ({"dtype": dtype} if dtype else {})


def rows(text: str, dtype: str | None, unread: Unread) -> Iterator[Row]:
    return distinct_rows(_records(text, unread), partial(_row, dtype=dtype), unread)
