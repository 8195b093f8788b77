"""Reads integer formulas such as `c ^ (r & 7)` safely, evaluates them on arrays, and writes them as C++."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import NoReturn

import numpy as np

from cutgen.core.errors import Refused, quoted
from cutgen.cute.layout import Ints

MAX_LENGTH = 300
MAX_DEPTH = 30

_OPERATORS: dict[type, tuple[str, Callable[[Ints, Ints | int], Ints]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.floordiv),  # as C++ writes it
    ast.FloorDiv: ("/", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.BitXor: ("^", operator.xor),
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift),
    ast.USub: ("-", operator.mul),
    ast.Invert: ("~", operator.xor),
}

# C++ rounds a quotient toward zero, so a formula with a negative operand needs these.
CPP_HELPERS = {
    "floor_mod": "(a % b + b) % b",
    "floor_div": "(a - (a % b + b) % b) / b",
}


class Formula:
    """Holds one expression, or several with commas between. Division rounds down, as in Python."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            raise Refused(f"a formula is text of {MAX_LENGTH} characters at most, and {quoted(text)} is not.")
        self.text = " ".join(text.split())
        if illegal := re.search(r"[^-\w +*/%^&|<>~(),]", self.text, re.ASCII):
            self._refuse(f"{illegal[0]!a} cannot appear. It takes integers and + - * // % ^ & | ~ << >>.")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, RecursionError, MemoryError) as error:
            self._refuse(f"{getattr(error, 'msg', 'it nests too deeply')}.")
        self._parts = tree.elts if isinstance(tree, ast.Tuple) else [tree]

    def __str__(self) -> str:
        return self.text

    def _refuse(self, reason: str) -> NoReturn:
        raise Refused(f"in the formula {quoted(self.text)}, {reason}") from None

    def evaluate(self, variables: Mapping[str, Ints], spelling: Mapping[str, str]) -> list[tuple[Ints, str]]:
        """Returns each expression's values and its C++. `spelling` gives the variable that each allowed name means."""
        shape = np.broadcast_shapes(*(values.shape for values in variables.values()))

        def visit(node: ast.expr, depth: int) -> tuple[Ints, str]:
            if depth > MAX_DEPTH:
                self._refuse(f"it nests deeper than {MAX_DEPTH} levels.")
            match node:
                case ast.Constant(int(number)) if not isinstance(number, bool):
                    values, cpp = np.array(min(number, 1 << 32), np.int64), str(number)
                case ast.Name(name) if name in spelling:
                    return variables[spelling[name]], spelling[name]
                case ast.Name(name):
                    self._refuse(f"{quoted(name)} is not known. Use {' and '.join(variables)}.")
                case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                    (symbol, apply), (values, cpp) = _OPERATORS[type(sign)], visit(operand, depth + 1)
                    values, cpp = apply(values, -1), f"({symbol}{cpp})"
                case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                    values, cpp = self._combine(type(sign), visit(left, depth + 1), visit(right, depth + 1))
                case _:
                    self._refuse(f"{ast.unparse(node)} is not allowed. It takes integers and + - * // % ^ & | ~ << >>.")
            if np.abs(values).max() >> 31:
                self._refuse(f"{ast.unparse(node)} overflows an int.")
            return values, cpp

        return [(np.broadcast_to(values, shape), cpp) for values, cpp in (visit(part, 1) for part in self._parts)]

    def _combine(self, sign: type, left: tuple[Ints, str], right: tuple[Ints, str]) -> tuple[Ints, str]:
        (symbol, apply), (first, first_cpp), (second, second_cpp) = _OPERATORS[sign], left, right
        cpp = f"({first_cpp} {symbol} {second_cpp})"
        if symbol in ("<<", ">>") and not 0 <= second.min() <= second.max() < 32:
            self._refuse(f"it shifts by {second_cpp}, which must stay between 0 and 31.")
        if symbol in ("/", "%"):
            if not second.all():
                self._refuse(f"it divides by {second_cpp}, which can be zero.")
            if min(first.min(), second.min()) < 0:
                cpp = f"floor_{'mod' if symbol == '%' else 'div'}({first_cpp}, {second_cpp})"
        return apply(first, second), cpp
