"""A compressed weight, and what it checks when it is loaded and when it meets a kernel."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import MachineLacks, Refused, quoted
from cutgen.core.spec import Spec
from cutgen.sparse import form

# A saved header holds the index of each.
TYPES = ("bf16", "fp16", "e4m3", "e5m2")
GATINGS = ("none", "halves", "interleaved")

_BY_ARRAY_NAME = {DTYPES[name].array_name: name for name in TYPES}


def is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or bool(torch and isinstance(value, torch.Tensor))


def array_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def type_of(array: Any) -> str:
    if array_name(array) not in _BY_ARRAY_NAME:
        taken = ", ".join(_BY_ARRAY_NAME)
        raise Refused(f"the weight is {array_name(array)}, and the sparse kernels take {taken}. Convert it first.")
    return _BY_ARRAY_NAME[array_name(array)]


def first_true(mask: Any) -> tuple[int, int]:
    """The row and column, in a matrix that has one."""
    return divmod(int(mask.reshape(-1).view(form.library(mask).uint8).argmax()), int(mask.shape[1]))


def _check_format(version: int) -> None:
    if version != form.FORMAT:
        fix = "Upgrade cutgen, or compress it again." if version > form.FORMAT else "Compress it again."
        raise Refused(f"this weight is in sparse format {version}, and this cutgen reads format {form.FORMAT}. {fix}")


@dataclass(frozen=True, eq=False)
class SparseWeight:
    """What `compress` returns. It takes the place of `weight.T` in a call: `kernel(x, compressed)`."""

    values: Any = field(repr=False)
    metadata: Any = field(repr=False)
    n: int
    k: int
    dtype: str
    gating: str = "none"
    format: int = form.FORMAT

    @property
    def arguments(self) -> dict[str, Any]:
        """Its arrays and sizes, under the names that a kernel or an exported operation gives them."""
        return {"b": self.values, "b_metadata": self.metadata, "n": self.n, "k": self.k, "b_format": self.format}

    def __cutgen_arguments__(self, spec: Spec, built_with: Mapping[str, object]) -> dict[str, Any]:
        if spec.family != "sparse":
            raise Refused(f"this is a {spec.family} kernel, and the weight is 2:4. Build with --family sparse.")
        _check_format(self.format)
        if self.dtype != spec.b_dtype:
            raise Refused(
                f"the weight is {self.dtype}, but this kernel takes {spec.b_dtype}. "
                "Convert it and compress it again, or build for its type."
            )
        if self.gating != spec.gating:
            raise Refused(
                f"the weight was compressed with gating={self.gating!r}, but this kernel needs gating={spec.gating!r}. "
                "Compress it again."
            )
        return self.arguments

    def to(self, device: Any) -> "SparseWeight":
        """The same weight in torch tensors on a device."""
        return replace(self, values=_as_torch(self.values).to(device), metadata=_as_torch(self.metadata).to(device))

    def decompress(self) -> Any:
        """The N x K weight, with every zero positive."""
        halves = form.unpack(self.values, self.metadata)
        rows = halves[:, : self.n // len(halves), : self.k]
        ordered = rows.swapaxes(0, 1) if self.gating == "interleaved" else rows
        return ordered.reshape(-1).reshape(self.n, self.k).view(self.values.dtype)

    def state_dict(self) -> dict[str, Any]:
        """Plain arrays, for `torch.save` or safetensors."""
        xp = form.library(self.values)
        header = [self.format, self.n, self.k, TYPES.index(self.dtype), GATINGS.index(self.gating)]
        return {"header": xp.asarray(header, dtype=xp.int64), "values": self.values, "metadata": self.metadata}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "SparseWeight":
        """Checks the format, the shapes and every position, as a kernel cannot."""
        for name in ("header", "values", "metadata"):
            if not isinstance(state, Mapping) or not is_array(state.get(name)):
                raise Refused(f"there is no array named {name}. Pass what SparseWeight.state_dict returned.")
        header = state["header"].reshape(-1).tolist() if array_name(state["header"]) == "int64" else []
        if header:
            _check_format(header[0])
        _, n, k, dtype, gating = header if len(header) == 5 else [-1] * 5
        if min(n, k) < 0 or dtype not in range(len(TYPES)) or gating not in range(len(GATINGS)) or (gating and n % 2):
            raise Refused(f"the weight's header, {quoted(state['header'].tolist())}, is damaged. Compress it again.")
        weight = cls(state["values"], state["metadata"], n, k, TYPES[dtype], GATINGS[gating])
        weight._check_arrays()
        return weight

    def _check_arrays(self) -> None:
        halves = 1 if self.gating == "none" else 2
        grid = halves, -(-self.n // halves // form.UNIT_ROWS), -(-self.k // form.UNIT_DEPTH)
        for name, array, dtype, length in (
            ("values", self.values, DTYPES[self.dtype].array_name, form.UNIT_VALUES),
            ("metadata", self.metadata, "int32", form.UNIT_WORDS),
        ):
            if (array_name(array), tuple(array.shape)) != (dtype, (*grid, length)):
                raise Refused(
                    f"the array {name} is {array_name(array)} of shape {tuple(array.shape)}, but this "
                    f"{self.n} x {self.k} weight was packed as {dtype} of shape {(*grid, length)}. Compress it again."
                )
        for half in form.metadata_rows(self.metadata, self.values.itemsize):
            first, second = form.positions(half)
            if (first >= second).any():
                row, group = first_true(first >= second)
                raise Refused(f"the metadata is damaged at row {row}, column {4 * group}. Compress the weight again.")


def _as_torch(array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        return array
    try:
        import torch
    except ImportError:
        raise MachineLacks("PyTorch is not installed (pip install torch).") from None
    return torch.from_numpy(form.bits_of(array).copy()).view(getattr(torch, array_name(array)))
