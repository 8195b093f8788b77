"""Describes a folder of packed weights: packed.json, and a safetensors file for each GPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutgen.core.documents import read_stored
from cutgen.models.model import Model

FILE_NAME, KIND = "packed.json", "packed"
FORMAT = 1


def file_of(rank: int) -> str:
    return f"rank-{rank}.safetensors"


@dataclass(frozen=True)
class Packed:
    """`layout` is the Step's, and `eos_token_ids` are the tokens that end a generated text."""

    model: Model
    layout: str
    eos_token_ids: list[int]

    @classmethod
    def open(cls, folder: Path) -> "Packed":
        def parse(data: dict[str, Any]) -> Packed:
            return cls(Model.from_json(data["model"]), str(data["layout"]), list(map(int, data["eos_token_ids"])))

        return read_stored(folder / FILE_NAME, KIND, FORMAT, parse)
