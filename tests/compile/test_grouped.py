"""Grouped kernels compile as predicted, and their planners queue the right steps."""

import pytest

import cutgen
from cutgen.core.errors import Refused
from cutgen.families.grouped import GROUPED
from cutgen.families.grouped.compute import sized
from tests import catalog
from tests.compile.test_planner import GIB, plan_packed, steps
from tests.experts import KERNELS

BUILT = ["wide", "combine", "layer_quantising"]


@pytest.fixture
def plan(built):
    """Plans a call on packed, separate tensors. A keyword replaces some of one's fields."""

    def run(name, m=256, n=512, k=128, experts=8, **changes):
        kernel = built(KERNELS[name])
        return plan_packed(kernel, GROUPED.signature(kernel.spec), sized(kernel.spec, m, n, k, experts), changes)

    return run


@pytest.mark.parametrize("name", BUILT)
def test_compiles_as_predicted(built, name):
    report, verdict = built(KERNELS[name]).artifact.report, cutgen.check(**catalog.options(KERNELS[name]))
    assert (report.smem_bytes, report.spill_bytes, report.ptxas_warnings) == (verdict.smem_bytes, 0, [])


@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("wide", {}, "main"),
        ("wide", {"n": 50257}, "main"),
        ("wide", {"m": 0}, ""),
        ("wide", {"experts": 0}, ""),
        ("wide", {"k": 0}, "clear clear main"),
        ("wide", {"a": {"address": GIB + 2}}, "copy main"),
        ("combine", {}, "main combine"),
        ("combine", {"experts": 0}, "combine"),
        ("layer_quantising", {}, "quantise sort main quantise down combine"),
        ("layer_quantising", {"out": {"address": 100 * GIB}}, "quantise sort main quantise down combine"),
        ("layer_quantising", {"experts": 0}, "combine"),
        ("layer_quantising", {"m": 0}, ""),
    ],
)
def test_steps(plan, name, call, expected):
    assert steps(plan(name, **call)) == expected.split()


@pytest.mark.parametrize(
    ("name", "call", "words"),
    [
        ("wide", {"offsets": {"address": 0}}, "offsets is a null pointer"),
        ("wide", {"offsets": {"address": GIB + 1}}, "offsets must be aligned"),
        ("wide", {"offsets": {"address": 400 * GIB}}, "out overlaps offsets"),
        ("wide", {"b": {"row_stride": 512, "col_stride": 1}}, "--layout rrr"),
        ("wide", {"out": {"row_stride": 8}}, "elements overlap"),
        ("combine", {"topk_weights": {"address": 600 * GIB}}, "out overlaps topk_weights"),
        ("layer_quantising", {"b_down_scale": {"address": 0}}, "b_down_scale is a null pointer"),
        ("layer_quantising", {"topk_ids": {"row_stride": -2}}, "topk_ids has a negative stride"),
        ("layer_quantising", {"experts": 4097}, "at most 4096 experts"),
        ("layer_quantising", {"n": 320}, "--scales-apart"),
        ("layer_quantising", {"m": 2**30}, "too many"),
    ],
)
def test_refusals(plan, name, call, words):
    with pytest.raises(Refused, match=words):
        plan(name, **call)


def test_a_few_rows_launch_only_the_blocks_that_they_can_use(plan):
    assert plan("wide", m=3, experts=128).blocks == 3 * 2 * 2
    assert plan("wide", m=4096, experts=128).blocks == 132
