"""Times the 2:4 kernels against cuSPARSELt and dense cuBLAS."""

from pathlib import Path

import click

from benchmarks.autotuned import Timing, open_sweeps, summarise
from benchmarks.command import benchmark, compile_only_flag, json_flag, save, top_flag
from benchmarks.suite import CUBES, Set, shapes_of
from benchmarks.tables import Target, header, row
from cutgen.core.options import show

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
@top_flag
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], top: int | None, compile_only: bool, json_path: Path | None) -> bool:
    """Time the 2:4 kernels on SETS, by default all."""
    chosen, rows, groups = {name: SETS[name] for name in sets or SETS}, [], {}
    with open_sweeps({name: own.request(family="sparse") for name, own in chosen.items()}, top, compile_only) as sweeps:
        click.echo(sweeps.card)
        header("Set", "Shape", "Winner", "cutgen, us", "cuSPARSELt, us", "Dense cuBLAS, us")
        for name, own in chosen.items():
            timings: list[Timing] = []
            for shape, winner in zip(own.shapes, sweeps.winners(name), strict=True):
                timings.append(timing := sweeps.time(winner))
                times = timing.seconds, timing.against(SPARSE), timing.against(DENSE)
                row(name, show(shape), winner, *(f"{seconds * 1e6:.1f}" for seconds in times))
                rows.append({"set": name, "shape": shape, **timing.to_json()})
                save(json_path, card=sweeps.card, results=rows)
            groups[f"{name}, against {own.against}"] = timings, own.target, own.against
    return summarise(groups)


if __name__ == "__main__":
    main()
