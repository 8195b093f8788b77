"""The quantised mma.sync kernels. Each runs on its own chip, or from its PTX on a later one, or is skipped."""

import pytest

from cutgen.core.spec import Problem
from cutgen.gpu.verify import verify
from tests.gpu.test_chips import device as device
from tests.gpu.test_chips import runnable as runnable
from tests.mma_quantised import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_verifies(runnable, worker, name):
    kernel = runnable(KERNELS[name])
    result = worker.call(verify, kernel.artifact, Problem.gemm(300, 2304, 1000))
    assert result.cosine > 0.9999
    assert result.code.startswith(kernel.config.arch)
