"""Ranks candidates in stages: a first pass, re-timing of the leaders, verification and the reported comparison."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import metadata

from cutgen.core.errors import KernelFailed, MachineLacks, Refused
from cutgen.core.spec import Problem, Recipe, Spec, Trial
from cutgen.families import family
from cutgen.families.pipeline import name_of
from cutgen.gpu import trials
from cutgen.tune.runner import Job, Result, Runner, kernel_of

Task = tuple[Spec, Problem]  # one thing to find a kernel for
Timings = dict[tuple[Recipe, ...], Result]  # by the group of candidates that were timed together

_MOST_RETIMED = 4
_RETIMING_MARGIN = 1.05  # the first pass is this rough
_GIVE_UP_MARGIN = 1.2  # a candidate this much slower than the best is timed only once
_BEHIND_THE_WINNER = 1.001  # the least cost of a candidate that was left out of the re-timing
_RETIMING_ROUNDS = 7
_REPORTED_ROUNDS = 15


def task_of(recipe: Recipe) -> Task:
    assert recipe.problem
    return recipe.spec, recipe.problem


def on_task(recipe: Recipe, task: Task) -> Recipe:
    return replace(recipe, problem=task[1])


def estimate(recipe: Recipe) -> float:
    """Returns the cost model's seconds for a recipe on its own problem."""
    return family(recipe.spec.family).seconds(recipe, task_of(recipe)[1])


@cache
def _torch_version() -> str | None:
    return next((package.version for package in metadata.distributions(name="torch")), None)


