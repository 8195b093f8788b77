"""Reads CuTe's notation: what it prints, and the C++ that builds a static layout. Nothing is ever run as code."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from cutgen.core.errors import Refused, quoted, suggest
from cutgen.cute import functions
from cutgen.cute.atoms import MMA, Copy
from cutgen.cute.layout import Layout, Swizzle, as_layout
from cutgen.cute.tuples import MAX_DEPTH, int_tuple, show

MAX_LENGTH = 4000

_TOKEN = re.compile(
    r"""\ ?(?:
      (?P<pointer>_?(?:[a-z]+_)?ptr\[(?P<bits>\d{1,3})b\]\((?:unset|0x[0-9a-f]+|\(nil\))\))
    | (?P<integer>_?-?\d+)
    | (?:\w+::)*(?P<name>[A-Za-z_]\w*(?:\.\w+\b(?!\())*)
    | (?P<mark>\{\ ?\}|[][()<>,:.])
    )""",
    re.VERBOSE | re.ASCII,
)
_CLOSERS = {"(": ")", "<": ">", "[": "]"}


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    start: int


class _Located(Refused):
    """This refusal already shows its place in the expression."""


def evaluate(text: str, on_note: Callable[[str], object] | None = None) -> Any:
    """Returns the value of an expression: a Layout, a Swizzle, an MMA, a Copy, an integer or a tuple.

    `on_note` is told what is surprising in a result, such as tiles that overhang.
    """
    if not isinstance(text, str):
        raise Refused(f"an expression is text, and {quoted(text)} is not.")
    if len(text) > MAX_LENGTH:
        raise Refused(f"the expression has {len(text):,} characters, and the limit is {MAX_LENGTH:,}.")
    text = " ".join(text.replace("\N{RING OPERATOR}", " o ").split()).rstrip("; ")
    if not text:
        raise Refused('the expression is empty. Try "(4,8):(8,1)".')
    value = _Reader(text, on_note).read()
    # A shape written out, with nothing done to it, means its layout.
    return as_layout(value) if re.fullmatch(r"\((?:_?\d|[(), ])*\)", text) else value


class _Reader:
    def __init__(self, text: str, on_note: Callable[[str], object] | None) -> None:
        self.text, self.on_note = re.sub(r"[^ -~]", "?", text), on_note
        self.tokens: list[_Token] = []
        self.position = self.depth = end = 0
        while end < len(text):
            if not (token := _TOKEN.match(text, end)):
                end += text[end] == " "
                hint = " Strides are integers here; a basis such as 1@0 is not read." if text[end] == "@" else ""
                self.refuse(f"{text[end]!a} cannot appear in an expression.{hint}", end)
            kind = str(token.lastgroup)
            self.tokens.append(_Token(kind, token["bits"] or token[kind], token.start(kind)))
            end = token.end()
        self.tokens.append(_Token("end", "", len(text)))

    def refuse(self, reason: str, start: int) -> NoReturn:
        first = max(0, start - 60)
        raise _Located(f"{reason}\n  {self.text[first : start + 50]}\n  {' ' * (start - first)}^") from None

    @contextmanager
    def at(self, token: _Token) -> Iterator[None]:
        """Points a refusal of the algebra at the token that asked for it."""
        try:
            yield
        except _Located:
            raise
        except Refused as error:
            self.refuse(str(error), token.start)

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def take(self, *texts: str) -> bool:
        is_next = self.next.kind in ("mark", "name") and self.next.text.replace(" ", "") in texts
        self.position += is_next
        return is_next

    def expected(self, what: str) -> NoReturn:
        instead = "the expression ends" if self.next.kind == "end" else f"found {quoted(self.next.text)}"
        self.refuse(f"expected {what}, but {instead}.", self.next.start)

    def deeper(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH + 8:
            self.refuse(f"the expression nests deeper than {MAX_DEPTH} levels.", self.next.start)

    def read(self) -> object:
        value = self.chain()
        if self.next.kind != "end":
            self.expected("the end")
        if not isinstance(value, Layout | Swizzle | MMA | Copy | int | tuple):
            self.refuse(f"{show(value)} is not a layout, an atom or a number.", 0)
        return value

    def chain(self) -> object:
        """Reads `a o b o c`, of which CuTe prints two forms: `swizzle o offset o layout`, and `ptr o layout`."""
        self.deeper()
        terms = [(self.next, self.term())]
        while self.take("o") or (self.next.kind == "pointer" and isinstance(terms[-1][1], Swizzle)):
            terms.append((self.next, self.term()))
        value = terms.pop()[1]
        while terms:
            token, outer = terms.pop()
            with self.at(token):
                if terms and isinstance(terms[-1][1], Swizzle) and (token.kind == "pointer" or isinstance(outer, int)):
                    value = self.call("composition", (), (terms.pop()[1], outer, value))
                elif token.kind != "pointer":
                    value = self.call("composition", (), (outer, value))
        self.depth -= 1
        return value

    def term(self) -> Any:
        depth, first, value = self.depth, self.next, self.primary()
        if self.take(":"):
            stride = self.primary()
            with self.at(first):
                value = Layout(value, int_tuple(stride, "a stride"))
        while True:
            with self.at(self.next):
                if self.take("("):
                    value = self.apply(value, self.items("("))
                elif self.take("["):
                    value = self.call("get", self.items("["), (value,))
                elif self.take("."):
                    self.deeper()
                    value = self.named(value)
                else:
                    self.depth = depth
                    return value

    def apply(self, value: object, arguments: tuple[object, ...]) -> object:
        if not arguments:  # C++ for making a value of a type
            return value
        if isinstance(value, Layout):
            return value(*arguments)
        if isinstance(value, Swizzle) and len(arguments) == 1 and isinstance(arguments[0], int):
            return value(arguments[0])
        raise Refused(f"{show(value)} cannot be applied to {show(arguments)}. Is a comma or a colon missing?")

    def items(self, opener: str) -> tuple[object, ...]:
        values = []
        while not self.take(_CLOSERS[opener]):
            values.append(self.chain())
            if not self.take(",") and self.next.text != _CLOSERS[opener]:
                self.expected(f"',' or '{_CLOSERS[opener]}'")
        return tuple(values)

    def primary(self) -> Any:
        token = self.next
        if token.kind == "name":
            return self.named()
        if token.kind in ("integer", "pointer"):
            self.position += 1
            self.take("{}")
            with self.at(token):
                number = int_tuple(int(token.text.lstrip("_")), "the expression")
            return number if token.kind == "integer" else self.call("smem_ptr_flag_bits", (), (number,))
        if not self.take(*_CLOSERS):
            self.expected("a number, a name or a bracket")
        values = self.items(token.text)
        # Brackets around one layout only group it; around one number they make a tuple, as CuTe prints it.
        groups = token.text == "(" and len(values) == 1 and self.tokens[self.position - 2].text != ","
        return values[0] if groups and isinstance(values[0], Layout | Swizzle | MMA | Copy) else values

    def named(self, *receiver: object) -> object:
        """Reads a name with its arguments. `x.f(y)` is `f(x, y)`."""
        token = self.next
        if token.kind != "name":
            self.expected("a function's name")
        self.position += 1
        template = self.items("<") if self.take("<") else None
        self.take("{}")
        with self.at(token):
            if token.text in functions.TYPES and template is not None and not receiver:
                return self.call(token.text, (), template)
            if token.text in functions.NAMES:
                if not self.take("("):
                    self.expected(f"the arguments of {token.text}")
                return self.call(token.text, template or (), (*receiver, *self.items("(")))
            try:
                value = functions.constant(token.text)
            except KeyError:
                known = [*functions.FUNCTIONS, *functions.QUERIES, "Swizzle", "m16n8k16", "ldmatrix", "wgmma"]
                raise Refused(f"{quoted(token.text)} is not a known name. {suggest(token.text, known)}") from None
            if receiver or (template and not isinstance(value, MMA)):
                raise Refused(f"{token.text} takes no arguments.")
            return value

    def call(self, name: str, template: tuple[object, ...], arguments: tuple[object, ...]) -> object:
        result = functions.call(name, template, arguments)
        if self.on_note and (note := functions.remark(name, arguments, result)):
            self.on_note(note)
        return result
