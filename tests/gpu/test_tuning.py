"""Sweeps and tunes on a real GPU."""

import pytest

import cutgen
from cutgen import export
from cutgen.tune.executors import LocalCompilers
from tests.configs import LLAMA, write_model
from tests.exports import import_from
from tests.gpu.broken import FAULT, HANG, NOTHING, with_main

pytestmark = pytest.mark.unsanitized

SPLIT_K = ("--mainloop", "cute", "--swap", "on", "--cluster", "1x1", "--schedule", "cooperative")
SWEEP = ("sweep", "--shape", "16x2048x2048", *SPLIT_K, "--tile", "64x16x128", "-o", "out")


def test_kernels_that_fault_hang_or_are_wrong_cost_one_trial_each(cli, monkeypatch):
    planted, build = {3: FAULT, 4: HANG, 5: NOTHING}, LocalCompilers.build

    def build_broken(self, recipe):
        artifact, body = build(self, recipe), planted.get(recipe.config.stages)
        return with_main(artifact, body) if body else artifact

    monkeypatch.setattr(LocalCompilers, "build", build_broken)
    monkeypatch.setenv("CUTGEN_TIMEOUT", "8")
    status, result = cli(*SWEEP, "--stages", "3-6", "--split-k", "1,2", "--no-baseline", "--json")
    assert status == 0, result
    failures = sorted((trial["options"]["stages"], trial["failure"]) for trial in result["failures"])
    assert failures == [("3", "KernelFailed"), ("4", "KernelHung"), ("5", "WrongResult")]
    assert cutgen.load("out/16x2048x2048").config.stages == 6


def test_a_dask_cluster_compiles_and_times(cli):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
        status, result = cli(*SWEEP, "--top", "3", "--no-baseline", "--scheduler", cluster.scheduler_address, "--json")
    assert (status, result.get("trials"), result.get("failures")) == (0, 3, []), result


def test_a_tuned_model_is_right_at_every_m(cli, torch):
    layers = ("--layer", "down_proj", "--layer", "gate_up_proj")
    status, result = cli("tune", write_model(LLAMA), *layers, "--m", "1,48", "--top", "2", "-o", "out", "--json")
    assert status == 0, result
    assert all(point["baseline"].startswith("cuBLAS") for point in result["points"]), result["summary"]
    up, down = cutgen.load("out").values()
    first, second = (torch.randn(layer.n, layer.k, device="cuda").mul(layer.k**-0.5).bfloat16() for layer in (up, down))
    torch.cuda.synchronize()  # B is constant
    for m in (0, 1, 9, 33, 48, 49, 700):
        x = torch.randn(m, up.k, device="cuda").bfloat16()
        hidden = up(x, first.T)
        gate, linear = (x.double() @ first.double().T).chunk(2, -1)
        torch.testing.assert_close(hidden, (torch.nn.functional.silu(gate) * linear).bfloat16(), atol=1e-3, rtol=2**-7)
        expected = (hidden.double() @ second.double().T + x).bfloat16()
        torch.testing.assert_close(down(hidden, second.T, residual=x), expected, atol=1e-3, rtol=2**-7)


def test_a_batch_invariant_layer_gives_a_row_the_same_bits_from_every_kernel(cli, torch):
    flags = ("--layer", "qkv_proj", "--batch-invariant", "--m", "1,256", "--top", "1", "--no-baseline", "-o", "out")
    status, result = cli("tune", write_model(LLAMA), *flags, "--json")
    assert (status, result.get("failures")) == (0, []), result
    layer = cutgen.load("out")["qkv_proj"]
    assert layer.kernel_for(1).config != layer.kernel_for(256).config
    x, weight = (torch.randn(rows, layer.k, device="cuda").bfloat16() for rows in (300, layer.n))
    torch.cuda.synchronize()
    whole = layer(x, weight.T)
    for m in (1, 7, 30, 100, 200):
        assert torch.equal(layer(x[-m:], weight.T), whole[-m:])


def tuned_package(cli, config, name, *layers):
    flags = [word for layer in layers for word in ("--layer", layer)]
    status, result = cli(
        "tune", write_model(config), *flags, "--m", "8", "--top", "1", "--no-baseline", "-o", "out", "--json"
    )
    assert (status, result.get("failures")) == (0, []), result
    return import_from(export.to_torch("out", name, name, verify=False).folder.absolute(), name)


def relative_error(got, wanted):
    return ((got.double() - wanted).norm() / wanted.norm()).item()


def test_a_tuned_fp8_mlp_passes_fp8_between_its_layers(cli, torch):
    from cutgen.pytorch.simulation import quantise

    config = LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    ops = tuned_package(cli, config, "tuned_fp8", "gate_up_proj", "down_proj")
    sizes = (10240, 2048), (2048, 5120)
    up, down = (quantise(torch.randn(n, k, device="cuda") * k**-0.5, "e4m3", (128, 128)) for n, k in sizes)
    torch.cuda.synchronize()
    for m in (1, 8, 300):
        x, skip = (
            quantise(torch.randn(m, 2048, device="cuda"), "e4m3", (1, 128)),
            torch.zeros(m, 2048).bfloat16().cuda(),
        )
        hidden, scale = ops.gate_up_proj(x.codes, up.codes, a_scale=x.scales, b_scale=up.scales)
        got = ops.down_proj(hidden, down.codes, a_scale=scale, b_scale=down.scales, residual=skip)
        gate, linear = (x.real().double() @ up.real().double().T).chunk(2, -1)
        between = quantise(torch.nn.functional.silu(gate) * linear, "e4m3", (1, 128)).real()
        assert relative_error(got, between.double() @ down.real().double().T) < 0.01


def test_tuned_experts_run_a_whole_layer(cli, torch):
    config = LLAMA | {"model_type": "qwen3_moe", "num_experts": 16, "moe_intermediate_size": 256}
    ops = tuned_package(cli, config, "tuned_experts", "experts")
    up, down = (torch.randn(16, n, k, device="cuda").mul(k**-0.5).bfloat16() for n, k in ((512, 2048), (2048, 256)))
    torch.cuda.synchronize()
    for m in (1, 8, 100):
        x, (weights, ids) = torch.randn(m, 2048, device="cuda").bfloat16(), torch.rand(m, 16, device="cuda").topk(8)
        gate, linear = torch.einsum("mk,enk->emn", x.double(), up.double()).chunk(2, -1)
        each = (torch.nn.functional.silu(gate) * linear) @ down.double().mT
        wanted = (each[ids, torch.arange(m)[:, None]] * weights[..., None]).sum(1)
        assert relative_error(ops.experts(x, up, down, ids.int(), weights), wanted) < 0.01
