"""`cutgen profile --model` times a model's whole step."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from cutgen import models
from cutgen.cli import output
from cutgen.cli.flags import Invocation
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, parse_options
from cutgen.models.step import step_of

if TYPE_CHECKING:
    from cutgen.pytorch.profile import StepProfile

_TAKEN = ("dtype", "kv_dtype", "shape", "batch")
_DECODE = 1, 512  # new tokens, and context


def _lines(timed: "StepProfile") -> list[str]:
    rows = [
        {
            "Operation": own.name,
            "Calls": own.calls,
            "us each": f"{own.seconds / own.calls * 1e6:.1f}",
            "ms": f"{own.seconds * 1e3:.3f}",
            "Of the step": f"{own.seconds / timed.seconds:.1%}",
            "Of the ceiling": f"{own.share_of_ceiling:.2f}" if own.bytes else "",
        }
        for own in timed.operations
    ]
    rate = timed.sequences * timed.new_tokens / timed.seconds
    baseline = f"none: {timed.why_no_baseline}"
    if timed.baseline_seconds:
        baseline = (
            f"{timed.baseline_seconds * 1e3:.3f} ms on cuBLAS and cuDNN in 16 bits; the ratio is {timed.ratio:.2f}"
        )
    batch = f"{timed.sequences} x {timed.new_tokens} tokens, context {timed.context}"
    return [
        f"{timed.model} on {timed.card}, with {timed.weights} weights: {batch}",
        output.table(rows, ["Operation"])
        if rows
        else "  The launches could not be traced. Is another profiler running?",
        output.line(
            "step", f"{timed.seconds * 1e3:.3f} ms, {rate:,.0f} tokens/s, {timed.share_of_ceiling:.2f} of the ceiling"
        ),
        output.line("baseline", baseline),
    ]


def profile_model(call: Invocation, tuned: str | None) -> int:
    from cutgen.gpu.device import get_device
    from cutgen.gpu.worker import Worker
    from cutgen.models import packing
    from cutgen.pytorch import profile
    from cutgen.pytorch.loading import require

    others = [OPTIONS[name].flag for name in call.options if name not in _TAKEN]
    if others or call.flags["with_ncu"]:
        raise Refused(f"{[*others, '--ncu'][0]} is for one kernel, and --model times a whole step. Drop it.")
    source, options = call.flags["model"], parse_options(call.options)
    shape, sequences = options.get("shape", _DECODE), options.get("batch", 1)
    if len(shape) != len(_DECODE) or not 0 < shape[0] <= shape[1] or not sequences:
        raise Refused(
            "a step's --shape is NEWxCONTEXT, such as 1x512: the context counts the new tokens. --batch is 1 or more."
        )
    plan = models.plan(source, 1, options.get("dtype"), call.flags["quantise"], options.get("kv_dtype"))
    step_of(plan)
    if plan.tp > 1:
        raise Refused(f"{source} is packed for {plan.tp} GPUs, and `profile` times one. Give the model's config.")
    get_device()  # before a download
    require("torch")
    weights = source if any(packing.folder_of(source).glob("*.safetensors")) else None
    builder, batch = call.builder(), profile.Batch(sequences, *shape)
    with output.working(f"profiling {plan.name}") as update, Worker(update) as worker:
        compilers = builder.nvcc, builder.ccbin, builder.no_compile
        timed = worker.call(profile.run, plan, weights, tuned, batch, not call.flags["no_baseline"], compilers)
    output.result(call.as_json, asdict(timed), _lines(timed))
    return 0
