"""`cutgen verify --model` compares a patched model, and its whole step, with an fp32 run of it."""

from collections.abc import Sequence
from dataclasses import asdict
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cutgen.cli import output
from cutgen.cli.flags import PATH, PATH_OR_NAME, Invocation, quantise_flag, together
from cutgen.core.errors import Refused, WrongResult, reading
from cutgen.core.options import OPTIONS
from cutgen.core.text import decode
from cutgen.models.rounding import SCHEMES

if TYPE_CHECKING:
    from cutgen.pytorch.fidelity import Fidelity, LayerFidelity

_MOST_TEXT_BYTES = 1 << 26
_USED_CHARACTERS = 1 << 16  # more than make the tokens that are run

model_check_flags = together(
    click.option("--model", type=PATH_OR_NAME, help="Check a model's patch and step, with FOLDER's tuned kernels."),
    click.option("--text", type=PATH, help="With --model: a file of text to run through it."),
    quantise_flag,
)


def _read(path: Path) -> str:
    with reading(path, "--text names a file of text."), path.open("rb") as file:
        content = file.read(_MOST_TEXT_BYTES + 1)
    if len(content) > _MOST_TEXT_BYTES:
        raise Refused(f"{path} is too large. Only a page or two of text is used, so give that much.")
    if "\0" in (text := decode(content)):
        raise Refused(f"{path} is not text. --text names a plain text file.")
    return text[:_USED_CHARACTERS]


def _rows(report: "Fidelity") -> list[dict[str, object]]:
    rows: dict[str, dict[str, object]] = {}
    errors: dict[str, float] = {}
    for layer in report.layers:
        row, stage = rows.setdefault(layer.layer, {"Layer": layer.layer}), layer.stage.title()
        row[f"{stage}, stock"] = f"{layer.stock:.6f}"
        if layer.stray is not None:
            row[f"{stage}, simulated"] = f"{layer.simulated:.6f}"
            errors[layer.layer] = max(errors.get(layer.layer, 0), layer.stray)
        row[f"{stage}, patched"] = f"{layer.patched:.6f}" if layer.ok else f"FAILED {layer.patched:.6f}"
    for layer in report.step:
        rows[layer.layer][f"{layer.stage.title()}, step"] = f"{'' if layer.ok else 'FAILED '}{layer.patched:.6f}"
    return [row | ({"Error": f"{errors[name]:.3%}"} if errors else {}) for name, row in rows.items()]


def _listed(layers: Sequence["LayerFidelity"]) -> list[dict[str, object]]:
    return [
        {key: None if isinstance(value, float) and not isfinite(value) else value for key, value in own.items()}
        for own in ({**asdict(layer), "ok": layer.ok} for layer in layers)  # JSON has no NaN
    ]


def verify_model(call: Invocation, tuned: str | None) -> int:
    from cutgen.export.shipped.summary import summarise
    from cutgen.pytorch.verify import measure

    if others := [OPTIONS[name].flag for name in call.options if name != "dtype"]:
        raise Refused(f"{others[0]} describes one kernel, and --model checks a model's. Drop it.")
    text, quantise = call.flags["text"] and _read(call.flags["text"]), call.flags["quantise"]
    with output.working(f"checking {call.flags['model']}") as update:
        report = measure(call.flags["model"], tuned, text, call.options.get("dtype"), call.builder(), update, quantise)
    error = None
    try:
        report.check()
    except WrongResult as wrong:
        error = str(wrong)
    layers = {"layers": _listed(report.layers), "step": _listed(report.step)}
    failure = {"error": error, "layer": report.first_failure.layer} if report.first_failure else {}
    verdict = {"ok": not error, "verified": not error, "warning": report.warning}
    top = report.top_token
    simulated = f", at {top['simulated']:.1%} simulated" if report.quantise else ""
    lines = [
        f"{report.model} in {report.dtype} on {report.card}, {report.tokens} tokens",
        *([f"Its blocks are quantised to {SCHEMES[report.quantise].summary}."] if report.quantise else []),
        summarise(report.swapped, report.left_alone),
        "\nCosine similarity to fp32" + ("; and the kernels' largest error against the simulation" if quantise else ""),
        output.table(_rows(report), ["Layer"]),
        f"\nThe top token is fp32's at {top['patched']:.1%} of positions patched{simulated}, and at "
        f"{top['stock']:.1%} stock. Patched and stock agree at {top['both']:.1%}.",
        f"In the whole step it is fp32's at {top['step']:.1%}."
        if report.step
        else f"Only the patch was checked: {report.why_no_step}",
        f"FAILED: {error}" if error else "Every layer passed." + (f" But {report.warning}" if report.warning else ""),
    ]
    output.result(call.as_json, {**verdict, **asdict(report), **layers, **failure}, lines)
    return int(bool(error))
