"""Patches a model through the same library and operators that `cutgen export --to torch` ships."""

import hashlib
import importlib.util
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from cutgen.core.arch import arch_for
from cutgen.core.errors import CutgenError, MachineLacks, Refused
from cutgen.core.spec import Recipe
from cutgen.export import c, evidence, package
from cutgen.export.library import Library, Operation, Route, Row, collect, library_of
from cutgen.export.shipped.summary import ONLY_PLAIN
from cutgen.families import checking
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import Artifact
from cutgen.jit.toolchain import find_host_compiler
from cutgen.store import runs

if TYPE_CHECKING:
    import torch

    from cutgen.export.shipped import patching, runtime

# Without a tune, a layer gets the cost model's pick at each of these M, for every M down to the one before.
_UNTUNED_M = (16, 256, 4096)

_loaded: dict[str, "runtime.Library"] = {}  # an operator's name is taken for the life of the process
_loading = threading.Lock()


def require(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise MachineLacks(f"{missing[0]} is not installed. `pip install 'cutgen[transformers]'` provides it.")


def _recipes(need: "patching.Need", arch: str, constant_b: bool) -> list[Recipe]:
    options = {"arch": arch, "dtype": need.dtype, "layout": need.layout, "constant_b": constant_b}
    options |= {"epilogue": need.epilogue, "bias": "bias" in need.inputs}
    try:
        return [checking.check({**options, "shape": (m, need.n, need.k)}).accepted() for m in _UNTUNED_M]
    except Refused:
        return []


def build_in_order(recipes: list[Recipe], builder: Builder, on_progress: Callable[[str], object]) -> list[Artifact]:
    """Builds the recipes in parallel, and raises at the first that fails."""
    artifacts: dict[int, Artifact] = {}
    for index, built in builder.build_all([(recipe, None) for recipe in recipes]):
        if isinstance(built, CutgenError):
            raise built
        artifacts[index] = built.artifact
        on_progress(f"built {len(artifacts)} of {len(recipes)} kernels")
    return [artifacts[index] for index in range(len(recipes))]


def _untuned(
    model: "torch.nn.Module", device: int, builder: Builder, on_progress: Callable[[str], object], constant_b: bool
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
    artifacts = iter(build_in_order(recipes, builder, on_progress))

    def row(first_m: int, artifact: Artifact) -> Row:
        passed = runs.results_of(artifact, "verification")
        return Row(first_m, artifact, next((result for result in passed if result["card"] == gpu.name), None))

    first_ms = [1, *(m + 1 for m in _UNTUNED_M[:-1])]
    routes = {need: Route(tuple(row(first_m, next(artifacts)) for first_m in first_ms)) for need in needs}
    return library_of("", [Operation("linear", (need.n, need.k), (route,)) for need, route in routes.items()])


def patchable(tuned: str | os.PathLike[str], constant_b: bool = False) -> Library:
    library = collect("", tuned, constant_b)
    if not any(operation.is_plain for operation in library.operations):
        raise Refused(f"{os.fspath(tuned)} has no kernel that a patch can use. {ONLY_PLAIN}")
    return library


def _load(library: Library, builder: Builder) -> "runtime.Library":
    from cutgen.export.shipped import runtime

    schemas = list(map(package.schema_of, library.operations))
    rows = [(row.first_m, row.code, asdict(row.launch), row.constant_b) for row in library.rows]
    name = f"cutgen_{hashlib.sha256(repr((schemas, rows)).encode()).hexdigest()[:12]}"
    with _loading:
        if name not in _loaded:
            built = c.files(Library(name, library.operations), find_host_compiler(builder.ccbin))[f"lib/lib{name}.so"]
            with TemporaryDirectory(prefix="cutgen-patch-") as scratch:
                Path(scratch, f"lib{name}.so").write_bytes(built)
                _loaded[name] = runtime.Library(str(Path(scratch, f"lib{name}.so")), name, schemas)
        return _loaded[name]


def patch_model(
    model: "torch.nn.Module",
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
