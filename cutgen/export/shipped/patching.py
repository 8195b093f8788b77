"""Swaps a model's linear layers and MLPs for a library's kernels, wherever one computes exactly the same thing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch

from . import modules, probes, runtime
from .products import Operator, Product, with_own_storage
from .schema import Operation
from .summary import ONLY_PLAIN, summarise


class Need(NamedTuple):
    """Describes a kernel that would serve some layers. `layout` is rcr for a Linear, and rrr for a Conv1D."""

    n: int
    k: int
    dtype: str
    layout: str
    epilogue: str
    inputs: tuple[str, ...]

    def __str__(self) -> str:
        bias = " with bias" if "bias" in self.inputs and "bias" not in self.epilogue else ""
        return f"{self.n}x{self.k} {self.dtype}, {self.epilogue}{bias}"

    def is_met_by(self, operation: Operation) -> bool:
        if not operation.is_plain:
            return False
        x, weight, out, *inputs = arguments = operation.signature.arguments
        axes = [(own.name, "".join(extent.size for extent in own.axes)) for own in inputs]
        return (
            operation.size in (None, (self.n, self.k))
            and operation.epilogue == self.epilogue
            and operation.gating != "interleaved"
            and all(argument.dtype == self.dtype for argument in arguments)
            and "".join("cr"[argument.row_major] for argument in (x, weight, out)) == self.layout
            and axes == [(name, "n" if name == "bias" else "mn") for name in self.inputs]
        )


class _Change(NamedTuple):
    """`layers` names those whose kernels run only while the fusion holds."""

    module: torch.nn.Module
    fusion: modules.Fusion
    layers: list[str]


class Patch:
    """`swapped` and `left_alone` map layers' names to the kernel that they were given, or to why they have none.

    `unused` names the library's operations that no patch can use.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.swapped: dict[str, str] = {}
        self.left_alone: dict[str, str] = {}
        self.unused: list[str] = []
        self._model = model
        self._changes: list[_Change] = []

    @property
    def fallen_back(self) -> dict[str, str]:
        """Maps each swapped layer that no longer runs its kernel, or did not at its latest call, to the reason."""
        in_model = set(self._model.modules())
        reasons: dict[str, str] = {}
        for _, fusion, layers in self._changes:
            if fusion.latest_reason:
                reasons |= dict.fromkeys(layers, fusion.latest_reason)
        for module, fusion, layers in self._changes:
            if reason := fusion.why_fallen_back(module) if module in in_model else "it is no longer in the model.":
                reasons |= dict.fromkeys(layers, reason)
        return {name: reasons[name] for name in self.swapped if name in reasons}

    def _apply(self) -> None:
        patched_class = cache(modules.patched_class)
        for module, fusion, _ in self._changes:
            module.__class__, module._fusion = patched_class(module.__class__), fusion
        for module, fusion, _ in self._changes:
            fusion.attach(module)

    def undo(self) -> None:
        """Gives the modules their own forwards back. No weight moves, so a captured graph stays valid."""
        while self._changes:
            module, fusion, _ = self._changes.pop()
            del module._fusion
            # A class that was since derived from the patched one, as by parametrize, is stock without its fusion.
            module.__class__ = vars(type(module)).get("_stock_class", type(module))
            for parameter in module.parameters() if fusion.is_part else ():
                parameter.data = with_own_storage(parameter.data)

    def __str__(self) -> str:
        summary = summarise(self.swapped, self.left_alone, self.fallen_back)
        return f"{summary}\nNot used: {', '.join(self.unused)}. {ONLY_PLAIN}" if self.unused else summary


def _why_not(module: torch.nn.Module) -> str | None:
    if not probes.is_linear(module) or type(module.weight) is not torch.nn.Parameter:
        return f"it is not a plain Linear, but {type(module).__name__}."
    if runtime.gpu_of(module.weight) is None:
        return f"it is on {module.weight.device}, not a GPU."
    if probes.is_intercepted(module):
        return "it has hooks, which a fused kernel would skip."
    if not module.weight.is_contiguous() or (module.bias is not None and module.bias.dtype != module.weight.dtype):
        return "its weight is not contiguous, or its bias has another type."
    return None


def _holds_matrices(module: torch.nn.Module) -> bool:
    matrices = any(parameter.dim() > 1 for parameter in module.parameters(recurse=False))
    return "Linear" in type(module).__name__ or (matrices and not isinstance(module, torch.nn.Embedding))


