"""Tests the verifier on kernels imitated in numpy. tests/gpu/test_planted.py does the same with real ones."""

import numpy as np
import pytest

from cutgen.core.errors import WrongResult
from cutgen.core.spec import Problem
from cutgen.families.base import Case
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.baseline import elementwise
from cutgen.families.gemm.reference import reference
from cutgen.gpu.samples import Sample
from tests import catalog

ACCUMULATORS = {"fp32": "--dtype bf16", "fp16": "--dtype fp16 --accumulate fp16", "tf32": "--dtype tf32"}


def imitate(sample, fault):
    """relu(a @ b + bias), summed 16 products at a time in the accumulator's type."""
    values, memory = sample.values(), sample.memory.copy()
    a, b, bias, out = values["a"], values["b"], values["bias"], sample.view("out", memory)
    total = np.zeros(out.shape, np.float16 if sample.spec.accumulate == "fp16" else np.float32)
    for k in range(0, a.shape[-1], 16):
        if not (fault == "dropped step" and k == 4096):
            total = (total + a[..., k : k + 16] @ b[:, k : k + 16]).astype(total.dtype)
    if fault == "bias axis" and out.shape[1] == out.shape[2]:
        bias = bias.mT
    out[...] = np.maximum(total + bias.astype(np.float32), 0)
    if out.size:
        start = out.ctypes.data - memory.ctypes.data
        if fault == "one element":
            out[-1, -1, -1] += 1
        elif fault == "unwritten":
            memory[start : start + out.itemsize] = 0xFF
        elif fault == "out of bounds":
            memory[start - 1] = 0
        elif fault == "input changed":
            sample.view("bias", memory)[..., 0] += 1
    return memory


def verify(accumulator, fault=None):
    recipe = catalog.recipe(f"{ACCUMULATORS[accumulator]} --tile 64x32x32 --stages 2 --bias --activation relu")
    samples = [Sample(recipe.spec, case, seed) for seed, case in enumerate(GEMM.cases(recipe))]
    return [sample.judge(imitate(sample, fault)) for sample in samples]


@pytest.mark.parametrize("accumulator", ACCUMULATORS)
def test_a_right_kernel_passes(accumulator):
    assert min(result.cosine for result in verify(accumulator)) > 0.9999


@pytest.mark.parametrize("accumulator", ACCUMULATORS)
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("dropped step", "x4104, integers"),
        ("bias axis", "72x72x64"),
        ("one element", "1 of 2,048 elements are wrong. The first, at row 63, column 31"),
        ("unwritten", "was never written"),
        ("out of bounds", "outside the output"),
        ("input changed", "outside the output .* start of bias"),
    ],
)
def test_a_planted_fault_fails(accumulator, fault, complaint):
    with pytest.raises(WrongResult, match=complaint):
        verify(accumulator, fault)


@pytest.mark.parametrize(("flags", "gate", "up"), [("", [0, 1], [2, 3]), ("--interleaved", [0, 2], [1, 3])])
def test_a_gated_reference_adds_the_bias_before_gating(flags, gate, up):
    spec = catalog.recipe(f"--epilogue 'gate * 10 + up' --bias {flags}").spec
    columns = np.array([[[1.0, 2, 3, 4]]])
    got = reference(spec, {"a": np.ones((1, 1, 1)), "b": columns, "bias": 100 * columns})
    np.testing.assert_array_equal(got.value, 1010 * columns[..., gate] + 101 * columns[..., up])


@pytest.mark.parametrize("name", ["cute_every_input", "cute_clamped_gate", "cute_tf32", "cute_coordinates"])
def test_the_baseline_computes_the_same_epilogue(name):
    torch = pytest.importorskip("torch")
    spec = catalog.recipe(catalog.VALID[name]).spec
    values = Sample(spec, Case(Problem.gemm(5, 12, 7))).values()
    tensors = {name: torch.tensor(value) for name, value in values.items()}
    got = elementwise(spec, torch)(tensors["a"] @ tensors["b"], tensors)
    np.testing.assert_allclose(got.double(), reference(spec, values).value, rtol=2**-8, atol=1e-5)
