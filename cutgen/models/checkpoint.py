"""Finds a checkpoint's tensors by the names that a text-only model gives them, wherever and however it keeps them."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from cutgen.core.errors import Refused, quoted
from cutgen.models.config import ModelConfig, read_json
from cutgen.models.safetensors import entries_of

_INDEX = "model.safetensors.index.json"
_EMBEDDING = "embed_tokens.weight"
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(w[123]|gate_proj|up_proj|down_proj)\.weight(.*)")
_SLICE = re.compile(r"(.*\.experts\.(gate_up|down)_proj)\.(\d+)\.(\w+)")
_SLICED = {"weight": "", "bias": "_bias", "weight_packed": "_blocks", "weight_scale": "_scales"}  # gpt-oss's suffixes
_HALVES = {"w1": 0, "gate_proj": 0, "w3": 1, "up_proj": 1}
_FUSED_TENSORS = 4  # that one layer's experts share: a weight, its scales and its bias


class Checkpoint:
    """Maps each tensor's stored name to a function that reads it. `title` names the checkpoint in messages."""

    def __init__(self, title: str, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self.title, self._readers = title, readers
        roots = [name.removesuffix(_EMBEDDING) for name in readers if name.endswith(_EMBEDDING)]
        self._root = min(roots, key=lambda root: (root != "model.", "language" not in root, root), default="model.")
        self._outer = self._root.removesuffix("model.")  # where a multimodal model may keep its head
        self._fused = lru_cache(_FUSED_TENSORS)(lambda name: self._readers[name]())

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Opens a model's safetensors, which are those that its index lists if it has one."""
        paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("[!.]*.safetensors"))
        if (folder / _INDEX).exists() and not (folder / "model.safetensors").exists():
            listed = ModelConfig(folder / _INDEX, read_json(folder / _INDEX)).section("weight_map").values.values()
            paths = [folder / name for name in sorted(set(map(str, listed)))]
        elif (folder / "model.safetensors").exists():
            paths = [folder / "model.safetensors"]
        if not paths:
            raise Refused(
                f"{folder} has no safetensors files. Give a model's folder with its weights; "
                "transformers' save_pretrained turns a .bin checkpoint into safetensors."
            )
        return cls(str(folder), {name: own.read for path in paths for name, own in entries_of(path)[0].items()})

    def _stored_name(self, name: str) -> str | None:
        own = self._root + name.removeprefix("model.") if name.startswith("model.") else self._outer + name
        spellings = own, own.replace("block_sparse_moe", "mlp"), name
        return next((spelling for spelling in spellings if spelling in self._readers), None)

    def _of_expert(self, fused: str, index: int) -> np.ndarray:
        if (whole := self._fused(fused)).ndim < 2 or index >= len(whole):
            raise Refused(f"in {self.title}, {fused} has shape {whole.shape}, with nothing for expert {index}.")
        own: np.ndarray = whole[index]
        return own

    def _slice(self, stored: str, index: int, part: str, is_gated: bool) -> np.ndarray:
        """Returns an expert's part of one of gpt-oss's tensors, with a row for each output, and gate above up."""
        own = self._of_expert(stored, index)
        own = own.T if part == "weight" else own.reshape(len(own), -1) if part == "weight_packed" else own
        return np.concatenate([own[::2], own[1::2]]) if is_gated else own

    def _reader(self, name: str) -> Callable[[], np.ndarray] | None:
        if stored := self._stored_name(name):
            return self._readers[stored]
        if sliced := _SLICE.fullmatch(name):
            owner, kind, index, part = sliced.groups()
            stored = self._stored_name(owner + _SLICED[part]) if part in _SLICED else None
            return partial(self._slice, stored, int(index), part, kind == "gate_up") if stored else None
        # transformers 5 keeps all of a layer's experts in two tensors, with gate above up.
        if not (expert := _EXPERT.fullmatch(name)):
            return None
        owner, index, part, suffix = expert.groups()
        if not (fused := self._stored_name(f"{owner}.{'gate_up' if part in _HALVES else 'down'}_proj{suffix}")):
            return None

        def read() -> np.ndarray:
            own = self._of_expert(fused, int(index))
            is_shared = own.size == 1  # one scale for both halves
            return np.array_split(own, 2)[_HALVES[part]] if part in _HALVES and not is_shared else own

        return read

    def is_half(self, name: str) -> bool:
        """Returns whether a tensor is gate's or up's half of one that holds both."""
        expert = _EXPERT.fullmatch(name)
        return bool(expert and expert[3] in _HALVES and not self._stored_name(name))

    def first_of(self, *names: str) -> str | None:
        """Returns the first of these tensors that the checkpoint has."""
        return next((name for name in names if self._reader(name)), None)

    def require(self, *names: str) -> str:
        if not (name := self.first_of(*names)):
            raise Refused(
                f"{self.title} has no tensor {quoted(names[0])}, which its config implies. "
                "Check that the download is whole, and that the config belongs to these weights."
            )
        return name

    def read(self, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
        """Returns a tensor, and refuses one that has none of the shapes given."""
        reader = self._reader(self.require(name))
        assert reader
        array = reader()
        if shapes and array.shape not in shapes:
            raise Refused(
                f"in {self.title}, {name} has shape {array.shape}, and its config implies {shapes[0]}. "
                "Check that the config belongs to these weights."
            )
        return array


def eos_token_ids(*configs: Mapping[str, object]) -> list[int]:
    """Returns the tokens that end a text, from the first config that names any."""
    for config in configs:
        given = config.get("eos_token_id")
        if ids := [own for own in (given if isinstance(given, list) else [given]) if type(own) is int]:
            return ids
    return []
