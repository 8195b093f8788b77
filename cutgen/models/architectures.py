"""Lists the architectures that cutgen knows, and the GEMMs of each."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cutgen.core.errors import Refused, quoted
from cutgen.models.config import MAX_EXPERTS, MAX_LAYERS, ModelConfig, has_task_head
from cutgen.models.parts import Gate, Parts, clamped_gate, with_bias
from cutgen.models.variants import Gemm, Module

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_ALIASES = {"num_local_experts": "num_experts", "n_routed_experts": "num_experts", "n_embd": "hidden_size"}
_TOP_K = "num_experts_per_tok"
_MLP = ("gate_proj", "up_proj", "down_proj")
_MERGED_MLP = ("gate_up_proj", "down_proj")
_ABSORBED = "The step runs it as q_absorb and v_absorb, in 16 bits: `pack` dequantises it if need be."


@dataclass(frozen=True)
class Architecture:
    """Describes a model type. `defaults` are transformers', and `sizes` stand in where a nested config omits _SIZES."""

    classes: str  # a pattern that its class names hold
    build: Callable[[ModelConfig, Parts], None]
    sizes: tuple[int, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)
    fixed: Mapping[str, object] = field(default_factory=dict)  # what its code does, whatever the config says


def _blocks(config: ModelConfig, key: str = "num_hidden_layers") -> range:
    return range(config.size(key, most=MAX_LAYERS))


