"""Carries out a call from Python: it matches the arrays to a Signature, and launches."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cutgen.core import shapes
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.signature import Argument, Signature, Tensor
from cutgen.core.spec import Problem
from cutgen.core.spellings import MAX_SIZE
from cutgen.core.weights import as_down
from cutgen.families import family
from cutgen.gpu.arrays import DLPack, Form, HostCopies, library_of
from cutgen.gpu.device import clear, get_device
from cutgen.gpu.kernel import LoadedKernel, Steps, Workspace, find_device
from cutgen.jit.artifact import Artifact

_REMEMBERED_CALLS = 1024


@dataclass(frozen=True, eq=False)
class Match:
    """Holds what the arrays' forms imply, whatever their addresses."""

    problem: Problem
    device: int
    strides: tuple[tuple[int, int, int], ...]  # row, column and batch, for each argument
    fresh: tuple[Form, ...]  # how to allocate each output


def _fresh(argument: Argument, sizes: Mapping[str, int], is_batch: bool, device: int) -> Form:
    shape = shapes.accepted_shapes(argument, sizes, is_batch)[0]
    return Form(shape, shapes.packed_strides(argument, shape), DTYPES[argument.dtype].array_name, device)


def _strides(argument: Argument, form: Form | None, sizes: Mapping[str, int], is_batch: bool) -> tuple[int, int, int]:
    if form is None:
        return 0, 0, 0
    dtype, wanted = str(form.dtype).removeprefix("torch."), DTYPES[argument.dtype].array_name
    if dtype != wanted:
        raise Refused(f"{argument.name} is {dtype}, but this kernel takes {wanted}. Convert it, or build for its type.")
    shapes.check_shape(argument, tuple(form.shape), sizes, is_batch)
    return shapes.tensor_strides(argument, tuple(form.shape), form.strides)


def match(signature: Signature, forms: tuple[Form | None, ...], keywords: tuple[tuple[str, int], ...] = ()) -> Match:
    """Reads the sizes from the operands, and checks that every array fits. The planner checks the strides."""
    given = {argument.name: form for argument, form in zip(signature.arguments, forms, strict=True) if form}
    devices = {form.device: name for name, form in given.items()}
    if len(devices) > 1:
        raise Refused(f"{' and '.join(f'{name} is on GPU {gpu}' for gpu, name in devices.items())}. Put all on one.")
    device = next(iter(devices))
    try:
        sizes, is_batch = shapes.infer_sizes(signature, {n: tuple(f.shape) for n, f in given.items()}, dict(keywords))
        fresh = {output.name: _fresh(output, sizes, is_batch, device) for output in signature.outputs}
        strides = tuple(_strides(a, (fresh | given).get(a.name), sizes, is_batch) for a in signature.arguments)
    except shapes.Mismatch as error:
        raise Refused(str(error)) from None
    return Match(Problem.of(**sizes), device, strides, tuple(fresh.values()))


def _stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except (TypeError, ValueError):
        raise Refused(f"stream is {quoted(stream)}, which is not a CUDA stream or its handle.") from None


