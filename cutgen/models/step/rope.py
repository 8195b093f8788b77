"""Works out RoPE's frequencies from a config, for each kind of scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cutgen.core.errors import Refused, quoted
from cutgen.models.config import ModelConfig

_KEYS = """rope_type type rope_theta partial_rotary_factor factor original_max_position_embeddings
    max_position_embeddings low_freq_factor high_freq_factor attention_factor beta_fast beta_slow mscale mscale_all_dim
    truncate short_factor long_factor mrope_section mrope_interleaved interleaved finetuned"""


@dataclass(frozen=True)
class Rope:
    """A sequence of more than `long_after` tokens turns by `long`, and any other by `short`."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    magnitude: float = 1.0  # of the cosines and sines
    long_after: int | None = None
    score_factor: float = 1.0  # YaRN's, which only latent attention applies

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.short)


def _fixed(frequencies: np.ndarray, magnitude: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.tolist()), tuple(frequencies.tolist()), magnitude)


def _required(settings: ModelConfig, key: str) -> float:
    if (value := settings.number(key)) is None:
        raise settings.wrong(key, "given")
    return value


def _stretch(settings: ModelConfig) -> tuple[int, float]:
    """Returns the context that the model was trained on, and how many times longer the scaled one is."""
    trained = settings.size("original_max_position_embeddings", least=2)
    return trained, settings.number("factor") or settings.size("max_position_embeddings") / trained


def _blend(plain: np.ndarray, factor: float, slowed_share: np.ndarray) -> np.ndarray:
    return np.asarray(plain * (1 + np.clip(slowed_share, 0, 1) * (1 / factor - 1)))


def _llama3(plain: np.ndarray, settings: ModelConfig) -> Rope:
    """Slows the frequencies that turn few times in the trained context, and blends up to those that turn often."""
    (trained, factor), few, many = (
        _stretch(settings),
        *(_required(settings, f"{end}_freq_factor") for end in ("low", "high")),
    )
    turns = trained * plain / (2 * math.pi)
    return _fixed(_blend(plain, factor, (many - turns) / (many - few) if many > few else 1.0 * (turns < few)))


def _yarn(plain: np.ndarray, settings: ModelConfig) -> Rope:
    """Blends as Llama 3 does, but linearly in the angle's index."""
    (trained, factor), angles = _stretch(settings), len(plain)
    first, last = (
        angles * math.log(trained / (2 * math.pi * turns)) / math.log(_required(settings, "rope_theta"))
        for turns in (settings.number("beta_fast") or 32, settings.number("beta_slow") or 1)
    )
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * angles - 1)

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    own, of_all = (settings.values.get(key) and settings.number(key) for key in ("mscale", "mscale_all_dim"))
    magnitude = settings.number("attention_factor") or (growth(own) / growth(of_all) if own and of_all else growth(1))
    rope = _fixed(_blend(plain, factor, (np.arange(angles) - first) / (last - first or 1e-3)), magnitude)
    return replace(rope, score_factor=growth(of_all or 0) ** 2)


def _longrope(plain: np.ndarray, settings: ModelConfig) -> Rope:
    def divided_by(key: str) -> tuple[float, ...]:
        factors = settings.values.get(key)
        is_sound = isinstance(factors, list) and all(type(own) in (int, float) and own > 0 for own in factors)
        if not is_sound or len(settings.values[key]) != len(plain):
            raise settings.wrong(key, f"a list of {len(plain)} positive numbers")
        return tuple((plain / np.array(factors)).tolist())

    trained, factor = _stretch(settings)
    magnitude = settings.number("attention_factor") or math.sqrt(1 + math.log(max(factor, 1), trained))
    return Rope(divided_by("short_factor"), divided_by("long_factor"), magnitude, trained)


# On text alone, multimodal RoPE gives all its sections one position, and so is the plain kind.
_SCALINGS: dict[str, Callable[[np.ndarray, ModelConfig], Rope]] = {
    **dict.fromkeys(("default", "mrope"), lambda plain, _: _fixed(plain)),
    "linear": lambda plain, settings: _fixed(plain / _required(settings, "factor")),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def rope_of(config: ModelConfig, head_dim: int, layer_type: str) -> Rope:
    """Returns the RoPE of one type of layer, from the keys of either transformers 4 or 5."""
    values, is_local = config.values, layer_type == "sliding_attention" and "_local_rope" in config.values
    newer, scaling = config.section("rope_parameters"), config.section("rope_scaling").values
    own = newer.section(layer_type).values if layer_type in newer.values else newer.values
    own = own or config.section("_default_rope").values
    given = {key: value for key, value in (own if is_local else scaling or own).items() if value is not None}
    ModelConfig(config.path, given).check_keys(_KEYS)
    longest = values.get("max_position_embeddings")
    implied = {"rope_theta": values["rope_local_base_freq" if is_local else "rope_theta"]}
    implied |= {"max_position_embeddings": longest, "original_max_position_embeddings": longest}
    implied["partial_rotary_factor"] = values.get("partial_rotary_factor")
    trained = {key: values[key] for key in ["original_max_position_embeddings"] if values.get(key)}
    settings = ModelConfig(config.path, implied | given | trained)

    kind = str(given.get("rope_type", given.get("type", "default")))
    if config.flag("_phi_rope") and kind in ("su", "yarn"):  # its first configs' names for longrope
        kind = "longrope"
    if kind not in _SCALINGS:
        raise Refused(f"its RoPE scaling is {quoted(kind)}, and the step has {', '.join(_SCALINGS)}.")
    width = int(head_dim * (settings.number("partial_rotary_factor") or 1))
    if width != head_dim and not (config.flag("_phi_rope") and 0 < width < head_dim and width % 2 == 0):
        raise Refused(f"its partial_rotary_factor turns {width} of {head_dim} columns, which its model type cannot.")
    if (theta := _required(settings, "rope_theta")) <= 1:
        raise settings.wrong("rope_theta", "above 1")
    return _SCALINGS[kind](theta ** -(np.arange(0, width, 2) / width), settings)
