"""Lays test data out in one block of memory, and checks what a kernel left there. It needs no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from cutgen.core.dtypes import DTYPES, ID_DTYPES
from cutgen.core.errors import WrongResult
from cutgen.core.signature import Argument, Signature, Tensor
from cutgen.core.spec import Spec
from cutgen.epilogue.bounds import Bounds
from cutgen.epilogue.expected import Expected, Reader
from cutgen.families import family
from cutgen.families.base import Case
from cutgen.families.comparison import POISON, Accuracy, compare, poison_of, positions_of, readable

GUARD_BYTES = 4096
_SLOT_ALIGNMENT = 256  # as the driver aligns an allocation
_VECTOR_BYTES, _LEAST_STEP = 16, 8  # a padded line is whole vectors, and a multiple of this many elements


def random_values(rng: Generator, argument: Argument, shape: int | tuple[int, ...], spread: float) -> np.ndarray:
    dtype = DTYPES[argument.dtype].numpy
    if argument.role == "index":  # the family arranges these
        return np.zeros(shape, dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.standard_normal(shape, np.float32) * np.float32(spread if argument.role == "weight" else 1)
    return values.astype(dtype)


def compare_part(
    signature: Signature, part: Expected, values: np.ndarray, positions: Any, read_after: Reader, where: str
) -> Accuracy:
    """Checks part of an output against its bounds. The accuracy is that of the first output that is not ids."""
    scales = part.scales(read_after) if part.scales else None
    bounds = part.bounds if isinstance(part.bounds, Bounds) else part.bounds(read_after)
    place = where if part.name == "out" else f"{where}, in {part.name}"
    accuracy = compare(values, bounds, place, positions, scales)
    main = next((own for own in signature.outputs if own.dtype not in ID_DTYPES), signature.output)
    return accuracy if part.name == main.name else Accuracy(accuracy.elements, 0.0, 1.0)


@dataclass(frozen=True)
class _Slot:
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # batch, row and column, in elements; then 1 for an inner axis
    dtype: np.dtype

    def view(self, memory: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, memory, self.offset, [s * self.dtype.itemsize for s in self.strides])


class Sample:
    """Holds every argument of one Case, between guard bands in `memory`."""

    def __init__(self, spec: Spec, case: Case, seed: int = 0) -> None:
        self.spec, self.case = spec, case
        self._family = family(spec.family)
        self.signature = self._family.signature(spec)
        self._arguments = {argument.name: argument for argument in self.signature.arguments}
        self._slots: dict[str, _Slot] = {}
        end = GUARD_BYTES
        for argument in self.signature.arguments:
            self._slots[argument.name], end = self._place(argument, end)
        self._aliases = dict(case.aliases)
        if case.in_place:
            output = self.signature.output
            twins = (a for a in self.signature.arguments if (a.role, a.axes) == ("input", output.axes))
            self._aliases[output.name] = next(a.name for a in twins if a.dtype == output.dtype)
        self._slots |= {name: self._slots[twin] for name, twin in self._aliases.items()}
        self.memory = np.full(end, POISON, np.uint8)
        self._fill(np.random.default_rng(seed))

    def _place(self, argument: Argument, start: int) -> tuple[_Slot, int]:
        case, dtype = self.case, DTYPES[argument.dtype].numpy
        if argument.is_aligned and case.placement == "unaligned":
            case = replace(case, placement="padded")
        batch, rows, cols, *inner = self.signature.full_shape(argument, case.problem)
        step, gap = max(_LEAST_STEP, _VECTOR_BYTES // dtype.itemsize), int(case.placement != "packed")

        def pitch_for(length: int) -> int:
            padded = (length + 3 * step - 1) // step * step
            return {"packed": length, "padded": padded, "unaligned": length + 1 + length % 2}[case.placement]

        row_major = argument.row_major if argument.rows and argument.cols else argument.rows is None
        lines, length = (rows, cols) if row_major else (cols, rows)
        unit = inner[0] if inner else 1
        if argument.inner and (argument.inner.size or unit * dtype.itemsize > _VECTOR_BYTES):  # one vector has no gaps
            unit = pitch_for(unit)
        pitch = (length + gap) * unit if inner else pitch_for(length)
        belongs_to_weight = argument.role == "weight" or not argument.rows or argument.rows.size == "k"
        shared = not argument.axes or (case.shared_weight and belongs_to_weight and not argument.stack)
        batch, batch_stride = 1 if shared else batch, (lines + gap) * pitch
        offset = start + dtype.itemsize if case.placement == "unaligned" else start
        strides = (0 if shared else batch_stride, *((pitch, unit) if row_major else (unit, pitch)), *[1] * len(inner))
        end = offset + batch * batch_stride * dtype.itemsize + GUARD_BYTES
        return _Slot(offset, (batch, rows, cols, *inner), strides, dtype), -(-end // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT

    def _fill(self, rng: Generator) -> None:
        switches = {argument.unread_if_zero for argument in self.signature.arguments}
        largest = 1 if self.spec.accumulate == "fp16" else 2  # so that a long sum stays exact
        for argument in self.signature.arguments:
            view = self.view(argument.name)
            if argument.role == "output" and not argument.updated:
                if view.dtype.kind == "i" and argument.name not in self._aliases:
                    view[...] = poison_of(view.dtype)[1]
            elif self.case.scalars == "zeros" and (argument.unread_if_zero or argument.name in switches):
                if not argument.unread_if_zero:
                    view[...] = 0
            elif (drawn := self._family.draw(self.spec, self.case, argument, view.shape, rng)) is not None:
                view[...] = drawn
            elif not argument.axes:
                view[...] = rng.choice([2, 3]) if self.case.integers else rng.uniform(0.5, 1.5)
            elif self.case.integers and argument.role != "index":
                view[...] = rng.integers(-largest, largest + 1, view.shape).astype(np.float32)
            else:
                view[...] = random_values(rng, argument, view.shape, self._family.spread(self.case.problem))
        self._family.arrange(self.spec, self.case, {name: self.view(name) for name in self._slots}, rng)

    def view(self, name: str, memory: np.ndarray | None = None) -> np.ndarray:
        """Returns an argument in its full shape, from this sample's memory or from a copy of it."""
        return self._slots[name].view(self.memory if memory is None else memory)

    def only_constants(self, constant_b: bool) -> np.ndarray:
        """Returns `memory` as it may be before the previous kernel ends: poison, but for what --constant-b covers."""
        memory = np.full_like(self.memory, POISON)
        for name in self.signature.constants if constant_b else ():
            self.view(name, memory)[...] = self.view(name)
        return memory

    def read(self, name: str, /, *index: Any, memory: np.ndarray | None = None) -> Any:
        """Returns part of an argument, as a `Reader` does."""
        view = self.view(name, memory)
        return readable(view[np.ix_(*positions_of(view.shape, index))], self._arguments[name].role)

    def values(self) -> Mapping[str, np.ndarray]:
        return {a.name: self.read(a.name) for a in self.signature.arguments if a.role != "output"}

    def tensors(self, address: int) -> list[Tensor]:
        """Returns the arguments as they lie once `memory` has been copied to `address`."""
        tensors = []
        for argument in self.signature.arguments:
            slot = self._slots[argument.name]
            batch_stride, row_stride, col_stride = slot.strides[:3]
            if argument.is_scalar and self.case.scalars != "pointers":
                tensors.append(Tensor(value=float(self.view(argument.name)[0, 0, 0])))
            else:
                tensors.append(Tensor(address + slot.offset, row_stride, col_stride, batch_stride))
        return tensors

    def __str__(self) -> str:
        case = self.case
        traits = [self._family.describe(case.problem), "integers" if case.integers else "random", case.placement]
        optional = {"shared weight": case.shared_weight, "in place": self._aliases}
        optional |= {f"scalars as {case.scalars}": case.scalars != "values", case.flavour: case.flavour}
        return ", ".join(traits + [words for words, applies in optional.items() if applies])

    def judge(self, after: np.ndarray) -> Accuracy:
        """Checks `memory` as a kernel left it: the outputs are right, and nothing else has changed."""
        restored, parts = after.copy(), []
        for part in self._family.expected(self.spec, self.case.problem, self.read, None):
            if all(wanted is None or len(wanted) for wanted in part.index):
                positions = positions_of(self._slots[part.name].shape, part.index)
                self.view(part.name, restored)[np.ix_(*positions)] = self.view(part.name)[np.ix_(*positions)]
                parts.append((part, positions))
        if (changed := np.flatnonzero(restored != self.memory)).size:
            name, slot = min(
                self._slots.items(), key=lambda item: (item[1].offset > changed[0], abs(changed[0] - item[1].offset))
            )
            raise WrongResult(
                f"{self}: {changed.size:,} bytes outside the output were written, "
                f"the first {changed[0] - slot.offset:,} bytes from the start of {name}."
            )
        results, read_after = [], partial(self.read, memory=after)
        for part, positions in parts:
            got = np.ascontiguousarray(self.view(part.name, after)[np.ix_(*positions)])
            results.append(compare_part(self.signature, part, got, positions, read_after, str(self)))
        return Accuracy.worst_of(results)
