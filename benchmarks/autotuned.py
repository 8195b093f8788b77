"""Chooses each benchmark's kernels as `cutgen sweep` does, and times the winners beside their baselines."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

import cutgen
from benchmarks.baselines import kernel_names
from benchmarks.command import save
from benchmarks.suite import Set, Shape
from benchmarks.tables import header, row
from cutgen.core.errors import MachineLacks
from cutgen.core.options import show
from cutgen.gpu import trials
from cutgen.gpu.bench import Baselines, Timer, alternate
from cutgen.gpu.device import Stream, get_device
from cutgen.gpu.kernel import LoadedKernel
from cutgen.jit.artifact import Artifact
from cutgen.tune import setup, sweep
from cutgen.tune.autotuner import Autotuner, task_of
from cutgen.tune.record import speed_options
from cutgen.tune.report.analysis import describe
from cutgen.tune.runner import Runner

ROUNDS = 31
UNSWEPT = 0  # in place of a count of candidates: the only one is the kernel that --shape picks
COLUMNS = ("Winner", "cutgen, us", "Baseline, us", "Ratio", "Without PDL")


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

    @property
    def fastest_baseline(self) -> str | None:
        return min(self.baselines, key=self.baselines.__getitem__, default=None)

    def against(self, prefix: str = "") -> float:
        """Returns the best time among the baselines whose names begin with the prefix."""
        if not self.baselines:
            raise MachineLacks(f"there is no baseline to compare with: {self.why_no_baseline}")
        return min(seconds for name, seconds in self.baselines.items() if name.startswith(prefix))

    def cells(self, prefix: str = "") -> list[str]:
        """Returns a table's cells under the headings of COLUMNS, against the baselines with this prefix."""
        ours, theirs = self.seconds, self.against(prefix)
        ratios = (f"{theirs / seconds:.3f}" for seconds in (ours, self.seconds_without_pdl))
        return [str(self.winner), f"{ours * 1e6:.2f}", f"{theirs * 1e6:.2f}", *ratios]

    def to_json(self) -> dict[str, Any]:
        winner, best = self.winner, self.fastest_baseline
        fastest = {"baseline": best, "baseline_seconds": best and self.against()}
        kernel = {"winner": str(winner), "code": winner.code, "trials": winner.trials}
        return vars(self) | fastest | kernel | winner.artifact.recipe.to_json()


def _in_alternation(ordinal: int, artifacts: Sequence[Artifact]) -> dict[str, Any]:
    """Times kernels of different Specs in the same rounds, since the card's clocks depend on its recent load."""
    device = get_device(ordinal)
    with device.current(), Stream() as stream, ExitStack() as timers:
        replays = {}
        for index, artifact in enumerate(artifacts):
            timer = timers.enter_context(Timer(device, *task_of(artifact.recipe), stream=stream))
            replays[index] = timer.kernel(LoadedKernel(artifact, device)), timer.launches
        seconds = alternate(stream, {index: replay for index, (replay, _) in replays.items()}, ROUNDS)
    return {"seconds": [seconds[index] / launches for index, (_, launches) in replays.items()]}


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
            for trial in (trial for trial in tried if trial.failure):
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

    def time_together(self, *winners: Winner) -> list[float]:
        return list(self.runner.gpus.run(0, _in_alternation, [winner.artifact for winner in winners])["seconds"])


def _search_space(options: Mapping[str, Any], top: int | None) -> sweep.SearchSpace:
    if top != UNSWEPT:
        return sweep.search_space(options, top)
    picks = [cutgen.check(**{**options, "shape": shape}).accepted() for shape in options["shape"]]
    return sweep.SearchSpace({task_of(pick): [pick] for pick in picks}, len(picks), {}, [])


