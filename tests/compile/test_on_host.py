"""The mma.sync kernel's indexing, barriers and planner, on the verifier's own cases and with no GPU."""

import pytest

from cutgen.core.spec import Launch, Problem
from cutgen.families.base import Case
from cutgen.families.gemm import GEMM
from cutgen.gpu.samples import Sample
from tests import catalog, mma_quantised
from tests.host import HostKernel

QUANTISED = ("fp8_blocks_gated", "int4_decode", "int4_gated", "mxfp4", "mxfp4_half", "nvfp4_gated")
# Small tiles, because the host is slow.
KERNELS = {
    "every_input": f"--tile 32x64x64 --warp-tile 16x32x64 --stages 3 {catalog.EVERY_INPUT}",
    "coordinates": f"--tile 32x64x64 --warp-tile 16x32x64 --stages 2 {catalog.COORDINATES}",
    "transposed": "--layout crc --dtype fp16 --tile 64x48x32 --warp-tile 32x48x32 --stages 2 --out-dtype fp32",
    "gated_slices": "--activation swiglu --bias --layout rrr --tile 16x64x128 --warp-tile 16x32x64 --stages 4",
    "interleaved": "--activation geglu --interleaved --dtype tf32 --tile 48x32x48 --warp-tile 16x32x48 --stages 3",
    "int8": "--dtype int8 --layout crr --tile 32x32x256 --warp-tile 32x16x256 --stages 3 --smem-swizzle none",
    **{name: mma_quantised.KERNELS[name] for name in QUANTISED},
}


@pytest.mark.parametrize("name", KERNELS)
def test_every_case_is_right(toolchain, tmp_path, name):
    recipe = catalog.recipe(f"--arch sm_80 {KERNELS[name]}")
    kernel, elements = HostKernel(recipe, toolchain, tmp_path), 0
    runs = [(case, None) for case in GEMM.cases(recipe) if case.problem["batch"] < 100]
    for raster, swizzle, split_k in (("m", 2, 1), ("n", 4, 3), ("m", 1, 128)):
        runs.append((Case(Problem.gemm(104, 208, 264, 2), placement="padded"), Launch(raster, swizzle, split_k)))
    for seed, (case, launch) in enumerate(runs):
        sample = Sample(recipe.spec, case, seed)
        elements += sample.judge(kernel.run(sample, launch)).elements
    assert elements > 50_000
    assert kernel.bank_conflicts == 0
