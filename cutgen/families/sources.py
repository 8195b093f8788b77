"""What every family's source has: the command that made it, its flags, and its arguments."""

import hashlib
import re
import shlex
import textwrap
from collections.abc import Mapping
from typing import Any

from cutgen.core.arch import ARCHS
from cutgen.core.errors import Refused
from cutgen.core.files import seal
from cutgen.core.options import OPTIONS, Options, from_args, to_args
from cutgen.core.signature import Argument, Signature
from cutgen.core.spec import Recipe
from cutgen.jit.render import Source, render

_COMPILE_BYTES, _COMPILE_SECONDS = 1 << 29, 5  # of a kernel that leaves CUTLASS's collectives out
EXTENDED_SHAPES = "CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"  # CuTe declares wgmma's rarer widths only with this

# Without contraction, an element's bits do not depend on how the compiler schedules its neighbours.
# The exact division and square root are calls, which would serialise wgmma.
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "-fmad=false",
    "-prec-div=false",
    "-prec-sqrt=false",
)


def nvcc_flags(arch: str) -> tuple[str, ...]:
    return *_FLAGS, ARCHS[arch].gencode


def _command(options: Options) -> list[str]:
    """Returns each flag that decides the source, with its value. Launch choices do not decide it."""
    singles = [
        {name: value}
        for name, option in OPTIONS.items()
        if name in options and option.part_among(options) in ("spec", "config")
        for value in ([(item,) for item in options[name]] if option.repeats else [options[name]])
    ]
    return ["cutgen gen", *filter(None, (shlex.join(to_args(single)) for single in singles))]


def options_in(text: str) -> dict[str, Any]:
    """Returns the options of the command at the top of a source."""
    command = re.search(r"^// Made by: cutgen gen\b(.*(?:\n// {2,}\S.*)*)", text, re.MULTILINE)
    if not command:
        raise Refused("it is missing. Restore the comment that starts `// Made by: cutgen gen`.")
    try:
        words = shlex.split(re.sub(r"\r?\n// +", " ", command[1]))
    except ValueError:
        raise Refused("it has an open quote or ends in a backslash. Write it as a shell would take it.") from None
    return from_args(words)


def digest(options: Options) -> str:
    """Returns six characters that tell one kernel's name from another's."""
    return hashlib.sha256(" ".join(_command(options)).encode()).hexdigest()[:6]


def _comment(words: list[str]) -> str:
    """Fills words into the indented lines of a comment, breaking only between them."""
    text = " ".join(word.replace(" ", "\0") for word in words)
    lines = textwrap.wrap(text, 106, break_long_words=False, break_on_hyphens=False)
    return "\n//            ".join(lines).replace("\0", " ")


def _field(argument: Argument) -> tuple[str, str]:
    is_ordered = argument.role != "input" and argument.rows and argument.cols
    order = f", {'row' if argument.row_major else 'column'}-major" if is_ordered else ""
    return argument.field, f"{argument.dtype}, {argument.extents}{order}"


def render_source(
    template: str, recipe: Recipe, options: Options, signature: Signature, context: Mapping[str, Any]
) -> Source:
    """Fills a template that extends kernel.cu.j2. The context has at least `summary` and `formula`."""
    flags = nvcc_flags(recipe.config.arch)
    common = {
        "spec": recipe.spec,
        "config": recipe.config,
        "command": _comment(_command({**options, "constant_b": False})),  # the planner is told that at each call
        "flags": _comment(["nvcc", *flags]),
        "macros": [],
        "signature": signature,
        "fields": [_field(argument) for argument in signature.arguments],
    }
    text = seal(render(template, {**common, **context}))
    return Source(text, flags, False, _COMPILE_BYTES, _COMPILE_SECONDS, ARCHS[recipe.config.arch].portable)
