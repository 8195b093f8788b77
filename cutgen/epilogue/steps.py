"""The steps that follow an epilogue's expression. Each is one class, here or in rows/, and one C++ header."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.signature import Argument, Extent
from cutgen.epilogue.bounds import Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart
from cutgen.epilogue.expr import Call, Expr, to_torch
from cutgen.epilogue.norm import norm_bounds
from cutgen.epilogue.quantise import BLOCK, SMALLEST_AMAX, amax_bounds, scale_bounds, sum_bounds

if TYPE_CHECKING:
    from torch import Tensor

SQUARES_BLOCK = 64  # the columns in one partial sum of squares
RESIDUAL_OUT = "residual_out"
_ANY_OUT = Argument("out", "output", "fp32", Extent("m"), Extent("n"))

# Takes the fp32 value, the tensors and keyword sizes by name, and a dict for further outputs. Returns the new
# value, or an object whose `to(dtype)` gives it.
TorchStep = Callable[["Tensor", dict[str, Any], dict[str, "Tensor"]], Any]


@dataclass(frozen=True)
class Step:
    """One thing that an epilogue does with its values. The defaults are those of a step that does nothing."""

    RULE: ClassVar[str]  # the name of `check`'s rule against a kernel that cannot run it
    WHAT: ClassVar[str]  # what that rule's message calls it
    OPTION: ClassVar[str]  # the option that asks for it
    PLACE: ClassVar[int] = 9  # of its arguments among the other steps', lowest first
    HEADER: ClassVar[str] = ""  # in epilogue/steps/, where it is one of the C++ Spec's `Steps`
    REGISTERS: ClassVar[int] = 0  # that it takes from a thread's accumulators, after the mainloop

    @property
    def columns(self) -> int:
        """Returns how many neighbouring columns the step must see at once."""
        return 1

    @property
    def cpp(self) -> str:
        """Returns the step's type in the namespace cutgen::step."""
        return type(self).__name__

    def left_of(self, out: Argument) -> Argument | None:
        """Returns what the step leaves of `out`, which is always its first columns."""
        return out

    def arguments(self, out: Argument) -> list[Argument]:
        """Returns the arguments that follow `out`."""
        return []

    def last_arguments(self, out: Argument) -> list[Argument]:
        """Returns the arguments that follow the expression's inputs."""
        return []

    def formula(self, value: str) -> str:
        return value

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        """Yields the bounds of its own outputs, and updates `part` for the next step."""
        return iter(())

    def in_torch(self, torch: ModuleType) -> TorchStep:
        """Returns the step in PyTorch, as a function that torch.compile can trace."""
        return lambda value, tensors, outputs: value


def _for_blocks(name: str, out: Argument, block: int | None, row_major: bool) -> Argument:
    """Returns an fp32 output with a value for each `block` columns of `out`; or with None, for each row."""
    assert out.cols
    columns = replace(out.cols, group=block) if block else None
    return Argument(name, "output", "fp32", out.rows, columns, row_major, has_padding=out.has_padding)


def in_blocks(torch: ModuleType, value: "Tensor", block: int, fill: float = 0.0) -> "Tensor":
    padding = -value.shape[-1] % block
    return (torch.nn.functional.pad(value, (0, padding), value=fill) if padding else value).unflatten(-1, (-1, block))


@dataclass(frozen=True)
class Store(Step):
    """Stores another expression of the same accumulators and inputs, as a further matrix."""

    RULE, WHAT, OPTION, PLACE, REGISTERS = "store", "--store", "store", 3, 16
    name: str
    dtype: str
    expr: Expr

    def arguments(self, out: Argument) -> list[Argument]:
        return [replace(out, name=self.name, dtype=self.dtype, prefix="also_")]

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        part.known[self.name] = stored = bound(self.expr, part.known).broadcast_to(part.out.value.shape)
        yield Expected(self.name, part.index, stored)

    def in_torch(self, torch: ModuleType) -> TorchStep:
        name, compute, dtype = self.name, to_torch(self.expr, torch), DTYPES[self.dtype].in_torch(torch)

        def run(value: "Tensor", tensors: dict[str, "Tensor"], outputs: dict[str, "Tensor"]) -> "Tensor":
            tensors[name] = compute(tensors)
            outputs[name] = tensors[name].to(dtype)
            return value

        return run


@dataclass(frozen=True)
class StoreResidual(Store):
    """Stores the residual stream, where an RMSNorm begins."""

    RULE, WHAT, OPTION = "norm", "a norm", "norm"


