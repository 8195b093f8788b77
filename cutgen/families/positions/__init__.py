"""The first kernel of a model's step. It turns a batch's offsets, lengths and page table into what each token needs."""

from cutgen.core.spec import Config, Problem, Spec
from cutgen.families.interface import Family
from cutgen.families.positions import baseline, compute, kernels, source, testing


class Positions(Family):
    TAKES, KERNEL = compute.TAKES, kernels.PositionsKernel()
    AXES = "mn"

    make_spec = staticmethod(compute.make_spec)
    problem_of = staticmethod(compute.problem_of)
    signature = staticmethod(compute.signature)
    options_of = staticmethod(source.options_of)
    formula = staticmethod(source.formula)
    default_name = staticmethod(source.default_name)
    source = staticmethod(source.source)
    cases = staticmethod(testing.cases)
    draw = staticmethod(testing.draw)
    arrange = staticmethod(testing.arrange)
    expected = staticmethod(testing.expected)
    baselines = staticmethod(baseline.baselines)

    def typical(self, spec: Spec, config: Config) -> Problem:
        return compute.sized(tokens=1, rotary_dim=128, batch=64)

    def flops(self, problem: Problem) -> int:
        return 3 * problem["tokens"] * problem["angles"]


POSITIONS = Positions()
