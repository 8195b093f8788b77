"""The flags that the benchmarks share, and the file that --json writes."""

import json
from pathlib import Path

import click

FORMAT = 1

compile_only_flag = click.option("--compile-only", is_flag=True, help="Fill the cache and stop; needs no GPU.")
json_flag = click.option(
    "--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also save every time here."
)


def save(path: Path | None, **document: object) -> None:
    if path:
        path.write_text(json.dumps({"format": FORMAT, **document}), encoding="utf-8")
