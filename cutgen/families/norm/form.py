"""The typed view of a norm kernel's Spec. Nothing else reads its traits."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from cutgen.core.spec import Spec


@dataclass(frozen=True)
class Form:
    residual: bool = False
    norm: Literal["rms", "layer"] | None = None
    norm_bias: bool = False
    norm_offset: bool = False
    scale_out: Literal["tensor", "row", "1x128"] | None = None

    @staticmethod
    @lru_cache(maxsize=256)
    def of(spec: Spec) -> "Form":
        return spec.view(Form)
