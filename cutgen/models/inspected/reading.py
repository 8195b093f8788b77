"""Reads a built model's products: its linear layers, merged and fused as a patch would, and its experts and routers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Module

from cutgen.core.errors import Refused
from cutgen.models import probes
from cutgen.models.inspected import matrices
from cutgen.models.inspected.building import Built
from cutgen.models.inspected.names import StoredNames
from cutgen.models.inspected.products import HEAD, Inspected, Matrix, Product
from cutgen.models.parts import with_bias

# A block, and not its attention, decides whether the keys come from another sequence. So these are never merged.
_CROSS_ATTENTION = re.compile(r"cross|encoder_attn|encdec", re.IGNORECASE)
_ROUTER = re.compile(r"gate|router|gating|shared_expert_gate")
_SHARED = re.compile(r"shared_(experts?|mlp)")
_TOP_K = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_BLOCK = re.compile(r".*\.\d+\.")
_NOT_PROVED = "No probe could tell what the experts compute between their products, so nothing is fused."
_NOT_COMBINED = "The model routes and sums outside its experts, so this runs on sorted rows."


def _number(owners: Sequence[object], names: Sequence[str]) -> int | None:
    """Returns the first positive whole number that any of the owners has under one of these names."""
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def _as_stack(module: Module, parameter: torch.Tensor) -> torch.Tensor:
    """Returns a parameter with an axis for experts, where they lie one after another along its rows, as DBRX's do."""
    experts = _number([module], ["moe_num_experts"])
    return parameter.unflatten(0, (experts, -1)) if experts and parameter.dim() == 2 else parameter


def _stacks(name: str, module: Module) -> list[str]:
    """Returns the parameters in which a module stacks its experts' weights."""
    if "expert" not in f"{name.rpartition('.')[2]} {type(module).__name__}".lower():
        return []
    return [own for own, parameter in module.named_parameters(recurse=False) if _as_stack(module, parameter).dim() == 3]


def _layout(module: Module, stack: str, stacks: Sequence[str]) -> str:
    """Returns a stack's layout where no probe shows it. The last of several writes the hidden size; others read it."""
    rows, cols = _as_stack(module, getattr(module, stack)).shape[1:]
    hidden = _number([module], ["hidden_size", "hidden_dim"])
    if len(stacks) > 1 and rows != cols and hidden in (rows, cols):
        return "rcr" if (rows if stack == stacks[-1] else cols) == hidden else "rrr"
    return "rrr" if getattr(module, "is_transposed", False) else "rcr"


def _listed(module: Module) -> list[tuple[str, Module]]:
    return [(name, child) for name, child in module.named_children() if list(child.parameters())]


def _is_list_of_experts(name: str, module: Module) -> bool:
    if not (name.endswith(".experts") and isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)):
        return False
    shapes = [[(path, own.shape) for path, own in expert.named_parameters()] for _, expert in _listed(module)]
    return len(shapes) > 1 and shapes.count(shapes[0]) == len(shapes)


