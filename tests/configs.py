"""Small model configs, written for these tests."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

from cutgen.models.safetensors import header_for

LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 8000,
    "torch_dtype": "bfloat16",
}

FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}

# The schemes of compressed-tensors.
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}
BY_TOKEN = {"strategy": "token", "dynamic": True}
BY_GROUP = FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}
SPARSITY = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4", "targets": ["Linear"], "ignore": ["lm_head"]}
# Laid over a Llama's config, these make it a DeepSeek's.
LATENT = {
    "model_type": "deepseek_v3",
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
}


def write_model(config, folder="model", **sidecars):
    Path(folder).mkdir(exist_ok=True)
    for name, document in {"config": config, **sidecars}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(document))
    return str(folder)


def tensors(weights, activations=None, **more):
    """Returns compressed-tensors settings with one scheme, for every linear module but the head."""
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, "ignore": ["lm_head"], **more}


SMALL_LLAMA = LLAMA | {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 3, "num_attention_heads": 4}
SMALL_LLAMA |= {"num_key_value_heads": 2, "vocab_size": 320, "eos_token_id": [7, 9]}


def llama_tensors(config):
    """Returns random tensors for a Llama config, made without PyTorch."""
    hidden, inner, vocabulary = (config[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    block = {"self_attn.q_proj": (hidden, hidden), "self_attn.k_proj": (kv, hidden), "self_attn.v_proj": (kv, hidden)}
    block |= {"self_attn.o_proj": (hidden, hidden), "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    block |= {"mlp.down_proj": (hidden, inner), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {
        f"model.layers.{i}.{name}": own for i in range(config["num_hidden_layers"]) for name, own in block.items()
    }
    shapes |= {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,), "lm_head": (vocabulary, hidden)}
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": (rng.random(own, np.float32) - 0.5).astype(ml_dtypes.bfloat16) for name, own in shapes.items()
    }


def write_checkpoint(config=SMALL_LLAMA, tensors=None, folder="model"):
    tensors = llama_tensors(config) if tensors is None else tensors
    header = header_for({name: (own.dtype, own.shape) for name, own in tensors.items()}, {})
    Path(write_model(config, folder), "model.safetensors").write_bytes(
        b"".join([header, *(own.tobytes() for own in tensors.values())])
    )
    return str(folder)
