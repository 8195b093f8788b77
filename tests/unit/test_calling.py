"""Matching arrays to a kernel's arguments."""

from types import SimpleNamespace

import numpy as np
import pytest

import cutgen
from cutgen.core.errors import Refused
from cutgen.core.spec import Problem
from cutgen.families.gemm import GEMM
from cutgen.gpu import arrays
from cutgen.gpu.arrays import Form
from cutgen.gpu.calling import Caller, match
from tests import catalog

SIGNATURE = GEMM.signature(catalog.recipe("--epilogue 'acc * row + bias' --input row:m:bf16").spec)


def form(*shape, dtype="bfloat16", device=0):
    return Form(shape, tuple(10 ** (len(shape) - i) for i in range(len(shape))), dtype, device)


def matched(**changes):
    forms = {"a": form(8, 5), "b": form(5, 8), "out": None, "row": form(8), "bias": form(8)} | changes
    return match(SIGNATURE, tuple(forms.values()))


def test_a_vector_goes_on_its_declared_axis_even_when_m_equals_n():
    found = matched()
    assert found.problem == Problem.gemm(8, 8, 5)
    assert found.strides[2:] == ((8, 1, 0), (10, 0, 0), (0, 10, 0))


def test_a_weight_is_shared_by_a_batch():
    found = matched(a=form(3, 8, 5), row=form(3, 8, 1))
    assert (found.fresh[0].shape, found.strides[1], found.strides[3]) == ((3, 8, 8), (100, 10, 0), (100, 0, 1000))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"row": form(1, 8)}, r"row has shape \(1, 8\), but must be M: \(8,\) or \(8, 1\)"),
        ({"b": form(8, 5)}, r"weight\.T"),
        ({"a": form(2, 8, 5), "b": form(3, 5, 8)}, "b has shape"),
        ({"a": form(5)}, "a has shape"),
        ({"out": form(8, 9)}, "out has shape"),
        ({"bias": form(8, dtype="torch.float32")}, "bias is float32, but this kernel takes bfloat16"),
        ({"b": form(5, 8, device=1)}, "b is on GPU 1"),
    ],
)
def test_refusals(changes, complaint):
    with pytest.raises(Refused, match=complaint):
        matched(**changes)


def test_a_packed_weight_refuses_a_k_that_only_its_padding_would_fit():
    weight = cutgen.int4.quantise(np.ones((8, 120), np.float16))
    caller = Caller(SimpleNamespace(recipe=cutgen.check(**weight.options).accepted()))
    with pytest.raises(Refused, match="packed with K = 120"):
        caller({"a": np.ones((2, 128), np.float16), "b": weight}, None)


def test_an_expert_layer_takes_two_packed_stacks():
    up, down, wrong = (cutgen.fp4.quantise(np.ones((3, *shape)), "nvfp4") for shape in ((96, 64), (64, 48), (64, 40)))
    recipe = cutgen.check(family="grouped", routing="layer", activation="swiglu", **up.options).accepted()
    caller, a = Caller(SimpleNamespace(recipe=recipe)), np.ones((2, 64), np.float16)
    given = caller._unpacked({"a": a, "b": up, "b_down": down})
    assert given.keys() == {"a", *up.arguments, *down.down_arguments} <= caller._names
    assert given["b_down_global_scale"] is down.global_scale
    with pytest.raises(Refused, match="b_down was packed with K = 40"):
        caller({"a": a, "b": up, "b_down": wrong}, None)


def test_another_librarys_array_is_told_the_stream_that_the_kernel_runs_on(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(arrays.Torch, "stream", lambda self, device: 77)
    told = []

    class Foreign:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            told.append(stream)
            raise BufferError

    with pytest.raises(BufferError):
        arrays.library_of(torch.empty(0)).read("b", Foreign(), None)
    assert told == [77]
