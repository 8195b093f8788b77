"""Times the norm kernel against torch.compile, at decode and prefill sizes."""

from pathlib import Path
from typing import Any

import click

from benchmarks.autotuned import COLUMNS, Timing, open_sweeps, summarise
from benchmarks.command import benchmark, compile_only_flag, json_flag, save, top_flag
from benchmarks.tables import Target, header, row
from cutgen.core.options import show

WORKS: dict[str, dict[str, Any]] = {
    "rms": {"norm": "rms"},
    "add-rms-row": {"residual": True, "norm": "rms", "scale_out": "row"},
    "add-rms-1x128": {"residual": True, "norm": "rms", "scale_out": "1x128"},
    "add-layer": {"residual": True, "norm": "layer", "norm_bias": True},
    "1x128": {"scale_out": "1x128"},
}
# Prefill's rows are several times L2.
SIZES = {"decode": ((16, 4096), Target(1.05, 1.50)), "prefill": ((16384, 4096), Target(0.98, 1.10))}


@benchmark
@click.argument("works", nargs=-1, type=click.Choice(list(WORKS)))
@top_flag
@compile_only_flag
@json_flag
def main(works: tuple[str, ...], top: int | None, compile_only: bool, json_path: Path | None) -> bool:
    """Time the norm kernel against torch.compile on WORKS, by default all."""
    common = {"family": "norm", "arch": "sm_90a", "shape": [shape for shape, _ in SIZES.values()]}
    requests, rows = {work: common | WORKS[work] for work in works or WORKS}, []
    timings: dict[str, list[Timing]] = {size: [] for size in SIZES}
    with open_sweeps(requests, top, compile_only) as sweeps:
        click.echo(sweeps.card)
        header("Work", "Shape", *COLUMNS)
        for work in requests:
            for (size, (shape, _)), winner in zip(SIZES.items(), sweeps.winners(work), strict=True):
                timings[size].append(timing := sweeps.time(winner))
                row(work, show(shape), *timing.cells())
                rows.append({"work": work, "shape": shape, **timing.to_json()})
    save(json_path, card=sweeps.card, results=rows)
    return summarise({size: (timings[size], target, "") for size, (_, target) in SIZES.items()})


if __name__ == "__main__":
    main()
