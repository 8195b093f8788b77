"""Compiles and times on a Dask cluster. The jobs in flight on a worker that dies run again elsewhere."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from cutgen.core.errors import CutgenError, MachineLacks, Refused, quoted
from cutgen.core.spec import Recipe
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import Artifact
from cutgen.jit.cache import Cache
from cutgen.tune.executors import Gpu, commonest_toolchain, find_gpus, key_of, most_common_model

if TYPE_CHECKING:
    from cutgen.gpu.worker import Worker

T = TypeVar("T")

_CONNECT_SECONDS = 10
_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 60  # for a worker to start or to come back
_ATTEMPTS = 5
_INSTALL = "Install it there."
_RESUME = "Nothing is lost: the same command resumes."


@dataclass(frozen=True)
class Offer:
    """Lists the toolchain and the GPUs of one Dask worker."""

    toolchain: dict[str, str] | None
    gpus: list[Gpu]


# These run on the workers.

_builder = cache(Builder)


@cache
def _gpu_worker(ordinal: int) -> tuple["Worker", threading.Lock]:
    from cutgen.gpu.worker import Worker

    return Worker(), threading.Lock()


def _offer(arch: str) -> Offer:
    toolchain, gpus = None, []
    with suppress(MachineLacks):
        compilers = _builder().toolchain()
        toolchain = None if isinstance(compilers, str) else compilers.to_json()
    with suppress(MachineLacks):
        gpus = find_gpus(arch, "0")
    return Offer(toolchain, gpus)


def _compile(recipe: Recipe) -> Artifact:
    return _builder().build(recipe).artifact


def _run(ordinal: int, job: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    worker, lock = _gpu_worker(ordinal)
    with lock:
        return worker.call(job, ordinal, *args)


def _outcome(function: Callable[..., T], *args: object) -> T | CutgenError:
    """Returns the function's result or its CutgenError, so that Dask neither logs nor retries a kernel's failure."""
    try:
        return function(*args)
    except CutgenError as error:
        return error


class Cluster:
    def __init__(self, address: str, arch: str) -> None:
        try:
            import distributed
        except ImportError:
            raise MachineLacks('--scheduler needs Dask. Install it with `pip install "dask[distributed]"`.') from None
        self._dask, self._arch = distributed, arch
        self._offers: dict[str, Offer] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise Refused(f"--scheduler cannot be {quoted(address)}: {error}. Give tcp://HOST:PORT.") from None
        except OSError:
            raise MachineLacks(f"no Dask scheduler answered at {address}. Check that it is running.") from None

    def threads(self) -> dict[str, int]:
        """Returns each live worker's number of threads."""
        if self._closed.is_set():
            raise MachineLacks("the run has stopped.")
        try:
            return dict(self._client.nthreads())
        except (OSError, AttributeError, CancelledError):  # a client that has lost its scheduler raises any of these
            raise MachineLacks(f"the Dask scheduler stopped answering. {_RESUME}") from None

    def offers(self) -> dict[str, Offer]:
        with self._lock:
            live = self.threads()
            if fresh := [address for address in live if address not in self._offers]:
                for address, offer in self._ask(fresh).items():
                    if isinstance(offer, Offer):
                        self._offers[address] = offer
                    elif not isinstance(offer, OSError):  # that is only a worker that has just died
                        raise MachineLacks(f"the Dask worker {address} cannot run cutgen ({offer!r}). {_INSTALL}")
            return {address: self._offers[address] for address in sorted(live) if address in self._offers}

    def _ask(self, addresses: list[str]) -> dict[str, object]:
        def offer(arch: str) -> Offer:  # local, so that it is sent whole and a missing cutgen is an ImportError
            from cutgen.tune.cluster import _offer

            return _offer(arch)

        try:
            return dict(self._client.run(offer, self._arch, workers=addresses, on_error="return"))
        except (OSError, KeyError):
            return {}

    def wait_for(self, find: Callable[[], T], what: str) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (workers := find()):
            if time.monotonic() > deadline:
                raise MachineLacks(f"for {_PATIENCE_SECONDS} s the Dask cluster had no worker with {what}. {_RESUME}")
            self._closed.wait(_POLL_SECONDS)
        return workers

    def attempt(self, workers: list[str], priority: int, function: Callable[..., T], *args: object) -> T | None:
        """Returns the function's result, or None if the workers were lost first."""
        future = self._client.submit(_outcome, function, *args, workers=workers, priority=priority, pure=False)
        try:
            while True:
                with suppress(TimeoutError):
                    result: T | CutgenError = future.result(_POLL_SECONDS)
                    break
                if not self.threads().keys() & workers:  # Dask would wait for those addresses for ever
                    return None
        except (self._dask.KilledWorker, CancelledError, OSError):
            return None
        finally:
            future.release()
        if isinstance(result, CutgenError):
            raise result
        return result

    def close(self) -> None:
        self._closed.set()
        self._client.close()


