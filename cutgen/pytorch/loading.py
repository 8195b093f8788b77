"""Compiles a Library as `cutgen export` does, and loads it into this process."""

import hashlib
import importlib.util
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from cutgen.core.errors import MachineLacks
from cutgen.export import c, package
from cutgen.export.library import Library
from cutgen.families.pipeline import Builder
from cutgen.jit.toolchain import find_host_compiler

T = TypeVar("T")

_loaded: dict[str, Any] = {}  # a library never unloads, and an operator's name is taken for the life of the process
_loading = threading.Lock()


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise MachineLacks(f"{missing[0]} is not installed. `pip install 'cutgen[transformers]'` provides it.")


def load_once(library: Library, builder: Builder, load: Callable[[str, str], T]) -> T:
    """Returns what `load` makes of the shared library's path and name, which is a hash of all that it holds."""
    schemas = list(map(package.schema_of, library.operations))
    rows = [(row.first_m, row.code, row.launch, row.constant_b) for row in library.rows]
    step = library.step and (library.step.dimensions, library.step.layout, library.step.trunks, library.step.heads)
    name = f"cutgen_{hashlib.sha256(repr((schemas, rows, step)).encode()).hexdigest()[:12]}"
    with _loading:
        if name not in _loaded:
            built = c.files(replace(library, name=name), find_host_compiler(builder.ccbin))[f"lib/lib{name}.so"]
            with TemporaryDirectory(prefix="cutgen-library-") as scratch:
                Path(scratch, f"lib{name}.so").write_bytes(built)
                _loaded[name] = load(str(Path(scratch, f"lib{name}.so")), name)
        loaded: T = _loaded[name]
        return loaded
