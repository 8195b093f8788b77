"""Works out a model's GEMMs from its config.json, or reads them from a list of shapes."""

import json
import re
from functools import partial
from pathlib import Path

from cutgen.core.errors import Refused, quoted
from cutgen.core.options import parse_options
from cutgen.models import architectures, hub, shapes
from cutgen.models.config import read_json, read_text
from cutgen.models.layer import Plan

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_CONFIG_KEYS = {"model_type", "architectures", "hidden_size", "text_config"}


def _is_hub_name(source: str) -> bool:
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


def plan(source: str, tp: int = 1, dtype: str | None = None) -> Plan:
    """Returns the GEMMs of a config.json, a model's folder, a Hugging Face name, or a CSV or JSON list of shapes."""
    dtype = parse_options({"dtype": dtype}).get("dtype")
    if not source.strip():
        raise Refused("name a config.json, a model's folder, a Hugging Face model or a list of shapes.")
    path, name = Path(source).expanduser(), None
    if not path.exists():
        if not _is_hub_name(source):
            raise Refused(f"{quoted(source)} does not exist. Give a file, a folder, or a name such as Qwen/Qwen3-8B.")
        path, name = hub.fetch_config(source), source.rpartition("/")[2]
    if path.is_dir():
        path /= "config.json"
    if path.name != "config.json" and not _is_config(text := read_text(path)):
        if tp != 1:
            raise Refused("--tp applies to a model. A list of shapes is taken as it is, so give one GPU's sizes.")
        return shapes.read_shapes(path, text, dtype)
    beside = partial(hub.fetch_beside, source, path) if name else partial(_beside, path)
    name = name or (path.absolute().parent.name if path.name == "config.json" else path.stem)
    return architectures.plan_model(name or "model", path, read_json(path), beside, tp, dtype)
