"""Fills in the choices that a request leaves out, and lists what a sweep times."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

from cutgen.core.arch import ARCHS, HOPPER
from cutgen.core.detection import default_arch
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options, show
from cutgen.core.spec import Config, Launch, Problem, Recipe, Spec
from cutgen.families.base import Assessment, Choices, Finding, Space, Supports
from cutgen.families.requests import with_arch

Candidate = tuple[Recipe, Assessment]


class KernelType(ABC):
    """One C++ kernel as the search sees it: its configurations, its rules and its cost."""

    LAUNCH_LIMITS: ClassVar[Mapping[str, str]]  # why `supports` narrows each Launch choice

    @abstractmethod
    def candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterable[Config]:
        """Returns at least one Config, valid or not, with every given choice in it. `given` always has the arch."""

    def sweep_candidates(self, spec: Spec, given: Options, problem: Problem | None) -> Iterable[Config]:
        """Returns the Configs for a sweep, which can afford more of them than `check` can."""
        return self.candidates(spec, given, problem)

    def suits(self, config: Config, problem: Problem) -> bool:
        """Returns whether a sweep should try the Config on this size without being asked."""
        return True

    def launches(self, spec: Spec, config: Config, problem: Problem) -> Sequence[Sequence[Options]]:
        """Returns lists of Launch choices, such as [[{"split_k": 1}, {"split_k": 2}]]. A sweep takes one of each."""
        return []

    @abstractmethod
    def assess(self, spec: Spec, config: Config, assessment: Assessment) -> None:
        """Applies the rules, and predicts shared memory and registers."""

    @abstractmethod
    def supports(self, spec: Spec, config: Config) -> Supports: ...

    @abstractmethod
    def estimate(self, spec: Spec, config: Config, problem: Problem, launch: Launch) -> float:
        """Returns the seconds of one launch, well enough to order candidates."""

    def check_needs(self, spec: Spec, assessment: Assessment) -> None:  # noqa: B027
        """Refuses whatever the Spec needs that this kernel lacks in every configuration."""

    def launch_with(self, spec: Spec, config: Config, options: Options, assessment: Assessment) -> Launch:
        """Returns the Launch choices among the options, and refuses any that the Config does not support."""
        allowed = self.supports(spec, config)
        for name, values in allowed.items():
            if name in options and options[name] not in values:
                refusal = f"this kernel cannot run with {OPTIONS[name].flag} {show(options[name])}"
                assessment.refuse(name.replace("_", "-"), f"{refusal}: {self.LAUNCH_LIMITS[name]}.", name, "schedule")
        pdl = options.get("pdl", True in allowed["pdl"])
        return Launch(options.get("raster"), options.get("swizzle"), options.get("split_k"), pdl)

    def complete(self, options: Options, spec: Spec, config: Config, problem: Problem | None) -> Candidate:
        self.assess(spec, config, assessment := Assessment())
        launch = self.launch_with(spec, config, options, assessment)
        self.check_needs(spec, assessment)
        return Recipe(spec, config, launch, problem), assessment


def pdl_choices(config: Config) -> list[bool]:
    """Returns the values of --pdl on a chip. Programmatic dependent launch came with Hopper."""
    return [False, True] if ARCHS[config.arch].capability >= HOPPER.capability else [False]


def split_choices(spec: Spec, most: int) -> list[int]:
    """Returns the values of --split-k. A split reorders the additions, so a batch-invariant kernel has none."""
    return [1] if spec.batch_invariant else list(range(1, most + 1))


def _listed(choices: Choices, part: str) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    return tuple((name, tuple(choices[name])) for name in OPTIONS if name in choices and OPTIONS[name].part == part)


def _combinations(listed: Sequence[tuple[str, Sequence[Any]]]) -> Iterator[dict[str, Any]]:
    """Yields each way to take one listed value of every option, without those left to `auto`."""
    for values in itertools.product(*(values for _, values in listed)):
        yield {name: value for (name, _), value in zip(listed, values, strict=True) if value is not None}


class Search(ABC):
    """The part of a family that chooses among its kernels."""

    SWEEPS_BY_SIZE = True  # whether `sweep_candidates` depends on the Problem. If not, every size shares one list.

    @abstractmethod
    def make_spec(self, options: Options) -> Spec: ...

    @abstractmethod
    def problem_of(self, options: Options, spec: Spec) -> Problem | None: ...

    @abstractmethod
    def typical(self, spec: Spec, config: Config) -> Problem:
        """Returns the size to choose for when none is given."""

    @abstractmethod
    def kernel_of(self, spec: Spec, config: Config) -> KernelType: ...

    @abstractmethod
    def kernels_for(self, spec: Spec, given: Options) -> Sequence[KernelType]:
        """Returns the kernels that the options leave open to a sweep."""

    def preferred_kernels(self, spec: Spec, options: Options) -> Sequence[KernelType]:
        """Returns the kernels that `check` chooses from. A flawless Config of one beats any of the next."""
        return self.kernels_for(spec, options)

    def demerits(self, config: Config, assessment: Assessment, preference: int) -> tuple[int, ...]:
        """Returns what counts against a candidate before its time does. `preference` is its kernel's place."""
        return (preference,)

    def order(self, recipes: Sequence[Recipe], problem: Problem) -> list[Recipe]:
        """Returns a sweep's candidates, likeliest winners first."""
        return sorted(recipes, key=lambda recipe: self.seconds(recipe, problem))

    def supports(self, recipe: Recipe) -> Supports:
        return self.kernel_of(recipe.spec, recipe.config).supports(recipe.spec, recipe.config)

    def seconds(self, recipe: Recipe, problem: Problem) -> float:
        """Returns the cost model's guess at one launch."""
        return self.kernel_of(recipe.spec, recipe.config).estimate(recipe.spec, recipe.config, problem, recipe.launch)

    def recipes(self, options: Options) -> Iterator[Candidate]:
        """Yields every way to fill in the choices left out, best first. The invalid ones come last."""
        options = with_arch(options)
        spec = self.make_spec(options)
        problem = self.problem_of(options, spec)
        kernels = self.preferred_kernels(spec, options)

        def rank(candidate: Candidate) -> tuple[float, ...]:
            recipe, assessment = candidate
            demerits = self.demerits(recipe.config, assessment, kernels.index(self.kernel_of(spec, recipe.config)))
            if assessment.problems:
                return 1, *demerits, len(assessment.problems)
            seconds = self.seconds(recipe, problem or self.typical(spec, recipe.config))
            return 0, assessment.spills, len(assessment.warnings), *demerits, seconds

        flawed = []
        for kernel in kernels:
            configs = dict.fromkeys(kernel.candidates(spec, options, problem))
            for candidate in sorted((kernel.complete(options, spec, config, problem) for config in configs), key=rank):
                if candidate[1].problems or candidate[1].warnings:
                    flawed.append(candidate)
                else:
                    yield candidate
        yield from sorted(flawed, key=rank)

    @lru_cache(maxsize=64)  # noqa: B019 (a family lives as long as the process)
    def _configs(
        self, spec: Spec, arch: str, listed: Sequence[tuple[str, Sequence[Any]]], problem: Problem | None
    ) -> dict[Config, Finding | None]:
        """Returns each configuration of a sweep, with the first rule that it breaks."""
        faults: dict[Config, Finding | None] = {}
        for combination in _combinations(listed):
            given = combination | {"arch": arch}
            try:
                kernels = self.kernels_for(spec, given)
            except Refused:
                if "mainloop" in given:  # a listed mainloop that this chip lacks
                    continue
                raise
            for kernel in kernels:
                for config in kernel.sweep_candidates(spec, given, problem):
                    faults[config] = next(iter(kernel.complete({}, spec, config, None)[1].faults), None)
        return faults

    def space(self, spec: Spec, problem: Problem, choices: Choices) -> Space:
        """Returns what is worth timing on one Problem. A listed choice replaces the kernel's own values for it."""
        arch, *others = dict.fromkeys(name or default_arch().name for name in choices.get("arch", [None]))
        if others:
            raise Refused("a sweep times the kernels of one chip. Give one --arch.", "arch")
        faults = self._configs(spec, arch, _listed(choices, "config"), problem if self.SWEEPS_BY_SIZE else None)
        is_asked_for = None not in choices.get("tile", [None]) and (
            None not in choices.get("swap", [None]) or not any(config.swap for config in faults)
        )
        suited = [config for config in faults if is_asked_for or self.kernel_of(spec, config).suits(config, problem)]
        recipes, pruned, listed = [], [], list(_combinations(_listed(choices, "launch")))
        for config in suited or faults:
            if fault := faults[config]:
                pruned.append(fault)
                continue
            kernel = self.kernel_of(spec, config)
            own = [tried for tried in kernel.launches(spec, config, problem) if choices.keys().isdisjoint(tried[-1])]
            for parts in itertools.product(*own, listed):
                options = {name: value for part in parts for name, value in part.items() if value is not None}
                launch = kernel.launch_with(spec, config, options, assessment := Assessment())
                if assessment.problems:
                    pruned.append(assessment.problems[0])
                else:
                    recipes.append(Recipe(spec, config, launch, problem))
        return Space(self.order(recipes, problem), pruned)
