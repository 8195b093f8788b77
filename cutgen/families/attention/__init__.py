"""Forward attention on Hopper: prefill over packed sequences, and decode over a paged cache."""

from cutgen.core.spec import Problem
from cutgen.families.attention import baseline, compute, kernels, problems, reference, source, testing
from cutgen.families.interface import Family


class Attention(Family):
    OPTIONS, TAKES, KERNEL = compute.OPTIONS, compute.TAKES, kernels.AttentionKernel()

    make_spec = staticmethod(compute.make_spec)
    signature = staticmethod(compute.signature)
    alternatives = staticmethod(kernels.alternatives)
    problem_of = staticmethod(problems.problem_of)
    typical = staticmethod(problems.typical)
    default_problem = staticmethod(problems.default_problem)
    describe = staticmethod(problems.describe)
    bytes_moved = staticmethod(problems.bytes_moved)
    flops = staticmethod(problems.flops)
    options_of = staticmethod(source.options_of)
    formula = staticmethod(source.formula)
    default_name = staticmethod(source.default_name)
    source = staticmethod(source.source)
    cases = staticmethod(testing.cases)
    draw = staticmethod(testing.draw)
    arrange = staticmethod(testing.arrange)
    expected = staticmethod(reference.expected)
    baselines = staticmethod(baseline.baselines)

    def spread(self, problem: Problem) -> float:
        return 1.0


ATTENTION = Attention()
