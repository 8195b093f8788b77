"""Times GEMMs that end in row steps, against the bare GEMM and against cuBLAS with compiled kernels."""

import statistics
from functools import cache
from typing import Any

import click

from benchmarks.autotuned import Sweeps, Timing, summarise, time_sets
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import Set, Shape, shapes_of
from benchmarks.tables import Target, header, reached, row

_QKV = {"qk_norm": True, "rope": "neox", "kv_cache": True}
_LLAMA_QKV, _QWEN_QKV = (shapes_of((1, 16, 4096), [weight]) for weight in ((6144, 4096), (5120, 2048)))
_HEADS = shapes_of((1, 16, 256), [(128256, 4096), (151936, 2048)])
_ROUTER, _ROUTED_ROWS = {"router": "softmax", "renormalise": True}, (1, 16, 64)

# Llama-8B's and Qwen3-30B's sizes. Llama has no router, so Mixtral's, of the same width, stands in.
WORKS = {
    "qkv": {
        "Llama's QKV": Set(_LLAMA_QKV, options=_QKV | {"kv_heads": 8}),
        "Qwen's QKV": Set(_QWEN_QKV, options=_QKV | {"kv_heads": 4}),
    },
    "head": {kind: Set(_HEADS, options={"reduce": kind}) for kind in ("argmax", "sample")},
    "router": {
        "Qwen's router": Set(shapes_of(_ROUTED_ROWS, [(128, 2048)]), options=_ROUTER | {"top_k": 8}),
        "Mixtral's router": Set(shapes_of(_ROUTED_ROWS, [(8, 4096)]), options=_ROUTER | {"top_k": 2}),
    },
}
_BARE = Set(_LLAMA_QKV + _QWEN_QKV, options={"mainloop": "cute"})
TARGETS = {"qkv": Target(1.10, 1.30), "head": Target(1.03, 1.20), "router": Target(1.3, 2.0)}
MOST_OVERHEAD, GOAL_OVERHEAD = 1.10, 1.03


@benchmark
@click.argument("works", nargs=-1, type=click.Choice(list(TARGETS)))
@sweep_flags
def main(works: tuple[str, ...], **flags: Any) -> bool:
    """Time GEMMs with row steps on WORKS, by default all."""
    chosen = {work: WORKS[work] for work in works or TARGETS}
    overheads: list[float] = []

    def over_bare(sweeps: Sweeps, shape: Shape, timing: Timing) -> float | None:
        if shape not in _BARE.shapes:
            return None
        fused, bare = sweeps.time_together(timing.winner, bare_winners(sweeps)[_BARE.shapes.index(shape)])
        overheads.append(fused / bare)
        return overheads[-1]

    bare_winners = cache(lambda sweeps: sweeps.winners("bare"))
    sets = {name: own for named in chosen.values() for name, own in named.items()}
    timed = time_sets(sets, **flags, untimed={"bare": _BARE} if "qkv" in chosen else {}, over_bare=over_bare)
    timings = {work: [timing for name in named for timing in timed[name]] for work, named in chosen.items()}
    all_met = summarise({work: Set([], TARGETS[work]) for work in chosen}, timings)
    if overheads:
        verdict = reached(-(mean := statistics.geometric_mean(overheads)), -MOST_OVERHEAD, -GOAL_OVERHEAD)
        header("Time of qkv over the bare GEMM", "Highest", "Floor", "Goal", "Reached")
        row(f"{mean:.3f}", f"{max(overheads):.3f}", f"at most {MOST_OVERHEAD:.2f}", GOAL_OVERHEAD, verdict)
        all_met &= verdict != "NEITHER"
    return all_met


if __name__ == "__main__":
    main()
