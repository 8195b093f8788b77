"""Sweeps each standard set of GEMMs, times the winners against cuBLAS, and prints Markdown tables."""

import statistics
from collections.abc import Sequence
from typing import Any

import click

from benchmarks.autotuned import Timing, summarise, time_sets
from benchmarks.builds import print_build_times
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import PROMISE_MARGIN, SETS
from benchmarks.tables import header, row


def _price_promise(promised: Sequence[Timing], unpromised: Sequence[Timing]) -> bool:
    """Prints how much longer decode takes without --constant-b, and returns whether that is within the margin."""
    ratio = statistics.geometric_mean(b.seconds / a.seconds for a, b in zip(promised, unpromised, strict=True))
    header("Time of decode-unpromised over decode", "Floor", "Reached")
    row(f"{ratio:.3f}", f"at most {PROMISE_MARGIN}", "floor" if ratio <= PROMISE_MARGIN else "NEITHER")
    return ratio <= PROMISE_MARGIN


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice([*SETS, "builds"]))
@sweep_flags
def main(sets: tuple[str, ...], **flags: Any) -> bool:
    """Time cutgen against cuBLAS on SETS, by default all that use the GPU."""
    if "builds" in sets:
        print_build_times()
    if not (chosen := {name: SETS[name].with_defaults(mainloop="cute") for name in sets or SETS if name != "builds"}):
        return True
    all_met = summarise(chosen, timings := time_sets(chosen, **flags))
    if {"decode", "decode-unpromised"} <= timings.keys():
        all_met &= _price_promise(timings["decode"], timings["decode-unpromised"])
    return all_met


if __name__ == "__main__":
    main()
