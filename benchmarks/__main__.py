"""Sweeps each standard set of GEMMs, times the winners against cuBLAS, and prints Markdown tables."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.autotuned import COLUMNS, Timing, open_sweeps, summarise
from benchmarks.builds import time_builds
from benchmarks.command import benchmark, compile_only_flag, json_flag, save, top_flag
from benchmarks.suite import PROMISE_MARGIN, SETS
from benchmarks.tables import header, row
from cutgen.core.options import show


def _price_promise(promised: Sequence[Timing], unpromised: Sequence[Timing]) -> bool:
    """Prints how much longer decode takes without --constant-b, and returns whether that is within the margin."""
    ratio = statistics.geometric_mean(b.seconds / a.seconds for a, b in zip(promised, unpromised, strict=True))
    header("Time of decode-unpromised over decode", "Floor", "Reached")
    row(f"{ratio:.3f}", f"at most {PROMISE_MARGIN}", "floor" if ratio <= PROMISE_MARGIN else "NEITHER")
    return ratio <= PROMISE_MARGIN


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice([*SETS, "builds"]))
@top_flag
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], top: int | None, compile_only: bool, json_path: Path | None) -> bool:
    """Time cutgen against cuBLAS on SETS, by default all that use the GPU."""
    if "builds" in sets:
        header("Command", "Seconds", "Largest process, MB")
        for command, (seconds, peak) in time_builds().items():
            row(command, f"{seconds:.2f}", f"{peak / 1e6:.0f}")
    if not (requests := {name: SETS[name].request(mainloop="cute") for name in sets or SETS if name != "builds"}):
        return True
    timings: dict[str, list[Timing]] = {name: [] for name in requests}
    rows = []
    with open_sweeps(requests, top, compile_only) as sweeps:
        click.echo(sweeps.card)
        header("Set", "Shape", *COLUMNS)
        for name in requests:
            for shape, winner in zip(SETS[name].shapes, sweeps.winners(name), strict=True):
                timings[name].append(timing := sweeps.time(winner, SETS[name].baselines))
                row(name, show(shape), *timing.cells())
                rows.append({"set": name, "shape": shape, **timing.to_json()})
                save(json_path, card=sweeps.card, results=rows)
    all_met = summarise({name: (own, SETS[name].target, "") for name, own in timings.items()})
    if {"decode", "decode-unpromised"} <= timings.keys():
        all_met &= _price_promise(timings["decode"], timings["decode-unpromised"])
    return all_met


if __name__ == "__main__":
    main()
