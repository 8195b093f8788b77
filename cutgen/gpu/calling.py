"""A call from Python: matches arrays to a Signature, and launches."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cutgen.artifact import Artifact
from cutgen.dtypes import DTYPES
from cutgen.errors import Refused, quoted, suggest
from cutgen.families import family
from cutgen.gpu.arrays import DLPack, Form, HostCopies, library_of, packed_strides
from cutgen.gpu.device import get_device
from cutgen.gpu.kernel import LoadedKernel, Steps, find_device
from cutgen.signature import Argument, Signature, Tensor
from cutgen.spec import Problem


@dataclass(frozen=True, eq=False)
class Match:
    """What the arrays' forms imply, whatever their addresses."""

    problem: Problem
    device: int
    strides: tuple[tuple[int, int, int], ...]  # row, column and batch, for each argument
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]


def _accepted_shapes(argument: Argument, problem: Problem, batched: bool) -> list[tuple[int, ...]]:
    matrix = argument.shape(problem)
    stacked: list[tuple[int, ...]] = [(problem["batch"], *matrix)] * batched
    if argument.role == "output":
        return stacked or [matrix]
    vector = [] if argument.rows and argument.cols else [(matrix[0] * matrix[1],)]
    return [*vector, matrix, *stacked, *[(1, *matrix)] * batched]


def _strides(argument: Argument, form: Form | None, problem: Problem, batched: bool) -> tuple[int, int, int]:
    if form is None:
        return 0, 0, 0
    dtype, wanted = str(form.dtype).removeprefix("torch."), DTYPES[argument.dtype].array_name
    if dtype != wanted:
        raise Refused(f"{argument.name} is {dtype}, but this kernel takes {wanted}. Convert it, or build for its type.")
    if argument.is_scalar:
        if any(size != 1 for size in form.shape):
            raise Refused(f"{argument.name} is a scalar, but has shape {tuple(form.shape)}.")
        return 0, 0, 0
    accepted = _accepted_shapes(argument, problem, batched)
    if tuple(form.shape) not in accepted:
        hint = " A Linear's weight goes in as weight.T." if argument.role == "weight" else ""
        raise Refused(
            f"{argument.name} has shape {tuple(form.shape)}, but must be {argument.extents}: "
            f"{' or '.join(map(str, dict.fromkeys(accepted)))}.{hint}"
        )
    strides = [stride if size > 1 else 0 for size, stride in zip(form.shape, form.strides, strict=True)]
    if len(strides) == 1:
        return (strides[0], 0, 0) if argument.rows else (0, strides[0], 0)
    return strides[-2], strides[-1], strides[0] if len(strides) == 3 else 0


def match(signature: Signature, forms: tuple[Form | None, ...]) -> Match:
    """The operands give the sizes, and every array must then fit. The planner checks strides and addresses."""
    sizes: dict[str, int] = {}
    batches: list[int] = []
    devices: dict[int, str] = {}
    for argument, form in zip(signature.arguments, forms, strict=True):
        if form is None:
            continue
        devices[form.device] = argument.name
        if argument.role in ("operand", "weight") and argument.rows and argument.cols:
            if len(form.shape) not in (2, 3):
                raise Refused(
                    f"{argument.name} has shape {tuple(form.shape)}, but must be {argument.extents} or a batch."
                )
            batches += form.shape[:-2]
            sizes = {argument.rows.size: form.shape[-2], argument.cols.size: form.shape[-1]} | sizes
    if len(devices) > 1:
        raise Refused(f"{' and '.join(f'{name} is on GPU {gpu}' for gpu, name in devices.items())}. Put all on one.")
    problem = Problem.of(**sizes, batch=next((batch for batch in batches if batch != 1), 1))
    output = signature.output
    out_shape = _accepted_shapes(output, problem, bool(batches))[0]
    out_strides = packed_strides(out_shape, output.row_major)
    fresh = Form(out_shape, out_strides, DTYPES[output.dtype].array_name, 0)
    strides = tuple(
        _strides(argument, form or (fresh if argument is output else None), problem, bool(batches))
        for argument, form in zip(signature.arguments, forms, strict=True)
    )
    return Match(problem, next(iter(devices)), strides, out_shape, out_strides)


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
        self._names = {argument.name for argument in signature.arguments}
        self._output = signature.arguments.index(signature.output)
        self._match = lru_cache(1024)(lambda forms: match(signature, forms))
        self._kernel = lru_cache(None)(lambda device: LoadedKernel(artifact, get_device(device)))
        self._steps = lru_cache(1024)(self._plan)

    def _plan(
        self, found: Match, places: tuple[int | str, ...], stream: int, workspace: tuple[int, int]
    ) -> Steps | int:
        """The steps, or the bytes of workspace that they need. A place is an address, or a scalar's value in hex."""
        tensors = [
            Tensor(value=float.fromhex(place)) if isinstance(place, str) else Tensor(place, *strides)
            for place, strides in zip(places, found.strides, strict=True)
        ]
        kernel = self._kernel(found.device)
        plan = kernel.plan(found.problem, tensors, workspace)
        return plan.workspace_bytes if plan.workspace_bytes > workspace[1] else kernel.bind(plan, workspace[0], stream)

    def __call__(self, given: Mapping[str, Any], stream: Any) -> Any:
        if not self._names.issuperset(given):
            name = min(set(given) - self._names)
            raise Refused(f"this kernel has no input {name}. {suggest(name, sorted(self._names))}")
        first = given[self._signature.arguments[0].name]
        if not isinstance(first, np.ndarray):
            return self._run(library_of(first), given, None if stream is None else _stream_handle(stream))
        orders = {argument.name: argument.row_major for argument in self._signature.arguments}
        with HostCopies(find_device(self._artifact).ordinal, orders) as copies:
            out = self._run(copies, given, None)
            copies.copy_back(out)
            return out

    def _run(self, library: DLPack, given: Mapping[str, Any], stream: int | None) -> Any:
        places: list[int | str] = []
        forms: list[Form | None] = []
        for argument in self._signature.arguments:
            place: int | str = 0
            value, form = given.get(argument.name), None
            if value is None:
                self._check_optional(argument, given)
            elif argument.is_scalar and isinstance(value, numbers.Real | np.generic):
                place = float(value).hex()  # as text, -0.0 and NaN make sound cache keys
            else:
                place, form = library.read(argument.name, value, stream)
            places.append(place)
            forms.append(form)
        found = self._match(tuple(forms))
        stream = library.stream(found.device) if stream is None else stream
        output = self._signature.arguments[self._output]
        if (out := given.get(output.name)) is None:
            dtype = DTYPES[output.dtype].array_name
            out = library.empty(found.out_shape, found.out_strides, dtype, found.device, stream)
            places[self._output] = library.read(output.name, out, stream)[0]
        with get_device(found.device).current():
            steps = self._steps(found, tuple(places), stream, (0, 0))
            if isinstance(steps, int):
                address, _held_until_queued = library.workspace(steps, found.device, stream)
                steps = self._steps(found, tuple(places), stream, (address, steps))
            assert isinstance(steps, Steps)
            steps.run()
        return out

    def _check_optional(self, argument: Argument, given: Mapping[str, Any]) -> None:
        switch = given.get(argument.unread_if_zero or "")
        if argument.role != "output" and not (isinstance(switch, numbers.Real) and switch == 0):
            raise Refused(f"this kernel needs {argument.name}= ({argument.dtype}, {argument.extents}).")
