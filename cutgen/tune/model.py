"""Tunes every layer of a model for every M, and writes the tuned folder."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

from cutgen.core.detection import default_arch
from cutgen.core.errors import KernelFailed, Refused
from cutgen.core.spec import Launch, Recipe
from cutgen.families.base import Choices
from cutgen.families.pipeline import name_of
from cutgen.jit.artifact import Artifact
from cutgen.models.call import Call
from cutgen.models.layer import Plan
from cutgen.models.step import Step, calls_of, step_of, step_or_reason
from cutgen.store.dispatch import Dispatch, Route, Row
from cutgen.store.results import Point, Results
from cutgen.tune import in_step, select
from cutgen.tune.autotuner import Autotuner, Task, estimate, on_task, task_of
from cutgen.tune.folder import TunedFolder
from cutgen.tune.grid import LayerGrid, anchors_of, by_expected_gain, make_grids, spec_to_tune, steps_between
from cutgen.tune.in_step import Picks
from cutgen.tune.record import point_of, results_of
from cutgen.tune.runner import Kernel, kernel_of
from cutgen.tune.setup import Settings, open_runner

Costs = dict[Kernel, float]  # each kernel's time on one task, over the best

DEFAULT_BUDGET = 300.0

# The shares of the budget by which each stage stops. The rest is for verifying and for the comparison.
_FIRST_PASS_SHARE, _NEIGHBOURS_SHARE, _RETIMING_SHARE, _CROSSOVERS_SHARE = 0.5, 0.58, 0.66, 0.85
_SECONDS_PER_DEPTH, _LEAST_DEPTH, _MOST_DEPTH = DEFAULT_BUDGET / 6, 2, 128  # depth is the candidates tried at each M
_ALONE_SHARE, _IN_STEP_SHARE = 0.85, 0.96  # where there is a step, the shares above are of the first of these
_DEEPER_IN_STEP = 2.5  # what wins inside the step is often far down the cost model's order
_MOST_IN_STEP, _HOPELESS_IN_STEP = 16, 1.4  # the second is a time alone, against the winner's
_HOPELESS = 1.4  # by the cost model, against a task's winner
_GUESS_PENALTY, _GUESSED_ROUNDS = 1.03, 3
_NOT_WORTH_A_ROW = 1.005
_ONLY_IN_THE_STEP = "`cutgen profile --model` compares the step's own operations, as a whole."
_BITS_M = 40  # where batch-invariant kernels are compared bit for bit


@dataclass(frozen=True)
class Goal:
    """Says what a tune is asked for. `m` are the anchors, by default a layer's own or the standard ones."""

    m: Sequence[int] = ()
    tolerance: float = 0.01
    max_kernels: int | None = None
    batch_invariant: bool = False
    top: int | None = None
    constant_b: bool = False
    layers: Sequence[str] = ()  # to tune, where the folder is to keep the others

    @property
    def promises(self) -> dict[str, bool]:
        return {"constant_b": self.constant_b, "batch_invariant": self.batch_invariant}


def _step_for(plan: Plan, choices: Choices) -> tuple[Step | None, str | None]:
    return step_or_reason(plan, choices.get("arch", [default_arch().name])[0])


def with_step(plan: Plan, goal: Goal, choices: Choices) -> tuple[list[Call], str | None]:
    """Returns all that a tune of the whole model covers, and if that leaves out its step, why."""
    step, reason = _step_for(plan, choices)
    calls = calls_of(plan, step)
    if step and "cute" not in choices.get("mainloop", ["cute"]):
        return plan.calls, "The step needs the cute mainloop, and --mainloop leaves it out."
    if step and goal.max_kernels and goal.max_kernels < (needed := _spec_count(calls, goal, choices)):
        return plan.calls, f"The step needs {needed} kernels or more, and --max-kernels is {goal.max_kernels}."
    return calls, reason


def _spec_count(calls: Sequence[Call], goal: Goal, choices: Choices) -> int:
    return len({spec_to_tune(call, goal.promises, choices) for call in calls})