class ClusterCompilers:
    """Compiles on the workers that have the most common toolchain, and keeps the kernels in the local cache too."""

    def __init__(self, cluster: Cluster, cache: Cache, jobs: int | None, notice: Callable[[str], object]) -> None:
        self._cluster, self._cache = cluster, cache
        toolchains = [offer.toolchain for offer in cluster.offers().values() if offer.toolchain]
        self.toolchain = commonest_toolchain(toolchains)
        if others := len(toolchains) - toolchains.count(self.toolchain):
            notice(f"{others} of the workers will not compile: their toolchain is not that of the rest.")
        threads = cluster.threads()
        self.count = jobs or max(1, sum(threads.get(address, 0) for address in self._workers()))

    def _workers(self) -> list[str]:
        return [address for address, offer in self._cluster.offers().items() if offer.toolchain == self.toolchain]

    def _compile(self, recipe: Recipe) -> Artifact:
        for _attempt in range(_ATTEMPTS):
            workers = self._cluster.wait_for(self._workers, "this toolchain")
            if artifact := self._cluster.attempt(workers, 0, _compile, recipe):
                return artifact
        raise MachineLacks(f"{_ATTEMPTS} Dask workers died compiling one kernel. Give them more memory. {_RESUME}")

    def build(self, recipe: Recipe) -> Artifact:
        key = key_of(recipe)
        # Built before the cache's lock is taken, because a worker on this machine takes the same one.
        artifact = self._cache.find(key, self.toolchain["id"]) or self._compile(recipe)
        if artifact.key != key:
            raise MachineLacks("a Dask worker has another version of cutgen. Install the same one everywhere.")
        return replace(self._cache.find_or_make(key, self.toolchain["id"], lambda *_: artifact)[0], recipe=recipe)


class ClusterGpus:
    """Runs one job at a time on each card, however many workers can see it."""

    def __init__(self, cluster: Cluster, notice: Callable[[str], object]) -> None:
        self._cluster = cluster
        distinct = {gpu.uuid: gpu for offer in cluster.offers().values() for gpu in offer.gpus}
        gpus = most_common_model(list(distinct.values()), notice)
        self.count = self.shared_count = len(gpus)
        self.card, self._own = gpus[0].card, [gpu.uuid for gpu in gpus]
        self._locks: dict[str, threading.Lock] = {}

    def _live(self) -> dict[str, tuple[str, int]]:
        """Returns the worker's address and the ordinal of each card."""
        gpus = ((address, gpu) for address, offer in self._cluster.offers().items() for gpu in offer.gpus)
        return {gpu.uuid: (address, gpu.ordinal) for address, gpu in gpus if gpu.card == self.card}

    def run(self, slot: int, job: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        for _attempt in range(_ATTEMPTS):
            live = self._cluster.wait_for(self._live, f"an {self.card.name}")
            uuid = self._own[slot] if self._own[slot] in live else sorted(live)[slot % len(live)]
            address, ordinal = live[uuid]
            with self._locks.setdefault(uuid, threading.Lock()):
                if (result := self._cluster.attempt([address], 1, _run, ordinal, job, *args)) is not None:
                    return result
        raise MachineLacks(f"{_ATTEMPTS} Dask workers died during one measurement. {_RESUME}")

    def close(self) -> None:
        """Does nothing, since the workers keep their GPU processes for the next run."""
