"""PyTorch operators for Signatures unlike a GEMM's, on a stand-in for the C library."""

import struct
from types import SimpleNamespace

import pytest

from cutgen.core.signature import Argument, Extent, Signature
from cutgen.export.shipped.schema import Operation

torch = pytest.importorskip("torch")

from torch._dynamo.backends.common import aot_autograd  # noqa: E402

from cutgen.export.shipped import runtime  # noqa: E402

M, N, K, FP8 = Extent("m"), Extent("n"), Extent("k"), torch.float8_e4m3fn
BLOCKS = Signature(
    ("m", "n", "k", "batch"),
    (
        Argument("a", "operand", "float8_e4m3fn", M, K),
        Argument("b", "weight", "float8_e4m3fn", K, N, False),
        Argument("out", "output", "float8_e4m3fn", M, Extent("n", 2)),
        Argument("a_scale", "operand", "float32", M, Extent("k", group=128)),
        Argument("b_scale", "weight", "float32", Extent("k", group=128), Extent("n", group=128), False),
        Argument("out_scale", "output", "float32", M, Extent("n", 2, 128), False),
        Argument("amax", "output", "float32", None, None, updated=True),
    ),
)
HEADS, DIM, ROWS = Extent("heads"), Extent.fixed(8), Extent("rows")
PAGED = Signature(
    ("rows", "heads", "pages", "page", "window"),
    (
        Argument("q", "operand", "bfloat16", ROWS, HEADS, inner=DIM),
        Argument("cache", "weight", "bfloat16", Extent("page"), HEADS, stack=Extent("pages"), inner=DIM),
        Argument("offsets", "index", "int32", None, Extent("rows", plus=1)),
        Argument("state", "output", "float32", ROWS, HEADS, inner=DIM, updated=True),
        Argument("scale", "input", "float32", None, None),
    ),
    batched=False,
    keywords=(("window", 0),),
)
LINEAR = Signature(
    ("m", "n", "k", "batch"),
    (
        Argument("a", "operand", "float32", M, Extent("k")),
        Argument("b", "weight", "float32", Extent("k"), Extent("n"), False),
        Argument("out", "output", "float32", M, Extent("n")),
        Argument("bias", "input", "float32", None, Extent("n")),
    ),
)
SIGNATURES = {"blocks": BLOCKS, "paged": PAGED, "linear": LINEAR}


class Recorder:
    """`calls` has the sizes and tensors that reach C, and the workspace. A call needs `needed` bytes of one."""

    def __init__(self, name):
        self.name, self.registry, self.calls, self.needed = name, torch.library.Library(name, "DEF"), [], 0

    def function(self, name, *_):
        def size(_args, into, _stream):
            into._obj.value = self.needed

        def run(args, _workspace, size, _stream):
            start = 8 * len(SIGNATURES[name].sizes)
            sizes = tuple(value for (value,) in struct.iter_unpack("q", args[:start]))
            self.calls.append((sizes, list(struct.iter_unpack("Qqqqf4x", args[start:])), size))
            return 2 * (size < self.needed)

        return size if name.endswith("size") else run


@pytest.fixture(scope="module")
def defined():
    library = Recorder("any_signature")
    operators = {n: runtime.Operator(Operation(n, "", "none", None, False, s), library) for n, s in SIGNATURES.items()}
    return SimpleNamespace(
        library=library, operators=operators, **{name: operator.call for name, operator in operators.items()}
    )


@pytest.fixture
def ops(defined, monkeypatch):
    for name in ("gpu_of", "current_device", "current_stream"):
        monkeypatch.setattr(runtime, name, lambda *_: 0)
    defined.library.calls.clear()
    return defined


def blocks(tokens=(2, 3), device="cpu"):
    shapes = [(*tokens, 300), (512, 300), (*tokens, 3), (4, 3), ()]
    return [torch.zeros(own, dtype=FP8 if i < 2 else torch.float, device=device) for i, own in enumerate(shapes)]


def paged(rows=5):
    cache = torch.zeros(7, 4, 16, 8, dtype=torch.bfloat16).transpose(1, 2)
    query = torch.zeros(rows, 4, 8, dtype=torch.bfloat16)
    return [query, cache, torch.zeros(rows + 1, dtype=torch.int32), torch.zeros(rows, 4, 8), 0.5, 9]


