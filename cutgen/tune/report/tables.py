"""A run's main table, as cells of text for the terminal and the page, and as CSV."""

import csv
import io
from typing import Any

from cutgen.core.options import OPTIONS
from cutgen.store.results import Point
from cutgen.tune.report.analysis import Analysis, describe, listed


def _times(ratio: float | None) -> str:
    """Never rounds a loss up to a tie."""
    return "" if ratio is None else f"{min(ratio, 0.99) if ratio < 1 else ratio:.2f}"


def _micros(seconds: float | None) -> str:
    return f"{seconds * 1e6:.1f}" if seconds else ""


def cells(analysis: Analysis, point: Point) -> dict[str, str]:
    """By heading. The figures come first, and `Kernel` and `Advice` last."""
    found = {"M": str(point.m) + f" x {point.batch}" * (point.batch > 1), "us": _micros(point.seconds)}
    found |= {
        "TFLOP/s": f"{point.flops / point.seconds / 1e12:.0f}",
        "TB/s": f"{point.bytes / point.seconds / 1e12:.2f}",
    }
    found |= {f"{analysis.baseline_library} us": _micros(point.baseline_seconds), "Speed-up": _times(point.ratio)}
    if analysis.other:
        counterpart = analysis.counterpart(point)
        found |= {
            "Other us": _micros(counterpart.seconds if counterpart else None),
            "Gain": _times(analysis.gain(point)),
        }
    return found | {"Kernel": describe(point.options), "Advice": point.advice if (point.ratio or 1) < 1 else ""}


def _is_chosen(size: str) -> bool:
    """By an option. The other sizes follow from those."""
    return size in OPTIONS or f"{size}_size" in OPTIONS


def heading(name: str, first: Point, *others: Point) -> str:
    size = f"{first.n}x{first.k}"
    named, count = f"{name}: " * (first.layer != size), f", {first.count} in the model" * (first.count > 1)
    shared = {key: value for key, value in first.sizes.items() if all(own.sizes.get(key) == value for own in others)}
    shared = {key: value for key, value in shared.items() if _is_chosen(key) and listed({key: value}) not in named}
    computed = ", ".join(filter(None, (first.dtype, first.epilogue)))
    shape = f"N {first.n}" if first.k == 1 else f"N x K {size}"
    return f"{named}{shape}{listed(shared)}, {computed}{count}"


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def to_csv(analysis: Analysis) -> str:
    rows = [analysis.row(point) for points in analysis.layers.values() for point in points]
    flat = [{"card": analysis.run.card, **row, **row["sizes"], **row["options"]} for row in rows]
    columns = list(dict.fromkeys(name for row in flat for name in row if name not in ("options", "sizes")))
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({name: _inert(value) for name, value in row.items()} for row in flat)
    return text.getvalue()
