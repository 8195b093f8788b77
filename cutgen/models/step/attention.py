"""Lays out a block's attention: from its normalised input, through the cache, to what o_proj reads."""

from collections.abc import Sequence
from typing import Any

from cutgen.core.dtypes import LARGEST
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.positions.compute import NEVER
from cutgen.models.call import Call
from cutgen.models.step.graph import Computed, Copied, Linear, Place, Size, Weight
from cutgen.models.step.linears import Linears
from cutgen.models.step.operations import Fusion, Operations, Value
from cutgen.models.step.recorder import Binding, Rows
from cutgen.models.step.rope import Rope

_ONE = Size(1)
_BATCH: dict[str, Binding] = {
    "q_offsets": Place("given", "q_offsets", col_stride=_ONE),
    "lengths": Place("given", "lengths", col_stride=_ONE),
    "table": Place("given", "table", row_stride=Size(1, "table_stride"), col_stride=_ONE),
}
_PAGED = {"pages": "pages", "page": "page_size", "max_pages": "max_pages"}
_BATCH_SIZES = {"tokens": "tokens", "batch": "sequences", **_PAGED}


def _cache(name: str, block: int) -> Place:
    return Place(name, block, 0, Size(1, "token_stride"), Size(1, "head_stride"), Size(1, "page_stride"))


