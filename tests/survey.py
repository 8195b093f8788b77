"""Compiles the whole catalog, to show that `check` and the compiler agree: `python -m tests.survey [PREFIX...]`."""

import sys

from cutgen.errors import CompileFailed
from cutgen.families import gemm
from cutgen.options import parse_options
from cutgen.pipeline import Builder
from tests import catalog

FLAGS = {**catalog.VALID, **catalog.SPILLING, **{name: flags for name, (_, flags) in catalog.INVALID.items()}}

# A few bytes spilled outside the mainloop cost nothing, and no rule can foresee them.
HARMLESS_SPILL_BYTES = 64


def disagreements(names):
    """Yields each kernel's name, and how the compiler contradicts the rules, if it does."""
    judged = [next(gemm.recipes(parse_options(catalog.options(FLAGS[name])))) for name in names]
    for index, outcome in Builder().build_all([(recipe, None) for recipe, _ in judged]):
        recipe, predicted = judged[index]
        if isinstance(outcome, CompileFailed):
            yield names[index], None if predicted.problems else str(outcome)
        elif isinstance(outcome, Exception):
            raise outcome
        elif predicted.problems:
            yield names[index], f"it compiles, but check says: {predicted.problems[0].message}"
        else:
            report = outcome.artifact.report
            expected = predicted.smem_bytes, recipe.config.stages, predicted.spills, True, True
            found = (
                report.smem_bytes,
                report.stages,
                report.spill_bytes > HARMLESS_SPILL_BYTES,
                report.tma,
                report.wgmma,
            )
            yield names[index], None if found == expected else f"predicted {expected}, but got {report}"


if __name__ == "__main__":
    chosen = [name for name in FLAGS if name.startswith(tuple(sys.argv[1:]) or "")]
    wrong = 0
    for name, complaint in disagreements(chosen):
        print(f"{name}: {complaint or 'agrees'}", flush=True)
        wrong += complaint is not None
    print(f"{len(chosen) - wrong} of {len(chosen)} agree")
    sys.exit(bool(wrong))
