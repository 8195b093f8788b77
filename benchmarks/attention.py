"""Races attention against PyTorch's kernels and the memory ceiling, and prints Markdown tables."""

import math
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click

import cutgen
from benchmarks.command import json_flag, save
from benchmarks.flex import tuned_flex
from benchmarks.race import FINAL_ROUNDS, against_forms
from benchmarks.tables import exit_on_error, header, reached, row
from cutgen.core.options import show
from cutgen.families.attention import ATTENTION
from cutgen.gpu.profile import Profile, profile
from cutgen.gpu.worker import Worker

PREFILL = {"shape": "4096x4096", "batch": 4}
PAGED = {"paged": True, "kv_heads": 8}
MANY, LONG = PAGED | {"shape": "1x8192", "batch": 32}, PAGED | {"shape": "1x131072"}


@dataclass(frozen=True)
class Entry:
    """A floor and a goal are ratios to the fastest peer; or, for decode, shares of the memory ceiling."""

    name: str
    options: dict[str, Any]
    targets: tuple[float, float] | None = None


SETS = {
    "prefill": [
        Entry("causal", PREFILL, (0.75, 1.05)),
        Entry("no mask", PREFILL | {"mask": "none"}),
        Entry("causal", {"shape": "1024x1024", "batch": 16, "kv_heads": 8}),
        Entry("causal", {"shape": "16384x16384", "kv_heads": 8}),
        *(Entry("causal", PREFILL | {"head_dim": dim}) for dim in (64, 96)),
        Entry("causal", PREFILL | {"head_dim": 256, "heads": 16}),
        Entry("paged chunks", PAGED | {"shape": "2048x8192", "batch": 4}),
    ],
    "scores": [Entry("soft cap", PREFILL | {"score": "50 * tanh(score / 50)"}, (1.00, 1.40))],
    "decode": [
        Entry("bf16", MANY, (0.70, 0.92)),
        Entry("bf16", LONG, (0.70, 0.92)),
        Entry("bf16", MANY | {"shape": "4x8192"}),
        Entry("bf16", LONG | {"shape": "1x4096"}),
        Entry("e4m3 cache", MANY | {"kv_dtype": "e4m3"}),
        Entry("e4m3 cache", MANY | {"kv_dtype": "e4m3", "head_dim": 64}),
        Entry("e4m3 cache", LONG | {"kv_dtype": "e4m3"}),
    ],
}


def measure(worker: Worker, kind: str, entry: Entry) -> tuple[Profile, str]:
    """Prints one row. Returns the profile, and which target it reached."""
    kernel = cutgen.build(family="attention", verify=False, **entry.options)  # a race checks its own result
    found = worker.call(profile, kernel.artifact)
    if kind == "scores":  # `profile` has FlexAttention in its default mode
        seconds, peers = worker.call(against_forms, kernel.artifact, kernel.problem, tuned_flex, FINAL_ROUNDS)
        ((name, theirs),) = peers.items()
        default, tuned = found.ratio or math.inf, theirs / seconds
        click.echo(f"{found.baseline or found.why_no_baseline}: {default:.2f}; {name}: {tuned:.2f}", err=True)
        if tuned < default:
            found = replace(found, baseline=name, baseline_seconds=theirs, ratio=tuned)
    figure = found.share_of_ceiling if kind == "decode" else found.ratio or 0.0
    verdict = reached(figure, *entry.targets) if entry.targets else ""
    speed = f"{found.tb_per_second:.2f} TB/s" if kind == "decode" else f"{found.tflops:.0f} TFLOP/s"
    peer = (found.baseline, f"{found.ratio:.2f}") if found.ratio else (found.why_no_baseline, "")
    work = f"{entry.name}, {ATTENTION.describe(kernel.problem)}"
    share = f"{found.share_of_ceiling:.2f}"
    row(work, show(kernel.config.tile), f"{found.seconds * 1e6:.1f}", speed, share, *peer, verdict)
    return found, verdict


@click.command()
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@json_flag
def main(sets: tuple[str, ...], json_path: Path | None) -> None:
    """Runs the named sets, or all. Exits with 1 if a floor is missed."""
    results = []
    with exit_on_error(), Worker() as worker:
        for kind in sets or SETS:
            header("Work", "Tile", "µs", "Speed", "Of the ceiling", "Fastest peer", "Ratio", "Reaches")
            for entry in SETS[kind]:
                found, verdict = measure(worker, kind, entry)
                results.append({"set": kind, **asdict(entry), **asdict(found), "reaches": verdict})
    click.echo(f"\n{results[0]['card']}, whose memory reads at {results[0]['ceiling_tb_per_second']:.2f} TB/s.")
    save(json_path, results=results)
    sys.exit(any(result["reaches"] == "NEITHER" for result in results))


if __name__ == "__main__":
    main()
