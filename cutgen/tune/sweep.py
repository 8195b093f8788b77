"""Races configurations of one Spec on given shapes."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cutgen.core.errors import Refused
from cutgen.core.files import Folder
from cutgen.core.options import OPTIONS, parse_lists, show, to_args
from cutgen.core.spec import Recipe
from cutgen.families import checking, family, family_for
from cutgen.families.base import Choices, faults_of
from cutgen.jit.artifact import check_destination
from cutgen.store import dispatch, results
from cutgen.store.results import Results
from cutgen.tune.contest import Cell, cell_of
from cutgen.tune.record import point_of, results_of
from cutgen.tune.runner import kernel_of
from cutgen.tune.setup import Settings, open_contest

DEFAULT_TOP = 16
MAX_COMBINATIONS = 20_000
_RACING_SHARE = 0.85


@dataclass(frozen=True)
class Field:
    """Each shape's candidates in the order to try them. `valid` counts those before the cut, and `pruned` by rule."""

    candidates: dict[Cell, list[Recipe]]
    valid: int
    pruned: dict[str, int]
    notes: list[str]

    @property
    def recipes(self) -> list[Recipe]:
        """The shapes take turns, so that a budget is shared. Turns lengthen, because each refills the GPU's memory."""
        places = {r: (rank // 4).bit_length() for own in self.candidates.values() for rank, r in enumerate(own)}
        return sorted(places, key=places.__getitem__)


def _value(recipe: Recipe, name: str) -> Any:
    return getattr(recipe.config if OPTIONS[name].part == "config" else recipe.launch, name, None)


def _cut(recipes: list[Recipe], choices: Choices, top: int | None, everything: bool) -> list[Recipe]:
    """With no `top` given, every combination that was listed gets at least its likeliest candidate, and first."""
    if top:
        return recipes[:top]
    firsts: dict[tuple[Any, ...], Recipe] = {}
    for recipe in recipes:
        listed = (_value(recipe, name) if _value(recipe, name) in values else None for name, values in choices.items())
        firsts.setdefault(tuple(listed), recipe)
    return list(dict.fromkeys([*firsts.values(), *(recipes if everything else recipes[:DEFAULT_TOP])]))


def _why_not(fixed: Mapping[str, Any], choices: Choices, name: str | None = None, value: Any = None) -> str:
    """What `check` says of the first listed combination, or of the first with this value."""
    options = {option: values[0] for option, values in choices.items()} | ({name: value} if name else {})
    verdict = checking.check({**fixed, **options})
    faults = faults_of(verdict.problems, verdict.warnings)
    return faults[0].message if faults else "it does not suit these shapes."


def enter(raw: Mapping[str, object], top: int | None = None, everything: bool = False) -> Field:
    """Any option but those of the Spec may be a list."""
    fixed = {name: value for name, value in raw.items() if name in OPTIONS and OPTIONS[name].part == "spec"}
    choices = parse_lists({name: value for name, value in raw.items() if name not in fixed})
    fixed["arch"] = choices.get("arch", [None])[0]  # it decides which types there are
    spec = checking.check(fixed).accepted().spec
    kind = family_for({name: values[0] for name, values in choices.items()}, spec.family)
    lists = {name: choices.pop(name) for name in list(choices) if OPTIONS[name].part == "problem"}
    lists["shape"] = [shape for shape in lists.get("shape", ()) if shape] or [None]
    for own in (choices, lists):
        if (combinations := math.prod(map(len, own.values()))) > MAX_COMBINATIONS:
            raise Refused(
                f"these lists make {combinations:,} combinations, and a sweep takes {MAX_COMBINATIONS:,}. Trim them."
            )
    candidates, valid, pruned, used = {}, 0, Counter[str](), set()
    for values in itertools.product(*lists.values()):
        sizes = {name: value for name, value in zip(lists, values, strict=True) if value is not None}
        if not (problem := kind.problem_of(sizes, spec) if sizes.keys() - {"batch"} else None):
            raise Refused("a sweep needs a size to time. Give --shape, such as MxNxK, as often as you like.", "shape")
        if not kind.flops(problem):
            raise Refused(f"{' '.join(to_args(sizes))} has no work to time. Give sizes without a zero.", "shape")
        space = kind.space(spec, problem, choices)
        if not space.recipes:
            raise Refused(f"no combination is valid. For the first, {_why_not(fixed, choices)}")
        candidates[spec, problem] = _cut(space.recipes, choices, top, everything)
        valid += len(space.recipes)
        pruned.update(finding.rule for finding in space.pruned)
        used |= {(name, _value(recipe, name)) for recipe in space.recipes for name in choices}
    notes = [
        f"{OPTIONS[name].flag} {show(value)} is in no candidate: {_why_not(fixed, choices, name, value)}"
        for name, values in choices.items()
        for value in values
        if value is not None and (name, value) not in used
    ]
    return Field(candidates, valid, dict(pruned), notes)


def _names(cells: Sequence[Cell]) -> dict[Cell, str]:
    """Of the winners' folders. Where a description leaves out a size that differs, the name has them all."""
    texts = {cell: family(cell[0].family).describe(cell[1]) for cell in cells}
    if len(set(texts.values())) < len(cells):
        texts = {cell: " ".join(f"{name}{size}" for name, size in cell[1].sizes) for cell in cells}
    return {cell: re.sub(r"\W+", "-", text).strip("-") for cell, text in texts.items()}


def sweep(field: Field, settings: Settings, title: str) -> Results:
    """Writes each shape's winner into a folder named after the shape."""
    cells, recipes = list(field.candidates), field.recipes
    Folder(settings.folder).check([results.FILE_NAME])
    if (settings.folder / dispatch.FILE_NAME).exists():
        raise Refused(f"{settings.folder} holds a tuned model. It is left alone; choose another folder with -o.")
    names = _names(cells)
    for name in names.values():
        check_destination(settings.folder / name)
    with open_contest(settings, recipes) as contest:
        contest.heats(recipes, settings.deadline(_RACING_SHARE))
        timed = None
        while timed is None:
            contest.ensure(field.candidates)
            contest.finals(cells)
            winners = [winner for cell in cells if (winner := contest.winner(cell))]
            if len(winners) == len(cells) and contest.verify(winners):
                timed = contest.compare([winner] for winner in winners)
        for winner in winners:
            contest.runner.artifact(winner).save(settings.folder / names[cell_of(winner)])
        layers = {cell: f"{cell[1]['n']}x{cell[1]['k']}" for cell in cells}
        points = [point_of(layers[cell_of(winner)], 1, winner, timed[(winner,)]) for winner in winners]
        notes = field.notes + contest.untried_notes(recipes)
        measured = results_of(title, contest, settings, points, layers, len(set(map(kernel_of, winners))), {}, notes)
        measured.save(settings.folder)
        return measured