class Attention:
    """Records attention over heads of K and V. `late_bias` says whether o_proj has a bias that the plan leaves out."""

    _CACHED = "kv"

    def __init__(self, operations: Operations, linears: Linears, late_bias: bool) -> None:
        self._operations, self._linears, self._late_bias = operations, linears, late_bias
        self._traits, self._sizes = operations.traits, operations.step.dimensions
        self._slots, self.every_row = (operations.buffer(name, "int32", 1) for name in ("slots", "every row"))
        self._last_rows = operations.buffer("last rows", "int32", 1, "sequences")
        operations.step.last_rows = str(self._last_rows.name)

    def positions(self, rope: Rope, index: int) -> Rows:
        """Works out each token's slot and angles, and returns the angles."""
        operations, source = self._operations, Computed(f"rope.{index}.frequencies", rope.short + rope.long)
        cos_sin = operations.buffer(f"cos_sin {index}", "fp32", rope.rotary_dim)
        bindings: dict[str, Binding] = {
            "frequencies": operations.declare(Weight("fp32", (2, len(rope.short))), source),
            "cos_sin": cos_sin,
            "slots": self._slots,
            "every_row": self.every_row,
            "last_rows": self._last_rows,
            "magnitude": rope.magnitude,
        }
        sizes: dict[str, int | str] = {**_BATCH_SIZES, "angles": len(rope.short)}
        sizes["long_after"] = rope.long_after or NEVER
        operations.run(Call("positions", {"family": "positions"}, rope.rotary_dim, 1), sizes, _BATCH | bindings)
        return cos_sin

    def readers(self, block: int) -> list[Linear]:
        """Returns the layers that read the block's normalised input."""
        return self._linears.declared("qkv_proj", block)

    def _cache_scales(self, block: int) -> dict[str, Binding]:
        """Returns an FP8 cache's scales. They are packed for any cache, so that one packed file serves both kinds."""
        owner, scales = f"model.layers.{block}.self_attn.", dict[str, Binding]()
        for name in (f"{side}_scale" for side in self._CACHED):
            tensors = owner + name, f"{owner}{name[0]}_proj.{name}", f"{owner}kv_scale"
            source = Copied(f"blocks.{block}.{name}", tensors, default=1.0)
            scales[name] = self._operations.declare(Weight("fp32", ()), source)
        return scales if self._sizes.kv_dtype in LARGEST else {}

    def _appending(self, block: int, cos_sin: Rows, options: dict[str, Any], **sizes: int) -> Fusion:
        """Returns the row steps that turn a row and write it into the cache. `options` say how to turn it."""
        bindings: dict[str, Binding] = {"positions": self.every_row, "cos_sin": cos_sin, "slots": self._slots}
        bindings |= {f"{side}_cache": _cache(f"{side}_cache", block) for side in self._CACHED}
        options = options | {"kv_cache": True, "kv_dtype": self._sizes.kv_dtype}
        return Fusion(
            "_rope", options, bindings | self._cache_scales(block), {**sizes, "max_positions": "tokens", **_PAGED}
        )

    def _project(self, linears: Sequence[Linear], normed: Value, fusion: Fusion) -> None:
        """Runs layers side by side, and then the row steps: in the same operation, if the layers are merged."""
        operations, dtype = self._operations, self._sizes.dtype
        if len(linears) == 1:
            operations.product(linears[0], normed, fusion)
            return
        merged, first = operations.buffer("qkv", dtype, sum(linear.layer.n for linear in linears)), 0
        for linear in linears:
            operations.product(linear, normed, out=merged.columns(first, linear.layer.n))
            first += linear.layer.n
        call = Call("rope", {"family": "norm", "dtype": dtype, **fusion.options}, merged.width, 1, fusion.timed_sizes)
        operations.run(call, {"m": "tokens", **fusion.sizes}, {"x": merged, **fusion.bindings})

    def _for_o_proj(self, block: int, head_dim: int) -> Value:
        """Returns o_proj's input. It is FP8 already if a scale needs no more than one head's values."""
        operations = self._operations
        form = operations.form_for(self._linears.declared("o_proj", block, self._late_bias))
        is_local = form.scale == "tensor" or (form.scale == "1x128" and head_dim % BLOCK == 0)
        form = form if is_local and form.dtype == "e4m3" else operations.plain
        return operations.value("attended", form, self._sizes.heads * head_dim)

    def _attend(self, block: int, name: str, options: dict[str, Any], out: Value, **bindings: Binding) -> None:
        sizes, given = self._sizes, {"family": "attention", "paged": True, "dtype": self._sizes.dtype}
        options = given | {"kv_dtype": sizes.kv_dtype} | options | out.options
        heads = {"heads": sizes.heads, "kv_heads": sizes.kv_heads}
        bindings |= {side: _cache(f"{side}_cache", block) for side in self._CACHED} | self._cache_scales(block)
        bindings |= {"scale": self._traits.scale, **out.outputs, **_BATCH}
        self._operations.run(
            Call(name + out.suffix, options, sizes.heads, sizes.head_dim, heads), _BATCH_SIZES, bindings
        )

    def record(self, block: int, normed: Value, cos_sin: Rows) -> Value:
        """Returns the heads' outputs, side by side."""
        operations, traits, sizes = self._operations, self._traits, self._sizes
        q = operations.buffer("q", sizes.dtype, sizes.heads * sizes.head_dim)
        turning = {"head_dim": sizes.head_dim, "rope": "neox", "rotary_dim": cos_sin.width}
        fusion = self._appending(block, cos_sin, turning, kv_heads=sizes.kv_heads).having({}, out=q)
        if traits.qk_norm:
            weights = {f"{own}_norm_weight": operations.vector(f"self_attn.{own}_norm", sizes.head_dim) for own in "qk"}
            fusion = fusion.having({"qk_norm": True, "norm_offset": traits.is_gemma}, eps=traits.eps, **weights)
        self._project(self.readers(block), normed, fusion)

        window, cap, bindings = traits.windows[block], traits.soft_cap, dict[str, Binding](q=q)
        options = {
            "head_dim": sizes.head_dim,
            "window": window or None,
            "score": cap and f"{cap} * tanh(score / {cap})",
        }
        if traits.has_sinks:
            source = Copied(f"blocks.{block}.sinks", (f"model.layers.{block}.self_attn.sinks",), is_sharded=True)
            options["sinks"], bindings["sinks"] = True, operations.declare(Weight("fp32", (sizes.heads,)), source)
        out = self._for_o_proj(block, sizes.head_dim)
        self._attend(block, "windowed_attention" if window else "attention", options, out, **bindings)
        return out