class _Reader:
    """Finds each module's products. `read` has the parameters that they account for."""

    def __init__(self, built: Built) -> None:
        self._model, self._modules = built.model, built.modules
        self._stored, self._head = StoredNames(built.model), built.model.get_output_embeddings()
        self._styles: dict[str, str] = built.model._tp_plan or {}
        self._never_quantised = built.model._keep_in_fp32_modules or ()
        self._experts = {
            name for name, own in built.modules.items() if _stacks(name, own) or _is_list_of_experts(name, own)
        }
        self._mixtures = {name.rpartition(".")[0] for name in self._experts}
        self._adds_residual: set[Module] = set()
        self._done: set[Module] = set()
        self._fused: dict[Module, Product] = {}  # under its first layer
        self.read: set[torch.Tensor] = set()

    def _style(self, name: str) -> str:
        return self._styles.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), self._styles.get(name, ""))

    def _is_router(self, name: str) -> bool:
        parts = name.split(".")
        return any(_ROUTER.fullmatch(part) and ".".join(parts[:i]) in self._mixtures for i, part in enumerate(parts))

    def _heads(self, name: str, size: int) -> int:
        """Returns how many heads a layer's split axis holds, if attention runs on its shards."""
        owner = self._model.get_submodule(name.rpartition(".")[0])
        if not re.fullmatch("(col|row)wise", self._style(name)) or "Attention" not in type(owner).__name__:
            return 0
        if not hasattr(owner, "kv_b_proj") and (head_dim := _number([owner], ["head_dim", "attention_head_size"])):
            return 0 if size % head_dim else size // head_dim
        heads = _number([owner], ["num_heads", "num_attention_heads"])
        return heads if heads and not size % heads else 0

    def _linear(self, name: str, module: Module, dense: matrices.Dense | None = None) -> Product:
        """Returns one layer's product, with nothing merged or activated."""
        layout = "rcr" if isinstance(module, torch.nn.Linear) else "rrr"
        n, k, layout, has_bias, is_fp32 = dense or (*probes.size_of(module), layout, module.bias is not None, False)
        style, (*outer, leaf) = self._style(name), name.split(".")
        split = "n" if "colwise" in style else "k" if "rowwise" in style else ""
        heads = self._heads(name, n if split == "n" else k)
        is_kv = bool(heads) and any(leaf in names[1:] for names in probes.PROJECTIONS)
        scope, is_router = tuple(part for part in outer if not part.isdigit()), self._is_router(name)
        role = f"{scope[-1]}_{leaf}" if leaf.isdigit() and scope else leaf
        if module is self._head:
            scope, role = (), HEAD
        elif is_router and n > 1:
            role = "router"
        elif any(map(_SHARED.fullmatch, scope)):
            role = f"shared_{role}"
        matrix = Matrix(self._stored.of(f"{name}.weight")[0], n, heads, is_kv)
        product = Product(scope, role, (matrix,), k, layout, split, has_bias, module in self._adds_residual)
        is_exempt = any(f".{own}." in f".{name}." for own in self._never_quantised)
        return replace(product, keeps_16_bits=is_router or is_exempt, is_fp32=is_fp32)

    def _merged(self, name: str, module: Module, children: Sequence[str], role: str) -> Product | None:
        """Returns these children as one product, if they are alike enough."""
        first, *_ = each = [self._linear(f"{name}.{own}".lstrip("."), module._modules[own]) for own in children]
        if len(each) == 1:
            return first
        if {(own.k, own.has_bias, own.split, own.layout) for own in each} != {
            (first.k, first.has_bias, first.split, "rcr")
        }:
            return None
        role = f"shared_{role}" if first.role.startswith("shared_") else role
        return replace(first, role=role, matrices=tuple(own.matrices[0] for own in each))

    def _fuse(self, module: Module, children: Sequence[str], product: Product) -> None:
        first, *rest = (module._modules[own] for own in children)
        self._fused[first] = product
        self._done.update(rest)
        self.read.update(own.weight for own in rest)

    def _probe(self, name: str, module: Module) -> None:
        """Notes what a module's forward lets its layers merge and fuse. It runs before those layers are read."""
        linears = [own for own, child in module.named_children() if probes.is_linear(child)]
        if probes.read_block(module):
            if probes.ends_with_o_proj(module.self_attn):
                self._adds_residual.add(module.self_attn.o_proj)
            self._adds_residual.add(module.mlp)
        if mlp := probes.read_mlp(module, linears):
            if mlp.outward and module in self._adds_residual:
                self._adds_residual.add(module._modules[mlp.outward])
            product = self._merged(name, module, mlp.inward, "gate_up_proj")
            if product and len({own.n for own in product.matrices}) == 1 and product.split != "k":
                feeds = self._stored.of(f"{name}.{mlp.outward}.weight")[0] if mlp.outward else ""
                epilogue = probes.epilogue_of(mlp.activation, mlp.is_gated, with_bias(product.has_bias))
                fused = replace(product, epilogue=epilogue, is_gated=mlp.is_gated, feeds=feeds)
                self._fuse(module, mlp.inward, replace(fused, activation=_plain(mlp.activation)))
        is_cross = _CROSS_ATTENTION.search(f"{name} {type(module).__name__}")
        for names in () if is_cross else probes.PROJECTIONS:
            product = self._merged(name, module, names, "qkv_proj") if set(names) <= set(linears) else None
            if product and probes.shares_input(module, names):
                self._fuse(module, names, product)

    def _stacked(self, name: str, module: Module, stack: str, layout: str, halves: int = 1) -> Product:
        """Returns the product of one stack of experts' weights, named as a checkpoint names each expert's."""
        weights = _as_stack(module, getattr(module, stack))
        experts, n, k = (weights if layout == "rcr" else weights.mT).shape
        paths = self._stored.of(f"{name}.{stack}")
        if "*" not in paths[0]:  # tools that quantise such a stack first make a layer of each expert's part
            owner, _, leaf = paths[0].rpartition(".")
            leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            paths = [f"{owner}.*.{own}" for own in leaves]
        paths = paths[:halves]
        *scope, leaf = (part for part in name.split(".") if not part.isdigit())
        is_routed = not _SHARED.fullmatch(leaf)
        role = f"{'experts' if is_routed else leaf}_{leaf if stack == 'weight' else stack}"
        each = tuple(Matrix(path, n // len(paths)) for path in paths)
        has_bias = getattr(module, f"{stack}_bias", None) is not None
        return Product(tuple(scope), role, each, k, layout, has_bias=has_bias, experts=experts, is_routed=is_routed)

    def _stacked_experts(self, name: str, module: Module) -> Iterator[Product]:
        stacks = _stacks(name, module)
        self.read.update(
            own for path, own in module.named_parameters(recurse=False) if path.removesuffix("_bias") in stacks
        )
        if not (form := matrices.read_experts(module, stacks)):
            for own in stacks:
                yield replace(self._stacked(name, module, own, _layout(module, own, stacks)), note=_NOT_PROVED)
            return
        inward = self._stacked(name, module, form.inward, form.layout, 1 + (form.is_gated and not form.is_interleaved))
        outward = self._stacked(name, module, form.outward, form.layout)
        inward = replace(inward, epilogue=form.epilogue, activation=_plain(form.activation), is_gated=form.is_gated)
        inward = replace(inward, is_interleaved=form.is_interleaved)
        if all("wise" in self._style(f"{name}.{own}") for own in stacks):
            inward, outward = replace(inward, split="n"), replace(outward, split="k")
        mixture = self._model.get_submodule(name.rpartition(".")[0])
        top_k = _number([mixture, *mixture.children(), getattr(module, "config", self._model.config)], _TOP_K)
        both: dict[str, Any] = {"note": _NOT_COMBINED}
        if form.combine and top_k and inward.is_routed:
            call = tuple(matrix.path for own in (inward, outward) for matrix in own.matrices)
            both = {"top_k": min(top_k, inward.experts), "call": call, "first_epilogue": form.epilogue}
        yield from (replace(own, **both) for own in (inward, outward))

    def _listed_experts(self, name: str, module: Module) -> Iterator[Product]:
        """Yields the products of the first of several alike experts, for them all."""
        (key, first), *others = _listed(module)

        def of_any(path: str) -> str:
            return re.sub(r"(?<=experts\.)([a-z_]*)\d+(?=\.|$)", r"\1*", path, count=1)

        for product in self.products(dict(first.named_modules(prefix=f"{name}.{key}"))):
            each = tuple(own._replace(path=of_any(own.path)) for own in product.matrices)
            product = replace(product, role=f"experts_{product.role}", matrices=each, feeds="", note=_NOT_COMBINED)
            yield replace(product, experts=len(others) + 1, is_routed=True)
        read = [path for path, own in first.named_parameters() if own in self.read]
        self.read.update(expert.get_parameter(path) for _, expert in others for path in read)
        self._done.update(module.modules())

    def products(self, modules: dict[str, Module]) -> Iterator[Product]:
        for name, module in modules.items():
            weight = module._parameters.get("weight")
            if module in self._done or isinstance(module, torch.nn.Embedding):
                continue
            if name in self._experts:
                yield from (self._stacked_experts if _stacks(name, module) else self._listed_experts)(name, module)
            elif probes.is_linear(module):
                self.read.add(weight)
                yield self._fused.get(module) or self._linear(name, module)
            elif weight is not None and weight.dim() == 2 and (dense := matrices.read_dense(module)):
                self.read.add(weight)
                yield self._linear(name, module, dense)
            elif module._modules:
                self._probe(name, module)


def _plain(activation: str) -> str:
    """Returns an activation's name if it is one function of an epilogue."""
    return "" if activation == "relu2" else activation


def _within_block(product: Product) -> tuple[str, Product]:
    """Returns the prefix of a product's block, and the product with its paths relative to that."""
    paths = [*(own.path for own in product.matrices), *product.call, *filter(None, [product.feeds])]
    block = _BLOCK.match(paths[0])
    owner = block[0] if block and all(path.startswith(block[0]) for path in paths) else ""
    each = tuple(own._replace(path=own.path.removeprefix(owner)) for own in product.matrices)
    call = tuple(path.removeprefix(owner) for path in product.call)
    return owner, replace(product, matrices=each, call=call, feeds=product.feeds.removeprefix(owner))


def _numbered(owners: Sequence[str]) -> dict[int, str]:
    """Returns prefixes by their blocks' numbers, or in order where blocks lie within blocks."""
    numbered = {int(number[1]): own for own in owners if (number := re.search(r"\.(\d+)\.", own))}
    return numbered if len(numbered) == len(owners) else dict(enumerate(owners))


def _left_to_others(built: Built, read: set[torch.Tensor]) -> Iterator[str]:
    """Yields the work that no product of the plan does."""
    work: dict[str, None] = {}
    weights: Counter[str] = Counter()
    for module in built.modules.values():
        kind, children = type(module).__name__, list(module.children())
        is_scan = hasattr(module, "A_log")
        if is_scan:
            work[f"the scan of {kind}"] = None
        elif "Attention" in kind and any(map(probes.is_linear, children)):
            work[f"the attention of {kind}"] = None
        if any(isinstance(child, torch.nn.modules.conv._ConvNd) for child in children):
            work[f"the convolution of {kind}"] = None
        if not (is_scan or isinstance(module, torch.nn.Embedding | torch.nn.modules.conv._ConvNd)):
            unread = (own for own in module.parameters(recurse=False) if own not in read)
            weights[kind] += sum(own.numel() for own in unread if sum(size > 1 for size in own.shape) > 1)
    yield from built.left_out
    yield from work
    yield from (
        f"the {count:,} weights that {kind} holds outside linear layers" for kind, count in weights.items() if count
    )
    yield "embeddings, norms, and all else that no epilogue shows"


def read(built: Built) -> Inspected:
    reader = _Reader(built)
    owners: dict[Product, list[str]] = {}
    for owner, product in map(_within_block, reader.products(built.modules)):
        owners.setdefault(product, []).append(owner)
    if not owners:
        raise Refused(f"transformers' {type(built.model).__name__} has no linear layers.")
    products = {product: _numbered(own) for product, own in owners.items()}
    return Inspected(products, built.notes, list(_left_to_others(built, reader.read)))
