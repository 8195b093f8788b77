"""Draws the ladder's roofline as SVG. Importing this needs matplotlib."""

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from cutgen.families.gemm import GEMM
from cutgen.ladder.results import Ladder
from cutgen.tune.report.charts import PLAIN, svg

_LOOKS = {"fp32": ("#0b6bcb", "o", "CUDA cores"), "fp16": ("#c2410c", "s", "tensor cores")}


def roofline(ladder: Ladder) -> bytes:
    knees = [limits.ceiling_tflops / limits.ceiling_tb_per_second for limits in ladder.baselines.values()]
    intensities = [row.intensity for row in ladder.rows if row.tflops] + knees
    left, right = min(intensities) / 2, max(intensities) * 2

    def draw(axes: Axes) -> None:
        for (dtype, limits), knee in zip(ladder.baselines.items(), knees, strict=True):
            colour, marker, unit = _LOOKS[dtype]
            roof = [min(limits.ceiling_tflops, limits.ceiling_tb_per_second * x) for x in (left, knee, right)]
            label = (
                f"measured roof, {unit}: {limits.ceiling_tb_per_second:.2f} TB/s, {limits.ceiling_tflops:.0f} TFLOP/s"
            )
            axes.plot((left, knee, right), roof, color=colour, linewidth=1, label=label)
            if limits.tflops:
                label = f"{limits.baseline}, {dtype}: {limits.tflops:.1f} TFLOP/s"
                axes.axhline(limits.tflops, color=colour, linewidth=0.8, linestyle=":", label=label)
            for row in ladder.rows:
                if row.tflops and row.dtype == dtype:
                    point = row.intensity, row.tflops
                    axes.plot(*point, marker, color=colour, markersize=6)
                    axes.annotate(row.rung, point, color=colour, xytext=(6, -9), textcoords="offset points")
        axes.set(
            xscale="log",
            yscale="log",
            xlim=(left, right),
            xlabel="FLOP for each byte read from global memory. Caches lift a rung above the sloping roof.",
            ylabel="TFLOP/s",
            title=f"{GEMM.describe(ladder.problem)} on {ladder.card}",
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PLAIN)
            axis.set_minor_formatter(NullFormatter())
        axes.legend(loc="lower right")

    return svg((7.5, 4.6), draw)
