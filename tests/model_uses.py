"""Things that users do to a model, on any device. Each yields its results, and leaves every fusion able to hold."""

import copy
import io
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.tiny_models import tiny

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def llama_with_layer_norms(dtype=None):
    """Returns a model that has every fusion, and whose norms give fp32 under CUDA's autocast."""
    model = tiny(dtype=dtype)
    for block in model.model.layers:
        block.input_layernorm, block.post_attention_layernorm = (torch.nn.LayerNorm(128, dtype=dtype) for _ in range(2))
    return model


def tokens(model):
    return torch.arange(3, 27, device=model.device).view(2, 12)


def logits(model):
    return model(tokens(model), use_cache=False).logits


def linears(model):
    return {name: module for name, module in model.model.layers[0].named_modules() if name.endswith(PROJECTIONS)}


def with_lora(model, targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=list(targets), init_lora_weights=False, lora_alpha=32, **options)
    return peft.get_peft_model(model, config).eval()


def adapters(model, targets=PROJECTIONS):
    adapted = with_lora(model, targets)
    yield logits(adapted)
    with adapted.disable_adapter():
        yield logits(adapted)
    adapted.merge_adapter()
    yield logits(adapted)
    adapted.unmerge_adapter()
    yield logits(adapted)
    yield logits(adapted.unload())
    yield logits(with_lora(model, targets).merge_and_unload().requires_grad_())


def new_weights(model, run=logits):
    for linear in linears(model).values():
        parameter, old = linear.weight, linear.weight.data
        parameter.data = -old
        yield run(model)
        linear.weight = torch.nn.Parameter(old.flip(0))
        yield run(model)
        linear.weight, parameter.data = parameter, old
        old.neg_()
        yield run(model)
        old.neg_()


def autocast(model):
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(model.device.type, dtype):
            result = logits(model)
        yield result


def compiled(model, backend="aot_eager"):
    torch.compiler.reset()
    run = torch.compile(logits, fullgraph=True, backend=backend)
    yield run(model)
    yield from new_weights(model, run)


def gradients(model, run=logits):
    with torch.enable_grad():
        result = run(model)
        yield result.detach()
        loss = torch.nn.functional.cross_entropy(result.float().flatten(0, 1), tokens(model).flatten())
        yield from torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])


def saving(model):
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_model(model, file := str(Path(folder, "weights")))
        model.save_pretrained(folder)
        yield from safetensors.torch.load_file(Path(folder, "model.safetensors")).values()
        for parameter in model.parameters():
            parameter.zero_()
        safetensors.torch.load_model(model, file)
    yield logits(model)
    torch.save(model, pickled := io.BytesIO())
    assert b"shipped" not in pickled.getvalue()
    for twin in (torch.load(io.BytesIO(pickled.getvalue()), weights_only=False), copy.deepcopy(model)):
        for linear in linears(twin).values():
            linear.weight.neg_()
        yield logits(twin)
        yield logits(model)
