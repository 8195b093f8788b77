"""Holds what the benchmarks' commands share: their flags, their exit status and the file that --json writes."""

import json
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

import cutgen
from cutgen.cli.flags import together

FORMAT = 2

compile_only_flag = click.option("--compile-only", is_flag=True, help="Fill the cache and stop; needs no GPU.")
top_flag = click.option("--top", type=click.IntRange(1), help="Try this many candidates, in place of a sweep's 16.")
json_flag = click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also save every time here."
)
sweep_flags = together(top_flag, compile_only_flag, json_flag)


def benchmark(run: Callable[..., bool]) -> click.Command:
    """Makes a command of a function that returns whether every floor was met."""

    @wraps(run)
    def main(**flags: Any) -> None:
        try:
            sys.exit(not run(**flags))
        except cutgen.CutgenError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(error.exit_status)

    return click.command(epilog="Exits with 1 if a floor is missed.")(main)


def save(path: Path | None, **document: object) -> None:
    if path:
        path.write_text(json.dumps({"format": FORMAT, **document}), encoding="utf-8")
