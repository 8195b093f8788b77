"""The stages of a race, and how each candidate stands: heats, finals, verification and the reported comparison."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import metadata
from typing import Any

from cutgen.core.errors import KernelFailed, MachineLacks, Refused
from cutgen.core.spec import Problem, Recipe, Spec, Trial
from cutgen.families import family
from cutgen.gpu import trials
from cutgen.tune.runner import Job, Result, Runner, kernel_of

Cell = tuple[Spec, Problem]

FINALISTS = 4
_FINALIST_MARGIN = 1.05  # a heat is this rough
_GIVE_UP_MARGIN = 1.2
_BEHIND_THE_WINNER = 1.001
_FINAL_ROUNDS = 7
_REPORTED_ROUNDS = 15


def cell_of(recipe: Recipe) -> Cell:
    assert recipe.problem
    return recipe.spec, recipe.problem


@cache
def _torch_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="torch")), None)


class Contest:
    """A kernel that fails anywhere is out everywhere. One that a planner refuses is out only there."""

    def __init__(self, runner: Runner, baseline: bool) -> None:
        self.runner, self._baseline = runner, baseline
        self.trials: dict[Recipe, Trial] = {}
        self.verifications: dict[Recipe, Result] = {}  # by recipes with no Problem
        self._heats: dict[Cell, dict[Recipe, float]] = defaultdict(dict)
        self._finals: dict[Cell, dict[Recipe, float]] = {}
        self._warm = not baseline

    def _note(self, recipe: Recipe, result: Result) -> None:
        kind, cell = family(recipe.spec.family), cell_of(recipe)
        outcome = {name: result[name] for name in ("seconds", "failure", "message") if name in result}
        self.trials[recipe] = Trial(
            kind.default_name(recipe), recipe.launch, cell[1], self.runner.gpus.card.name, **outcome
        )
        if "failure" not in result:
            self._heats[cell][recipe] = result["seconds"]
            return
        self._heats[cell].pop(recipe, None)
        if result["failure"] != Refused.__name__:
            self.runner.disqualified.add(kernel_of(recipe))

    def has_failed(self, recipe: Recipe) -> bool:
        return recipe in self.trials and self.trials[recipe].failure is not None

    def _times(self, cell: Cell) -> dict[Recipe, float]:
        return {recipe: time for recipe, time in self._heats[cell].items() if self.runner.is_eligible(recipe)}

    def _heat(self, recipe: Recipe) -> Job:
        def arguments(artifacts: list[Any]) -> tuple[Any, ...]:
            best = min(self._times(cell_of(recipe)).values(), default=math.inf)
            return artifacts[0], recipe.problem, best * _GIVE_UP_MARGIN

        return Job("heat", (recipe,), trials.heat, arguments, partial(self._note, recipe))

    def _fail(self, recipe: Recipe, failure: Result) -> None:
        """Journals a failure in place of the heat's time, so that a later run with this candidate meets it first."""
        self.runner.record(self._heat(recipe), failure)

    def heats(self, recipes: Iterable[Recipe], deadline: float = math.inf, title: str = "racing") -> None:
        untried = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self.trials]
        warm_up = None
        if untried and not self._warm:
            cells, self._warm = list({recipe.spec: cell_of(recipe) for recipe in reversed(untried)}.values()), True
            warm_up = Job("warm", (), trials.warm_baselines, lambda _: (cells,), bool, is_lasting=lambda _: False)
        self.runner.perform(title, map(self._heat, untried), deadline, warm_up)

    def ensure(self, candidates: Mapping[Cell, Sequence[Recipe]]) -> None:
        """Whatever the budget, tries each cell's candidates until one works."""
        while empty := [cell for cell in candidates if not self._times(cell)]:
            following = []
            for cell in empty:
                untried = (r for r in candidates[cell] if r not in self.trials and self.runner.is_eligible(r))
                following.append(next(untried, None) or self._give_up(cell, candidates[cell]))
            self.heats(following)

    def _give_up(self, cell: Cell, candidates: Sequence[Recipe]) -> Recipe:
        where = f"no kernel worked at {family(cell[0].family).describe(cell[1])}"
        kernels = set(map(kernel_of, candidates))
        for recipe, trial in self.trials.items():
            if trial.failure and kernel_of(recipe) in kernels:
                error = Refused if trial.failure == Refused.__name__ else KernelFailed
                raise error(f"{where}. The first failure, {trial.kernel}: {trial.message}")
        raise MachineLacks(f"{where}: {self.runner.not_compiled[kernel_of(candidates[0])]}")

    def _timing(self, recipes: Sequence[Recipe], rounds: int, baseline: bool, into: dict[Any, Result]) -> Job:
        return Job(
            "comparison" if rounds == _REPORTED_ROUNDS else "final",
            tuple(recipes),
            trials.final,
            lambda artifacts: (artifacts, recipes[0].problem, rounds, baseline),
            partial(into.__setitem__, tuple(recipes)),
            {"torch": _torch_version()} if baseline else {},
            # A missing or failing PyTorch may be mended before the next run.
            lambda result: not baseline or bool(result.get("baselines")),
        )

    def _blame(self, failed: Iterable[Sequence[Recipe]]) -> None:
        """Runs each kernel of a failed race alone, to find the one at fault."""
        alone: dict[Any, Result] = {}
        jobs = (self._timing([recipe], _FINAL_ROUNDS, False, alone) for group in failed for recipe in group)
        self.runner.perform("finding a fault", jobs)
        for (recipe,), result in alone.items():
            if "failure" in result:
                self._fail(recipe, result)

    def finals(self, cells: Iterable[Cell], deadline: float = math.inf, finalists: int = FINALISTS) -> None:
        """Times each cell's leaders again, in alternation and for long enough that the card throttles."""
        groups: list[list[Recipe]] = []
        results: dict[tuple[Recipe, ...], Result] = {}
        for cell in cells:
            times = self._times(cell)
            leaders = sorted(times, key=lambda recipe: (times[recipe], repr(recipe)))[:finalists]
            leaders = [recipe for recipe in leaders if times[recipe] <= times[leaders[0]] * _FINALIST_MARGIN]
            if leaders and set(leaders) != set(self._finals.get(cell, ())):
                self._finals.pop(cell, None)
                groups += [leaders] * (len(leaders) > 1)
        self.runner.perform(
            "finals", (self._timing(group, _FINAL_ROUNDS, False, results) for group in groups), deadline
        )
        for group, result in results.items():
            if "failure" not in result:
                self._finals[cell_of(group[0])] = dict(zip(group, result["seconds"], strict=True))
        self._blame(group for group, result in results.items() if "failure" in result)

    def standings(self, cell: Cell) -> dict[Recipe, float]:
        """Each working candidate's time over the winner's, best first. A final counts for more than a heat."""
        heats = self._times(cell)
        final = {recipe: time for recipe, time in self._finals.get(cell, {}).items() if recipe in heats}
        best = min(heats.values(), default=0.0)
        costs = {recipe: max(time / best, _BEHIND_THE_WINNER if final else 1.0) for recipe, time in heats.items()}
        costs |= {recipe: time / min(final.values()) for recipe, time in final.items()}
        return dict(sorted(costs.items(), key=lambda item: (item[1], item[0].config.tile, repr(item[0].launch))))

    def winner(self, cell: Cell) -> Recipe | None:
        return next(iter(self.standings(cell)), None)

    def verify(self, recipes: Iterable[Recipe]) -> bool:
        """Runs the whole verification once for each kernel and launch. Returns whether all passed."""

        def heard(recipe: Recipe, result: Result) -> None:
            if "failure" in result:
                self._fail(recipe, {**result, "failure": result["failure"].replace("Refused", "KernelFailed")})
            else:
                self.verifications[replace(recipe, problem=None)] = result

        cheapest: dict[Recipe, Recipe] = {}
        for recipe in sorted(recipes, key=lambda recipe: family(recipe.spec.family).flops(cell_of(recipe)[1])):
            cheapest.setdefault(replace(recipe, problem=None), recipe)

        def job(recipe: Recipe) -> Job:
            hear = partial(heard, recipe)
            return Job("verification", (recipe,), trials.prove, lambda a: (a[0], recipe.problem), hear, is_timed=False)

        jobs = (job(recipe) for bare, recipe in cheapest.items() if bare not in self.verifications)
        self.runner.perform("verifying", jobs)
        return all(bare in self.verifications and self.runner.is_eligible(bare) for bare in cheapest)

    def agree_in_bits(self, recipes: Iterable[Recipe], problem: Problem) -> bool:
        """Whether kernels of one Spec give the same bits. Those that differ from most are disqualified."""
        prints: dict[Recipe, Result] = {}
        jobs = (
            Job("bits", (recipe,), trials.fingerprint, lambda a: (a[0], problem), partial(prints.__setitem__, recipe))
            for recipe in dict.fromkeys(replace(recipe, problem=problem) for recipe in recipes)
        )
        self.runner.perform("comparing bits", jobs)
        seen = sorted(result["bits"] for result in prints.values() if "bits" in result)
        usual = max(seen, key=seen.count, default=None)
        odd = {recipe: result for recipe, result in prints.items() if result.get("bits", "") != usual}
        for recipe, result in odd.items():
            message = result.get("message", "its bits differ from those of the layer's other kernels.")
            self._note(recipe, {"failure": "WrongResult", "message": message})
        return not odd

    def compare(self, groups: Iterable[Sequence[Recipe]]) -> dict[tuple[Recipe, ...], Result] | None:
        """Fresh times to report, beside the vendor's. None if a kernel failed, so that the choice is void."""
        wanted = list(dict.fromkeys(map(tuple, groups)))
        results: dict[tuple[Recipe, ...], Result] = {}
        jobs = (self._timing(group, _REPORTED_ROUNDS, self._baseline, results) for group in wanted)
        self.runner.perform("comparing with the baseline" if self._baseline else "timing the winners", jobs)
        if failed := {group: result["message"] for group, result in results.items() if "failure" in result}:
            self._blame(failed)
            if any(self.has_failed(recipe) for group in failed for recipe in group):
                return None
            # The kernels work alone, so the fault was the baseline's.
            self.runner.perform("timing", (self._timing(group, _REPORTED_ROUNDS, False, results) for group in failed))
            for group, message in failed.items():
                if "failure" in results[group]:
                    raise KernelFailed(
                        f"timing {self.trials[group[0]].kernel} failed twice: {results[group]['message']}"
                    )
                results[group]["why_no_baseline"] = message
        return results if len(results) == len(wanted) else None

    def untried_notes(self, recipes: Iterable[Recipe]) -> list[str]:
        left = sum(recipe not in self.trials and self.runner.is_eligible(recipe) for recipe in recipes)
        return [f"The budget left {left} candidates untried. The same command goes on."] * bool(left)

    def ceilings(self) -> Result:
        found: Result = {}
        self.runner.perform("measuring the card", [Job("ceilings", (), trials.ceilings, lambda _: (), found.update)])
        return found
