"""Builds each set's candidates, races them, and prints Markdown tables."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import cutgen
from benchmarks.builds import time_builds
from benchmarks.command import compile_only_flag, json_flag, save
from benchmarks.entrants import build_entrants
from benchmarks.race import Result, mean_ratios, race
from benchmarks.suite import SETS, SWEPT, SWEPT_UP_TO_M, Set, Shape, candidates
from benchmarks.tables import exit_on_error, header, row
from cutgen.core.options import show
from cutgen.core.spec import Problem, Recipe
from cutgen.families.gemm import GEMM
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker


def _recipes(chosen: Set, shape: Shape) -> list[Recipe]:
    common: dict[str, Any] = {"arch": "sm_90a", "mainloop": chosen.mainloop, "shape": shape, **chosen.options}
    verdicts = (cutgen.check(**common | options) for options in candidates(chosen, shape))
    found = [verdict.recipe for verdict in verdicts if verdict.recipe and not verdict.spills]
    if chosen.mainloop == "cute" and shape[0] <= SWEPT_UP_TO_M and "dtype" not in chosen.options:
        space = GEMM.space(found[0].spec, Problem.gemm(*shape), {"arch": ["sm_90a"], "mainloop": ["cute"]})
        found += space.recipes[:SWEPT]
    return found


def _summarise(results: dict[tuple[str, Shape], Result]) -> bool:
    """Returns whether every floor was met."""
    header("Set", "Ratio", "Lowest", "Without PDL", "Floor", "Goal", "Reached")
    all_met = True
    for name in dict.fromkeys(name for name, _ in results):
        chosen, own = SETS[name], [result for key, result in results.items() if key[0] == name]
        ratios = [result.baseline_seconds / result.seconds for result in own]
        mean, serial = mean_ratios(own)
        met = mean >= chosen.floor and min(ratios) >= chosen.least
        all_met &= met
        floor = f"{chosen.floor:.2f}" + f", none under {chosen.least:.2f}" * bool(chosen.least)
        reached = "NEITHER" if not met else "goal" if mean >= chosen.goal else "floor"
        row(name, f"{mean:.3f}", f"{min(ratios):.3f}", f"{serial:.3f}", floor, f"{chosen.goal:.2f}", reached)
    return all_met


def _run(names: list[str], compile_only: bool, json_path: Path | None) -> bool:
    card = "" if compile_only else find_device_for("sm_90a").name
    entries = build_entrants(
        {(name, shape): _recipes(SETS[name], shape) for name in names for shape in dict.fromkeys(SETS[name].shapes)}
    )
    if compile_only:
        return True
    click.echo(card)
    header("Set", "Shape", "Winner", "cutgen, us", "Baseline, us", "Ratio", "Without PDL")
    results, rows = {}, []
    with Worker() as worker:
        for (name, shape), artifacts in entries.items():
            other = SETS[name].baseline
            spec = cutgen.check(**other).accepted().spec if other else None
            result = results[name, shape] = worker.call(race, artifacts, Problem.gemm(*shape), spec)
            times = (f"{seconds * 1e6:.1f}" for seconds in (result.seconds, result.baseline_seconds))
            ratios = (f"{result.baseline_seconds / own:.2f}" for own in (result.seconds, result.seconds_without_pdl))
            winner = artifacts[result.winner].name + f" ({result.code})" * ("PTX" in result.code)
            row(name, show(shape), winner, *times, *ratios)
            rows.append({"set": name, "shape": shape, **asdict(result)})
            save(json_path, card=card, results=rows)
    return _summarise(results)


@click.command()
@click.argument("sets", nargs=-1, type=click.Choice([*SETS, "builds"]))
@compile_only_flag
@json_flag
def main(sets: tuple[str, ...], compile_only: bool, json_path: Path | None) -> None:
    """Race cutgen against cuBLAS on SETS, by default all that use the GPU. Exits with 1 if a floor is missed."""
    if "builds" in sets:
        header("Command", "Seconds", "Largest process, MB")
        for command, (seconds, peak) in time_builds().items():
            row(command, f"{seconds:.2f}", f"{peak / 1e6:.0f}")
    with exit_on_error():
        if names := [name for name in sets or SETS if name != "builds"]:
            sys.exit(not _run(names, compile_only, json_path))


if __name__ == "__main__":
    main()
