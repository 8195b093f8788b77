"""Holds all that decides a model's plan, so that a tuned or a packed folder can store it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec


@dataclass(frozen=True)
class Model:
    """`config` is the model's config.json, with any quantisation settings that lay beside it. The rest are flags."""

    name: str
    config: dict[str, Any]
    tp: int = 1
    dtype: str | None = None
    quantise: str | None = None
    kv_dtype: str | None = None
    batch_invariant: bool = False
    ep: int = 1

    def __post_init__(self) -> None:
        if self.tp < 1:
            raise ValueError(f"the tensor-parallel degree is {self.tp}")
        if self.ep < 1:
            raise ValueError(f"the expert-parallel degree is {self.ep}")

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Model":
        return msgspec.convert(data, cls)
