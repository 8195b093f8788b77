"""Reads the GEMMs of a model that cutgen has no entry for from transformers' own model of it."""

import importlib.util
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cutgen.core.errors import Refused, quoted
from cutgen.models.architectures import ARCHITECTURES
from cutgen.models.config import MAX_LAYERS
from cutgen.models.inspected.products import Inspected

_AS_A_LIST = "give its GEMMs as a CSV list of shapes"
_MOST_EXPERTS = 1 << 16


def _check_counts(path: Path, config: Mapping[str, Any]) -> None:
    """Refuses counts that would take transformers minutes and gigabytes to build."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(path, value)
        elif key.endswith(("layers", "layer", "blocks", "experts", "depth")) and isinstance(value, int):
            most = _MOST_EXPERTS if key.endswith("experts") else MAX_LAYERS
            if value > most and "size" not in key:
                raise Refused(f"{path}: {key} is {quoted(value)}, but must be at most {most}.")


def inspect_model(path: Path, configs: Sequence[Mapping[str, Any]]) -> Inspected:
    """Returns what transformers' model holds. `configs` run from the text model's to the outermost."""
    kinds = [kind for config in configs if isinstance(kind := config.get("model_type"), str) and kind]
    if not kinds:
        raise Refused(f"{path} has no model_type, and cutgen does not guess one. Add it, or {_AS_A_LIST}.")
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise Refused(
            f"{path}: cutgen does not know model_type {quoted(kinds[0])} by itself. "
            f"`pip install 'cutgen[transformers]'` lets it plan any model that transformers knows; or {_AS_A_LIST}. "
            f"Its own types are {', '.join(ARCHITECTURES)}."
        )
    _check_counts(path, configs[-1])
    from cutgen.models.inspected import building, reading

    try:
        with building.quiet_and_offline():
            return reading.read(building.build(configs))
    except Refused as error:
        raise Refused(f"{path}: {error} To go on, {_AS_A_LIST}.") from None
    except Exception as error:  # a model's own code may raise anything
        cause = textwrap.shorten(str(error), 200, placeholder=" ...").rstrip(".")
        raise Refused(
            f"{path}: transformers cannot build this {quoted(kinds[-1])} model ({type(error).__name__}: {cause}). "
            f"Check the config, or {_AS_A_LIST}."
        ) from None
