"""The typed view of an attention Spec. Nothing else reads its traits."""

from dataclasses import dataclass
from typing import Any, Literal

from cutgen.core.spec import Spec, View


@dataclass(frozen=True)
class Form(View):
    """The options of an attention kernel. The Spec's `b_dtype` is the type of K and V, and its `epilogue` the score."""

    head_dim: int
    head_dim_v: int = 0  # 0 where it is `head_dim`
    mla: bool = False
    scale_out: Literal["tensor", "1x128"] | None = None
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
    def value_dim(self) -> int:
        return self.head_dim_v or self.head_dim

    @property
    def caches(self) -> dict[str, int]:
        """Returns each cached array's head size. In latent attention, a key's first elements are its value too."""
        return {"k": self.head_dim} if self.mla else {"k": self.head_dim, "v": self.value_dim}

    @property
    def cache_of_values(self) -> str:
        return "k" if self.mla else "v"

    @property
    def causal(self) -> bool:
        return self.mask == "causal"

    def first_seen(self, position: int) -> int:
        """Returns the first key that the query at this position sees."""
        return max(position - self.window + 1, 0) if self.window else 0
