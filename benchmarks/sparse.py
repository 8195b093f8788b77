"""Times the 2:4 kernels against cuSPARSELt and dense cuBLAS."""

from typing import Any

import click

from benchmarks.autotuned import summarise, time_sets
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import CUBES, Set, shapes_of
from benchmarks.tables import Target

SPARSE, DENSE = "cuSPARSELt", "dense"  # how the baselines' names begin
SETS = {
    "large": Set(CUBES[1:], Target(0.90, 1.10), {}, SPARSE),
    "decode": Set(shapes_of((16,)), Target(1.25, 1.75), {"constant_b": True}, DENSE),
    "middle": Set(shapes_of((256,)), None, {"constant_b": True}, SPARSE),
    "swiglu": Set([(4096, 28672, 4096)], None, {"activation": "swiglu"}, SPARSE),
    "fp8": Set(CUBES[1:], None, {"dtype": "e4m3"}, SPARSE),
    "fp8-fast": Set(CUBES[1:], None, {"dtype": "e4m3", "accumulate": "fast"}, SPARSE),
}


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@sweep_flags
def main(sets: tuple[str, ...], **flags: Any) -> bool:
    """Time the 2:4 kernels on SETS, by default all."""
    chosen = {name: SETS[name].with_defaults(family="sparse") for name in sets or SETS}
    timings = time_sets(
        chosen,
        **flags,
        against_cusparselt=lambda _, __, timing: timing.against(SPARSE) / timing.seconds,
        against_dense=lambda _, __, timing: timing.against(DENSE) / timing.seconds,
    )
    return summarise(chosen, timings)


if __name__ == "__main__":
    main()
