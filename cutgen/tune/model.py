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
from cutgen.tune import grid, select
from cutgen.tune.contest import Cell, Contest, cell_of
from cutgen.tune.folder import TunedFolder
from cutgen.tune.grid import Course
from cutgen.tune.record import point_of, results_of
from cutgen.tune.runner import Kernel, kernel_of
from cutgen.tune.setup import Settings, open_contest

DEFAULT_BUDGET = 300.0
DEFAULT_TOLERANCE = 0.01

# The shares of the budget by which each stage stops. The rest is for verifying and for the comparison.
_HEATS_SHARE, _NEIGHBOURS_SHARE, _FINALS_SHARE, _CROSSOVERS_SHARE = 0.5, 0.58, 0.66, 0.85
_SECONDS_PER_DEPTH = DEFAULT_BUDGET / 6
_HOPELESS = 1.4  # by the cost model, against a cell's winner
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


def lay_out(plan: Plan, goal: Goal, budget: float, choices: Choices) -> list[Course]:
    calls = [layer for layer in plan.calls if not goal.layers or layer.name in goal.layers]
    if not (layers := [layer for layer in calls if not layer.not_covered]):
        raise Refused(f"no layer of {plan.name} can be tuned: {calls[0].not_covered}")
    depth = goal.top or max(2, round(min(budget / _SECONDS_PER_DEPTH, 128)))
    promises = {"constant_b": goal.constant_b, "batch_invariant": goal.batch_invariant}
    courses = grid.lay_out(layers, goal.m, depth, promises, choices)
    if goal.max_kernels and goal.max_kernels < (needed := len({course.spec for course in courses})):
        raise Refused(
            f"--max-kernels is {goal.max_kernels}, but the layers have {needed} different types or epilogues, "
            f"and each needs a kernel of its own. Give {needed} or more."
        )
    return courses


def _seconds(recipe: Recipe) -> float:
    return family(recipe.spec.family).seconds(recipe, cell_of(recipe)[1])


def _at(recipe: Recipe, cell: Cell) -> Recipe:
    return replace(recipe, problem=cell[1])


