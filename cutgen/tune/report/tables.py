"""Formats a run's main table, as cells of text for the terminal and the page, and as CSV."""

import csv
import io

from cutgen.core.options import OPTIONS
from cutgen.store.results import Point
from cutgen.tune.report.analysis import Analysis, describe, listed


def _times(ratio: float | None) -> str:
    """Formats a ratio, and never rounds a loss up to a tie."""
    return "" if ratio is None else f"{min(ratio, 0.99) if ratio < 1 else ratio:.2f}"


def _micros(seconds: float | None) -> str:
    return f"{seconds * 1e6:.1f}" if seconds else ""


def cells(analysis: Analysis, point: Point) -> dict[str, str]:
    """Returns a point's cells by heading. The figures come first, and `Kernel` and `Advice` last."""
    row = {"M": f"{point.m} x {point.batch}" if point.batch > 1 else str(point.m), "us": _micros(point.seconds)}
    row |= {"TFLOP/s": f"{point.tflops:.0f}", "TB/s": f"{point.tb_per_second:.2f}"}
    row |= {f"{analysis.baseline_library} us": _micros(point.baseline_seconds), "Speed-up": _times(point.ratio)}
    if analysis.other:
        other = analysis.counterpart(point)
        row |= {"Other us": _micros(other.seconds if other else None), "Gain": _times(analysis.gain(point))}
    return row | {"Kernel": describe(point.options), "Advice": point.advice if (point.ratio or 1) < 1 else ""}


def _is_chosen(size: str) -> bool:
    """Returns whether an option sets this size. The other sizes follow from those."""
    return size in OPTIONS or f"{size}_size" in OPTIONS


def heading(name: str, first: Point, *others: Point) -> str:
    named = "" if first.layer == (size := f"{first.n}x{first.k}") else f"{name}: "
    count = f", {first.count} in the model" if first.count > 1 else ""
    shared = {key: value for key, value in first.sizes.items() if all(own.sizes.get(key) == value for own in others)}
    shared = {key: value for key, value in shared.items() if _is_chosen(key) and listed({key: value}) not in named}
    computed = ", ".join(filter(None, (first.dtype, first.epilogue)))
    shape = f"N {first.n}" if first.k == 1 else f"N x K {size}"
    return f"{named}{shape}{listed(shared)}, {computed}{count}"


def _inert(value: object) -> object:
    """Escapes text that starts like a formula, which a spreadsheet would run."""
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
