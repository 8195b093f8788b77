"""The ladder's roofline, as SVG. Importing this needs matplotlib."""

from typing import Any

from matplotlib.ticker import NullFormatter

from cutgen.families.gemm import GEMM
from cutgen.ladder.results import Ladder
from cutgen.tune.report.charts import PLAIN, svg

_LOOKS = {"fp32": ("#0b6bcb", "o", "CUDA cores"), "fp16": ("#c2410c", "s", "tensor cores")}


def roofline(ladder: Ladder) -> bytes:
    timed = [row for row in ladder.rows if row.tflops]
    knees = [peer.ceiling_tflops / peer.ceiling_tb_per_second for peer in ladder.peers.values()]
    intensities = [row.intensity for row in timed] + knees
    left, right = min(intensities) / 2, max(intensities) * 2

    def draw(axes: Any) -> None:
        for (dtype, peer), knee in zip(ladder.peers.items(), knees, strict=True):
            colour, marker, unit = _LOOKS[dtype]
            roof = [min(peer.ceiling_tflops, peer.ceiling_tb_per_second * x) for x in (left, knee, right)]
            label = f"measured roof, {unit}: {peer.ceiling_tb_per_second:.2f} TB/s, {peer.ceiling_tflops:.0f} TFLOP/s"
            axes.plot((left, knee, right), roof, color=colour, linewidth=1, label=label)
            if peer.tflops:
                label = f"{peer.baseline}, {dtype}: {peer.tflops:.1f} TFLOP/s"
                axes.axhline(peer.tflops, color=colour, linewidth=0.8, linestyle=":", label=label)
            for row in (row for row in timed if row.dtype == dtype):
                axes.plot(row.intensity, row.tflops, marker, color=colour, markersize=6)
                place = {"xytext": (6, -9), "textcoords": "offset points"}
                axes.annotate(row.rung, (row.intensity, row.tflops), color=colour, **place)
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
