"""Lays out DeepSeek's latent attention, in which every head attends to one cached vector for each token.

kv_b_proj would expand that vector into each head's K and V. Here its K half multiplies the queries instead, and its V
half the attention's outputs. Each is a batched GEMM over the heads.
"""

from typing import Any

from cutgen.epilogue.rows.latent import KEY_DIM, LATENT_DIM, ROTARY_DIM
from cutgen.models.call import Call
from cutgen.models.step.attention import Attention
from cutgen.models.step.graph import Absorbed, Linear, Place, Size, Weight
from cutgen.models.step.linears import origin_of
from cutgen.models.step.operations import Value
from cutgen.models.step.recorder import Binding, Rows
from cutgen.models.step.traits import Latent

_NORM_EPS = 1e-6  # of the two latent norms, whatever the config's rms_norm_eps
_EMPTY = Place("value")  # an argument that has no columns


def _by_head(rows: Rows, heads: int) -> Place:
    """Returns a matrix as a batch of them, each with one head's columns."""
    width = rows.width // heads
    if rows.by_columns:
        return Place(rows.source, rows.name, 0, Size(1), Size(1, rows.count), Size(width, rows.count))
    return Place(rows.source, rows.name, 0, Size(rows.pitch), Size(1), Size(width))


class LatentAttention(Attention):
    _CACHED = "k"

    @property
    def _latent(self) -> Latent:
        assert self._traits.latent
        return self._traits.latent

    def readers(self, block: int) -> list[Linear]:
        roles = ["qkv_a_proj"] if self._latent.q_rank else ["kv_a_proj", "q_proj"]
        return [linear for role in roles for linear in self._linears.declared(role, block)]

    def _queries(self, block: int, normed: Value, cos_sin: Rows) -> Rows:
        """Appends the tokens to the cache, and returns each head's query with its rotary part not yet turned."""
        operations, latent, linears = self._operations, self._latent, self.readers(block)
        fusion = self._appending(block, cos_sin, {"mla": True, "rope": latent.rope, "qk_norm": True})
        fusion = fusion.having(
            {}, eps=_NORM_EPS, k_norm_weight=operations.vector("self_attn.kv_a_layernorm", LATENT_DIM)
        )
        if latent.q_rank:
            source = operations.value("latent q", operations.plain, latent.q_rank)
            weight = operations.vector("self_attn.q_a_layernorm", latent.q_rank)
            self._project(linears, normed, fusion.having({}, out=source.rows, q_norm_weight=weight))
            (query,) = self._linears.declared("q_b_proj", block)
        else:
            source, query = normed, linears.pop()
            self._project(linears, normed, fusion.having({}, out=_EMPTY, q_norm_weight=_EMPTY))
        operations.product(query, source, out=(q := operations.buffer("q", self._sizes.dtype, query.layer.n)))
        return q

    def _absorbed(self, block: int) -> Absorbed:
        (layer,), latent, sizes = self._linears.layers("kv_b_proj", block), self._latent, self._sizes
        names = (f"blocks.{block}.{name}.weight" for name in ("q_absorb", "v_absorb"))
        source, step = Absorbed(layer, origin_of(layer).owners[block], *names), self._operations.step
        if source.for_queries not in step.weights:
            step.weights[source.for_queries] = Weight(
                sizes.dtype, (sizes.heads, KEY_DIM, latent.plain_dim + ROTARY_DIM)
            )
            step.weights[source.for_values] = Weight(sizes.dtype, (sizes.heads, latent.value_dim, LATENT_DIM))
            step.sources.append(source)
        return source

    def _for_each_head(self, weight: str, a: Rows, out: Value, options: dict[str, Any], **bindings: Binding) -> None:
        """Multiplies each head's columns of `a` by that head's matrix. The operation is named after the weight."""
        heads, n, k = self._operations.step.weights[weight].shape
        bindings |= {"a": _by_head(a, heads), "b": Place("weight", weight, 0, Size(1), Size(k), Size(n * k))}
        bindings |= {name: _by_head(own, heads) if isinstance(own, Rows) else own for name, own in out.outputs.items()}
        options = {"dtype": self._sizes.dtype, **options, **out.options}
        call = Call(weight.split(".")[-2] + out.suffix, options, n, k, {"batch": heads})
        self._operations.run(call, {"m": "tokens", "max_positions": "tokens"}, bindings)

    def record(self, block: int, normed: Value, cos_sin: Rows) -> Value:
        operations, heads, q = self._operations, self._sizes.heads, self._queries(block, normed, cos_sin)
        weights = self._absorbed(block)
        absorbed, mixed = (
            operations.value(name, operations.plain, heads * width)
            for name, width in (("absorbed q", KEY_DIM), ("mixed latents", LATENT_DIM))
        )
        turning = {"mla": True, "rope": self._latent.rope}
        self._for_each_head(weights.for_queries, q, absorbed, turning, positions=self.every_row, cos_sin=cos_sin)
        self._attend(block, "latent_attention", {"mla": True}, mixed, q=absorbed.rows)
        out = self._for_o_proj(block, self._latent.value_dim)
        self._for_each_head(weights.for_values, mixed.rows, out, {})
        return out
