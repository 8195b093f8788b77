"""Finds the fastest kernel of one Spec on each of some shapes."""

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
from cutgen.tune.autotuner import Autotuner, Task, task_of
from cutgen.tune.record import point_of, results_of
from cutgen.tune.runner import kernel_of
from cutgen.tune.setup import Settings, open_runner

DEFAULT_TOP = 16
MAX_COMBINATIONS = 20_000
_FIRST_PASS_SHARE = 0.85  # of the budget
_FIRST_TURN = 4  # candidates at one shape


@dataclass(frozen=True)
class SearchSpace:
    """Holds each shape's candidates in order. `valid` counts them before the cut, and `pruned` the rest by rule."""

    candidates: dict[Task, list[Recipe]]
    valid: int
    pruned: dict[str, int]
    notes: list[str]

    @property
    def recipes(self) -> list[Recipe]:
        """Returns all candidates, with the shapes in turns that lengthen, since each refills the GPU's memory."""
        ranks = {recipe: rank for own in self.candidates.values() for rank, recipe in enumerate(own)}
        return sorted(ranks, key=lambda recipe: (ranks[recipe] // _FIRST_TURN).bit_length())


def _value(recipe: Recipe, name: str) -> Any:
    return getattr(recipe.config if OPTIONS[name].part == "config" else recipe.launch, name, None)


def _cut(recipes: list[Recipe], choices: Choices, top: int | None, everything: bool) -> list[Recipe]:
    """Returns the candidates to try. Without `top`, each listed combination's likeliest one comes first."""
    if top:
        return recipes[:top]
    firsts: dict[tuple[Any, ...], Recipe] = {}
    for recipe in recipes:
        listed = (_value(recipe, name) if _value(recipe, name) in values else None for name, values in choices.items())
        firsts.setdefault(tuple(listed), recipe)
    return list(dict.fromkeys([*firsts.values(), *(recipes if everything else recipes[:DEFAULT_TOP])]))


def _why_not(fixed: Mapping[str, Any], choices: Choices, name: str | None = None, value: Any = None) -> str:
    """Returns what `check` says of the first listed combination, or of the first with this value."""
    options = {option: values[0] for option, values in choices.items()} | ({name: value} if name else {})
    verdict = checking.check({**fixed, **options})
    faults = faults_of(verdict.problems, verdict.warnings)
    return faults[0].message if faults else "it does not suit these shapes."


def search_space(raw: Mapping[str, object], top: int | None = None, everything: bool = False) -> SearchSpace:
    """Returns the candidates that a sweep's options ask for. Any option but those of the Spec may be a list."""
    fixed = {name: value for name, value in raw.items() if name in OPTIONS and OPTIONS[name].part_among(raw) == "spec"}
    if isinstance(listed := fixed.get("top_k"), list | tuple) and len(listed) == 1:  # its flag may repeat
        fixed["top_k"] = listed[0]
    choices = parse_lists({name: value for name, value in raw.items() if name not in fixed})
    fixed["arch"] = choices.get("arch", [None])[0]  # it decides which types there are
    spec = checking.check(fixed).accepted().spec
    kind = family_for({name: values[0] for name, values in choices.items()}, spec.family)
    lists = {name: choices.pop(name) for name in list(choices) if OPTIONS[name].part == "problem"}
    lists["shape"] = [shape for shape in lists.get("shape", ()) if shape] or [None]
    for own in (choices, lists):
        if (combinations := math.prod(map(len, own.values()))) > MAX_COMBINATIONS:
            limit = f"a sweep takes {MAX_COMBINATIONS:,}"
            raise Refused(f"these lists make {combinations:,} combinations, and {limit}. Trim them.")
    candidates, valid, pruned, used = {}, 0, Counter[str](), set()
    for values in itertools.product(*lists.values()):
        sizes = {name: value for name, value in zip(lists, values, strict=True) if value is not None}
        if not (problem := kind.problem_of(sizes, spec) if sizes.keys() - {"batch"} else None):
            raise Refused("a sweep needs a size to time. Give --shape, such as MxNxK, as often as you like.", "shape")
        if not kind.flops(problem):
            raise Refused(f"{' '.join(to_args(sizes))} has no work to time. Give sizes without a zero.", "shape")
        whole = kind.space(spec, problem, choices)
        if not whole.recipes:
            raise Refused(f"no combination is valid. For the first, {_why_not(fixed, choices)}")
        candidates[spec, problem] = _cut(whole.recipes, choices, top, everything)
        valid += len(whole.recipes)
        pruned.update(finding.rule for finding in whole.pruned)
        used |= {(name, _value(recipe, name)) for recipe in whole.recipes for name in choices}
    notes = [
        f"{OPTIONS[name].flag} {show(value)} is in no candidate: {_why_not(fixed, choices, name, value)}"
        for name, values in choices.items()
        for value in values
        if value is not None and (name, value) not in used
    ]
    return SearchSpace(candidates, valid, dict(pruned), notes)


def _names(tasks: Sequence[Task]) -> dict[Task, str]:
    """Returns the names of the winners' folders. Where two descriptions are equal, the names have every size."""
    texts = {task: family(task[0].family).describe(task[1]) for task in tasks}
    if len(set(texts.values())) < len(tasks):
        texts = {task: " ".join(f"{name}{size}" for name, size in task[1].sizes) for task in tasks}
    return {task: re.sub(r"\W+", "-", text).strip("-") for task, text in texts.items()}


def sweep(space: SearchSpace, settings: Settings, title: str) -> Results:
    """Writes each shape's winner into a folder named after the shape."""
    tasks, recipes = list(space.candidates), space.recipes
    Folder(settings.folder).check([results.FILE_NAME])
    if (settings.folder / dispatch.FILE_NAME).exists():
        raise Refused(f"{settings.folder} holds a tuned model. It is left alone; choose another folder with -o.")
    names = _names(tasks)
    for name in names.values():
        check_destination(settings.folder / name)
    with open_runner(settings, recipes) as runner:
        autotuner = Autotuner(runner, settings.baseline)
        autotuner.first_pass(recipes, settings.deadline(_FIRST_PASS_SHARE))
        timed = None
        while timed is None:
            winners = autotuner.verified_winners(space.candidates)
            timed = autotuner.compare([winner] for winner in winners)
        for winner in winners:
            runner.artifact(winner).save(settings.folder / names[task_of(winner)])
        layers = {task: f"{task[1]['n']}x{task[1]['k']}" for task in tasks}
        points = [point_of(layers[task_of(winner)], 1, winner, timed[(winner,)]) for winner in winners]
        notes = space.notes + autotuner.untried_notes(recipes)
        measured = results_of(title, autotuner, settings, points, layers, len(set(map(kernel_of, winners))), {}, notes)
        measured.save(settings.folder)
        return measured
