"""Defines a compressed weight, which checks itself when it is loaded and when it meets a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cutgen.core.arrays import Array, Device, is_array, library, to_device, type_name
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted
from cutgen.core.spec import Spec
from cutgen.sparse import form

# A saved header holds the index of each.
TYPES = ("bf16", "fp16", "e4m3", "e5m2")
GATINGS = ("none", "halves", "interleaved")


def first_true(mask: Array) -> tuple[int, int]:
    """Returns the row and column of a mask's first true element, which must exist."""
    return divmod(int(mask.reshape(-1).view(library(mask).uint8).argmax()), int(mask.shape[1]))


def _check_format(version: int) -> None:
    if version != form.FORMAT:
        fix = "Upgrade cutgen, or compress it again." if version > form.FORMAT else "Compress it again."
        raise Refused(f"this weight is in sparse format {version}, and this cutgen reads format {form.FORMAT}. {fix}")


@dataclass(frozen=True, eq=False)
class SparseWeight:
    """Holds what `compress` returns. It takes the place of `weight.T` in a call: `kernel(x, compressed)`."""

    values: Array = field(repr=False)
    metadata: Array = field(repr=False)
    n: int
    k: int
    dtype: str
    gating: str = "none"
    format: int = form.FORMAT

    @property
    def arguments(self) -> dict[str, Array | int]:
        """Returns the arrays and sizes, under the names that a kernel or an exported operation gives them."""
        return {"b": self.values, "b_metadata": self.metadata, "n": self.n, "k": self.k, "b_format": self.format}

    def __cutgen_arguments__(self, spec: Spec, built_with: Mapping[str, object]) -> dict[str, Array | int]:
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

    def to(self, device: Device) -> "SparseWeight":
        """Returns the same weight in torch tensors on a device."""
        return replace(self, values=to_device(self.values, device), metadata=to_device(self.metadata, device))

    def decompress(self) -> Array:
        """Returns the N x K weight, with every zero positive."""
        halves = form.unpack(self.values, self.metadata)
        rows = halves[:, : self.n // len(halves), : self.k]
        ordered = rows.swapaxes(0, 1) if self.gating == "interleaved" else rows
        return ordered.reshape(-1).reshape(self.n, self.k).view(self.values.dtype)

    def state_dict(self) -> dict[str, Array]:
        """Returns the weight as plain arrays, for `torch.save` or safetensors."""
        xp = library(self.values)
        header = [self.format, self.n, self.k, TYPES.index(self.dtype), GATINGS.index(self.gating)]
        return {"header": xp.asarray(header, dtype=xp.int64), "values": self.values, "metadata": self.metadata}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Array]) -> "SparseWeight":
        """Checks the format, the shapes and every position, as a kernel cannot."""
        for name in ("header", "values", "metadata"):
            if not isinstance(state, Mapping) or not is_array(state.get(name)):
                raise Refused(f"there is no array named {name}. Pass what SparseWeight.state_dict returned.")
        header = state["header"].reshape(-1).tolist() if type_name(state["header"]) == "int64" else []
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
            if (type_name(array), tuple(array.shape)) != (dtype, (*grid, length)):
                raise Refused(
                    f"the array {name} is {type_name(array)} of shape {tuple(array.shape)}, but this "
                    f"{self.n} x {self.k} weight was packed as {dtype} of shape {(*grid, length)}. Compress it again."
                )
        for half in form.metadata_rows(self.metadata, self.values.itemsize):
            first, second = form.positions(half)
            if (first >= second).any():
                row, group = first_true(first >= second)
                raise Refused(f"the metadata is damaged at row {row}, column {4 * group}. Compress the weight again.")
