"""Holds what the readers of other programs' records of GEMMs share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from cutgen.core.errors import quoted
from cutgen.models.shapes.cells import Row, Unread, positive_int, refusing_at

FP8 = ("e4m3", "e5m2")
COMPLEX = "cutgen has no kernels for complex numbers."
OTHER_TYPE = "--dtype plans such a row in another type."

_Record = TypeVar("_Record")


class Skipped(Exception):
    """Says why a well-formed record cannot be planned as what it is."""


def type_named(name: str, known: Mapping[str, str], role: str) -> str:
    """Returns cutgen's name for a type. `known` has those that the role can take, by their names in lower case."""
    if name.lower() not in known:
        raise Skipped(f"cutgen has no kernels with {role} of type {quoted(name)}. {OTHER_TYPE}")
    return known[name.lower()]


def check_unbatched(batch: str) -> None:
    if positive_int(batch, "the batch count") > 1:
        raise Skipped("a tuned layer has one weight and no batch. `cutgen sweep --batch` tunes a batched GEMM.")


def distinct_rows(
    records: Iterable[tuple[int, _Record]], read: Callable[[_Record], dict[str, Any]], unread: Unread
) -> Iterator[Row]:
    """Yields each GEMM once, since a repeat is another kernel or another run, and not another call."""
    seen = set()
    for number, record in records:
        try:
            with refusing_at(f"line {number}"):
                row = read(record)
        except Skipped as reason:
            unread.skip_because(number, str(reason))
            continue
        if (key := repr(sorted(row.items()))) not in seen:
            seen.add(key)
            yield f"line {number}", {"name": f"{row['n']}x{row['k']}_{row['dtype']}_{row['layout']}", **row}
