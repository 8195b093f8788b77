"""The fp32 kernel without a GPU: its source run on the host, and what the compiler makes of it."""

import pytest

from cutgen.core.spec import Launch, Problem
from cutgen.families.base import Case
from cutgen.families.checking import check
from cutgen.families.gemm import GEMM
from cutgen.gpu.samples import Sample
from tests import catalog, fp32
from tests.host import HostKernel


@pytest.mark.parametrize("name", fp32.SMALL)
def test_every_case_is_right_on_the_host(toolchain, tmp_path, name):
    recipe = catalog.recipe(f"{fp32.KERNELS[name]} --arch sm_80")
    kernel = HostKernel(recipe, toolchain, tmp_path)
    runs = [(case, None) for case in GEMM.cases(recipe) if case.problem["batch"] < 100]
    ragged = Case(Problem.gemm(100, 210, 75, 2), placement="padded")
    runs += [(ragged, launch) for launch in (Launch("m", 2, 1), Launch("n", 4, 3), Launch("m", 1, 32))]
    samples = [(Sample(recipe.spec, case, seed), launch) for seed, (case, launch) in enumerate(runs)]
    assert sum(sample.judge(kernel.run(sample, launch)).elements for sample, launch in samples) > 50_000


@pytest.mark.parametrize("name", ["default", "busy", "ada"])
def test_check_and_the_compiler_agree_and_no_tensor_core_is_used(built, name):
    verdict, report = check(catalog.options(fp32.KERNELS[name])), built(fp32.KERNELS[name]).artifact.report
    assert (report.smem_bytes, report.spill_bytes, verdict.spills) == (verdict.smem_bytes, 0, False)
    assert (report.mma, report.wgmma) == (None, False)
