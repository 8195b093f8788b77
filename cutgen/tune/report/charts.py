"""Draws a report's charts as SVG. Importing this needs matplotlib."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from cutgen.store.results import Point
from cutgen.tune.report.analysis import Analysis, Effect

_OURS, _LOSS, _OTHER = "#0b6bcb", "#c2410c", "#6b7280"
_MARKERS = "osD^vP"
_MOST_LABELS, _LABEL_LENGTH = 14, 40
_MARGIN_INCHES, _ROW_INCHES = 0.65, 0.21
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "cutgen",
    "text.parse_math": False,  # names are the user's
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e5e7eb",
    "legend.edgecolor": "#9ca3af",
}
PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def svg(size: tuple[float, float], draw: Callable[[Axes], object]) -> bytes:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure, out = Figure(size, layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return out.getvalue()


def speed_up(ratios: Sequence[tuple[int, float]], others: Sequence[tuple[int, float]], library: str) -> bytes:
    """Draws the speed-up against M, from pairs of an M and the ratio there."""

    def draw(axes: Axes) -> None:
        axes.axhline(1, color="black", linewidth=0.8)
        if others:
            axes.plot(*zip(*others, strict=True), "o--", color=_OTHER, markersize=3, label="the other run")
        axes.plot(*zip(*ratios, strict=True), "o-", color=_OURS, markersize=4, label="this run" if others else None)
        if slower := [(m, ratio) for m, ratio in ratios if ratio < 1]:
            axes.plot(*zip(*slower, strict=True), "v", color=_LOSS, markersize=7, label=f"keep {library}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(PLAIN)
        low, high = axes.get_ylim()
        axes.set(xlabel="M", ylabel=f"speed-up over {library}", ylim=(min(low, 0.9), max(high, 1.1)))
        if others or slower:
            axes.legend()

    return svg((4.6, 3.1), draw)


def roofline(analysis: Analysis) -> bytes:
    def place(point: Point) -> tuple[float, float]:
        return point.flops / point.bytes, point.tflops

    def draw(axes: Axes) -> None:
        lines, labels = [], []
        for index, (name, points) in enumerate(analysis.layers.items()):
            marker = _MARKERS[index % len(_MARKERS)]
            lines += axes.plot(*zip(*map(place, points), strict=True), marker, markersize=4.5, alpha=0.8)
            labels.append(name[:_LABEL_LENGTH])
        lines, labels = lines[:_MOST_LABELS], labels[:_MOST_LABELS]
        if ceilings := analysis.run.ceilings:
            bandwidth, peak = ceilings["bytes_per_second"] / 1e12, ceilings["flops_16bit"] / 1e12
            dtypes = {point.dtype for point in analysis.run.points}
            rated = " (rated)" if "flops_are_rated" in ceilings else ""
            label = f"measured ceilings: {bandwidth:.2f} TB/s, {peak:.0f} TFLOP/s in 16 bits{rated}"
            if dtypes == {"tf32"}:
                peak, label = peak / 2, f"{label}, half that in tf32"
            elif any(dtype.endswith(("e4m3", "e5m2", "int8")) for dtype in dtypes):
                peak, label = peak * 2, f"{label}, twice that in 8"
            intensities = [place(point)[0] for point in analysis.run.points] + [peak / bandwidth]
            corners = [min(intensities) / 1.5, peak / bandwidth, max(intensities) * 1.5]
            roof = [min(peak, bandwidth * corner) for corner in corners]
            lines += axes.plot(corners, roof, color="black", linewidth=1)
            labels.append(label)
        axes.set(xscale="log", yscale="log", xlabel="FLOP for each byte moved", ylabel="TFLOP/s")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PLAIN)
            axis.set_minor_formatter(NullFormatter())
        axes.legend(lines, labels, loc="lower right")

    return svg((7.5, 4), draw)


def effect(values: Sequence[Effect]) -> bytes:
    def draw(axes: Axes) -> None:
        rows = range(len(values))
        axes.plot([100 * value.speed for value in values], rows, "o", color=_OURS)
        axes.set_yticks(rows, [f"{value.value} ({value.wins}/{value.shapes})" for value in values])
        axes.set(ylim=(len(values) - 0.4, -0.6), xlim=(min(axes.get_xlim()[0], 90), 100.6))
        axes.set_xlabel("% of the best speed")

    return svg((3.4, _MARGIN_INCHES + _ROW_INCHES * len(values)), draw)
