"""Writes small quantised checkpoints. Each comes with the fp32 model that its tensors stand for."""

import copy
import json
import types
from functools import partial

import numpy as np

from tests.step_models import small

# The median error of a step's logits. Weights alone add none; 8-bit activations add their own rounding.
WEIGHTS_ONLY, FP8_INPUTS, INT8_INPUTS = 0.015, 0.11, 0.04


def _linears(model):
    import torch

    return {name: own for name, own in model.named_modules() if isinstance(own, torch.nn.Linear) and "_proj" in name}


def _save(folder, model, tensors, settings, dtype="bfloat16"):
    from safetensors.torch import save_file

    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": settings, "dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: own.contiguous().clone() for name, own in tensors.items()}, folder / "model.safetensors")


def _words(values, order=range(8)):
    """Packs each 8 values of the last axis into an int32, with value order[i] in nibble i."""
    import torch

    grouped = values.reshape(*values.shape[:-1], -1, 8).astype(np.uint32)
    return torch.from_numpy(sum(grouped[..., j] << 4 * i for i, j in enumerate(order)).astype(np.uint32).view(np.int32))


def _integers(folder, model, method, group, symmetric):
    """GPTQ and AWQ, from their formats' definitions."""
    import torch

    rng, tensors = np.random.default_rng(0), {name: own.half() for name, own in model.state_dict().items()}
    for name, linear in _linears(model).items():
        n, k = linear.weight.shape
        of_k = np.arange(k) // (group if group > 0 else k)
        values, scales = rng.integers(1, 16, (k, n)), rng.uniform(0.005, 0.015, (of_k[-1] + 1, n)).astype(np.float16)
        zeros = np.full(scales.shape, 8) if symmetric else rng.integers(7, 10, scales.shape)
        linear.weight.data = torch.from_numpy(((values - zeros[of_k]) * scales[of_k].astype(np.float32)).T).float()
        del tensors[f"{name}.weight"]
        tensors[f"{name}.scales"] = torch.from_numpy(scales)
        if method == "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            tensors |= {f"{name}.qweight": _words(values, order), f"{name}.qzeros": _words(zeros, order)}
        else:
            tensors |= {f"{name}.qweight": _words(values.T).T, f"{name}.qzeros": _words(zeros - 1)}
            tensors[f"{name}.g_idx"] = torch.from_numpy(of_k.astype(np.int32))
            tensors.setdefault(f"{name}.bias", torch.zeros(n).half())
    own = {"zero_point": True, "version": "gemm"} if method == "awq" else {"sym": symmetric, "desc_act": False}
    _save(folder, model, tensors, {"quant_method": method, "bits": 4, "group_size": group, **own}, "float16")
    return model, WEIGHTS_ONLY


def _fp8_blocks(folder, model, **settings):
    """transformers' own quantiser makes the tensors, which for experts are fused."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(**settings)
    quantiser = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    tensors = {name: own.bfloat16() for name, own in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if "_proj" in name and weight.dim() > 1 and not any(own in name for own in config.modules_to_not_convert or ()):
            tensors |= (made := quantiser.convert({name: [weight.data]}))
            scale = made[f"{name}_scale_inv"]
            weight.data = made[name].float() * scale.repeat_interleave(128, -1).repeat_interleave(128, -2)
    _save(folder, model, tensors, config.to_dict())
    return model, FP8_INPUTS


def _fp8_static(folder, model):
    """One scale for each weight, and a calibrated one for its input."""
    import torch

    largest, tensors = {}, {name: own.bfloat16() for name, own in model.state_dict().items()}
    for name, linear in _linears(model).items():
        scale = linear.weight.data.abs().max() / 448
        tensors |= {
            f"{name}.weight": (linear.weight.data / scale).to(torch.float8_e4m3fn),
            f"{name}.weight_scale": scale,
        }
        linear.weight.data = tensors[f"{name}.weight"].float() * scale
        linear.register_forward_pre_hook(lambda _, given, name=name: largest.update({name: given[0].abs().max()}))
    with torch.no_grad():
        model(torch.arange(320)[None])
    tensors |= {f"{name}.input_scale": 2 * own / 448 for name, own in largest.items()}
    _save(folder, model, tensors, {"quant_method": "fp8", "activation_scheme": "static"})
    return model, FP8_INPUTS


def _compressed(folder, exact, scheme, most):
    """compressed-tensors quantises, compresses and describes the model, and its fake quantisation is the reference."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(exact).bfloat16()
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    for name, linear in _linears(model).items():
        args, weight = linear.quantization_scheme.weights, linear.weight.data
        rows, columns = linear.weight_scale.shape
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
        linear.weight_scale.data.copy_(scale)
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data.copy_(zero)
        exact.get_submodule(name).weight.data = (
            ct.fake_quantize(weight, linear.weight_scale, zero, args).detach().float()
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return exact, most


WITHOUT_EXTRAS = {
    "gptq": ("qwen2", partial(_integers, method="gptq", group=64, symmetric=True)),
    "gptq_zeros": ("phi3", partial(_integers, method="gptq", group=-1, symmetric=False)),
    "awq": ("llama", partial(_integers, method="awq", group=128, symmetric=False)),
    "fp8_blocks": ("qwen3", _fp8_blocks),
    "fp8_experts": ("qwen3_moe", _fp8_blocks),
    "fp8_unmerged": ("mistral", partial(_fp8_blocks, modules_to_not_convert=["k_proj", "up_proj", "lm_head"])),
    "fp8_static": ("qwen2", _fp8_static),
}
_PRESETS = {
    "W4A16": WEIGHTS_ONLY,
    "W4A16_ASYM": WEIGHTS_ONLY,
    "FP8_DYNAMIC": FP8_INPUTS,
    "FP8_BLOCK": FP8_INPUTS,
    "W8A8": INT8_INPUTS,
}
COMPRESSED = {scheme: ("qwen2", partial(_compressed, scheme=scheme, most=most)) for scheme, most in _PRESETS.items()}


def write(name, folder, **changes):
    """Returns the fp32 model, and the median error that a right step stays under."""
    kind, writer = (WITHOUT_EXTRAS | COMPRESSED)[name]
    return writer(folder, small(kind, **changes))
