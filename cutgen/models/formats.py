"""Reads each checkpoint format's quantisation settings into the scheme that they give a module."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from cutgen import fp4
from cutgen.core.errors import Refused, quoted
from cutgen.models import schemes
from cutgen.models.config import ModelConfig
from cutgen.models.patterns import Patterns, Rule, as_autoround, as_awq, as_transformers, as_wildcards
from cutgen.models.schemes import Weights

# Gives the scheme of the module with that name, or None if its weight has 16 bits.
Lookup = Callable[[str], Weights | None]

_HEADS = ("lm_head", "predictions.decoder")
_IN_A_BLOCK = re.compile(r"\.\d+\.")
_SCALE_EACH_INPUT = "Multiply the activations by the checkpoint's pre_quant_scale first."


@dataclass(frozen=True)
class Format:
    """Holds a format's reader, its rule for naming the modules that it excludes, and the keys that it may have."""

    read: Callable[[ModelConfig], Lookup]
    rule: Rule | None
    keys: str


def _but_the_head(weights: Weights, settings: ModelConfig) -> Lookup:
    head = weights if settings.flag("lm_head") else None
    return lambda module: head if module.endswith(_HEADS) else weights


def _fp8(settings: ModelConfig) -> Lookup:
    dtype = settings.choice("fmt", "e4m3", "e5m2", "float8_e4m3fn", "float8_e5m2").removeprefix("float8_")[:4]
    is_static = settings.choice("activation_scheme", "dynamic", "static") == "static"
    settings.choice("expert_dtype", "fp8")
    if settings.values.get("weight_block_size"):
        settings.choice("weight_per_tensor", "false")
        settings.choice("act_per_tensor", "false")
        weights = schemes.blocked(dtype, settings.block("weight_block_size"), dtype, not is_static)
    else:
        scale_a = "tensor" if is_static or settings.flag("act_per_tensor") else "row"
        weights = schemes.eight_bit(dtype, scale_a, "tensor", is_static)
    if settings.choice("scale_fmt", "float", "ue8m0") == "ue8m0":
        weights = schemes.with_ue8m0_scales(weights)
    return _but_the_head(weights, settings)


def _fbgemm(settings: ModelConfig) -> Lookup:
    return _but_the_head(schemes.eight_bit("e4m3", "row", "col"), settings)


def _mxfp4(_: ModelConfig) -> Lookup:
    weights = schemes.four_bit_floats("mxfp4")
    return lambda module: weights if ".experts." in module else None


def _bitsandbytes(settings: ModelConfig) -> Lookup:
    weights = schemes.grouped("int8", -1, "int8")  # no kernel keeps its outliers in 16 bits
    if settings.flag("load_in_4bit"):
        weights = Weights(settings.choice("bnb_4bit_quant_type", "fp4", "nf4"), "groups of 64")
    if settings.values.get("llm_int8_skip_modules") is None:
        return _but_the_head(weights, settings)
    return lambda _: weights  # the list replaces the default, which holds the head


def _integers(settings: ModelConfig, is_awq: bool) -> Weights | None:
    """Returns the scheme of a GPTQ, AWQ or AutoRound checkpoint, or of one of its overrides."""
    settings.check_keys(_INTEGER_KEYS)
    bits = settings.size("bits", settings.size("w_bit", 4), most=32)
    settings.choice("act_bits", "16", "32")
    if bits >= 16:
        return None
    settings.choice("data_type", "int", "int_sym", "int_asym")
    group = settings.size("group_size", settings.size("q_group_size", 128, least=-1), least=-1)
    has_zeros = settings.flag("zero_point", True) if is_awq else not settings.flag("sym", True)
    is_act_order = not is_awq and settings.flag("desc_act") and not settings.flag("static_groups")
    weights = schemes.weights_only(f"int{bits}", group, has_zeros, is_act_order)
    readable, others = ("gptq", "gptq_v2", "gemm", "int32"), ("marlin", "bitblas", "gemv", "gemv_fast", "llm-awq")
    layouts = [settings.choice(key, *readable, *others) for key in ("checkpoint_format", "format")]
    layouts.append(settings.choice("pack_dtype", "int32", "int8", "int16", "int64"))
    if is_awq:
        layouts.append(settings.choice("version", *readable, *others))
    if settings.flag("is_marlin_format"):
        layouts.append("marlin")
    if unread := next((layout for layout in layouts if layout not in readable), None):
        return weights.noting(f"The weights are packed as {unread}: unpack them for cutgen.int4.pack.")
    return weights


