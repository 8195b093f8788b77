"""The frozen values that describe a kernel. Each converts to and from JSON, and stored files hold them."""

from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Self, cast

import msgspec


@dataclass(frozen=True)
class Input:
    """A value that the epilogue reads. `shape` is scalar, m, n or mn."""

    name: str
    shape: str
    dtype: str

    def __str__(self) -> str:
        return f"{self.name}:{self.shape}:{self.dtype}"


@dataclass(frozen=True)
class Spec:
    """What is computed. Kernels with one Spec are interchangeable within the error bound."""

    family: str
    dtype: str
    b_dtype: str
    out_dtype: str
    accumulate: str
    layout: str
    epilogue: str
    inputs: tuple[Input, ...] = ()
    gating: str = "none"  # or how the weight holds gate and up: halves, interleaved
    constant_b: bool = False
    batch_invariant: bool = False
    traits: tuple[tuple[str, Any], ...] = ()  # every other option that changes the result, as `traits_of` gives them

    @property
    def gated(self) -> bool:
        return self.gating != "none"

    @property
    def halves(self) -> int:
        """Returns how many columns of the product make one column of the output."""
        return 2 if self.gated else 1

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["traits"]
        return fields | ({"traits": dict(self.traits)} if self.traits else {})

    def __repr__(self) -> str:
        """A sweep's folder is named after this, so a Spec without traits does not mention them."""
        return f"Spec({', '.join(f'{name}={vars(self)[name]!r}' for name in self.to_json())})"


@dataclass(frozen=True)
class View:
    """A family's typed view of a Spec's traits. Each field's default stands for a trait that is off."""

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cast(Self, _view(cast(Hashable, cls), spec))

    @staticmethod
    def values_in(spec: Spec) -> dict[str, Any]:
        """Returns the fields that a Spec sets. A family may add some that it derives."""
        return dict(spec.traits)


@lru_cache(maxsize=1024)
def _view(kind: type[View], spec: Spec) -> View:
    return msgspec.convert(kind.values_in(spec), kind)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def traits_of(**values: Any) -> tuple[tuple[str, Any], ...]:
    """Returns traits in one order, and without those that are off."""
    return tuple((name, _frozen(value)) for name, value in sorted(values.items()) if value)


@dataclass(frozen=True)
class Config:
    """Compile-time choices that affect only speed. With `swap`, the tile's and cluster's first axis runs along N."""

    arch: str
    mainloop: str
    tile: tuple[int, int, int]
    stages: int
    cluster: tuple[int, int]
    schedule: str
    smem_swizzle: str = "auto"
    swap: bool = False
    warp_tile: tuple[int, int, int] | None = None  # only where warps multiply on their own

    @classmethod
    def of(cls, given: Mapping[str, Any], **picked: Any) -> "Config":
        """Returns the picked choices, overridden by those among the given options."""
        return cls(**picked | {name: given[name] for name in cls.__dataclass_fields__ if name in given})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Launch:
    """Run-time choices that affect only speed. None leaves a choice to the planner, which knows the sizes."""

    raster: str | None = None
    swizzle: int | None = None
    split_k: int | None = None
    pdl: bool = False


@dataclass(frozen=True)
class Problem:
    """Named sizes. Reports go by m, n, k and batch, and a family may add others."""

    sizes: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, **sizes: int) -> "Problem":
        return cls(tuple(sorted(sizes.items())))

    @classmethod
    def gemm(cls, m: int, n: int, k: int, batch: int = 1) -> "Problem":
        return cls.of(m=m, n=n, k=k, batch=batch)

    def __getitem__(self, name: str) -> int:
        return dict(self.sizes)[name]

    def to_json(self) -> dict[str, int]:
        return dict(self.sizes)


@dataclass(frozen=True)
class Recipe:
    """A whole request with every choice made. `problem` is the size that it was chosen for, if any."""

    spec: Spec
    config: Config
    launch: Launch
    problem: Problem | None = None

    def to_json(self) -> dict[str, Any]:
        parts = {"spec": self.spec.to_json(), "config": self.config.to_json(), "launch": asdict(self.launch)}
        return parts | {"problem": self.problem and self.problem.to_json()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Recipe":
        spec = {**data["spec"], "traits": traits_of(**data["spec"].get("traits", {}))}
        problem = data["problem"] and {"sizes": sorted(data["problem"].items())}
        return msgspec.convert({**data, "spec": spec, "problem": problem}, cls)


@dataclass(frozen=True)
class Trial:
    """One kernel on one Problem and one card: a time, or the kind of failure."""

    kernel: str
    launch: Launch
    problem: Problem
    card: str
    seconds: float | None = None
    failure: str | None = None  # the name of the error's class
    message: str = ""
