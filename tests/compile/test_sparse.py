"""The sparse kernels as nvcc builds them, and their planner against an imagined GPU."""

import pytest

import cutgen
from cutgen.core.spec import Problem
from cutgen.families.sparse import SPARSE
from tests import catalog
from tests.compile.test_planner import GIB, plan_packed, steps
from tests.sparse import KERNELS

PLANNED = ["default", "decode_swiglu"]


@pytest.mark.parametrize("name", [*PLANNED, "residual", "fp8_decode", "fp8_fast"])
def test_check_and_the_compiler_agree(built, name):
    report, verdict = built(KERNELS[name]).artifact.report, cutgen.check(**catalog.options(KERNELS[name]))
    assert report.smem_bytes == verdict.smem_bytes
    assert (report.spill_bytes, report.ptxas_warnings, verdict.spills) == (0, [], False)
    assert report.wgmma


@pytest.fixture
def plan(built):
    """Plans a call on packed, separate tensors. A keyword is a size, or replaces some fields of a tensor."""

    def run(name, **changes):
        kernel = built(KERNELS[name])
        sizes = {"m": 256, "n": 512, "k": 512, "batch": 1, "b_format": 1}
        problem = Problem.of(**{size: changes.get(size, usual) for size, usual in sizes.items()})
        return plan_packed(kernel, SPARSE.signature(kernel.spec), problem, changes)

    return run


@pytest.mark.parametrize("name", PLANNED)
def test_steps(plan, name):
    copies = ["copy"] * (2 if "swiglu" in name else 1)
    assert steps(plan(name)) == steps(plan(name, k=8, n=16, batch=3)) == ["main"]
    assert steps(plan(name, m=0)) == []
    assert steps(plan(name, k=0)) == ["clear", "clear", "clear", "main"]
    assert steps(plan(name, k=127)) == ["copy", "main"]
    assert steps(plan(name, b={"address": GIB + 2})) == [*copies, "main"]
    assert steps(plan(name, b_metadata={"row_stride": 1025})) == [*copies, "main"]


@pytest.mark.parametrize("name", PLANNED)
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ({"b_format": 0}, "b_format is 0, but this kernel reads sparse format 1"),
        ({"b_format": 2, "k": 0}, "b_format is 2"),
        ({"b_metadata": {"address": 0}}, "b_metadata is a null pointer"),
        ({"b_metadata": {"address": GIB + 2}}, "aligned to its 4-byte elements"),
        ({"b": {"col_stride": -8192}}, "b has a negative stride"),
        ({"b": {"address": GIB}, "out": {"address": GIB + 4096}}, "out overlaps b,"),
        ({"b_metadata": {"address": GIB}, "out": {"address": GIB + 4096}}, "out overlaps b_metadata"),
    ],
    ids=str,
)
def test_refusals(plan, name, call, complaint):
    with pytest.raises(cutgen.Refused, match=complaint):
        plan(name, **call)
