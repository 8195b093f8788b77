"""Holds what the 4-bit packed weights share: their checks against a kernel, and how they are joined."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from cutgen.core import arrays
from cutgen.core.arrays import Array, Device
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused, quoted
from cutgen.core.spec import Spec

TYPES = {"bfloat16": "bf16", "float16": "fp16"}  # of the activations, by their arrays' names


def activation_type(dtype: object, source: Array) -> str:
    """Returns the array name of the activations' type: `dtype`, or else that of a 16-bit `source`, or else bfloat16."""
    if dtype is None:
        return arrays.type_name(source) if arrays.type_name(source) in TYPES else "bfloat16"
    word = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    for array_name, name in TYPES.items():
        if word in (name, *DTYPES[name].aliases):
            return array_name
    raise Refused(f"4-bit weights go with bf16 or fp16 activations, and dtype is {quoted(dtype)}.", "dtype")


def as_down(name: str) -> str:
    """Returns what an expert layer calls one of its second weight's arrays, given what it calls the first's."""
    return f"b_down{name.removeprefix('b')}"


@dataclass(frozen=True, eq=False, repr=False)
class PackedWeight(ABC):
    """Holds an N x K weight, or one for each expert. A stack of experts has one more axis in front of every array."""

    words: Array  # N x ceil(K / 32) x 4, int32

    N_AXES: ClassVar[Mapping[str, int]]  # for each field that is an array, its axis of N, counted from the end

    @property
    def n(self) -> int:
        return int(self.words.shape[-3])

    @property
    def experts(self) -> int | None:
        """Returns how many weights are stacked, or None for a lone one."""
        return len(self.words) if self.words.ndim == 4 else None

    @property
    @abstractmethod
    def options(self) -> dict[str, Any]:
        """Returns the kernel options that this weight fixes."""

    @property
    @abstractmethod
    def arguments(self) -> dict[str, Array]:
        """Returns the weight's arrays, by their names in a kernel's signature."""

    @property
    def down_arguments(self) -> dict[str, Array]:
        """Returns the same arrays, by their names as the second weight of an expert layer."""
        return {as_down(name): array for name, array in self.arguments.items()}

    @abstractmethod
    def _check_format(self) -> None:
        """Refuses a weight of another version of the packed format."""

    def _check_words(self) -> tuple[int, ...]:
        """Checks the type and the axes of `words`, and returns the shape of the stack: the experts, or nothing."""
        self._check_format()
        arrays.check("words", self.words, "int32", 4 if getattr(self.words, "ndim", 0) == 4 else 3)
        return tuple(self.words.shape[:-3])

    def __cutgen_arguments__(self, spec: Spec, built_with: Mapping[str, object]) -> dict[str, Array]:
        self._check_format()  # unpickling skips __post_init__
        wanted = {"b_dtype": spec.b_dtype, "dtype": spec.dtype}
        own_options = [name for name in self.options if name not in wanted]
        for name, value in (wanted | {own: built_with.get(own, False) for own in own_options}).items():
            if value != self.options[name]:
                raise Refused(
                    f"this kernel was built with {name}={value}, and the weight has {self.options[name]}. "
                    "Build with **weight.options, or pack the weight to suit.",
                    name,
                )
        return self.arguments

    def to(self, device: Device) -> Self:
        """Returns the same weight in torch tensors on a device."""
        held = {name: array for name, array in vars(self).items() if arrays.is_array(array)}
        return replace(self, **{name: arrays.to_device(array, device) for name, array in held.items()})

    @property
    def _extents(self) -> str:
        return " x ".join(map(str, (*self.words.shape[:-2], vars(self)["k"])))


W = TypeVar("W", bound=PackedWeight)


def check_format(stored: object, known: int) -> None:
    if stored != known:
        raise Refused(
            f"this weight is in packed format {quoted(stored)}, and this cutgen reads format {known}. "
            "Upgrade cutgen, or pack the weight again."
        )


def _joinable(weights: Sequence[W], verb: str, free_axis: int | None) -> dict[str, list[Array]]:
    """Returns the arrays of each field, if the weights differ in nothing but `free_axis` of their words."""
    if not weights or not all(isinstance(weight, PackedWeight) for weight in weights):
        raise Refused(f"{verb} takes a list of one or more packed weights.")
    first = weights[0]

    def likeness(weight: W) -> object:
        shape = [size for axis, size in enumerate(weight.words.shape, -weight.words.ndim) if axis != free_axis]
        return shape, vars(weight)["k"], weight.options

    for index, other in enumerate(weights):
        arrays.check(f"weight {index}", other.words, "int32", other.words.ndim, first.words)
        if likeness(other) != likeness(first):
            rule = "may differ only in N" if free_axis else "must have the same shape and options"
            raise Refused(f"{first} and {other} {rule}. Pack them alike.")
    held = [name for name in first.N_AXES if getattr(first, name) is not None]
    return {name: [getattr(weight, name) for weight in weights] for name in held}


def concatenate(weights: Sequence[W]) -> W:
    """Returns one weight with the rows of all those given: Q, K and V, or gate and then up."""
    fields = _joinable(weights, "concatenate", -3)
    first = weights[0]
    join = arrays.library(first.words).concatenate
    return replace(first, **{name: join(parts, first.N_AXES[name]) for name, parts in fields.items()})


def stack(weights: Sequence[W]) -> W:
    """Returns one weight for a grouped kernel, with those given as its experts."""
    fields = _joinable(weights, "stack", None)
    first = weights[0]
    if first.experts is not None:
        raise Refused(f"{first} is a stack of experts already. Pass one weight for each expert.")
    return replace(first, **{name: arrays.library(first.words).stack(parts) for name, parts in fields.items()})
