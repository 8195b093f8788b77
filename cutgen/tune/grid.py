"""Chooses the values of M at which a layer is tuned, and the order in which a budget is spent on them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from cutgen.core.spec import Recipe, Spec
from cutgen.families import checking, family
from cutgen.families.base import Choices
from cutgen.models.layer import Layer
from cutgen.tune.autotuner import Task, estimate, on_task, task_of
from cutgen.tune.runner import Kernel, kernel_of

ANCHORS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)

# A tiled kernel's time rises in steps, so between anchors M is sampled at the top of each: (up to M, step).
_STEPS = ((64, 8), (256, 16), (512, 32), (1024, 64), (2048, 128), (4096, 256), (8192, 512))
_STEP_BITS = 3  # beyond those, each doubling of M has four steps
_WORTH_A_KERNEL = 1.02  # the gain that the cost model must expect from compiling one more
_REACH = 3  # times the depth: how far down the order a compiled kernel is sought
_DEPTH_PER_NEW_KERNEL = 6  # between anchors, few candidates may bring a kernel of their own
_SKEWS = (0, 100)  # experts are timed on even routing, and on routing by Zipf's law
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

    layer: Layer
    spec: Spec
    points: list[GridPoint]
    unconstrained: dict[Task, list[Recipe]]

    def tasks(self, m: int) -> list[Task]:
        return _tasks(self.spec, self.layer, m)


def _tasks(spec: Spec, layer: Layer, m: int) -> list[Task]:
    """Returns a task for each routing. A dispatch table cannot see the routing, so one kernel must serve them all."""
    routings = [{"skew": skew} for skew in _SKEWS] if layer.groups > 1 else [{}]
    sizes = {"shape": (m, layer.n, layer.k), **layer.sizes}
    problems = (family(spec.family).problem_of(sizes | routing, spec) for routing in routings)
    return [(spec, problem) for problem in problems if problem]


def _size(layer: Layer) -> int:
    """Returns the count of weights that a token meets, which sets a layer's time at any one M."""
    return layer.count * layer.n * layer.k * (layer.top_k or 1)


def _ranked(spec: Spec, layer: Layer, anchors: Sequence[int], choices: Choices) -> dict[int, list[Recipe]]:
    """Returns the whole search space at each anchor and each step, in the cost model's order."""
    spaces: dict[int, list[Recipe]] = {}
    for m in sorted({*anchors, *steps_between(1, max(anchors))}):
        # Between anchors, other tile orders are tried only where they won nearby.
        listed = choices if m in anchors else {**choices, "raster": [None]}
        spaces[m] = family(spec.family).space(spec, _tasks(spec, layer, m)[0][1], listed).recipes
    return spaces


def _add_kernels(compiled: set[Kernel], space: dict[int, list[Recipe]], anchors: Sequence[int], depth: int) -> None:
    """Adds those of each anchor's first candidates, and of a few at each step where the next M's is a poor fit."""
    above = None
    for m, recipes in reversed(space.items()):
        best = recipes[0]
        if m in anchors or not above or estimate(on_task(above, task_of(best))) > _WORTH_A_KERNEL * estimate(best):
            count, above = depth if m in anchors else max(depth // _DEPTH_PER_NEW_KERNEL, 1), best
            compiled.add(kernel_of(best))
            # A candidate from a little further down stands in for one that would need a kernel of its own.
            spare = [recipe for recipe in recipes[count : count * _REACH] if kernel_of(recipe) in compiled]
            new = [recipe for recipe in recipes[:count] if kernel_of(recipe) not in compiled]
            for recipe in reversed(new):
                if spare and estimate(spare[0]) < _WORTH_A_KERNEL * estimate(recipe):
                    del spare[0]
                else:
                    compiled.add(kernel_of(recipe))


def make_grids(
    layers: Sequence[Layer], anchors: Sequence[int], depth: int, promises: Mapping[str, bool], choices: Choices
) -> list[LayerGrid]:
    """Returns each layer's grid. It reads only its arguments, so a cache filled on one machine serves another."""
    given = {name: values[0] for name, values in choices.items()}
    specs = [checking.check({**layer.kernel_options, **promises, **given}).accepted().spec for layer in layers]
    own_anchors = [sorted({*anchors, *layer.m} or ANCHORS) for layer in layers]
    spaces = [_ranked(*own, choices) for own in zip(specs, layers, own_anchors, strict=True)]
    compiled: set[Kernel] = set()
    for space, marked in zip(spaces, own_anchors, strict=True):
        _add_kernels(compiled, space, marked, depth)
    total = sum(map(_size, layers))
    grids = []
    for layer, spec, space, marked in zip(layers, specs, spaces, own_anchors, strict=True):
        points, unconstrained, below = [], {}, 0.5
        for m, recipes in space.items():
            # Batch sizes are taken to be spread evenly over log M. An anchor's kernels also serve the points near it.
            reach = 1.0 if m in marked else min(math.log2(m / below), 1.0)
            tasks = _tasks(spec, layer, m)
            weight = reach * _size(layer) / total / len(tasks)
            shared = list(islice((recipe for recipe in recipes if kernel_of(recipe) in compiled), depth))
            points += [GridPoint(task, m in marked, weight, [on_task(r, task) for r in shared]) for task in tasks]
            if spec.batch_invariant and m in marked:
                free = family(spec.family).space(replace(spec, batch_invariant=False), points[-1].task[1], choices)
                unconstrained[points[-1].task] = [r for r in free.recipes[:depth] if (r.launch.split_k or 1) > 1]
            below = m
        grids.append(LayerGrid(layer, spec, points, unconstrained))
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
