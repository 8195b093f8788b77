"""Reads a config.json's values, and refuses those of the wrong kind."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutgen.core.errors import Refused, quoted, reading
from cutgen.core.spellings import MAX_SIZE
from cutgen.core.text import decode

MAX_FILE_BYTES = 16 << 20
_MAX_NUMBER = 2.0**100  # safely finite in an epilogue's fp32
MAX_LAYERS = MAX_EXPERTS = 4096
NESTS = ("thinker_config", "text_config", "llm_config", "language_config")  # from a multimodal config to its text model
ENCODERS = ("vision_config", "audio_config")
_TASK_HEADS = ("Classification", "QuestionAnswering", "RewardModel")

_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
    **{name: name for name in ("relu", "tanh", "sigmoid")},
}


def read_text(path: Path) -> str:
    with reading(path, "Give a config.json, or the folder that holds it."), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise Refused(
            f"{path} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a config.json or a list of shapes. "
            "In a list, give each distinct GEMM once, with a count."
        )
    if "\0" in (text := decode(content)):
        raise Refused(f"{path} is not a config.json or a list of shapes. Save a spreadsheet as CSV first.")
    return text


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        is_pointer = text.startswith("version https://git-lfs")
        fix = "It is a Git LFS pointer: run `git lfs pull`." if is_pointer else "Mend it, or download it again."
        raise Refused(f"{path} is not valid JSON: {error}. {fix}") from None
    if not isinstance(document, dict):
        raise Refused(f"{path} holds a {type(document).__name__}, and a model's config is a JSON object.")
    return document


def nested_configs(document: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the text model's config, and then each config that it is nested in."""
    configs = [document]
    for key in NESTS:
        if isinstance(configs[0].get(key), dict):
            configs.insert(0, configs[0][key])
    return configs


def has_task_head(document: Mapping[str, Any]) -> bool:
    return any(task in str(document.get("architectures")) for task in _TASK_HEADS)


@dataclass(frozen=True)
class ModelConfig:
    path: Path
    values: Mapping[str, Any]

    def wrong(self, key: str, wanted: str) -> Refused:
        if self.values.get(key) is None:
            return Refused(f"{self.path} has no {key}, and cutgen does not guess one. Add it.")
        return Refused(f"{self.path}: {key} is {quoted(self.values[key])}, but must be {wanted}.")

    def size(self, key: str, otherwise: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = otherwise if self.values.get(key) is None else self.values[key]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(key, f"a whole number from {least} to {most}")
        return value

    def flag(self, key: str, otherwise: bool = False) -> bool:
        value = self.values.get(key)
        if value not in (None, True, False):
            raise self.wrong(key, "true or false")
        return otherwise if value is None else bool(value)

    def number(self, key: str) -> float | None:
        value = self.values.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 < value < _MAX_NUMBER):
            raise self.wrong(key, "a positive number")
        return value

    def indices(self, key: str) -> list[int]:
        value = self.values.get(key) or []
        if not isinstance(value, list) or any(type(item) is not int for item in value):
            raise self.wrong(key, "a list of layer numbers")
        return value

    def choice(self, key: str, *allowed: str) -> str:
        """Returns the key's value in lower case, or the first of `allowed` if it is left out."""
        value = self.values.get(key)
        if (word := allowed[0] if value is None else str(value).lower()) not in allowed:
            raise self.wrong(key, f"one of {', '.join(dict.fromkeys(allowed))}")
        return word

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case [int(n), int(k)] if min(n, k) > 0:
                return n, k
        raise self.wrong(key, "two sizes, such as [128, 128]")

    def names(self, key: str) -> list[str]:
        """Returns the names that a key holds: one, a list, or a list of lists."""
        value = self.values.get(key) or []
        rows = value if isinstance(value, list) else [value]
        names = [name for row in rows for name in (row if isinstance(row, list) else [row])]
        if not all(name and isinstance(name, str) for name in names):
            raise self.wrong(key, "a list of modules' names")
        return names

    def section(self, key: str) -> "ModelConfig":
        if not isinstance(value := self.values.get(key) or {}, dict):
            raise self.wrong(key, "a JSON object")
        return ModelConfig(self.path, value)

    def sections(self, key: str) -> dict[str, "ModelConfig"]:
        table = self.section(key)
        return {name: table.section(name) for name in table.values}

    def check_keys(self, known: str) -> None:
        """Refuses any key that holds something and is not among the words of `known`."""
        for key in sorted(self.values.keys() - set(known.split())):
            if self.values[key] not in (None, "", [], {}):
                raise Refused(
                    f"{self.path} sets {quoted(key)} to {quoted(self.values[key])}, which cutgen does not know."
                )

    def activation(self, key: str) -> str:
        if (name := str(self.values.get(key))) not in _ACTIVATIONS:
            raise self.wrong(key, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]