def grids_for(plan: Plan, calls: Sequence[Call], goal: Goal, budget: float, choices: Choices) -> list[LayerGrid]:
    calls = [layer for layer in calls if not goal.layers or layer.name in goal.layers]
    if not (layers := [layer for layer in calls if not layer.not_covered]):
        raise Refused(f"no layer of {plan.name} can be tuned: {calls[0].not_covered}")
    if goal.max_kernels and goal.max_kernels < (needed := _spec_count(layers, goal, choices)):
        raise Refused(
            f"--max-kernels is {goal.max_kernels}, but the layers have {needed} different types or epilogues, "
            f"and each needs a kernel of its own. Give {needed} or more."
        )
    depth = goal.top or max(_LEAST_DEPTH, round(min(budget / _SECONDS_PER_DEPTH, _MOST_DEPTH)))
    step, _ = _step_for(plan, choices)
    depths: dict[str, dict[int, int]] = defaultdict(dict)
    if step and not goal.batch_invariant:
        for tokens, names in in_step.raced(step, layers, partial(anchors_of, asked=goal.m)).items():
            for name in names:
                depths[name][tokens] = goal.top or min(round(depth * _DEEPER_IN_STEP), _MOST_DEPTH)
    return make_grids(layers, goal.m, depth, goal.promises, choices, depths)


def _with_guesses(costs: Costs, untried: dict[Kernel, Recipe], ranking: Iterable[Recipe]) -> Costs:
    """Returns a task's measured costs, and the cost model's guesses for the kernels that are untried there."""
    best = estimate(next(iter(ranking)))
    return {kernel: _GUESS_PENALTY * max(estimate(recipe) / best, 1) for kernel, recipe in untried.items()} | costs