def _overridden(settings: ModelConfig, key: str, is_awq: bool) -> dict[str, Weights | None]:
    sections = settings.sections(key).items()
    return {name: _integers(replace(own, values={**settings.values, **own.values}), is_awq) for name, own in sections}


def _gptq(settings: ModelConfig, is_awq: bool = False) -> Lookup:
    """Reads GPTQ, AWQ and AutoRound, whose tools write each other's keys."""
    default, has_head = _integers(settings, is_awq), settings.flag("lm_head")
    extra = _overridden(settings, "extra_config", is_awq)
    extra_patterns = Patterns(extra, as_autoround)
    # GPTQModel tries its exclusions first, and then takes the first override that matches.
    overrides = _overridden(settings, "dynamic", is_awq)
    dynamic: dict[str, Weights | None] = {f"re:{name[2:]}": None for name in overrides if name.startswith("-:")}
    for name in (name for name in overrides if not name.startswith("-:")):
        dynamic.setdefault(f"re:{name.removeprefix('+:')}", overrides[name])
    dynamic_patterns = Patterns(dynamic, None)
    lists = [settings.names(key) for key in _SCOPE_KEYS]
    scopes = [Patterns(",".join(names).split(","), as_transformers) for names in lists if names]

    def lookup(module: str) -> Weights | None:
        if name := extra_patterns.match(module):
            return extra[name]
        if _IN_A_BLOCK.search(module):
            is_covered = all(scope.match(module) for scope in scopes)
        else:
            is_covered = has_head and module.endswith(_HEADS)
        return dynamic.get(dynamic_patterns.match(module) or "", default) if is_covered else None

    return lookup


def _modelopt_scheme(settings: ModelConfig) -> Weights | None:
    settings.check_keys(_MODELOPT_KEYS)
    group = settings.size("group_size", 0, least=-1)
    known = {
        "none": None,  # only the KV cache is quantised
        "mixed_precision": None,  # only the listed modules are
        "fp8": schemes.eight_bit("e4m3", "tensor", "tensor", is_static=True),
        "fp8_per_channel_per_token": schemes.eight_bit("e4m3", "row", "col"),
        "fp8_pb_wo": schemes.blocked("e4m3", (group, group) if group > 0 else (128, 128), None),
        "mxfp8": schemes.grouped("e4m3", group or 32, "e4m3"),
        "nvfp4": schemes.four_bit_floats("nvfp4", group, "nvfp4"),
        "w4a16_nvfp4": schemes.four_bit_floats("nvfp4", group),
        "w4a16_awq": schemes.weights_only("int4", group or 128, settings.flag("has_zero_point")),
        "w4a8_awq": schemes.grouped("int4", group or 128, "e4m3"),
        "w8a8_sq_per_channel": schemes.eight_bit("int8", "tensor", "col", is_static=True),
    }
    if "quant_algo" not in settings.values:
        raise settings.wrong("quant_algo", "given")
    weights = known[settings.choice("quant_algo", *known)]
    return weights.noting(_SCALE_EACH_INPUT) if weights and settings.flag("pre_quant_scale") else weights


