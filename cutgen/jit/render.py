"""Fills a template. Rendering is a pure function of its context."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from cutgen.jit import headers

if TYPE_CHECKING:
    import jinja2

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the templates inside the package; a checkout keeps them beside it.
TEMPLATES = next(path for path in (_PACKAGE / "templates", _PACKAGE.parent / "templates") if path.is_dir())
INCLUDE = TEMPLATES / "include"
SOURCE = "kernel.cu"


@dataclass(frozen=True)
class Source:
    """Holds a kernel's text, and all else that decides what compiling it gives."""

    text: str
    flags: tuple[str, ...]
    planner_needs_nvcc: bool  # otherwise the host compiler builds the planner alone, which is far quicker
    compile_bytes: int  # the compiler's peak memory, roughly
    compile_seconds: float  # on one core, roughly
    keeps_ptx: bool = False  # so that later chips can run it too
    headers: Mapping[str, str] = field(default_factory=dict, hash=False)  # from its own folder, by their paths there
    edited: tuple[str, ...] = ()  # those of its files that are not as cutgen writes them
    folder: Path | None = None  # where the user has those files

    def files(self) -> dict[str, str]:
        """Returns the text and every header that decides it but CUTLASS's, by their paths in a kernel's folder."""
        given = {name: text for name, text in self.headers.items() if name in self.edited} | {SOURCE: self.text}
        return dict(headers.walk(given, lambda path: self.headers.get(path, headers.installed(path, INCLUDE))))

    def key(self) -> str:
        """Returns a hash of the text, the flags and the headers. The folder's own path does not go into it."""
        digest = hashlib.sha256(repr((self.flags, self.planner_needs_nvcc)).encode())
        for name, text in self.files().items():
            digest.update(f"\0{name}\0{text}\0".encode() if name in self.edited else text.encode())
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
