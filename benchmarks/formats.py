"""Times FP4 weights and 4-bit experts against Humming, and FP8 weights with 16-bit activations against bf16 cuBLAS."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from benchmarks.autotuned import summarise, time_sets
from benchmarks.baselines import humming, humming_experts
from benchmarks.command import benchmark, sweep_flags
from benchmarks.suite import Set, shapes_of
from benchmarks.tables import Target

# The experts, the top k, N x K of both products, and an int4 group that divides each K.
MODELS = {
    "gpt-oss": (32, 4, ((5760, 2880), (2880, 2880)), 64),
    "qwen3": (128, 8, ((1536, 2048), (2048, 768)), 128),
}
_TOKENS = {"decode": ((1, 4, 16, 64), Target(1.0, 1.3)), "prefill": ((4096,), Target(0.9, 1.1))}


def _dense(target: Target, **options: Any) -> Set:
    return Set(shapes_of((1, 16)), target, {"constant_b": True, **options})


def _experts(model: str, b_dtype: str, tokens: Sequence[int], target: Target) -> Set:
    experts, top_k, weights, group = MODELS[model]
    options = {"family": "grouped", "experts": experts, "b_dtype": b_dtype}
    options |= {"group_size": group} if b_dtype == "int4" else {}
    return Set(shapes_of([top_k * count for count in tokens], weights), target, options, baselines=humming_experts)


SETS = {
    **{name: replace(_dense(Target(1.15, 1.5), b_dtype=name), baselines=humming) for name in ("mxfp4", "nvfp4")},
    "fp8-columns": _dense(Target(1.6, 2.0), b_dtype="e4m3", scale_b="col"),
    "fp8-blocks": _dense(Target(1.6, 2.0), b_dtype="e4m3", scale_b="128x128"),
    **{
        f"{model}-{b_dtype}-{phase}": _experts(model, b_dtype, *_TOKENS[phase])
        for model in MODELS
        for b_dtype in ("mxfp4", "int4")
        for phase in _TOKENS
    },
}


@benchmark
@click.argument("sets", nargs=-1, type=click.Choice(list(SETS)))
@sweep_flags
def main(sets: tuple[str, ...], **flags: Any) -> bool:
    """Time weight formats on SETS, by default all. All but the fp8 sets need Humming."""
    chosen = {name: SETS[name] for name in sets or SETS}
    return summarise(chosen, time_sets(chosen, **flags))


if __name__ == "__main__":
    main()
