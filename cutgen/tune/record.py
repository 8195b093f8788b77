"""Turns an autotuner's measurements into the stored results."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from cutgen.core.options import OPTIONS, show
from cutgen.core.spec import Problem, Recipe
from cutgen.families import family
from cutgen.store.results import SHAPE, Point, Results, TrialRecord
from cutgen.tune.autotuner import Autotuner, Task, task_of
from cutgen.tune.runner import Result
from cutgen.tune.setup import Settings


def speed_options(recipe: Recipe) -> dict[str, str]:
    choices = recipe.config.to_json() | asdict(recipe.launch)
    return {name: "auto" if value is None else show(value) for name, value in choices.items()}


def _spec_options(recipe: Recipe) -> dict[str, Any]:
    options = family(recipe.spec.family).options_of(recipe)
    inputs = [":".join(filter(None, parts)) for parts in options.get("input", ())]
    return {name: value for name, value in options.items() if OPTIONS[name].part_among(options) == "spec"} | {
        "input": inputs
    }


def other_sizes(problem: Problem) -> dict[str, int]:
    return {name: size for name, size in problem.sizes if name not in SHAPE}


def point_of(layer: str, count: int, recipe: Recipe, timed: Result) -> Point:
    """Returns the point to report for `recipe`, which was the first candidate of the comparison `timed`."""
    (spec, problem), kind = task_of(recipe), family(recipe.spec.family)
    baselines = timed["baselines"]
    best = min(baselines, key=baselines.__getitem__, default=None)
    return Point(
        layer=layer,
        m=problem["m"],
        n=problem["n"],
        k=problem["k"],
        batch=problem["batch"],
        count=count,
        dtype=spec.dtype if spec.b_dtype == spec.dtype else f"{spec.dtype} x {spec.b_dtype}",
        epilogue=spec.epilogue,
        kernel=kind.default_name(recipe),
        options=speed_options(recipe),
        seconds=timed["seconds"][0],
        flops=kind.flops(problem),
        bytes=timed["bytes"],
        baseline=best,
        baseline_seconds=baselines.get(best),
        why_no_baseline=timed["why_no_baseline"],
        sizes=other_sizes(problem),
    )


def results_of(
    title: str,
    autotuner: Autotuner,
    settings: Settings,
    points: Sequence[Point],
    layers: Mapping[Task, str],
    kernels: int,
    not_tuned: Mapping[str, str],
    notes: Sequence[str],
) -> Results:
    """Returns a run's results, with every failure and the times of the tasks in `layers`."""
    records = []
    for recipe, trial in autotuner.trials.items():
        if trial.failure or task_of(recipe) in layers:
            m, n, k, batch = (trial.problem[size] for size in SHAPE)
            layer, options = layers.get(task_of(recipe), ""), speed_options(recipe)
            outcome = trial.seconds, trial.failure, trial.message
            records.append(TrialRecord(layer, m, n, k, batch, options, *outcome, other_sizes(trial.problem)))
    examples = {task_of(recipe): recipe for recipe in autotuner.trials}.values()
    card, ceilings = autotuner.runner.gpus.card, autotuner.ceilings()
    # A record from before other chips were served has neither key.
    foreign = {passed["code"] for passed in autotuner.verifications.values() if not passed.get("on_own_chip", True)}
    notes = [*notes, *(f"What ran is the {code}. Another chip may rank the kernels otherwise." for code in foreign)]
    return Results(
        title=title,
        card=card.name,
        driver=card.driver,
        toolchain=autotuner.runner.compilers.toolchain,
        ceilings={} if "failure" in ceilings else ceilings,
        seconds=round(time.monotonic() - settings.started, 1),
        kernels=kernels,
        layers={layers[task_of(recipe)]: _spec_options(recipe) for recipe in examples if task_of(recipe) in layers},
        points=list(points),
        trials=records,
        not_tuned=dict(not_tuned),
        notes=list(notes),
    )