class _ModelTuner:
    def __init__(self, autotuner: Autotuner, grids: Sequence[LayerGrid], goal: Goal, settings: Settings) -> None:
        self._autotuner, self._grids, self._goal, self._settings = autotuner, grids, goal, settings
        self._anchors = {point.task: point.candidates for grid in grids for point in grid.points if point.is_anchor}
        self._weights: dict[Task, float] = defaultdict(float)
        for point in (point for grid in grids for point in grid.points):
            self._weights[point.task] += point.weight

    def search(self) -> None:
        autotuner, deadline = self._autotuner, self._settings.deadline
        autotuner.first_pass(by_expected_gain(self._grids), deadline(_FIRST_PASS_SHARE))
        autotuner.ensure_one_works(self._anchors)
        # The cost model is rough, and what won nearby is the other good guess.
        for _ in range(2):
            autotuner.first_pass(self._neighbours(), deadline(_NEIGHBOURS_SHARE), "trying neighbours' winners")
        self._retime(self._weights, deadline(_RETIMING_SHARE))

    def _retime(self, tasks: Iterable[Task], deadline: float) -> None:
        ordered = sorted(tasks, key=self._weights.__getitem__, reverse=True)
        self._autotuner.retime([task for task in ordered if task in self._anchors], deadline)
        self._autotuner.retime([task for task in ordered if task not in self._anchors], deadline, most=2)

    def _neighbours(self) -> list[Recipe]:
        neighbours = []
        for grid in self._grids:
            winners = [winner for point in grid.points if (winner := self._autotuner.winner(point.task))]
            for index, own in enumerate(winners):
                nearby = (on_task(other, task_of(own)) for other in winners[max(index - 1, 0) : index + 3])
                neighbours += [recipe for recipe in nearby if estimate(recipe) < _HOPELESS * estimate(own)]
        return neighbours

    def _rankings(self) -> dict[Task, dict[Recipe, float]]:
        """Returns the ranking of each layer at each M, keyed by its first routing's task."""
        by_m = dict.fromkeys(tuple(grid.tasks(point.m)) for grid in self._grids for point in grid.points)
        return {tasks[0]: ranking for tasks in by_m if (ranking := self._overall(tasks))}

    def _kernels(self) -> set[Kernel]:
        """Returns the kernels to keep. Under a limit, unmeasured times are guessed, then measured if relied on."""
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
            pool = {kernel_of(r): r for own in rankings.values() for r in own if kernel_of(r) in chosen}.values()
            untried = [self._untried(task, pool) for task in rankings]
            guessed = list(map(_with_guesses, costs, untried, rankings.values()))
            if not (chosen := select.at_most(guessed, weights, limit) or set()):
                raise KernelFailed(f"no {limit} working kernels serve every layer. Raise --max-kernels.")
            relied_on = []
            for own, known, recipes in zip(guessed, costs, untried, strict=True):
                if (best := min((kernel for kernel in own if kernel in chosen), key=own.__getitem__)) not in known:
                    relied_on.append(recipes[best])
            if not relied_on:
                return chosen
            self._autotuner.first_pass(relied_on, title="trying fewer kernels")
            # A guess may turn out to be the fastest, and an earlier re-timing would otherwise still outrank it.
            self._retime(map(task_of, relied_on), self._settings.deadline(_CROSSOVERS_SHARE))
            guessed_rounds += 1

    def _untried(self, task: Task, pool: Iterable[Recipe]) -> dict[Kernel, Recipe]:
        """Returns a recipe for each kernel of the pool that could serve this task, and is untried there."""
        recipes = (Recipe(r.spec, r.config, Launch(pdl=r.launch.pdl), task[1]) for r in pool if r.spec == task[0])
        return {kernel_of(recipe): recipe for recipe in recipes if recipe not in self._autotuner.trials}

    def _overall(self, tasks: Sequence[Task]) -> dict[Recipe, float]:
        """Ranks one M's candidates over all its routings. One that is untried on a routing counts as last there."""
        if len(tasks) == 1:
            return self._autotuner.ranking(tasks[0])
        rankings = {task: ranking for task in tasks if (ranking := self._autotuner.ranking(task))}
        costs = {
            on_task(recipe, tasks[0]): statistics.geometric_mean(
                own.get(on_task(recipe, task), max(own.values())) for task, own in rankings.items()
            )
            for ranking in rankings.values()
            for recipe in ranking
            if not any(self._autotuner.has_failed(on_task(recipe, task)) for task in tasks)
        }
        best = min(costs.values(), default=1.0)
        return {recipe: costs[recipe] / best for recipe in sorted(costs, key=costs.__getitem__)}

    def _picks(self, grid: LayerGrid, kernels: set[Kernel]) -> Picks:
        """Returns each measured M's recipe. From the top down, one is kept while it is as good as the best."""
        picks: Picks = {}
        above = None
        for m in sorted({point.m for point in grid.points}, reverse=True):
            tasks = grid.tasks(m)
            costs = {r: cost for r, cost in self._overall(tasks).items() if kernel_of(r) in kernels}
            if costs:
                best = next(iter(costs))
                kept = above and on_task(above, tasks[0])
                allowed = min(costs[best] * _NOT_WORTH_A_ROW, max(costs[best], 1 + self._goal.tolerance))
                picks[m] = above = kept if kept and costs.get(kept, math.inf) <= allowed else best
        return dict(sorted(picks.items()))

    def _find_crossovers(self, picks: list[Picks]) -> None:
        """Bisects the steps between neighbouring picks that differ, and times the two picks at each."""
        deadline, settled = self._settings.deadline(_CROSSOVERS_SHARE), set()
        while True:
            pairings, candidates = [], []
            for index, (grid, own) in enumerate(zip(self._grids, picks, strict=True)):
                for (low, lower), (high, upper) in itertools.pairwise(sorted(own.items())):
                    between = list(steps_between(low, high))
                    differ = grid.layer.is_product and on_task(lower, task_of(upper)) != upper
                    if between and differ and (index, low, high) not in settled:
                        settled.add((index, low, high))
                        tasks = grid.tasks(between[len(between) // 2])
                        sides = [on_task(side, task) for task in tasks for side in (lower, upper)]
                        pairings.append((own, tasks, sides))
                        candidates += sides
            if not pairings:
                return
            self._autotuner.first_pass(candidates, deadline, "finding crossovers")
            self._autotuner.retime([task for _, tasks, _ in pairings for task in tasks], deadline, most=2)
            for own, tasks, sides in pairings:
                if len(ranked := [recipe for recipe in self._overall(tasks) if recipe in sides]) == 2:
                    own[tasks[0][1]["m"]] = ranked[0]

    def choose(self) -> tuple[list[Picks], list[Point]]:
        """Returns each layer's picks and the points to report. It starts again whenever a chosen kernel fails."""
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
                if grid.spec.batch_invariant
            ):
                continue
            self._find_crossovers(picks)
            if all(map(autotuner.runner.is_eligible, chosen)) and (points := self._report(picks)):
                return picks, points

    def race_in_step(self, plan: Plan, picks: list[Picks], deadline: float) -> dict[str, Picks]:
        """Returns the winners inside the step, where they differ from the picks."""
        kept = {kernel_of(recipe) for own in picks for recipe in own.values()}
        candidates: dict[int, dict[str, list[Recipe]]] = defaultdict(dict)
        for grid in self._grids:
            for m in grid.in_step:
                close = [recipe for recipe, cost in self._overall(grid.tasks(m)).items() if cost < _HOPELESS_IN_STEP]
                allowed = [recipe for recipe in close if not self._goal.max_kernels or kernel_of(recipe) in kept]
                candidates[m][grid.layer.name] = allowed[:_MOST_IN_STEP]
        by_name = {grid.layer.name: own for grid, own in zip(self._grids, picks, strict=True)}
        if not candidates:
            return {}
        return in_step.Race(self._autotuner.runner, step_of(plan), by_name, deadline).winners(candidates)

    def _report(self, picks: list[Picks]) -> list[Point]:
        autotuner, entries = self._autotuner, []
        for grid, own in zip(self._grids, picks, strict=True):
            for point in (point for point in grid.points if point.is_anchor):
                unconstrained = grid.unconstrained.get(point.task)
                winner = autotuner.winner(point.task)
                free_winner = autotuner.winner(task_of(unconstrained[0])) if unconstrained else None
                group = tuple(dict.fromkeys(filter(None, (on_task(own[point.m], point.task), winner, free_winner))))
                entries.append((grid.layer, group, winner, free_winner))
        if (timed := autotuner.compare(group for _, group, _, _ in entries)) is None:
            return []
        points = []
        for layer, group, winner, free_winner in entries:
            times: dict[Recipe | None, float] = dict(zip(group, timed[group]["seconds"], strict=True))
            free = min(times[winner], times.get(free_winner, math.inf)) if self._goal.batch_invariant else None
            reported = point_of(layer.name, layer.count, group[0], timed[group])
            if not layer.is_layer:
                reported = replace(reported, count=0, why_no_baseline=_ONLY_IN_THE_STEP)
            points.append(replace(reported, fastest_seconds=times[winner], unconstrained_seconds=free))
        return points


def _rows(autotuner: Autotuner, picks: Picks) -> tuple[Row, ...]:
    """Returns a table's rows. A pick serves down to the M measured below it, since fewer rows never slow a kernel."""
    rows: list[Row] = []
    for below, m in itertools.pairwise([0, *sorted(picks)]):
        recipe, name = picks[m], name_of(picks[m])
        if not rows or (rows[-1].kernel, rows[-1].launch) != (name, recipe.launch):
            rows.append(Row(below + 1, name, recipe.launch, autotuner.verifications[replace(recipe, problem=None)]))
    return tuple(rows)


def _route(autotuner: Autotuner, grid: LayerGrid, picks: Picks, winners: Picks, constant_b: bool) -> Route:
    layer, promised = grid.layer, constant_b and grid.spec.constant_b
    step_rows = _rows(autotuner, in_step.merged(picks, winners, grid.in_step)) if winners else ()
    return Route(layer.n, layer.k, _rows(autotuner, picks), dict(layer.sizes), promised, step_rows)


def _with_promise(artifact: Artifact, constant_b: bool) -> Artifact:
    """Returns a kernel that was timed as the step runs it, with no promise but the user's."""
    spec = replace(artifact.recipe.spec, constant_b=artifact.recipe.spec.constant_b and constant_b)
    return replace(artifact, recipe=replace(artifact.recipe, spec=spec)) if artifact.report.takes_promise else artifact


def tune(plan: Plan, grids: Sequence[LayerGrid], goal: Goal, settings: Settings) -> Results:
    earlier = TunedFolder(settings.folder, plan, [grid.layer.name for grid in grids])
    candidates = by_expected_gain(grids)
    unbaselined = {point.task for grid in grids for point in grid.points if not grid.layer.is_layer}
    with open_runner(settings, candidates) as runner:
        autotuner = Autotuner(runner, settings.baseline, unbaselined)
        earlier.check_chip(runner.gpus.card.name, candidates[0].config.arch)
        share = _ALONE_SHARE if any(grid.in_step for grid in grids) else 1
        tuner = _ModelTuner(autotuner, grids, goal, replace(settings, budget=share * settings.budget))
        tuner.search()
        while True:
            picks, points = tuner.choose()
            winners = tuner.race_in_step(plan, picks, settings.deadline(_IN_STEP_SHARE))
            chosen = [recipe for own in (*picks, *winners.values()) for recipe in own.values()]
            if autotuner.verify(chosen):
                break
        not_tuned = {layer.name: layer.not_covered for layer in plan.calls if layer.not_covered}
        routes = {
            grid.layer.name: _route(autotuner, grid, own, winners.get(grid.layer.name, {}), goal.constant_b)
            for grid, own in zip(grids, picks, strict=True)
        }
        model = asdict(plan.model) if plan.model else None
        table = Dispatch(runner.gpus.card.name, runner.compilers.toolchain, routes, not_tuned, model)
        examples = {kernel_of(recipe): recipe for recipe in chosen}
        notes = plan.notes + autotuner.untried_notes(candidates)
        layers = {point.task: grid.layer.name for grid in grids for point in grid.points}
        results = results_of(plan.title, autotuner, settings, points, layers, len(table.kernels), not_tuned, notes)
        stored = [_with_promise(runner.artifact(recipe), goal.constant_b) for recipe in examples.values()]
        return earlier.update(table, stored, results)
