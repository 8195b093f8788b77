"""Kernels for 4-bit weights, compiled, and their planner against an imagined GPU."""

import pytest

import cutgen
from cutgen.core.errors import Refused
from cutgen.core.spec import Problem
from cutgen.families.gemm import GEMM
from tests.compile.test_planner import GIB, plan_packed, steps
from tests.int4_kernels import KERNELS, build


@pytest.mark.parametrize("name", ["decode", "shared rows", "swiglu", "interleaved"])
def test_the_rules_foresee_the_compiler(name):
    report, verdict = build(name).artifact.report, cutgen.check(arch="sm_90a", b_dtype="int4", **KERNELS[name])
    assert report.wgmma and report.tma and report.smem_bytes == verdict.smem_bytes
    assert not (verdict.spills or report.spill_bytes or report.ptxas_warnings)


def plan(name, m=16, n=512, k=256, batch=1, **changes):
    kernel = build(name)
    return plan_packed(kernel, GEMM.signature(kernel.spec), Problem.gemm(m, n, k, batch), changes, apart=GIB)


@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("decode", {}, ["main"]),
        ("decode", {"k": 576}, ["main"]),
        ("decode", {"m": 0}, []),
        ("decode", {"k": 0}, ["clear", "clear", "clear", "main"]),
        ("decode", {"n": 50257}, ["copy", "main"]),
        ("decode", {"b": {"address": 2 * GIB + 4}}, ["copy", "main"]),
        ("decode", {"b": {"row_stride": 1024}}, ["main"]),
        ("swiglu", {}, ["main"]),
        ("interleaved", {"m": 1}, ["main"]),
    ],
)
def test_only_what_tma_cannot_read_is_staged(name, call, expected):
    assert steps(plan(name, **call)) == expected


def test_a_batch_folds_only_if_it_shares_the_whole_weight():
    shared = {name: {"batch_stride": 0} for name in ("b", "b_scale", "b_zero", "bias")}
    assert plan("swiglu", m=4, batch=4, **shared).tiles == 8
    for name in ("b_scale", "b_zero"):
        assert plan("swiglu", m=4, batch=4, **shared | {name: {}}).tiles == 32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"b": {"col_stride": 8}}, "last two axes must be contiguous"),
        ({"b_scale": {"address": 0}}, "b_scale is a null pointer"),
        ({"b_zero": {"address": 5 * GIB}}, "out overlaps b_zero"),
    ],
)
def test_bad_weights_are_refused(call, message):
    with pytest.raises(Refused, match=message):
        plan("swiglu", **call)
