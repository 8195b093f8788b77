"""Writes small quantised checkpoints. Each comes with the fp32 model that its tensors stand for."""

import copy
import json
import types
from functools import partial

import numpy as np

from cutgen.models.rounding import SCHEMES
from tests.step_models import small

# The median error of a step's logits. Weights alone add none; 8-bit activations add their own rounding.
WEIGHTS_ONLY, FP8_INPUTS, INT8_INPUTS = 0.015, 0.11, 0.04


def _linears(model):
    import torch

    return {name: own for name, own in model.named_modules() if isinstance(own, torch.nn.Linear) and "_proj" in name}


def _weight_of(model, name):
    """Returns a view of a module's weight, even if it is an expert's part of a fused one."""
    owner, is_expert, rest = name.partition(".experts.")
    if not is_expert:
        return model.get_submodule(name).weight.data
    experts, (index, part) = model.get_submodule(f"{owner}.experts"), rest.split(".")
    if part == "down_proj":
        return experts.down_proj.data[int(index)]
    return experts.gate_up_proj.data[int(index)].chunk(2)[part == "up_proj"]


def _with_a_module_for_each_expert(model):
    """Gives a model the modules that quantisers work on and that checkpoints name. It can then be saved, not run."""
    import torch

    def linear(name):
        own = torch.nn.Linear(*_weight_of(model, name).shape[::-1], bias=False)
        own.weight.data = _weight_of(model, name).clone()
        return own

    for name, fused in [(name, own) for name, own in model.named_modules() if name.endswith(".experts")]:
        parts = "gate_proj", "up_proj", "down_proj"
        each = [{part: linear(f"{name}.{index}.{part}") for part in parts} for index in range(fused.num_experts)]
        model.set_submodule(name, torch.nn.ModuleList(map(torch.nn.ModuleDict, each)))
    return model


def _largest_inputs(model):
    import torch

    largest = {}
    for name, linear in _linears(model).items():
        linear.register_forward_pre_hook(lambda _, given, name=name: largest.update({name: given[0].abs().max()}))
    with torch.no_grad():
        model(torch.arange(320)[None])
    return dict(largest)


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

    rng, apart = np.random.default_rng(0), _with_a_module_for_each_expert(copy.deepcopy(model))
    tensors = {name: own.half() for name, own in apart.state_dict().items()}
    for name, linear in _linears(apart).items():
        n, k = linear.weight.shape
        of_k = np.arange(k) // (group if group > 0 else k)
        values, scales = rng.integers(1, 16, (k, n)), rng.uniform(0.005, 0.015, (of_k[-1] + 1, n)).astype(np.float16)
        zeros = np.full(scales.shape, 8) if symmetric else rng.integers(7, 10, scales.shape)
        _weight_of(model, name).copy_(torch.from_numpy(((values - zeros[of_k]) * scales[of_k].astype(np.float32)).T))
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

    tensors = {name: own.bfloat16() for name, own in model.state_dict().items()}
    for name, linear in _linears(model).items():
        scale = linear.weight.data.abs().max() / 448
        tensors |= {
            f"{name}.weight": (linear.weight.data / scale).to(torch.float8_e4m3fn),
            f"{name}.weight_scale": scale,
        }
        linear.weight.data = tensors[f"{name}.weight"].float() * scale
    tensors |= {f"{name}.input_scale": 2 * own / 448 for name, own in _largest_inputs(model).items()}
    _save(folder, model, tensors, {"quant_method": "fp8", "activation_scheme": "static"})
    return model, FP8_INPUTS


