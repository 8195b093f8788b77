"""Patches a model through the same library and operators that `cutgen export --to torch` ships."""

import hashlib
import importlib.util
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from cutgen.core.arch import arch_for
from cutgen.core.errors import CutgenError, MachineLacks, Refused
from cutgen.core.spec import Recipe
from cutgen.export import c, evidence, package
from cutgen.export.library import Library, Operation, Route, Row, collect, library_of
from cutgen.export.shipped.summary import ONLY_PLAIN
from cutgen.families import checking
from cutgen.families.pipeline import Builder
from cutgen.jit.toolchain import find_host_compiler
from cutgen.store import runs

if TYPE_CHECKING:
    from cutgen.export.shipped import patching, runtime

# Without a tune, a layer gets the cost model's pick at each of these M, for every M down to the one before.
_UNTUNED_M = (16, 256, 4096)

_loaded: dict[str, "runtime.Library"] = {}  # an operator's name is taken for the life of the process
_loading = threading.Lock()


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise MachineLacks(f"{missing[0]} is not installed. `pip install 'cutgen[transformers]'` provides it.")


def _recipes(need: "patching.Need", arch: str, constant_b: bool) -> list[Recipe]:
    options: dict[str, Any] = {"arch": arch, "dtype": need.dtype, "layout": need.layout, "constant_b": constant_b}
    options |= {"epilogue": need.epilogue, "bias": "bias" in need.inputs}
    try:
        return [checking.check({**options, "shape": (m, need.n, need.k)}).accepted() for m in _UNTUNED_M]
    except Refused:
        return []


def _untuned(
    model: Any, device: int, builder: Builder, on_progress: Callable[[str], object], constant_b: bool
) -> Library:
    from cutgen.export.shipped.patching import needs_of
    from cutgen.gpu.device import get_device

    gpu = get_device(device)
    if not (arch := arch_for(gpu.capability)):
        raise MachineLacks(f"cutgen has no kernels for the model's GPU, an {gpu.name}.")
    needs = needs_of(model, lambda need: bool(_recipes(need, arch.name, constant_b)))
    if not needs:
        raise Refused("the model has no plain linear layer of a type that cutgen has kernels for.")
    recipes = [recipe for need in needs for recipe in _recipes(need, arch.name, constant_b)]
    rows: dict[int, Row] = {}
    for index, built in builder.build_all([(recipe, None) for recipe in recipes]):
        if isinstance(built, CutgenError):
            raise built
        place = index % len(_UNTUNED_M)
        passed = runs.results_of(built.artifact, "verification")
        known = next((result for result in passed if result["card"] == gpu.name), None)
        rows[index] = Row(_UNTUNED_M[place - 1] + 1 if place else 1, built.artifact, known)
        on_progress(f"built {len(rows)} of {len(recipes)} kernels")
    ordered = iter(row for _, row in sorted(rows.items()))
    routes = [Route(tuple(next(ordered) for _ in _UNTUNED_M)) for _ in needs]
    operations = [Operation("linear", (n.n, n.k), (route,)) for n, route in zip(needs, routes, strict=True)]
    return library_of("", operations)


def patchable(tuned: str | os.PathLike[str], constant_b: bool = False) -> Library:
    library = collect("", tuned, constant_b)
    if not any(operation.is_plain for operation in library.operations):
        raise Refused(f"{os.fspath(tuned)} has no kernel that a patch can use. {ONLY_PLAIN}")
    return library


def _load(library: Library, builder: Builder) -> "runtime.Library":
    from cutgen.export.shipped import runtime

    schemas = list(map(package.schema_of, library.operations))
    rows = [(row.first_m, runs.code_of(row.artifact), asdict(row.artifact.recipe.launch)) for row in library.rows]
    name = f"cutgen_{hashlib.sha256(repr((schemas, rows)).encode()).hexdigest()[:12]}"
    with _loading:
        if name not in _loaded:
            built = c.files(Library(name, library.operations), find_host_compiler(builder.ccbin))[f"lib/lib{name}.so"]
            with TemporaryDirectory(prefix="cutgen-patch-") as scratch:
                Path(scratch, f"lib{name}.so").write_bytes(built)
                _loaded[name] = runtime.Library(str(Path(scratch, f"lib{name}.so")), name, schemas)
        return _loaded[name]


def patch_model(
    model: Any,
    tuned: str | os.PathLike[str] | None,
    builder: Builder,
    on_progress: Callable[[str], object] = len,
    constant_b: bool = False,
) -> "patching.Patch":
    require("torch")
    from cutgen.export.shipped import patching

    try:
        devices = patching.gpus_of(model)
    except (TypeError, ValueError) as error:
        raise Refused(str(error)) from None
    if tuned is None:
        library = _untuned(model, devices[0], builder, on_progress, constant_b)
    else:
        library = patchable(tuned, constant_b)
    loaded = _load(evidence.verify_the_rest(library, on_progress), builder)
    try:
        for device in devices:
            loaded.load_on(device)
    except RuntimeError as error:
        raise MachineLacks(str(error)) from None
    return patching.patch(model, loaded)
