"""Patches a model through the same library and operators that `cutgen export --to torch` ships."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from cutgen.core.arch import arch_for
from cutgen.core.errors import MachineLacks, Refused
from cutgen.core.spec import Recipe
from cutgen.export import evidence, package
from cutgen.export.library import Library, Operation, Route, Row, collect, library_of
from cutgen.export.shipped.summary import ONLY_PLAIN
from cutgen.export.untuned import build_in_order
from cutgen.families import checking
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import Artifact
from cutgen.pytorch.loading import load_once, require
from cutgen.store import runs

if TYPE_CHECKING:
    import torch

    from cutgen.export.shipped import patching, runtime

# Without a tune, a layer gets the cost model's pick at each of these M, for every M down to the one before.
_UNTUNED_M = (16, 256, 4096)


def _recipes(need: "patching.Need", arch: str, constant_b: bool) -> list[Recipe]:
    options = {"arch": arch, "dtype": need.dtype, "layout": need.layout, "constant_b": constant_b}
    options |= {"epilogue": need.epilogue, "bias": "bias" in need.inputs}
    try:
        return [checking.check({**options, "shape": (m, need.n, need.k)}).accepted() for m in _UNTUNED_M]
    except Refused:
        return []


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
    products = (own for own in library.operations if own.spec.family not in ("norm", "attention", "positions"))
    library = Library("", tuple(products))
    if not any(operation.is_plain for operation in library.operations):
        raise Refused(f"{os.fspath(tuned)} has no kernel that a patch can use. {ONLY_PLAIN}")
    return library


def _load(library: Library, builder: Builder) -> "runtime.Library":
    from cutgen.export.shipped import runtime

    schemas = list(map(package.schema_of, library.operations))
    return load_once(library, builder, lambda path, name: runtime.Library(path, name, schemas))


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
