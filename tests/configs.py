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


def write_model(config, folder="model", **sidecars):
    Path(folder).mkdir(exist_ok=True)
    for name, document in {"config": config, **sidecars}.items():
        Path(folder, f"{name}.json").write_text(json.dumps(document))
    return str(folder)
