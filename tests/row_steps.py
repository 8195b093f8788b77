"""Kernels that between them run every row step in every way, and the faults that must fail them."""

from cutgen.jit.render import INCLUDE

QKV = "--qk-norm --rope neox --kv-cache"
LATENT = "--mla --qk-norm --rope interleaved --kv-cache"
DEEPSEEK = "--router sigmoid --top-k 8 --renormalise --router-bias --router-groups 8x4"
DECODE, FP8 = "--swap on --tile 128x16x128", "--dtype e4m3 --scale-a 1x128 --scale-b 128x128"

ALONE = {
    name: f"--family norm {flags}"
    for name, flags in {
        "qkv": QKV,
        "qkv_fp8": "--qk-norm --norm-offset --rope neox --head-dim 256 --kv-cache --kv-dtype e4m3 --id-dtype int64",
        "narrow_heads": "--rope neox --head-dim 80 --rotary-dim 20 --rope-dtype bf16 --qk-norm --kv-cache --stages 3",
        "gptj": "--rope interleaved --head-dim 64 --rotary-dim 36 --dtype fp16 --norm layer --residual --arch sm_80",
        "latent": LATENT,
        "latent_fp8": "--mla --kv-cache --kv-dtype e4m3 --rope neox --id-dtype int64 --dtype fp16 --arch sm_80",
        "softmax": "--router softmax --top-k 4 --dtype fp32 --id-dtype int64",
        "deepseek": f"{DEEPSEEK} --norm rms --batch-invariant",
        "groups": "--router softmax --top-k 3 --router-groups 4x2 --renormalise --arch sm_89",
        "argmax": "--reduce argmax --arch sm_120a",
        "logsumexp": "--reduce logsumexp --norm rms --dtype fp16",
        "sample": "--reduce sample --id-dtype int64 --stages 1",
        "embedding": "--gather",
        "embedding_norm": "--gather --id-dtype int64 --residual --norm rms --scale-out row",
    }.items()
}

# Each with the columns that its threads see at once, or 0 where a second launch runs the steps.
GEMMS = {
    "qkv": (f"{QKV} --bias --tile 128x256x64 --cluster 2x1", 128),
    "qkv_pingpong": (f"{QKV} --kv-dtype e4m3 --head-dim 64 --tile 128x128x64 --schedule pingpong --id-dtype int64", 64),
    "qkv_decode": (f"{QKV} {DECODE} --bias --norm-stage finish --constant-b", 128),
    "qkv_many_tokens": (
        f"{QKV} --head-dim 32 --rotary-dim 12 --kv-dtype e5m2 --swap on --tile 192x64x64 --split-k 3",
        32,
    ),
    "qkv_narrow_tile": (f"{QKV} --swap on --tile 64x16x128 --store pre=acc", 0),
    "qkv_swapped": (f"{QKV} --swap on --tile 128x192x64 --cluster 2x1", 0),
    "qkv_invariant": (f"{QKV} {DECODE} --batch-invariant", 0),
    "qkv_int4": (f"{QKV} --b-dtype int4 --tile 128x16x256", 128),
    "qkv_fp8": (f"{QKV} {FP8} --kv-dtype e4m3 --tile 128x128x128", 128),
    "qkv_sparse": (f"{QKV} --family sparse --tile 128x16x128", 128),
    "qkv_sparse_persistent": (f"{QKV} --family sparse --tile 128x128x64 --cluster 2x1", 0),
    "phi": ("--rope neox --head-dim 96 --rotary-dim 48 --rope-dtype fp16 --dtype fp16 --tile 128x192x64", 96),
    "gptj": ("--rope interleaved --head-dim 256 --rotary-dim 64 --epilogue acc+residual --tile 128x256x64", 256),
    "gptj_decode": (f"--rope interleaved --head-dim 64 --rope-dtype bf16 {DECODE} --out-dtype fp32", 64),
    "latent": (f"{LATENT} {DECODE} --bias", 0),
    "latent_cache": ("--mla --kv-cache --kv-dtype e4m3 --rope neox --tile 128x128x64", 64),
    "latent_query": ("--mla --rope interleaved --swap on --tile 64x16x64", 64),
    "router": (f"--router softmax --top-k 8 --renormalise {DECODE}", 128),
    "router_large": ("--router softmax --top-k 2 --bias --tile 128x128x64 --id-dtype int64", 128),
    "router_wide_tile": ("--router sigmoid --top-k 1 --tile 128x256x64", 0),
    "deepseek": (f"{DEEPSEEK} --swap on --tile 64x32x128", 64),
    "deepseek_large": (f"{DEEPSEEK} --tile 128x64x64", 64),
    "argmax": ("--reduce argmax --epilogue 'where(col<300,acc,-inf)' --swap on --tile 64x16x256", 64),
    "argmax_int8": ("--reduce argmax --dtype int8 --tile 128x128x128 --schedule pingpong", 128),
    "logsumexp": ("--reduce logsumexp --tile 128x208x64", 208),
    "logsumexp_int4": ("--reduce logsumexp --b-dtype int4 --tile 64x16x256", 64),
    "sample": ("--reduce sample --epilogue '30*tanh(acc/30)' --tile 64x256x64 --schedule pingpong", 256),
    "sample_decode": (f"--reduce sample {DECODE} --id-dtype int64", 128),
}

