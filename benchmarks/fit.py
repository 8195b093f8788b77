"""Fits the Hopper cost model's rates to the trials of sweeps and tunes, and prints them for kernels/sm90/cost.py."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from scipy.optimize import least_squares

import cutgen
from cutgen.core.spec import Recipe
from cutgen.families.gemm.kernels.sm90.cost import FITTED, Rates, estimate
from cutgen.store.results import Results

Ranking = list[tuple[float, Recipe]]  # one shape's trials, fastest first

_RELEVANT = 1.6  # times the winner's; slower kernels need only be placed last
_LEVEL_WEIGHT = 0.3  # the order within a shape matters more than the time itself


def read_rankings(folders: Sequence[Path]) -> list[Ranking]:
    rankings: dict[object, Ranking] = defaultdict(list)
    for folder in folders:
        results = Results.open(folder)
        for trial in results.trials:
            if trial.seconds and trial.options["arch"] == "sm_90a" and "warp_tile" not in trial.options:
                asked: dict[str, Any] = {**results.layers[trial.layer], **trial.options}
                recipe = cutgen.check(**asked, shape=(trial.m, trial.n, trial.k), batch=trial.batch).accepted()
                rankings[folder, recipe.spec, recipe.problem].append((trial.seconds, recipe))
    return [sorted(ranking, key=lambda trial: trial[0]) for ranking in rankings.values() if len(ranking) > 3]


def _predict(ranking: Ranking, rates: Rates) -> list[float]:
    return [estimate(r.spec, r.config, r.problem or cutgen.Problem.gemm(1, 1, 1), r.launch, rates) for _, r in ranking]


def fit(rankings: Sequence[Ranking]) -> Rates:
    kept = [
        [trial for rank, trial in enumerate(ranking) if trial[0] < _RELEVANT * ranking[0][0] or rank % 8 == 0]
        for ranking in rankings
    ]

    def errors(logs: np.ndarray) -> np.ndarray:
        rates, residuals = Rates(*map(float, np.exp(logs))), []
        for ranking in kept:
            times = np.array([time for time, _ in ranking])
            weights = (times[0] / times) ** 6 + 0.01
            error = np.log(_predict(ranking, rates) / times)
            level = np.average(error, weights=weights)
            residuals.append((error - (1 - _LEVEL_WEIGHT) * level) * np.sqrt(weights / np.sqrt(weights.sum())))
        return np.concatenate([*residuals, 0.02 * (logs - np.log(FITTED))])  # a rate that the data is silent on stays

    return Rates(*map(float, np.exp(least_squares(errors, np.log(FITTED), max_nfev=25, ftol=1e-3).x)))


def share_of_best(rankings: Sequence[Ranking], rates: Rates, first: int) -> float:
    """Returns the speed of the best of the model's first few over the winner's, as a geometric mean."""
    orders = [np.argsort(_predict(ranking, rates)) for ranking in rankings]
    return statistics.geometric_mean(
        ranking[0][0] / ranking[min(order[:first])][0] for ranking, order in zip(rankings, orders, strict=True)
    )


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
def main(runs: tuple[Path, ...]) -> None:
    """RUNS are folders that `cutgen sweep` or `cutgen tune` wrote, on one model of card."""
    rankings = read_rankings(runs)
    rates = fit(rankings)
    for name, value in rates._asdict().items():
        click.echo(f"    {name}: float = {float(f'{value:.3g}'):g}")
    for label, chosen in (("before", FITTED), ("after", rates)):
        shares = (f"first {count}: {share_of_best(rankings, chosen, count):.3f}" for count in (1, 4, 16))
        click.echo(f"{label}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
