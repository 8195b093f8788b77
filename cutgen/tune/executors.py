"""Defines the executors that compile and time a run's kernels. These are the local ones; cluster.py has Dask's."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from cutgen.core.errors import MachineLacks, Refused
from cutgen.core.spec import Recipe
from cutgen.families import family
from cutgen.families.pipeline import Builder, core_count
from cutgen.jit.artifact import Artifact

_MOST_SHARERS = 6


class NotCompiled(MachineLacks):
    """A kernel is not in the cache, and nothing can compile it."""


@dataclass(frozen=True)
class Card:
    """Holds what must be equal for two GPUs' times to be compared."""

    name: str
    sms: int
    driver: str


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    uuid: str
    card: Card


class Compilers(Protocol):
    """Builds kernels with one toolchain. `build` may be called from `count` threads at once."""

    count: int
    toolchain: dict[str, str]

    def build(self, recipe: Recipe) -> Artifact: ...


class Gpus(Protocol):
    """Runs jobs on cards of one model. A slot runs one job at a time, and each below `count` has its own card.

    Jobs that time nothing may use all the slots below `shared_count`.
    """

    count: int
    shared_count: int
    card: Card

    def run(self, slot: int, job: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]: ...

    def close(self) -> None: ...


def key_of(recipe: Recipe) -> str:
    return family(recipe.spec.family).source(recipe).key()


def commonest_toolchain(toolchains: Sequence[dict[str, str]]) -> dict[str, str]:
    counts = Counter(toolchain["id"] for toolchain in toolchains)
    return max(toolchains, key=lambda toolchain: (counts[toolchain["id"]], toolchain["id"]))


class LocalCompilers:
    """Compiles here. With no compiler, it uses the one toolchain that has most of `wanted` in the cache."""

    def __init__(self, builder: Builder, jobs: int | None, wanted: Collection[Recipe]) -> None:
        self._builder, self._compilers = builder, builder.toolchain()
        self.count = jobs or core_count()
        if not isinstance(self._compilers, str):
            self.toolchain = self._compilers.to_json()
            return
        stored = [entry.toolchain for recipe in wanted for entry in builder.cache.entries(key_of(recipe))]
        if not stored:
            raise MachineLacks(
                f"none of the kernels is in the cache at {builder.cache.root}, and {self._compilers} "
                "The same command with --compile-only fills a cache on another machine."
            )
        self.toolchain = commonest_toolchain(stored)

    def build(self, recipe: Recipe) -> Artifact:
        if not isinstance(self._compilers, str):
            return self._builder.build(recipe).artifact
        if stored := self._builder.cache.find(key_of(recipe), self.toolchain["id"]):
            return replace(stored, recipe=recipe)
        raise NotCompiled(f"they are not in the cache, and {self._compilers}")


def find_gpus(arch: str, nvcc_version: str) -> list[Gpu]:
    """Returns every GPU here that can run such a kernel, and raises if there is none."""
    from cutgen.gpu.device import driver_version
    from cutgen.gpu.kernel import find_devices_for

    devices = find_devices_for(arch, nvcc_version)
    version = ".".join(map(str, driver_version()))
    return [Gpu(device.ordinal, device.uuid, Card(device.name, device.sm_count, version)) for device in devices]


def most_common_model(gpus: Sequence[Gpu], notice: Callable[[str], object]) -> list[Gpu]:
    """Returns the GPUs of the most common model, so that their timings compare."""
    card = Counter(gpu.card for gpu in gpus).most_common(1)[0][0]
    for other in dict.fromkeys(gpu.card for gpu in gpus if gpu.card != card):
        notice(f"{other.name} (CUDA {other.driver}) is left idle: its times do not compare with {card.name}'s.")
    return [gpu for gpu in gpus if gpu.card == card]


class LocalGpus:
    def __init__(self, present: Sequence[Gpu], chosen: Sequence[int], notice: Callable[[str], object]) -> None:
        from cutgen.gpu.worker import Worker

        usable = [gpu.ordinal for gpu in present]
        if missing := [ordinal for ordinal in chosen if ordinal not in usable]:
            raise Refused(f"--gpus names GPU {missing[0]}, but the usable ones are {', '.join(map(str, usable))}.")
        self._gpus = most_common_model([gpu for gpu in present if gpu.ordinal in (chosen or usable)], notice)
        self.count, self.card = len(self._gpus), self._gpus[0].card
        # Verifying is mostly the host's float64 reference, so several processes may share a card for it.
        self.shared_count = self.count * min(max(core_count() // (2 * self.count), 1), _MOST_SHARERS)
        self._workers = [Worker() for _ in range(self.shared_count)]  # each starts at its first job

    def run(self, slot: int, job: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        return self._workers[slot].call(job, self._gpus[slot % self.count].ordinal, *args)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
