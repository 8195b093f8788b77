"""Prints Markdown tables, and says which target a figure reached."""

import statistics
from typing import NamedTuple

import click


def row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")


def header(*cells: str) -> None:
    click.echo()
    row(*cells)
    row(*["---"] * len(cells))


def reached(figure: float, floor: float, goal: float) -> str:
    return "goal" if figure >= goal else "floor" if figure >= floor else "NEITHER"


class Target(NamedTuple):
    """`floor` and `goal` apply to the geometric mean of some ratios, and `least` to each of them."""

    floor: float
    goal: float
    least: float = 0.0

    def cells(self, *ratios: float) -> list[str]:
        """Returns a table's cells under Floor, Goal and Reached."""
        floor = f"{self.floor:.2f}, none under {self.least:.2f}" if self.least else f"{self.floor:.2f}"
        verdict = reached(statistics.geometric_mean(ratios), self.floor, self.goal)
        return [floor, f"{self.goal:.2f}", verdict if min(ratios) >= self.least else "NEITHER"]
