"""Exported libraries on a GPU: from C, from PyTorch, and the examples."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cutgen
from cutgen import export
from tests.exports import EXAMPLES, import_from, named, sh, write_tuned
from tests.gpu.broken import NOTHING, with_main

N, K = 512, 1024


@pytest.fixture(scope="module")
def tuned(built, tmp_path_factory):
    gated = {1: built("cute_decode_swiglu"), 17: built("cute_swiglu")}
    return write_tuned(tmp_path_factory.mktemp("tuned"), {"gated": (N, K, gated)})


@pytest.fixture(scope="module")
def ops(torch, built, tuned, tmp_path_factory):
    kernels = {"plain": "cute_decode", "every": "cute_every_input", "columns": "cute_decode_crc"}
    sources = [tuned, *(named(built(flags), name) for name, flags in kernels.items())]
    sources.append(named(built("builder_stream_k"), "stream_k"))
    return import_from(
        export.to_torch(sources, "gpu_ops", tmp_path_factory.mktemp("ops"), verify=False).folder, "gpu_ops"
    )


@pytest.fixture
def randn(torch):
    def make(*shape, dtype=torch.bfloat16):
        made = (torch.randn(shape, device="cuda") * (K**-0.5 if shape == (N, K) else 1)).to(dtype)
        torch.cuda.synchronize()  # some kernels take B to be constant
        return made

    return make


def close(torch, got, wanted):
    torch.testing.assert_close(got, wanted.to(got.dtype), atol=1e-3, rtol=2**-7)


def gated(torch, x, weight):
    gate, up = (x.double() @ weight.double().T).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def test_every_m_gives_the_bits_of_the_kernel_that_was_verified(torch, ops, tuned, randn):
    weight, layer = randn(N, K), cutgen.load(tuned)["gated"]
    for shape in ((0, K), (1, K), (2, 8, K), (17, K), (3, 100, K)):
        got = ops.gated(x := randn(*shape), weight)
        close(torch, got, gated(torch, x, weight))
        assert torch.equal(got, layer(x, weight.T))


def test_views_odd_sizes_and_empty_sums(torch, ops, randn):
    for x, weight in (
        (randn(5, 2, K).transpose(0, 1), randn(N, K)),
        (randn(7, K + 1)[:, 1:], randn(N, K)),
        (randn(1, K).expand(9, K), randn(N, K)),
        (randn(3, 35), randn(21, 35)),
        (randn(3, 0), randn(8, 0)),
    ):
        close(torch, ops.plain(x, weight), x.double() @ weight.double().T)
    x, weight, skip = randn(2, 9, K, dtype=torch.half), randn(N, K, dtype=torch.half), randn(2, 9, N, dtype=torch.float)
    close(torch, ops.columns(x, weight.T.contiguous().T, residual=skip), x.double() @ weight.double().T + skip)
    with pytest.raises(ValueError, match="--layout ccc"):
        ops.columns(x, weight, residual=skip)


def test_a_builder_kernel_with_a_workspace(torch, ops, randn):
    x, weight, c = randn(300, K), randn(N, K), randn(300, N)
    for _ in range(2):
        close(
            torch,
            ops.stream_k(x, weight, alpha=0.5, beta=2.0, c=c),
            x.double() @ weight.double().T / 2 + 2 * c.double(),
        )


@pytest.mark.unsanitized
def test_opcheck(torch, ops, randn):
    x, weight, scalar = randn(2, 9, K), torch.nn.Parameter(randn(N, K)), torch.ones((), device="cuda")
    row, bias, skip = randn(2, 9, dtype=torch.float), randn(N), randn(2, 9, N)
    half = x.half(), weight.detach().half().T.contiguous().T, skip.float()
    for operator, given in (
        (torch.ops.gpu_ops.gated.default, (x, weight)),
        (torch.ops.gpu_ops.every.default, (x, weight, 0.5, row, bias, 0.0, None, skip)),
        (torch.ops.gpu_ops.every.tensors, (x, weight, scalar, row, bias, scalar, skip, skip)),
        (torch.ops.gpu_ops.columns.default, half),
    ):
        assert set(torch.library.opcheck(operator, given).values()) == {"SUCCESS"}


@pytest.mark.unsanitized
def test_it_compiles_whole_and_once(torch, ops, randn):
    weight = randn(N, K)
    compiled = torch.compile(lambda x: ops.gated(x * 2, weight).float() + 1, fullgraph=True)
    torch._dynamo.mark_dynamic(x := randn(2, 5, K), 1)
    compiled(x)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (2, 8, 9, 700):
            x = randn(2, tokens, K)
            assert torch.equal(compiled(x), ops.gated(x * 2, weight).float() + 1)


def test_a_graph_may_hold_the_first_call_and_sees_new_inputs(torch, built, randn, tmp_path):
    fresh = import_from(export.to_torch(built("cute_every_input"), "fresh", tmp_path, verify=False).folder, "fresh")
    x, weight, alpha = randn(40, K + 1)[:, 1:], randn(N, K), torch.ones((), device="cuda")
    given = {"row": randn(40, dtype=torch.float), "bias": randn(N), "residual": randn(40, N)}
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = fresh.run(x, weight, alpha=alpha, beta=0.0, c=given["residual"], **given)
    for value in (0.5, -2.0):
        x.normal_(), alpha.fill_(value)
        graph.replay()
        sums = value * (x.double() @ weight.double().T) * given["row"][:, None] + given["bias"]
        close(torch, got, torch.nn.functional.gelu(sums) + given["residual"])


def test_threads_and_streams(torch, ops, randn):
    weight, inputs = randn(N, K), [randn(m, K) for m in (1, 5, 16, 17, 64, 300)]
    wanted = [ops.gated(x, weight) for x in inputs]
    torch.cuda.synchronize()

    def work(index):
        # The first thread keeps the default stream, and has no CUDA context when it first calls.
        with torch.cuda.stream(torch.cuda.Stream() if index else None):
            return all(torch.equal(got, wanted[index]) for got in [ops.gated(inputs[index], weight) for _ in range(50)])

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(work, range(len(inputs))))


@pytest.mark.unsanitized
def test_an_export_verifies_what_is_untried_and_its_example_runs(built, tmp_path):
    kernel = cutgen.load(built("cute_decode").save(tmp_path / "kernel"))
    assert export.to_c(kernel, "net", tmp_path / "net").evidence["verified"]
    sh("gcc", "-Iinclude", "example/main.c", "lib/libnet.a", "-ldl", "-lpthread", "-o", "main", cwd=tmp_path / "net")
    assert sh(tmp_path / "net/main") == "net_run ran at 16x1024x1024.\n"
    with pytest.raises(cutgen.WrongResult):
        export.to_c(cutgen.Kernel(with_main(kernel.artifact, NOTHING)), "net", tmp_path / "wrong")
    assert not (tmp_path / "wrong").exists()


@pytest.mark.unsanitized
def test_an_earlier_chips_kernel_runs_from_its_ptx_and_the_evidence_says_so(torch, built, randn, tmp_path):
    done = export.to_torch(built("mma_decode").with_options(split_k=2), "ampere_ops", tmp_path)
    assert "Compiled, not run on this chip: what ran was sm_80 PTX" in done.evidence["summary"][0]
    x, weight, skip = randn(9, K), randn(N, K), randn(9, N)
    got = import_from(tmp_path, "ampere_ops").run(x, weight, residual=skip)
    close(torch, got, x.double() @ weight.double().T + skip)


@pytest.mark.unsanitized
def test_what_build_measured_becomes_evidence(cli, device):
    assert cli("build", "--shape", "16x2048x1024", "--no-baseline", "-o", "kernel")[0] == 0
    status, result = cli("export", "kernel", "--no-run", "--json")
    assert (status, result["verified"], result["timed"]) == (0, True, True)
    assert device.name in result["summary"][0]


@pytest.mark.unsanitized
def test_the_custom_epilogue_example():
    assert "all 262144 values agree" in sh(sys.executable, EXAMPLES / "custom_epilogue.py")