def _attention(config: ModelConfig, parts: Parts) -> None:
    blocks, heads = _blocks(config), config.size("num_attention_heads")
    head_dim = config.size("head_dim", parts.hidden // heads)
    kv_heads, bias = config.size("num_key_value_heads", heads), config.flag("attention_bias")
    paths = _within("self_attn", ["qkv_proj"] if config.flag("_stored_merged") else ["q_proj", "k_proj", "v_proj"])
    width = parts.qkv(paths, heads, kv_heads, head_dim, blocks, config.flag("qkv_bias", bias))
    parts.outward("o_proj", "self_attn.o_proj", width, blocks, bias, config.values.get("_residual", True))


def _within(owner: str, modules: Sequence[str]) -> list[str]:
    return [f"{owner}.{module}" for module in modules]


def _gate(config: ModelConfig) -> Gate:
    key = "hidden_activation" if config.values.get("hidden_activation") else "hidden_act"
    return Gate(config.activation(key), config.flag("mlp_bias"))


def _dense_mlp(config: ModelConfig, parts: Parts, where: list[int]) -> None:
    if where:
        paths = _within("mlp", _MERGED_MLP if config.flag("_stored_merged") else _MLP)
        parts.gated_mlp(
            "", config.size("intermediate_size"), paths, where, _gate(config), config.values.get("_residual", True)
        )


def _experts(
    config: ModelConfig, parts: Parts, where: Sequence[int], width: int, gate: Gate, **router_options: object
) -> None:
    experts = config.size("num_experts", most=MAX_EXPERTS)
    router, *paths = config.values.get("_moe_modules") or ["mlp.gate", *_within("mlp.experts.*", _MLP)]
    parts.add(Gemm("router", [Module(router, experts)], parts.hidden, is_router=True), where, **router_options)
    top_k = min(config.size(_TOP_K), experts)
    parts.for_experts(experts).gated_mlp("experts_", width, paths, where, gate, experts=experts, top_k=top_k)


def _head(config: ModelConfig, parts: Parts) -> None:
    if not config.flag("_task_head"):
        cap = config.number("final_logit_softcapping")
        parts.head(config.size("vocab_size"), f"{cap!r} * tanh(acc / {cap!r})" if cap else "acc")


def _decoder(config: ModelConfig, parts: Parts) -> None:
    _attention(config, parts)
    _dense_mlp(config, parts, list(_blocks(config)))
    _head(config, parts)


def _first_gemma(config: ModelConfig, parts: Parts) -> None:
    """Adds the first Gemma's layers. Its early configs say gelu, and mean the tanh form."""
    if config.values["hidden_act"] == "gelu":
        config = replace(config, values={**config.values, "hidden_act": "gelu_pytorch_tanh"})
    _decoder(config, parts)


def _mixtral(config: ModelConfig, parts: Parts) -> None:
    _attention(config, parts)
    _experts(config, parts, list(_blocks(config)), config.size("intermediate_size"), _gate(config))
    _head(config, parts)


def _qwen_moe(config: ModelConfig, parts: Parts) -> None:
    _attention(config, parts)
    step, dense = config.size("decoder_sparse_step", 1), config.indices("mlp_only_layers")
    sparse = [index for index in _blocks(config) if index not in dense and (index + 1) % step == 0]
    _dense_mlp(config, parts, [index for index in _blocks(config) if index not in sparse])
    _experts(config, parts, sparse, config.size("moe_intermediate_size"), _gate(config))
    if shared := config.size("shared_expert_intermediate_size", 0, least=0):
        parts.gated_mlp("shared_", shared, _within("mlp.shared_expert", _MLP), sparse, _gate(config))
        gate = Gemm("shared_expert_gate", [Module("mlp.shared_expert_gate", 1)], parts.hidden, is_router=True)
        parts.add(gate, sparse, epilogue="sigmoid(acc)")
    _head(config, parts)


def _gpt_oss(config: ModelConfig, parts: Parts) -> None:
    """Adds gpt-oss's layers. Its hidden_act says silu, but its experts use a clamped gate of their own."""
    _attention(config, parts)
    limit, alpha = config.number("swiglu_limit") or 7.0, config.number("swiglu_alpha") or 1.702
    gate = Gate("", True, {"epilogue": clamped_gate(limit, alpha), "interleaved": True})
    _experts(config, parts, list(_blocks(config)), config.size("intermediate_size"), gate, epilogue="acc + bias")
    _head(config, parts)


def _deepseek(config: ModelConfig, parts: Parts) -> None:
    blocks, bias = _blocks(config), config.flag("attention_bias")
    heads = parts.share(config.size("num_attention_heads"), "number of attention heads")
    plain, rotary, value = (config.size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
    q_rank, kv_rank = config.size("q_lora_rank", 0, least=0), config.size("kv_lora_rank")
    latent = [Module("self_attn.kv_a_proj_with_mqa", kv_rank + rotary, "kv_a_proj")]
    if q_rank:
        latent.insert(0, Module("self_attn.q_a_proj", q_rank, "q_a_proj"))
    name, note = "qkv_a_proj" if q_rank else "kv_a_proj", "Every GPU runs all of it." if parts.tp > 1 else ""
    parts.add(Gemm(name, latent, parts.hidden, note=note), blocks, epilogue=with_bias(bias))
    query = "q_b_proj" if q_rank else "q_proj"
    upward = (query, plain + rotary, q_rank or parts.hidden, ""), ("kv_b_proj", plain + value, kv_rank, _ABSORBED)
    for name, width, k, note in upward:
        module = Module(f"self_attn.{name}", heads * width, sections=((parts.tp * heads * width, heads * width),))
        parts.add(Gemm(name, [module], k, split="n", note=note), blocks, epilogue="acc")
    parts.outward("o_proj", "self_attn.o_proj", heads * value, blocks, bias, True)
    first, step = config.size("first_k_dense_replace", least=0), config.size("moe_layer_freq", 1)
    sparse = [index for index in blocks if index >= first and index % step == 0]
    _dense_mlp(config, parts, [index for index in blocks if index not in sparse])
    width = config.size("moe_intermediate_size")
    _experts(config, parts, sparse, width, _gate(config), out_dtype="fp32")
    if shared := config.size("n_shared_experts", 0, least=0):
        parts.gated_mlp("shared_", shared * width, _within("mlp.shared_experts", _MLP), sparse, _gate(config))
    _head(config, parts)


def _classic(parts: Parts, blocks: range, heads: int, inner: int, activation: str, paths: Sequence[str]) -> None:
    """Adds plain attention and an ungated MLP, all with biases."""
    *qkv, out, up, down = paths
    width = parts.qkv(qkv, heads, heads, parts.hidden // heads, blocks, True)
    own = parts.share(inner, "intermediate size")
    parts.outward("o_proj", out, width, blocks, True, True)
    inward = Gemm("up_proj", [Module(up, own)], parts.hidden, split="n", feeds=down)
    parts.add(inward, blocks, epilogue=f"{activation}(acc + bias)")
    parts.outward("down_proj", down, own, blocks, True, True)


def _gpt2(config: ModelConfig, parts: Parts) -> None:
    parts.prefix, parts.layout = "transformer.h", "rrr"  # its Conv1D stores a weight K x N
    inner, activation = config.size("n_inner", 4 * parts.hidden), config.activation("activation_function")
    modules = "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"
    _classic(parts, _blocks(config, "n_layer"), config.size("n_head"), inner, activation, modules)
    _head(config, parts)


def _bert(config: ModelConfig, parts: Parts) -> None:
    parts.prefix, activation = "bert.encoder.layer", config.activation("hidden_act")
    qkv = _within("attention.self", ["query", "key", "value"])
    paths = [*qkv, "attention.output.dense", "intermediate.dense", "output.dense"]
    heads, inner = config.size("num_attention_heads"), config.size("intermediate_size")
    _classic(parts, _blocks(config), heads, inner, activation, paths)
    if re.search("MaskedLM|PreTraining|LMHead", str(config.values.get("architectures"))):
        transform = Gemm("lm_transform", [Module("cls.predictions.transform.dense", parts.hidden)], parts.hidden)
        parts.add(transform, epilogue=f"{activation}(acc + bias)")
        parts.head(config.size("vocab_size"), "acc + bias", "cls.predictions.decoder")


_NO_BIAS = {"attention_bias": False, "mlp_bias": False, "qkv_bias": False}
_QWEN2 = {**_NO_BIAS, "qkv_bias": True}
_TANH = "gelu_pytorch_tanh"
_GEMMA2 = {"num_key_value_heads": 4, "head_dim": 256, "hidden_activation": _TANH, "hidden_act": _TANH}
_SANDWICH = {"_residual": "A norm comes between this and the residual add."}
_MISTRAL = Architecture("Mi(ni)?stral", _decoder, (32000, 4096, 14336, 32, 32), {"num_key_value_heads": 8}, _NO_BIAS)
_QWEN2_VL = Architecture("Qwen2", _decoder, (152064, 8192, 29568, 80, 64), {"num_key_value_heads": 8}, _QWEN2)
_QWEN3 = Architecture("Qwen3", _decoder, (151936, 4096, 22016, 32, 32), {"num_key_value_heads": 32, "head_dim": 128})
_DEEPSEEK = Architecture("DeepseekV3", _deepseek, defaults={"q_lora_rank": 1536, "n_shared_experts": 1, _TOP_K: 8})

ARCHITECTURES = {
    "llama": Architecture("Llama", _decoder, (32000, 4096, 11008, 32, 32)),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "ministral3": replace(
        _MISTRAL, sizes=(131072, 4096, 14336, 34, 32), defaults={"num_key_value_heads": 8, "head_dim": 128}
    ),
    "qwen2": Architecture("Qwen2", _decoder, (151936, 4096, 22016, 32, 32), {"num_key_value_heads": 32}, _QWEN2),
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3,
    "gemma": Architecture(
        "Gemma",
        _first_gemma,
        (256000, 3072, 24576, 28, 16),
        {"num_key_value_heads": 16, "head_dim": 256, "hidden_act": _TANH},
    ),
    "gemma2": Architecture(
        "Gemma2", _decoder, (256000, 2304, 9216, 26, 8), {**_GEMMA2, "final_logit_softcapping": 30.0}, _SANDWICH
    ),
    "gemma3": Architecture("Gemma3", _decoder, (262208, 2304, 9216, 26, 8), _GEMMA2, _SANDWICH),
    "phi3": Architecture("Phi3", _decoder, (32064, 3072, 8192, 32, 32), fixed={**_NO_BIAS, "_stored_merged": True}),
    "gpt2": Architecture("GPT2", _gpt2, defaults={"activation_function": "gelu_new"}),
    "bert": Architecture("Bert", _bert, defaults={"hidden_act": "gelu"}),
    "mixtral": Architecture(
        "Mixtral",
        _mixtral,
        defaults={"num_key_value_heads": 8, _TOP_K: 2},
        fixed={
            **_NO_BIAS,
            "_moe_modules": _within("block_sparse_moe", ["gate", "experts.*.w1", "experts.*.w3", "experts.*.w2"]),
        },
    ),
    "qwen2_moe": Architecture(
        "Qwen2Moe",
        _qwen_moe,
        defaults={"num_key_value_heads": 16, "qkv_bias": True, "shared_expert_intermediate_size": 5632, _TOP_K: 4},
        fixed={"attention_bias": False},
    ),
    "qwen3_moe": Architecture(
        "Qwen3", _qwen_moe, defaults={"num_key_value_heads": 4, _TOP_K: 8}, fixed={"shared_expert_intermediate_size": 0}
    ),
    "qwen3_vl_moe": Architecture("Qwen3", _qwen_moe, defaults={"num_key_value_heads": 16, _TOP_K: 4}),
    "deepseek_v2": Architecture(
        "DeepseekV2", _deepseek, defaults={"q_lora_rank": 1536, "n_shared_experts": 2, "first_k_dense_replace": 0}
    ),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "gpt_oss": Architecture(
        "GptOss",
        _gpt_oss,
        defaults={"num_key_value_heads": 8, "head_dim": 64, "attention_bias": True, _TOP_K: 4},
        fixed={"_moe_modules": ["mlp.router", *_within("mlp.experts", _MERGED_MLP)]},
    ),
}


def entry_for(path: Path, kind: str, text: Mapping[str, object]) -> Architecture | None:
    """Returns the entry of a model type, if it has one. `text` is the text model's config."""
    if not (known := ARCHITECTURES.get(kind)):
        return None
    classes = text.get("architectures") or []
    listed = ", ".join(map(str, classes if isinstance(classes, list) else [classes]))
    if listed and not re.search(known.classes, listed, re.IGNORECASE):
        raise Refused(
            f"{path}: cutgen does not know model_type {quoted(kind)} ({quoted(listed)}), and does not guess. "
            "Give its GEMMs as a CSV list of shapes."
        )
    if text.get("add_cross_attention"):
        raise Refused(f"{path} adds cross-attention, which cutgen does not plan. Give its GEMMs as a list of shapes.")
    return known


def config_for(architecture: Architecture, path: Path, configs: Sequence[Mapping[str, Any]]) -> ModelConfig:
    """Returns the text model's config, with its entry's defaults. `configs` run from that to the outermost."""
    text, document = configs[0], configs[-1]
    omitted = dict(zip(_SIZES, architecture.sizes, strict=False)) if len(configs) > 1 else {}
    given = {_ALIASES.get(key, key): value for key, value in text.items() if not key.startswith("_")}
    defaults = {"hidden_act": "silu", **omitted, **architecture.defaults}
    if len(configs) > 1 and "tie_word_embeddings" in document:
        defaults["tie_word_embeddings"] = document["tie_word_embeddings"]
    return ModelConfig(path, {**defaults, **given, **architecture.fixed, "_task_head": has_task_head(document)})
