"""Dense GEMMs with a fused epilogue."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from cutgen.core.arch import BLACKWELL, HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.options import SHARED, Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.expected import Reader
from cutgen.epilogue.rows.form import TAKES as ROW_OPTIONS
from cutgen.families import rows
from cutgen.families.base import Assessment
from cutgen.families.gemm import baseline, compute, kernels, reference, source, testing
from cutgen.families.gemm.kernels import sm100_tcgen05
from cutgen.families.gemm.kernels.base import GemmKernel
from cutgen.families.gemm.kernels.sm90 import choices
from cutgen.families.gemm.kernels.sm90.wgmma import MAX_EXTENT
from cutgen.families.interface import Family
from cutgen.families.requests import nearest_tiles, with_arch

_LARGE, _SMALL = Problem.gemm(4096, 4096, 4096), Problem.gemm(16, 4096, 4096)
_NARROW = Problem.gemm(16384, 1024, 1024)  # its rows fit in a cluster
_CUTE_PER_BUILDER = 16  # in a sweep, since a builder kernel takes about as long to compile as that many others
# Similar tiles win or lose together, so each one already listed makes the next wait as if it were this much slower.
_SIMILAR_PENALTY = 0.012
_BORROWED_PENALTY = 0.15  # the rates are the cute kernels', so a builder's own seeds go before those that it borrows


def _nearest_multiples(size: int, unit: int) -> list[int]:
    return sorted(range(unit, MAX_EXTENT + 1, unit), key=lambda value: abs(value - size))


class Gemm(Family):
    TAKES = SHARED | ROW_OPTIONS
    SWEEPS_BY_SIZE = False

    problem_of = staticmethod(compute.problem_of)
    options_of = staticmethod(compute.options_of)
    signature = staticmethod(compute.signature)
    is_linear_layer = staticmethod(compute.is_plain)
    kernel_of = staticmethod(kernels.kernel_of)
    kernels_for = staticmethod(kernels.kernels_for)
    formula = staticmethod(source.formula)
    default_name = staticmethod(source.default_name)
    source = staticmethod(source.source)
    cases = staticmethod(testing.cases)
    default_problem = staticmethod(testing.default_problem)
    draw = staticmethod(testing.draw)
    arrange = staticmethod(testing.arrange)
    expected = staticmethod(reference.expected)
    baselines = staticmethod(baseline.baselines)

    def make_spec(self, options: Options) -> Spec:
        kernels.check_type(with_arch(options))
        return compute.make_spec(options)

    def typical(self, spec: Spec, config: Config) -> Problem:
        lowered = compute.functor(spec)
        usual = _SMALL if config.swap else _NARROW if lowered.norm else _LARGE
        return Problem.gemm(usual["m"], lowered.row_steps[-1].USUAL_WIDTH, usual["k"]) if lowered.row_steps else usual

    def bytes_moved(self, spec: Spec, problem: Problem, read: Reader) -> int | None:
        return rows.bytes_moved(compute.signature(spec), problem)

    def preferred_kernels(self, spec: Spec, options: Options) -> Sequence[GemmKernel]:
        by_mainloop = {kernel.MAINLOOP: kernel for kernel in kernels.kernels_for(spec, options)}
        if spec.gated and "cute" in by_mainloop:
            return [by_mainloop["cute"]]
        if (
            len(by_mainloop) > 1
            and options["arch"] == BLACKWELL.name
            and not sm100_tcgen05.needs_mma_sync(spec, options)
        ):
            return [by_mainloop["builder"]]
        is_plain = DTYPES[spec.dtype].bits > 8 and not compute.functor(spec).steps
        first = "cute" if ("shape" in options or not is_plain) and options["arch"] == HOPPER.name else "builder"
        return sorted(by_mainloop.values(), key=lambda kernel: first != kernel.MAINLOOP)

    def demerits(self, config: Config, assessment: Assessment, preference: int) -> tuple[int, ...]:
        if assessment.problems:  # the first is the one to explain, so keep the plainest reading of the request
            return config.swap, preference, any(finding.rule == "tile-m" for finding in assessment.problems)
        return preference, config.stages < 3

    def order(self, recipes: Sequence[Recipe], problem: Problem) -> list[Recipe]:
        listed: Counter[object] = Counter()
        queues: dict[str, list[tuple[float, Recipe]]] = {"cute": [], "builder": []}
        for seconds, recipe in sorted(((self.seconds(r, problem), r) for r in recipes), key=itemgetter(0)):
            penalty = _BORROWED_PENALTY * choices.is_borrowed(recipe.spec, recipe.config)
            similar = recipe.config.mainloop, recipe.config.swap, recipe.config.tile[:2]
            queues[recipe.config.mainloop].append(
                (seconds * (1 + penalty + _SIMILAR_PENALTY * listed[similar]), recipe)
            )
            listed[similar] += 1
        ordered, builder = ([recipe for _, recipe in sorted(queue, key=itemgetter(0))] for queue in queues.values())
        if builder and builder[0].config.arch != HOPPER.name:  # there, only the builder reaches the fast tensor cores
            return builder + ordered
        for index, recipe in enumerate(builder, 1):
            ordered.insert(index * (_CUTE_PER_BUILDER + 1) - 1, recipe)
        return ordered

    def alternatives(self, options: Options, name: str) -> Iterator[Any]:
        if name == "tile":
            m, n, k = options["tile"]
            is_mma_sync = with_arch(options)["arch"] not in (HOPPER.name, BLACKWELL.name)  # it has 16 rows, not 64
            heights = _nearest_multiples(m, 16 if is_mma_sync else 64)[:3]
            cols = _nearest_multiples(n, 16 if is_mma_sync else 8)[:2]
            tiles = itertools.product(heights, {*cols, 64, 128, 192, 256}, {_nearest_multiples(k, 16)[0], 32, 64, 128})
            yield from nearest_tiles(options, tiles)
        elif name == "cluster":
            down, across = options["cluster"]
            clusters = [(a, b) for a in (1, 2, 4, 8) for b in (1, 2, 4, 8) if a * b <= HOPPER.max_cluster]
            yield from sorted(clusters, key=lambda cluster: abs(cluster[0] - down) + abs(cluster[1] - across))
        elif name == "stages" and options["stages"] < 2:
            yield 2
        elif name == "split_k":
            yield min(options["split_k"], HOPPER.max_cluster)


GEMM = Gemm()
