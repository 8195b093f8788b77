"""Finds out what a module computes by running its own forward on stand-ins for its children.

Names and classes are not trusted: models reuse `gate_proj` and `LlamaMLP`'s shape while scaling or clamping between.
This module imports nothing of cutgen's, so that an exported package can hold a copy.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"))
# The attentions that return their o_proj's output untouched. No stand-in can run one, so they go by name.
_ENDS_WITH_O_PROJ = re.compile(r"transformers\..*\.(Llama|Mistral|Mixtral|Qwen[23](Moe)?|Gemma|Phi3)Attention")
_BLOCK = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_BOOKKEEPING = {*vars(torch.nn.Module()), "_note"} - {"training"}


class Mlp(NamedTuple):
    """`inward` are the layers that read the input, gate first. `outward` reads the activation, if any layer does.

    `skipped` are the paths of its other modules, and `settings` the attributes that it and they read.
    """

    inward: tuple[str, ...]
    activation: str
    is_gated: bool
    outward: str | None
    skipped: list[str]
    settings: dict[str, object]


class Block(NamedTuple):
    """A block hands its `parameters` on to its attention. `skipped` and `settings` are as for an MLP."""

    parameters: tuple[str, ...]
    defaults: dict[str, object]
    skipped: list[str]
    settings: dict[str, object]


def activate(accumulators: torch.Tensor, activation: str, is_gated: bool) -> torch.Tensor:
    if not is_gated:
        return ACTIVATIONS[activation](accumulators)
    gate, up = accumulators.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def epilogue_of(activation: str, is_gated: bool, accumulators: str) -> str:
    """Returns `activate` as an epilogue. `accumulators` is what an activation without a gate reads."""
    value = "gate" if is_gated else accumulators
    activated = f"relu({value}) * relu({value})" if activation == "relu2" else f"{activation}({value})"
    return f"{activated} * up" if is_gated else activated


def is_linear(module: torch.nn.Module) -> bool:
    kind = type(module)
    return kind is torch.nn.Linear or (kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."))


def size_of(linear: torch.nn.Module) -> tuple[int, int]:
    """Returns a layer's N and K. GPT-2's Conv1D stores the transpose."""
    rows, cols = linear.weight.shape
    return (rows, cols) if isinstance(linear, torch.nn.Linear) else (cols, rows)


def ends_with_o_proj(attention: torch.nn.Module) -> bool:
    return bool(_ENDS_WITH_O_PROJ.fullmatch(f"{type(attention).__module__}.{type(attention).__name__}"))


def is_intercepted(module: torch.nn.Module) -> bool:
    """Returns whether calling the module runs more than its class's forward."""
    own = module.__dict__  # quicker than attributes, which go through Module.__getattr__'s slot
    if own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return True
    return "forward" in own


def _sample(seed: int, width: int = 128) -> torch.Tensor:
    """Returns values from 0.01 to 1000, with both signs: enough to tell the GELUs apart, and to meet any clamp."""
    generator = torch.Generator().manual_seed(seed)
    uniform = torch.rand((2, 1, 4, width), generator=generator, dtype=torch.float64, device="cpu")
    return 10 ** (5 * uniform[0] - 2) * (uniform[1] - 0.5).sign()


class _StandIn(torch.nn.Module):
    def __init__(self, seed: int, width: int = 128) -> None:
        super().__init__()
        self.output, self.is_attention = _sample(seed, width), False
        self.calls: list[tuple[tuple[object, ...], dict[str, object]]] = []

    def forward(self, *args: object, **kwargs: object) -> torch.Tensor | tuple[torch.Tensor, None]:
        self.calls.append((args, kwargs))
        return (self.output.clone(), None) if self.is_attention else self.output.clone()

    def read(self, expected: torch.Tensor) -> bool:
        """Returns whether the stand-in was called once, with just this tensor."""
        arguments = [(len(args), kwargs) for args, kwargs in self.calls]
        return arguments == [(1, {})] and _same(self.calls[0][0][0], expected)


def _same(got: object, expected: torch.Tensor) -> bool:
    if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(torch.allclose(got, expected, rtol=1e-6, atol=1e-6))


@cache
def _observed(kind: Any) -> type[torch.nn.Module]:
    """Returns a subclass of a module class, whose instances pass each setting that is read to their `_note`."""

    def __getattribute__(self: torch.nn.Module, name: str) -> object:
        value = kind.__getattribute__(self, name)
        is_method = inspect.ismethod(value) and value.__self__ is self
        if not (is_method or name in _BOOKKEEPING or name.startswith("__")):
            self._note(name, value)
        return value

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or callable(value) or isinstance(value, int | float | str | torch.dtype)