@dataclass(frozen=True)
class Squares(Step):
    """Sums the squares of the residual stream over blocks of columns, for the GEMM that finishes its RMSNorm."""

    RULE, WHAT, OPTION, PLACE, HEADER = "norm", "a norm", "norm", 1, "squares.hpp"

    @property
    def columns(self) -> int:
        return SQUARES_BLOCK

    def arguments(self, out: Argument) -> list[Argument]:
        return [_for_blocks("squares", out, SQUARES_BLOCK, row_major=True)]

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        squares = bound(Call("power", (RESIDUAL_OUT, 2.0)), part.known)
        yield Expected("squares", part.index_of_blocks(SQUARES_BLOCK), sum_bounds(squares, SQUARES_BLOCK))

    def in_torch(self, torch: ModuleType) -> TorchStep:
        def run(value: "Tensor", tensors: dict[str, "Tensor"], outputs: dict[str, "Tensor"]) -> "Tensor":
            outputs["squares"] = in_blocks(torch, tensors[RESIDUAL_OUT], SQUARES_BLOCK).square().sum(-1)
            return value

        return run


@dataclass(frozen=True)
class FinishNorm(Step):
    """Marks a kernel that adds up an earlier one's `Squares`. Its expression then divides by their root."""

    RULE, WHAT, OPTION = "norm", "a norm", "norm"


@dataclass(frozen=True)
class Norm(Step):
    """Normalises whole rows. A GEMM whose tile cannot hold one hands it to the norm kernel, in a second launch."""

    RULE, WHAT, OPTION = "norm", "a norm", "norm"
    kind: str  # rms or layer
    has_bias: bool
    has_offset: bool  # it multiplies by 1 + weight
    dtype: str  # of the weight and the bias
    is_standalone: bool = False  # only the norm kernel runs it, whose reductions have a tighter bound than a GEMM's

    def last_arguments(self, out: Argument) -> list[Argument]:
        names = ("norm_weight", "norm_bias") if self.has_bias else ("norm_weight",)
        vectors = (Argument(name, "input", self.dtype, None, out.cols) for name in names)
        return [Argument("eps", "input", "fp32", None, None), *vectors]

    def formula(self, value: str) -> str:
        weight = "(1 + norm_weight)" if self.has_offset else "norm_weight"
        return f"{self.kind}_norm({value}, eps) * {weight}{' + norm_bias' if self.has_bias else ''}"

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        batches = part.index[0]
        weight, bias = part.read("norm_weight", batches), part.read("norm_bias", batches) if self.has_bias else None
        # The longest chain of additions in the norm kernel: a thread's, then the lanes' and the warps'.
        additions = 32 + part.out.value.shape[-1] // 8192 if self.is_standalone else None
        eps = part.read("eps", batches)
        part.out = norm_bounds(part.out, self.kind, eps, weight, bias, self.has_offset, additions, self.is_standalone)
        return iter(())

    def in_torch(self, torch: ModuleType) -> TorchStep:
        centres, has_offset, has_bias = self.kind == "layer", self.has_offset, self.has_bias

        def run(value: "Tensor", tensors: dict[str, "Tensor"], outputs: dict[str, "Tensor"]) -> "Tensor":
            weight = tensors["norm_weight"].float() + 1 if has_offset else tensors["norm_weight"].float()
            if centres:
                variance, mean = torch.var_mean(value, -1, correction=0, keepdim=True)
                value = (value - mean) * torch.rsqrt(variance + tensors["eps"]) * weight
            else:
                value = value * torch.rsqrt(value.square().mean(-1, keepdim=True) + tensors["eps"]) * weight
            return value + tensors["norm_bias"].float() if has_bias else value

        return run


@dataclass(frozen=True)
class Amax(Step):
    """Raises a running maximum to the largest magnitude of the output."""

    RULE, WHAT, OPTION, PLACE, HEADER = "amax", "--amax", "amax", 2, "amax.hpp"

    def arguments(self, out: Argument) -> list[Argument]:
        return [Argument("amax", "output", "fp32", None, None, updated=True)]

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        rows, before = amax_bounds(part.out, None), part.read("amax")
        value, low, high = (np.maximum(before, end.max(initial=0)) for end in rows.ends)
        yield Expected("amax", (), Bounds(value, low, high if part.is_whole else np.full_like(high, np.inf)))

    def in_torch(self, torch: ModuleType) -> TorchStep:
        def run(value: "Tensor", tensors: dict[str, "Tensor"], outputs: dict[str, "Tensor"]) -> "Tensor":
            outputs["amax"] = torch.maximum(tensors["amax"], value.abs().max())
            return value

        return run


