"""Fills a template. Rendering is a pure function of its context."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the templates inside the package; a checkout keeps them beside it.
TEMPLATES = next(path for path in (_PACKAGE / "templates", _PACKAGE.parent / "templates") if path.is_dir())
INCLUDE = TEMPLATES / "include"


@dataclass(frozen=True)
class Source:
    """Holds a kernel's text, and all else that decides what compiling it gives."""

    text: str
    flags: tuple[str, ...]
    planner_needs_nvcc: bool  # otherwise the host compiler builds the planner alone, which is far quicker
    compile_bytes: int  # the compiler's peak memory, roughly
    compile_seconds: float  # on one core, roughly
    keeps_ptx: bool = False  # so that later chips can run it too

    def key(self) -> str:
        """Returns a hash of the text, the flags and the cutgen headers that it includes. No path goes into it."""
        digest = hashlib.sha256(repr((self.flags, self.planner_needs_nvcc)).encode())
        pending, seen = [self.text], set()
        while pending:
            text = pending.pop()
            digest.update(text.encode())
            for name in re.findall(r"^#include <(cutgen/[^>]+)>", text, re.MULTILINE):
                if name not in seen:
                    seen.add(name)
                    pending.append((INCLUDE / name).read_text(encoding="utf-8"))
        return digest.hexdigest()[:24]


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        trim_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, context: Mapping[str, object]) -> str:
    return _environment().get_template(template).render(context)