class Caller:
    """Remembers recent matches and plans, so that a repeated call costs little more than its launch."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._signature = signature = family(artifact.recipe.spec.family).signature(artifact.recipe.spec)
        self._options = family(artifact.recipe.spec.family).options_of(artifact.recipe)
        self._names = {argument.name for argument in signature.arguments} | dict(signature.keywords).keys()
        self._outputs = [(signature.arguments.index(output), output.name) for output in signature.outputs]
        self.positional = [argument.name for argument in signature.positional]
        self._match = lru_cache(_REMEMBERED_CALLS)(lambda forms, keywords: match(signature, forms, keywords))
        self._kernel = lru_cache(None)(lambda device: LoadedKernel(artifact, get_device(device)))
        self._steps = lru_cache(_REMEMBERED_CALLS)(self._plan)

    def _plan(self, matched: Match, places: tuple[int | str, ...], stream: int, workspace: Workspace) -> Steps | int:
        """Returns the steps, or the workspace bytes that they need. A place is an address, or a scalar in hex."""
        tensors = [
            Tensor(value=float.fromhex(place)) if isinstance(place, str) else Tensor(place, *strides)
            for place, strides in zip(places, matched.strides, strict=True)
        ]
        kernel = self._kernel(matched.device)
        plan = kernel.plan(matched.problem, tensors, workspace)
        return plan.workspace_bytes if plan.workspace_bytes > workspace[1] else kernel.bind(plan, workspace[0], stream)

    def __call__(self, given: Mapping[str, Any], stream: Any) -> Any:
        """Returns the output, or a tuple of several in the Signature's order."""
        given = self._unpacked(given)
        if not self._names.issuperset(given):
            name = min(set(given) - self._names)
            raise Refused(f"this kernel has no input {name}. {suggest(name, sorted(self._names))}")
        first = given.get(self._signature.arguments[0].name)
        if not isinstance(first, np.ndarray):
            return self._run(library_of(first), given, None if stream is None else _stream_handle(stream))
        orders = {argument.name: argument.row_major for argument in self._signature.arguments}
        written = [name for _, name in self._outputs]
        with HostCopies(find_device(self._artifact).ordinal, orders, written) as copies:
            results = self._run(copies, given, None)
            for name, out in zip(written, results if len(written) > 1 else [results], strict=True):
                copies.copy_back(out, name)
            return results

    def _unpacked(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Replaces each packed weight with the arguments that it stands for, once it is seen to suit the Spec."""
        for name in self.positional:
            if unpack := getattr(type(given.get(name)), "__cutgen_arguments__", None):
                parts = unpack(given[name], self._artifact.recipe.spec, self._options)
                if name == as_down("b"):
                    parts = {as_down(part): array for part, array in parts.items()}
                if twice := [part for part in parts if part != name and given.get(part) is not None]:
                    raise Refused(f"{name} already holds {twice[0]}. Leave {twice[0]}= out.")
                self._check_depth(name, given)
                given = {**given, **parts}
        return given

    def _check_depth(self, name: str, given: Mapping[str, Any]) -> None:
        """Refuses a packed weight of another K. Its arrays are padded, so they would fit one that is slightly off."""
        depth, is_down = getattr(given[name], "k", None), name == as_down("b")
        other = "b" if is_down else self.positional[0]
        shape = tuple(getattr(given.get(other), "shape", ()))
        if depth is None or len(shape) <= is_down:
            return
        if depth != (shape[1] // self._artifact.recipe.spec.halves if is_down else shape[-1]):
            raise Refused(f"{other} has shape {shape}, but {name} was packed with K = {depth}.")

    def _keywords(self, given: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
        sizes = []
        for name, default in self._signature.keywords:
            value = default if given.get(name) is None else given[name]
            if not isinstance(value, numbers.Integral) or not 0 <= int(value) <= MAX_SIZE:
                raise Refused(f"this kernel needs {name}=, a whole number from 0 to {MAX_SIZE}.")
            sizes.append((name, int(value)))
        return tuple(sizes)

    def _run(self, library: DLPack, given: Mapping[str, Any], stream: int | None) -> Any:
        places: list[int | str] = []
        forms: list[Form | None] = []
        for argument in self._signature.arguments:
            place: int | str = 0
            value, form = given.get(argument.name), None
            if value is None and (value := argument.default) is None:
                self._check_optional(argument, given)
            elif argument.is_scalar and isinstance(value, numbers.Real | np.generic):
                place = float(value).hex()  # as text, -0.0 and NaN make sound cache keys
            else:
                place, form = library.read(argument.name, value, stream)
            places.append(place)
            forms.append(form)
        matched = self._match(tuple(forms), self._keywords(given))
        stream = library.stream(matched.device) if stream is None else stream
        results, padded = [], []
        for (index, name), fresh in zip(self._outputs, matched.fresh, strict=True):
            if (out := given.get(name)) is None:
                out = library.empty(fresh.shape, fresh.strides, str(fresh.dtype), matched.device, stream)
                places[index] = address = library.read(name, out, stream)[0]
                if self._signature.arguments[index].has_padding:
                    padded.append((address, out.nbytes))
            results.append(out)
        with get_device(matched.device).current():
            steps = self._steps(matched, tuple(places), stream, (0, 0))
            if isinstance(steps, int):
                address, _held_until_queued = library.workspace(steps, matched.device, stream)
                steps = self._steps(matched, tuple(places), stream, (address, steps))
            assert isinstance(steps, Steps)
            for address, size in padded:
                clear(address, size, stream)
            steps.run()
        return results[0] if len(results) == 1 else tuple(results)

    def _check_optional(self, argument: Argument, given: Mapping[str, Any]) -> None:
        switch = given.get(argument.unread_if_zero or "")
        if (argument.role != "output" or argument.updated) and not (isinstance(switch, numbers.Real) and switch == 0):
            packer = self._signature.packed_by
            hint = f" Pass the weight as {packer} returns it." if packer and argument.role == "weight" else ""
            raise Refused(f"this kernel needs {argument.name}= ({argument.dtype}, {argument.extents}).{hint}")
