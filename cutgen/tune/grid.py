"""Chooses the values of M at which a layer is tuned, and the order in which a budget is spent on them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from cutgen.core.spec import Recipe, Spec
from cutgen.families import checking, family
from cutgen.families.base import Choices
from cutgen.models.call import Call
from cutgen.tune.autotuner import Task, estimate, on_task, task_of
from cutgen.tune.runner import Kernel, kernel_of

ANCHORS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_FEW_ANCHORS = (1, 8, 64, 512, 4096)  # for attention and the kernels over rows, whose winners change seldom

# A tiled kernel's time rises in steps, so between anchors M is sampled at the top of each: (up to M, step).
_STEPS = ((64, 8), (256, 16), (512, 32), (1024, 64), (2048, 128), (4096, 256), (8192, 512))
_STEP_BITS = 3  # beyond those, each doubling of M has four steps
_WORTH_A_KERNEL = 1.02  # the gain that the cost model must expect from compiling one more
_REACH = 3  # times the depth: how far down the order a compiled kernel is sought
_DEPTH_PER_NEW_KERNEL = 6  # between anchors, few candidates may bring a kernel of their own
_TRIED_TOGETHER = 4  # at one shape, because changing shape refills the GPU's memory


def steps_between(low: int, high: int) -> Iterator[int]:
    m = low
    while True:
        step = next((step for limit, step in _STEPS if m < limit), 1 << max(m.bit_length() - _STEP_BITS, 0))
        m = (m // step + 1) * step
        if m >= high:
            return
        yield m


@dataclass(frozen=True)
class GridPoint:
    """Describes one layer at one M, on one routing. Anchors are searched deepest, and reported.

    `weight` is its share of the model's time.
    """

    task: Task
    is_anchor: bool
    weight: float
    candidates: list[Recipe]

    @property
    def m(self) -> int:
        return self.task[1]["m"]


@dataclass(frozen=True)
class LayerGrid:
    """Holds a layer's points by rising M. `unconstrained` has the anchors' best kernels without batch invariance."""

    layer: Call
    spec: Spec
    points: list[GridPoint]
    unconstrained: dict[Task, list[Recipe]]
    in_step: Sequence[int] = ()  # the anchors at which its kernels are also raced inside the step

    def tasks(self, m: int) -> list[Task]:
        return tasks_of(self.spec, self.layer, m)


def tasks_of(spec: Spec, layer: Call, m: int) -> list[Task]:
    """Returns a task for each case, such as a routing. A dispatch table sees only M, so one kernel serves them all."""
    problems = (family(spec.family).problem_of(case, spec) for case in layer.cases(m))
    return [(spec, problem) for problem in problems if problem]


def anchors_of(layer: Call, asked: Sequence[int] = ()) -> list[int]:
    """Returns the values of M at which an operation is searched deepest. Attention always has decode among them."""
    anchors = {*asked, *layer.m} or set(ANCHORS if layer.is_product else _FEW_ANCHORS)
    if layer.family == "attention":
        anchors.add(1)
    return sorted({min(m, layer.most_m or m) for m in anchors})


def _taken(layer: Call, choices: Choices) -> Choices:
    return {name: values for name, values in choices.items() if name == "arch" or layer.is_product}


def _ranked(spec: Spec, layer: Call, anchors: Collection[int], choices: Choices) -> dict[int, list[Recipe]]:
    """Returns the whole search space at each anchor and each step, in the cost model's order."""
    spaces: dict[int, list[Recipe]] = {}
    for m in sorted({*anchors, *steps_between(1, max(anchors))}) if layer.is_product else anchors:
        # Between anchors, other tile orders are tried only where they won nearby.
        listed = _taken(layer, choices if m in anchors else {**choices, "raster": [None]})
        spaces[m] = family(spec.family).space(spec, tasks_of(spec, layer, m)[0][1], listed).recipes
    return spaces


