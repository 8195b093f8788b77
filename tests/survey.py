"""Compiles the whole catalog, to show that `check` and the compiler agree: `python -m tests.survey [PREFIX...]`."""

import sys

from cutgen.core.errors import CompileFailed
from cutgen.core.options import parse_options
from cutgen.families.gemm import GEMM
from cutgen.families.pipeline import Builder
from tests import catalog

FLAGS = {**catalog.VALID, **catalog.SPILLING, **{name: flags for name, (_, flags) in catalog.INVALID.items()}}

# A few bytes spilled outside the mainloop cost nothing, and no rule can foresee them.
HARMLESS_SPILL_BYTES = 64


MMA_SYNC = {
    ("bf16", "fp32"): "HMMA.16816.F32.BF16",
    ("fp16", "fp32"): "HMMA.16816.F32",
    ("fp16", "fp16"): "HMMA.16816.F16",
    ("tf32", "fp32"): "HMMA.1688.F32.TF32",
    ("int8", "int32"): "IMMA.16832.S8.S8",
}


def instructions(recipe):
    """Whether the SASS should have TMA loads and wgmma, and its other tensor-core instruction."""
    spec, config = recipe.spec, recipe.config
    if config.warp_tile:
        return False, False, MMA_SYNC.get((spec.dtype, spec.accumulate))
    if config.arch == "sm_90a":
        return True, True, None
    pair = config.cluster[0] % 2 == 0 and config.tile[0] > 64
    return True, False, ("UTCQMMA" if spec.dtype[0] == "e" else "UTCHMMA") + ".2CTA" * pair


def disagreements(names):
    """Yields each kernel's name, and how the compiler contradicts the rules, if it does."""
    judged = [next(GEMM.recipes(parse_options(catalog.options(FLAGS[name])))) for name in names]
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
            expected = predicted.smem_bytes, recipe.config.stages, predicted.spills, *instructions(recipe)
            found = (
                report.smem_bytes,
                report.stages,
                report.spill_bytes > HARMLESS_SPILL_BYTES,
                report.tma,
                report.wgmma,
                report.mma,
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
