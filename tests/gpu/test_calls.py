"""Calls from Python, with the inputs that have broken similar tools."""

import ml_dtypes
import numpy as np
import pytest

import cutgen

PLAIN = ["builder_default", "cute_default", "cute_decode"]
EVERY_INPUT = ["builder_every_input", "builder_swapped", "cute_every_input", "cute_decode_every_input"]


@pytest.fixture
def ints(torch):
    """Small whole numbers, whose products are exact."""
    return lambda *shape, dtype=torch.bfloat16: torch.randint(-2, 3, shape, device="cuda").to(dtype)


def product(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.mark.parametrize("name", PLAIN)
def test_linear_layer_in_any_batch_form(built, torch, ints, name):
    kernel, x, w = built(name), ints(3, 50, 136), ints(3, 200, 136)
    for a, b in [(x[0], w[0].T), (x, w[0].T), (x, w.mT), (x[0], w.mT), (x[:, :1], w[0].T), (x[:, 7:20], w[1, 8:].T)]:
        assert torch.equal(kernel(a, b), product(a, b))


@pytest.mark.parametrize("name", PLAIN)
def test_empty_sizes(built, torch, ints, name):
    assert built(name)(ints(0, 64), ints(32, 64).T).shape == (0, 32)
    assert torch.equal(built(name)(ints(5, 0), ints(32, 0).T), torch.zeros(5, 32, device="cuda", dtype=torch.bfloat16))


@pytest.mark.parametrize("name", PLAIN)
def test_operands_two_bytes_into_their_buffers(built, torch, ints, name):
    a, w, out = (ints(1 + rows * 128)[1:].view(rows, 128) for rows in (70, 128, 70))
    assert built(name)(a, w.T, out=out) is out
    assert torch.equal(out, product(a, w.T))


@pytest.mark.parametrize("name", PLAIN)
def test_batch_stride_beyond_32_bits(built, torch, ints, name):
    stride = 2**31 + 4096
    memory = torch.empty(stride + 3 * 4096, device="cuda", dtype=torch.bfloat16)
    a, w, out = (memory.as_strided((2, 64, 64), (stride, 64, 1), 4096 * i) for i in range(3))
    a.copy_(ints(2, 64, 64)), w.copy_(ints(2, 64, 64))
    assert torch.equal(built(name)(a, w.mT, out=out), product(a, w.mT))


def test_wrong_arguments_are_refused(built, torch, ints):
    kernel, x, w = built("cute_default"), ints(64, 64), ints(64, 64)
    for args, keywords, complaint in [
        ((x, w), {}, "b is row-major .* --layout rrr"),
        ((x.half(), w.T), {}, "a is float16, but this kernel takes bfloat16"),
        ((x, w.T.cpu()), {}, "b is not on a GPU"),
        ((x, w.T), {"out": x}, "out overlaps a"),
        ((x, w.T), {"bias": x[0]}, "no input bias"),
    ]:
        with pytest.raises(cutgen.Refused, match=complaint):
            kernel(*args, **keywords)


def every_input(torch, ints, m, n):
    f32 = torch.float32
    return {
        "alpha": ints(1, dtype=f32),
        "row": ints(m, dtype=f32),
        "bias": ints(n),
        "beta": ints(1, dtype=f32),
        "c": ints(m, n),
        "residual": ints(m, n),
    }


def assert_every_input(torch, got, a, b, alpha, row, bias, beta, c, residual):
    inner = alpha * (a.double() @ b.double()) * row[:, None] + bias
    expected = torch.nn.functional.gelu(inner) + beta * c.double() + residual
    torch.testing.assert_close(got.double(), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("name", EVERY_INPUT)
def test_c_is_not_read_when_beta_is_zero(built, torch, ints, name):
    a, b, inputs = ints(40, 64), ints(72, 64).T, every_input(torch, ints, 40, 72) | {"beta": 0}
    nans = torch.full_like(inputs["c"], torch.nan)
    for change in ({"c": nans}, {"c": None}, {"c": nans, "beta": torch.zeros(1, device="cuda")}):
        assert_every_input(torch, built(name)(a, b, **inputs | change), a, b, **inputs)


@pytest.mark.parametrize("name", ["builder_stream_k", "cute_ccc"])
def test_in_place_over_more_tiles_than_sms(built, torch, ints, name):
    kernel = built(name)
    a, b, c = ints(2304, 128), ints(2304, 128).T, ints(2304, 2304)
    if kernel.spec.layout == "ccc":
        a, c = a.T.contiguous().T, c.T
    expected = (2 * (a.double() @ b.double()) + 3 * c).bfloat16()
    assert torch.equal(kernel(a, b, alpha=2, beta=3, c=c, out=c), expected)


@pytest.mark.parametrize("name", ["builder_stream_k", "cute_ccc"])
def test_first_call_inside_a_graph_capture(built, torch, ints, name):
    from cutgen.gpu.kernel import _load

    _load.cache_clear()  # so that the module is loaded during the capture
    kernel = cutgen.Kernel(built(name).artifact)
    a, b = ints(4099, 67).T if kernel.spec.layout == "ccc" else ints(67, 4099), ints(45, 4099).T
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(a, b, alpha=1, beta=0)
    for _ in range(3):
        a.copy_(ints(*a.shape))
        graph.replay()
        assert torch.equal(out, product(a, b))


@pytest.mark.parametrize("name", [*EVERY_INPUT, "cute_decode", "cute_bias_gelu"])
def test_each_operand_written_by_the_kernel_before(built, torch, ints, name):
    """The writer is slow and lets its successor start at once, so anything read before the wait is stale."""
    writer, kernel, size = built("cute_decode_crc").with_options(split_k=1), built(name), 64
    writer16 = built("cute_decode").with_options(split_k=1)
    inputs = {
        key: value
        for key, value in every_input(torch, ints, size, size).items()
        if key in {i.name for i in kernel.spec.inputs}
    }
    operands = {"a": ints(size, size), "w": ints(size, size), **inputs}
    depth = 1 << 15
    for key in operands.keys() - ({"w"} if kernel.spec.constant_b else set()):
        target = operands[key].view(-1, operands[key].shape[-1])
        rows, cols = target.shape
        x, y = torch.zeros(rows, depth, device="cuda"), torch.zeros(cols, depth, device="cuda")
        x[:, -1], y[:, -1] = 1, ints(cols) + 5
        if target.dtype == torch.float32:
            x, y, zero = x.half().T.contiguous().T, y.half().T.contiguous(), torch.zeros_like(target)
            write = lambda: writer(x, y, residual=zero, out=target)  # noqa: B023, E731
        else:
            x, y = x.bfloat16(), y.bfloat16().T
            write = lambda: writer16(x, y, out=target)  # noqa: B023, E731
        out, graph, before = ints(size, size), torch.cuda.CUDAGraph(), target.clone()
        with torch.cuda.graph(graph):
            write()
            kernel(operands["a"], operands["w"].T, out=out, **inputs)
        graph.replay()
        torch.cuda.synchronize()
        assert not torch.equal(target, before)
        assert torch.equal(out, kernel(operands["a"], operands["w"].T, **inputs)), key
        target.copy_(before)


def test_batch_invariant_kernels_agree_bit_for_bit(built, torch):
    small, large = built("cute_decode_swiglu"), built("cute_swiglu")
    x = torch.randn(700, 4096, device="cuda").bfloat16()
    w = (torch.randn(1024, 4096, device="cuda") / 64).bfloat16().T
    whole = large(x, w)
    for kernel in (small, large):
        for rows in (slice(0, 1), slice(333, 334), slice(5, 22), slice(100, 700)):
            assert torch.equal(kernel(x[rows], w), whole[rows])


def test_gelu_over_every_16_bit_input(built, torch):
    for name, dtype, rounding in (("bf16", torch.bfloat16, 2**-9), ("fp16", torch.float16, 2**-12)):
        kernel = built(f"--mainloop cute --tile 128x64x64 --dtype {name} --bias --activation gelu")
        x = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(dtype)
        x = x[x.isfinite()]
        got = kernel(x.new_zeros(1, 0), x.new_zeros(0, len(x)), bias=x)[0].double()
        exact = x.double() * torch.special.erfc(-x.double() / 2**0.5) / 2
        smallest = max(torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps, 2**-118)
        assert ((got - exact).abs() <= exact.abs() * (torch.finfo(dtype).eps / 2 + rounding) + smallest).all()


def test_another_stream(built, torch, ints):
    a, b, stream = ints(33, 77), ints(41, 77).T, torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    given = built("cute_default")(a, b, stream=stream)
    with torch.cuda.stream(stream):
        current = built("cute_default")(a, b)
    stream.synchronize()
    assert torch.equal(given, product(a, b))
    assert torch.equal(current, given)


def test_numpy_arrays_are_copied_in_and_out(built):
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32) for shape in ((2, 9, 33), (33, 21)))
    got = built("cute_ccc")(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), alpha=2.0, beta=0)
    assert got.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(got.astype(np.float32), 2 * a @ b)


def test_cupy_arrays(built):
    cupy = pytest.importorskip("cupy")
    a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in ((9, 33), (33, 21)))
    got = built("builder_rrr")(cupy.asarray(a), cupy.asarray(b))
    np.testing.assert_array_equal(got.get(), a @ b)


class Foreign:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_other_dlpack_arrays_need_out_and_stream(built, torch, ints):
    a, b, out = ints(9, 33), ints(21, 33).T, ints(9, 21)
    with pytest.raises(cutgen.Refused, match="out= and stream="):
        built("cute_default")(Foreign(a), Foreign(b))
    built("cute_default")(Foreign(a), Foreign(b), out=Foreign(out), stream=0)
    assert torch.equal(out, product(a, b))
