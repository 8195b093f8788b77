"""Works out a model's GEMMs from its config.json, or reads them from a list of shapes."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cutgen.core.documents import decoding
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import parse_options
from cutgen.models import hub, packed, planning, shapes
from cutgen.models.config import read_json, read_text
from cutgen.models.layer import Plan
from cutgen.models.model import Model
from cutgen.models.packed import Packed
from cutgen.models.rounding import scheme_name

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CONFIG_KEYS = {"model_type", "architectures", "hidden_size", "text_config"}


def is_hub_name(source: str) -> bool:
    path = Path(source)
    local = path.suffix.lower() in (".json", ".jsonl", ".csv", ".tsv", ".txt") or Path(path.parts[0]).exists()
    return not local and bool(_HUB_NAME.fullmatch(source))


def _is_config(text: str) -> bool:
    """Returns whether text is a model's config. A broken one counts, so that it is refused as a config."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return any(f'"{key}"' in text for key in _CONFIG_KEYS)
    return isinstance(document, dict) and bool(_CONFIG_KEYS & document.keys())


def _beside(config: Path, name: str) -> Path | None:
    path = config.with_name(name)
    return path if path.exists() or path.is_symlink() else None  # a broken link is a file that cannot be read


def located(source: str) -> tuple[Path, bool]:
    """Returns the file or folder that a source names, and whether it was fetched from Hugging Face."""
    if not source.strip():
        raise Refused("name a config.json, a model's folder, a Hugging Face model or a list of shapes.")
    if (path := Path(source).expanduser()).exists():
        return path, False
    if not is_hub_name(source):
        raise Refused(f"{quoted(source)} does not exist. Give a file, a folder, or a name such as Qwen/Qwen3-8B.")
    return hub.fetch_config(source), True


def _of_packed(folder: Path, tp: int, ep: int, choices: dict[str, str | None]) -> Plan:
    """Plans the model that a packed folder holds. Only the cache's type is still open."""
    model = Packed.open(folder).model
    asked = {"tp": tp > 1 and tp, "ep": ep > 1 and ep, "dtype": choices["dtype"], "quantise": choices["quantise"]}
    for name, value in asked.items():
        if value and value != getattr(model, name):
            raise Refused(f"{folder} was not packed with --{name} {value}. Drop it, or pack the checkpoint again.")
    return planning.plan_model(replace(model, kv_dtype=choices["kv_dtype"]), folder / packed.FILE_NAME)


def plan_stored(model: Mapping[str, Any], path: Path) -> Plan:
    """Plans the Model that a stored file holds, as far as its step needs."""
    with decoding(path):
        stored = Model.from_json(model)
    return planning.plan_for_step(stored, path)


def choices_of(dtype: object, quantise: object, kv_dtype: object) -> dict[str, Any]:
    """Returns a Model's optional fields, from any accepted spelling."""
    types = parse_options({"dtype": dtype, "kv_dtype": kv_dtype})
    rounded = None if quantise is None else scheme_name(quantise)
    return {"dtype": types.get("dtype"), "quantise": rounded, "kv_dtype": types.get("kv_dtype")}


def plan(
    source: str, tp: int = 1, dtype: object = None, quantise: object = None, kv_dtype: object = None, ep: int = 1
) -> Plan:
    """Returns the GEMMs of a config.json, a model's folder, a Hugging Face name, or a CSV or JSON list of shapes."""
    choices, (path, is_fetched) = choices_of(dtype, quantise, kv_dtype), located(source)
    if (path / packed.FILE_NAME).is_file():
        return _of_packed(path, tp, ep, choices)
    if path.is_dir():
        path /= "config.json"
    if path.name != "config.json" and not _is_config(text := read_text(path)):
        if (tp, ep) != (1, 1):
            flag = "--tp" if tp != 1 else "--ep"
            raise Refused(f"{flag} applies to a model. A list of shapes is taken as it is, so give one GPU's sizes.")
        if quantise or choices["kv_dtype"]:
            raise Refused("--quantise and --kv-dtype apply to a model. A list of shapes gives its own types.")
        return shapes.read_shapes(path, text, choices["dtype"])
    name = path.absolute().parent.name if path.name == "config.json" else path.stem
    beside = partial(_beside, path)
    if is_fetched:
        name, beside = source.rpartition("/")[2], partial(hub.fetch_beside, source, path)
    return planning.plan_model(Model(name or "model", read_json(path), tp, ep=ep, **choices), path, beside)
