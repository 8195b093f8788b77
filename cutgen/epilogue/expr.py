"""A parsed expression, and the text and C++ that it prints as."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from cutgen.epilogue.ops import OPS, Op

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
TorchForm = Callable[[Mapping[str, "Tensor"]], "Tensor"]


@dataclass(frozen=True)
class Call:
    op: str
    args: tuple["Expr", ...]


# A name, a constant that fp32 holds exactly, or an operation.
Expr = str | float | Call


def fold(expr: Expr, leaf: Callable[[str | float], T], apply: Callable[[Op, list[T]], T]) -> T:
    """Evaluates an expression from the leaves up, with `leaf` for names and constants and `apply` for operations."""
    if isinstance(expr, Call):
        return apply(OPS[expr.op], [fold(arg, leaf, apply) for arg in expr.args])
    return leaf(expr)


def names(expr: Expr) -> list[str]:
    """Returns the names that an expression reads, in order of first use."""
    used: list[str] = fold(
        expr, lambda leaf: [leaf] if isinstance(leaf, str) else [], lambda _, args: [n for arg in args for n in arg]
    )
    return list(dict.fromkeys(used))


def picked(name: str) -> tuple[str, str] | None:
    """Returns the table and the ids in a name such as table[ids]."""
    table, _, ids = name.removesuffix("]").partition("[")
    return (table, ids) if ids else None


def substitute(expr: Expr, values: Mapping[str, Expr], narrow: bool = False) -> Expr:
    """Replaces names, and with `narrow` takes the operations that suffice for a 16-bit output."""
    return fold(
        expr,
        lambda leaf: values.get(leaf, leaf) if isinstance(leaf, str) else leaf,
        lambda op, args: Call((narrow and op.for_16_bits) or op.name, tuple(args)),
    )


def to_torch(expr: Expr, torch: ModuleType) -> TorchForm:
    """Returns the expression as a function of named tensors, which torch.compile can trace into one kernel."""
    anchor = names(expr)[:1]

    def leaf(value: str | float) -> TorchForm:
        if isinstance(value, str):
            return lambda known: known[value]
        return lambda known: torch.full((), value, device=known[(anchor or list(known))[0]].device)

    def apply(op: Op, args: list[TorchForm]) -> TorchForm:
        form = op.torch
        return lambda known: form(torch, *[arg(known) for arg in args])

    return fold(expr, leaf, apply)


def _number(value: float) -> str:
    """Returns the shortest text that reads back as the same fp32."""
    return repr(float(np.format_float_scientific(np.float32(value), unique=True)))


_ATOM = 9  # the precedence of a name, a number or a call, which never needs parentheses


def _operands(op: Op, args: Sequence[tuple[str, int]]) -> list[str]:
    """Returns an operator's operands, in parentheses where needed. Floating point is not associative."""
    chains = op.name in ("add", "sub", "mul", "div", "and", "or")
    return [
        text if binds > op.precedence or (binds == op.precedence and chains and i == 0) else f"({text})"
        for i, (text, binds) in enumerate(args)
    ]


def to_text(expr: Expr) -> str:
    """Returns an expression's canonical spelling, which parses back to the same expression."""

    def apply(op: Op, args: list[tuple[str, int]]) -> tuple[str, int]:
        if op.symbol is None:
            return f"{op.name}({', '.join(text for text, _ in args)})", _ATOM
        operands = _operands(op, args)
        return (op.symbol + operands[0] if op.arity == 1 else f" {op.symbol} ".join(operands)), op.precedence

    text, _ = fold(expr, lambda x: (x if isinstance(x, str) else _number(x).removesuffix(".0"), _ATOM), apply)
    return text


def to_cpp(expr: Expr, variables: Mapping[str, str], width: int = 80) -> list[str]:
    """Returns the C++ statements that compute and return the expression. Parts wider than `width` get a name."""
    named: dict[str, str] = {}

    def short(part: tuple[str, int]) -> tuple[str, int]:
        return (named.setdefault(part[0], f"t{len(named)}"), _ATOM) if len(part[0]) > 12 else part

    def apply(op: Op, args: list[tuple[str, int]]) -> tuple[str, int]:
        if sum(len(text) for text, _ in args) > width - 30:
            args = [short(arg) for arg in args]
        if op.cpp is None:
            return f"op::{op.name}({', '.join(text for text, _ in args)})", _ATOM
        return op.cpp.format(*_operands(op, args)), _ATOM if op.cpp.startswith("float(") else op.precedence

    def leaf(value: str | float) -> tuple[str, int]:
        if isinstance(value, str):
            return variables[value], _ATOM
        return "INFINITY" if np.isinf(value) else f"{_number(value)}f", _ATOM

    result, _ = fold(expr, leaf, apply)
    return [f"float const {name} = {text};" for text, name in named.items()] + [f"return {result};"]
