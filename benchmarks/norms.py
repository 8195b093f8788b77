"""Times the norm kernel against torch.compile, at decode and prefill sizes."""

from typing import Any

import click

from benchmarks.autotuned import summarise, time_sets
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import Set
from benchmarks.tables import Target

WORKS: dict[str, dict[str, Any]] = {
    "rms": {"norm": "rms"},
    "add-rms-row": {"residual": True, "norm": "rms", "scale_out": "row"},
    "add-rms-1x128": {"residual": True, "norm": "rms", "scale_out": "1x128"},
    "add-layer": {"residual": True, "norm": "layer", "norm_bias": True},
    "1x128": {"scale_out": "1x128"},
}
# Prefill's rows are several times L2.
SIZES = {"decode": Set([(16, 4096)], Target(1.05, 1.50)), "prefill": Set([(16384, 4096)], Target(0.98, 1.10))}


@benchmark
@click.argument("works", nargs=-1, type=click.Choice(list(WORKS)))
@sweep_flags
def main(works: tuple[str, ...], **flags: Any) -> bool:
    """Time the norm kernel against torch.compile on WORKS, by default all."""
    both = Set([size.shapes[0] for size in SIZES.values()], options={"family": "norm"})
    timings = time_sets({work: both.with_defaults(**WORKS[work]) for work in works or WORKS}, **flags)
    return summarise(SIZES, {size: [own[index] for own in timings.values()] for index, size in enumerate(SIZES)})


if __name__ == "__main__":
    main()
