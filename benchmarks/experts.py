"""Times the grouped kernels against torch._grouped_mm, and prints Markdown tables."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from benchmarks.autotuned import summarise, time_sets
from benchmarks.command import FORMAT, benchmark, compile_only_flag, top_flag
from benchmarks.suite import Set
from benchmarks.tables import Target

_LAYER: dict[str, Any] = {"routing": "layer", "activation": "swiglu", "top_k": 8}


def _work(rows: int, target: Target | None = None, **options: Any) -> Set:
    """Returns a sweep of Qwen3-30B-A3B's experts."""
    return Set([(rows, 1536, 2048)], target, {"family": "grouped", "experts": 128, **options})


WORK = {
    "rows-256": _work(256, Target(1.10, 1.35)),
    "rows-32768": _work(32768, Target(1.05, 1.35)),
    "layer-16": _work(16, Target(1.15, 1.50), **_LAYER),
    "layer-4096": _work(4096, Target(1.15, 1.50), **_LAYER),
    "skewed-rows-32768": _work(32768, skew=100),
    "skewed-layer-4096": _work(4096, skew=100, **_LAYER),
    "fp8-layer-16": _work(16, b_dtype="e4m3", **_LAYER),
    "fp8-layer-4096": _work(4096, b_dtype="e4m3", **_LAYER),
}


@benchmark
@click.argument("names", nargs=-1, type=click.Choice(list(WORK)))
@top_flag
@compile_only_flag
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def main(names: tuple[str, ...], top: int | None, compile_only: bool, as_json: bool) -> bool:
    """Time expert GEMMs and layers against PyTorch."""
    chosen, results = {name: WORK[name] for name in names or WORK}, []
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        all_met = summarise(chosen, timings := time_sets(chosen, top, compile_only, None))
    for name, (timing,) in timings.items():
        ratio, target = timing.against() / timing.seconds, WORK[name].target
        results.append({"name": name, **timing.to_json(), "ratio": ratio, "floor_and_goal": target and target[:2]})
    if as_json:
        click.echo(json.dumps({"format": FORMAT, "card": timing.winner.trials[0]["card"], "results": results}))
    return all_met


if __name__ == "__main__":
    main()
