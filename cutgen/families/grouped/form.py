"""The typed view of a grouped kernel's Spec. Nothing else reads its traits."""

from dataclasses import dataclass
from typing import Literal

from cutgen.core.spec import View


@dataclass(frozen=True)
class Form(View):
    routing: Literal["sorted", "gather", "combine", "layer"] = "sorted"
    expert_map: bool = False
    id_dtype: Literal["int32", "int64"] = "int32"
    scale_a: Literal["tensor", "row", "1x128"] | None = None
    scale_b: Literal["tensor", "col", "128x128"] | None = None
    scales_apart: bool = False
    group_size: int = 0
    zero_b: bool = False
    scale_out: Literal["1x128"] | None = None
