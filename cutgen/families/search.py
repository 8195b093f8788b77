"""Fills in the choices that a request leaves out, and lists what a sweep races, for a family with simple needs."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from cutgen.core.detection import default_arch
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options, show
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Choices, Finding, Space


class Rules(Protocol):
    LAUNCH_LIMITS: dict[str, str]  # for each Launch choice that `supports` may narrow, the reason

    def assess(self, spec: Spec, config: Config, found: Assessment) -> None:
        """Applies the rules, and predicts shared memory and registers."""

    def supports(self, spec: Spec, config: Config) -> dict[str, list[Any]]:
        """The values that raster, swizzle, split_k and pdl may take."""


class Kernels(Rules, Protocol):
    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterator[Config]:
        """At least one Config, valid or not, with every given choice in it. `given` always has the arch."""

    def launches(self, spec: Spec, config: Config, problem: Problem) -> Iterable[Options]:
        """The Launch choices that a sweep tries, such as [{}] or [{"split_k": 1}, {"split_k": 2}]."""

    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        """Seconds for one launch, good for ordering candidates."""


def with_arch(options: Options) -> Options:
    return options if "arch" in options else {**options, "arch": default_arch().name}


def one_arch(choices: Choices) -> str:
    arch, *others = dict.fromkeys(name or default_arch().name for name in choices.get("arch", [None]))
    if others:
        raise Refused("a sweep races the kernels of one chip. Give one --arch.", "arch")
    return str(arch)


def combinations(choices: Choices, part: str) -> Iterator[dict[str, Any]]:
    """Each way to take one listed value of every option in this part, without those left to `auto`."""
    names = [name for name in choices if OPTIONS[name].part == part]
    for values in itertools.product(*(choices[name] for name in names)):
        yield {name: value for name, value in zip(names, values, strict=True) if value is not None}


def assess(
    rules: Rules, options: Options, spec: Spec, config: Config, problem: Problem | None
) -> tuple[Recipe, Assessment]:
    """A Config with the Launch choices among the options."""
    allowed, found = rules.supports(spec, config), Assessment()
    rules.assess(spec, config, found)
    for name, values in allowed.items():
        if name in options and options[name] not in values:
            refusal = f"this kernel cannot run with {OPTIONS[name].flag} {show(options[name])}"
            found.require(False, name.replace("_", "-"), f"{refusal}: {rules.LAUNCH_LIMITS[name]}.", name, "schedule")
    pdl = options.get("pdl", True in allowed["pdl"])
    launch = Launch(options.get("raster"), options.get("swizzle"), options.get("split_k"), pdl)
    return Recipe(spec, config, launch, problem), found


def speed_options(recipe: Recipe, takes: frozenset[str]) -> dict[str, Any]:
    """The Config and the Launch, as the options of a family that takes these."""
    chosen = asdict(recipe.config) | asdict(recipe.launch)
    return {name: value for name, value in chosen.items() if name in {"arch", *takes} and value not in (None, "auto")}


@dataclass(frozen=True)
class Search:
    """Its methods are those of `base.Family`. `typical` is the size to choose for when none is given."""

    kernels: Kernels
    make_spec: Callable[[Options], Spec]
    problem_of: Callable[[Options, Spec], Problem | None]
    typical: Callable[[Spec], Problem]

    def supports(self, recipe: Recipe) -> dict[str, list[Any]]:
        return self.kernels.supports(recipe.spec, recipe.config)

    def seconds(self, recipe: Recipe, problem: Problem) -> float:
        return self.kernels.estimate(recipe.spec, recipe.config, problem, recipe.launch)

    def recipes(self, options: Options) -> Iterator[tuple[Recipe, Assessment]]:
        options = with_arch(options)
        spec = self.make_spec(options)
        problem = self.problem_of(options, spec)

        def rank(candidate: tuple[Recipe, Assessment]) -> tuple[float, ...]:
            recipe, found = candidate
            if found.problems:
                return 1, len(found.problems)
            return 0, found.spills, len(found.warnings), self.seconds(recipe, problem or self.typical(spec))

        configs = dict.fromkeys(self.kernels.candidates(spec, options, problem))
        return iter(sorted((assess(self.kernels, options, spec, config, problem) for config in configs), key=rank))

    def space(self, spec: Spec, problem: Problem, choices: Choices) -> Space:
        arch = one_arch(choices)
        outcomes: dict[Recipe, list[Finding]] = {}
        for given in combinations(choices, "config"):
            for config in self.kernels.candidates(spec, given | {"arch": arch}, problem):
                is_sound = not assess(self.kernels, {}, spec, config, problem)[1].faults
                own = self.kernels.launches(spec, config, problem) if is_sound else [{}]
                for tried, listed in itertools.product(own, combinations(choices, "launch")):
                    recipe, found = assess(self.kernels, {**tried, **listed}, spec, config, problem)
                    outcomes[recipe] = found.faults
        valid = (recipe for recipe, faults in outcomes.items() if not faults)
        pruned = [faults[0] for faults in outcomes.values() if faults]
        return Space(sorted(valid, key=lambda recipe: self.seconds(recipe, problem)), pruned)