class _Tuner:
    def __init__(self, contest: Contest, courses: Sequence[Course], goal: Goal, settings: Settings) -> None:
        self._contest, self._courses, self._goal, self._settings = contest, courses, goal, settings
        self._anchors = {stop.cell: stop.candidates for course in courses for stop in course.stops if stop.is_anchor}
        self._weights: dict[Cell, float] = {}
        for stop in (stop for course in courses for stop in course.stops):
            self._weights[stop.cell] = self._weights.get(stop.cell, 0) + stop.weight

    def search(self) -> None:
        contest, deadline = self._contest, self._settings.deadline
        contest.heats(grid.by_promise(self._courses), deadline(_HEATS_SHARE))
        contest.ensure(self._anchors)
        # The cost model is rough, and what won nearby is the other good guess.
        for _ in range(2):
            contest.heats(self._neighbours(), deadline(_NEIGHBOURS_SHARE), "trying neighbours' winners")
        cells = sorted(self._weights, key=self._weights.__getitem__, reverse=True)
        contest.finals([cell for cell in cells if cell in self._anchors], deadline(_FINALS_SHARE))
        contest.finals([cell for cell in cells if cell not in self._anchors], deadline(_FINALS_SHARE), finalists=2)

    def _neighbours(self) -> list[Recipe]:
        found = []
        for course in self._courses:
            winners = [winner for stop in course.stops if (winner := self._contest.winner(stop.cell))]
            for index, own in enumerate(winners):
                nearby = (_at(other, cell_of(own)) for other in winners[max(index - 1, 0) : index + 3])
                found += [recipe for recipe in nearby if _seconds(recipe) < _HOPELESS * _seconds(own)]
        return found

    def _standings(self) -> dict[Cell, dict[Recipe, float]]:
        """Of each layer at each M, by its first routing's cell."""
        stops = dict.fromkeys(tuple(course.cells(stop.m)) for course in self._courses for stop in course.stops)
        return {cells[0]: standing for cells in stops if (standing := self._overall(cells))}

    def _kernels(self) -> set[Kernel]:
        """Under a limit, a kernel's time where it has not run is guessed, and measured if the choice rests on it."""
        limit, guessed_rounds = self._goal.max_kernels, 0
        while True:
            self._contest.ensure(self._anchors)
            standings = self._standings()
            weights = [self._weights[cell] for cell in standings]
            costs = [{kernel_of(r): cost for r, cost in reversed(own.items())} for own in standings.values()]
            chosen = select.within(costs, weights, self._goal.tolerance)
            if not limit or len(chosen) <= limit:
                return chosen
            if guessed_rounds >= _GUESSED_ROUNDS and (measured := select.at_most(costs, weights, limit)):
                return measured
            guesses = self._guesses(standings, chosen)
            guessed = [
                {k: cost for k, (cost, _) in own.items()} | known for own, known in zip(guesses, costs, strict=True)
            ]
            if not (chosen := select.at_most(guessed, weights, limit) or set()):
                raise KernelFailed(f"no {limit} working kernels serve every layer. Raise --max-kernels.")
            relied_on = []
            for own, known, cell in zip(guesses, costs, guessed, strict=True):
                if (best := min((kernel for kernel in cell if kernel in chosen), key=cell.__getitem__)) not in known:
                    relied_on.append(own[best][1])
            if not relied_on:
                return chosen
            self._contest.heats(relied_on, title="trying fewer kernels")
            guessed_rounds += 1

    def _guesses(
        self, standings: dict[Cell, dict[Recipe, float]], pool: set[Kernel]
    ) -> list[dict[Kernel, tuple[float, Recipe]]]:
        """For each cell, the cost and recipe of each kernel of the pool that is untried there."""
        examples = {kernel_of(r): r for own in standings.values() for r in own if kernel_of(r) in pool}
        guesses = []
        for cell, own in standings.items():
            best = _seconds(next(iter(own)))
            untried = (
                Recipe(example.spec, example.config, Launch(pdl=example.launch.pdl), cell[1])
                for example in examples.values()
                if example.spec == cell[0]
            )
            guesses.append(
                {
                    kernel_of(recipe): (_GUESS_PENALTY * max(_seconds(recipe) / best, 1), recipe)
                    for recipe in untried
                    if recipe not in self._contest.trials
                }
            )
        return guesses

    def _overall(self, cells: Sequence[Cell]) -> dict[Recipe, float]:
        """One M's standings over its routings, by the first's recipes. One untried on a routing is last there."""
        if len(cells) == 1:
            return self._contest.standings(cells[0])
        standings = {cell: standing for cell in cells if (standing := self._contest.standings(cell))}
        costs = {
            _at(recipe, cells[0]): statistics.geometric_mean(
                own.get(_at(recipe, cell), max(own.values())) for cell, own in standings.items()
            )
            for standing in standings.values()
            for recipe in standing
            if not any(self._contest.has_failed(_at(recipe, cell)) for cell in cells)
        }
        best = min(costs.values(), default=1.0)
        return {recipe: costs[recipe] / best for recipe in sorted(costs, key=costs.__getitem__)}

    def _picks(self, course: Course, kernels: set[Kernel]) -> dict[int, Recipe]:
        """Each measured M's recipe. From the top down, one is kept while it is as good as the best."""
        picks: dict[int, Recipe] = {}
        above = None
        for m in sorted({stop.m for stop in course.stops}, reverse=True):
            cells = course.cells(m)
            costs = {r: cost for r, cost in self._overall(cells).items() if kernel_of(r) in kernels}
            if costs:
                best = next(iter(costs))
                kept = above and _at(above, cells[0])
                allowed = min(costs[best] * _NOT_WORTH_A_ROW, max(costs[best], 1 + self._goal.tolerance))
                picks[m] = above = kept if kept and costs.get(kept, math.inf) <= allowed else best
        return dict(sorted(picks.items()))

    def _find_crossovers(self, picks: list[dict[int, Recipe]]) -> None:
        """Where neighbouring picks differ and steps lie between them, races the two there, by bisection."""
        deadline, settled = self._settings.deadline(_CROSSOVERS_SHARE), set()
        while True:
            duels = []
            for index, (course, own) in enumerate(zip(self._courses, picks, strict=True)):
                for (low, lower), (high, upper) in itertools.pairwise(sorted(own.items())):
                    between = list(grid.steps_between(low, high))
                    if between and _at(lower, cell_of(upper)) != upper and (index, low, high) not in settled:
                        settled.add((index, low, high))
                        cells = course.cells(between[len(between) // 2])
                        duels.append((own, cells, [_at(side, cell) for cell in cells for side in (lower, upper)]))
            if not duels:
                return
            self._contest.heats([recipe for _, _, pair in duels for recipe in pair], deadline, "finding crossovers")
            self._contest.finals([cell for _, cells, _ in duels for cell in cells], deadline, finalists=2)
            for own, cells, pair in duels:
                if len(ranked := [recipe for recipe in self._overall(cells) if recipe in pair]) == 2:
                    own[cells[0][1]["m"]] = ranked[0]

    def choose(self) -> tuple[list[dict[int, Recipe]], list[Point]]:
        """Starts again whenever a chosen kernel fails."""
        contest = self._contest
        while True:
            kernels = self._kernels()
            picks = [self._picks(course, kernels) for course in self._courses]
            chosen = [recipe for own in picks for recipe in own.values()]
            if not contest.verify(chosen):
                continue
            if self._goal.batch_invariant and not all(
                contest.agree_in_bits(own.values(), course.cells(_BITS_M)[0][1])
                for course, own in zip(self._courses, picks, strict=True)
            ):
                continue
            self._find_crossovers(picks)
            if all(map(contest.runner.is_eligible, chosen)) and (points := self._report(picks)):
                return picks, points

    def _report(self, picks: list[dict[int, Recipe]]) -> list[Point]:
        contest, entries = self._contest, []
        for course, own in zip(self._courses, picks, strict=True):
            for stop in (stop for stop in course.stops if stop.is_anchor):
                rivals = course.rivals.get(stop.cell)
                winner, rival = contest.winner(stop.cell), contest.winner(cell_of(rivals[0])) if rivals else None
                group = tuple(dict.fromkeys(filter(None, (_at(own[stop.m], stop.cell), winner, rival))))
                entries.append((course.layer, group, winner, rival))
        if (timed := contest.compare(group for _, group, _, _ in entries)) is None:
            return []
        points = []
        for layer, group, winner, rival in entries:
            times: dict[Recipe | None, float] = dict(zip(group, timed[group]["seconds"], strict=True))
            free = min(times[winner], times.get(rival, math.inf)) if self._goal.batch_invariant else None
            point = point_of(layer.name, layer.count, group[0], timed[group])
            points.append(replace(point, fastest_seconds=times[winner], unconstrained_seconds=free))
        return points


def _route(contest: Contest, course: Course, picks: dict[int, Recipe]) -> Route:
    """A pick serves down to the measured M below it, because a kernel is never slower on fewer rows."""
    rows: list[Row] = []
    first_m = 1
    for m, recipe in sorted(picks.items()):
        name = family(recipe.spec.family).default_name(recipe)
        if not rows or (rows[-1].kernel, rows[-1].launch) != (name, recipe.launch):
            rows.append(Row(first_m, name, recipe.launch, contest.verifications[replace(recipe, problem=None)]))
        first_m = m + 1
    return Route(course.layer.n, course.layer.k, tuple(rows), course.layer.sizes, course.spec.constant_b)


def tune(plan: Plan, courses: Sequence[Course], goal: Goal, settings: Settings) -> Results:
    earlier = TunedFolder(settings.folder, plan, [course.layer.name for course in courses])
    candidates = grid.by_promise(courses)
    with open_contest(settings, candidates) as contest:
        runner = contest.runner
        earlier.check_chip(runner.gpus.card.name, candidates[0].config.arch)
        tuner = _Tuner(contest, courses, goal, settings)
        tuner.search()
        picks, points = tuner.choose()
        not_tuned = {layer.name: layer.not_covered for layer in plan.calls if layer.not_covered}
        routes = {course.layer.name: _route(contest, course, own) for course, own in zip(courses, picks, strict=True)}
        table = Dispatch(runner.gpus.card.name, runner.compilers.toolchain, routes, not_tuned)
        examples = {kernel_of(recipe): recipe for own in picks for recipe in own.values()}
        notes = plan.notes + contest.untried_notes(candidates)
        layers = {stop.cell: course.layer.name for course in courses for stop in course.stops}
        results = results_of(plan.title, contest, settings, points, layers, len(table.kernels), not_tuned, notes)
        return earlier.update(table, [runner.artifact(recipe) for recipe in examples.values()], results)
