"""The stages of a race, and how each candidate stands: first, finals, verification and the reported comparison."""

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

Task = tuple[Spec, Problem]

_MOST_RETIMED = 4
_RETIMING_MARGIN = 1.05  # a heat is this rough
_GIVE_UP_MARGIN = 1.2
_BEHIND_THE_WINNER = 1.001
_RETIMING_ROUNDS = 7
_REPORTED_ROUNDS = 15


def task_of(recipe: Recipe) -> Task:
    assert recipe.problem
    return recipe.spec, recipe.problem


@cache
def _torch_version() -> str | None:
    return next((found.version for found in metadata.distributions(name="torch")), None)


class Autotuner:
    """A kernel that fails anywhere is out everywhere. One that a planner refuses is out only there."""

    def __init__(self, runner: Runner, baseline: bool) -> None:
        self.runner, self._baseline = runner, baseline
        self.trials: dict[Recipe, Trial] = {}
        self.verifications: dict[Recipe, Result] = {}  # by recipes with no Problem
        self._first_times: dict[Task, dict[Recipe, float]] = defaultdict(dict)
        self._retimed: dict[Task, dict[Recipe, float]] = {}
        self._warm = not baseline

    def _note(self, recipe: Recipe, result: Result) -> None:
        kind, task = family(recipe.spec.family), task_of(recipe)
        outcome = {name: result[name] for name in ("seconds", "failure", "message") if name in result}
        self.trials[recipe] = Trial(
            kind.default_name(recipe), recipe.launch, task[1], self.runner.gpus.card.name, **outcome
        )
        if "failure" not in result:
            self._first_times[task][recipe] = result["seconds"]
            return
        self._first_times[task].pop(recipe, None)
        if result["failure"] != Refused.__name__:
            self.runner.disqualified.add(kernel_of(recipe))

    def has_failed(self, recipe: Recipe) -> bool:
        return recipe in self.trials and self.trials[recipe].failure is not None

    def _times(self, task: Task) -> dict[Recipe, float]:
        return {recipe: time for recipe, time in self._first_times[task].items() if self.runner.is_eligible(recipe)}

    def _first_pass_job(self, recipe: Recipe) -> Job:
        def arguments(artifacts: list[Any]) -> tuple[Any, ...]:
            best = min(self._times(task_of(recipe)).values(), default=math.inf)
            return artifacts[0], recipe.problem, best * _GIVE_UP_MARGIN

        return Job("heat", (recipe,), trials.first_pass, arguments, partial(self._note, recipe))

    def _fail(self, recipe: Recipe, failure: Result) -> None:
        """Journals a failure in place of the heat's time, so that a later run with this candidate meets it first."""
        self.runner.record(self._first_pass_job(recipe), failure)

    def first_pass(self, recipes: Iterable[Recipe], deadline: float = math.inf, title: str = "first pass") -> None:
        untried = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self.trials]
        warm_up = None
        if untried and not self._warm:
            tasks, self._warm = list({recipe.spec: task_of(recipe) for recipe in reversed(untried)}.values()), True
            warm_up = Job("warm", (), trials.warm_baselines, lambda _: (tasks,), bool, is_lasting=lambda _: False)
        self.runner.perform(title, map(self._first_pass_job, untried), deadline, warm_up)

    def ensure_one_works(self, candidates: Mapping[Task, Sequence[Recipe]]) -> None:
        """Whatever the budget, tries each task's candidates until one works."""
        while empty := [task for task in candidates if not self._times(task)]:
            following = []
            for task in empty:
                untried = (r for r in candidates[task] if r not in self.trials and self.runner.is_eligible(r))
                following.append(next(untried, None) or self._give_up(task, candidates[task]))
            self.first_pass(following)

    def _give_up(self, task: Task, candidates: Sequence[Recipe]) -> Recipe:
        where = f"no kernel worked at {family(task[0].family).describe(task[1])}"
        kernels = set(map(kernel_of, candidates))
        for recipe, trial in self.trials.items():
            if trial.failure and kernel_of(recipe) in kernels:
                error = Refused if trial.failure == Refused.__name__ else KernelFailed
                raise error(f"{where}. The first failure, {trial.kernel}: {trial.message}")
        raise MachineLacks(f"{where}: {self.runner.not_compiled[kernel_of(candidates[0])]}")

    def _retiming_job(self, recipes: Sequence[Recipe], rounds: int, baseline: bool, into: dict[Any, Result]) -> Job:
        return Job(
            "comparison" if rounds == _REPORTED_ROUNDS else "final",
            tuple(recipes),
            trials.retime,
            lambda artifacts: (artifacts, recipes[0].problem, rounds, baseline),
            partial(into.__setitem__, tuple(recipes)),
            {"torch": _torch_version()} if baseline else {},
            # A missing or failing PyTorch may be mended before the next run.
            lambda result: not baseline or bool(result.get("baselines")),
        )

    def _find_fault(self, failed: Iterable[Sequence[Recipe]]) -> None:
        """Runs each kernel of a failed race alone, to find the one at fault."""
        alone: dict[Any, Result] = {}
        jobs = (self._retiming_job([recipe], _RETIMING_ROUNDS, False, alone) for group in failed for recipe in group)
        self.runner.perform("finding a fault", jobs)
        for (recipe,), result in alone.items():
            if "failure" in result:
                self._fail(recipe, result)

    def retime(self, tasks: Iterable[Task], deadline: float = math.inf, most: int = _MOST_RETIMED) -> None:
        """Times each task's leaders again, in alternation and for long enough that the card throttles."""
        groups: list[list[Recipe]] = []
        results: dict[tuple[Recipe, ...], Result] = {}
        for task in tasks:
            times = self._times(task)
            leaders = sorted(times, key=lambda recipe: (times[recipe], repr(recipe)))[:most]
            leaders = [recipe for recipe in leaders if times[recipe] <= times[leaders[0]] * _RETIMING_MARGIN]
            if leaders and set(leaders) != set(self._retimed.get(task, ())):
                self._retimed.pop(task, None)
                groups += [leaders] * (len(leaders) > 1)
        self.runner.perform(
            "re-timing", (self._retiming_job(group, _RETIMING_ROUNDS, False, results) for group in groups), deadline
        )
        for group, result in results.items():
            if "failure" not in result:
                self._retimed[task_of(group[0])] = dict(zip(group, result["seconds"], strict=True))
        self._find_fault(group for group, result in results.items() if "failure" in result)

    def ranking(self, task: Task) -> dict[Recipe, float]:
        """Each working candidate's time over the winner's, best first. A retimed counts for more than a heat."""
        first = self._times(task)
        retimed = {recipe: time for recipe, time in self._retimed.get(task, {}).items() if recipe in first}
        best = min(first.values(), default=0.0)
        costs = {recipe: max(time / best, _BEHIND_THE_WINNER if retimed else 1.0) for recipe, time in first.items()}
        costs |= {recipe: time / min(retimed.values()) for recipe, time in retimed.items()}
        return dict(sorted(costs.items(), key=lambda item: (item[1], item[0].config.tile, repr(item[0].launch))))

    def winner(self, task: Task) -> Recipe | None:
        return next(iter(self.ranking(task)), None)

    def verify(self, recipes: Iterable[Recipe]) -> bool:
        """Runs the whole verification once for each kernel and launch. Returns whether all passed."""

        def heard(recipe: Recipe, result: Result) -> None:
            if "failure" in result:
                self._fail(recipe, {**result, "failure": result["failure"].replace("Refused", "KernelFailed")})
            else:
                self.verifications[replace(recipe, problem=None)] = result

        cheapest: dict[Recipe, Recipe] = {}
        for recipe in sorted(recipes, key=lambda recipe: family(recipe.spec.family).flops(task_of(recipe)[1])):
            cheapest.setdefault(replace(recipe, problem=None), recipe)

        def job(recipe: Recipe) -> Job:
            hear = partial(heard, recipe)
            return Job(
                "verification", (recipe,), trials.verification, lambda a: (a[0], recipe.problem), hear, is_timed=False
            )

        jobs = (job(recipe) for bare, recipe in cheapest.items() if bare not in self.verifications)
        self.runner.perform("verifying", jobs)
        return all(bare in self.verifications and self.runner.is_eligible(bare) for bare in cheapest)

    def verified_winners(self, candidates: Mapping[Task, Sequence[Recipe]]) -> list[Recipe]:
        """Returns each task's fastest candidate that passes verification. Call it after the first pass."""
        while True:
            self.ensure_one_works(candidates)
            self.retime(candidates)
            winners = [winner for task in candidates if (winner := self.winner(task))]
            if len(winners) == len(candidates) and self.verify(winners):
                return winners

    def agree_in_bits(self, recipes: Iterable[Recipe], problem: Problem) -> bool:
        """Whether kernels of one Spec give the same bits. Those that differ from most are disqualified."""
        hashes: dict[Recipe, Result] = {}
        jobs = (
            Job("bits", (recipe,), trials.fingerprint, lambda a: (a[0], problem), partial(hashes.__setitem__, recipe))
            for recipe in dict.fromkeys(replace(recipe, problem=problem) for recipe in recipes)
        )
        self.runner.perform("comparing bits", jobs)
        seen = sorted(result["bits"] for result in hashes.values() if "bits" in result)
        usual = max(seen, key=seen.count, default=None)
        odd = {recipe: result for recipe, result in hashes.items() if result.get("bits", "") != usual}
        for recipe, result in odd.items():
            message = result.get("message", "its bits differ from those of the layer's other kernels.")
            self._note(recipe, {"failure": "WrongResult", "message": message})
        return not odd

    def compare(self, groups: Iterable[Sequence[Recipe]]) -> dict[tuple[Recipe, ...], Result] | None:
        """Fresh times to report, beside the vendor's. None if a kernel failed, so that the choice is void."""
        wanted = list(dict.fromkeys(map(tuple, groups)))
        results: dict[tuple[Recipe, ...], Result] = {}
        jobs = (self._retiming_job(group, _REPORTED_ROUNDS, self._baseline, results) for group in wanted)
        self.runner.perform("comparing with the baseline" if self._baseline else "timing the winners", jobs)
        if failed := {group: result["message"] for group, result in results.items() if "failure" in result}:
            self._find_fault(failed)
            if any(self.has_failed(recipe) for group in failed for recipe in group):
                return None
            # The kernels work alone, so the fault was the baseline's.
            self.runner.perform(
                "timing", (self._retiming_job(group, _REPORTED_ROUNDS, False, results) for group in failed)
            )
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
