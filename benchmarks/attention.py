"""Times attention against PyTorch's kernels and the memory ceiling, and prints Markdown tables."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click

import cutgen
from benchmarks.autotuned import Sweeps, open_sweeps
from benchmarks.baselines import tuned_flex
from benchmarks.command import benchmark, save, sweep_flags
from benchmarks.tables import header, reached, row
from cutgen.families import family
from cutgen.gpu import trials

PREFILL = {"shape": "4096x4096", "batch": 4}
PAGED = {"paged": True, "kv_heads": 8}
MANY, LONG = PAGED | {"shape": "1x8192", "batch": 32}, PAGED | {"shape": "1x131072"}
LATENT = {"mla": True, "batch": 64, "page_size": 64}
SHARE = "share_of_ceiling"


@dataclass(frozen=True)
class Entry:
    """A floor and a goal are for the figure called `judged`, which by default is the ratio to the fastest baseline."""

    name: str
    options: dict[str, Any]
    targets: tuple[float, float] | None = None
    judged: str = "ratio"


SETS = {
    "prefill": [
        Entry("causal", PREFILL, (0.75, 1.05)),
        Entry("no mask", PREFILL | {"mask": "none"}),
        Entry("causal", {"shape": "1024x1024", "batch": 16, "kv_heads": 8}),
        Entry("causal", {"shape": "16384x16384", "kv_heads": 8}),
        *(Entry("causal", PREFILL | {"head_dim": dim}) for dim in (64, 96)),
        Entry("causal", PREFILL | {"head_dim": 256, "heads": 16}),
        Entry("causal", PREFILL | {"head_dim": 80}, (1.0, 1.2)),
        Entry("causal", PREFILL | {"head_dim": 192, "head_dim_v": 128}, (1.0, 1.2)),
        Entry("causal", PREFILL | {"head_dim": 72}),
        Entry("causal", PREFILL | {"head_dim": 512, "heads": 8}),
        Entry("paged chunks", PAGED | {"shape": "2048x8192", "batch": 4}),
    ],
    "scores": [Entry("soft cap", PREFILL | {"score": "50 * tanh(score / 50)"}, (1.00, 1.40))],
    "decode": [
        Entry("bf16", MANY, (0.70, 0.92), SHARE),
        Entry("bf16", MANY | {"page_size": 1}, (0.75, 0.95), "against_previous"),
        Entry("bf16", LONG, (0.70, 0.92), SHARE),
        *(Entry("bf16", PAGED | {"shape": f"1x{keys}", "batch": 16}, (1.0, 1.2)) for keys in (512, 1024)),
        Entry("bf16", MANY | {"shape": "4x8192"}),
        Entry("bf16", LONG | {"shape": "1x4096"}),
        Entry("e4m3 cache", MANY | {"kv_dtype": "e4m3"}, (0.85, 0.93), SHARE),
        Entry("e4m3 cache", MANY | {"kv_dtype": "e4m3", "head_dim": 64}, (0.65, 0.85), SHARE),
        Entry("e4m3 cache", LONG | {"kv_dtype": "e4m3"}),
    ],
    "latent": [
        Entry("latent", LATENT | {"shape": "1x8192", "heads": 16}, (0.75, 0.92), SHARE),
        Entry("latent", LATENT | {"shape": "1x8192", "heads": 16, "page_size": 1}),
        Entry("latent", LATENT | {"shape": "2x8192", "heads": 128}, (450, 680), "tflops"),
    ],
}


def _measure(
    sweeps: Sweeps, kind: str, entry: Entry, ceilings: dict[str, float], previous: list[dict[str, Any]]
) -> dict[str, Any]:
    """Prints one row, and returns its figures."""
    (winner,) = sweeps.winners(repr(entry))
    attention, problem, timing = family("attention"), cutgen.Kernel(winner.artifact).problem, sweeps.time(winner)
    ratio = timing.against() / timing.seconds if timing.baselines else None
    if kind == "scores":  # the family's baseline is FlexAttention in its default mode
        tuned = sweeps.time(winner, tuned_flex)
        tuned_ratio = tuned.against() / tuned.seconds
        click.echo(f"default FlexAttention: {ratio or timing.why_no_baseline}; autotuned: {tuned_ratio:.2f}", err=True)
        if not ratio or tuned_ratio < ratio:
            timing, ratio = tuned, tuned_ratio
    flop_rate, byte_rate = attention.flops(problem) / timing.seconds, timing.bytes / timing.seconds
    share = max(flop_rate / ceilings["flops_16bit"], byte_rate / ceilings["bytes_per_second"])
    figures = {"ratio": ratio, "tflops": flop_rate / 1e12, "tb_per_second": byte_rate / 1e12, SHARE: share}
    figures["against_previous"] = previous[-1]["seconds"] / timing.seconds if previous else None
    verdict = reached(figures[entry.judged] or 0.0, *entry.targets) if entry.targets else ""
    result = {"set": kind, **asdict(entry), "card": sweeps.card, **timing.to_json()}
    speed = f"{byte_rate / 1e12:.2f} TB/s, {flop_rate / 1e12:.0f} TFLOP/s"
    baseline = (result["baseline"], f"{ratio:.2f}") if ratio else (timing.why_no_baseline, "")
    work = f"{entry.name}, {attention.describe(problem)}"
    row(work, winner, f"{timing.seconds * 1e6:.1f}", speed, f"{share:.2f}", *baseline, verdict)
    return result | figures | {"reaches": verdict}


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@sweep_flags
def main(sets: tuple[str, ...], top: int | None, compile_only: bool, json_path: Path | None) -> bool:
    """Time attention on SETS, by default all."""
    chosen, results = {kind: SETS[kind] for kind in sets or SETS}, list[dict[str, Any]]()
    requests = {repr(entry): {"family": "attention", **entry.options} for own in chosen.values() for entry in own}
    with open_sweeps(requests, top, compile_only) as sweeps:
        ceilings = sweeps.runner.gpus.run(0, trials.ceilings)
        for kind, entries in chosen.items():
            header("Work", "Winner", "µs", "Speed", "Of the ceiling", "Fastest baseline", "Ratio", "Reaches")
            for entry in entries:
                results.append(_measure(sweeps, kind, entry, ceilings, results))
    click.echo(f"\n{sweeps.card}, whose memory reads at {ceilings['bytes_per_second'] / 1e12:.2f} TB/s.")
    save(json_path, ceilings=ceilings, results=results)
    return all(result["reaches"] != "NEITHER" for result in results)


if __name__ == "__main__":
    main()
