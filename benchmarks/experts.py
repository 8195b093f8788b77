"""Races the grouped kernels against torch._grouped_mm, and prints a Markdown table."""

import json
import sys
from dataclasses import dataclass
from typing import Any

import click

import cutgen
from benchmarks.command import FORMAT, compile_only_flag
from benchmarks.entrants import build_entrants
from benchmarks.race import race
from benchmarks.tables import exit_on_error, header, reached, row
from cutgen.core.options import parse_options, show
from cutgen.families.grouped import GROUPED
from cutgen.gpu.kernel import find_device_for
from cutgen.gpu.worker import Worker

CANDIDATES = 3  # the cost model's likeliest, at each size


@dataclass(frozen=True)
class Work:
    options: dict[str, Any]
    floor_and_goal: tuple[float, float] | None = None


def _product(rows: int, **more: Any) -> dict[str, Any]:
    return {"shape": (rows, 1536, 2048), "experts": 128, **more}


def _layer(tokens: int, **more: Any) -> dict[str, Any]:
    """Qwen3-30B-A3B's."""
    return _product(tokens, routing="layer", activation="swiglu", top_k=8, **more)


WORK = {
    "rows-256": Work(_product(256), (1.10, 1.35)),
    "rows-32768": Work(_product(32768), (1.05, 1.35)),
    "layer-16": Work(_layer(16), (1.15, 1.50)),
    "layer-4096": Work(_layer(4096), (1.15, 1.50)),
    "skewed-rows-32768": Work(_product(32768, skew=100)),
    "skewed-layer-4096": Work(_layer(4096, skew=100)),
    "fp8-layer-16": Work(_layer(16, b_dtype="e4m3")),
    "fp8-layer-4096": Work(_layer(4096, b_dtype="e4m3")),
}


def _run(name: str, worker: Worker | None) -> dict[str, Any]:
    """With no worker, it only compiles."""
    options = parse_options({"arch": "sm_90a", **WORK[name].options})
    spec = GROUPED.make_spec(options)
    problem = GROUPED.problem_of(options, spec)
    assert problem
    recipes = GROUPED.space(spec, problem, {"arch": [options["arch"]]}).recipes[:CANDIDATES]
    artifacts = build_entrants({name: recipes})[name]
    if not worker:
        return {}
    result = worker.call(race, artifacts, problem, None)
    config = recipes[result.winner].config
    return {
        "name": name,
        "problem": problem.to_json(),
        "kernel": f"{show(config.tile)}, {config.stages} stages, cluster {show(config.cluster)}",
        "seconds": result.seconds,
        "seconds_without_pdl": result.seconds_without_pdl,
        "baseline": result.baseline,
        "baseline_seconds": result.baseline_seconds,
        "ratio": result.baseline_seconds / result.seconds,
        "floor_and_goal": WORK[name].floor_and_goal,
    }


def _print(found: dict[str, Any]) -> None:
    ours, theirs, marks = found["seconds"], found["baseline_seconds"], found["floor_and_goal"]
    ratios = f"{found['ratio']:.3f}", f"{theirs / found['seconds_without_pdl']:.3f}"
    verdict = (*(f"{mark:.2f}" for mark in marks), reached(found["ratio"], *marks)) if marks else ("", "", "")
    row(found["name"], found["kernel"], f"{ours * 1e6:.1f}", f"{theirs * 1e6:.1f}", *ratios, *verdict)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORK)))
@compile_only_flag
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def main(names: tuple[str, ...], compile_only: bool, as_json: bool) -> None:
    """Race expert GEMMs and layers against PyTorch. Exits with 1 if a floor is missed."""
    with exit_on_error(), Worker() as worker:
        if compile_only:
            for name in names or WORK:
                _run(name, None)
            return
        card, results = find_device_for("sm_90a").name, []
        if not as_json:
            click.echo(f"{card}, cutgen {cutgen.__version__}")
            header("Work", "Kernel", "cutgen, us", "PyTorch, us", "Ratio", "Without PDL", "Floor", "Goal", "Reached")
        for name in names or WORK:
            results.append(_run(name, worker))
            if not as_json:
                _print(results[-1])
    if as_json:
        click.echo(json.dumps({"format": FORMAT, "card": card, "results": results}, indent=1))
    sys.exit(any(found["floor_and_goal"] and found["ratio"] < found["floor_and_goal"][0] for found in results))


if __name__ == "__main__":
    main()
