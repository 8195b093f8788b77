"""Small model configs, written for these tests."""

import json
from pathlib import Path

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


def write_model(config, folder="model", **sidecars):
    Path(folder).mkdir(exist_ok=True)
    for name, document in {"config": config, **sidecars}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(document))
    return str(folder)


def tensors(weights, activations=None, **more):
    """Returns compressed-tensors settings with one scheme, for every linear module but the head."""
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}, "ignore": ["lm_head"], **more}
