"""Builds transformers' own model of a config on the meta device, where its weights take no memory."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import constants

from cutgen.core.errors import Refused, quoted
from cutgen.models.config import ENCODERS, NESTS, has_task_head
from cutgen.models.quantisation import HOLDERS

# These could fetch or run code from elsewhere, or they say how weights are stored, which cutgen reads itself.
_WITHHELD = {"auto_map", "trust_remote_code", "custom_pipelines", "dtype", "torch_dtype", *HOLDERS}
_GENERATORS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
_WRAPPERS = ("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ")


class Built(NamedTuple):
    """`modules` are those of the model that are planned, by name."""

    model: torch.nn.Module
    modules: dict[str, torch.nn.Module]
    notes: list[str]
    left_out: list[str]


@contextmanager
def quiet_and_offline() -> Iterator[None]:
    """Keeps a model's constructor from printing advice, and from fetching backbones or kernels."""
    was_offline, was_disabled = constants.HF_HUB_OFFLINE, logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.no_grad():
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.disable(was_disabled)


def _plain(value: Any) -> Any:
    """Returns a copy of a config's JSON, without the keys that transformers must not act on."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # transformers writes an infinity so
        return float(value["__float__"])
    return {key: _plain(own) for key, own in value.items() if not (key in _WITHHELD or "_implementation" in key)}


def _parsed(configs: Sequence[Mapping[str, Any]]) -> Any:
    """Returns the outermost of the configs whose type transformers knows, as its own class."""
    for config in reversed(configs):
        if isinstance(kind := config.get("model_type"), str) and kind in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[kind].from_dict(_plain(config))
    kind = next(config["model_type"] for config in configs if config.get("model_type"))
    remote = " cutgen never runs a model's remote code." if "auto_map" in configs[-1] else ""
    raise Refused(
        f"cutgen does not know model_type {quoted(kind)}, and nor does transformers {transformers.__version__}."
        f"{remote} A later transformers may know it."
    )


def _auto_class(config: Any, tasks: Sequence[str]) -> Any:
    """Returns transformers' class for the first of these tasks that has one. The task "" is the bare model."""
    for task in tasks:
        mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING")
        if type(config) in mapping:
            kinds = mapping[type(config)]
            kind = kinds[0] if isinstance(kinds, tuple) else kinds
            if kind.config_class not in config.sub_configs.values():  # which would be only a part of the model
                return kind
    return None


def _named_class(config: Any) -> Any:
    """Returns the class that the config names, if transformers has it for this type of config."""
    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
        if is_model and getattr(kind, "config_class", None) is type(config):
            return kind
    return None


def _usual_class(config: Any) -> Any:
    is_encoder = _auto_class(config, ["MASKED_LM"]) and not config.is_encoder_decoder
    generators = _GENERATORS[1:] if config.is_encoder_decoder else _GENERATORS
    return _auto_class(config, [""] if is_encoder else [*generators, *_WRAPPERS, ""])


def _nested(config: Any) -> list[Any]:
    """Returns the text model's config, and then each that it is nested in. Parsing may nest what a file has flat."""
    configs = [config]
    for key in NESTS:
        if isinstance(inner := getattr(configs[0], key, None), transformers.PreTrainedConfig):
            configs.insert(0, inner)
    return configs


def _check_sizes(written: Mapping[str, Any], text: Any) -> None:
    """Refuses a wrapper whose text model has the default sizes, because the file has its own in another place."""
    for key in ("hidden_size", "num_attention_heads"):
        if (own := written.get(key)) and own != (read := vars(text).get(key, own)):
            raise Refused(f"its {key} is {quoted(own)}, but transformers reads {read}, so it is not in that format.")


def _inside(model: torch.nn.Module, configs: Sequence[object]) -> set[torch.nn.Module]:
    """Returns the modules that were built from any of these configs, and those within them."""
    roots = (own for own in model.modules() if any(getattr(own, "config", model) is config for config in configs))
    return {module for root in roots if root is not model for module in root.modules()}


def _smallest_model(nested: Sequence[Any], named: Any, is_bare: bool) -> tuple[Any, Any]:
    """Returns the class and config of the innermost model that transformers can build, around the text model."""
    *inner, outer = nested
    for config in inner:
        if kind := _auto_class(config, [""] if is_bare else [*reversed(_GENERATORS), *_WRAPPERS]):
            return kind, config
    if not (kind := named or _usual_class(outer)):
        raise Refused(f"transformers has no usual model for {quoted(outer.model_type)}, and the config names none.")
    return kind, outer


def _text_modules(model: torch.nn.Module, config: Any, text: Any) -> set[torch.nn.Module]:
    """Returns the modules of the text model, or all of a model that has none."""
    if text is not config and (within := _inside(model, [text])):
        return within | {model.get_output_embeddings()}
    encoders = [own for key in ENCODERS if (own := getattr(config, key, None)) and hasattr(text, "vocab_size")]
    return set(model.modules()) - _inside(model, encoders)


def build(configs: Sequence[Mapping[str, Any]]) -> Built:
    """Builds a model. Of a multimodal one, only the text model is kept."""
    nested = _nested(outer := _parsed(configs))
    if len(nested) > 1:
        _check_sizes(configs[0], nested[0])
    named = _named_class(outer)
    kind, config = _smallest_model(nested, named, not named.can_generate() if named else has_task_head(configs[-1]))
    with torch.device("meta"):
        model = kind._from_config(
            config, dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
        )
    kept = _text_modules(model, config, nested[0])
    notes, left_out = [f"This plan was read from {kind.__name__} in transformers {transformers.__version__}."], []
    if outer.architectures and not named:
        notes.append(f"The config names {quoted(outer.architectures[0])}, which transformers does not have for it.")
    if "auto_map" in configs[-1]:
        notes.append("The model's remote code was not run, and may differ from transformers'.")
    if config is not outer or len(configs) > len(nested) or not kept.issuperset(model.modules()):
        notes.append("This is the text model.")
        left_out.append("the encoders of images and sound, and all else outside the text model")
    return Built(model, {name: own for name, own in model.named_modules() if own in kept}, notes, left_out)
