"""What the compiler makes of the quantised mma.sync kernels, and that FP8 needs its promotion."""

from dataclasses import replace

import pytest

import cutgen
from cutgen.core.errors import WrongResult
from cutgen.core.spec import Problem
from cutgen.families.base import Case
from cutgen.gpu.samples import Sample
from tests import catalog
from tests.host import HostKernel


@pytest.mark.parametrize(
    ("flags", "instruction"),
    [
        ("--arch sm_120a --dtype e4m3 --b-dtype e5m2 --scale-a 1x128 --scale-b 128x128", "QMMA.16832.F32.E4M3.E5M2"),
        ("--arch sm_86 --b-dtype int4 --group-size 32 --zero-b --activation swiglu", "HMMA.16816.F32.BF16"),
    ],
)
def test_the_default_tile_is_as_predicted(built, flags, instruction):
    report, predicted = built(flags).artifact.report, cutgen.check(**catalog.options(flags))
    assert (report.smem_bytes, report.spill_bytes) == (predicted.smem_bytes, 0)
    assert report.mma in (instruction, None)


def test_a_long_positive_sum_is_out_of_bounds_without_promotion(toolchain, tmp_path):
    """The host's FP8 instruction has a short accumulator, which the GPU that runs the PTX may not."""
    fast = catalog.recipe("--arch sm_89 --dtype e4m3 --accumulate fast --warp-tile 16x16x128 --split-k 1")
    case, kernel = Case(Problem.gemm(8, 16, 16384), flavour="positive"), HostKernel(fast, toolchain, tmp_path)
    sample = Sample(fast.spec, case)
    after = kernel.run(sample)
    assert sample.judge(after).elements == 128
    with pytest.raises(WrongResult):
        Sample(replace(fast.spec, accumulate="fp32"), case).judge(after)
