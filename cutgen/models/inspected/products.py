"""Describes the products that were read from a model, and turns them into one GPU's layers."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutgen.models.layer import Names
from cutgen.models.parts import Gate, Parts
from cutgen.models.quantisation import Storage, Storages
from cutgen.models.variants import Gemm, Indivisible, Module, named_blocks

HEAD = "lm_head"


class Matrix(NamedTuple):
    """Describes one of the checkpoint's modules. If it has `heads`, a shard must hold whole ones."""

    path: str
    n: int
    heads: int = 0
    is_kv: bool = False


@dataclass(frozen=True)
class Product:
    """Describes a whole model's GEMM, whose `matrices` are stacked along N. Its name ends in `role`.

    `scope` is the path of the module that holds it, less any numbers. `split` is the axis that the model's parallel
    plan shards. An `epilogue` is an activation or a gate, and a plain gate also gives its `activation`.
    """

    scope: tuple[str, ...]
    role: str
    matrices: tuple[Matrix, ...]
    k: int
    layout: str = "rcr"
    split: str = ""
    has_bias: bool = False
    adds_residual: bool = False
    epilogue: str = ""
    activation: str = ""
    is_gated: bool = False
    is_interleaved: bool = False
    is_fp32: bool = False
    keeps_16_bits: bool = False  # as a router does, unless a setting spells out its name
    feeds: str = ""
    experts: int = 1
    is_routed: bool = False
    top_k: int | None = None
    call: tuple[str, ...] = ()  # the modules of both products, if the experts run in one call
    first_epilogue: str = ""  # of that call, so that both products have as many forms among the blocks
    note: str = ""


@dataclass(frozen=True)
class _WithHead:
    """Applies what the settings say of `lm_head` to a head of any name, since most formats leave it out unsaid."""

    storages: Storages
    head: str

    def storage_of(self, module: str, is_router: bool = False) -> Storage:
        if module == self.head and self.storages.storage_of(HEAD) == Storage():
            return Storage()
        return self.storages.storage_of(module, is_router)


def _stem(product: Product, others: set[tuple[str, ...]]) -> str:
    """Returns a product's role, after as much of its scope as tells it from the `others` with that role."""
    scope = product.scope
    depth = 0 if others == {scope} else 1
    while 0 < depth < len(scope) and sum(other[-depth:] == scope[-depth:] for other in others) > 1:
        depth += 1
    telling = [part for part in scope[len(scope) - depth :] if not all(part in other for other in others)]
    return re.sub(r"\W", "_", "_".join([*telling, product.role]))


def _share(parts: Parts, size: int, matrix: Matrix, what: str) -> int:
    if not matrix.heads:
        return parts.share(size, what)
    own = parts.kv_share(matrix.heads) if matrix.is_kv else parts.share(matrix.heads, "number of attention heads")
    return own * size // matrix.heads


def _modules(parts: Parts, name: str, product: Product) -> tuple[list[Module], str]:
    """Returns a product's modules as one GPU holds them, and a note. `parts` has the degree along N."""
    first, *rest = product.matrices
    if product.role == HEAD:
        own, note = parts.vocabulary_share(first.n)
        return [Module(first.path, own)], note
    if product.is_gated and not rest:
        own = parts.share(first.n // 2, f"{name}'s width")
        return [Module(first.path, 2 * own, halves=2, sections=((first.n // 2, own),) * 2)], ""
    sizes = [_share(parts, matrix.n, matrix, f"{name}'s N") for matrix in product.matrices]
    paths = [matrix.path for matrix in product.matrices]
    if product.is_gated:
        gate = Gate(product.activation, product.has_bias)
        return parts.gate_and_up(name.partition("gate_up_proj")[0], paths, sizes[0], gate), ""
    names = [name.replace("qkv", letter) for letter in "qkv"]  # for when they are stored differently
    is_replicated = any(matrix.is_kv and matrix.heads < parts.tp for matrix in product.matrices)
    return list(map(Module, paths, sizes, names)), "Its key-value heads are replicated." if is_replicated else ""


def _add(parts: Parts, name: str, product: Product, owners: Mapping[int, str], where: str, call: str) -> None:
    notes = [where, product.note]
    if product.is_routed:
        parts = parts.for_experts(product.experts)
    if parts.tp > 1 and not product.split:
        if product.is_routed:
            raise Indivisible("its parallel plan in transformers does not cut its experts")
        notes.append("" if product.role == "router" else "Every GPU runs all of it.")
    along_n, along_k = (parts if product.split == axis else replace(parts, tp=1) for axis in "nk")
    modules, note = _modules(along_n, name, product)
    k = _share(along_k, product.k, product.matrices[0], f"{name}'s K") if along_k.tp > 1 else product.k
    epilogue, after_sum = along_k.after_sum(product.has_bias, product.adds_residual and along_n.tp == 1)
    options: dict[str, object] = {"epilogue": product.epilogue or epilogue, "layout": product.layout}
    if product.is_gated:
        options["bias"] = product.has_bias
    if product.is_interleaved:
        options["interleaved"] = True
    if product.is_fp32:
        options["out_dtype"] = "fp32"
    note = " ".join(filter(None, [*notes, note, after_sum]))
    gemm = Gemm(name, modules, k, product.split, note, product.feeds, is_router=product.keeps_16_bits)
    gemm = replace(gemm, is_gated=product.is_gated, experts=product.experts, ep=parts.ep if product.is_routed else 1)
    if product.call:
        gemm = replace(gemm, call=product.call, top_k=product.top_k, runs_in=call)
    parts.add_under(gemm, owners, **options)


@dataclass(frozen=True)
class Inspected:
    """Holds what was read from a model. Each product has the numbers of its blocks, and its modules' prefix in each."""

    products: Mapping[Product, Mapping[int, str]]
    notes: list[str]
    left_to_others: list[str]

    def add_to(self, parts: Parts) -> None:
        if parts.tp > 1 and not any(product.split and product.role != HEAD for product in self.products):
            raise Indivisible("transformers has no tensor-parallel plan for its layers")
        head = next((product.matrices[0].path for product in self.products if product.role == HEAD), None)
        if head and parts.quantisation:
            parts = replace(parts, quantisation=_WithHead(parts.quantisation, head))
        scopes: dict[str, set[tuple[str, ...]]] = {}
        for product in self.products:
            scopes.setdefault(product.role, set()).add(product.scope)
        forms, unique = Counter((product.scope, product.role) for product in self.products), Names()
        call = ""
        for product, owners in self.products.items():
            if product.call and product.epilogue:  # the second product of these experts comes next
                call = unique.take("experts")
            differs = forms[product.scope, product.role] > 1 and any(owners.values())
            where = f"In {named_blocks(list(owners))}." if differs else ""
            _add(parts, unique.take(_stem(product, scopes[product.role])), product, owners, where, call)
        unique = Names()  # a module that stays apart may have the name of another layer
        for index, layer in enumerate(parts.layers):
            # Experts are quantised as a linear layer each, however transformers stacks their 16-bit weights.
            options = layer.options | {"layout": "rcr"} if layer.quantised and layer.is_grouped else layer.options
            parts.layers[index] = replace(layer, name=unique.take(layer.name), options=options)
