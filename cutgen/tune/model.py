"""Tunes every layer of a model for every M, and writes the tuned folder."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cutgen.core.errors import KernelFailed, Refused
from cutgen.core.spec import Launch, Recipe
from cutgen.families import family
from cutgen.families.base import Choices
from cutgen.models.layer import Plan
from cutgen.store.dispatch import Dispatch, Route, Row
from cutgen.store.results import Point, Results
from cutgen.tune import select
from cutgen.tune.autotuner import Autotuner, Task, task_of
from cutgen.tune.folder import TunedFolder
from cutgen.tune.grid import LayerGrid, by_expected_gain, make_grids, steps_between
from cutgen.tune.record import point_of, results_of
from cutgen.tune.runner import Kernel, kernel_of
from cutgen.tune.setup import Settings, open_runner

DEFAULT_BUDGET = 300.0
DEFAULT_TOLERANCE = 0.01

# The shares of the budget by which each stage stops. The rest is for verifying and for the comparison.
_FIRST_PASS_SHARE, _NEIGHBOURS_SHARE, _RETIMING_SHARE, _CROSSOVERS_SHARE = 0.5, 0.58, 0.66, 0.85
_SECONDS_PER_DEPTH = DEFAULT_BUDGET / 6
_HOPELESS = 1.4  # by the cost model, against a task's winner
_GUESS_PENALTY, _GUESSED_ROUNDS = 1.03, 3
_NOT_WORTH_A_ROW = 1.005
_BITS_M = 40


@dataclass(frozen=True)
class Goal:
    """`m` are the anchors; without any, a layer's own or the standard ones."""

    m: Sequence[int] = ()
    tolerance: float = DEFAULT_TOLERANCE
    max_kernels: int | None = None
    batch_invariant: bool = False
    top: int | None = None
    constant_b: bool = False
    layers: Sequence[str] = ()  # to tune, where the folder is to keep the others


def grids_for(plan: Plan, goal: Goal, budget: float, choices: Choices) -> list[LayerGrid]:
    calls = [layer for layer in plan.calls if not goal.layers or layer.name in goal.layers]
    if not (layers := [layer for layer in calls if not layer.not_covered]):
        raise Refused(f"no layer of {plan.name} can be tuned: {calls[0].not_covered}")
    depth = goal.top or max(2, round(min(budget / _SECONDS_PER_DEPTH, 128)))
    promises = {"constant_b": goal.constant_b, "batch_invariant": goal.batch_invariant}
    grids = make_grids(layers, goal.m, depth, promises, choices)
    if goal.max_kernels and goal.max_kernels < (needed := len({grid.spec for grid in grids})):
        raise Refused(
            f"--max-kernels is {goal.max_kernels}, but the layers have {needed} different types or epilogues, "
            f"and each needs a kernel of its own. Give {needed} or more."
        )
    return grids


def _seconds(recipe: Recipe) -> float:
    return family(recipe.spec.family).seconds(recipe, task_of(recipe)[1])


def _at(recipe: Recipe, task: Task) -> Recipe:
    return replace(recipe, problem=task[1])


