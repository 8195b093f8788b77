"""Times the grouped kernels against torch._grouped_mm, and prints a Markdown table."""

import json
from typing import Any

import click

import cutgen
from benchmarks.autotuned import COLUMNS, open_sweeps
from benchmarks.command import FORMAT, benchmark, compile_only_flag, top_flag
from benchmarks.suite import Set
from benchmarks.tables import Target, header, row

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
    requests, results, all_met = {name: WORK[name].request() for name in names or WORK}, [], True
    with open_sweeps(requests, top, compile_only) as sweeps:
        if not as_json:
            click.echo(f"{sweeps.card}, cutgen {cutgen.__version__}")
            header("Work", *COLUMNS, "Floor", "Goal", "Reached")
        for name in requests:
            (winner,), target = sweeps.winners(name), WORK[name].target
            timing, problem = sweeps.time(winner), cutgen.Kernel(winner.artifact).problem
            ratio = timing.against() / timing.seconds
            all_met &= not target or ratio >= target.floor
            result = {"name": name, "problem": problem.to_json(), "kernel": str(winner), **timing.to_json()}
            results.append(result | {"ratio": ratio, "floor_and_goal": target and target[:2]})
            if not as_json:
                row(name, *timing.cells(), *(target.cells(ratio) if target else ("", "", "")))
    if as_json:
        click.echo(json.dumps({"format": FORMAT, "card": sweeps.card, "results": results}, indent=1))
    return all_met


if __name__ == "__main__":
    main()
