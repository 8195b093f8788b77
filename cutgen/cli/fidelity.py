"""`cutgen verify --model`."""

from dataclasses import asdict
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING

from cutgen.cli import output
from cutgen.cli.flags import Invocation
from cutgen.core.errors import Refused, WrongResult, reading
from cutgen.core.options import OPTIONS
from cutgen.core.text import decode

if TYPE_CHECKING:
    from cutgen.pytorch.fidelity import Fidelity

_MOST_TEXT_BYTES = 1 << 26
_USED_CHARACTERS = 1 << 16  # more than make the tokens that are run


def _read(path: Path) -> str:
    with reading(path, "--text names a file of text."), path.open("rb") as file:
        content = file.read(_MOST_TEXT_BYTES + 1)
    if len(content) > _MOST_TEXT_BYTES:
        raise Refused(f"{path} is too large. Only a page or two of text is used, so give that much.")
    if "\0" in (text := decode(content)):
        raise Refused(f"{path} is not text. --text names a plain text file.")
    return text[:_USED_CHARACTERS]


def _rows(found: "Fidelity") -> list[dict[str, object]]:
    rows: dict[str, dict[str, object]] = {}
    strays: dict[str, float] = {}
    for layer in found.layers:
        row, stage = rows.setdefault(layer.layer, {"Layer": layer.layer}), layer.stage.title()
        row[f"{stage}, stock"] = f"{layer.stock:.6f}"
        if layer.stray is not None:
            row[f"{stage}, simulated"] = f"{layer.simulated:.6f}"
            strays[layer.layer] = max(strays.get(layer.layer, 0), layer.stray)
        row[f"{stage}, patched"] = f"{'FAILED ' * (not layer.ok)}{layer.patched:.6f}"
    return [row | ({"Stray": f"{strays[name]:.3%}"} if strays else {}) for name, row in rows.items()]


def verify_model(call: Invocation, tuned: str | None) -> int:
    from cutgen.export.shipped.summary import summarise
    from cutgen.pytorch.schemes import SCHEMES
    from cutgen.pytorch.verify import measure

    if others := [OPTIONS[name].flag for name in call.options if name != "dtype"]:
        raise Refused(f"{others[0]} describes one kernel, and --model checks a model's. Drop it.")
    text, quantise = call.flags["text"] and _read(call.flags["text"]), call.flags["quantise"]
    with output.working(f"checking {call.flags['model']}") as update:
        found = measure(call.flags["model"], tuned, text, call.options.get("dtype"), call.builder(), update, quantise)
    error = None
    try:
        found.check()
    except WrongResult as wrong:
        error = str(wrong)
    if call.as_json:
        layers = [
            {key: None if isinstance(value, float) and not isfinite(value) else value for key, value in own.items()}
            for own in ({**asdict(layer), "ok": layer.ok} for layer in found.layers)  # JSON has no NaN
        ]
        failure = {"error": error, "layer": found.first_failure.layer} if found.first_failure else {}
        verdict = {"ok": not error, "verified": not error, "warning": found.warning}
        output.print_json({**verdict, **asdict(found), "layers": layers, **failure})
        return int(bool(error))
    top = found.top_token
    simulated = f", at {top['simulated']:.1%} simulated" if found.quantise else ""
    lines = [
        f"{found.model} in {found.dtype} on {found.card}, {found.tokens} tokens",
        *([f"Its blocks are quantised to {SCHEMES[found.quantise].summary}."] if found.quantise else []),
        summarise(found.swapped, found.left_alone),
        "\nCosine similarity to fp32" + "; and the kernels' largest error against the simulation" * bool(quantise),
        output.table(_rows(found), ["Layer"]),
        f"\nThe top token is fp32's at {top['patched']:.1%} of positions patched{simulated}, and at "
        f"{top['stock']:.1%} stock. Patched and stock agree at {top['both']:.1%}.",
        f"FAILED: {error}" if error else "Every layer passed." + f" But {found.warning}" * bool(found.warning),
    ]
    output.echo("\n".join(lines))
    return int(bool(error))
