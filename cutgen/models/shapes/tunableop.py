"""Reads the GEMMs in the files of PyTorch's TunableOp: its list of untuned shapes, and its results.

A line starts with an operator and its parameters, as in `GemmTunableOp_Half_TN,tn_3072_512_768_ld_768_768_3072`. They
describe a column-major BLAS call. PyTorch gets a row-major product from one by swapping the operands, so the first
letter and the first size belong to the weight.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from cutgen.core.errors import Refused, quoted
from cutgen.models.schemes import eight_bit
from cutgen.models.shapes.cells import COMMENTS, Row, Unread, positive_int
from cutgen.models.shapes.recorded import COMPLEX, Skipped, check_unbatched, distinct_rows, type_named

HOW_TO_RECORD = (
    "Record them with PYTORCH_TUNABLEOP_ENABLED=1 PYTORCH_TUNABLEOP_TUNING=0 PYTORCH_TUNABLEOP_RECORD_UNTUNED=1."
)

_SEPARATORS = r"""[\s,;|"']+"""
_SIGN = re.compile(rf"TunableOp_[\w:<>]{{1,99}}{_SEPARATORS}[nt]{{2}}_|Validator{_SEPARATORS}PT_VERSION", re.IGNORECASE)
_OPERATOR = re.compile(r"(?P<kind>\w+?)TunableOp_(?P<types>.+)_(?P<transposes>[nt]{2})", re.IGNORECASE)
# Older versions of PyTorch end after the sizes, or after the leading dimensions.
_PARAMETERS = re.compile(
    r"(?P<transposes>[nt]{2})_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(_b_(?P<batch>\d+))?(_ld_\d+_\d+_\d+)?"
    r"(_rw_(?P<rowwise>[01])(_bias_(?P<bias>\w+))?)?",
    re.IGNORECASE,
)
_KINDS = ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm")
_LAYOUTS = {"tn": "rcr", "nn": "rrr", "nt": "crr", "tt": "ccr"}
_FLOATS = {"bfloat16": "bf16", "half": "fp16", "float": "fp32"}
_FP8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_CAVEATS = {
    "gemm": "TunableOp does not record alpha or beta, so an addmm with no fused bias is planned as a plain product.",
    "gemmandbias": "TunableOp does not record an activation that is fused after a bias, so none is planned.",
    "scaledgemm": "TunableOp records neither use_fast_accum nor block scales. A ScaledGemm is planned with fp32 "
    "accumulators, and with tensor scales unless it is row-wise.",
}


def is_record(text: str) -> bool:
    return bool(_SIGN.search(text))


def _records(text: str, unread: Unread) -> Iterator[tuple[int, list[str]]]:
    """Yields each line's cells from its operator on. No cell that is read holds a separator."""
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell for cell in re.split(_SEPARATORS, line) if cell]
        if not cells or "validator" in (cell.lower() for cell in cells[:2]):
            continue
        first = next((index for index, cell in enumerate(cells) if "tunableop_" in cell.lower()), None)
        if first is None or cells[0].startswith(COMMENTS) or cells[first].endswith(".csv"):
            unread.skip(number, cells)
        else:
            yield number, cells[first:]


def _scaled_types(types: str, parameters: re.Match[str]) -> dict[str, Any]:
    """Returns the options of a `torch._scaled_mm`. Its types are in PyTorch's order: activations, weight, output."""
    names = re.findall(r"float\d_[^_]+|[^_]+", types, re.IGNORECASE)
    if len(names) != 3:
        raise Refused(f"{quoted(types)} is not the three types of a ScaledGemm. Restore the line, or delete it.")
    dtype, b_dtype = (type_named(name, _FP8, "scaled operands") for name in names[:2])
    weights = eight_bit(b_dtype, *(("row", "col") if parameters["rowwise"] == "1" else ("tensor", "tensor")))
    out_dtype = type_named(names[2], _FLOATS | _FP8 | {"tf32": "fp32"}, "an output")  # `float`, while TF32 is allowed
    options = {"dtype": dtype, "b_dtype": b_dtype, "out_dtype": out_dtype, "scales": weights.scales, **weights.options}
    if out_dtype in _FP8.values():
        options["scale_out"] = "tensor"
    if parameters["bias"].lower() != "none":
        options["input"] = [f"bias:n:{type_named(parameters['bias'], _FLOATS, 'a bias')}"]
    return options


def _row(cells: list[str], dtype: str | None, unread: Unread) -> dict[str, Any]:
    name = re.split("tunableop_", cells[0], flags=re.IGNORECASE)[0]
    if (kind := name.lower()) not in _KINDS:
        raise Skipped(f"cutgen does not know the operator {quoted(name)}.")
    operator, parameters = _OPERATOR.fullmatch(cells[0]), _PARAMETERS.fullmatch("".join(cells[1:2]))
    if (
        not operator
        or not parameters
        or operator["transposes"].lower() != parameters["transposes"].lower()
        or (kind == "gemmstridedbatched") != bool(parameters["batch"])
    ):
        raise Refused(
            f"{quoted(','.join(cells[:2]))} is not an operator and its parameters, such as "
            "GemmTunableOp_Half_TN,tn_3072_512_768_ld_768_768_3072. Restore the line, or delete it."
        )
    row: dict[str, Any] = {axis: positive_int(parameters[axis], axis.upper()) for axis in "mnk"}
    check_unbatched(parameters["batch"] or "1")
    if "complex" in operator["types"].lower():
        raise Skipped(COMPLEX)
    if kind == "scaledgemm" and not parameters["bias"]:
        raise Skipped("the ScaledGemm does not give both its scales and its bias. Record it with a newer PyTorch.")
    row["layout"] = _LAYOUTS[parameters["transposes"].lower()]
    row["bias"] = parameters["bias"].lower() != "none" if kind == "scaledgemm" else kind == "gemmandbias"
    if dtype:
        row["dtype"] = dtype
    elif kind == "scaledgemm":
        row |= _scaled_types(operator["types"], parameters)
    else:
        row["dtype"] = type_named(operator["types"], _FLOATS | {"tf32": "tf32"}, "operands")
    if kind in _CAVEATS and not (dtype and kind == "scaledgemm"):
        unread.caveats.add(_CAVEATS[kind])
    return row


def rows(text: str, dtype: str | None, unread: Unread) -> Iterator[Row]:
    return distinct_rows(_records(text, unread), partial(_row, dtype=dtype, unread=unread), unread)
