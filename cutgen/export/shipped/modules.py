"""A patched module runs its fusion while that computes the stock result, and its stock forward otherwise."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from . import probes
from .assumptions import Assumption, has_global_hooks
from .probes import is_intercepted
from .products import Product, merge, with_own_storage

Forward = Callable[..., object]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_APART = "a merged weight or bias was replaced. Call undo() and patch again to merge the new one."


def patched_class(stock: Any) -> type[torch.nn.Module]:
    """Returns a subclass whose instances run their `_fusion`, and are stock modules if they have none.

    `stock` is a subclass of torch.nn.Module. The result keeps its name, by which other libraries find blocks.
    """

    # A wrapper such as accelerate's may keep this function after an undo, or bind it to a copy, so it uses no super().
    @wraps(stock.forward)
    def forward(self: torch.nn.Module, *args: object, **kwargs: object) -> object:
        fusion = getattr(self, "_fusion", None)
        if fusion is None:
            return stock.forward(self, *args, **kwargs)
        return fusion.forward(self, stock.forward, args, kwargs)

    def _apply(self: torch.nn.Module, *args: object, **kwargs: object) -> torch.nn.Module:
        fusion = self._fusion
        before = fusion and fusion.addresses(self)
        stock._apply(self, *args, **kwargs)
        if fusion and set(before).isdisjoint(fusion.addresses(self)):  # nobody else holds what `to` has just made
            fusion.merge(self)
        return self

    def _save_to_state_dict(self: torch.nn.Module, destination: dict[str, Tensor], prefix: str, *rest: bool) -> None:
        stock._save_to_state_dict(self, destination, prefix, *rest)
        for name in (prefix + "weight", prefix + "bias"):
            if self._fusion and self._fusion.is_part and name in destination:
                destination[name] = with_own_storage(destination[name])

    def __reduce_ex__(self: torch.nn.Module, protocol: int) -> object:
        """Copies and pickles are stock modules."""
        if type(self) is not patched:
            return stock.__reduce_ex__(self, protocol)
        state = stock.__getstate__(self)
        return object.__new__, (stock,), {name: own for name, own in state.items() if name != "_fusion"}

    methods = {method.__name__: method for method in (_apply, _save_to_state_dict, __reduce_ex__)}
    members = {"__module__": stock.__module__, "_stock_class": stock, "_fusion": None, "forward": forward}
    patched = type(stock.__name__, (stock,), methods | members)
    return patched


class Fusion:
    """Stands in for a module's forward. It holds no module and no tensor, and looks them up at each call.

    `linears` names the children that `product` multiplies by; with none, that is the module itself.
    """

    is_part = False  # whether the module's parameters are views of merged ones

    def __init__(
        self,
        product: Product | None = None,
        linears: Sequence[str] = (),
        skipped: Sequence[str] = (),
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self.product, self.linears, self.role = product, tuple(linears), type(self).__name__
        self._assumes = [*linears, *skipped], settings or {}
        self.latest_reason: str | None = None  # why the latest call did not run the kernel

    def __deepcopy__(self, memo: object) -> None:
        """Copies as None: a parametrized module is copied with its attributes, and its copy must be stock."""

    def attach(self, module: torch.nn.Module) -> None:
        """Notes the module as it is, once its children are patched too."""
        self.assumed = Assumption(module, *self._assumes)
        self.merge(module)

    def layers(self, module: torch.nn.Module) -> list[torch.nn.Module]:
        children = module._modules
        return [children[name] for name in self.linears] if self.linears else [module]

    def _mergeable(self, module: torch.nn.Module) -> list[Tensor]:
        layers = [module._modules.get(name) for name in self.linears]
        if not self.product or len(layers) < 2 or not all(getattr(layer, "_fusion", None) for layer in layers):
            return []
        return [] if isinstance(parameters := self.product.parameters(layers), str) else parameters

    def addresses(self, module: torch.nn.Module) -> list[int]:
        return [parameter.data_ptr() for parameter in self._mergeable(module)]

    def merge(self, module: torch.nn.Module) -> None:
        parameters = self._mergeable(module)
        if parameters and not (parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            merge(self.layers(module))

    def why_not(self, module: torch.nn.Module) -> str | None:
        """Returns what has changed in the modules that this fusion stands in for, if anything has."""
        if self.assumed.children and has_global_hooks():
            return "there are hooks on all modules."
        return self.assumed.why_not(module)

    def _parameters(self, layers: Sequence[torch.nn.Module]) -> list[Tensor] | str:
        if self.product is None:
            return []
        parameters = self.product.parameters(layers)
        if len(layers) == 1 or isinstance(parameters, str) or is_compiling():
            return parameters
        return parameters if self.product.are_merged(parameters) else _APART

    def why_fallen_back(self, module: torch.nn.Module) -> str | None:
        state = self.why_not(module) or self._parameters(self.layers(module))
        return state if isinstance(state, str) else None

    def multiply(self, layers: Sequence[torch.nn.Module], x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        """Returns the kernel's result, or None if it does not suit these tensors."""
        assert self.product is not None
        parameters = self._parameters(layers)
        if isinstance(parameters, str):
            self.latest_reason = parameters
            return None
        self.latest_reason = reason = self.product.why_not_now(x, residual)
        return self.product.run(x, residual, parameters) if reason is None else None

    def forward(self, module: torch.nn.Module, stock: Forward, args: Args, kwargs: Kwargs) -> object:
        result = None
        if len(args) + len(kwargs) == 1:
            result = self.fused(module, args[0] if args else next(iter(kwargs.values())))
        return stock(module, *args, **kwargs) if result is None else result

    def fused(self, module: torch.nn.Module, x: Tensor) -> Tensor | None:
        """Returns the result for a module's one input, or None to have the stock forward compute it."""
        return None


