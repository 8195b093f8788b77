"""Stores what a sweep or a tune measured in its folder. Reports are made from this alone."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from cutgen.core.documents import read_stored, write_stored

FILE_NAME = "results.json"
FORMAT = 1
SHAPE = ("m", "n", "k", "batch")


@dataclass(frozen=True)
class Point:
    """Records the kernel chosen for one layer at one M, with times from a fresh set of rounds."""

    layer: str
    m: int
    n: int
    k: int
    batch: int
    count: int  # of such layers in the model
    dtype: str
    epilogue: str
    kernel: str
    options: dict[str, str]  # its Config and Launch, as they are typed
    seconds: float
    flops: int
    bytes: int
    baseline: str | None = None
    baseline_seconds: float | None = None
    why_no_baseline: str | None = None
    fastest_seconds: float | None = None  # of the winner, where a smaller set of kernels passed it over
    unconstrained_seconds: float | None = None  # of the best kernel that is not batch-invariant
    sizes: dict[str, int] = field(default_factory=dict)  # the Problem's others, such as the number of experts

    @property
    def baseline_library(self) -> str:
        """Returns the name of the library that the baseline belongs to."""
        is_blas = "cuBLAS" in self.baseline if self.baseline else not self.sizes
        return "cuBLAS" if is_blas else "PyTorch"

    @property
    def tflops(self) -> float:
        return self.flops / self.seconds / 1e12

    @property
    def tb_per_second(self) -> float:
        return self.bytes / self.seconds / 1e12

    @property
    def ratio(self) -> float | None:
        return self.baseline_seconds / self.seconds if self.baseline_seconds else None

    @property
    def advice(self) -> str:
        return "" if self.ratio is None else f"keep {self.baseline_library}" if self.ratio < 1 else "use cutgen"


@dataclass(frozen=True)
class TrialRecord:
    """Records one Trial, with the options that it tried."""

    layer: str
    m: int
    n: int
    k: int
    batch: int
    options: dict[str, str]
    seconds: float | None
    failure: str | None
    message: str
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Results:
    """Records one run. `ceilings` has the card's bytes_per_second and flops_16bit, and `seconds` is wall time.

    `layers` has the options that give each layer's Spec.
    """

    title: str
    card: str
    driver: str
    toolchain: dict[str, str]
    ceilings: dict[str, float]
    seconds: float
    kernels: int
    layers: dict[str, dict[str, Any]]
    points: list[Point]
    trials: list[TrialRecord]
    not_tuned: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        write_stored(folder / FILE_NAME, "results", FORMAT, to_json(self))

    @classmethod
    def open(cls, path: Path) -> "Results":
        """Reads a run's folder, or the file itself."""

        def parse(data: dict[str, Any]) -> "Results":
            results = msgspec.convert(data, cls)
            if not results.points or not all(0 < point.seconds < math.inf for point in results.points):
                raise ValueError("it has no times")
            return results

        return read_stored(path / FILE_NAME if path.is_dir() else path, "results", FORMAT, parse)


def to_json(value: Results | TrialRecord) -> dict[str, Any]:
    """Returns the fields without empty `sizes`, so that the first release still reads a GEMM's results."""
    return asdict(value, dict_factory=lambda pairs: {name: own for name, own in pairs if own or name != "sizes"})


def mean_of(ratios: Iterable[float | None]) -> float | None:
    """Returns the geometric mean of the ratios that are known."""
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None
