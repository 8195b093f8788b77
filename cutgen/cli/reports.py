"""These commands need no compiler and no GPU: plan and report."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from cutgen.cli import output
from cutgen.cli.flags import PATH, json_flag, model_flags, plan_of
from cutgen.core.dtypes import default_out_dtype
from cutgen.core.files import Folder, digest, sealed_json
from cutgen.models.step import step_or_reason
from cutgen.store.results import Results
from cutgen.tune.report import page, tables
from cutgen.tune.report.analysis import Analysis, describe

_MOST_FAILURES = 5
_INDEX = "report.json"


def _scales(layer: dict[str, Any]) -> str | None:
    if not layer["scales"]:
        return None
    words = {"tensor": "one for the tensor", "row": "one for each row", "1x128": "1x128 blocks"}
    parts = [f"{layer['scales']}, with zero points" if layer["zero_b"] else layer["scales"]]
    for key, owner in (("scale_a", "activations"), ("scale_out", "the output")):
        if layer[key]:
            zeros = ", with zero points" if key == "scale_a" and layer["zero_a"] else ""
            parts.append(f"for {owner}, {words.get(layer[key], layer[key])}{zeros}")
    return f"Scales: {'; '.join(parts)}."


def _call(layer: dict[str, Any]) -> str | None:
    if not layer["runs_in"]:
        return None
    call = f"One call, {layer['runs_in']}, sends each token to {layer['top_k']} experts."
    if layer["all_experts"]:
        call += f" Its expert_map finds this GPU's {layer['groups']} of the {layer['all_experts']}."
    return call


def _plan_row(layer: dict[str, Any]) -> dict[str, object]:
    types = layer["dtype"] if layer["b_dtype"] == layer["dtype"] else f"{layer['dtype']} x {layer['b_dtype']}"
    if layer["out_dtype"] != default_out_dtype(layer["dtype"]) or layer["scale_out"]:
        types += f" to {layer['out_dtype']}"
    if layer["accumulate"]:
        types += f", accumulate {layer['accumulate']}"
    traits = {
        "with bias": layer["bias"] and "bias" not in layer["epilogue"],
        "interleaved": layer["interleaved"],
        f"layout {layer['layout']}": layer["layout"] != "rcr",
    }
    return {
        "Layer": layer["name"],
        **{key.title(): layer[key] for key in ("n", "k", "count", "groups")},
        "Type": f"{types}, 2:4" if layer["sparse"] else types,
        "Kernel": "yes" if layer["covered"] else "not yet",
        "Epilogue": "; ".join([layer["epilogue"], *filter(traits.get, traits)]),
    }


@click.command()
@model_flags
@json_flag
def plan(model: str, as_json: bool, **flags: Any) -> None:
    """List a model's GEMMs, with the epilogue that each can fuse, and the launches of one block.

    MODEL is a config.json, a model's folder, a Hugging Face name, or a CSV or JSON list of shapes. A CUTLASS profiler's
    report and PyTorch TunableOp's files count as lists.

    \b
    Examples:
      cutgen plan Qwen/Qwen3-8B --tp 2
    """
    planned = plan_of(model, flags)
    step, why_no_step = step_or_reason(planned)
    launches = step.launches_of_a_block() if step else []
    document = {**planned.to_json(), "step": launches, "why_no_step": why_no_step}
    remarks: dict[str, list[str]] = {}
    for layer in document["layers"]:
        sparse = layer["sparse"] and "The sparse family runs it, on a weight from cutgen.sparse.compress."
        for remark in filter(None, (_scales(layer), sparse, _call(layer), layer["note"], layer["not_covered"])):
            remarks.setdefault(remark[0].upper() + remark[1:], []).append(layer["name"])
    title = f"{planned.title} ({planned.architecture})" if planned.architecture else planned.title
    table = output.table(list(map(_plan_row, document["layers"])), words=("Layer", "Type", "Kernel", "Epilogue"))
    notes = [f"{', '.join(names)}: {remark}" for remark, names in remarks.items()] + planned.notes
    if planned.left_to_others:
        notes.append(f"Left to others: {'; '.join(planned.left_to_others)}.")
    if launches:
        notes.append(f"For one token, a block launches {', '.join(launch['name'] for launch in launches)}.")
    elif why_no_step:
        notes.append(why_no_step)
    output.result(as_json, document, [title, table, *notes])


def report_lines(analysis: Analysis) -> Iterator[str]:
    yield analysis.run.title
    for name, points in analysis.layers.items():
        yield f"\n{tables.heading(name, *points)}"
        yield output.table([tables.cells(analysis, point) for point in points], words=("Kernel", "Advice"))
    if ratios := analysis.model_ratios:
        yield "\nAll layers together"
        yield output.table([{"M": "Speed-up", **{str(m): f"{ratio:.2f}" for m, ratio in ratios.items()}}], ("M",))
    yield ""
    for trial in analysis.failures[:_MOST_FAILURES]:
        yield f"{trial.failure}: {describe(trial.options)}: {trial.message}"
    yield from analysis.headlines()


@click.command()
@click.argument("run", type=PATH)
@click.argument("other", type=PATH, required=False)
@click.option("-o", "--output", "folder", type=PATH, help="Folder for the files. Default: RUN.")
@json_flag
def report(run: Path, other: Path | None, folder: Path | None, as_json: bool) -> None:
    """Print a sweep's or a tune's results, and write report.json, report.csv and report.html.

    RUN is its folder. With a second run, OTHER, the two are compared.

    \b
    Examples:
      cutgen report generated/Qwen3-8B-tp2
    """
    analysis = Analysis(Results.open(run), Results.open(other) if other else None, str(other or ""))
    folder, document = folder or (run if run.is_dir() else run.parent), analysis.to_json()
    texts = {"report.csv": tables.to_csv(analysis), "report.html": page.to_html(analysis)}
    contents = {name: text.encode(errors="replace") for name, text in texts.items()}
    hashes = {name: digest(content) for name, content in contents.items()}
    Folder(folder, _INDEX).write({**contents, _INDEX: sealed_json({**document, "sha256": hashes})})
    files = [folder / name for name in (_INDEX, *contents)]
    wrote = f"Wrote {', '.join(map(str, files))}." + ("" if page.can_draw() else f" {page.NO_CHARTS}")
    output.result(as_json, {**document, "files": files}, [*report_lines(analysis), wrote])
