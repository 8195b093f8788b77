"""Chooses each benchmark's kernels as `cutgen sweep` does, and times the winners beside their baselines."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from benchmarks.tables import Target, header, row
from cutgen.core.errors import MachineLacks
from cutgen.gpu import trials
from cutgen.gpu.bench import Baselines
from cutgen.jit.artifact import Artifact
from cutgen.tune import setup, sweep
from cutgen.tune.autotuner import Autotuner, task_of
from cutgen.tune.record import speed_options
from cutgen.tune.report.analysis import describe
from cutgen.tune.runner import Runner

ROUNDS = 31
Options = Mapping[str, Any]  # a sweep's, so `shape` may be a list


@dataclass(frozen=True)
class Winner:
    """Holds the fastest verified kernel on one problem, the code that the GPU ran, and every candidate's trial."""

    artifact: Artifact
    code: str
    trials: list[dict[str, Any]]

    def __str__(self) -> str:
        choices = describe(speed_options(self.artifact.recipe))
        return f"{choices} ({self.code})" if "PTX" in self.code else choices


@dataclass(frozen=True)
class Timing:
    """Holds a winner's times from fresh rounds, in which it alternated with its baselines."""

    winner: Winner
    seconds: float
    seconds_without_pdl: float
    baselines: dict[str, float]
    why_no_baseline: str | None
    bytes: int

    def against(self, prefix: str = "") -> float:
        """Returns the best time among the baselines whose names begin with the prefix."""
        if not self.baselines:
            raise MachineLacks(f"there is no baseline to compare with: {self.why_no_baseline}")
        return min(seconds for name, seconds in self.baselines.items() if name.startswith(prefix))

    def cells(self) -> list[str]:
        """Returns a table's cells under the headings of COLUMNS."""
        times = (f"{seconds * 1e6:.2f}" for seconds in (self.seconds, self.against()))
        ratios = (f"{self.against() / seconds:.3f}" for seconds in (self.seconds, self.seconds_without_pdl))
        return [str(self.winner), *times, *ratios]

    def to_json(self) -> dict[str, Any]:
        winner, best = self.winner, min(self.baselines, key=self.baselines.__getitem__, default=None)
        fastest = {"baseline": best, "baseline_seconds": best and self.against()}
        return vars(self) | fastest | {"winner": str(winner), "code": winner.code, "trials": winner.trials}


COLUMNS = ("Winner", "cutgen, us", "Baseline, us", "Ratio", "Without PDL")


class Sweeps:
    """Runs a benchmark's named sweeps, which share the compiled kernels and the GPU workers."""

    def __init__(self, runner: Runner, spaces: Mapping[str, sweep.SearchSpace]) -> None:
        self.runner, self._spaces, self.card = runner, spaces, runner.gpus.card.name

    def winners(self, name: str) -> list[Winner]:
        """Returns one sweep's winner on each of its shapes, in their order."""
        # Two sweeps may share a Spec and a shape but not their candidates, so each has its own autotuner.
        space, autotuner = self._spaces[name], Autotuner(self.runner, baseline=False)
        autotuner.first_pass(space.recipes)
        winners = []
        for recipe in autotuner.verified_winners(space.candidates):
            tried = [trial for trial in autotuner.trials.values() if trial.problem == recipe.problem]
            for trial in tried:
                if trial.failure:
                    click.echo(f"{trial.failure}: {trial.kernel}: {trial.message}", err=True)
            code = autotuner.verifications[replace(recipe, problem=None)].get("code", "")
            winners.append(Winner(self.runner.artifact(recipe), code, list(map(asdict, tried))))
        return winners

    def time(self, winner: Winner, forms: Baselines | None = None, rounds: int = ROUNDS) -> Timing:
        """Times a winner with and without PDL, beside its family's baselines or those that `forms` gives."""
        recipe = winner.artifact.recipe
        serial = replace(winner.artifact, recipe=replace(recipe, launch=replace(recipe.launch, pdl=False)))
        arguments = [winner.artifact, serial], task_of(recipe)[1], rounds, True, forms
        timed = self.runner.gpus.run(0, trials.retime, *arguments)
        seconds, without_pdl = timed.pop("seconds")
        return Timing(winner, seconds, without_pdl, **timed)


@contextmanager
def open_sweeps(requests: Mapping[str, Options], top: int | None, compile_only: bool) -> Iterator[Sweeps]:
    """Compiles every sweep's candidates. With `compile_only`, the command then ends."""
    spaces = {name: sweep.search_space(options, top) for name, options in requests.items()}
    recipes = [recipe for space in spaces.values() for recipe in space.recipes]
    click.echo(f"building the kernels of {len(recipes)} candidates...", err=True)
    with TemporaryDirectory() as folder:  # the journal starts empty, so no time comes from an earlier run
        settings = setup.Settings(Path(folder), notice=lambda text: click.echo(text, err=True))
        if compile_only:
            failures = setup.compile_only(settings, recipes)["failures"]
            for failure in failures:
                settings.notice(f"{failure['kernel']}: {failure['message']}")
            raise SystemExit(bool(failures))
        with setup.open_runner(settings, recipes) as runner:
            wait([runner.build(recipe) for recipe in recipes])  # so that no compiler runs during a timing
            yield Sweeps(runner, spaces)


def summarise(groups: Mapping[str, tuple[Sequence[Timing], Target | None, str]]) -> bool:
    """Prints each group's geometric mean against the baselines with a prefix. Returns whether every floor was met."""
    header("Set", "Ratio", "Lowest", "Without PDL", "Floor", "Goal", "Reached")
    verdicts = []
    for name, (timings, target, prefix) in groups.items():
        ratios = [timing.against(prefix) / timing.seconds for timing in timings]
        serial = statistics.geometric_mean(timing.against(prefix) / timing.seconds_without_pdl for timing in timings)
        figures = (f"{figure:.3f}" for figure in (statistics.geometric_mean(ratios), min(ratios), serial))
        verdicts.append(target.cells(*ratios) if target else ["", "", ""])
        row(name, *figures, *verdicts[-1])
    return not any("NEITHER" in cells for cells in verdicts)
