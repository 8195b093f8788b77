"""Picks a model's kernels by the cost model alone, as few as stay close to its best at every M."""

import itertools
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from cutgen.core.errors import CutgenError, Refused
from cutgen.core.spec import Recipe
from cutgen.export.library import Operation, Route, Row, Untuned
from cutgen.families import checking
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import Artifact
from cutgen.models.call import Call
from cutgen.models.layer import Plan
from cutgen.models.step import calls_of, step_or_reason
from cutgen.runtime.kernel import Kernel
from cutgen.store import runs
from cutgen.tune import select
from cutgen.tune.autotuner import estimate, on_task
from cutgen.tune.grid import anchors_of, tasks_of
from cutgen.tune.runner import kernel_of

# How much slower than the best a kernel may be. Most steps are decode, and a norm is a small part of any.
_TOLERANCE, _DECODE_TOLERANCE, _NORM_TOLERANCE = 0.12, 0.02, 0.3
_DECODE_M = 16


def build_in_order(recipes: Sequence[Recipe], builder: Builder, on_progress: Callable[[str], object]) -> list[Artifact]:
    """Builds the recipes in parallel, and raises at the first that fails."""
    artifacts: dict[int, Artifact] = {}
    for index, built in builder.build_all([(recipe, None) for recipe in recipes]):
        if isinstance(built, CutgenError):
            raise built
        artifacts[index] = built.artifact
        on_progress(f"built {len(artifacts)} of {len(recipes)} kernels")
    return [artifacts[index] for index in range(len(recipes))]


def row_of(first_m: int, artifact: Artifact) -> Row:
    """Returns a row for a kernel from the cache, with its latest verification there."""
    return Row(first_m, artifact, next(reversed(runs.results_of(artifact, "verification")), None))


def _picks(calls: Sequence[Call], arch: str, early: Collection[str]) -> list[dict[int, Recipe]]:
    """Returns each operation's recipe at each anchor. Those named in `early` are picked as the step runs them."""
    best = [
        {
            m: checking.check({**call.promising(call.name in early), **call.cases(m)[0], "arch": arch}).accepted()
            for m in anchors_of(call)
        }
        for call in calls
    ]
    pool = {kernel_of(recipe): recipe for own in best for recipe in own.values()}
    costs = {}
    for index, (call, own) in enumerate(zip(calls, best, strict=True)):
        for m, pick in own.items():
            tasks = tasks_of(pick.spec, call, m)
            seconds = {
                kernel: statistics.geometric_mean(estimate(on_task(recipe, task)) for task in tasks)
                for kernel, recipe in pool.items()
                if recipe.spec == pick.spec
            }
            allowed = _NORM_TOLERANCE if call.family == "norm" else _DECODE_TOLERANCE if m <= _DECODE_M else _TOLERANCE
            best_seconds = min(seconds.values())
            costs[index, m] = {
                own: 1 + (time / best_seconds - 1) * _TOLERANCE / allowed for own, time in seconds.items()
            }
    kept = select.within(list(costs.values()), [calls[index].work for index, _ in costs], _TOLERANCE)

    def choose(index: int, m: int) -> Recipe:
        kernel = min((kernel for kernel in costs[index, m] if kernel in kept), key=costs[index, m].__getitem__)
        return replace(pool[kernel], problem=best[index][m].problem)

    return [{m: choose(index, m) for m in own} for index, own in enumerate(best)]


def operations_for(
    calls: Sequence[Call],
    arch: str,
    early: Collection[str],
    builder: Builder,
    on_progress: Callable[[str], object] = len,
    constant_b: bool = False,
) -> list[Operation]:
    """Builds each call's dispatch table. A pick serves down to the anchor below it."""
    picks = _picks(calls, arch, early) if calls else []
    # A kernel is verified on the smallest problem that it was picked for.
    recipes = {kernel_of(recipe): recipe for own in picks for recipe in reversed(own.values())}
    built = dict(zip(recipes, build_in_order(list(recipes.values()), builder, on_progress), strict=True))
    operations = []
    for call, own in zip(calls, picks, strict=True):
        steps = [(below + 1, kernel_of(own[m])) for below, m in itertools.pairwise([0, *own])]
        firsts = (next(same) for _, same in itertools.groupby(steps, lambda step: step[1]))
        rows = tuple(
            row_of(first_m, Kernel(built[kernel]).promising(constant_b).artifact) for first_m, kernel in firsts
        )
        operations.append(Operation(call.name, (call.n, call.k), (Route(rows),), sizes=dict(call.sizes)))
    return operations


def of_model(
    plan: Plan, arch: str, builder: Builder, on_progress: Callable[[str], object] = len, constant_b: bool = False
) -> Untuned:
    """Builds every layer that has kernels on this chip, and the step if there is one."""
    plan = replace(plan, layers=[replace(layer, options=layer.options | {"arch": arch}) for layer in plan.layers])
    step, _ = step_or_reason(plan, arch)
    calls = [call for call in calls_of(plan, step) if not call.not_covered]
    not_covered = {call.name: call.not_covered for call in plan.calls if call.not_covered}
    if not calls:
        raise Refused(f"no layer of {plan.name} can be exported: {plan.calls[0].not_covered}")
    early = [call.name for call in calls] if step or constant_b else []
    return Untuned(plan, operations_for(calls, arch, early, builder, on_progress, constant_b), not_covered)
