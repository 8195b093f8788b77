"""Times 4-bit weights against bf16 cuBLAS and torch._weight_int4pack_mm, on the Llama-8B weights."""

from pathlib import Path

import click

from benchmarks.autotuned import COLUMNS, Timing, open_sweeps, summarise
from benchmarks.command import benchmark, compile_only_flag, json_flag, save, top_flag
from benchmarks.int4pack import int4pack
from benchmarks.suite import Set, shapes_of
from benchmarks.tables import Target, header, row
from cutgen.core.options import show

SETS = {
    "decode": Set(shapes_of((1, 16)), Target(1.8, 3.2)),
    "middle": Set(shapes_of((256,))),
    "prefill": Set(shapes_of((4096,))),
}
_INT4PACK_UP_TO_M, _INT4PACK_ROUNDS = 256, 5  # its time grows in step with M


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@click.option("--group-size", type=click.Choice(["32", "64", "128"]), default="128", show_default=True)
@click.option("--zero-b", is_flag=True, help="Weights with zero points.")
@top_flag
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], top: int | None, compile_only: bool, json_path: Path | None, **weight: object) -> bool:
    """Time int4 kernels on SETS, by default all."""
    requests = {name: SETS[name].request(b_dtype="int4", constant_b=True, **weight) for name in sets or SETS}
    timings: dict[str, list[Timing]] = {name: [] for name in requests}
    rows = []
    with open_sweeps(requests, top, compile_only) as sweeps:
        click.echo(sweeps.card)
        header("Shape", *COLUMNS, "Against int4pack")
        for name in requests:
            for shape, winner in zip(SETS[name].shapes, sweeps.winners(name), strict=True):
                timings[name].append(timing := sweeps.time(winner))
                packed = sweeps.time(winner, int4pack, _INT4PACK_ROUNDS) if shape[0] <= _INT4PACK_UP_TO_M else None
                ratio = packed.against() / packed.seconds if packed else None
                row(show(shape), *timing.cells(), f"{ratio:.2f}" if ratio else "")
                rows.append({"shape": shape, **timing.to_json(), "against_int4pack": ratio})
                save(json_path, card=sweeps.card, spec=winner.artifact.recipe.spec.to_json(), results=rows)
    return summarise({name: (own, SETS[name].target, "") for name, own in timings.items()})


if __name__ == "__main__":
    main()
