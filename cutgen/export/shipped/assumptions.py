"""Checks what a fusion takes for granted about modules, at every call, in code that torch.compile can trace."""

from collections.abc import Mapping
from functools import partial
from types import MethodType

import torch
from torch.nn.modules import module as _torch_module

from .probes import is_intercepted


def has_global_hooks() -> bool:
    forward = _torch_module._global_forward_hooks or _torch_module._global_forward_pre_hooks
    return bool(forward or _torch_module._global_backward_hooks or _torch_module._global_backward_pre_hooks)


class Assumption:
    """Asserts that a module keeps its class, its forward and the attributes that its forward read.

    `settings` has those attributes by their paths from the module. A fusion does not call the modules at the paths in
    `skipped`, or changes what they return, so each has an assumption of its own, and must have no hooks.
    """

    def __init__(
        self, module: torch.nn.Module, skipped: list[str], settings: Mapping[str, object], path: str = ""
    ) -> None:
        prefix, label = f"{path}." if path else "", path or "its module"
        self.kind = kind = type(module)
        self.stock = getattr(kind, "_stock_class", kind)
        self.forward, self.stock_forward = kind.forward, self.stock.forward
        self.role = module._fusion.role if self.stock is not kind and module._fusion else None
        self.replaced, self.hooked = f"{label} was replaced or wrapped.", f"{label} has hooks, or its own forward."
        training = f"{label} is in training mode."
        self.settings = tuple(
            (name, _comparable(value), training if name == "training" else f"{prefix}{name} has changed.")
            for name, value in _directly_under(prefix, settings).items()
        )
        self.length = len(module) if isinstance(module, torch.nn.Sequential) else None
        self.children = tuple(
            (name, Assumption(module._modules[name], skipped, settings, prefix + name))
            for name in _directly_under(prefix, dict.fromkeys(skipped))
        )
        self.is_leaf = not (self.settings or self.children or self.length is not None)

    def why_not(self, module: torch.nn.Module) -> str | None:
        """Returns what has changed, if anything has."""
        if self.stock.forward is not self.stock_forward or (self.length is not None and len(module) != self.length):
            return self.replaced
        for name, value, reason in self.settings:
            if _comparable(getattr(module, name, None)) != value:
                return reason
        children = module._modules
        for name, assumed in self.children:
            child = children.get(name)
            if type(child) is not assumed.kind or assumed.kind.forward is not assumed.forward:
                return assumed.replaced
            if assumed.role is not None and ((fusion := child._fusion) is None or fusion.role != assumed.role):
                return assumed.replaced
            if is_intercepted(child):
                return assumed.hooked
            if assumed.is_leaf:  # most are, and this runs at every call
                if assumed.stock.forward is not assumed.stock_forward:
                    return assumed.replaced
            elif (change := assumed.why_not(child)) is not None:
                return change
        return None


def _comparable(value: object) -> object:
    """Returns a form of a setting that is equal in blocks which are alike, and that torch.compile can compare."""
    if isinstance(value, partial):
        return value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, MethodType):
        return value.__func__
    return torch.Tensor if isinstance(value, torch.Tensor) else value


def _directly_under(prefix: str, values: Mapping[str, object]) -> dict[str, object]:
    names = {path.removeprefix(prefix): value for path, value in values.items() if path.startswith(prefix)}
    return {name: value for name, value in names.items() if "." not in name}
