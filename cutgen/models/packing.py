"""Merges, shards and packs a checkpoint's tensors into a step's weights, one layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from cutgen.core import arrays
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.files import Folder
from cutgen.families.shared_memory import ceil_div
from cutgen.models import hub, located, packed
from cutgen.models.checkpoint import Checkpoint, eos_token_ids
from cutgen.models.config import read_json
from cutgen.models.layer import Plan, Section
from cutgen.models.modules import ALL_OF_K, WEIGHT_NAMES, Module, Reader, Shard, Tiled, floats, naming, reader_for
from cutgen.models.safetensors import entries_of, header_for
from cutgen.models.step.decoder import EMBEDDING
from cutgen.models.step.graph import Absorbed, Computed, Copied, Linear, Step
from cutgen.models.step.linears import origin_of

Shards = tuple[str, list[np.ndarray]]  # a weight's name, and its array on each GPU

_HEAD, _STORED_EMBEDDING = "lm_head", f"model.{EMBEDDING}"
_COMPARED_ROWS = 4096


def folder_of(source: str) -> Path:
    """Returns the folder that holds a model's weights, which for a Hugging Face name are downloaded."""
    path, is_fetched = located(source)
    return hub.fetch_weights(source, path) if is_fetched else path if path.is_dir() else path.parent


def eos_in(folder: Path, plan: Plan) -> list[int]:
    assert plan.model and plan.config
    path = folder / "generation_config.json"
    return eos_token_ids(read_json(path) if path.exists() else {}, plan.model.config, plan.config.values)


