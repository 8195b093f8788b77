"""Times GEMMs that end in row steps, against the bare GEMM and against cuBLAS with compiled kernels."""

import statistics
from typing import Any

import click

from benchmarks.autotuned import Timing, summarise, time_sets
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import Set, shapes_of
from benchmarks.tables import Target, header, reached, row

_QKV = {"qk_norm": True, "rope": "neox", "kv_cache": True}
_LLAMA_QKV, _QWEN_QKV = (shapes_of((1, 16, 4096), [weight]) for weight in ((6144, 4096), (5120, 2048)))
_HEADS = shapes_of((1, 16, 256), [(128256, 4096), (151936, 2048)])
_ROUTER, _ROUTED_ROWS = {"router": "softmax", "renormalise": True}, (1, 16, 64)

# Llama-8B's and Qwen3-30B's sizes. Llama has no router, so Mixtral's, of the same width, stands in.
WORKS = {
    "qkv": [
        Set(_LLAMA_QKV, options=_QKV | {"kv_heads": 8}),
        Set(_QWEN_QKV, options=_QKV | {"kv_heads": 4}),
    ],
    "bare": [Set(_LLAMA_QKV + _QWEN_QKV, options={"mainloop": "cute"})],
    "head": [Set(_HEADS, options={"reduce": kind}) for kind in ("argmax", "sample")],
    "router": [
        Set(shapes_of(_ROUTED_ROWS, [(128, 2048)]), options=_ROUTER | {"top_k": 8}),
        Set(shapes_of(_ROUTED_ROWS, [(8, 4096)]), options=_ROUTER | {"top_k": 2}),
    ],
}
TARGETS = {"qkv": Target(1.10, 1.30), "head": Target(1.03, 1.20), "router": Target(1.3, 2.0)}
MOST_OVERHEAD, GOAL_OVERHEAD = 1.10, 1.03


def _price_steps(fused: list[Timing], bare: list[Timing]) -> bool:
    """Prints how much longer QKV takes with its steps than without, and returns whether that is within the floor."""
    ratios = [ours.seconds / plain.seconds for ours, plain in zip(fused, bare, strict=True)]
    verdict = reached(-(mean := statistics.geometric_mean(ratios)), -MOST_OVERHEAD, -GOAL_OVERHEAD)
    header("Time of qkv over bare", "Highest", "Floor", "Goal", "Reached")
    row(f"{mean:.3f}", f"{max(ratios):.3f}", f"at most {MOST_OVERHEAD:.2f}", GOAL_OVERHEAD, verdict)
    return verdict != "NEITHER"


@benchmark
@click.argument("works", nargs=-1, type=click.Choice(list(TARGETS)))
@sweep_flags
def main(works: tuple[str, ...], **flags: Any) -> bool:
    """Time GEMMs with row steps on WORKS, by default all."""
    chosen = [*(works or TARGETS), *(["bare"] if "qkv" in (works or TARGETS) else [])]
    names = {work: [f"{work} {index}" for index in range(1, len(WORKS[work]) + 1)] for work in chosen}
    timed = time_sets(
        {name: own for work in chosen for name, own in zip(names[work], WORKS[work], strict=True)}, **flags
    )
    timings = {work: [timing for name in names[work] for timing in timed[name]] for work in chosen}
    all_met = summarise({work: Set([], TARGETS[work]) for work in works or TARGETS}, timings)
    return all_met & ("bare" not in timings or _price_steps(timings["qkv"], timings["bare"]))


if __name__ == "__main__":
    main()
