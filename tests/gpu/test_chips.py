"""The kernels for other chips. Each runs on its own chip, or from its PTX on a later one, or is skipped."""

from dataclasses import replace

import numpy as np
import pytest

import cutgen
from cutgen.core.errors import MachineLacks
from cutgen.core.spec import Problem
from cutgen.families.gemm import GEMM
from cutgen.families.pipeline import Builder
from cutgen.families.sources import nvcc_flags
from cutgen.gpu.kernel import find_device_for, find_devices_for
from cutgen.gpu.verify import verify
from tests import catalog
from tests.gpu.test_kernels import run_random_cases

NAMES = [name for name in catalog.VALID if name.startswith(("mma", "blackwell"))]
PROBLEM = Problem.gemm(1800, 2200, 1000)


@pytest.fixture(scope="module", autouse=True)
def device():
    try:
        return find_device_for("sm_80")
    except MachineLacks as error:
        pytest.skip(f"needs an Ampere or later GPU: {error}")


@pytest.fixture
def runnable(built):
    def build(name):
        verdict = cutgen.check(**catalog.options(catalog.VALID.get(name, name)))
        try:
            find_devices_for(verdict.recipe.config.arch, smem_bytes=verdict.smem_bytes)
        except MachineLacks as error:
            pytest.skip(str(error))
        return built(name)

    return build


@pytest.mark.parametrize("name", NAMES)
def test_verifies(runnable, worker, name):
    kernel = runnable(name)
    result = worker.call(verify, kernel.artifact, PROBLEM)
    assert result.cosine > 0.9999
    assert result.code.startswith(kernel.config.arch)


@pytest.mark.parametrize("name", NAMES)
def test_random_shapes_and_launches(runnable, worker, name):
    assert worker.call(run_random_cases, runnable(name).artifact, 8) > 0


def sm_120_source_for_sm_80():
    recipe = catalog.recipe(catalog.VALID["mma_sm_120"])
    source = replace(GEMM.source(recipe), flags=nvcc_flags("sm_80"), keeps_ptx=True)
    twin = replace(recipe, config=replace(recipe.config, arch="sm_80"))
    return Builder().build_source(twin, "twin", source, GEMM.supports(recipe)).artifact


def test_the_source_for_sm_120_verifies_when_built_for_sm_80(worker):
    result = worker.call(verify, sm_120_source_for_sm_80(), PROBLEM)
    assert result.code.startswith("sm_80")
    assert result.cosine > 0.9999


@pytest.mark.parametrize("split_k", [1, 5])
def test_int8_sums_are_exact_at_the_longest_k(runnable, split_k):
    rng, k = np.random.default_rng(0), 131_071
    a, b = rng.integers(-128, 128, (2, 24, k), np.int8)
    a[0], b[0], b[1] = -128, -128, 127
    expected = a.astype(np.int64) @ b.T.astype(np.int64)
    assert expected.max() > 2**31 - 2**15
    assert np.array_equal(runnable("mma_int8").with_options(split_k=split_k)(a, b.T), expected)


def test_a_rows_bits_depend_on_neither_the_batch_nor_the_tile(runnable, torch):
    x, w = (torch.randn(rows, 1000, device="cuda", dtype=torch.bfloat16) for rows in (300, 512))
    flat = runnable("--arch sm_80 --activation swiglu --tile 16x64x128 --batch-invariant")
    assert torch.equal(runnable("mma_swiglu")(x, w.T)[200:203], flat(x[200:203], w.T))


def test_rows_more_than_2_gib_apart(runnable, torch):
    x = torch.empty(2, 2**30 + 64, device="cuda", dtype=torch.bfloat16)[:, :1024].normal_()
    w = torch.randn(256, 1024, device="cuda", dtype=torch.bfloat16)
    kernel = runnable("mma_default").with_options(split_k=1)
    assert torch.equal(kernel(x, w.T), kernel(x.contiguous(), w.T))
