"""Attention kernels compile as predicted; their planners, against an imagined GPU; and how they cut up work."""

import math
import subprocess
from pathlib import Path

import pytest

import cutgen
from cutgen.core.errors import Refused
from cutgen.core.signature import Tensor
from cutgen.core.spec import Launch, Problem
from cutgen.families.attention import ATTENTION
from cutgen.families.attention.problems import problem_for
from cutgen.jit.render import INCLUDE
from tests import catalog
from tests.attention_kernels import KERNELS
from tests.compile.test_planner import plan_packed, steps

TIB = 1 << 40


@pytest.mark.parametrize("name", ["prefill", "cap", "alibi", "chunks", "e4m3", "wide", "unequal", "latent"])
def test_compiles_as_predicted(built, name):
    report = built(KERNELS[name]).artifact.report
    assert (report.spill_bytes, report.ptxas_warnings, report.tma) == (0, [], True)
    assert bool(report.mma) == (name == "e4m3") != report.wgmma
    assert report.smem_bytes == cutgen.check(**catalog.options(KERNELS[name])).smem_bytes


@pytest.fixture
def plan(built):
    """Plans a call on packed, separate tensors. A keyword replaces a size, or some fields of a tensor."""

    def run(name, lengths=((4, 4096),) * 2, launch=None, **changes):
        kernel = built(KERNELS[name])
        signature, sizes = ATTENTION.signature(kernel.spec), problem_for(kernel.spec, lengths, 8, 2).to_json()
        problem = Problem.of(**{size: changes.get(size, value) for size, value in sizes.items()})
        by_value = {argument.name: Tensor(value=1)._asdict() for argument in signature.arguments if argument.is_scalar}
        return plan_packed(kernel, signature, problem, by_value | changes, TIB, launch)

    return run


@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("prefill", {}, "schedule main"),
        ("prefill", {"tokens": 0}, ""),
        ("prefill", {"keys": 0, "k": {"address": 0}, "v": {"address": 0}}, "schedule main"),
        ("chunks", {}, "schedule main merge"),
        ("chunks", {"launch": Launch(split_k=1)}, "schedule main"),
        ("chunks", {"max_pages": 4}, "schedule main"),
        ("chunks", {"k": {"row_stride": 128, "col_stride": 16 * 128}}, "schedule main merge"),
        ("e4m3", {}, "main merge"),
        ("e4m3", {"max_pages": 4}, "main"),
        ("e4m3", {"lengths": [(1, 4096)] * 33}, "schedule main merge"),
        ("e4m3", {"lengths": [(1, 900)] * 16, "heads": 32, "kv_heads": 8}, "main"),
        ("latent", {"page": 1, "max_pages": 4096}, "schedule main merge"),
        ("e4m3", {"lengths": [(300, 4096)]}, "schedule main merge"),
    ],
)
def test_steps(plan, name, call, expected):
    assert steps(plan(name, **call)) == expected.split()


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("prefill", {"kv_heads": 3}, "multiple of the 3 heads"),
        ("prefill", {"kv_heads": 0}, "multiple of the 0 heads"),
        ("prefill", {"batch": -1}, "sizes must be from 0"),
        ("prefill", {"batch": 40_000}, "split the call"),
        ("prefill", {"q": {"address": TIB + 2}}, "every head of q must start on a multiple of 16"),
        ("prefill", {"v": {"col_stride": 132}}, "every head of v"),
        ("prefill", {"k": {"row_stride": -256}}, "negative stride"),
        ("prefill", {"k_offsets": {"address": 0}}, "k_offsets is a null pointer"),
        ("prefill", {"out": {"address": TIB}}, "out overlaps q"),
        ("prefill", {"out": {"col_stride": 64}}, "make its elements overlap"),
        ("prefill", {"launch": Launch(split_k=2)}, "only a paged kernel"),
        ("chunks", {"page": 0}, "must hold a token"),
        ("unequal", {"out_scale": {"address": 0}}, "out_scale is a null pointer"),
        ("latent", {"k": {"row_stride": 580}}, "every head of k"),
        ("chunks", {"k": {"batch_stride": 4100}}, "every head of k"),
        ("chunks", {"out": {"address": 3 * TIB + (1 << 20)}}, "out overlaps v"),
        ("chunks", {"lse": {"address": 6 * TIB}}, "lse overlaps table"),
        ("chunks", {"sinks": {"address": 0}}, "sinks is a null pointer"),
        ("chunks", {"max_pages": 1 << 27}, "narrow it"),
    ],
)
def test_refusals(plan, name, call, message):
    with pytest.raises(Refused, match=message):
        plan(name, **call)


@pytest.mark.parametrize("name", ["prefill", "chunks"])
def test_the_workspace_grows_no_faster_than_the_length(plan, name):
    short, long = (plan(name, [(length, length)]).workspace_bytes for length in (1 << 13, 1 << 20))
    assert long - short < math.prod((1 << 20, 8))  # a byte for each row


def test_work_covers_every_row_and_key_once(toolchain, tmp_path):
    flags = ["-std=c++17", "-O1", "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", f"-I{INCLUDE}"]
    source = Path(__file__).with_name("attention_work.cpp")
    subprocess.run([toolchain.host.path, *flags, source, "-o", tmp_path / "work"], check=True)
    done = subprocess.run([tmp_path / "work"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
    assert int(done.stdout) > 10_000
