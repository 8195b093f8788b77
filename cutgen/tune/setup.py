"""Opens the compilers, GPUs and journal of a run. It can also only compile, or only forecast the run's cost."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from cutgen.core.errors import KernelFailed, MachineLacks, Refused, writing_to
from cutgen.core.spec import Recipe
from cutgen.families import family
from cutgen.families.pipeline import Builder, core_count, free_memory, name_of
from cutgen.tune import journal
from cutgen.tune.autotuner import estimate
from cutgen.tune.cluster import Cluster, ClusterCompilers, ClusterGpus
from cutgen.tune.executors import Compilers, Gpus, LocalCompilers, LocalGpus, find_gpus
from cutgen.tune.runner import Runner, kernel_of

# For forecasts.
_TRIAL_SECONDS, _TRIAL_LAUNCHES = 0.02, 5
_CLOSING_SECONDS = 2.0  # the re-timing, verifications and comparison that go with one reported time


@dataclass(frozen=True)
class Settings:
    """Says how a sweep or a tune runs. `budget` is in seconds; `update` gets progress, and `notice` warnings."""

    folder: Path
    budget: float = math.inf
    builder: Builder = field(default_factory=Builder)
    jobs: int | None = None
    gpus: Sequence[int] = ()
    scheduler: str | None = None
    baseline: bool = True
    update: Callable[[str], object] = lambda _: None
    notice: Callable[[str], object] = lambda _: None
    started: float = field(default_factory=time.monotonic)

    def deadline(self, share: float) -> float:
        return self.started + share * self.budget


def _distinct(recipes: Sequence[Recipe]) -> list[Recipe]:
    return list({kernel_of(recipe): recipe for recipe in recipes}.values())


def _connect(settings: Settings, arch: str, stack: ExitStack) -> Cluster | None:
    if not settings.scheduler:
        return None
    if settings.gpus or settings.builder.nvcc or settings.builder.ccbin:
        raise Refused(
            "--gpus, --nvcc and --ccbin describe this machine, not the cluster. "
            "Start the workers with CUDA_VISIBLE_DEVICES, CUTGEN_NVCC or CUTGEN_CCBIN set."
        )
    cluster = stack.enter_context(closing(Cluster(settings.scheduler, arch)))
    cluster.wait_for(cluster.offers, "cutgen")
    return cluster


def _compilers(settings: Settings, cluster: Cluster | None, recipes: Sequence[Recipe]) -> Compilers:
    """Returns the cluster's compilers if it has any, and otherwise this machine's."""
    if cluster and not settings.builder.no_compile and any(offer.toolchain for offer in cluster.offers().values()):
        return ClusterCompilers(cluster, settings.builder.cache, settings.jobs, settings.notice)
    return LocalCompilers(settings.builder, settings.jobs, _distinct(recipes))


def _gpus(settings: Settings, cluster: Cluster | None, arch: str, nvcc_version: str) -> Gpus:
    if cluster and any(offer.gpus for offer in cluster.offers().values()):
        return ClusterGpus(cluster, settings.notice)
    try:
        return LocalGpus(find_gpus(arch, nvcc_version), settings.gpus, settings.notice)
    except MachineLacks as error:
        raise MachineLacks(
            f"timing needs a GPU{', and no worker has one' if cluster else ''}. {error} "
            "--compile-only builds the kernels here, for the same command on a machine that has one."
        ) from None


@contextmanager
def open_runner(settings: Settings, recipes: Sequence[Recipe]) -> Iterator[Runner]:
    arch = recipes[0].config.arch
    with ExitStack() as stack:
        cluster = _connect(settings, arch, stack)
        compilers = _compilers(settings, cluster, recipes)
        gpus = stack.enter_context(closing(_gpus(settings, cluster, arch, compilers.toolchain["nvcc"])))
        with writing_to(settings.folder, "Choose another folder with -o."):
            settings.folder.mkdir(parents=True, exist_ok=True)
        setting = {**asdict(gpus.card), "toolchain": compilers.toolchain["id"]}
        log = stack.enter_context(journal.Journal(settings.folder / journal.FILE_NAME, setting))
        runner = stack.enter_context(closing(Runner(compilers, gpus, log, settings.update)))
        yield runner
        for reason in set(runner.not_compiled.values()):
            settings.notice(f"{len(runner.not_compiled)} kernels were left out: {reason}")


def compile_only(settings: Settings, recipes: Sequence[Recipe]) -> dict[str, Any]:
    """Fills the cache with every kernel that the same run could time."""
    kernels, failures = _distinct(recipes), []
    with ExitStack() as stack:
        compilers = _compilers(settings, _connect(settings, recipes[0].config.arch, stack), kernels)
        pool = ThreadPoolExecutor(compilers.count)
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        futures = {pool.submit(compilers.build, recipe): recipe for recipe in kernels}
        for done, future in enumerate(as_completed(futures), 1):
            try:
                future.result()
            except KernelFailed as error:
                failures.append({"kernel": name_of(futures[future]), "message": str(error)})
            settings.update(f"compiled {done} of {len(kernels)}")
    if len(failures) == len(kernels):
        raise KernelFailed(f"no kernel compiled. The first failure: {failures[0]['message']}")
    return {"compiled": len(kernels) - len(failures), "failures": failures, "cache": settings.builder.cache.root}


def forecast(settings: Settings, recipes: Sequence[Recipe], reported: int, only_compiles: bool) -> dict[str, Any]:
    """Returns the work of a fresh run on one GPU, in which `reported` tasks are compared with the baseline."""
    toolchain, kernels = settings.builder.toolchain(), _distinct(recipes)
    sources = [family(recipe.spec.family).source(recipe) for recipe in kernels]
    toolchain_id = None if isinstance(toolchain, str) else toolchain.id
    missing = [source for source in sources if not settings.builder.cache.find(source.key(), toolchain_id)]
    cores, memory = settings.jobs or core_count(), free_memory()
    shares = (source.compile_seconds / max(1, min(cores, memory // source.compile_bytes)) for source in missing)
    compiling = max([sum(shares), *(source.compile_seconds for source in missing)])
    timing = sum(_TRIAL_SECONDS + _TRIAL_LAUNCHES * estimate(recipe) for recipe in recipes)
    seconds = compiling if only_compiles else min(max(compiling, timing) + _CLOSING_SECONDS * reported, settings.budget)
    counts = {"trials": len(recipes), "kernels": len(kernels), "to_compile": len(missing)}
    return counts | {"expected_seconds": math.ceil(seconds)}
