"""Races the 2:4 kernels against cuSPARSELt and dense cuBLAS."""

import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click

import cutgen
from benchmarks.command import compile_only_flag, json_flag, save
from benchmarks.entrants import build_entrants
from benchmarks.race import Result, mean_ratios, race
from benchmarks.suite import LLAMA_8B, Shape
from benchmarks.tables import exit_on_error, header, reached, row
from cutgen.core.options import show
from cutgen.core.spec import Recipe
from cutgen.families.sparse import SPARSE
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker

_PEERS = ("cuSPARSELt", "dense")  # how each one's baselines' names begin


@dataclass(frozen=True)
class Set:
    shapes: list[Shape]
    peer: str
    candidates: int  # the first of a sweep's
    options: dict[str, Any] = field(default_factory=dict)
    floor_and_goal: tuple[float, float] | None = None


SETS = {
    "large": Set([(8192, 8192, 8192)], "cuSPARSELt", 6, floor_and_goal=(0.90, 1.10)),
    "decode": Set([(16, n, k) for n, k in LLAMA_8B], "dense", 8, {"constant_b": True}, (1.25, 1.75)),
    "middle": Set([(256, n, k) for n, k in LLAMA_8B], "cuSPARSELt", 4, {"constant_b": True}),
    "swiglu": Set([(4096, 28672, 4096)], "cuSPARSELt", 3, {"activation": "swiglu"}),
    "fp8": Set([(8192, 8192, 8192)], "cuSPARSELt", 8, {"dtype": "e4m3"}),
    "fp8-fast": Set([(8192, 8192, 8192)], "cuSPARSELt", 3, {"dtype": "e4m3", "accumulate": "fast"}),
}


def _recipes(chosen: Set, shape: Shape) -> list[Recipe]:
    first = cutgen.check(family="sparse", arch="sm_90a", shape=shape, **chosen.options).accepted()
    assert first.problem
    return [first, *SPARSE.space(first.spec, first.problem, {"arch": ["sm_90a"]}).recipes[: chosen.candidates]]


def _summarise(results: dict[tuple[str, Shape], Result]) -> bool:
    """Returns whether every floor was met."""
    header("Set", "Against", "Ratio", "Without PDL", "Floor", "Goal", "Reached")
    all_met = True
    for name in dict.fromkeys(name for name, _ in results):
        chosen, own = SETS[name], [result for key, result in results.items() if key[0] == name]
        mean, serial = mean_ratios(own, chosen.peer)
        verdict = ["", "", ""]
        if chosen.floor_and_goal:
            verdict = [*(f"{mark:.2f}" for mark in chosen.floor_and_goal), reached(mean, *chosen.floor_and_goal)]
            all_met &= mean >= chosen.floor_and_goal[0]
        row(name, chosen.peer, f"{mean:.3f}", f"{serial:.3f}", *verdict)
    return all_met


def _run(names: list[str], compile_only: bool, json_path: Path | None) -> bool:
    card = "" if compile_only else find_device_for("sm_90a").name
    entries = build_entrants({(name, s): _recipes(SETS[name], s) for name in names for s in SETS[name].shapes})
    if compile_only:
        return True
    click.echo(card)
    header("Set", "Shape", "Winner", "cutgen, us", "cuSPARSELt, us", "Dense cuBLAS, us")
    results, rows = {}, []
    with Worker() as worker:
        for (name, shape), artifacts in entries.items():
            problem = cutgen.Kernel(artifacts[0]).problem
            result = results[name, shape] = worker.call(race, artifacts, problem, None)
            times = result.seconds, *map(result.against, _PEERS)
            row(name, show(shape), artifacts[result.winner].name, *(f"{seconds * 1e6:.1f}" for seconds in times))
            rows.append({"set": name, "shape": shape, **asdict(result)})
            save(json_path, card=card, results=rows)
    return _summarise(results)


@click.command()
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], compile_only: bool, json_path: Path | None) -> None:
    """Race the 2:4 kernels on SETS, by default all. Exits with 1 if a floor is missed."""
    with exit_on_error():
        sys.exit(not _run(list(sets or SETS), compile_only, json_path))


if __name__ == "__main__":
    main()