@contextmanager
def open_sweeps(requests: Mapping[str, Mapping[str, Any]], top: int | None, compile_only: bool) -> Iterator[Sweeps]:
    """Compiles the candidates of every sweep, given by its options. With `compile_only`, the command then ends."""
    spaces = {name: _search_space(options, top) for name, options in requests.items()}
    recipes = [recipe for space in spaces.values() for recipe in space.recipes]
    click.echo(f"building the kernels of {len(recipes)} candidates...", err=True)
    with TemporaryDirectory() as folder:  # the journal starts empty, so no time comes from an earlier run
        settings = setup.Settings(Path(folder), notice=lambda text: click.echo(text, err=True))
        if compile_only:
            failures = setup.compile_only(settings, recipes)["failures"]
            for failure in failures:
                settings.notice(f"{failure['kernel']}: {failure['message']}")
            raise SystemExit(1 if failures else 0)
        with setup.open_runner(settings, recipes) as runner:
            wait([runner.build(recipe) for recipe in recipes])  # so that no compiler runs during a timing
            yield Sweeps(runner, spaces)


def _print_losses(sweeps: Sweeps, sets: Mapping[str, Set], timings: Mapping[str, Sequence[Timing]]) -> None:
    """Names the kernels that beat ours, since cuBLAS's names give its tile and cluster. Nothing is timed after this."""
    losses = [
        (name, shape, timing)
        for name, own in sets.items()
        for shape, timing in zip(own.shapes, timings[name], strict=True)
        if timing.against() < timing.seconds
    ]
    if losses:
        header("Set", "Shape", "Ratio", "cutgen", "The baseline's kernels")
    for name, shape, timing in losses:
        task = task_of(timing.winner.artifact.recipe)
        names = sweeps.runner.gpus.run(0, kernel_names, *task, sets[name].baselines, timing.fastest_baseline)["names"]
        row(name, show(shape), f"{timing.against() / timing.seconds:.3f}", timing.winner, ", ".join(names))


def time_sets(
    sets: Mapping[str, Set],
    top: int | None,
    compile_only: bool,
    json_path: Path | None,
    untimed: Mapping[str, Set] | None = None,
    **extras: Callable[[Sweeps, Shape, Timing], float | None],
) -> dict[str, list[Timing]]:
    """Prints and saves a row for each shape of each set. Each of `extras` gives one more figure for a row.

    The `untimed` sets have no rows. They are there for `extras` to sweep.
    """
    timings: dict[str, list[Timing]] = {name: [] for name in sets}
    rows = []
    with open_sweeps(
        {name: own.request for name, own in {**sets, **(untimed or {})}.items()}, top, compile_only
    ) as sweeps:
        click.echo(sweeps.card)
        header("Set", "Shape", *COLUMNS, *(key.replace("_", " ").capitalize() for key in extras))
        for name, own in sets.items():
            for shape, winner in zip(own.shapes, sweeps.winners(name), strict=True):
                timings[name].append(timing := sweeps.time(winner, own.baselines))
                figures = {key: extra(sweeps, shape, timing) for key, extra in extras.items()}
                row(name, show(shape), *timing.cells(own.against), *(f"{x:.2f}" if x else "" for x in figures.values()))
                rows.append({"set": name, "shape": shape, **timing.to_json(), **figures})
                save(json_path, card=sweeps.card, results=rows)
        _print_losses(sweeps, sets, timings)
    return timings


def summarise(sets: Mapping[str, Set], timings: Mapping[str, Sequence[Timing]]) -> bool:
    """Prints each set's geometric mean beside its target, and returns whether every floor was met."""
    header("Set", "Ratio", "Lowest", "Without PDL", "Floor", "Goal", "Reached")
    verdicts = []
    for name, own in sets.items():
        ratios = [timing.against(own.against) / timing.seconds for timing in timings[name]]
        serial = [timing.against(own.against) / timing.seconds_without_pdl for timing in timings[name]]
        figures = statistics.geometric_mean(ratios), min(ratios), statistics.geometric_mean(serial)
        verdicts.append(own.target.cells(*ratios) if own.target else ["", "", ""])
        row(f"{name}, against {own.against}" if own.against else name, *(f"{x:.3f}" for x in figures), *verdicts[-1])
    return not any("NEITHER" in cells for cells in verdicts)
