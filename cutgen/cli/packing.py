"""The `pack` command turns a checkpoint into the weights that a step reads."""

from pathlib import Path
from typing import Any

import click

from cutgen.cli import output
from cutgen.cli.flags import PATH, json_flag, plan_of, stored_model_flags
from cutgen.export.names import library_name_from
from cutgen.models import packed
from cutgen.models.step import step_of


@click.command()
@stored_model_flags
@click.option("-o", "--output", "folder", type=PATH, help="The folder to write. Default: generated/NAME-packed.")
@json_flag
def pack(model: str, folder: Path | None, as_json: bool, **flags: Any) -> None:
    """Merge, shard and pack a checkpoint's weights for its step. Needs neither PyTorch nor a GPU.

    MODEL is a folder of safetensors with its config.json, or a Hugging Face name.

    \b
    Examples:
      cutgen pack Qwen/Qwen3-8B -o weights
      cutgen pack Qwen/Qwen3-8B --quantise int4 --tp 2 -o weights
    """
    from cutgen.models import packing

    plan = plan_of(model, flags)
    step, folder = step_of(plan), folder or Path("generated", f"{library_name_from(plan.name)}-packed")
    with output.working(f"packing {plan.name}") as update:
        files = packing.pack(model, plan, step, folder, update)
    size = sum(weight.bytes for weight in step.weights.values())
    document = {"name": plan.name, "dir": folder, "files": files, "format": packed.FORMAT, "layout": step.layout}
    lines = [
        plan.title,
        output.line("weights", f"{len(step.weights):,} arrays, {size / 1e6:,.1f} MB for each GPU"),
        output.line("files", ", ".join(map(str, files))),
        output.line("use", f"cutgen export {output.typed(folder)} --to c"),
    ]
    output.result(as_json, {**document, "tp": plan.tp, "ep": plan.ep, "bytes": size}, lines)
