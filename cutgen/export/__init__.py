"""Ships kernels to an inference engine, as a C library or a PyTorch package. Needs neither a GPU nor nvcc."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cutgen.core.errors import os_errors
from cutgen.export import c, evidence, folder, names, package
from cutgen.export.library import Library, Source, collect
from cutgen.jit.toolchain import Program, find_host_compiler

__all__ = ["Export", "to_c", "to_torch"]

TARGETS: dict[str, Callable[[Library, Program], dict[str, bytes]]] = {"c": c.files, "torch": package.files}


@dataclass(frozen=True)
class Export:
    """Describes an export. `operations` are the names after the library's prefix, and `evidence` is evidence.json."""

    folder: Path
    name: str
    operations: list[str]
    evidence: dict[str, Any]


@os_errors()
def write(
    target: str,
    sources: Source | Sequence[Source],
    name: str,
    output: str | os.PathLike[str],
    verify: bool = True,
    ccbin: str | None = None,
    on_progress: Callable[[str], object] | None = None,
    constant_b: bool = False,
) -> Export:
    """Writes Kernels, their folders or tuned folders as a C library (`c`) or a PyTorch package (`torch`).

    A matching GPU verifies the kernels that are still untried. `constant_b` is as `cutgen.load` takes it.
    """
    names.check_library_name(name)
    folder.check(Path(output), name, target)
    host = find_host_compiler(ccbin)
    library = collect(name, sources, constant_b)
    if verify:
        library = evidence.verify_the_rest(library, on_progress)
    files, document = TARGETS[target](library, host), evidence.describe(library)
    if target == "torch":  # so that it is installed too
        files[f"{name}/{folder.EVIDENCE}"] = folder.evidence_file(name, target, document)
    folder.write(Path(output), name, target, files, document)
    operations = [operation.name for operation in library.operations]
    return Export(Path(output), name, [*operations, "step"] if library.step else operations, document)


to_c = partial(write, "c")
to_torch = partial(write, "torch")
