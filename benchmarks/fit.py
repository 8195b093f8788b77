"""Fits the Hopper cost model's rates to the trials of sweeps and tunes, and prints them for families/gemm/cost.py."""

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

Race = list[tuple[float, Recipe]]  # one shape's trials, fastest first

_RELEVANT = 1.6  # times the winner's; slower kernels need only be placed last
_LEVEL_WEIGHT = 0.3  # the order within a shape matters more than the time itself


def read_races(folders: Sequence[Path]) -> list[Race]:
    races: dict[object, Race] = defaultdict(list)
    for folder in folders:
        results = Results.open(folder)
        for heat in results.trials:
            if heat.seconds and heat.options["arch"] == "sm_90a" and "warp_tile" not in heat.options:
                asked: dict[str, Any] = {**results.layers[heat.layer], **heat.options}
                recipe = cutgen.check(**asked, shape=(heat.m, heat.n, heat.k), batch=heat.batch).accepted()
                races[folder, recipe.spec, recipe.problem].append((heat.seconds, recipe))
    return [sorted(race, key=lambda trial: trial[0]) for race in races.values() if len(race) > 3]


def _predict(race: Race, rates: Rates) -> list[float]:
    return [estimate(r.spec, r.config, r.problem or cutgen.Problem.gemm(1, 1, 1), r.launch, rates) for _, r in race]


def fit(races: Sequence[Race]) -> Rates:
    kept = [
        [trial for rank, trial in enumerate(race) if trial[0] < _RELEVANT * race[0][0] or rank % 8 == 0]
        for race in races
    ]

    def errors(logs: np.ndarray) -> np.ndarray:
        rates, found = Rates(*map(float, np.exp(logs))), []
        for race in kept:
            times = np.array([time for time, _ in race])
            weights = (times[0] / times) ** 6 + 0.01
            error = np.log(_predict(race, rates) / times)
            level = np.average(error, weights=weights)
            found.append((error - (1 - _LEVEL_WEIGHT) * level) * np.sqrt(weights / np.sqrt(weights.sum())))
        return np.concatenate([*found, 0.02 * (logs - np.log(FITTED))])  # a rate that the data is silent on stays

    return Rates(*map(float, np.exp(least_squares(errors, np.log(FITTED), max_nfev=25, ftol=1e-3).x)))


def share_of_best(races: Sequence[Race], rates: Rates, first: int) -> float:
    """The speed of the best of the model's first few, over the winner's, as a geometric mean."""
    orders = [np.argsort(_predict(race, rates)) for race in races]
    return statistics.geometric_mean(
        race[0][0] / race[min(order[:first])][0] for race, order in zip(races, orders, strict=True)
    )


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(path_type=Path))
def main(runs: tuple[Path, ...]) -> None:
    """RUNS are folders that `cutgen sweep` or `cutgen tune` wrote, on one model of card."""
    races = read_races(runs)
    rates = fit(races)
    for name, value in rates._asdict().items():
        click.echo(f"    {name}: float = {float(f'{value:.3g}'):g}")
    for label, chosen in (("before", FITTED), ("after", rates)):
        shares = (f"first {count}: {share_of_best(races, chosen, count):.3f}" for count in (1, 4, 16))
        click.echo(f"{label}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
