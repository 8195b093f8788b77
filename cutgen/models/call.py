"""Describes an operation that gets a dispatch table: one of a model's layers, or a further operation of its step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cutgen.core.spec import Recipe
from cutgen.families import checking

_SKEWS = (0, 100)  # experts are timed on even routing, and on routing by Zipf's law
_CONTEXT = 1024  # the tokens that a timed sequence has, unless its new ones are more
_DECODE_BATCHES, _CHUNK_TOKENS = (1, 16, 64), 256  # attention is timed on these batches, or on about these tokens


@dataclass(frozen=True)
class Call:
    """Holds an operation's kernel `options`, and its sizes but for M. `sizes` are the size options besides the shape.

    M counts rows, or those of one matrix if `sizes` has a batch. In attention it counts each sequence's new tokens, and
    `k` is the head size. `count` is how many times a model runs the operation, `m` the sizes that a list of shapes asks
    for, and `most_m` the most that it meets.
    `all_experts` counts an expert layer's experts on all the GPUs, if this one holds only some of them.
    """

    name: str
    options: Mapping[str, Any]
    n: int
    k: int
    sizes: Mapping[str, int] = field(default_factory=dict)
    count: int = 1
    m: tuple[int, ...] = ()
    not_covered: str | None = None
    most_m: int | None = None
    is_layer: bool = True  # otherwise only the step calls it, so its weights are constant
    all_experts: int | None = None

    @property
    def family(self) -> str:
        return str(self.options.get("family", "gemm"))

    @property
    def is_product(self) -> bool:
        return self.family in ("gemm", "grouped", "sparse")

    @property
    def _timed_sizes(self) -> Mapping[str, int]:
        """Returns the sizes to time. A timed routing keeps every choice on the GPU, so it gets only the GPU's share."""
        if not self.all_experts:
            return self.sizes
        return {**self.sizes, "top_k": math.ceil(self.sizes["top_k"] * self.sizes["experts"] / self.all_experts)}

    @property
    def work(self) -> int:
        """Returns the count of weights or keys that a token meets, which sets the operation's time at any one M."""
        if self.family == "attention":
            return self.count * 2 * _CONTEXT * self.sizes["heads"] * self.k
        return self.count * self.n * self.k * self._timed_sizes.get("top_k", 1) * self.sizes.get("batch", 1)

    def promising(self, constant_b: bool) -> dict[str, Any]:
        """Returns the options with that promise, unless the kernel has no weights for it to cover."""
        has_weights = self.family not in ("norm", "positions") or "norm" in self.options
        return {**self.options, "constant_b": constant_b} if has_weights else dict(self.options)

    def is_run_by(self, recipe: Recipe, n: int, k: int, sizes: Mapping[str, int]) -> bool:
        """Returns whether a kernel that was tuned for these sizes computes this, whatever its promises."""
        if (self.n, self.k, self.sizes) != (n, k, sizes):
            return False
        options = {**self.promising(recipe.spec.constant_b), "arch": recipe.config.arch}
        wanted = checking.check(options | {"batch_invariant": recipe.spec.batch_invariant}).recipe
        return wanted is not None and wanted.spec == recipe.spec

    def cases(self, m: int) -> list[dict[str, Any]]:
        """Returns the size options of each case that one kernel must serve, since a dispatch table sees only M."""
        if self.family == "attention":
            batches = _DECODE_BATCHES if m == 1 else [max(_CHUNK_TOKENS // m, 1)]
            return [{"shape": (m, max(m, _CONTEXT)), "batch": batch, **self.sizes} for batch in batches]
        sizes = {"shape": (m, self.n, self.k) if self.is_product else (m, self.n), **self._timed_sizes}
        return [sizes | {"skew": skew} for skew in _SKEWS] if self.family == "grouped" else [sizes]
