"""Fits the Hopper cost model's rates to the trials of sweeps and tunes, and writes them to kernels/sm90/rates.json."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy.optimize import least_squares

import cutgen
from cutgen.core.spec import Problem, Spec
from cutgen.families.gemm.kernels.sm90 import cost
from cutgen.families.gemm.kernels.sm90.cost import CYCLES_PER_SECOND, Kernel, Rates, Work, cycles, describe
from cutgen.store.results import Results

Ranking = list[tuple[float, Kernel, Work]]  # one shape's trials, each with its seconds

_RELEVANCE = 6  # how steeply a trial's weight falls with its time, since slow kernels need only be placed last
_LEVEL_WEIGHT = 0.15  # the order within a shape matters more than the time itself
_PICK_SPREAD = 0.01  # a candidate that is predicted to be this much slower counts as picked 1 / e as often
_STIFFNESS = 0.0015


def read_rankings(folders: Sequence[Path]) -> dict[tuple[Path, Spec, Problem], Ranking]:
    rankings: dict[tuple[Path, Spec, Problem], Ranking] = defaultdict(list)
    for folder in folders:
        results = Results.open(folder)
        for trial in results.trials:
            if trial.seconds and trial.options["arch"] == "sm_90a" and "warp_tile" not in trial.options:
                asked: dict[str, Any] = {**results.layers[trial.layer], **trial.options}
                recipe = cutgen.check(**asked).accepted()
                problem = Problem.gemm(trial.m, trial.n, trial.k, trial.batch)
                described = describe(recipe.spec, recipe.config, problem, recipe.launch)
                rankings[folder, recipe.spec, problem].append((trial.seconds, *described))
    return {key: ranking for key, ranking in rankings.items() if len(ranking) > 3}


class Trials:
    """Holds every ranking's trials as arrays, on which the model runs all at once."""

    def __init__(self, rankings: Sequence[Sequence[tuple[float, Kernel, Work]]]) -> None:
        seconds, kernels, works = zip(*(trial for ranking in rankings for trial in ranking), strict=True)
        self._kernels, self._works = Kernel(*np.array(kernels, float).T), Work(*np.array(works, float).T)
        self.groups = np.repeat(np.arange(len(rankings)), list(map(len, rankings)))
        self._starts = np.flatnonzero(np.diff(self.groups, prepend=-1))
        self.logs = np.log(seconds)
        self.losses = self.behind_best(self.logs)

    def behind_best(self, logs: np.ndarray) -> np.ndarray:
        behind: np.ndarray = logs - np.minimum.reduceat(logs, self._starts)[self.groups]
        return behind

    def shares(self, weights: np.ndarray) -> np.ndarray:
        """Returns the weights, scaled so that each ranking's add up to 1."""
        return np.asarray(weights / np.bincount(self.groups, weights)[self.groups])

    def predict(self, rates: Rates) -> np.ndarray:
        """Returns the logarithms of the model's seconds."""
        return np.asarray(np.log(cycles(self._kernels, self._works, rates) / CYCLES_PER_SECOND))

    def share_of_best(self, rates: Rates, first: int) -> np.ndarray:
        """Returns, for each ranking, the speed of the best of the model's first few over the winner's."""
        rankings = zip(*(np.split(own, self._starts[1:]) for own in (self.predict(rates), self.losses)), strict=True)
        return np.exp([-losses[np.argsort(predicted)[:first]].min() for predicted, losses in rankings])


def fit(trials: Trials, start: Rates) -> Rates:
    """Returns the rates that predict the faster trials best, and whose first picks lose least."""
    weights, count = trials.shares(np.exp(-_RELEVANCE * trials.losses) + 0.02), trials.groups[-1] + 1

    def errors(logs: np.ndarray) -> np.ndarray:
        predicted = trials.predict(Rates(*np.exp(logs)))
        error = predicted - trials.logs
        error -= (1 - _LEVEL_WEIGHT) * np.bincount(trials.groups, weights * error)[trials.groups]
        chances = trials.shares(np.exp(-trials.behind_best(predicted) / _PICK_SPREAD))
        regrets = np.bincount(trials.groups, chances * trials.losses)
        drift = _STIFFNESS * np.sqrt(count) * (logs - np.log(start))  # a rate that the data is silent on stays
        return np.concatenate([error * np.sqrt(weights), regrets, drift])

    return Rates(*map(float, np.exp(least_squares(errors, np.log(start), x_scale=1, max_nfev=60).x)))


def save(fitted: dict[str, Rates]) -> None:
    rounded = {
        regime: {name: float(f"{value:.3g}") for name, value in rates._asdict().items()}
        for regime, rates in fitted.items()
    }
    cost.RATES_FILE.write_text(json.dumps(rounded, indent=2) + "\n", encoding="utf-8")


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
def main(runs: tuple[Path, ...]) -> None:
    """RUNS are folders that `cutgen sweep` or `cutgen tune` wrote, on one model of card."""
    rankings, fitted = read_rankings(runs), dict(cost.FITTED)
    for regime, start in cost.FITTED.items():
        if not (own := [ranking for key, ranking in rankings.items() if cost.regime_of(key[-1]) == regime]):
            continue
        fitted[regime] = fit(trials := Trials(own), start)
        for label, rates in (("before", start), ("after", fitted[regime])):
            means = {count: statistics.geometric_mean(trials.share_of_best(rates, count)) for count in (1, 4, 16)}
            click.echo(f"{regime}, {label}: {', '.join(f'first {count}: {mean:.3f}' for count, mean in means.items())}")
    save(fitted)


if __name__ == "__main__":
    main()
