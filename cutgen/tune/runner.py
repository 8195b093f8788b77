"""Runs GPU jobs as their kernels finish compiling, and journals each. Nothing in the journal is done twice."""

import heapq
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from cutgen.core.errors import KernelFailed, Refused
from cutgen.core.spec import Config, Recipe, Spec
from cutgen.families.pipeline import name_of
from cutgen.jit.artifact import Artifact
from cutgen.tune.executors import Compilers, Gpus, NotCompiled, key_of
from cutgen.tune.journal import Journal

Result = dict[str, Any]  # with `failure` and `message` if a kernel failed or was refused
Kernel = tuple[Spec, Config]

_COMPILER_NICENESS = 10


def kernel_of(recipe: Recipe) -> Kernel:
    return recipe.spec, recipe.config


def _yield_to_timing() -> None:
    """Lowers the priority that this thread's compilers inherit. A stalled GPU worker would leave gaps in its times."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _COMPILER_NICENESS)


@dataclass(frozen=True)
class Job:
    """Describes one measurement. `stage` is its name in the journal, which keeps the first release's names.

    `function` gets the recipes' Artifacts and their problem, if there are any, and then what `arguments` returns.
    """

    stage: str
    recipes: tuple[Recipe, ...]
    function: Callable[..., Result]
    on_result: Callable[[Result], object]
    arguments: Callable[[], tuple[object, ...]] = tuple  # called when the job starts
    details: dict[str, Any] = field(default_factory=dict)  # whatever else tells it from other jobs
    is_lasting: Callable[[Result], bool] = lambda _: True  # whether a result belongs in the journal
    is_timed: bool = True


class Runner:
    """Compiles kernels and runs jobs. Only one thread may call it, which writes the journal and receives results."""

    def __init__(self, compilers: Compilers, gpus: Gpus, journal: Journal, update: Callable[[str], object]) -> None:
        self.compilers, self.gpus, self._journal, self.update = compilers, gpus, journal, update
        self.disqualified: set[Kernel] = set()
        self.not_compiled: dict[Kernel, str] = {}
        self._keys: dict[Kernel, str] = {}
        self._builds: dict[Kernel, Future[Artifact]] = {}
        self.compiling = ThreadPoolExecutor(compilers.count, initializer=_yield_to_timing)
        self.running = ThreadPoolExecutor(gpus.shared_count)

    def close(self) -> None:
        for pool in (self.compiling, self.running):
            pool.shutdown(wait=False, cancel_futures=True)

    def is_eligible(self, recipe: Recipe) -> bool:
        return kernel_of(recipe) not in self.disqualified and kernel_of(recipe) not in self.not_compiled

    def build(self, recipe: Recipe) -> Future[Artifact]:
        future = self._builds.get(kernel_of(recipe))
        if future is None or future.cancelled():
            future = self._builds[kernel_of(recipe)] = self.compiling.submit(self.compilers.build, recipe)
        return future

    def artifact(self, recipe: Recipe) -> Artifact:
        return replace(self.build(recipe).result(), recipe=recipe, name=name_of(recipe))

    def _subject(self, job: Job) -> object:
        for recipe in job.recipes:
            if kernel_of(recipe) not in self._keys:
                self._keys[kernel_of(recipe)] = key_of(recipe)
        candidates = [[self._keys[kernel_of(r)], vars(r.launch), r.problem and r.problem.sizes] for r in job.recipes]
        return {"entrants": candidates, **job.details}  # the key is part of the journal's format

    def record(self, job: Job, result: Result) -> None:
        if job.is_lasting(result):
            self._journal.put(job.stage, self._subject(job), result)
        job.on_result(result)

    def perform(self, title: str, jobs: Iterable[Job], deadline: float = math.inf, first: Job | None = None) -> None:
        """Runs jobs in their order, as far as compiling allows. None starts after the deadline.

        `first` runs before them, if there are any to run.
        """
        todo = []
        for job in jobs:
            if (known := self._journal.get(job.stage, self._subject(job))) is None:
                todo.append(job)
            else:
                job.on_result(known)
        todo = [job for job in todo if all(map(self.is_eligible, job.recipes))]
        if todo and time.monotonic() < deadline:
            _Batch(self, title, [first, *todo] if first else todo).run(deadline)


class _Batch:
    """Holds the state of one `perform`. Other threads only post callbacks to `events`."""

    def __init__(self, runner: Runner, title: str, jobs: list[Job]) -> None:
        self._runner, self._title, self._jobs = runner, title, jobs
        self._events: SimpleQueue[Callable[[], object]] = SimpleQueue()
        gpus = runner.gpus
        self._slots = gpus.count if any(job.is_timed for job in jobs) else gpus.shared_count
        self._free = list(reversed(range(self._slots)))
        self._left = len(jobs)
        self._waiting: dict[Future[Artifact], list[int]] = defaultdict(list)
        self._unbuilt = []
        for index, job in enumerate(jobs):
            builds = dict.fromkeys(runner.build(recipe) for recipe in job.recipes)
            self._unbuilt.append(len(builds))
            for build in builds:
                self._waiting[build].append(index)
        self._ready = [index for index, count in enumerate(self._unbuilt) if not count]
        for build in list(self._waiting):
            self._when_done(build, self._on_built)

    def _when_done(self, future: Future[Any], handle: Callable[[Future[Any]], None]) -> None:
        future.add_done_callback(lambda _: self._events.put(partial(handle, future)))

    def run(self, deadline: float) -> None:
        while True:
            while not self._events.empty():
                self._events.get()()
            remaining = deadline - time.monotonic()
            while self._free and self._ready and remaining > 0:
                self._start(self._jobs[heapq.heappop(self._ready)])
            if len(self._free) == self._slots and (not self._left or remaining <= 0):
                break
            compiling = f", {len(self._waiting)} kernels to compile" if self._waiting else ""
            self._runner.update(f"{self._title}: {len(self._jobs) - self._left} of {len(self._jobs)}{compiling}")
            with suppress(Empty):
                self._events.get(timeout=1)()
        for build in self._waiting:
            build.cancel()

    def _on_built(self, build: Future[Artifact]) -> None:
        for index in self._waiting.pop(build):
            self._unbuilt[index] -= 1
            if not self._unbuilt[index]:
                heapq.heappush(self._ready, index)

    def _start(self, job: Job) -> None:
        runner, artifacts = self._runner, []
        try:
            for recipe in job.recipes if all(map(runner.is_eligible, job.recipes)) else ():
                artifacts.append(replace(runner.build(recipe).result(), recipe=recipe))
        except NotCompiled as error:
            runner.not_compiled[kernel_of(recipe)] = str(error)
        except KernelFailed as error:
            self._finish(job, _failure(error))
            return
        if len(artifacts) < len(job.recipes):
            self._left -= 1
            return
        slot = self._free.pop()
        kernels = (artifacts, job.recipes[0].problem) if artifacts else ()
        future = runner.running.submit(runner.gpus.run, slot, job.function, *kernels, *job.arguments())
        self._when_done(future, partial(self._on_ran, job, slot))

    def _on_ran(self, job: Job, slot: int, future: Future[Result]) -> None:
        self._free.append(slot)
        try:
            result = future.result()
        except (KernelFailed, Refused) as error:
            result = _failure(error)
        self._finish(job, result)

    def _finish(self, job: Job, result: Result) -> None:
        self._left -= 1
        self._runner.record(job, result)


def _failure(error: Exception) -> Result:
    return {"failure": type(error).__name__, "message": str(error)}
