"""Finds a checkpoint's quantisation settings, and tells from them how each of its modules is stored."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from cutgen.core.errors import Refused, quoted
from cutgen.models.config import ModelConfig, read_json
from cutgen.models.formats import COMMON_KEYS, EXCLUDING_KEYS, FORMATS, linear_targets
from cutgen.models.patterns import Patterns
from cutgen.models.schemes import Weights

# Gives the path of the file of that name beside the config.json, or None if the model has no such file.
Beside = Callable[[str], Path | None]

HOLDERS = ("quantization_config", "compression_config", "quantization")
_SIDECARS = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_TELLING_KEYS = {"quant_algo": "modelopt", **dict.fromkeys(("config_groups", "sparsity_config"), "compressed-tensors")}
_SPARSITY_KEYS = "sparsity_structure targets ignore format global_sparsity registry_requires_subclass"
_NAMES_MERGED = re.compile(r"qkv_proj|gate_up_proj|experts\W+down_proj")
TEXT_MODELS = ("thinker.model", "model.language_model", "language_model.model")  # within a multimodal model


class Storage(NamedTuple):
    """Says how one module's weight is stored. The default is dense, in 16 bits."""

    weights: Weights | None = None
    is_sparse: bool = False  # at most two of every four are not zero


class Storages(Protocol):
    def storage_of(self, module: str, is_router: bool = False) -> Storage: ...


@dataclass(frozen=True)
class Rounded:
    """Stores a 16-bit model's blocks in one scheme, as --quantise does. Routers and the head keep their 16 bits."""

    weights: Weights

    def storage_of(self, module: str, is_router: bool = False) -> Storage:
        return Storage(self.weights) if re.search(r"\.\d+\.", module) and not is_router else Storage()


def _merged_name(module: str) -> str:
    """Returns the name of the weight that engines merge a module into, by which some checkpoints exclude it."""
    module = re.sub(r"(?<=experts\.)\d+\.", "", module)
    return re.sub(r"\b(gate|up)_proj$", "gate_up_proj", re.sub(r"\b[qkv]_proj$", "qkv_proj", module))


class Quantisation:
    """Reads a checkpoint's settings. `implied` is their method, if neither quant_method nor another key names it."""

    def __init__(self, settings: ModelConfig, implied: str) -> None:
        implied = next((method for key, method in _TELLING_KEYS.items() if key in settings.values), implied)
        if not (written := settings.values.get("quant_method") or implied):
            raise settings.wrong("quant_method", "given")
        method = re.sub("^intel/|(?<=^modelopt).*", "", str(written).lower().replace("_", "-"))
        if not (own := FORMATS.get(method)):
            raise Refused(f"cutgen does not know the method {quoted(written)}. It reads {', '.join(FORMATS)}.")
        settings.check_keys(f"{COMMON_KEYS} {own.keys}")
        self.settings = {**settings.values, "quant_method": written}
        self._weights_of = own.read(settings)
        excluded = [name for key in EXCLUDING_KEYS for name in settings.names(key)]
        self._is_excluded = Patterns(excluded, own.rule).match if own.rule else linear_targets(excluded)
        merged = list(filter(_NAMES_MERGED.search, excluded))
        self._merged = Patterns(merged, own.rule) if merged else None
        self._stored: dict[str, Storage] = {}
        self.notes: list[str] = []
        self._read_sparsity(settings.section("sparsity_config"))
        self._read_spelling(json.dumps(settings.values).replace("\\", ""))

    def _read_sparsity(self, sparsity: ModelConfig) -> None:
        sparsity.check_keys(_SPARSITY_KEYS)
        structure, targets = sparsity.values.get("sparsity_structure") or "unstructured", sparsity.names("targets")
        if sparsity.values and structure != "2:4":
            self.notes.append(f"The weights' sparsity is {quoted(structure)}, and not 2:4, so they are planned dense.")
        self._is_pruned = linear_targets((targets or ["Linear"]) if structure == "2:4" else [])
        self._is_kept_dense = linear_targets(sparsity.names("ignore") or ([] if targets else ["lm_head"]))

    def _read_spelling(self, text: str) -> None:
        """Finds from the patterns where a multimodal model keeps its text model, which varies with transformers."""
        usual = "model.language_model" if "language_model" in text and "model.layers" not in text else "model"
        usual = "model.language_model" if "language_model.layers" in text else usual
        self._root = next((root for root in TEXT_MODELS if root in text), usual)
        self._head = next((head for head in ("thinker.lm_head", "language_model.lm_head") if head in text), "lm_head")
        self._spelled_out = set(re.findall(r'[":^]([\w.]+)(?=\$?")', text))

    def storage_of(self, module: str, is_router: bool = False) -> Storage:
        """Returns how a module is stored, given its name in a text-only model.

        Engines keep a router in 16 bits, so only a setting that spells out its name applies to one.
        """
        if module not in self._stored:
            name = self._root + module[len("model") :] if module.startswith("model.") else module
            name = self._head if module == "lm_head" else name
            is_plain_router = is_router and name not in self._spelled_out
            is_excluded = is_plain_router or bool(self._is_excluded(name))
            is_excluded = is_excluded or bool(self._merged and self._merged.match(_merged_name(name)))
            is_sparse = not is_router and bool(self._is_pruned(name)) and not self._is_kept_dense(name)
            self._stored[module] = Storage(None if is_excluded else self._weights_of(name), is_sparse)
        return self._stored[module]


def _settings(path: Path, configs: Sequence[Mapping[str, object]], beside: Beside) -> tuple[ModelConfig, str] | None:
    """Returns the settings, and the method that their file implies."""
    for config in configs:
        if key := next((key for key in HOLDERS if config.get(key)), None):
            return ModelConfig(path, config).section(key), ""
    for name, method in _SIDECARS.items():
        if sidecar := beside(name):
            return ModelConfig(sidecar, read_json(sidecar)), method
    return None


def read_quantisation(path: Path, configs: Sequence[Mapping[str, object]], beside: Beside) -> Quantisation | None:
    """Returns the model's quantisation, if any. `configs` are the objects in its config.json that may hold it."""
    try:
        if not (located := _settings(path, configs, beside)):
            return None
        settings, implied = located
        outer = {key: value for key, value in settings.values.items() if key != "quantization"}
        return Quantisation(ModelConfig(settings.path, {**outer, **settings.section("quantization").values}), implied)
    except Refused as error:
        raise Refused(
            f"cannot plan the quantisation settings: {error} --dtype bf16 plans the model unquantised."
        ) from None
