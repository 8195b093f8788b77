"""Makes small transformers models with random weights, and fetches real ones."""

from pathlib import Path

import pytest

SIZES = {"vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}


def tiny(kind="llama", dtype=None, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"gpt2": SIZES, "bert": {**SIZES, "intermediate_size": 192, "is_decoder": True}}.get(kind, DECODER)
    config = transformers.AutoConfig.for_model(kind, **sizes | {"initializer_range": 0.08} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def fetch_or_skip(name):
    """Puts a Hugging Face model in the cache, or skips the test if it cannot be had. A folder is taken as it is."""
    transformers = pytest.importorskip("transformers")
    if not Path(name).is_dir():
        try:
            transformers.AutoModelForCausalLM.from_pretrained(name)
            transformers.AutoTokenizer.from_pretrained(name)
        except OSError as error:  # transformers raises this when offline, and for HTTP 401, 403 and 404
            reason = " ".join(str(error).split())
            pytest.skip(f"needs {name} from Hugging Face, or a model's folder in CUTGEN_TEST_MODEL: {reason}")
    return name


def save_with_tokenizer(model, folder):
    """Its tokenizer gives each byte a token."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def pretend_gpu(monkeypatch):
    """Makes `verify --model` run on the CPU, as on a chip that has no step."""
    monkeypatch.setattr("cutgen.pytorch.verify._gpu", lambda: ("cpu", "Pretend"))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "Pretend")