class Autotuner:
    """Ranks each task's candidates. A kernel that fails is out everywhere; one that a planner refuses, only there."""

    def __init__(self, runner: Runner, baseline: bool, without_baseline: Collection[Task] = ()) -> None:
        self.runner, self._baseline, self._without_baseline = runner, baseline, without_baseline
        self.trials: dict[Recipe, Trial] = {}
        self.verifications: dict[Recipe, Result] = {}  # by recipes with no Problem
        self._first_times: dict[Task, dict[Recipe, float]] = defaultdict(dict)
        self._retimed: dict[Task, dict[Recipe, float]] = {}
        self._warm = not baseline

    def _note(self, recipe: Recipe, result: Result) -> None:
        task, card = task_of(recipe), self.runner.gpus.card.name
        outcome = {name: result[name] for name in ("seconds", "failure", "message") if name in result}
        self.trials[recipe] = Trial(name_of(recipe), recipe.launch, task[1], card, **outcome)
        if "failure" not in result:
            self._first_times[task][recipe] = result["seconds"]
            return
        self._first_times[task].pop(recipe, None)
        if result["failure"] != Refused.__name__:
            self.runner.disqualified.add(kernel_of(recipe))

    def _has_baseline(self, recipe: Recipe) -> bool:
        return self._baseline and task_of(recipe) not in self._without_baseline

    def has_failed(self, recipe: Recipe) -> bool:
        return recipe in self.trials and self.trials[recipe].failure is not None

    def _times(self, task: Task) -> dict[Recipe, float]:
        return {recipe: time for recipe, time in self._first_times[task].items() if self.runner.is_eligible(recipe)}

    def _first_pass_job(self, recipe: Recipe) -> Job:
        def give_up_above() -> tuple[float]:
            return (min(self._times(task_of(recipe)).values(), default=math.inf) * _GIVE_UP_MARGIN,)

        return Job("heat", (recipe,), trials.first_pass, partial(self._note, recipe), give_up_above)

    def _fail(self, recipe: Recipe, failure: Result) -> None:
        """Journals a failure in place of the first pass's time, so that a later run meets it first."""
        self.runner.record(self._first_pass_job(recipe), failure)

    def first_pass(self, recipes: Iterable[Recipe], deadline: float = math.inf, title: str = "first pass") -> None:
        untried = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self.trials]
        warm_up = None
        if untried and not self._warm:
            wanted = {recipe.spec: task_of(recipe) for recipe in reversed(untried) if self._has_baseline(recipe)}
            tasks, self._warm = list(wanted.values()), True
            warm_up = Job("warm", (), trials.warm_baselines, bool, lambda: (tasks,), is_lasting=lambda _: False)
        self.runner.perform(title, map(self._first_pass_job, untried), deadline, warm_up)

    def ensure_one_works(self, candidates: Mapping[Task, Sequence[Recipe]]) -> None:
        """Tries each task's candidates until one works, whatever the budget."""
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

    def _retiming_job(self, recipes: Sequence[Recipe], rounds: int, baseline: bool, into: Timings) -> Job:
        return Job(
            "comparison" if rounds == _REPORTED_ROUNDS else "final",
            tuple(recipes),
            trials.retime,
            partial(into.__setitem__, tuple(recipes)),
            lambda: (rounds, baseline),
            {"torch": _torch_version()} if baseline else {},
            # A missing or failing PyTorch may be mended before the next run.
            lambda result: not baseline or bool(result.get("baselines")),
        )

    def _find_fault(self, failed: Iterable[Sequence[Recipe]]) -> None:
        """Runs each kernel of a failed group alone, to find the one at fault."""
        alone: Timings = {}
        jobs = (self._retiming_job([recipe], _RETIMING_ROUNDS, False, alone) for group in failed for recipe in group)
        self.runner.perform("finding a fault", jobs)
        for (recipe,), result in alone.items():
            if "failure" in result:
                self._fail(recipe, result)

    def retime(self, tasks: Iterable[Task], deadline: float = math.inf, most: int = _MOST_RETIMED) -> None:
        """Times each task's leaders again, in alternation and for long enough that the card throttles."""
        groups: list[list[Recipe]] = []
        results: Timings = {}
        for task in tasks:
            times = self._times(task)
            leaders = sorted(times, key=lambda recipe: (times[recipe], repr(recipe)))[:most]
            leaders = [recipe for recipe in leaders if times[recipe] <= times[leaders[0]] * _RETIMING_MARGIN]
            if leaders and set(leaders) != set(self._retimed.get(task, ())):
                self._retimed.pop(task, None)
                groups.append(leaders)
        jobs = (self._retiming_job(group, _RETIMING_ROUNDS, False, results) for group in groups if len(group) > 1)
        self.runner.perform("re-timing", jobs, deadline)
        for group, result in results.items():
            if "failure" not in result:
                self._retimed[task_of(group[0])] = dict(zip(group, result["seconds"], strict=True))
        self._find_fault(group for group, result in results.items() if "failure" in result)

    def ranking(self, task: Task) -> dict[Recipe, float]:
        """Returns each working candidate's time over the winner's, best first. Re-timing overrules the first pass."""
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

        def on_result(recipe: Recipe, result: Result) -> None:
            if "failure" in result:
                self._fail(recipe, {**result, "failure": result["failure"].replace("Refused", "KernelFailed")})
            else:
                self.verifications[replace(recipe, problem=None)] = result

        cheapest: dict[Recipe, Recipe] = {}
        for recipe in sorted(recipes, key=lambda recipe: family(recipe.spec.family).flops(task_of(recipe)[1])):
            cheapest.setdefault(replace(recipe, problem=None), recipe)
        jobs = (
            Job("verification", (recipe,), trials.verification, partial(on_result, recipe), is_timed=False)
            for bare, recipe in cheapest.items()
            if bare not in self.verifications
        )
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
        """Returns whether kernels of one Spec give the same bits, and disqualifies those that differ from most."""
        hashes: dict[Recipe, Result] = {}
        jobs = (
            Job("bits", (recipe,), trials.fingerprint, partial(hashes.__setitem__, recipe))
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

    def compare(self, groups: Iterable[Sequence[Recipe]]) -> Timings | None:
        """Returns fresh times to report, beside the baseline's. Returns None if a kernel failed."""
        wanted = list(dict.fromkeys(map(tuple, groups)))
        results: Timings = {}
        jobs = (self._retiming_job(group, _REPORTED_ROUNDS, self._has_baseline(group[0]), results) for group in wanted)
        self.runner.perform("comparing with the baseline" if self._baseline else "timing the winners", jobs)
        if failed := {group: result["message"] for group, result in results.items() if "failure" in result}:
            self._find_fault(failed)
            if any(self.has_failed(recipe) for group in failed for recipe in group):
                return None
            # The kernels work alone, so the fault was the baseline's.
            jobs = (self._retiming_job(group, _REPORTED_ROUNDS, False, results) for group in failed)
            self.runner.perform("timing", jobs)
            for group, message in failed.items():
                if "failure" in results[group]:
                    kernel = self.trials[group[0]].kernel
                    raise KernelFailed(f"timing {kernel} failed twice: {results[group]['message']}")
                results[group]["why_no_baseline"] = message
        return results if len(results) == len(wanted) else None

    def untried_notes(self, recipes: Iterable[Recipe]) -> list[str]:
        left = sum(recipe not in self.trials and self.runner.is_eligible(recipe) for recipe in recipes)
        return [f"The budget left {left} candidates untried. The same command goes on."] if left else []

    def ceilings(self) -> Result:
        ceilings: Result = {}
        self.runner.perform("measuring the card", [Job("ceilings", (), trials.ceilings, ceilings.update)])
        return ceilings
