"""Says whether options make a valid kernel, why not, and the nearest options that do."""

import shlex
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options, parse_options, to_args
from cutgen.core.spec import Recipe
from cutgen.families import FAMILIES, family, family_for
from cutgen.families.base import Assessment, Finding

_SEARCH_LIMIT = 60


@dataclass(frozen=True)
class Verdict:
    """The outcome of `check`. `nearest_args` is a whole option list that passes without spilling."""

    recipe: Recipe | None
    problems: tuple[Finding, ...]
    warnings: tuple[Finding, ...]
    nearest_args: tuple[str, ...]
    smem_bytes: int | None = None  # this and the next two are predictions
    accumulator_registers: int | None = None
    spills: bool | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def accepted(self) -> Recipe:
        """Returns the recipe, or raises a refusal that explains why there is none."""
        if self.recipe is None:
            reasons = "\n".join(problem.message for problem in self.problems)
            if self.nearest_args and self.problems[0].rule != "option":
                reasons += f"\nNearest valid: {shlex.join(self.nearest_args)}"
            raise Refused(reasons)
        return self.recipe

    def to_json(self) -> dict[str, Any]:
        def listed(findings: tuple[Finding, ...]) -> list[dict[str, str]]:
            return [{"rule": finding.rule, "message": finding.message} for finding in findings]

        return {
            "ok": self.ok,
            "problems": listed(self.problems),
            "warnings": listed(self.warnings),
            "nearest_args": list(self.nearest_args),
            "smem_bytes": self.smem_bytes,
            "stages": self.recipe and self.recipe.config.stages,
            "accumulator_registers": self.accumulator_registers,
            "spills": self.spills,
            **(self.recipe.to_json() if self.recipe else {}),
        }


def _refusal(error: Refused) -> Finding:
    return Finding("option", str(error), (error.option,) if error.option else ())


def _best(options: Options) -> tuple[Recipe | None, Assessment]:
    try:
        return next(family_for(options).recipes(options))
    except Refused as error:
        return None, Assessment([_refusal(error)])


def _changes(options: Options, fault: Finding) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields requests that differ in one option that the fault blames: set to a near value, or left out."""
    for name in fault.options:
        if name in options:
            if fault.rule != "option":
                for value in family_for(options).alternatives(options, name):
                    yield name, {**options, name: value}
            yield name, {other: value for other, value in options.items() if other != name}


def _nearest(options: Options, assessment: Assessment) -> list[str]:
    """Returns the nearest valid arguments. The breadth-first search follows only changes that mend their fault."""
    pending, tries = deque([(options, assessment)]), 0
    while pending and tries < _SEARCH_LIMIT:
        request, assessment = pending.popleft()
        fault, followed = assessment.faults[0], set()
        for name, changed in _changes(request, fault):
            recipe, outcome = _best(changed)
            faults = outcome.faults
            if recipe and not faults:
                picked = family(recipe.spec.family).options_of(recipe)
                shown = [name for name in options if name not in changed and OPTIONS[name].part == "config"]
                return to_args({name: picked.get(name) for name in shown} | changed)
            if name not in followed and (fault.rule == "option" or all(other.rule != fault.rule for other in faults)):
                followed.add(name)
                pending.append((changed, outcome))
            tries += 1
            if tries >= _SEARCH_LIMIT:
                break
    for parts in (("config", "launch"), ("config", "launch", "spec", "problem")):
        kept = ("arch", "family") if options.get("family") in FAMILIES else ("arch",)
        bare = {name: value for name, value in options.items() if name in kept or OPTIONS[name].part not in parts}
        if not _best(bare)[1].faults:
            break
    return to_args(bare)


def check(raw: Mapping[str, object]) -> Verdict:
    options: dict[str, Any] = {}
    unreadable = []
    for name, value in raw.items():
        try:
            options |= parse_options({name: value})
        except Refused as error:
            unreadable.append(_refusal(error))
    recipe, assessment = _best(options)
    nearest = tuple(_nearest(options, assessment) if assessment.faults else to_args(options))
    if unreadable or assessment.problems:
        return Verdict(None, tuple(unreadable or assessment.problems), (), nearest)
    predictions = assessment.smem_bytes, assessment.accumulator_registers, assessment.spills
    return Verdict(recipe, (), tuple(assessment.warnings), nearest, *predictions)
