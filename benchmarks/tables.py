"""Prints Markdown tables."""

import click


def row(*cells: object) -> None:
    click.echo(f"| {' | '.join(map(str, cells))} |")


def header(*cells: str) -> None:
    click.echo()
    row(*cells)
    row(*["---"] * len(cells))
