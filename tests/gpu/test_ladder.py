"""The fp32 kernel and the ladder's rungs, on the GPU."""

from pathlib import Path

import numpy as np
import pytest

from cutgen.core.arch import HOPPER
from cutgen.core.spec import Problem
from cutgen.families.pipeline import Builder
from cutgen.gpu.verify import verify
from cutgen.ladder.rungs import plan_rungs
from tests import fp32
from tests.gpu.test_kernels import run_random_cases

ODD = Problem.gemm(700, 902, 203)


@pytest.mark.parametrize("name", fp32.KERNELS)
def test_fp32_verifies(built, worker, name):
    artifact = built(fp32.KERNELS[name]).artifact
    assert worker.call(verify, artifact, ODD).cosine > 0.9999
    assert worker.call(run_random_cases, artifact, 4) > 0


def test_fp32_keeps_every_bit_of_its_factors(built):
    a = np.random.default_rng(0).standard_normal((130, 67), np.float32)
    a[0, :3] = 1e-42, 3e38, 1 + 2**-23
    np.testing.assert_array_equal(built(fp32.KERNELS["default"])(a, np.eye(67, dtype=np.float32).T), a)


@pytest.mark.parametrize("sizes", [{}, fp32.UNEVEN_RUNGS], ids=["default", "uneven"])
def test_teaching_rungs_verify(worker, sizes):
    for rung in plan_rungs(HOPPER, ODD, "1-4,6a", sizes):
        artifact = Builder().build_source(rung.recipe, rung.name, rung.source, rung.supports).artifact
        assert worker.call(verify, artifact).cases > 15


@pytest.mark.unsanitized
def test_the_command_verifies_times_and_plots(cli, torch):
    pytest.importorskip("matplotlib")
    status, found = cli("ladder", "--shape", "512x512x512", "--json")
    assert status == 0
    assert [bool(row["verified"] and row["ratio"] and row["registers"]) for row in found["rungs"]] == [True] * 8
    assert "PTX" in found["rungs"][6]["code"]
    assert "<svg" in Path(found["plot"]).read_text()
    assert cli("verify", found["rungs"][2]["dir"])[0] == 0
