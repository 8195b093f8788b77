"""The baseline's one kernel for QK-norm, RoPE and the cache, in Triton, which comes with a CUDA build of PyTorch."""

import triton
import triton.language as tl


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    slots: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    half: tl.constexpr,
    has_norm: tl.constexpr,
    block_heads: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    """Turns Q in place, and writes K and V to their slots. A program takes some heads of one token."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]
    i = tl.arange(0, block_columns)[None, :]
    # A lane has two columns: a pair that RoPE turns, or two of those beyond them.
    low = tl.where(i < half, i, 2 * i)
    high = tl.where(i < half, i + half, 2 * i + 1)
    inside, is_turned = (head < heads + 2 * kv_heads) & (i < dim // 2), head < heads + kv_heads
    row = qkv + (token * (heads + 2 * kv_heads) + head) * dim
    first, second = tl.load(row + low, inside, 0).to(tl.float32), tl.load(row + high, inside, 0).to(tl.float32)
    if has_norm:
        weight = tl.where(head < heads, q_weight, k_weight)
        inverse = tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / dim + eps)
        first = tl.where(is_turned, first * inverse * tl.load(weight + low, inside, 0), first)
        second = tl.where(is_turned, second * inverse * tl.load(weight + high, inside, 0), second)
    angles = cos_sin + token * 2 * half + i
    cos = tl.where(is_turned, tl.load(angles, i < half, 1), 1)
    sin = tl.where(is_turned, tl.load(angles + half, i < half, 0), 0)
    cached = (tl.load(slots + token).to(tl.int64) * kv_heads + head % kv_heads) * dim
    target = tl.where(head < heads, row, tl.where(is_turned, k_cache + cached, v_cache + cached))
    tl.store(target + low, first * cos - second * sin, inside)
    tl.store(target + high, second * cos + first * sin, inside)