@dataclass(frozen=True)
class ScaleOut(Step):
    """Divides an 8-bit output by a scale: one that is given, or one computed for each row or each block of a row."""

    RULE, WHAT, OPTION, PLACE, HEADER = "quantised-output", "an 8-bit output", "out_dtype", 0, "scale_out.hpp"
    kind: str  # tensor, row or 1x128
    dtype: str

    @property
    def _block(self) -> int | None:
        return BLOCK if self.kind == "1x128" else None

    @property
    def columns(self) -> int:
        return self._block or 1

    @property
    def scaling(self) -> str:
        """Returns the value of cutgen::Scaling that stands for this kind of scale."""
        return "block" if self._block else self.kind

    @property
    def cpp(self) -> str:
        return f"ScaleOut<cutgen::Scaling::{self.scaling}, Type::{self.dtype}>"

    def arguments(self, out: Argument) -> list[Argument]:
        if self.kind == "tensor":
            return [Argument("out_scale", "input", "fp32", None, None)]
        return [_for_blocks("out_scale", out, self._block, row_major=False)]  # a K tile of the next GEMM reads a column

    def formula(self, value: str) -> str:
        match ast.parse(value, mode="eval").body:
            case ast.Name() | ast.Call() | ast.BinOp(op=ast.Mult() | ast.Div()):
                return f"{value} / out_scale"
        return f"({value}) / out_scale"

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        batches, rows, _ = part.index
        if self.kind != "tensor":
            index = part.index_of_blocks(BLOCK) if self._block else (batches, rows, None)
            yield Expected("out_scale", index, scale_bounds(part.out, self.dtype, self._block))
        part.scales = lambda read_after: read_after("out_scale", batches, rows, part.block_of_each_column(BLOCK))

    def in_torch(self, torch: ModuleType) -> TorchStep:
        is_given, block = self.kind == "tensor", self._block
        is_integer, largest, dtype = self.dtype == "int8", LARGEST[self.dtype], DTYPES[self.dtype].in_torch(torch)

        def run(value: "Tensor", tensors: dict[str, "Tensor"], outputs: dict[str, "Tensor"]) -> "Tensor":
            blocks = in_blocks(torch, value, block) if block else value
            if is_given:
                scale = tensors["out_scale"]
            else:
                scale = blocks.abs().amax(-1, keepdim=True).clamp(min=SMALLEST_AMAX) / largest
                outputs["out_scale"] = scale.squeeze(-1) if block else scale
            blocks = blocks / scale
            blocks = blocks.round().clamp(-128, 127) if is_integer else blocks.clamp(-largest, largest)
            blocks = blocks.to(dtype)  # before flattening, so that the cast has the same shape as the reduction
            return blocks.flatten(-2)[..., : value.shape[-1]] if block else blocks

        return run


def stored_of(steps: Sequence[Step], out: Argument) -> Argument | None:
    """Returns what is left of `out` after the steps. Only the last may take any of it."""
    return steps[-1].left_of(out) if steps else out


def arguments_of(steps: Sequence[Step], out: Argument) -> list[Argument]:
    """Returns what is left of `out`, and then the steps' arguments in the order that callers rely on."""
    own = (own for step in sorted(steps, key=lambda step: step.PLACE) for own in step.arguments(out))
    return [*filter(None, [stored_of(steps, out)]), *own]


def expected_of(steps: Sequence[Step], part: OutputPart) -> Iterator[Expected]:
    """Yields the bounds of each step's outputs, and last those of `out`."""
    for step in steps:
        yield from step.expected(part)
    if stored_of(steps, _ANY_OUT):
        yield Expected("out", part.index, part.out, part.scales)


def steps_in_torch(
    steps: Sequence[Step], dtype: str, torch: ModuleType
) -> Callable[["Tensor", Mapping[str, "Tensor"]], list["Tensor"]]:
    """Returns a function from the fp32 value and the named tensors to the outputs, in the Signature's order."""
    forms, out_dtype = [step.in_torch(torch) for step in steps], DTYPES[dtype].in_torch(torch)
    names = [argument.name for argument in arguments_of(steps, _ANY_OUT) if argument.role == "output"]

    def run(value: "Tensor", given: Mapping[str, "Tensor"]) -> list["Tensor"]:
        tensors = dict(given)
        outputs: dict[str, Tensor] = {}
        for form in forms:
            value = form(value, tensors, outputs)
        return [outputs[name] if name in outputs else value.to(out_dtype) for name in names]

    return run