def _gpt_oss(folder, model):
    """MXFP4 experts as gpt-oss ships them. transformers' dequantiser says what random blocks and scales stand for."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {name: own.bfloat16() for name, own in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, k, n = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = convert_moe_packed_tensors(blocks, scales).float()
    excluded = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    _save(folder, model, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": excluded})
    return model, WEIGHTS_ONLY


def _modelopt(folder, model):
    """NVFP4 in ModelOpt's layout: an even column's code is in the low nibble, and both scales multiply."""
    import torch

    apart = _with_a_module_for_each_expert(copy.deepcopy(model))
    tensors = {name: own.bfloat16() for name, own in apart.state_dict().items()}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name, linear in _linears(apart).items():
        codes, (n, k) = torch.randint_like(linear.weight, 16).long(), linear.weight.shape
        scales, second = (448 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn), (1 + torch.rand(())) * 4e-5
        _weight_of(model, name).copy_(values[codes] * scales.float().repeat_interleave(16, 1) * second)
        own = {"weight": (codes[:, 1::2] << 4 | codes[:, ::2]).byte(), "weight_scale": scales, "weight_scale_2": second}
        tensors |= {f"{name}.{part}": tensor for part, tensor in own.items()} | {f"{name}.input_scale": second}
    _save(folder, model, tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]})
    return model, WEIGHTS_ONLY


def _compressed(folder, exact, scheme, most, weights_only=False, ignore=()):
    """compressed-tensors quantises, compresses and describes the model, and its fake quantisation is the reference."""
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    group = ct.preset_name_to_scheme(scheme, ["Linear"])
    group.input_activations = None if weights_only else group.input_activations
    model, ignored = (
        _with_a_module_for_each_expert(copy.deepcopy(exact).bfloat16()),
        ["lm_head", "re:.*mlp.gate$", *ignore],
    )
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": group}, ignore=ignored))
    inputs = _largest_inputs(exact)
    for name, linear in _linears(model).items():
        if not hasattr(linear, "quantization_scheme"):
            continue
        args, weight, whole = linear.quantization_scheme.weights, linear.weight.data, None
        if hasattr(linear, "weight_global_scale"):
            linear.weight_global_scale.data.copy_(whole := generate_gparam(weight.min().float(), weight.max().float()))
        rows, columns = torch.atleast_2d(linear.weight_scale).shape
        height, width = args.block_structure or (len(weight) // rows, weight.shape[1] // columns)
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
        blocks = padded.view(rows, height, columns, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data.copy_(zero.view_as(linear.weight_zero_point))
        if hasattr(linear, "input_scale"):  # an expert's inputs are near those of the dense block's MLP
            linear.input_scale.data.fill_(
                4 * inputs.get(name, inputs.get(f"model.layers.0.mlp.{name.split('.')[-1]}")) / 448
            )
        zero = getattr(linear, "weight_zero_point", None)
        _weight_of(exact, name).copy_(
            ct.fake_quantize(weight, linear.weight_scale, zero, args, global_scale=whole).detach()
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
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


def _preset(scheme, most=WEIGHTS_ONLY, **options):
    return "qwen3_moe", partial(_compressed, scheme=scheme, most=most, **options)


# Each of these has experts. qwen3_moe's first block is dense, so it has both kinds of layer.
FORMATS = {
    "gpt_oss": ("gpt_oss", _gpt_oss),
    "modelopt_nvfp4": ("qwen3_moe", _modelopt),
    "gptq_experts": ("qwen3_moe", partial(_integers, method="gptq", group=64, symmetric=False)),
}
COMPRESSED_FORMATS = {
    "mxfp4": _preset("MXFP4A16"),
    "nvfp4": _preset("NVFP4"),
    "int4": _preset("W4A16"),
    "fp8_weights_by_tensor": _preset("FP8", weights_only=True),
    "fp8_weights_by_column": _preset("FP8_DYNAMIC", weights_only=True),
    "fp8_weights_by_block": _preset("FP8_BLOCK", weights_only=True),
    "fp8_by_tensor": _preset("FP8", FP8_INPUTS),
    "fp8_by_row": _preset("FP8_DYNAMIC", FP8_INPUTS),
    "fp8_by_block": _preset("FP8_BLOCK", FP8_INPUTS),
}
_ALL_BUT_EXPERTS = "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"
LATENT = {
    name: ("deepseek_v3", _preset(*preset, **options)[1])
    for name, (preset, options) in {
        "latent_fp8_by_block": (("FP8_BLOCK", FP8_INPUTS), {}),
        "latent_fp8_by_tensor": (("FP8", FP8_INPUTS), {}),
        "latent_int4": (("W4A16_ASYM",), {}),
        "latent_nvfp4": (("NVFP4",), {}),
        "latent_int4_experts": (("W4A16",), {"ignore": _ALL_BUT_EXPERTS}),
        "latent_unmerged": (("W4A16",), {"ignore": ["re:.*q_a_proj"]}),
    }.items()
}


def round_weights(model, name):
    """Rounds a model's blocks, experts included, as the simulation of `--quantise` does."""
    from cutgen.pytorch.simulation import quantise

    scheme = SCHEMES[name]
    for path, weight in model.named_parameters():
        if "_proj" in path and not path.endswith("bias"):
            is_transposed = weight.dim() == 3 and model.config.model_type == "gpt_oss"
            for matrix in weight.data.mT if is_transposed else weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(quantise(matrix.bfloat16(), scheme.b_dtype, scheme.weight_block).real())


def write(name, folder, **changes):
    """Returns the fp32 model, and the median error that a right step stays under."""
    kind, writer = (WITHOUT_EXTRAS | COMPRESSED | FORMATS | COMPRESSED_FORMATS | LATENT)[name]
    return writer(folder, small(kind, **changes))
