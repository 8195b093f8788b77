"""The kinds of GEMM kernel. Each is a module with the names of `Mainloop`, listed in `MAINLOOPS`."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Protocol

from cutgen.core.arch import ARCHS, Arch
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Case
from cutgen.families.gemm import blackwell, builder, cute, features, int4, mma, simt


class Mainloop(Protocol):
    """One may also have FEATURES: those of features.py that it has."""

    NAME: str  # its --mainloop. Two of one name never serve the same chip and type.
    TEMPLATE: str
    PLANNER_NEEDS_NVCC: bool
    COMPILE_BYTES: int
    COMPILE_SECONDS: int
    LAUNCH_LIMITS: dict[str, str]  # for each Launch choice that `supports` may narrow, the reason

    def serves(self, arch: Arch, dtype: str) -> bool: ...

    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        """At least one Config, valid or not, with every given choice in it. `given` always has the arch."""

    def searched(self, spec: Spec, given: Options) -> Iterator[Config]:
        """The same for a sweep, which can afford more of them."""

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        """Applies the rules, and predicts shared memory and registers."""

    def supports(self, spec: Spec, config: Config) -> dict[str, list[Any]]:
        """The values that raster, swizzle, split_k and pdl may take."""

    def suits(self, config: Config, problem: Problem) -> bool:
        """Whether a sweep should try it on this size without being asked."""

    def splits(self, spec: Spec, config: Config, problem: Problem) -> list[int | None]:
        """The split_k that a sweep tries, where K can be split at all. None leaves it to the planner."""

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        """Seconds for one launch, good for ordering candidates."""

    def context(self, spec: Spec, config: Config) -> dict[str, Any]:
        """What its template needs besides source.py's names. base.cu.j2 needs `macros`."""

    def cases(self, recipe: Recipe) -> list[Case]:
        """Verification runs for the paths that the common ones in testing.py miss."""


MAINLOOPS: tuple[Mainloop, ...] = (cute, builder, blackwell, mma, simt, int4)


def served_type(spec: Spec) -> str:
    """The type that decides which mainloops serve."""
    return "int4" if spec.b_dtype == "int4" else spec.dtype


@cache
def serving(arch: str, dtype: str) -> dict[str, Mainloop]:
    """The mainloops for a chip and a type, by name. There is at least one."""

    def on(chip: Arch, name: str) -> dict[str, Mainloop]:
        return {mainloop.NAME: mainloop for mainloop in MAINLOOPS if mainloop.serves(chip, name)}

    if found := on(ARCHS[arch], dtype):
        return found
    types = ", ".join(name for name in DTYPES if name != "int4" and on(ARCHS[arch], name))
    message = f"there are no {dtype} kernels yet for {arch}, where --dtype is one of {types}."
    if chips := ", ".join(name for name, chip in ARCHS.items() if on(chip, dtype)):
        message += f" They exist for --arch {chips}."
    raise Refused(message + " On 8-bit tensor cores, B must be K-major." * (DTYPES[dtype].bits == 8), "dtype")


def chosen(spec: Spec, given: Options) -> Mapping[str, Mainloop]:
    """Those that the options leave open."""
    found, name = serving(given["arch"], served_type(spec)), given.get("mainloop")
    if name and name not in found:
        raise Refused(
            f"there is no {name} mainloop for {served_type(spec)} on {given['arch']}. "
            f"Use --mainloop {', '.join(found)}.",
            "mainloop",
        )
    able = {key: mainloop for key, mainloop in found.items() if not features.lacking(mainloop, spec)}
    return {name: found[name]} if name else able or found


def mainloop_of(spec: Spec, config: Config) -> Mainloop:
    return serving(config.arch, served_type(spec))[config.mainloop]
