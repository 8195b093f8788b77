"""These parsers read an option's value in any accepted spelling, or raise ValueError with the advice to give."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from cutgen.core.arch import ARCHS
from cutgen.core.dtypes import DTYPES, FLOATS
from cutgen.core.errors import suggest

MAX_SIZE = 2**31 - 2**16
INPUT_NAME = r"[A-Za-z](?:_?[A-Za-z0-9]){0,31}"

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class ClosedSet(Generic[T]):
    """A parser of a closed set of values also holds their `names`, for the help and for shell completion."""

    names: tuple[str, ...]
    parse: Callable[[object], T]

    def __call__(self, value: object) -> T:
        return self.parse(value)


def word_of(value: object) -> str:
    return str(getattr(value, "__name__", value)).strip().lower()


def one_of(*names: str, **aliases: str) -> ClosedSet[str]:
    def parse(value: object) -> str:
        word = word_of(value)
        squeezed = re.sub(r"(?<=\d)[,*\u00d7](?=\d)", "x", re.sub(r"[-_ ]", "", word))
        for spelling, name in [*zip(names, names, strict=True), *aliases.items()]:
            if squeezed == re.sub(r"[-_]", "", spelling):
                return name
        raise ValueError(suggest(word, names))

    return ClosedSet(names, parse)


def number_among(*numbers: int) -> ClosedSet[int]:
    words = one_of(*map(str, numbers))
    return ClosedSet(words.names, lambda value: int(words(value)))


def _dtype(value: object) -> str:
    aliases = {alias: dtype.name for dtype in DTYPES.values() for alias in dtype.aliases}
    if re.search(r"(?<!mx)(?<!nv)fp4|e2m1", re.sub(r"[-_]", "", word_of(value))):
        raise ValueError("FP4 is a type of weights, named for its scales: give --b-dtype mxfp4 or nvfp4.")
    return one_of(*DTYPES, **aliases)(re.sub(r"^(torch|numpy|np|cupy)\.", "", word_of(value)))


def dtype_among(*names: str) -> ClosedSet[str]:
    """Returns a parser that offers these types but reads any, so that a family can say why it refuses one."""
    return ClosedSet(names, _dtype)


def _arch(value: object) -> str:
    digits = re.fullmatch(r"(?:sm|compute)?_?(\d+)\.?(\d)a?", word_of(value))
    for name in ARCHS:
        if digits and name.rstrip("a") == f"sm_{digits[1]}{digits[2]}":
            return name
    raise ValueError(f"Choose from {', '.join(ARCHS)}.")


dtype_named = dtype_among(*DTYPES)
arch_named = ClosedSet(tuple(ARCHS), _arch)
_on_off = one_of("on", "off", true="on", yes="on", false="off", no="off", **{"1": "on", "0": "off"})
switch = ClosedSet(_on_off.names, lambda value: _on_off(value) == "on")


def number(low: int, high: int) -> Callable[[object], int]:
    def parse(value: Any) -> int:
        with suppress(TypeError, ValueError):
            whole = int(value) if isinstance(value, str) else operator.index(value)
            if low <= whole <= high and not isinstance(value, bool):
                return whole
        raise ValueError(f"Give a whole number from {low} to {high}.")

    return parse


def sizes(example: str, low: int, high: int, cluster: bool = True) -> Callable[[object], tuple[int, ...]]:
    count = example.count("x") + 1

    def parse(value: Any) -> tuple[int, ...]:
        if isinstance(value, str):
            value = re.split(r"\s*[x,*\u00d7]\s*|\s+", value.lower().strip("()[] \t"))
        with suppress(TypeError, ValueError):
            sides = tuple(map(number(low, high), value))
            if len(sides) == count or (cluster and count == 2 and sides[2:] == (1,)):  # CUTLASS writes 2x1x1
                return sides[:count]
        raise ValueError(f"Give {count} whole numbers from {low} to {high}, such as {example}.")

    return parse


def shape(value: object) -> tuple[int, ...]:
    """Reads MxNxK, or MxN where the two sizes are plainly one shape and not a list."""
    is_pair = (
        len(value) == 2 if isinstance(value, list | tuple) else len(re.findall(r"\d\s*x\s*\d", word_of(value))) == 1
    )
    with suppress(ValueError):
        if is_pair and not (isinstance(value, str) and re.search(r"[,;]", value)):
            return sizes("4096x4096", 0, MAX_SIZE, cluster=False)(value)
    return sizes("4096x4096x4096", 0, MAX_SIZE)(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError('Give text, such as "gelu(acc + bias)".')
    return value


def epilogue_input(value: object) -> tuple[str, str, str | None]:
    name, *rest = (part.strip() for part in str(value).split(":"))
    if len(rest) not in (1, 2) or not re.fullmatch(INPUT_NAME, name):
        raise ValueError(
            "Write name:shape or name:shape:dtype, such as row_scale:m:fp32. "
            "A name is up to 32 letters and digits, which single underscores may join."
        )
    dtype = dtype_named(rest[1]) if rest[1:] else None
    if dtype not in (None, *FLOATS, "int32"):
        raise ValueError(f"An input's type is one of {', '.join(FLOATS)}, int32.")
    return name, one_of("scalar", "m", "n", "mn")(rest[0]), dtype
