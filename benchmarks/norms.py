"""The norm kernel against torch.compile, at decode and prefill sizes."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

import cutgen
from benchmarks.command import json_flag, save
from benchmarks.race import Result, mean_ratios, race
from benchmarks.tables import exit_on_error, header, reached, row
from cutgen.core.options import show
from cutgen.families.norm.compute import rows_of
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker

WORKS: dict[str, dict[str, Any]] = {
    "rms": {"norm": "rms"},
    "add-rms-row": {"residual": True, "norm": "rms", "scale_out": "row"},
    "add-rms-1x128": {"residual": True, "norm": "rms", "scale_out": "1x128"},
    "add-layer": {"residual": True, "norm": "layer", "norm_bias": True},
    "1x128": {"scale_out": "1x128"},
}
# Each size's shape, with the floor and the goal of its geometric mean. Prefill's rows are several times L2.
SIZES = {"decode": ((16, 4096), 1.05, 1.50), "prefill": ((16384, 4096), 0.98, 1.10)}


def _run(works: list[str], json_path: Path | None) -> bool:
    card = find_device_for("sm_90a").name
    click.echo(card)
    header("Work", "Shape", "cutgen, us", "Without PDL", "torch.compile, us", "Ratio")
    results: dict[tuple[str, str], Result] = {}
    with Worker() as worker:
        for work in works:
            for size, (shape, _, _) in SIZES.items():
                kernel = cutgen.build(family="norm", arch="sm_90a", shape=shape, verify=False, **WORKS[work])
                found = worker.call(race, [kernel.artifact], rows_of(*shape), None)
                results[work, size] = replace(found, heats=[])
                times = found.seconds, found.seconds_without_pdl, found.baseline_seconds
                row(work, show(shape), *(f"{time * 1e6:.2f}" for time in times), f"{times[2] / times[0]:.2f}")
    rows = [{"work": work, "shape": SIZES[size][0], **asdict(found)} for (work, size), found in results.items()]
    save(json_path, card=card, results=rows)
    header("Size", "Ratio", "Floor", "Goal", "Reached")
    all_met = True
    for size, (_, floor, goal) in SIZES.items():
        mean, _ = mean_ratios(results[work, size] for work in works)
        all_met &= mean >= floor
        row(size, f"{mean:.3f}", f"{floor:.2f}", f"{goal:.2f}", reached(mean, floor, goal))
    return all_met


@click.command()
@click.argument("works", nargs=-1, type=click.Choice(list(WORKS)))
@json_flag
def main(works: tuple[str, ...], json_path: Path | None) -> None:
    """Race the norm kernel against torch.compile on WORKS, by default all. Exits with 1 if a floor is missed."""
    with exit_on_error():
        sys.exit(not _run(list(dict.fromkeys(works or WORKS)), json_path))


if __name__ == "__main__":
    main()
