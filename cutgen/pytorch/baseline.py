"""A step as serving engines lay it out: merged 16-bit weights on cuBLAS, compiled norms and activations, one kernel for
RoPE and the cache, and cuDNN's attention. It takes sequences of one length, whose pages lie in order."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from cutgen.export.shipped.decoder import Cache
from cutgen.families import family
from cutgen.families.baselines import static_compiler
from cutgen.families.gemm.baseline import elementwise
from cutgen.models.layer import Plan
from cutgen.models.step.decoder import EMBEDDING
from cutgen.models.step.recorder import spec_of
from cutgen.models.step.traits import Traits
from cutgen.pytorch.rope_kernel import rope_and_cache

_HEADS_AT_ONCE = 8


def is_exact(traits: Traits, new: int, context: int) -> bool:
    """Returns whether the baseline computes the model. cuDNN has no soft cap or sinks, and no window in prefill."""
    has_windows = new == 1 or all(not window or window >= context for window in traits.windows)
    return has_windows and not traits.soft_cap and not traits.has_sinks


class Baseline:
    """Runs `new` tokens of each sequence, up to `context`. `plan` and `weights` are those of the unquantised model."""

    def __init__(
        self, plan: Plan, traits: Traits, weights: Mapping[str, Tensor], cache: Cache, new: int, context: int
    ) -> None:
        self._traits, self._weights, self._cache, self._new, self._context = traits, weights, cache, new, context
        calls = {call.name: call for call in plan.calls}
        if experts := calls.get("experts"):  # first, since making it resets the compiler
            (self._experts,) = family("grouped").baselines(spec_of(experts.options), torch).values()
            self._top_k = experts.sizes["top_k"]
        compiled = static_compiler(torch)
        self._norm, self._add_norm, self._route = map(
            compiled, (self._normalise, self._add_and_normalise, self._choose)
        )
        self._finish: dict[str, Callable[..., Tensor]] = {
            name: compiled(elementwise(spec_of(calls[name].options), torch))
            for name in ("gate_up_proj", "shared_gate_up_proj", "lm_head")
            if name in calls and calls[name].options["epilogue"] != "acc"
        }
        offset = float(traits.is_gemma)
        self._head_norms = {
            name: own + offset for name, own in weights.items() if name.endswith(("q_norm.weight", "k_norm.weight"))
        }

    def _normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(
            x.float(), x.shape[-1:], weight.float() + self._traits.is_gemma, self._traits.eps
        ).to(x.dtype)

    def _add_and_normalise(self, x: Tensor, y: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return x + y, self._normalise(x + y, weight)

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = logits.float().softmax(-1).topk(self._top_k)
        return scores / scores.sum(-1, keepdim=True) if self._traits.renormalises else scores, ids

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self._weights[f"{name}.weight"], self._weights.get(f"{name}.bias"))

    def _mlp(self, x: Tensor, block: str, role: str = "") -> Tensor:
        name = f"{block}{role}gate_up_proj"
        inputs = {"bias": self._weights[f"{name}.bias"]} if f"{name}.bias" in self._weights else {}
        hidden = self._finish[f"{role}gate_up_proj"](x @ self._weights[f"{name}.weight"].T, inputs)
        return self._linear(hidden, f"{block}{role}down_proj")

    def _mixture(self, x: Tensor, block: str) -> Tensor:
        up, down = (self._weights[f"{block}experts_{part}_proj.weight"].mT for part in ("gate_up", "down"))
        scores, ids = self._route(self._linear(x, f"{block}router"))
        given = {"a": x, "b": up, "b_down": down, "topk_ids": ids, "topk_weights": scores}
        if (bias := self._weights.get(f"{block}experts_gate_up_proj.bias")) is not None:
            given |= {"bias": bias, "down_bias": self._weights[f"{block}experts_down_proj.bias"]}
        out = self._experts(given)
        if f"{block}shared_expert_gate.weight" not in self._weights:
            return out
        return out.addcmul_(self._linear(x, f"{block}shared_expert_gate").sigmoid(), self._mlp(x, block, "shared_"))

    def _attend(self, x: Tensor, index: int, cos_sin: Tensor, slots: Tensor) -> Tensor:
        traits, block, new = self._traits, f"blocks.{index}.", self._new
        qkv, (k, v), dim = self._linear(x, f"{block}qkv_proj"), (own[index] for own in self._cache), traits.head_dim
        norms = (self._head_norms.get(f"{block}{name}_norm.weight", qkv) for name in "qk")
        sizes = traits.eps, traits.heads, traits.kv_heads, dim, cos_sin.shape[1] // 2, traits.qk_norm
        grid = len(x), -(-qkv.shape[1] // dim // _HEADS_AT_ONCE)
        rope_and_cache[grid](
            qkv, cos_sin, slots, k, v, *norms, *sizes, _HEADS_AT_ONCE, 1 << (dim // 2 - 1).bit_length()
        )
        q = qkv[:, : traits.heads * dim].unflatten(0, (-1, new)).unflatten(2, (-1, dim)).transpose(1, 2)
        first = max(self._context - new + 1 - traits.windows[index], 0) if traits.windows[index] else 0
        k, v = (own.view(len(q), -1, traits.kv_heads, dim)[:, first : self._context].transpose(1, 2) for own in (k, v))
        mask = causal_lower_right(new, k.shape[2]) if 1 < new < k.shape[2] else None
        backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
        with sdpa_kernel(backends, set_priority=True):
            out = functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=new > 1 and mask is None, scale=traits.scale, enable_gqa=True
            )
        return self._linear(out.transpose(1, 2).reshape(len(x), -1), f"{block}o_proj")

    def on(self, tokens: Tensor) -> Callable[[], Tensor]:
        """Returns the step for these tokens. Their angles and slots are worked out now, and so are not timed."""
        traits, weights, device = self._traits, self._weights, tokens.device
        positions = torch.arange(self._context - self._new, self._context, device=device).repeat(
            len(tokens) // self._new
        )
        room = self._cache.k[0].numel() // (traits.kv_heads * traits.head_dim) // (len(tokens) // self._new)
        slots = torch.arange(len(tokens), device=device) // self._new * room + positions
        tables = {}
        for rope in set(traits.ropes):
            is_long = rope.long_after and self._context > rope.long_after
            angles = positions[:, None] * torch.tensor(rope.long if is_long else rope.short, device=device)
            tables[rope] = rope.magnitude * torch.cat([angles.cos(), angles.sin()], 1)

        def normed(x: Tensor, y: Tensor | None, name: str) -> tuple[Tensor, Tensor]:
            return (x, self._norm(x, weights[name])) if y is None else self._add_norm(x, y, weights[name])

        def run() -> Tensor:
            x, y = functional.embedding(tokens, weights[EMBEDDING]), None
            if traits.is_gemma:
                x = x * traits.hidden**0.5
            for index, rope in enumerate(traits.ropes):
                block, before_mlp = f"blocks.{index}.", "post_attention_layernorm.weight"
                x, a = normed(x, y, f"{block}input_layernorm.weight")
                y = self._attend(a, index, tables[rope], slots)
                if traits.is_sandwich:
                    y, before_mlp = self._norm(y, weights[block + before_mlp]), "pre_feedforward_layernorm.weight"
                x, a = normed(x, y, block + before_mlp)
                y = self._mixture(a, block) if f"{block}router.weight" in weights else self._mlp(a, block)
                if traits.is_sandwich:
                    y = self._norm(y, weights[f"{block}post_feedforward_layernorm.weight"])
            last = normed(x, y, "norm.weight")[1][self._new - 1 :: self._new]
            logits = last @ weights.get("lm_head.weight", weights[EMBEDDING]).T
            return self._finish["lm_head"](logits, {}) if "lm_head" in self._finish else logits

        return run