def _shard(tiled: Tiled, section: Section, share: int, k_range: range) -> np.ndarray:
    """Returns the rows of a section that make up this share of it, with zeros for any rows or K past its end."""
    (height, width), own = tiled.block, section.own_rows
    start = share * own
    first, end = section.first + min(start, section.rows), section.first + min(start + own, section.rows)
    left, shape = k_range.start // width, (ceil_div(own, height), ceil_div(len(k_range), width))
    part = tiled.array[first // height : ceil_div(end, height), left : left + shape[1]]
    if part.shape[:2] == shape:
        return part
    padded = np.zeros(shape + part.shape[2:], part.dtype)
    padded[: len(part), : part.shape[1]] = part
    return padded


class Packer:
    """Yields a step's weights from a checkpoint. It refuses at once one that lacks a layer's tensor."""

    def __init__(self, plan: Plan, step: Step, checkpoint: Checkpoint) -> None:
        self._step, self._checkpoint, self._tp = step, checkpoint, plan.tp
        self._settings = step.model.config.get("quantization_config")
        self._is_tied = step.dimensions.is_tied
        for source in step.sources:
            if isinstance(source, Copied) and source.default is None:
                checkpoint.require(*source.tensors)
            elif isinstance(source, Linear | Absorbed):
                for module in self._every_module(source):
                    checkpoint.require(*(f"{module}.{name}" for name in WEIGHT_NAMES))

    def _modules(self, linear: Linear | Absorbed, expert: int = 0) -> list[str]:
        """Returns the name of each section's module."""
        paths = [section.path for section in origin_of(linear.layer).sections]
        if linear.layer.is_grouped:  # a path with no number is that of a tensor which holds every expert
            paths = [path.replace("*", str(expert)) if "*" in path else f"{path}.{expert}" for path in paths]
        names = [linear.owner + path for path in paths]
        if names == [_HEAD] and self._is_tied and not linear.layer.quantised:
            return [_STORED_EMBEDDING.removesuffix(".weight")]
        return names

    def _every_module(self, linear: Linear | Absorbed) -> Iterator[str]:
        experts = range(linear.layer.all_experts or linear.layer.groups)
        return (module for expert in experts for module in self._modules(linear, expert))

    def _read(self, linear: Linear, reader: Reader, name: str, rows: int) -> Module:
        layer, origin, checkpoint = linear.layer, origin_of(linear.layer), self._checkpoint
        k = origin.padded_from or layer.k * self._tp if origin.splits_k else layer.k
        if k != layer.k and layer.k % (step := reader.K_MULTIPLE):
            raise Refused(f"a shard of {name} is {layer.k} deep, and 4-bit weights are cut every {step}. Change --tp.")
        module = reader.read(name, rows, k)
        if "bias" in linear.weights:
            module["bias"] = Tiled(floats(checkpoint, f"{name}.bias", reader.dtype, (rows,))[:, None], (1, ALL_OF_K))
        elif checkpoint.first_of(f"{name}.bias") and checkpoint.read(f"{name}.bias").any():  # AutoGPTQ stores zeros
            raise Refused(
                f"{checkpoint.title} has {name}.bias, and its config says that there is none. Mend the config."
            )
        return module

    def _stacked(self, linear: Linear, expert: int) -> list[Shard]:
        """Returns each GPU's arrays of a layer, or of one of its experts. A whole expert has one GPU's."""
        layer, origin, names = linear.layer, origin_of(linear.layer), self._modules(linear, expert)
        gpus = 1 if layer.all_experts else self._tp
        reader = reader_for(self._checkpoint, layer.quantised, self._step.dimensions.dtype, self._settings)
        sections = list(zip(names, origin.sections, strict=True))
        modules = {name: self._read(linear, reader, name, own.module_rows) for name, own in dict(sections).items()}

        def share(section: Section, rank: int) -> int:
            """Neighbouring GPUs have the same rows where there are too few to go round, unless those are padded."""
            is_padded = origin.padded_from and not origin.splits_k
            return rank if is_padded else rank * section.rows // gpus // section.own_rows

        def stack(part: str, rank: int) -> np.ndarray:
            k_range = range(rank * layer.k, (rank + 1) * layer.k) if origin.splits_k else range(layer.k)
            shards = [_shard(modules[name][part], own, share(own, rank), k_range) for name, own in sections]
            if layer.fused.gating == "interleaved":
                return arrays.interleaved([shard.T for shard in shards]).T
            return np.concatenate(shards) if shards[1:] else shards[0]

        with naming(self._checkpoint, " and ".join(modules)):
            stacked = ({part: stack(part, rank) for part in modules[names[0]]} for rank in range(gpus))
            return [reader.finished(shard, layer.k) for shard in stacked]

    def _input_scale(self, linear: Linear) -> np.ndarray:
        """Returns the largest of the scales of the merged modules, and of every expert, since a kernel takes one."""
        modules = self._every_module(linear)
        names = (self._checkpoint.require(f"{own}.input_scale", f"{own}.activation_scale") for own in modules)
        return np.asarray(max(self._scale(name) for name in names))

    def _scale(self, name: str) -> np.float32:
        scale = np.float32(floats(self._checkpoint, name, "fp32", (), (1,), (1, 1)).item())
        if not 0 < scale < np.inf:
            raise Refused(
                f"in {self._checkpoint.title}, {name} is {scale}, and a scale is positive. Calibrate it again."
            )
        return scale

    def _linear(self, linear: Linear) -> Iterator[Shards]:
        layer, weights = linear.layer, {part: self._step.weights[name] for part, name in linear.weights.items()}
        whole = {
            part: [np.empty(own.shape, DTYPES[own.dtype].numpy) for _ in range(self._tp)]
            for part, own in weights.items()
        }
        for expert in range(layer.all_experts or layer.groups):
            first_rank, place = divmod(expert, layer.groups)
            for rank, shard in enumerate(self._stacked(linear, expert), first_rank):
                for part, array in shard.items():
                    target = whole[part][rank][place, ...] if layer.is_grouped else whole[part][rank]
                    target[...] = array.reshape(target.shape) if target.shape else array.flat[0]
        for array in whole["bias"][1:] if linear.adds_once else ():
            array[...] = 0
        if "input_scale" in whole:
            whole["input_scale"] = [self._input_scale(linear)] * self._tp
        return ((linear.weights[part], shards) for part, shards in whole.items())

    def _absorbed(self, source: Absorbed) -> Iterator[Shards]:
        layer, (name,), dtype = source.layer, self._modules(source), self._step.dimensions.dtype
        heads, width, depth = self._step.weights[source.for_queries].shape
        rotary = width - layer.k
        reader = reader_for(self._checkpoint, layer.quantised, dtype, self._settings)
        matrix = reader.matrix(name, self._tp * layer.n, layer.k).reshape(self._tp, heads, -1, layer.k)
        for_keys, for_values = np.split(matrix, [depth - rotary], 2)
        for_queries = np.zeros((self._tp, heads, width, depth), matrix.dtype)
        for_queries[..., :-rotary, :-rotary], for_queries[..., -rotary:, -rotary:] = for_keys.mT, np.eye(rotary)
        yield source.for_queries, list(for_queries)
        yield source.for_values, list(for_values)

    def _check_tied(self, embedding: np.ndarray) -> None:
        """Refuses a head that the config ties to the embedding, and that the checkpoint stores with other values."""
        checkpoint, name = self._checkpoint, f"{_HEAD}.weight"
        if (
            self._is_tied
            and checkpoint.first_of(name)
            and (head := checkpoint.read(name, embedding.shape)).itemsize > 1
        ):
            for first in range(0, len(head), _COMPARED_ROWS):
                rows = slice(first, first + _COMPARED_ROWS)
                if head[rows].astype(embedding.dtype).tobytes() != embedding[rows].tobytes():
                    raise Refused(
                        f"in {checkpoint.title}, {name} differs from the embedding that the config ties it to. "
                        "Set tie_word_embeddings to false."
                    )

    def _single(self, source: Copied | Computed) -> np.ndarray:
        dtype, shape = self._step.weights[source.weight]
        if isinstance(source, Computed):
            return np.array(source.values, DTYPES[dtype].numpy).reshape(-1 if source.is_sharded else shape)
        name = self._checkpoint.first_of(*source.tensors)
        if source.default is not None:
            return np.asarray(self._scale(name) if name else np.float32(source.default))
        whole = (self._tp * shape[0],) if source.is_sharded else shape
        array = floats(self._checkpoint, source.tensors[0], dtype, whole)
        if source.weight == EMBEDDING:
            self._check_tied(array)
        return array

    def __iter__(self) -> Iterator[Shards]:
        for source in self._step.sources:
            if isinstance(source, Linear):
                yield from self._linear(source)
            elif isinstance(source, Absorbed):
                yield from self._absorbed(source)
            elif source.is_sharded:
                yield source.weight, np.split(self._single(source), self._tp)
            else:
                yield source.weight, [self._single(source)] * self._tp


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pack(source: str, plan: Plan, step: Step, output: Path, on_progress: Callable[[str], object] = len) -> list[Path]:
    """Writes a folder of packed weights, and returns each GPU's file."""
    names, folder = list(map(packed.file_of, range(plan.tp))), Folder(output, packed.FILE_NAME)
    if (output / "config.json").exists():
        raise Refused(f"{output} holds a model. Choose another folder with -o.")
    if (located(source)[0] / packed.FILE_NAME).exists():
        raise Refused(f"{source} is packed already. Give the checkpoint.")
    folder.check([*names, packed.FILE_NAME])
    checkpoint = folder_of(source)
    packer, eos = Packer(plan, step, Checkpoint.open(checkpoint)), eos_in(checkpoint, plan)
    document = {"kind": packed.KIND, "format": packed.FORMAT, **asdict(packed.Packed(step.model, step.layout, eos))}
    tensors = {name: (DTYPES[own.dtype].numpy, own.shape) for name, own in step.weights.items()}
    metadata = {"cutgen_format": str(packed.FORMAT), "layout": step.layout, "eos_token_ids": " ".join(map(str, eos))}
    total, done = sum(weight.bytes for weight in step.weights.values()), 0
    with folder.streaming(names, document) as files:
        for rank, file in enumerate(files):
            file.write(header_for(tensors, metadata | {"rank": str(rank)}))
        for name, shards in packer:
            for file, array in zip(files, shards, strict=True):
                file.write(as_bytes(array).data)
            done += step.weights[name].bytes
            on_progress(f"packed {done / total:.0%}, up to {name}")
            del shards, array
    return [output / name for name in names]


def unpacked(folder: Path, step: Step, ranks: Sequence[int]) -> Iterator[Shards]:
    """Yields some GPUs' weights from a packed folder, and refuses files that were packed for another step."""
    files = []
    for rank in ranks:
        entries, metadata = entries_of(path := folder / packed.file_of(rank))
        if (metadata.get("layout"), metadata.get("rank")) != (
            step.layout,
            str(rank),
        ) or entries.keys() != step.weights.keys():
            raise Refused(
                f"{path} does not hold the weights that {folder / packed.FILE_NAME} describes. Pack them again."
            )
        files.append(entries)
    return ((name, [entries[name].read() for entries in files]) for name in step.weights)
