"""The values that families and their callers exchange: findings, search spaces and verification cases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cutgen.core.spec import Problem, Recipe

# The values to try for some Config and Launch options. None stands for `auto`.
Choices = Mapping[str, Sequence[Any]]

# The values that each Launch choice may take, besides being left to the planner.
Supports = dict[str, list[Any]]


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    options: tuple[str, ...] = ()  # those whose change could mend it, likeliest first


def faults_of(problems: Sequence[Finding], warnings: Sequence[Finding]) -> list[Finding]:
    """Returns what keeps a kernel from being worth building: a broken rule, or else a spill."""
    return list(problems) or [warning for warning in warnings if warning.rule == "spills"]


@dataclass
class Assessment:
    """What the rules predict of one recipe. The figures mean something only without problems."""

    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    smem_bytes: int = 0
    accumulator_registers: int = 0

    def refuse(self, rule: str, message: str, *options: str) -> None:
        self.problems.append(Finding(rule, message, options))

    def require(self, holds: object, rule: str, message: str, *options: str) -> bool:
        if not holds:
            self.refuse(rule, message, *options)
        return bool(holds)

    def warn(self, rule: str, message: str, *options: str) -> None:
        self.warnings.append(Finding(rule, message, options))

    @property
    def faults(self) -> list[Finding]:
        return faults_of(self.problems, self.warnings)

    @property
    def spills(self) -> bool:
        return any(warning.rule == "spills" for warning in self.warnings)


@dataclass(frozen=True)
class Space:
    """The recipes worth timing on one Problem, likeliest winners first, and why each other one was pruned."""

    recipes: list[Recipe]
    pruned: list[Finding]


@dataclass(frozen=True)
class Case:
    """One verification run."""

    problem: Problem
    integers: bool = False  # small whole numbers, which accumulate exactly
    placement: str = "packed"  # or padded (aligned, with gaps), or unaligned (one element in, odd strides)
    shared_weight: bool = False  # one weight for the whole batch
    in_place: bool = False  # the output overwrites a matrix input
    scalars: str = "values"  # or pointers, or zeros (with NaN in whatever they switch off)
    aliases: tuple[tuple[str, str], ...] = ()  # outputs, each with the input that it overwrites
    flavour: str = ""  # the family's own word for this case's data, which `draw` and `arrange` act on


def weight_deviation(problem: Problem) -> float:
    """Returns the deviation of random weights that keeps the accumulators near 1, where activations bend."""
    return 1 / math.sqrt(max(problem["k"], 1))