def _modelopt(settings: ModelConfig) -> Lookup:
    default = _modelopt_scheme(settings)
    listed = {name: _modelopt_scheme(own) for name, own in settings.sections("quantized_layers").items()}
    if str(settings.values["quant_algo"]).lower() == "mixed_precision" and not listed:
        raise settings.wrong("quantized_layers", "a table of modules")
    if default and not listed and not {"exclude_modules", "ignore"} & settings.values.keys():
        return _but_the_head(default, settings)  # its first releases left the head out without saying so
    patterns = Patterns(listed, as_wildcards)
    return lambda module: listed.get(patterns.match(module) or "", default)


def _tensor_type(scheme: ModelConfig) -> str:
    scheme.check_keys(_TENSOR_KEYS)
    if scheme.choice("type", "int", "float") == "int":
        return f"int{scheme.size('num_bits', 8, most=32)}"
    if scheme.choice("num_bits", "8", "4") == "8":
        return "e4m3"
    return "nvfp4" if scheme.values.get("group_size") == 16 else "mxfp4"


def _strategy(scheme: ModelConfig) -> tuple[str, int]:
    """Returns what shares a scale, and the size of a group. A strategy that is left out follows from that size."""
    group = scheme.size("group_size", 0, least=-1)
    implied = "group" if group > 0 else "channel" if group else "tensor"
    return scheme.choice("strategy", implied, "tensor", "channel", "group", "block", "token", "tensor_group"), group


def _config_group(stored: ModelConfig, inputs: ModelConfig) -> Weights:
    b_dtype, dtype = _tensor_type(stored), _tensor_type(inputs) if inputs.values else None
    (strategy, group), (input_strategy, input_group) = _strategy(stored), _strategy(inputs)
    is_symmetric, has_input_zeros = stored.flag("symmetric", True), not inputs.flag("symmetric", True)
    is_static = inputs.choice("dynamic", "false", "true", "local") == "false"
    scale_a = {"tensor": "tensor", "token": "row"}.get(input_strategy)
    if strategy == "block":
        is_1x128 = input_group == 128 and is_symmetric and not is_static and not has_input_zeros
        return schemes.blocked(b_dtype, stored.block("block_structure"), dtype, is_1x128)
    if dtype == b_dtype and dtype in ("e4m3", "int8") and scale_a and is_symmetric and group <= 0:
        weights = schemes.eight_bit(dtype, scale_a, "tensor" if strategy == "tensor" else "col", is_static)
        return weights.having(zero_a=scale_a) if has_input_zeros else weights
    if (b_dtype, dtype) == ("e4m3", None) and is_symmetric and group <= 0:
        return schemes.fp8_weights("tensor" if strategy == "tensor" else "col")
    if b_dtype in fp4.GROUP_SIZES and is_symmetric and group > 0:
        return schemes.four_bit_floats(b_dtype, group, dtype)
    if strategy == "tensor":
        return Weights(b_dtype, "one for the tensor", dtype)
    if dtype:
        return schemes.grouped(b_dtype, group, dtype)
    order = stored.choice("actorder", "false", "weight", "static", "true", "group", "dynamic")
    return schemes.weights_only(b_dtype, group, not is_symmetric, order in ("true", "group", "dynamic"))


def linear_targets(targets: Iterable[str]) -> Callable[[str], str | None]:
    """Returns compressed-tensors' choice of a linear module's target: its name, a regular expression, or its class."""
    ordered = sorted(targets)
    patterns, by_class = Patterns(ordered, None), "Linear" if "Linear" in ordered else None
    return lambda module: patterns.match(module) or by_class


