"""Mixture-of-experts GEMMs: each expert's rows times its own weight, up to a whole expert layer."""

from cutgen.families.grouped import baseline, compute, kernels, reference, routes, source, testing
from cutgen.families.interface import Family


class Grouped(Family):
    OPTIONS, TAKES, KERNEL = compute.OPTIONS, compute.TAKES, kernels.GroupedKernel()

    make_spec = staticmethod(compute.make_spec)
    problem_of = staticmethod(compute.problem_of)
    typical = staticmethod(compute.typical)
    options_of = staticmethod(compute.options_of)
    signature = staticmethod(compute.signature)
    alternatives = staticmethod(kernels.alternatives)
    formula = staticmethod(source.formula)
    default_name = staticmethod(source.default_name)
    source = staticmethod(source.source)
    cases = staticmethod(testing.cases)
    default_problem = staticmethod(testing.default_problem)
    describe = staticmethod(testing.describe)
    draw = staticmethod(testing.draw)
    bytes_moved = staticmethod(testing.bytes_moved)
    flops = staticmethod(testing.flops)
    arrange = staticmethod(routes.arrange)
    expected = staticmethod(reference.expected)
    baselines = staticmethod(baseline.baselines)


GROUPED = Grouped()