class _Survey:
    """Decides every change, from the widest fusions down. `find` gives the operator that meets a need, or None."""

    def __init__(self, model: torch.nn.Module, find: Callable[[Need], Operator | None]) -> None:
        self.patch, self._find = Patch(model), find
        self._names = {module: name for name, module in model.named_modules()}
        self._owners = Counter(parameter for module in self._names for parameter in module.parameters(recurse=False))
        reasons = {module: _why_not(module) for module in self._names if _holds_matrices(module)}
        self._free = {module for module, reason in reasons.items() if not reason}
        self._changes: dict[torch.nn.Module, _Change] = {}
        self._unmet: dict[torch.nn.Module, Need] = {}
        for module in reversed(self._names):  # children first
            for recognise in (self._mlp, self._projections, self._block):
                if not probes.is_linear(module) and "forward" not in vars(module) and module not in self._changes:
                    recognise(module)
        for module, reason in reasons.items():
            if module in self._free and (product := self._take([module])):
                self._add(module, modules.Linear(product), [module])
            if reason or module in self._free:
                self.patch.left_alone[self._names[module]] = reason or f"there is no kernel for {self._unmet[module]}."
        swapped = self.patch.swapped
        self.patch.swapped = {name: swapped[name] for name in self._names.values() if name in swapped}
        self.patch._changes = list(self._changes.values())

    def _add(self, module: torch.nn.Module, fusion: modules.Fusion, layers: Sequence[torch.nn.Module] = ()) -> None:
        self._changes[module] = _Change(module, fusion, [self._names[layer] for layer in layers])

    def _take(
        self, linears: Sequence[torch.nn.Module], activation: str = "", is_gated: bool = False, residual: bool = False
    ) -> Product | None:
        """Returns these layers' merged product, if there is a kernel for it. They are then spoken for."""
        if not self._free.issuperset(linears):
            return None
        kinds = {(probes.size_of(one)[1], one.weight.dtype, one.weight.device, one.bias is None) for one in linears}
        are_linear = all(isinstance(linear, torch.nn.Linear) for linear in linears)
        are_tied = any(self._owners[parameter] > 1 for linear in linears for parameter in linear.parameters())
        if len(kinds) > 1 or (len(linears) > 1 and (are_tied or not are_linear)):
            return None
        inputs = tuple(name for name, has in (("bias", linears[0].bias is not None), ("residual", residual)) if has)
        epilogue = " + ".join(["acc", *inputs])
        if activation:
            epilogue = probes.epilogue_of(activation, is_gated, epilogue)
        n, k = sum(probes.size_of(linear)[0] for linear in linears), probes.size_of(linears[0])[1]
        dtype = str(linears[0].weight.dtype).removeprefix("torch.")
        need = Need(n, k, dtype, "rcr" if are_linear else "rrr", epilogue, inputs)
        self._unmet |= dict.fromkeys(linears, need)
        if not (operator := self._find(need)):
            return None
        self._free.difference_update(linears)
        for linear in linears:
            self.patch.swapped[self._names[linear]] = f"{need}, merged" if len(linears) > 1 else str(need)
        return Product(operator, linears, activation, is_gated).shared()

    def _mlp(self, module: torch.nn.Module) -> None:
        children = dict(module.named_children())
        if not (mlp := probes.read_mlp(module, [name for name, child in children.items() if probes.is_linear(child)])):
            return
        inward = [children[name] for name in mlp.inward]
        if len(set(map(probes.size_of, inward))) == 1 and (product := self._take(inward, mlp.activation, mlp.is_gated)):
            self._add(module, modules.Mlp(product, mlp), inward)
            for linear in inward:
                self._add(linear, modules.Part())

    def _projections(self, module: torch.nn.Module) -> None:
        children = dict(module.named_children())
        for names in probes.PROJECTIONS:
            linears = [children.get(name) for name in names]
            if product := self._take(linears):
                attention = modules.Attention(product, names, probes.keeps_input(module, names))
                self._add(module, attention, linears)
                for index, linear in enumerate(linears):
                    self._add(linear, modules.Projection(attention, index))
                return

    def _close(self, block: torch.nn.Module, path: str) -> dict[str, torch.nn.Module]:
        """Gives a block's layer a kernel that adds the residual, and returns the layer by its path if there is one."""
        linear = block.get_submodule(path)
        if not (product := self._take([linear], residual=True)):
            return {}
        self._add(linear, modules.Closing(product), [linear])
        return {path: linear}

    def _block(self, block: torch.nn.Module) -> None:
        if not (pattern := probes.read_block(block)):
            return
        mlp = self._changes.get(block.mlp)
        closing: dict[str, torch.nn.Module] = {}
        if probes.ends_with_o_proj(block.self_attn):
            closing |= self._close(block, "self_attn.o_proj")
        if mlp and isinstance(mlp.fusion, modules.Mlp) and mlp.fusion.outward:
            last = self._close(block, f"mlp.{mlp.fusion.outward}")
            mlp.layers.extend(self._names[linear] for linear in last.values())
            closing |= last
        if closing:
            self._add(block, modules.Block(pattern, list(closing)), list(closing.values()))


def needs_of(model: torch.nn.Module, can_be_met: Callable[[Need], bool]) -> list[Need]:
    """Returns the kernels that would fuse the most. The model is not changed."""
    needs: dict[Need, bool] = {}
    _Survey(model, lambda need: torch.empty if needs.setdefault(need, need in needs or can_be_met(need)) else None)
    return [need for need, is_met in needs.items() if is_met]


def patch_by(model: torch.nn.Module, find: Callable[[Need], Operator | None]) -> Patch:
    patch = _Survey(model, find).patch
    patch._apply()
    return patch


def patch_with(model: torch.nn.Module, operators: Mapping[Operation, Operator]) -> Patch:
    def find(need: Need) -> Operator | None:
        fitting = [operation for operation in operators if need.is_met_by(operation)]
        return operators[min(fitting, key=lambda operation: not operation.size)] if fitting else None

    patch = patch_by(model, find)
    patch.unused = [operation.name for operation in operators if not operation.is_plain]
    return patch


def gpus_of(model: torch.nn.Module) -> list[int]:
    """Returns the GPUs that hold the model, or raises if it cannot be patched."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"a model is a torch.nn.Module, and this is a {type(model).__name__}.")
    if any(vars(module).get("_fusion") for module in model.modules()):
        raise ValueError("the model is already patched. Call undo() on that patch first.")
    devices = {device for parameter in model.parameters() if (device := runtime.gpu_of(parameter)) is not None}
    if not devices:
        raise ValueError("the model is not on a GPU. Move it there first, with model.cuda().")
    return sorted(devices)


def patch(model: torch.nn.Module, library: runtime.Library) -> Patch:
    """Raises, with the model unchanged, if the kernels cannot run on a GPU that holds it."""
    for device in gpus_of(model):
        library.load_on(device)
    return patch_with(
        model, {operator.operation: operator.call_on_plain_tensors for operator in library.operators.values()}
    )
