"""Gather, residual add, RMSNorm or LayerNorm, and quantisation or row steps, in one launch."""

from cutgen.core.spec import Config, Problem, Spec
from cutgen.epilogue.expected import Reader
from cutgen.families import rows
from cutgen.families.interface import Family
from cutgen.families.norm import baseline, compute, kernels, source, testing


class Norm(Family):
    OPTIONS, TAKES, KERNEL = compute.OPTIONS, compute.TAKES, kernels.RowKernel()
    AXES = "mn"

    make_spec = staticmethod(compute.make_spec)
    problem_of = staticmethod(compute.problem_of)
    signature = staticmethod(compute.signature)
    formula = staticmethod(compute.formula)
    alternatives = staticmethod(kernels.alternatives)
    options_of = staticmethod(source.options_of)
    default_name = staticmethod(source.default_name)
    source = staticmethod(source.source)
    cases = staticmethod(testing.cases)
    draw = staticmethod(testing.draw)
    arrange = staticmethod(testing.arrange)
    expected = staticmethod(testing.expected)
    baselines = staticmethod(baseline.baselines)

    def typical(self, spec: Spec, config: Config) -> Problem:
        steps = compute.row_steps(spec)
        return rows.fitted(
            compute.signature(spec), steps, compute.rows_of(16384, steps[-1].USUAL_WIDTH if steps else 4096)
        )

    def bytes_moved(self, spec: Spec, problem: Problem, read: Reader) -> int | None:
        return rows.bytes_moved(compute.signature(spec), problem)

    def flops(self, problem: Problem) -> int:
        """Counts an RMSNorm's operations: a square, an addition and two products."""
        return 4 * problem["m"] * problem["n"] * problem["batch"]


NORM = Norm()
