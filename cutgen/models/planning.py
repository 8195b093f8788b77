"""Plans a model from its config: by cutgen's own entry for its type, or else by transformers' model of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cutgen.core.errors import Refused, quoted
from cutgen.core.options import parse_options
from cutgen.core.spellings import MAX_SIZE
from cutgen.models import architectures, inspected
from cutgen.models.config import ENCODERS, ModelConfig, has_task_head, nested_configs
from cutgen.models.layer import Layer, Plan
from cutgen.models.model import Model
from cutgen.models.parts import Parts
from cutgen.models.quantisation import Beside, Rounded, Storages, read_quantisation
from cutgen.models.rounding import SCHEMES, scheme_name
from cutgen.models.variants import Indivisible

_MOST_GPUS = 64  # the largest degree that a refusal offers
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")

Configs = Sequence[Mapping[str, Any]]  # the text model's, and then those that it is nested in


class _Description(NamedTuple):
    """Says what a model is made of. `build` adds its layers at one parallel degree."""

    build: Callable[[Parts], None]
    hidden: int
    config: ModelConfig
    source: str
    notes: list[str]
    left_to_others: list[str] | None = None


def _kind(configs: Configs) -> str:
    return str(configs[0].get("model_type") or configs[-1].get("model_type") or "").removesuffix("_text")


def _described(path: Path, configs: Configs) -> _Description:
    text, notes = configs[0], []
    if any(text.get(key) for key in _PREDICTION_LAYERS):
        notes.append("The multi-token prediction layer is left out.")
    if not (entry := architectures.entry_for(path, _kind(configs), text)):
        model = inspected.inspect_model(path, configs)
        notes = [*model.notes, *notes]
        return _Description(model.add_to, 0, ModelConfig(path, text), "transformers", notes, model.left_to_others)
    if any(key in config for config in configs for key in ENCODERS) or len(configs) > 1:
        notes.insert(0, "This is the text model. Encoders of images and sound are left out.")
    if has_task_head(configs[-1]):
        notes.append("The small task head is left out.")
    config = architectures.config_for(entry, path, configs)
    return _Description(partial(entry.build, config), config.size("hidden_size"), config, "cutgen", notes)


def _serving_dtype(path: Path, configs: Configs, notes: list[str]) -> str:
    stored = next((config[key] for config in configs for key in ("dtype", "torch_dtype") if config.get(key)), None)
    try:
        dtype = parse_options({"dtype": stored}).get("dtype")
    except Refused:
        raise Refused(f"{path} has the type {quoted(stored)}, which cutgen does not know. Give --dtype.") from None
    if dtype in ("bf16", "fp16"):
        return str(dtype)
    said = f"says {stored}" if dtype else "names no type"
    notes.append(f"The config {said}; this plan is for bf16, in which such models are served. --dtype changes that.")
    return "bf16"


def _split(model: Model, layers_at: Callable[[int, int], list[Layer]]) -> list[Layer]:
    """Returns one GPU's layers, or refuses the model's degrees and names those that work."""
    name, tp, ep = model.name, model.tp, model.ep

    def runs_at(tp: int, ep: int) -> bool:
        try:
            layers_at(tp, ep)
        except Indivisible:
            return False
        return True

    if ep > 1 and not any(layer.is_grouped for layer in layers_at(1, 1)):
        raise Refused(f"--ep spreads experts over GPUs, and {name} has none. Drop it.")
    if ep > 1 and ep % tp:
        raise Refused(
            f"--ep {ep} would leave some of the {tp} GPUs of --tp {tp} with parts of experts. "
            f"Give --ep {tp}, or a multiple of it."
        )
    try:
        return layers_at(tp, ep)
    except Indivisible as error:
        degrees = range(1, _MOST_GPUS + 1)
        if ep == 1:
            flags, where, possible = f"--tp {tp}", "at", [own for own in degrees if runs_at(own, 1)]
        elif tp == 1:
            flags, where, possible = f"--ep {ep}", "at", [own for own in degrees if runs_at(1, own)]
        else:
            flags, where = f"--tp {tp} --ep {ep}", "with both at"
            possible = [own for own in degrees if runs_at(own, own)]
        fix = f"It can {where} {', '.join(map(str, possible))}."
        if ep == 1 and runs_at(tp, tp):
            fix += f" It can also at --tp {tp} --ep {tp}, which gives each GPU whole experts."
        raise Refused(f"{name} cannot run at {flags}: {error}. {fix}") from None


def plan_model(model: Model, path: Path, beside: Beside = lambda _: None) -> Plan:
    """Returns a model's plan. `path` is where its config was read, for messages."""
    configs = nested_configs(model.config)
    build, hidden, config, source, notes, left_to_others = _described(path, configs)
    quantisation = None if model.dtype else read_quantisation(path, configs, beside)
    dtype = model.dtype or _serving_dtype(path, configs, notes)
    storages: Storages | None = quantisation
    if quantisation:
        model = replace(model, config={**model.config, "quantization_config": quantisation.settings})
    if model.quantise:
        if quantisation:
            raise Refused(f"{model.name} is quantised already, and --quantise rounds a 16-bit model. Drop it.")
        storages = Rounded(SCHEMES[scheme_name(model.quantise)].weights)

    def layers_at(tp: int, ep: int) -> list[Layer]:
        build(parts := Parts(tp, dtype, hidden, storages, ep))
        promise = {"batch_invariant": True} if model.batch_invariant else {}
        return [replace(layer, options=layer.options | promise) for layer in parts.layers]

    layers = _split(model, layers_at)
    for layer in layers:
        if not all(0 < size <= MAX_SIZE for size in (layer.n, layer.k)):
            raise Refused(f"{path} makes {layer.name} {layer.n}x{layer.k}, which no kernel can run. Check its sizes.")
    if quantisation:
        notes += quantisation.notes
        if not any(layer.quantised or layer.is_sparse for layer in layers):
            notes.append("The quantisation settings apply to none of these layers.")
    return Plan(model.name, _kind(configs), model.tp, layers, notes, model, config, source, left_to_others)


def plan_for_step(model: Model, path: Path) -> Plan:
    """Returns as much of a plan as a step reads. A type with no entry has no step, so transformers is not asked."""
    configs = nested_configs(model.config)
    if _kind(configs) in architectures.ARCHITECTURES:
        return plan_model(model, path)
    return Plan(model.name, _kind(configs), model.tp, [], [], model, ModelConfig(path, configs[0]), "transformers")