class Linear(Fusion):
    def fused(self, module: torch.nn.Module, x: Tensor) -> Tensor | None:
        return self.multiply([module], x) if self.why_not(module) is None else None


class Part(Fusion):
    """Marks a gate or up layer, whose weight its MLP's kernel reads."""

    is_part = True


class Mlp(Fusion):
    """Runs one kernel up to the activation."""

    def __init__(self, product: Product, pattern: probes.Mlp) -> None:
        super().__init__(product, pattern.inward, pattern.skipped, pattern.settings)
        self.outward = pattern.outward

    def fused(self, module: torch.nn.Module, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        """Runs the MLP. A block gives `residual` once it has seen that the last layer can add it."""
        hidden = self.multiply(self.layers(module), x) if self.why_not(module) is None else None
        if hidden is None or self.outward is None:
            return hidden
        last = module._modules[self.outward]
        if residual is None:
            return last(hidden)
        total = last._fusion.multiply([last], hidden, residual)
        return residual + last(hidden) if total is None else total


class _Call(threading.local):
    """Holds what a module hands to its children for the length of one call, in one thread."""

    def __init__(self) -> None:
        self.layers: list[torch.nn.Module] | None = None
        self.projected: tuple[Tensor, int | None, list[Tensor | None]] | None = None
        self.residual: Tensor | None = None


class Attention(Fusion):
    """Runs the stock forward, during which the first of the query, key and value layers computes all three."""

    def __init__(self, product: Product, linears: Sequence[str], keeps_input: bool) -> None:
        super().__init__(product, linears)
        self.keeps_input, self.call = keeps_input, _Call()

    def forward(self, module: torch.nn.Module, stock: Forward, args: Args, kwargs: Kwargs) -> object:
        if self.why_not(module) is not None:
            return stock(module, *args, **kwargs)
        self.call.layers = self.layers(module)
        try:
            return stock(module, *args, **kwargs)
        finally:
            self.call.layers = self.call.projected = None

    def project(self, index: int, x: Tensor) -> Tensor | None:
        call = self.call
        if call.layers is None:
            return None
        is_counted = type(x) is Tensor and not is_compiling() and not x.is_inference()
        version = x._version if is_counted else None
        if call.projected is None:
            if not is_counted and not self.keeps_input:
                self.latest_reason = (
                    "the attention may write to its input, which only an eager call outside inference mode shows."
                )
                return None
            if (merged := self.multiply(call.layers, x)) is None:
                return None
            assert self.product is not None
            # Autograd forbids writing to a part that `split` made. This split needs only that `merged` is not written.
            call.projected = x, version, list(merged.unsafe_split_with_sizes(self.product.widths, -1))
        source, source_version, parts = call.projected
        if source is not x or source_version != version:
            return None
        part, parts[index] = parts[index], None  # a second call must not share the first one's result
        return part


class Projection(Part):
    """Takes a query, key or value layer's result from the product of all three."""

    def __init__(self, attention: Attention, index: int) -> None:
        super().__init__()
        self.attention, self.index, self.role = attention, index, attention.linears[index]

    def fused(self, module: torch.nn.Module, x: Tensor) -> Tensor | None:
        return self.attention.project(self.index, x)


class Closing(Fusion):
    """Runs the last layer of an attention or an MLP, whose kernel adds the residual that a block offers."""

    def __init__(self, product: Product) -> None:
        super().__init__(product)
        self.call = _Call()

    def fused(self, module: torch.nn.Module, x: Tensor) -> Tensor | None:
        if self.call.residual is None:
            return None
        total = self.multiply([module], x, self.call.residual)
        if total is not None:
            self.call.residual = None
        return total


class Block(Fusion):
    """Runs a pre-norm block with each residual add inside the kernel before it."""

    def __init__(self, pattern: probes.Block, closing: Sequence[str]) -> None:
        """`closing` has the paths of the layers that add a residual."""
        super().__init__(None, (), [*pattern.skipped, "self_attn", "mlp", *closing], pattern.settings)
        self.parameters, self.defaults = pattern.parameters, pattern.defaults
        self.closes_attention, self.closes_mlp = closing[0].startswith("self_attn."), closing[-1].startswith("mlp.")

    def why_not(self, module: torch.nn.Module) -> str | None:
        reason = super().why_not(module)
        if reason is None and self.closes_attention:
            # A hook inside the attention could call o_proj, and take the residual that is on offer.
            for name, child in module._modules["self_attn"]._modules.items():
                if child is not None and is_intercepted(child):
                    return f"self_attn.{name} has hooks, or its own forward."
        return reason

    def forward(self, module: torch.nn.Module, stock: Forward, args: Args, kwargs: Kwargs) -> object:
        if self.why_not(module) is not None:
            return stock(module, *args, **kwargs)
        given = {**self.defaults, **{self.parameters[i]: value for i, value in enumerate(args)}, **kwargs}
        children, stream = module._modules, given["hidden_states"]
        given["hidden_states"] = children["input_layernorm"](stream)
        stream = self._attend(children["self_attn"], stream, given)
        normed, mlp = children["post_attention_layernorm"](stream), children["mlp"]
        total = mlp._fusion.fused(mlp, normed, stream) if self.closes_mlp else None
        return stream + mlp(normed) if total is None else total

    def _attend(self, attention: torch.nn.Module, residual: Tensor, given: Kwargs) -> Tensor:
        # `why_not` has seen that the attention has no hooks, so Module.__call__ would only cost host time.
        attend = attention.forward if type(attention).__call__ is torch.nn.Module.__call__ else attention
        if not self.closes_attention:
            return residual + attend(**given)[0]
        call = attention._modules["o_proj"]._fusion.call
        call.residual = residual
        try:
            attended = attend(**given)[0]
            return attended if call.residual is None else residual + attended
        finally:
            call.residual = None