class _ModelTuner:
    def __init__(self, autotuner: Autotuner, grids: Sequence[LayerGrid], goal: Goal, settings: Settings) -> None:
        self._autotuner, self._grids, self._goal, self._settings = autotuner, grids, goal, settings
        self._anchors = {point.task: point.candidates for grid in grids for point in grid.points if point.is_anchor}
        self._weights: dict[Task, float] = {}
        for point in (point for grid in grids for point in grid.points):
            self._weights[point.task] = self._weights.get(point.task, 0) + point.weight

    def search(self) -> None:
        autotuner, deadline = self._autotuner, self._settings.deadline
        autotuner.first_pass(by_expected_gain(self._grids), deadline(_FIRST_PASS_SHARE))
        autotuner.ensure_one_works(self._anchors)
        # The cost model is rough, and what won nearby is the other good guess.
        for _ in range(2):
            autotuner.first_pass(self._neighbours(), deadline(_NEIGHBOURS_SHARE), "trying neighbours' winners")
        tasks = sorted(self._weights, key=self._weights.__getitem__, reverse=True)
        autotuner.retime([task for task in tasks if task in self._anchors], deadline(_RETIMING_SHARE))
        autotuner.retime([task for task in tasks if task not in self._anchors], deadline(_RETIMING_SHARE), most=2)

    def _neighbours(self) -> list[Recipe]:
        found = []
        for grid in self._grids:
            winners = [winner for point in grid.points if (winner := self._autotuner.winner(point.task))]
            for index, own in enumerate(winners):
                nearby = (_at(other, task_of(own)) for other in winners[max(index - 1, 0) : index + 3])
                found += [recipe for recipe in nearby if _seconds(recipe) < _HOPELESS * _seconds(own)]
        return found

    def _rankings(self) -> dict[Task, dict[Recipe, float]]:
        """Of each layer at each M, by its first routing's task."""
        by_m = dict.fromkeys(tuple(grid.tasks(point.m)) for grid in self._grids for point in grid.points)
        return {tasks[0]: ranking for tasks in by_m if (ranking := self._overall(tasks))}

    def _kernels(self) -> set[Kernel]:
        """Under a limit, a kernel's time where it has not run is guessed, and measured if the choice rests on it."""
        limit, guessed_rounds = self._goal.max_kernels, 0
        while True:
            self._autotuner.ensure_one_works(self._anchors)
            rankings = self._rankings()
            weights = [self._weights[task] for task in rankings]
            costs = [{kernel_of(r): cost for r, cost in reversed(own.items())} for own in rankings.values()]
            chosen = select.within(costs, weights, self._goal.tolerance)
            if not limit or len(chosen) <= limit:
                return chosen
            if guessed_rounds >= _GUESSED_ROUNDS and (measured := select.at_most(costs, weights, limit)):
                return measured
            guesses = self._guesses(rankings, chosen)
            guessed = [
                {k: cost for k, (cost, _) in own.items()} | known for own, known in zip(guesses, costs, strict=True)
            ]
            if not (chosen := select.at_most(guessed, weights, limit) or set()):
                raise KernelFailed(f"no {limit} working kernels serve every layer. Raise --max-kernels.")
            relied_on = []
            for own, known, task in zip(guesses, costs, guessed, strict=True):
                if (best := min((kernel for kernel in task if kernel in chosen), key=task.__getitem__)) not in known:
                    relied_on.append(own[best][1])
            if not relied_on:
                return chosen
            self._autotuner.first_pass(relied_on, title="trying fewer kernels")
            guessed_rounds += 1

    def _guesses(
        self, rankings: dict[Task, dict[Recipe, float]], pool: set[Kernel]
    ) -> list[dict[Kernel, tuple[float, Recipe]]]:
        """For each task, the cost and recipe of each kernel of the pool that is untried there."""
        examples = {kernel_of(r): r for own in rankings.values() for r in own if kernel_of(r) in pool}
        guesses = []
        for task, own in rankings.items():
            best = _seconds(next(iter(own)))
            untried = (
                Recipe(example.spec, example.config, Launch(pdl=example.launch.pdl), task[1])
                for example in examples.values()
                if example.spec == task[0]
            )
            guesses.append(
                {
                    kernel_of(recipe): (_GUESS_PENALTY * max(_seconds(recipe) / best, 1), recipe)
                    for recipe in untried
                    if recipe not in self._autotuner.trials
                }
            )
        return guesses

    def _overall(self, tasks: Sequence[Task]) -> dict[Recipe, float]:
        """One M's rankings over its routings, by the first's recipes. One untried on a routing is last there."""
        if len(tasks) == 1:
            return self._autotuner.ranking(tasks[0])
        rankings = {task: ranking for task in tasks if (ranking := self._autotuner.ranking(task))}
        costs = {
            _at(recipe, tasks[0]): statistics.geometric_mean(
                own.get(_at(recipe, task), max(own.values())) for task, own in rankings.items()
            )
            for ranking in rankings.values()
            for recipe in ranking
            if not any(self._autotuner.has_failed(_at(recipe, task)) for task in tasks)
        }
        best = min(costs.values(), default=1.0)
        return {recipe: costs[recipe] / best for recipe in sorted(costs, key=costs.__getitem__)}

    def _picks(self, grid: LayerGrid, kernels: set[Kernel]) -> dict[int, Recipe]:
        """Each measured M's recipe. From the top down, one is kept while it is as good as the best."""
        picks: dict[int, Recipe] = {}
        above = None
        for m in sorted({point.m for point in grid.points}, reverse=True):
            tasks = grid.tasks(m)
            costs = {r: cost for r, cost in self._overall(tasks).items() if kernel_of(r) in kernels}
            if costs:
                best = next(iter(costs))
                kept = above and _at(above, tasks[0])
                allowed = min(costs[best] * _NOT_WORTH_A_ROW, max(costs[best], 1 + self._goal.tolerance))
                picks[m] = above = kept if kept and costs.get(kept, math.inf) <= allowed else best
        return dict(sorted(picks.items()))

    def _find_crossovers(self, picks: list[dict[int, Recipe]]) -> None:
        """Where neighbouring picks differ and steps lie between them, races the two there, by bisection."""
        deadline, settled = self._settings.deadline(_CROSSOVERS_SHARE), set()
        while True:
            pairings = []
            for index, (grid, own) in enumerate(zip(self._grids, picks, strict=True)):
                for (low, lower), (high, upper) in itertools.pairwise(sorted(own.items())):
                    between = list(steps_between(low, high))
                    if between and _at(lower, task_of(upper)) != upper and (index, low, high) not in settled:
                        settled.add((index, low, high))
                        tasks = grid.tasks(between[len(between) // 2])
                        pairings.append((own, tasks, [_at(side, task) for task in tasks for side in (lower, upper)]))
            if not pairings:
                return
            self._autotuner.first_pass(
                [recipe for _, _, pair in pairings for recipe in pair], deadline, "finding crossovers"
            )
            self._autotuner.retime([task for _, tasks, _ in pairings for task in tasks], deadline, most=2)
            for own, tasks, pair in pairings:
                if len(ranked := [recipe for recipe in self._overall(tasks) if recipe in pair]) == 2:
                    own[tasks[0][1]["m"]] = ranked[0]

    def choose(self) -> tuple[list[dict[int, Recipe]], list[Point]]:
        """Starts again whenever a chosen kernel fails."""
        autotuner = self._autotuner
        while True:
            kernels = self._kernels()
            picks = [self._picks(grid, kernels) for grid in self._grids]
            chosen = [recipe for own in picks for recipe in own.values()]
            if not autotuner.verify(chosen):
                continue
            if self._goal.batch_invariant and not all(
                autotuner.agree_in_bits(own.values(), grid.tasks(_BITS_M)[0][1])
                for grid, own in zip(self._grids, picks, strict=True)
            ):
                continue
            self._find_crossovers(picks)
            if all(map(autotuner.runner.is_eligible, chosen)) and (points := self._report(picks)):
                return picks, points

    def _report(self, picks: list[dict[int, Recipe]]) -> list[Point]:
        autotuner, entries = self._autotuner, []
        for grid, own in zip(self._grids, picks, strict=True):
            for point in (point for point in grid.points if point.is_anchor):
                unconstrained = grid.unconstrained.get(point.task)
                winner, free_winner = (
                    autotuner.winner(point.task),
                    autotuner.winner(task_of(unconstrained[0])) if unconstrained else None,
                )
                group = tuple(dict.fromkeys(filter(None, (_at(own[point.m], point.task), winner, free_winner))))
                entries.append((grid.layer, group, winner, free_winner))
        if (timed := autotuner.compare(group for _, group, _, _ in entries)) is None:
            return []
        points = []
        for layer, group, winner, free_winner in entries:
            times: dict[Recipe | None, float] = dict(zip(group, timed[group]["seconds"], strict=True))
            free = min(times[winner], times.get(free_winner, math.inf)) if self._goal.batch_invariant else None
            point = point_of(layer.name, layer.count, group[0], timed[group])
            points.append(replace(point, fastest_seconds=times[winner], unconstrained_seconds=free))
        return points


def _route(autotuner: Autotuner, grid: LayerGrid, picks: dict[int, Recipe]) -> Route:
    """A pick serves down to the measured M below it, because a kernel is never slower on fewer rows."""
    rows: list[Row] = []
    first_m = 1
    for m, recipe in sorted(picks.items()):
        name = family(recipe.spec.family).default_name(recipe)
        if not rows or (rows[-1].kernel, rows[-1].launch) != (name, recipe.launch):
            rows.append(Row(first_m, name, recipe.launch, autotuner.verifications[replace(recipe, problem=None)]))
        first_m = m + 1
    return Route(grid.layer.n, grid.layer.k, tuple(rows), grid.layer.sizes, grid.spec.constant_b)


def tune(plan: Plan, grids: Sequence[LayerGrid], goal: Goal, settings: Settings) -> Results:
    earlier = TunedFolder(settings.folder, plan, [grid.layer.name for grid in grids])
    candidates = by_expected_gain(grids)
    with open_runner(settings, candidates) as runner:
        autotuner = Autotuner(runner, settings.baseline)
        earlier.check_chip(runner.gpus.card.name, candidates[0].config.arch)
        tuner = _ModelTuner(autotuner, grids, goal, settings)
        tuner.search()
        picks, points = tuner.choose()
        not_tuned = {layer.name: layer.not_covered for layer in plan.calls if layer.not_covered}
        routes = {grid.layer.name: _route(autotuner, grid, own) for grid, own in zip(grids, picks, strict=True)}
        table = Dispatch(runner.gpus.card.name, runner.compilers.toolchain, routes, not_tuned)
        examples = {kernel_of(recipe): recipe for own in picks for recipe in own.values()}
        notes = plan.notes + autotuner.untried_notes(candidates)
        layers = {point.task: grid.layer.name for grid in grids for point in grid.points}
        results = results_of(plan.title, autotuner, settings, points, layers, len(table.kernels), not_tuned, notes)
        return earlier.update(table, [runner.artifact(recipe) for recipe in examples.values()], results)