TABLES = {
    name: f"--epilogue 'acc + table[ids]' {flags}"
    for name, flags in {
        "persistent": "--mainloop cute --tile 128x128x64 --schedule pingpong",
        "split": f"--mainloop cute {DECODE} --input table:mn:fp32 --store scaled=acc*other[ids]",
        "swapped": "--mainloop cute --swap on --tile 128x192x64 --cluster 2x1",
        "normed": "--norm layer --tile 128x128x64",
        "ampere": "--arch sm_80 --layout rcc",
    }.items()
}

# For each step: a standalone kernel, a GEMM, its header, and a change to that header's text.
FAULTS = {
    "eps is left out": ("qkv", "qkv", "qk_norm", "(1.0f / HeadDim) + eps", "(1.0f / HeadDim)"),
    "K takes Q's weight": ("qkv", "qkv_decode", "qk_norm", "weight = is_q ?", "weight = true ?"),
    "the turn is backwards": ("qkv", "qkv", "rope", "is_first ? -other : other", "is_first ? other : -other"),
    "a wild position wraps": ("qkv_fp8", "qkv_pingpong", "rope", "position >= 0 && position <", "uint32_t(position) <"),
    "K and V change places": ("qkv", "qkv_decode", "kv_cache", "params.caches[is_v]", "params.caches[!is_v]"),
    "slot -1 is written": (
        "qkv",
        "qkv",
        "kv_cache",
        "slot = *row_of<Id>(params.slots, place)",
        "slot = max(*row_of<Id>(params.slots, place), 0)",
    ),
    "the latent norm sums the rotary values": ("latent", "latent", "qk_norm", "sum(is_latent ?", "sum(!is_q ?"),
    "latent values are turned": ("latent", "latent_query", "rope", "+ HeadDim < params", "+ 2 * HeadDim < params"),
    "a latent head misses its place": ("latent_fp8", "latent_cache", "kv_cache", "? column : 0", "? column % 512 : 0"),
    "groups are ignored": ("deepseek", "deepseek", "router", "if constexpr (Kept < Groups)", "if constexpr (false)"),
    "the bias reaches the weights": (
        "deepseek",
        "deepseek",
        "router",
        "values[i] + biases[i]",
        "values[i] += biases[i]",
    ),
    "a tie goes to a later span": ("argmax", "argmax_int8", "reduce", "value) > winner.key", "value) >= winner.key"),
    "a span is dropped": ("logsumexp", "logsumexp", "reduce", "span < params.spans ?", "span + 1 < params.spans ?"),
    "the offset is ignored": ("sample", "sample_decode", "reduce", "noise(seed, offset,", "noise(seed, 0,"),
}


def with_fault(text, header, right, wrong):
    """Returns a kernel's source with a changed copy of one step's header in place of its include."""
    copy = (INCLUDE / f"cutgen/epilogue/steps/{header}.hpp").read_text().replace("#pragma once", "")
    assert copy.count(right) == 1
    return text.replace(f"#include <cutgen/epilogue/steps/{header}.hpp>", copy.replace(right, wrong))
