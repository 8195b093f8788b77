"""Text to an expression. Python's parser reads it, and nothing outside the whitelist survives or is ever run."""

import ast
import math
import re
import warnings
from collections.abc import Collection
from typing import NoReturn

import numpy as np

from cutgen.core.errors import Refused, suggest
from cutgen.core.spellings import INPUT_NAME
from cutgen.epilogue.expr import Call, Expr
from cutgen.epilogue.ops import FUNCTIONS

MAX_LENGTH = 1000
MAX_DEPTH = 40
MAX_EXPONENT = 8
_FP32_OVERFLOW = 2.0**128 - 2.0**103  # the least number that rounds to infinity

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.USub: "neg",
    ast.Not: "not",
    ast.And: "and",
    ast.Or: "or",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}


def parse(
    text: str, known: Collection[str], max_length: int = MAX_LENGTH, option: str = "epilogue", picks: bool = False
) -> Expr:
    """Reads an expression over the `known` names, or refuses it with a caret under the mistake.

    With `picks` it may also have `table[ids]`, for any two names, which then counts as one name.
    """
    if len(text) > max_length:
        raise Refused(f"the {option} has {len(text):,} characters, and the limit is {max_length:,}.", option)
    return _Parser(" ".join(text.split()), known, option, picks).read()


class _Parser:
    def __init__(self, text: str, known: Collection[str], option: str, picks: bool) -> None:
        self.picks = picks
        self.text = text
        self.known = known
        self.option = option

    def read(self) -> Expr:
        if not self.text:
            plain = ' "acc" stores the plain product.' if "acc" in self.known else ""
            raise Refused(f"the {self.option} is empty.{plain}", self.option)
        if illegal := re.search(r"[^ -~]|[#\\]", self.text):
            self.text = re.sub(r"[^ -~]", "?", self.text)
            self.refuse(f"{illegal[0]!a} cannot appear in an expression.", illegal.start())
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(self.text, mode="eval")
        except SyntaxError as error:
            self.refuse(f"{error.msg}.", (error.offset or len(self.text) + 1) - 1)
        except (RecursionError, MemoryError):
            self.refuse(f"it nests deeper than {MAX_DEPTH} levels.", 0)
        return self.convert(tree.body, 1)

    def refuse(self, reason: str, start: int, end: int | None = None) -> NoReturn:
        first = max(0, start - 50)
        carets = "^" * max(1, min((end or 0) - start, 50))
        raise Refused(
            f"in the {self.option}, {reason}\n  {self.text[first : start + 50]}\n  {' ' * (start - first)}{carets}",
            self.option,
        )

    def refuse_at(self, node: ast.expr, reason: str) -> NoReturn:
        self.refuse(reason, node.col_offset, node.end_col_offset)

    def convert(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            self.refuse_at(node, f"this nests deeper than {MAX_DEPTH} levels.")

        def call(op: str, *args: ast.expr) -> Call:
            return Call(op, tuple(self.convert(arg, depth + 1) for arg in args))

        match node:
            case ast.Name(id=name) if name in self.known:
                return name
            case ast.Name(id=name) if name in FUNCTIONS:
                self.refuse_at(node, f"{name} is a function. Write {name}(...).")
            case ast.Name(id="inf"):
                return math.inf
            case ast.Name(id=name):
                fix = f"{suggest(name, self.known)} A new input needs --input {name}:SHAPE."
                self.refuse_at(node, f"{name} is not defined. {fix}")
            case ast.Subscript(value=ast.Name(id=table), slice=ast.Name(id=ids)) if self.picks:
                if not all(re.fullmatch(INPUT_NAME, name) for name in (table, ids)):
                    self.refuse_at(node, "a name is up to 32 letters and digits, which single underscores may join.")
                return f"{table}[{ids}]"
            case ast.Subscript() if self.picks:
                self.refuse_at(node, "a row is picked by one name from another, as in table[ids].")
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                if abs(value) >= _FP32_OVERFLOW:
                    self.refuse_at(node, "this number is too large for fp32.")
                return float(np.float32(value))
            case ast.UnaryOp(op=ast.UAdd()):
                return self.convert(node.operand, depth + 1)
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return call(_OPERATORS[type(node.op)], node.operand)
            case ast.BinOp(op=ast.Pow()):
                if getattr(node.right, "value", None) not in range(1, MAX_EXPONENT + 1):
                    self.refuse_at(
                        node.right, f"an exponent is a whole number from 1 to {MAX_EXPONENT}; or use exp and log."
                    )
                return call("power", node.left, node.right)
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return call(_OPERATORS[type(node.op)], node.left, node.right)
            case ast.BoolOp(values=[*rest, last]):
                left = rest[0] if len(rest) == 1 else ast.copy_location(ast.BoolOp(node.op, rest), node)
                return call(_OPERATORS[type(node.op)], left, last)
            case ast.Compare(ops=[op]) if type(op) in _OPERATORS:
                return call(_OPERATORS[type(op)], node.left, node.comparators[0])
            case ast.Compare(ops=[_, _, *_]):
                self.refuse_at(node, "comparisons do not chain. Write a < b and b < c.")
            case ast.IfExp():
                return call("where", node.test, node.body, node.orelse)
            case ast.Call(func=ast.Name(id=name)):
                defaults = self.check_call(node, name)
                return Call(name, call(name, *node.args).args + defaults)
            case _:
                self.refuse_at(node, "this is not in the language: numbers, names, + - * / **, comparisons and calls.")

    def check_call(self, node: ast.Call, name: str) -> tuple[float, ...]:
        """Returns the defaults of the arguments that were left out."""
        if name not in FUNCTIONS:
            self.refuse_at(node.func, f"there is no function {name}. {suggest(name, FUNCTIONS)}")
        if name in self.known:
            self.refuse_at(node.func, f"--input {name} hides the function {name}. Rename the input.")
        op = FUNCTIONS[name]
        if node.keywords:
            self.refuse_at(node, f"{name} takes its arguments by position.")
        missing = op.arity - len(node.args)
        if not 0 <= missing <= len(op.defaults):
            counts = " or ".join(map(str, range(op.arity - len(op.defaults), op.arity + 1)))
            self.refuse_at(node, f"{name} takes {counts} argument{'s' if op.arity > 1 else ''}, not {len(node.args)}.")
        return tuple(float(np.float32(value)) for value in op.defaults[len(op.defaults) - missing :])