def _add_kernels(compiled: set[Kernel], space: dict[int, list[Recipe]], anchors: dict[int, int], depth: int) -> None:
    """Adds those of each anchor's first candidates, and of a few at each step where the next M's is a poor fit."""
    above = None
    for m, recipes in reversed(space.items()):
        best = recipes[0]
        if m in anchors or not above or estimate(on_task(above, task_of(best))) > _WORTH_A_KERNEL * estimate(best):
            count, above = anchors.get(m, max(depth // _DEPTH_PER_NEW_KERNEL, 1)), best
            compiled.add(kernel_of(best))
            # A candidate from a little further down stands in for one that would need a kernel of its own.
            spare = [recipe for recipe in recipes[count : count * _REACH] if kernel_of(recipe) in compiled]
            new = [recipe for recipe in recipes[:count] if kernel_of(recipe) not in compiled]
            for recipe in reversed(new):
                if spare and estimate(spare[0]) < _WORTH_A_KERNEL * estimate(recipe):
                    del spare[0]
                else:
                    compiled.add(kernel_of(recipe))


def spec_to_tune(layer: Call, promises: Mapping[str, bool], choices: Choices) -> Spec:
    """Returns the Spec to tune. An operation that only the step calls is timed as the step runs it."""
    given = {name: values[0] for name, values in _taken(layer, choices).items()}
    options = {**layer.options, **promises} if layer.is_layer else layer.promising(True)
    return checking.check(options | given).accepted().spec


def make_grids(
    layers: Sequence[Call],
    anchors: Sequence[int],
    depth: int,
    promises: Mapping[str, bool],
    choices: Choices,
    in_step: Mapping[str, Mapping[int, int]] | None = None,
) -> list[LayerGrid]:
    """Returns each layer's grid. It reads only its arguments, so a cache filled on one machine serves another.

    `in_step` has the depth at each anchor where a layer is also raced inside the step.
    """
    in_step = in_step or {}
    specs = [spec_to_tune(layer, promises, choices) for layer in layers]
    own_anchors = [dict.fromkeys(anchors_of(own, anchors), depth) | dict(in_step.get(own.name, {})) for own in layers]
    spaces = [_ranked(*own, choices) for own in zip(specs, layers, own_anchors, strict=True)]
    compiled: set[Kernel] = set()
    for space, marked in zip(spaces, own_anchors, strict=True):
        _add_kernels(compiled, space, marked, depth)
    total = sum(layer.work for layer in layers)
    grids = []
    for layer, spec, space, marked in zip(layers, specs, spaces, own_anchors, strict=True):
        points, unconstrained, below = [], {}, 0.5
        for m, recipes in space.items():
            # Batch sizes are taken to be spread evenly over log M. An anchor's kernels also serve the points near it.
            reach = 1.0 if m in marked else min(math.log2(m / below), 1.0)
            tasks = tasks_of(spec, layer, m)
            weight = reach * layer.work / total / len(tasks)
            shared = list(islice((recipe for recipe in recipes if kernel_of(recipe) in compiled), marked.get(m, depth)))
            points += [GridPoint(task, m in marked, weight, [on_task(r, task) for r in shared]) for task in tasks]
            if spec.batch_invariant and layer.is_layer and m in marked:
                free = family(spec.family).space(replace(spec, batch_invariant=False), points[-1].task[1], choices)
                unconstrained[points[-1].task] = [r for r in free.recipes[:depth] if (r.launch.split_k or 1) > 1]
            below = m
        grids.append(LayerGrid(layer, spec, points, unconstrained, [*in_step.get(layer.name, ())]))
    return grids


def by_expected_gain(grids: Sequence[LayerGrid]) -> list[Recipe]:
    """Returns every anchor's first candidates, and then the rest by the time that they might save the model."""
    places: dict[Recipe, tuple[bool, float]] = {}
    for grid in grids:
        for point in grid.points:
            for rank, recipe in [*enumerate(point.candidates), *enumerate(grid.unconstrained.get(point.task, ()))]:
                group = rank // _TRIED_TOGETHER
                place = not (point.is_anchor and group == 0), -point.weight / (1 + group) ** 2
                places[recipe] = min(place, places.get(recipe, place))
    return sorted(places, key=places.__getitem__)