def test_scales_go_in_as_checkpoints_store_them_and_come_out_as_the_next_gemm_reads_them(ops):
    out, scales = ops.blocks(*(given := blocks()))
    assert (out.shape, out.dtype, scales.shape, scales.stride()) == ((2, 3, 256), FP8, (2, 3, 2), (3, 1, 6))
    ((sizes, tensors, _),) = ops.library.calls
    assert sizes == (6, 512, 300, 1)
    assert [own[0] for own in tensors] == [t.data_ptr() for t in (*given[:2], out, *given[2:4], scales, given[4])]
    assert [own[1:3] for own in tensors] == [(300, 1), (1, 300), (256, 1), (3, 1), (1, 3), (1, 6), (0, 0)]


def test_the_caller_may_supply_some_outputs(ops):
    given, out = blocks(), torch.zeros(2, 3, 512, dtype=FP8)[..., 256:]
    got, scales = ops.operators["blocks"].call_into((out, None), *given)
    ((_, tensors, _),) = ops.library.calls
    assert (got is out, scales.stride()) == (True, (3, 1, 6))
    assert [own[0] for own in tensors] == [t.data_ptr() for t in (*given[:2], out, *given[2:4], scales, given[4])]
    assert tensors[2][1:3] == (512, 1)
    with pytest.raises(ValueError, match=r"out is \(2, 3, 255\), but must be \(2, 3, 256\)"):
        ops.operators["blocks"].call_into((out[..., 1:], scales), *given)
    with pytest.raises(ValueError, match="its leading axes must flatten"):
        ops.operators["blocks"].call_into((out.new_zeros(3, 2, 256).transpose(0, 1), scales), *given)


def test_four_axes_indices_and_keywords(ops):
    given = paged()
    assert ops.paged(*given) is None
    ops.paged(*given[:-1], 11)
    (sizes, tensors, _), (other, *_) = ops.library.calls
    assert (sizes, other[-1]) == ((5, 4, 7, 16, 9), 11)
    assert [own[1:] for own in tensors] == [
        (32, 8, 0, 0),
        (8, 128, 512, 0),
        (0, 1, 0, 0),
        (32, 8, 0, 0),
        (0, 0, 0, 0.5),
    ]


@pytest.mark.parametrize(
    ("name", "index", "wrong", "complaint"),
    [
        (
            "blocks",
            3,
            torch.zeros(3, 4),
            r"b_scale is \(3, 4\), but must be \(4, 3\): \[ceil\(N/128\), ceil\(K/128\)\]",
        ),
        ("blocks", 2, torch.zeros(6, 3), r"a_scale is \(6, 3\), but must be \[\.\.\., ceil\(K/128\)\]"),
        ("blocks", 4, torch.zeros(2), r"amax is \(2,\), but must be \(\)"),
        ("paged", 2, torch.zeros(5, dtype=torch.int32), r"offsets is \(5,\), but must be \(6,\)"),
        ("paged", 3, torch.zeros(5, 4, 16)[..., ::2], "state's last axis must be contiguous"),
        ("paged", 5, -1, "window is -1"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(ops, name, index, wrong, complaint):
    given = {"blocks": blocks, "paged": paged}[name]()
    given[index] = wrong
    with pytest.raises(ValueError, match=complaint):
        getattr(ops, name)(*given)
    assert not ops.library.calls


def test_a_workspace_is_asked_for_once_and_grows(ops, monkeypatch):
    for needed in (100, 100, 300):
        monkeypatch.setattr(ops.library, "needed", needed)
        ops.paged(*paged(rows=6))
    assert [size for *_, size in ops.library.calls] == [0, 100, 100, 100, 300]


def test_one_graph_serves_every_m_and_keeps_the_update(ops):
    graphs = []

    def compiler(graph, _):
        graphs.append(graph)
        return graph

    backend = aot_autograd(fw_compiler=compiler)
    compiled = torch.compile(lambda *given: ops.blocks(*given)[1] + 1, fullgraph=True, backend=backend)
    for tokens in (2, 3, 128, 300):
        given = blocks((tokens,))
        for tensor in (given[0], given[2]):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert compiled(*given).shape == (tokens, 2)
    assert len(graphs) == 1
    assert "auto_functionalized" in graphs[0].code


def test_the_first_parts_of_a_merged_weight_and_bias_stand_for_the_whole(ops):
    x, weight, bias, call = torch.zeros(5, 16), torch.zeros(24, 16), torch.zeros(24), ops.operators["linear"]
    outs = [
        call.call_on_plain_tensors(x, weight, bias),
        call.call_on_plain_tensors(x, weight[:8], bias[:8], merged_rows=24),
        call.call_on_plain_tensors(x, weight[:8], bias[:8]),
    ]
    assert [out.shape for out in outs] == [(5, 24), (5, 24), (5, 8)]
    whole, merged, _ = ((sizes, [*tensors[:2], tensors[3]]) for sizes, tensors, _ in ops.library.calls)
    assert merged == whole