def _compressed_tensors(settings: ModelConfig) -> Lookup:
    targeted: dict[str, Weights] = {}
    for name, group in settings.sections("config_groups").items():
        group.check_keys("targets weights input_activations format")
        targets = group.names("targets") or ["Linear"]
        if not (targets := [target for target in targets if not re.fullmatch(r"\w*(Attention|Embedding)", target)]):
            continue
        if other := next((own for own in targets if own != "Linear" and re.fullmatch(r"[A-Z]\w*", own)), None):
            raise Refused(f"{name} targets the class {quoted(other)}, and cutgen does not know which modules have it.")
        stored, inputs = group.section("weights"), group.section("input_activations")
        if stored.values:
            weights = _config_group(stored, inputs)
            if "scale_b" in weights.options and re.search("uint8|e8m0", str(stored.values.get("scale_dtype"))):
                weights = schemes.with_ue8m0_scales(weights)
            targeted |= dict.fromkeys(targets, weights)
        elif inputs.values and not all(re.search(r"(attn|attention)\$?$", target) for target in targets):
            raise Refused(f"{name} has input_activations and no weights, which cutgen does not plan.")
    target_of = linear_targets(targeted)
    return lambda module: targeted.get(target_of(module) or "")


# Each format's first keys are read above. The others describe calibration, loading, embeddings or the KV cache, and
# change no GEMM.
EXCLUDING_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore", "llm_int8_skip_modules")
COMMON_KEYS = f"{' '.join(EXCLUDING_KEYS)} quant_method producer provider meta kv_cache_scheme kv_cache_quant_algo"
_SCOPE_KEYS = ("modules_in_block_to_quantize", "block_name_to_quantize", "to_quant_block_names", "quant_block_list")
_INTEGER_KEYS = f"""{COMMON_KEYS} {" ".join(_SCOPE_KEYS)} bits w_bit group_size q_group_size sym zero_point desc_act
    static_groups lm_head dynamic extra_config data_type act_bits checkpoint_format format version pack_dtype
    is_marlin_format method packing_format damp_percent damp_auto_increment true_sequential act_group_aware mse
    hyb_act dataset tokenizer batch_size pad_token_id model_seqlen max_input_length cache_block_outputs backend
    module_name_preceding_first_block model_name_or_path model_file_base_name use_cuda_fp16 use_exllama disable_exllama
    exllama_config do_fuse fuse_max_seq_len modules_to_fuse autoround_version amp iters lr minmax_lr nsamples seqlen
    train_bs gradient_accumulate_steps low_gpu_mem_usage scale_dtype enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input enable_alg_ext act_data_type act_group_size act_sym act_dynamic static_kv_dtype
    static_kv_granularity static_attention_dtype static_attention_granularity"""
_MODELOPT_KEYS = f"""{COMMON_KEYS} quant_algo quantized_layers group_size has_zero_point pre_quant_scale config_groups
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"""
_TENSOR_KEYS = """num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype
    observer observer_kwargs"""
_FP8_KEYS = """fmt activation_scheme weight_block_size scale_fmt expert_dtype weight_per_tensor act_per_tensor lm_head
    dequantize modules_to_convert packed_modules_mapping"""
_BITSANDBYTES_KEYS = """load_in_4bit bnb_4bit_quant_type load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
    bnb_4bit_quant_storage bnb_4bit_use_double_quant llm_int8_threshold llm_int8_has_fp16_weight
    llm_int8_enable_fp32_cpu_offload"""
_COMPRESSED_KEYS = """config_groups sparsity_config format version quantization_status global_compression_ratio
    run_compressed dequantize"""

FORMATS = {
    "fp8": Format(_fp8, as_transformers, _FP8_KEYS),
    "fbgemm-fp8": Format(_fbgemm, as_transformers, "lm_head activation_scale_ub"),
    "gptq": Format(_gptq, as_transformers, _INTEGER_KEYS),
    "auto-round": Format(_gptq, as_transformers, _INTEGER_KEYS),
    "awq": Format(lambda settings: _gptq(settings, is_awq=True), as_awq, _INTEGER_KEYS),
    "mxfp4": Format(_mxfp4, as_transformers, "dequantize"),
    "bitsandbytes": Format(_bitsandbytes, as_transformers, _BITSANDBYTES_KEYS),
    "modelopt": Format(_modelopt, as_wildcards, _MODELOPT_KEYS),
    "compressed-tensors": Format(_compressed_tensors, None, _COMPRESSED_KEYS),
}
