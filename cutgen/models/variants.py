"""Lists one of a model's GEMMs as several layers, where the checkpoint stores its modules in several ways."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cutgen.core.errors import Refused
from cutgen.models.layer import Layer, Names, Origin, Section
from cutgen.models.quantisation import Storage, Storages
from cutgen.models.schemes import Weights

_A_SCALE_EACH = "Each merged part has a scale of its own: repeat it over that part's columns of b_scale."
_REPEAT_SCALE = "Repeat each expert's scale over its columns of b_down_scale."
_SCALES_APART = "b_scale has gate's blocks and then up's, as the checkpoint stores them."
_STACK_GATE = "The checkpoint interleaves gate and up: stack gate's rows and biases above up's."
_SORT_K = "Pack it with sort_k=True."
_SORT_THEN_SHARD = "Sort K before sharding it; a shard then reads activations from every GPU."
_STAYS_DENSE = "Its weight is 2:4, but the sparse family has no kernel for it, so it is planned dense."


class Indivisible(Refused):
    """A size does not split over the GPUs."""


@dataclass(frozen=True)
class Module:
    """Describes one of the checkpoint's weights. In its `path` within a block, `*` stands for an expert's number.

    `name`, `options` and `note` are those of its own layer, if it cannot be merged with the others.
    """

    path: str
    n: int
    name: str = ""
    options: Mapping[str, object] = field(default_factory=dict, hash=False)
    note: str = ""
    halves: int = 1  # 2 if it holds both gate and up, which are sharded apart
    sections: tuple[tuple[int, int], ...] = ()  # if N is sharded, each part's rows in the checkpoint and on a GPU


@dataclass(frozen=True)
class Gemm:
    """Describes a GEMM as engines run it, with its modules stacked along N. `split` is the axis that is sharded.

    `feeds` is the module that alone reads its output. Experts run in one call, `runs_in`, wherever all the modules of
    `call` are stored alike. `ep` GPUs each hold an equal run of the `experts`.
    """

    name: str
    modules: Sequence[Module]
    k: int
    split: str = ""
    note: str = ""
    feeds: str = ""
    is_router: bool = False
    is_gated: bool = False
    experts: int = 1
    top_k: int | None = None
    runs_in: str | None = None
    call: Sequence[str] = ()
    padded_from: int = 0  # as an Origin has it
    ep: int = 1


class _Variant(NamedTuple):
    alone: Module | None  # the module, if it is not merged
    storage: Storage
    note: str
    in_call: bool


def _has_sparse_kernel(weights: Weights | None) -> bool:
    return not weights or (weights.b_dtype == "e4m3" and weights.options.get("scale_a") in ("tensor", "row"))


def _check_shards(gemm: Gemm, module: Module, weights: Weights | None) -> None:
    if weights and gemm.split:
        shard = module.n // module.halves if gemm.split == "n" else gemm.k
        if shard % weights.block["nk".index(gemm.split)]:
            raise Indivisible(f"{gemm.name}'s shard, {shard} wide, would cut its scales ({weights.scales})")


def _variant(gemm: Gemm, alone: Module | None, storage: Storage, consumer: Storage, in_call: bool) -> _Variant:
    weights, notes = storage.weights, [gemm.note, alone.note if alone else ""]
    is_sparse = storage.is_sparse and gemm.experts == 1 and _has_sparse_kernel(weights)
    if storage.is_sparse and not is_sparse:
        notes.append(_STAYS_DENSE)
    if weights:
        notes += [weights.note, weights.remark]
        if weights.is_act_order:
            notes += [_SORT_K, _SORT_THEN_SHARD if gemm.split == "k" else ""]
        is_merged, scale_b = not alone and len(gemm.modules) > 1, weights.options.get("scale_b")
        if scale_b == "tensor" and (is_merged or (in_call and len(gemm.call) > 2)):  # a call has one kind of scale
            weights, notes = weights.having(scale_b="col"), [*notes, _A_SCALE_EACH if is_merged else _REPEAT_SCALE]
        if scale_b == "128x128" and is_merged and gemm.modules[0].n % weights.block[0]:
            weights = weights.having(scales_apart=True) if gemm.experts > 1 else weights
            notes.append(_SCALES_APART)
        if alone in (None, gemm.modules[-1]) and not is_sparse:  # the sparse family writes no 8-bit output
            weights = weights.feeding(consumer.weights)
    return _Variant(alone, Storage(weights, is_sparse), " ".join(filter(None, notes)), in_call)


def _stacks(gemm: Gemm, weights: Weights | None) -> bool:
    """Returns whether stacking keeps two modules out of one block of scales. A gated kernel keeps its two apart."""
    if not weights or (gemm.is_gated and (weights.options or gemm.experts > 1)):
        return True
    return all(module.n % weights.block[0] == 0 for module in gemm.modules[:-1])


def _variants(gemm: Gemm, owner: str, gpu: int, quantisation: Storages | None) -> Iterator[tuple[_Variant, int]]:
    """Yields the variants that one block runs on one GPU, each with a number of experts."""

    def stored(path: str, expert: int = 0) -> Storage:
        if not (quantisation and path):
            return Storage()
        return quantisation.storage_of(owner + path.replace("*", str(expert)), gemm.is_router)

    own = gemm.experts // gemm.ep
    experts = range(gpu * own, (gpu + 1) * own)
    rows = {(Storage(),) * len(gemm.modules): own}
    is_uniform = True
    if quantisation:
        rows = Counter(tuple(stored(module.path, expert) for module in gemm.modules) for expert in experts)
        is_uniform = len({stored(path, expert) for path in gemm.call for expert in experts}) == 1
    for row, count in rows.items():
        for module, storage in zip(gemm.modules, row, strict=True):
            _check_shards(gemm, module, storage.weights)
        if len(set(row)) == 1 and _stacks(gemm, row[0].weights):
            yield _variant(gemm, None, row[0], stored(gemm.feeds), bool(gemm.call) and is_uniform), count
        else:
            for module, storage in zip(gemm.modules, row, strict=True):
                yield _variant(gemm, module, storage, stored(gemm.feeds), False), count


def _sections(modules: Sequence[Module]) -> Iterator[Section]:
    for module in modules:
        parts, first = module.sections or ((module.n, module.n),), 0
        for rows, own_rows in parts:
            yield Section(module.path, sum(rows for rows, _ in parts), first, rows, own_rows)
            first += rows


def named_blocks(blocks: Sequence[int]) -> str:
    runs = ([block for _, block in run] for _, run in itertools.groupby(enumerate(blocks), lambda own: own[1] - own[0]))
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{'blocks' if blocks[1:] else 'block'} {listed}"


def layers_of(
    gemm: Gemm, owners: Mapping[int, str], options: dict[str, object], quantisation: Storages | None
) -> list[Layer]:
    """Returns a layer for each variant of the GEMM. `owners` has each block's number, and its modules' prefix.

    The commonest compressed variant keeps the name, and the others add their weights' type to it.
    """
    blocks: dict[tuple[_Variant, int], list[int]] = {}
    on_some_gpus: dict[tuple[_Variant, int], list[int]] = {}
    for block, owner in owners.items():
        gpus: Counter[tuple[_Variant, int]] = Counter()
        for gpu in range(gemm.ep):
            counts: Counter[_Variant] = Counter()
            for variant, experts in _variants(gemm, owner, gpu, quantisation):
                counts[variant] += experts
            gpus.update(counts.items())
        for key, holders in gpus.items():
            blocks.setdefault(key, []).append(block)
            if holders < gemm.ep:
                on_some_gpus.setdefault(key, []).append(block)

    def rank(key: tuple[_Variant, int]) -> tuple[int, bool, bool, int]:
        """Calls rank first, so that both GEMMs of one get the same suffix."""
        alone, storage, _, in_call = key[0]
        return gemm.modules.index(alone) if alone else -1, not in_call, storage == Storage(), -len(blocks[key])

    layers, unique, stems = [], Names(), set()
    for variant, experts in sorted(blocks, key=rank):
        alone, (weights, is_sparse), note, in_call = variant
        where, stem = blocks[variant, experts], alone.name if alone else gemm.name
        name = unique.take(f"{stem}_{weights.b_dtype if weights else options['dtype']}" if stem in stems else stem)
        stems.add(stem)
        if partly := on_some_gpus.get((variant, experts)):
            within = "" if partly == where else f" in {named_blocks(partly)}"
            note = f"Only some GPUs run it{within}. {note}".strip()
        if len(where) < len(owners):
            note = f"In {named_blocks(where)}. {note}".strip()
        n = alone.n if alone else sum(module.n for module in gemm.modules)
        own = {**options, "bias": False, **alone.options} if alone and alone.options else options
        # A kernel would copy an interleaved weight on each call. Rows that share their scales cannot be reordered.
        if weights and own.get("interleaved") and weights.block[0] == 1:
            own, note = {**own, "interleaved": False}, f"{note} {_STACK_GATE}".strip()
        if is_sparse:
            own = {**own, "layout": "rcr"}  # it is compressed from N x K
        layer = Layer(name, n, gemm.k, len(where), own, experts, weights, note=note, is_sparse=is_sparse)
        sections = tuple(_sections([alone] if alone else gemm.modules))
        origin = Origin(gemm.name, {b: owners[b] for b in where}, sections, gemm.split == "k", gemm.padded_from)
        layer = replace(layer, origin=origin)
        if in_call:
            layer = replace(layer, top_k=gemm.top_k, runs_in=f"{gemm.runs_in}{name.removeprefix(stem)}")
            layer = replace(layer, all_experts=gemm.experts if gemm.ep > 1 else None)
        layers.append(layer)
    return layers
