"""Writes a Library as C: a header and sources, compiled into a shared and a static library."""

import math
import os
import shlex
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from cutgen.core.arch import ARCHS
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import CompileFailed, MachineLacks, writing_to
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Launch, Spec
from cutgen.core.version import __version__
from cutgen.epilogue.rows.form import asked_for
from cutgen.export.library import Library, Operation, Route
from cutgen.export.step import context_of
from cutgen.families import family
from cutgen.jit.artifact import CUBIN, PLANNER, PTX, Artifact
from cutgen.jit.compiler import entry_points, first_error
from cutgen.jit.planner import launch_fields
from cutgen.jit.render import INCLUDE, render
from cutgen.jit.toolchain import Program
from cutgen.runtime.kernel import Kernel
from cutgen.store.results import SHAPE

_EMBEDDED = {"cubin": CUBIN, "ptx": PTX, "planner": PLANNER}
_EXAMPLE = {"m": 16, "n": 1024, "k": 1024, "batch": 1}
_EXAMPLE_SCALARS = {"eps": "1e-6f", "scale": "0.125f"}
_BLAS_SCALARS = ("alpha", "beta")  # which default to 1
_TENSOR_BYTES, _SIZE_BYTES = 40, 8  # of a cutgen_tensor and an int64_t


def _extent(extent: Extent) -> str:
    if not extent.size:
        return str(extent.plus)
    text = f"{extent.size} / {extent.divisor}" if extent.divisor > 1 else extent.size
    text = f"({text} + {extent.group - 1}) / {extent.group}" if extent.group > 1 else text
    text = f"{text} * {extent.times}" if extent.times > 1 else text
    text = f"{text} - {extent.less[0]} * {extent.less[1]}" if extent.less else text
    return f"{text} {'-' if extent.plus < 0 else '+'} {abs(extent.plus)}" if extent.plus else text


def _strides(argument: Argument) -> list[str]:
    """Returns C expressions for the row, column and stack strides of a packed array."""
    matrix = ("cols", "rows") if argument.row_major else ("rows", "cols")
    strides, within = {}, list[str]()
    for axis in ("inner", *matrix, "stack"):
        if extent := getattr(argument, axis):
            strides[axis] = " * ".join(f"({text})" if " " in text and within[1:] else text for text in within) or "1"
            within.append(_extent(extent))
    return [strides.get(axis, "0") for axis in ("rows", "cols", "stack")]


def _default(argument: Argument) -> float | None:
    return 1 if argument.name in _BLAS_SCALARS else argument.default


def _comment(argument: Argument) -> str:
    parts = [argument.dtype, argument.extents]
    if argument.stack or argument.inner:
        names = {"stack": "batch_stride", "rows": "row_stride", "cols": "col_stride", "inner": "1"}
        parts.append(f"with strides {', '.join(name for axis, name in names.items() if getattr(argument, axis))}")
    if argument.rows and argument.cols and not (argument.inner and argument.row_major):
        is_linear = argument.name == "b" and not argument.row_major and not argument.stack
        order = "row-major" if argument.row_major else "column-major"
        parts.append(f"{order}: a Linear's weight as it is stored" if is_linear else order)
    unread = f"; may be null where in_{argument.unread_if_zero} is 0" if argument.unread_if_zero else ""
    if argument.is_scalar:
        parts.append("required" if _default(argument) is None else f"{_default(argument):g} unless set")
    return ", ".join(parts) + unread + ("; read, and updated in place" if argument.updated else "")


