"""Times 4-bit weights against bf16 cuBLAS and torch._weight_int4pack_mm, on the Llama-8B weights."""

from typing import Any

import click

from benchmarks.autotuned import Sweeps, Timing, summarise, time_sets
from benchmarks.baselines import int4pack
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import Set, Shape, shapes_of
from benchmarks.tables import Target

SETS = {
    "decode": Set(shapes_of((1, 16)), Target(1.8, 3.2)),
    "middle": Set(shapes_of((256,))),
    "prefill": Set(shapes_of((4096,))),
}
_INT4PACK_UP_TO_M, _INT4PACK_ROUNDS = 256, 5  # its time grows in step with M


def _against_int4pack(sweeps: Sweeps, shape: Shape, timing: Timing) -> float | None:
    if shape[0] <= _INT4PACK_UP_TO_M:
        timing = sweeps.time(timing.winner, int4pack, _INT4PACK_ROUNDS)
        return timing.against() / timing.seconds
    return None


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@click.option("--group-size", type=click.Choice(["32", "64", "128"]), default="128", show_default=True)
@click.option("--zero-b", is_flag=True, help="Weights with zero points.")
@sweep_flags
def main(sets: tuple[str, ...], group_size: str, zero_b: bool, **flags: Any) -> bool:
    """Time int4 kernels on SETS, by default all."""
    weight = {"b_dtype": "int4", "group_size": group_size, "zero_b": zero_b, "constant_b": True}
    chosen = {name: SETS[name].with_defaults(**weight) for name in sets or SETS}
    return summarise(chosen, time_sets(chosen, **flags, against_int4pack=_against_int4pack))


if __name__ == "__main__":
    main()
