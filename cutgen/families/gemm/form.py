"""The typed view of a GEMM's Spec. Nothing else reads its traits."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Literal

from cutgen.core.spec import Spec, traits_of
from cutgen.epilogue.rows.form import RowForm
from cutgen.epilogue.steps import Amax, ScaleOut, Step
from cutgen.families.gemm.formats.decoded import Fp4, Fp8, Int4, is_decoded
from cutgen.families.gemm.formats.dense import BlockScaled, WeightFormat
from cutgen.families.gemm.formats.sparse import Sparse

FP8 = ("e4m3", "e5m2")


@dataclass(frozen=True)
class Form(RowForm):
    """The options that change a GEMM's result, besides those that every Spec has. A default means that one is off."""

    scale_a: Literal["tensor", "row", "1x128"] | None = None
    scale_b: Literal["tensor", "col", "128x128"] | None = None
    zero_a: Literal["tensor", "row"] | None = None
    group_size: int = 0
    zero_b: bool = False
    scale_out: Literal["tensor", "1x128"] | None = None
    amax: bool = False
    store: tuple[str, ...] = ()  # each as NAME:TYPE=EXPR
    norm: Literal["rms", "layer"] | None = None
    norm_stage: Literal["begin", "finish", "both"] | None = None
    norm_bias: bool = False

    def applied_to(self, spec: Spec) -> Spec:
        return replace(spec, traits=traits_of(**vars(self)))

    def last_steps(self, spec: Spec) -> Iterator[Step]:
        """Yields the steps that follow any norm and any --store, in the order that they run."""
        if self.amax:
            yield Amax()
        if self.scale_out:
            yield ScaleOut(self.scale_out, spec.out_dtype)

    @property
    def begins_norm(self) -> bool:
        return self.norm_stage in ("begin", "both")

    @property
    def finishes_norm(self) -> bool:
        return self.norm_stage in ("finish", "both")

    @property
    def whole_norm(self) -> str | None:
        return None if self.norm_stage else self.norm


TRAITS = tuple(field.name for field in fields(Form))  # each is also the name of its option


@lru_cache(maxsize=256)
def weight_format(spec: Spec) -> WeightFormat:
    form = Form.of(spec)
    if spec.family == "sparse":
        return Sparse(spec)
    if form.group_size:
        return Int4(spec, form.group_size, form.zero_b)
    of_a, of_b = form.scale_a == "1x128", form.scale_b == "128x128"
    if is_decoded(spec.dtype, spec.b_dtype):
        return Fp8(spec, of_b) if spec.b_dtype in FP8 else Fp4(spec)
    return BlockScaled(spec, of_a, of_b) if of_a or of_b else WeightFormat(spec)


def promotes(spec: Spec) -> bool:
    """Returns whether FP8's partial accumulators are added into fp32 ones as the mainloop goes."""
    return spec.dtype in FP8 and spec.accumulate == "fp32"