class _Run:
    """Runs a copy of a module, in evaluation mode, on stand-ins for some of its children.

    `result` is None if the rest of the module has hooks, reads a weight or anything else that could change unnoticed,
    or will not run so. `skipped` has the paths of that rest, and `settings` the attributes that were read.
    """

    def __init__(
        self, module: torch.nn.Module, stand_ins: Mapping[str, torch.nn.Module], /, *args: object, **kwargs: object
    ) -> None:
        self.skipped: list[str] = []
        self.settings: dict[str, object] = {}
        try:
            self.result = self._copy(module, "", stand_ins).forward(*args, **kwargs)
        except Exception:  # whatever it wanted of its real children, it is not the pattern
            self.result = None

    def _may_read(self, value: object) -> bool:
        return _is_constant(value)

    def _copy(self, module: torch.nn.Module, prefix: str, stand_ins: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
        def note(name: str, value: object) -> None:
            if not self._may_read(value):
                raise TypeError(name)
            self.settings[prefix + name] = value

        if prefix and (is_intercepted(module) or module._parameters or module._buffers):
            raise TypeError(prefix)
        if prefix and type(module) is torch.nn.Dropout and module.p == 0:  # the same in training mode
            note("p", module.p)
            return torch.nn.Identity()
        children = dict(module._modules)
        for name, child in children.items():
            if name in stand_ins:
                children[name] = stand_ins[name]
            elif child is not None:
                self.skipped.append(prefix + name)
                children[name] = self._copy(child, f"{prefix}{name}.", {})
        twin = object.__new__(_observed(module.__class__))
        vars(twin).update(vars(module), _modules=children, _parameters={}, _buffers={}, training=False, _note=note)
        vars(twin).pop("_compiled_call_impl", None)
        return twin


class _RunOnce(_Run):
    """Runs a module that is described and not patched, so that no setting can change afterwards."""

    def _may_read(self, value: object) -> bool:
        return True


def read_mlp(module: torch.nn.Module, linears: list[str]) -> Mlp | None:
    """Recognises a module that is an activation or a gate on its first layers, and then perhaps one more layer."""
    if not 1 <= len(linears) <= 3 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    stand_ins, x = {name: _StandIn(seed) for seed, name in enumerate(linears, 1)}, _sample(0)
    run = _Run(module, stand_ins, x.clone())
    inward = [name for name in linears if stand_ins[name].read(x)]
    outward = [name for name in linears if name not in inward]
    if len(inward) not in (1, 2) or len(outward) > 1 or module._parameters or module._buffers:
        return None
    if outward and not _same(run.result, stand_ins[outward[0]].output):
        return None
    for order in (inward, inward[::-1]):
        accumulators = torch.cat([stand_ins[name].output for name in order], -1)
        for name in ACTIVATIONS:
            for is_gated in (True, False) if len(inward) == 1 else (True,):
                hidden = activate(accumulators, name, is_gated)
                if stand_ins[outward[0]].read(hidden) if outward else _same(run.result, hidden):
                    return Mlp(tuple(order), name, is_gated, outward[0] if outward else None, run.skipped, run.settings)
    return None


def count_required(module: torch.nn.Module) -> int:
    """Returns how many positional arguments a module's forward needs."""
    parameters = inspect.signature(module.forward).parameters.values()
    return sum(p.default is p.empty for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def _all_read_input(
    run: type[_Run], attention: torch.nn.Module, linears: Sequence[str], copies: int, /, **others: object
) -> bool:
    """Returns whether these layers all read the input, which the module is given as its first `copies` arguments."""
    layers = {name: attention._modules[name] for name in linears}
    stand_ins = {name: torch.nn.Identity() for name in attention._modules}
    stand_ins |= {name: _StandIn(1, layer.out_features) for name, layer in layers.items()}
    width, is_kept = layers[linears[0]].in_features, []

    def look(_layer: torch.nn.Module, args: tuple[object, ...]) -> None:
        is_kept.append(_same(args[0], _sample(0, width)))
        if len(is_kept) == len(linears):
            raise StopIteration  # the rest of the forward needs its real arguments

    for name in linears:
        stand_ins[name].register_forward_pre_hook(look)
    run(attention, stand_ins, *[_sample(0, width)] * copies, **others)
    return len(is_kept) == len(linears) and all(is_kept)


def keeps_input(attention: torch.nn.Module, linears: Sequence[str]) -> bool:
    """Returns whether a module is known to call each of these layers without writing to its input on the way."""
    if type(attention).__module__.startswith("transformers."):
        return True  # they can all be trained, and autograd forbids such a write
    return _all_read_input(_Run, attention, linears, count_required(attention))


def shares_input(attention: torch.nn.Module, linears: Sequence[str]) -> bool:
    """Returns whether these layers all read a module's first argument. A patch checks that at each call instead."""
    names = list(inspect.signature(attention.forward).parameters)
    others: dict[str, object] = dict.fromkeys(names[1 : count_required(attention)])
    if "position_embeddings" in names:
        others["position_embeddings"] = (_sample(0, 1),) * 2
    return _all_read_input(_RunOnce, attention, linears, 1, **others)


def read_block(block: torch.nn.Module) -> Block | None:
    """Recognises a pre-norm block that adds its attention, and then its MLP, to the stream."""
    if any(block._modules.get(name) is None for name in _BLOCK) or block._parameters or block._buffers:
        return None
    stream, *rest = inspect.signature(block.forward).parameters.values()
    named = [parameter for parameter in rest if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if stream.name != "hidden_states" or [p.kind for p in rest[len(named) :]] != [inspect.Parameter.VAR_KEYWORD]:
        return None
    first, attention, second, mlp = stand_ins = [_StandIn(seed) for seed in range(1, 5)]
    attention.is_attention, x = True, _sample(0)
    marks = {name: object() for name in (*(parameter.name for parameter in named), "any_other")}
    run = _Run(block, dict(zip(_BLOCK, stand_ins, strict=True)), x.clone(), **marks)
    if run.result is None or len(attention.calls) != 1:
        return None
    (args, kwargs), middle = attention.calls[0], x + attention.output
    attends = not args and _same(kwargs.pop("hidden_states", None), first.output) and kwargs == marks
    adds = second.read(middle) and mlp.read(second.output) and _same(run.result, middle + mlp.output)
    if not (first.read(x) and attends and adds):
        return None
    theirs = {name: p.default for name, p in inspect.signature(block.self_attn.forward).parameters.items()}
    defaults = {p.name: p.default for p in named if p.default not in (p.empty, theirs.get(p.name, p.empty))}
    return Block(tuple(p.name for p in (stream, *named)), defaults, run.skipped, run.settings)
