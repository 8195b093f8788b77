"""From a checked recipe to source, and from source to an Artifact. Needs no GPU."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from cutgen.core.arch import ARCHS
from cutgen.core.documents import decoding
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import CutgenError, MachineLacks, Refused, quoted
from cutgen.core.files import Folder
from cutgen.core.options import parse_options, show
from cutgen.core.spec import Recipe
from cutgen.families import family
from cutgen.families.base import Supports
from cutgen.jit.artifact import BUILD_AGAIN, COMPILED, MANIFEST, SOURCE, Artifact
from cutgen.jit.cache import Cache, default_root
from cutgen.jit.compiler import compile_source
from cutgen.jit.render import Source
from cutgen.jit.toolchain import Toolchain, find_toolchain


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}", name):
        raise Refused(f"a kernel cannot be named {quoted(name)}. Use up to 100 letters, digits, _, . and -.")
    return name


def name_of(recipe: Recipe, chosen: str | None = None) -> str:
    return family(recipe.spec.family).default_name(recipe) if chosen is None else check_name(chosen)


def write_source(text: str, folder: Path) -> Path:
    Folder(folder, MANIFEST).write({SOURCE: text.encode()})
    return folder / SOURCE


def _check_manifest(artifact: Artifact) -> None:
    """Raises unless every value is one that later commands can use, by using each as they do."""
    recipe, kind = artifact.recipe, family(artifact.recipe.spec.family)
    check_name(artifact.name)
    parse_options({name: show(value) for name, value in asdict(recipe.launch).items() if value is not None})
    types = {argument.dtype for argument in kind.signature(recipe.spec).arguments}
    if recipe.config.arch not in ARCHS or min(recipe.config.tile) < 1 or not types <= DTYPES.keys():
        raise ValueError("its chip, its tile or one of its types does not exist")
    if "id" not in artifact.toolchain or not re.fullmatch(r"\d+(\.\d+)+", artifact.toolchain["nvcc"]):
        raise ValueError("it does not name its compiler")
    kind.formula(recipe.spec)
    kind.cases(recipe)
    kind.flops(recipe.problem or kind.default_problem(recipe))


def open_artifact(folder: Path) -> Artifact:
    """Opens a kernel's folder, and refuses a manifest whose values describe no kernel."""
    artifact = Artifact.open(folder)
    with decoding(folder / MANIFEST, BUILD_AGAIN):
        try:
            _check_manifest(artifact)
        except Refused as error:
            raise ValueError(error) from None
    return artifact


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def free_memory() -> int:
    """Returns the bytes that new processes can take, within a container's limit if there is one."""
    available = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    free = int(available[1]) << 10 if available else os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    group = Path("/sys/fs/cgroup")
    for limit, stat, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with suppress(OSError, ValueError, KeyError):
            usage = dict(line.split() for line in (group / stat).read_text().splitlines())
            free = min(free, int((group / limit).read_text()) - int(usage[used]))
    return free


class MemoryBudget:
    """Lets jobs run together while their needs fit. One job always may, however large."""

    def __init__(self, total: int) -> None:
        self._total, self._taken = total, 0
        self._changed = threading.Condition()

    @contextmanager
    def taking(self, need: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._taken or self._taken + need <= self._total)
            self._taken += need
        try:
            yield
        finally:
            with self._changed:
                self._taken -= need
                self._changed.notify_all()


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    cached: bool


@dataclass(frozen=True)
class Builder:
    """Compiles through the cache. With `no_compile`, or with no compiler, any toolchain's entry is used."""

    nvcc: str | None = None
    ccbin: str | None = None
    no_compile: bool = False
    cache: Cache = field(default_factory=lambda: Cache(default_root()))
    memory: MemoryBudget = field(default_factory=lambda: MemoryBudget(free_memory()))

    def toolchain(self) -> Toolchain | str:
        """Returns the compilers, or the reason that there are none, in which case the cache may stand in."""
        if self.no_compile or os.environ.get("CUTGEN_NO_COMPILE", "0") not in ("", "0"):
            return "compiling is turned off."
        try:
            return find_toolchain(self.nvcc, self.ccbin)
        except MachineLacks as error:
            # A compiler that was asked for by name is never quietly replaced by another's work.
            if self.nvcc or self.ccbin or os.environ.get("CUTGEN_NVCC") or os.environ.get("CUTGEN_CCBIN"):
                raise
            return str(error)

    def build(self, recipe: Recipe, name: str | None = None) -> Built:
        kind = family(recipe.spec.family)
        return self.build_source(recipe, name_of(recipe, name), kind.source(recipe), kind.supports(recipe))

    def build_source(self, recipe: Recipe, name: str, source: Source, supports: Supports) -> Built:
        key, toolchain = source.key(), self.toolchain()

        def as_asked(stored: Artifact) -> Artifact:
            """An entry serves every request for the same code, whether or not its folder has copies of the headers."""
            files = {path: content for path, content in stored.files.items() if path in (SOURCE, *COMPILED)}
            files |= {path: text.encode() for path, text in source.headers.items()}
            return replace(stored, name=name, recipe=recipe, files=files, edited=source.edited)

        if isinstance(toolchain, str):
            if stored := self.cache.find(key, None):
                return Built(as_asked(stored), True)
            raise MachineLacks(f"{name} is not in the cache at {self.cache.root}, and {toolchain}")

        def make(scratch: Path, log: Path) -> Artifact:
            with self.memory.taking(source.compile_bytes):
                files, report = compile_source(source, toolchain, scratch, log)
            return Artifact(scratch, name, recipe, supports, key, toolchain.to_json(), report, files, source.edited)

        artifact, cached = self.cache.find_or_make(key, toolchain.id, make)
        return Built(as_asked(artifact), cached)

    def build_all(
        self, requests: Sequence[tuple[Recipe, str | None]], jobs: int | None = None
    ) -> Iterator[tuple[int, Built | CutgenError]]:
        """Builds named recipes in parallel, yielding each one's index and outcome as it ends."""
        pool = ThreadPoolExecutor(jobs or core_count())
        try:
            futures = {pool.submit(self.build, *request): index for index, request in enumerate(requests)}
            for future in as_completed(futures):
                try:
                    yield futures[future], future.result()
                except CutgenError as error:
                    yield futures[future], error
        finally:
            pool.shutdown(cancel_futures=True)
