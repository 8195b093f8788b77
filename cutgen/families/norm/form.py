"""The typed view of a norm kernel's Spec. Nothing else reads its traits."""

from dataclasses import dataclass
from typing import Literal

from cutgen.epilogue.rows.form import RowForm


@dataclass(frozen=True)
class Form(RowForm):
    scale_a: Literal["tensor"] | None = None
    gather: bool = False
    residual: bool = False
    norm: Literal["rms", "layer"] | None = None
    norm_bias: bool = False
    scale_out: Literal["tensor", "row", "1x128"] | None = None
