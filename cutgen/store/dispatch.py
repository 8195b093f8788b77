"""Stores a tuned folder's table, which says for each layer which kernel and launch serve each M."""

import bisect
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from cutgen.core.documents import read_stored, write_stored
from cutgen.core.options import parse_options, show
from cutgen.core.spec import Launch
from cutgen.families.pipeline import check_name

FILE_NAME, KERNELS = "dispatch.json", "kernels"
FORMAT = 2


@dataclass(frozen=True)
class Row:
    """Serves every M from `first_m` until the next row's. `verification` is what `cutgen verify` reports."""

    first_m: int
    kernel: str  # a folder under kernels/
    launch: Launch
    verification: dict[str, Any]

    def __post_init__(self) -> None:
        check_name(self.kernel)
        parse_options({name: show(value) for name, value in asdict(self.launch).items() if value is not None})


@dataclass(frozen=True)
class Route:
    """Holds one layer's rows, tuned for `n`, `k` and `sizes`. The first starts at 1, and the last has no end.

    `constant_b` says that the user made that promise. Format 1 has no such key, and its kernels assume it unasked.
    `step_rows`, if there are any, take the place of `rows` inside a model's step.
    """

    n: int
    k: int
    rows: tuple[Row, ...]
    sizes: dict[str, int] = field(default_factory=dict)
    constant_b: bool = False
    step_rows: tuple[Row, ...] = ()

    def __post_init__(self) -> None:
        for rows in (self.rows, self.step_rows or self.rows):
            starts = [row.first_m for row in rows]
            if starts[:1] != [1] or starts != sorted(set(starts)):
                raise ValueError("a layer's rows must start at M = 1, and rise")

    def index(self, m: int) -> int:
        return max(bisect.bisect_right(self.rows, m, key=lambda row: row.first_m) - 1, 0)


@dataclass(frozen=True)
class Dispatch:
    card: str
    toolchain: dict[str, str]
    layers: dict[str, Route]
    not_tuned: dict[str, str]  # the model's other layers, and why
    model: dict[str, Any] | None = None  # the Model that was tuned, from which an export makes its step

    @property
    def kernels(self) -> set[str]:
        return {row.kernel for route in self.layers.values() for row in route.rows + route.step_rows}

    def save(self, folder: Path) -> None:
        write_stored(folder / FILE_NAME, "dispatch", FORMAT, asdict(self))

    @classmethod
    def open(cls, folder: Path) -> "Dispatch":
        return read_stored(folder / FILE_NAME, "dispatch", FORMAT, lambda data: msgspec.convert(data, cls))
