"""Reads a checkpoint's quantisation settings: how weights are stored, and which modules are left out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutgen.errors import Refused, quoted
from cutgen.models.config import SIDECARS, read_json
from cutgen.models.layer import Weights

_EXCLUDING_KEYS = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore", "llm_int8_skip_modules")
_FIX = "--dtype bf16 plans the model unquantised."


@dataclass(frozen=True)
class Quantisation:
    weights: Weights
    excluded: tuple[re.Pattern[str], ...]
    includes_head: bool
    only_experts: bool = False

    def leaves_out(self, module: str) -> bool:
        spellings = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
        return any(pattern.match(spelling) for pattern in self.excluded for spelling in spellings)


def _pattern(written: str) -> re.Pattern[str]:
    """A regular expression after `re:`; otherwise whole parts of a module's dotted name, with wildcards."""
    if written.startswith("re:"):
        return re.compile(written[3:])
    parts = ".*".join(map(re.escape, re.split(r"\*+", written.strip("."))))
    return re.compile(rf"(.*\.)?{parts}($|\.)")


def _grouped(b_dtype: str, group: Any, dtype: str | None = None) -> Weights:
    if group is None or int(group) <= 0:
        return Weights(b_dtype, "one for each column", dtype)
    return Weights(b_dtype, f"groups of {int(group)}", dtype, (1, int(group)))


def _blocked(b_dtype: str, block: Any) -> Weights:
    n, k = map(int, block)
    if min(n, k) < 1:
        raise ValueError(f"a block of {n}x{k}")
    return Weights(b_dtype, f"{n}x{k} blocks", b_dtype, (n, k))


def _modelopt(settings: Mapping[str, Any]) -> Weights | None:
    group = settings.get("group_size")
    known = {
        "NONE": None,  # only the KV cache is quantised
        "FP8": Weights("e4m3", "one for the tensor", "e4m3"),
        "FP8_PER_CHANNEL_PER_TOKEN": _grouped("e4m3", None, "e4m3"),
        "FP8_PB_WO": _blocked("e4m3", (128, 128)),
        "NVFP4": _grouped("nvfp4", group or 16, "nvfp4"),
        "W4A16_AWQ": _grouped("int4", group or 128),
        "W4A8_AWQ": _grouped("int4", group or 128, "e4m3"),
        "W8A8_SQ_PER_CHANNEL": _grouped("int8", None, "int8"),
    }
    return known[str(settings["quant_algo"]).upper()]


def _compressed_tensors(settings: Mapping[str, Any]) -> Weights | None:
    def name(scheme: Mapping[str, Any] | None) -> str | None:
        if not scheme:
            return None
        floats = {8: "e4m3", 4: "nvfp4" if scheme.get("group_size") == 16 else "mxfp4"}
        return floats[scheme["num_bits"]] if scheme.get("type") == "float" else f"int{int(scheme['num_bits'])}"

    found = set()
    for group in (settings.get("config_groups") or {}).values():
        weights, dtype = group["weights"], name(group.get("input_activations"))
        if (b_dtype := name(weights)) is None:
            continue
        if group.get("targets", ["Linear"]) != ["Linear"]:
            raise ValueError(f"the targets {quoted(group['targets'])}")
        if weights.get("strategy") == "block":
            found.add(_blocked(b_dtype, weights["block_structure"]))
        elif weights.get("strategy") == "tensor":
            found.add(Weights(b_dtype, "one for the tensor", dtype))
        else:
            found.add(_grouped(b_dtype, weights.get("group_size"), dtype))
    if len(found) > 1:
        raise ValueError("several schemes at once")
    return next(iter(found), None)


def _weights(method: str, settings: Mapping[str, Any]) -> Weights | None:
    if method == "fp8":
        dtype, block = {"e4m3": "e4m3", "e5m2": "e5m2"}[settings.get("fmt", "e4m3")], settings.get("weight_block_size")
        return _blocked(dtype, block) if block else Weights(dtype, "one for the tensor", dtype)
    if method == "fbgemm_fp8":
        return _grouped("e4m3", None, "e4m3")
    if method in ("gptq", "awq"):
        bits, group = settings.get("bits", settings.get("w_bit", 4)), settings.get("q_group_size", 128)
        return _grouped(f"int{int(bits)}", settings.get("group_size", group))
    if method == "mxfp4":
        return Weights("mxfp4", "groups of 32")  # engines pad its shards
    if method == "bitsandbytes":
        if settings.get("load_in_4bit"):
            return Weights({"nf4": "nf4", "fp4": "fp4"}[settings.get("bnb_4bit_quant_type", "fp4")], "groups of 64")
        return _grouped("int8", None, "int8")
    if method.startswith("modelopt"):
        return _modelopt(settings)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    raise ValueError(f"the method {quoted(method)}")


def _settings(path: Path, configs: list[Mapping[str, Any]]) -> tuple[Path, Any, str]:
    """Where they are, what they are, and the method that their place implies."""
    for config in configs:
        if settings := config.get("quantization_config") or config.get("compression_config"):
            return path, settings, ""
    for name, method in zip(SIDECARS, ("modelopt", "gptq", "awq"), strict=True):
        if (sidecar := path.with_name(name)).is_file():
            return sidecar, read_json(sidecar), method
    return path, None, ""


def read_quantisation(path: Path, configs: list[Mapping[str, Any]]) -> Quantisation | None:
    """`configs` are the objects in the config.json at `path` that may hold the settings."""
    where, settings, method = _settings(path, configs)
    if settings is None:
        return None
    try:
        settings = {**settings, **settings.get("quantization", {})}
        implied = "modelopt" if "quant_algo" in settings else method
        method = str(settings.get("quant_method") or implied).lower().replace("compressed_", "compressed-")
        if (weights := _weights(method, settings)) is None:
            return None
        listed = (settings.get(key) or [] for key in _EXCLUDING_KEYS)
        excluded = tuple(_pattern(item) for items in listed for item in ([items] if isinstance(items, str) else items))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, re.error) as error:
        raise Refused(f"{where} has quantisation settings that cutgen does not know: {error}. {_FIX}") from None
    # These two list all that they leave out. The others skip the head unless told.
    includes_head = method.startswith(("modelopt", "compressed")) or settings.get("lm_head") is True
    return Quantisation(weights, excluded, includes_head, only_experts=method == "mxfp4")
