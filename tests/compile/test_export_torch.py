"""The PyTorch package, without a GPU: installing it, its checks, tracing, and the C arguments that it makes."""

import struct
import sys
import typing

import pytest

from cutgen import export
from tests.exports import import_from, named, sh

torch = pytest.importorskip("torch")

KERNELS = {"gated": "cute_decode_swiglu", "every": "cute_every_input", "columns": "cute_decode_crc"}


@pytest.fixture(scope="module")
def folder(built, tmp_path_factory):
    kernels = [named(built(flags), name) for name, flags in KERNELS.items()]
    return export.to_torch(kernels, "dry_ops", tmp_path_factory.mktemp("package"), verify=False).folder


@pytest.fixture(scope="module")
def ops(folder):
    return import_from(folder, "dry_ops")


def empty(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.empty(shape, dtype=dtype, device=device)


def test_it_installs_and_needs_no_cutgen(folder, tmp_path):
    pytest.importorskip("setuptools")
    sh(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", tmp_path, folder)
    script = """import sys; sys.modules['cutgen'] = None
import dry_ops, torch
print(dry_ops.gated(*(torch.empty(rows, 8, dtype=torch.bfloat16, device='meta') for rows in (3, 10))).shape)"""
    assert "torch.Size([3, 5])" in sh(sys.executable, "-c", script, cwd=tmp_path)
    assert (tmp_path / "dry_ops/evidence.json").is_file()
    assert (tmp_path / "dry_ops/py.typed").is_file()
    assert "linux" in next(tmp_path.glob("*.dist-info/WHEEL")).read_text()


@pytest.mark.parametrize(
    ("x", "weight", "error", "complaint"),
    [
        (empty(4, 8), empty(8, 6), ValueError, r"\[N, K\], as a Linear stores"),
        (empty(4, 8), empty(2, 6, 8), ValueError, r"\[N, K\]"),
        (empty(4, 8, dtype=torch.half), empty(6, 8), TypeError, "x is torch.float16, but must be torch.bfloat16"),
        (empty(4, 8), empty(6, 8), ValueError, "are on cpu, but must all be on one GPU"),
    ],
)
def test_refusals(ops, x, weight, error, complaint):
    with pytest.raises(error, match=complaint):
        ops.gated(x, weight)


def test_one_graph_serves_every_m(ops):
    graphs = []

    def layer(x, weight, bias, row):
        hidden = ops.gated(x, weight)
        return ops.every(hidden, weight[:8, :32], alpha=2.0, beta=0.0, bias=bias, row=row, residual=hidden[..., :8])

    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for tokens in (2, 3, 17, 999):
        x, row = empty(2, tokens, 48, device="meta"), empty(2, tokens, dtype=torch.float, device="meta")
        for tensor in (x, row):
            torch._dynamo.mark_dynamic(tensor, 1)
        assert compiled(x, empty(64, 48, device="meta"), empty(8, device="meta"), row).shape == (2, tokens, 8)
    assert len(graphs) == 1


@pytest.fixture
def calls(ops, monkeypatch):
    """The sizes, and each tensor's address, strides and value, that reach C."""
    seen = []

    def record(args, *_):
        seen.append((struct.unpack("4q", args[:32]), list(struct.iter_unpack("Qqqqf4x", args[32:]))))

    for name, value in {"gpu_of": 0, "current_device": 0, "current_stream": 0}.items():
        monkeypatch.setattr(ops.runtime, name, lambda *_, value=value: value)
    for operator in ops._library.operators.values():
        for own in (operator, operator._into):
            monkeypatch.setattr(own, "_run", record)
            monkeypatch.setattr(own, "_forms", {})
    return seen


def test_leading_axes_become_rows_and_views_are_not_copied(ops, calls):
    x, weight = empty(2, 3, 40)[..., 8:24], empty(12, 16)
    out = ops.gated(x, weight)
    assert (out.shape, out.is_contiguous()) == ((2, 3, 6), True)
    expected = [(x.data_ptr(), 40, 1, 0, 0), (weight.data_ptr(), 1, 16, 0, 0), (out.data_ptr(), 6, 1, 0, 0)]
    assert calls == [((6, 12, 16, 1), expected)]


@pytest.mark.parametrize(
    "x",
    [empty(3, 2, 16).transpose(0, 1), empty(16, 6).T, empty(6, 32)[:, ::2], empty(16), empty(0, 16), empty(2, 0, 16)],
)
def test_any_x_reaches_c_in_the_kernels_order(ops, calls, x):
    assert ops.gated(x, empty(12, 16)).shape == (*x.shape[:-1], 6)
    residual = empty(*x.shape[:-1], 12, dtype=torch.float)
    assert ops.columns(x.half(), empty(16, 12, dtype=torch.half).T, residual=residual).shape == residual.shape
    ((m, *_), (by_rows, *_)), (_, (by_columns, weight, out, _)) = calls
    assert (m, by_rows[2], weight[1:3], out[1:3]) == (x.numel() // 16, 1, (12, 1), (1, m))
    assert by_columns[1] == 1 or m <= 1


def test_out_reaches_c_and_the_functions_are_typed(ops, calls):
    out = empty(2, 3, 8)[..., :6]
    assert ops.gated(empty(2, 3, 16), empty(12, 16), out=out) is out
    assert calls[0][1][2] == (out.data_ptr(), 8, 1, 0, 0)
    hints = typing.get_type_hints(ops.every)
    assert (hints["alpha"], hints["out"], hints["return"]) == (float | torch.Tensor, torch.Tensor | None, torch.Tensor)


def test_inputs_keep_their_order_and_scalars_go_by_value_or_address(ops, calls):
    given = {"row": empty(5, 1, dtype=torch.float), "bias": empty(8), "residual": empty(5, 8)}
    alpha = torch.ones(())
    ops.every(empty(5, 16), empty(8, 16), alpha=1e300, beta=0, **given)
    ops.every(empty(5, 16), empty(8, 16), alpha=alpha, beta=0.5, c=given["residual"], **given)
    row, bias, residual = (tensor.data_ptr() for tensor in given.values())
    first, second = (tensors[3:] for _, tensors in calls)
    assert [tensor[0] for tensor in first] == [0, row, bias, 0, 0, residual]
    assert (first[0][4], first[1][1], first[2][1:3]) == (float("inf"), 1, (0, 1))
    assert (second[0][0], bool(second[3][0]), second[4][0]) == (alpha.data_ptr(), True, residual)
    with pytest.raises(ValueError, match=r"row is \(8,\), but must be \(5,\)"):
        ops.every(empty(5, 16), empty(8, 16), alpha=1, beta=0, **given | {"row": empty(8, dtype=torch.float)})


def test_inputs_may_take_the_functions_own_names(built, tmp_path):
    kernel = built("--mainloop cute --swap on --epilogue 'acc * weight + float' --input weight:n --input float:scalar")
    ops = import_from(export.to_torch(kernel, "odd_names", tmp_path, verify=False).folder, "odd_names")
    x, scale = empty(4, 8, device="meta"), empty(4, dtype=torch.float, device="meta")
    assert ops.run(x, x, weight=scale, float=1.0).shape == (4, 4)