def _field(argument: Argument, example: Mapping[str, int]) -> dict[str, object]:
    default = _default(argument)
    scalar = "kUnset" if default is None else f"{default:g}"
    return {
        "name": argument.field,
        "type": "output" if argument.role == "output" else "input",
        "comment": _comment(argument),
        "is_scalar": argument.is_scalar,
        "default": scalar if argument.is_scalar else "0",
        "example_value": _EXAMPLE_SCALARS.get(argument.name, "1"),
        "strides": _strides(argument),
        "bytes": -(-math.prod(extent.of(example) for extent in argument.axes) * DTYPES[argument.dtype].bits // 8),
    }


def notes_on(operation: Operation, weight: str) -> list[str]:
    """Returns what a caller must know about an operation, beyond its arguments."""
    chips = " and ".join(route.arch for route in operation.routes)
    *others, last = [f"{name.upper()} = {size}" for name, size in operation.tuned_sizes.items()] or [""]
    tuned = f", tuned for {' and '.join(filter(None, [', '.join(others), last]))}" if last else ""
    return [f"For {chips}{tuned}.", *promises(operation.spec, operation.reads_weights_early, weight)]


def promises(spec: Spec, reads_weights_early: bool, weight: str) -> list[str]:
    notes = []
    if reads_weights_early:
        notes.append(f"No kernel in flight may write what is read early: {weight}.")
    if spec.batch_invariant:
        notes.append("A row's bits do not depend on the other rows.")
    return notes


def route_context(chip: str, tables: Mapping[str, Sequence[tuple[int, int, Launch, bool]]]) -> dict[str, object]:
    """Describes one chip's tables. A row has its first M, its kernel's index, its launch choices and its promise."""
    arch = ARCHS[chip]
    encoded = {name: [(*row[:2], launch_fields(*row[2:])) for row in rows] for name, rows in tables.items()}
    return {"arch": arch.name, "capability": arch.capability, "portable": arch.portable, "tables": encoded}


def _route(route: Route, codes: list[str]) -> dict[str, object]:
    tables = {
        name: [(row.first_m, codes.index(row.code), row.launch, row.constant_b) for row in rows]
        for name, rows in {"Rows": route.rows, "StepRows": route.step_rows}.items()
        if rows
    }
    return route_context(route.arch, tables)


def _example(operation: Operation) -> dict[str, int]:
    """Returns sizes that the operation accepts."""
    artifact = operation.routes[0].rows[0].artifact
    usual = Kernel(artifact).problem.to_json()
    is_small = operation.size or set(SHAPE) <= set(operation.signature.sizes)
    small = dict(_EXAMPLE) if is_small else {}
    if asked_for(family(operation.spec.family).options_of(artifact.recipe)):  # a row step does not take every N
        small.pop("n", None)
    return usual | small | operation.tuned_sizes


def call_context(spec: Spec, tuned_sizes: dict[str, int], example: Mapping[str, int]) -> dict[str, object]:
    """Describes the arguments of an operation's C functions. `example` has sizes that it accepts."""
    signature = family(spec.family).signature(spec)
    fixed = dict(tuned_sizes)
    if signature.batched and "batch" in signature.sizes:
        fixed.setdefault("batch", 1)
    free = [name for name in signature.sizes if name not in fixed]
    factors, divisors = ["m", "batch"] if signature.batched and "batch" not in tuned_sizes else ["m"], []
    if spec.family == "attention":  # its M is each sequence's new tokens
        factors, divisors = ["tokens"], ["batch"]

    def bits(names: Collection[str]) -> int:
        return sum(1 << index for index, name in enumerate(signature.sizes) if name in names)

    return {
        "output": signature.output.name,
        "formula": family(spec.family).formula(spec),
        "sizes": signature.sizes,
        "fixed": fixed,
        "tokens": "m" if "m" in signature.sizes else "tokens",
        "factors_of_m": bits(factors),
        "divisor_of_m": bits(divisors),
        "size_parameters": ", ".join(f"int64_t {name}" for name in free),
        "example_sizes": [example[name] for name in free],
        "example_shape": "x".join(str(example[name]) for name in signature.sizes if name in free or name != "batch"),
        "fields": [_field(argument, example) for argument in signature.arguments],
        "bytes": _SIZE_BYTES * len(signature.sizes) + _TENSOR_BYTES * len(signature.arguments),
    }


def _operation(library: str, operation: Operation, codes: list[str]) -> dict[str, object]:
    return call_context(operation.spec, operation.tuned_sizes, _example(operation)) | {
        "name": operation.name,
        "symbol": f"{library}_{operation.name}",
        "notes": notes_on(operation, ", ".join(operation.signature.constants)),
        "routes": [_route(route, codes) for route in operation.routes],
    }


def _kernel(index: int, artifact: Artifact) -> dict[str, object]:
    embedded = {kind: file for kind, file in _EMBEDDED.items() if file in artifact.files}
    return {
        "index": index,
        "name": artifact.name,
        "cuda_major": int(artifact.toolchain["nvcc"].partition(".")[0]),
        "files": {kind: f"kernels/{artifact.name}/{file}" for kind, file in embedded.items()},
        "entries": entry_points(artifact.files[CUBIN]),
    }


def _commands(name: str, compiler: str, archiver: str) -> list[list[str]]:
    """Returns the build commands, to be run in src/. The library never unloads, since contexts keep its kernels."""
    code = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti", "-Iinclude"]
    link = f"-Wl,-soname,lib{name}.so,--version-script={name}.map,--as-needed,-z,nodelete,-z,defs"
    return [
        [compiler, *code, "-c", f"{name}.cpp", "-o", f"{name}.o"],
        [compiler, "-shared", link, f"{name}.o", "-ldl", "-lpthread", "-o", f"../lib/lib{name}.so"],
        [archiver, "rcsD", f"../lib/lib{name}.a", f"{name}.o"],
    ]


def _sources(library: Library) -> dict[str, bytes]:
    name, kernels = library.name, library.kernels()
    context = {
        "name": name,
        "NAME": name.upper(),
        "version": __version__,
        "commands": list(map(shlex.join, _commands(name, "g++", "ar"))),
        "operations": [_operation(name, operation, list(kernels)) for operation in library.operations],
        "step": context_of(library),
        "kernels": [_kernel(index, artifact) for index, artifact in enumerate(kernels.values())],
    }
    templates = {
        f"include/{name}.h": "header.h",
        f"src/{name}.cpp": "library.cpp",
        "example/main.c": "example.c",
        f"lib/cmake/{name}/{name}Config.cmake": "config.cmake",
        f"lib/pkgconfig/{name}.pc": "library.pc",
    }
    sources = {path: render(f"export/{template}.j2", context).encode() for path, template in templates.items()}
    sources[f"src/{name}.map"] = f"{{ global: {name}_*; local: *; }};\n".encode()
    for header in sorted(path for path in INCLUDE.rglob("*") if path.is_file()):
        sources[f"src/include/{header.relative_to(INCLUDE)}"] = header.read_bytes()
    for artifact in kernels.values():
        sources |= {f"src/kernels/{artifact.name}/{file}": content for file, content in artifact.stored_files().items()}
    return sources


def files(library: Library, host: Program) -> dict[str, bytes]:
    """Returns every file of the export, by its path."""
    if not (archiver := shutil.which("ar")):
        raise MachineLacks("ar, which makes the static library, was not found. Install binutils.")
    sources = _sources(library)
    with (
        writing_to(Path(os.environ.get("TMPDIR", "/tmp")), "Free some space, or set TMPDIR."),
        TemporaryDirectory(prefix="cutgen-export-") as scratch,
    ):
        for path, content in sources.items():
            Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, path).write_bytes(content)
        for command in _commands(library.name, str(host.path), archiver):
            done = subprocess.run(command, cwd=Path(scratch, "src"), capture_output=True, text=True, check=False)
            if done.returncode:
                raise CompileFailed(f"building lib{library.name} failed: {first_error(done.stderr)}")
        built = (f"lib/lib{library.name}.{suffix}" for suffix in ("so", "a"))
        return sources | {path: Path(scratch, path).read_bytes() for path in built}
