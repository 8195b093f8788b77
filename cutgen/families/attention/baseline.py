"""PyTorch's ways to compute attention, on a batch of equal lengths."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Spec
from cutgen.epilogue.expr import fold
from cutgen.epilogue.ops import Function
from cutgen.families.attention.compute import lowered_score
from cutgen.families.attention.form import Form
from cutgen.families.baselines import Baseline, Tensors, once_for_each

if TYPE_CHECKING:
    from torch import Tensor


_Call = Callable[[], "Tensor"]
_WIDEST_FUSED = 256  # the largest head of PyTorch's fast kernels


@dataclass(frozen=True)
class _Dense:
    """Q, K and V as PyTorch takes them: [batch, head, token, dim]. A paged or FP8 cache is copied, untimed."""

    q: "Tensor"
    k: "Tensor"
    v: "Tensor"
    scale: float

    @classmethod
    def of(cls, spec: Spec, torch: ModuleType, tensors: Tensors) -> "_Dense":
        form, batch = Form.of(spec), tensors["q_offsets"].numel() - 1

        def cache(name: str) -> "Tensor":
            whole = tensors[name]
            if form.fp8:
                whole = whole.to(DTYPES[spec.dtype].in_torch(torch)) * tensors[f"{name}_scale"]
            if not form.paged:
                return whole.unflatten(0, (batch, -1))
            pages = tensors["table"].clamp(0, len(whole) - 1).long()
            return whole[pages].flatten(1, 2)[:, : int(tensors["lengths"][0])]

        cached = {name: cache(name).transpose(1, 2) for name in form.caches}
        q, k = tensors["q"].unflatten(0, (batch, -1)).transpose(1, 2), cached["k"]
        v = cached[form.cache_of_values][..., : form.value_dim]
        first = form.first_seen(k.shape[2] - q.shape[2]) if spec.epilogue == "score" else 0
        return cls(q, k[:, :, first:], v[:, :, first:], float(tensors["scale"]))


def _sdpa(backend: str, spec: Spec, torch: ModuleType, tensors: Tensors) -> _Call:
    from torch.nn.attention import SDPBackend, bias, sdpa_kernel

    dense = _Dense.of(spec, torch, tensors)
    queries, keys = dense.q.shape[2], dense.k.shape[2]
    causal = Form.of(spec).causal and queries > 1
    mask, v = None, dense.v
    if backend == "FLASH_ATTENTION" and (lacking := dense.k.shape[3] - v.shape[3]):  # it has one head size
        v = torch.nn.functional.pad(v, (0, lacking))
    if causal and queries != keys:  # is_causal would let the first query see only the first key
        mask = bias.causal_lower_right(queries, keys)

    def run() -> "Tensor":
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return torch.nn.functional.scaled_dot_product_attention(
                dense.q, dense.k, v, mask, is_causal=causal and mask is None, scale=dense.scale, enable_gqa=True
            )

    return run


def _unfused(spec: Spec, torch: ModuleType, tensors: Tensors) -> _Call:
    """Returns two batched products round a softmax. A KV head's queries are the rows of one product."""
    dense = _Dense.of(spec, torch, tensors)
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = dense.q.shape, dense.k.shape
    q = (dense.q * dense.scale).reshape(batch, kv_heads, -1, dim)
    hidden = q.new_full((queries, keys), -torch.inf).triu(keys - queries + 1).repeat(heads // kv_heads, 1)
    is_masked = Form.of(spec).causal and queries > 1

    def run() -> "Tensor":
        scores = q @ dense.k.mT
        return (scores.add_(hidden) if is_masked else scores).softmax(-1) @ dense.v

    return run


def _flex(spec: Spec, torch: ModuleType, mode: str | None, forms: Mapping[str, Function], tensors: Tensors) -> _Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    form, dense, expr = Form.of(spec), _Dense.of(spec, torch, tensors), lowered_score(spec)
    heads, queries, keys = dense.q.shape[1], dense.q.shape[2], dense.k.shape[2]
    inputs = {item.name: tensors[item.name].float().reshape(-1).expand(heads).contiguous() for item in spec.inputs}

    def score_mod(score: "Tensor", batch: "Tensor", head: "Tensor", query: "Tensor", key: "Tensor") -> "Tensor":
        def constant(value: float) -> "Tensor":
            return torch.full((), value, dtype=torch.float32, device=score.device)

        known = {
            "score": score,
            "head": head.float(),
            "q_pos": (query + (keys - queries)).float(),
            "k_pos": key.float(),
        }
        known |= {"heads": constant(heads)} | {n: x[head] for n, x in inputs.items()}
        return fold(
            expr,
            lambda leaf: known[leaf] if isinstance(leaf, str) else constant(leaf),
            lambda op, args: forms[op.name](*args) if op.name in forms else op.torch(torch, *args),
        )

    def mask_mod(batch: "Tensor", head: "Tensor", query: "Tensor", key: "Tensor") -> "Tensor":
        behind = query + (keys - queries) - key
        return (behind >= 0) & (behind < form.window) if form.window else behind >= 0

    mask = create_block_mask(mask_mod, None, None, queries, keys, dense.q.device) if form.causal else None

    def attend(q: "Tensor", k: "Tensor", v: "Tensor", sinks: "Tensor") -> "Tensor":
        out = flex_attention(q, k, v, score_mod, mask, dense.scale, enable_gqa=True, return_lse=form.sinks)
        if not form.sinks:
            return out
        out, lse = out
        return (out * torch.sigmoid(lse - sinks.reshape(-1, 1))[..., None]).to(q.dtype)

    return partial(torch.compile(attend, dynamic=False, mode=mode), dense.q, dense.k, dense.v, tensors.get("sinks"))


def _prepared(prepare: Callable[[Tensors], _Call]) -> Baseline:
    call = once_for_each("k", prepare)
    return lambda tensors: call(tensors)()


def flex(
    spec: Spec, torch: ModuleType, mode: str | None = None, forms: Mapping[str, Function] | None = None
) -> Baseline:
    """Returns compiled FlexAttention. `mode` is torch.compile's, and `forms` replaces operations of the score."""
    return _prepared(partial(_flex, spec, torch, mode, forms or {}))


def baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    form = Form.of(spec)
    copied = " on an unpaged 16-bit copy" if form.paged or form.fp8 else ""
    if spec.epilogue != "score" or form.window or form.sinks:
        return {f"compiled FlexAttention{copied}": flex(spec, torch)}
    if max(form.caches.values()) > _WIDEST_FUSED or form.value_dim > form.head_dim:
        return {f"cuBLAS and softmax{copied}": _prepared(partial(_unfused, spec, torch))}
    backends = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}
    return {name + copied: _prepared(partial(_sdpa, backend, spec, torch)) for name, backend in backends.items()}
