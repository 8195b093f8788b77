"""The typed view of an attention Spec. Nothing else reads its traits."""

from dataclasses import dataclass
from typing import Any, Literal

from cutgen.core.spec import Spec, View


@dataclass(frozen=True)
class Form(View):
    """The options of an attention kernel. The Spec's `b_dtype` is the type of K and V, and its `epilogue` the score."""

    head_dim: int
    mask: Literal["causal", "none"] = "none"
    window: int = 0  # 0 for none
    paged: bool = False
    sinks: bool = False
    lse: bool = False
    fp8: bool = False

    @staticmethod
    def values_in(spec: Spec) -> dict[str, Any]:
        return View.values_in(spec) | {"fp8": spec.b_dtype != spec.dtype}

    @property
    def causal(self) -> bool:
        return self.mask == "causal"

    def first_seen(self, position: int) -> int:
        """Returns the first key that the query at this position sees."""
        return max(position - self.window + 1, 0) if self.window else 0
