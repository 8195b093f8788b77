"""The norm kernel against the reference, and as PyTorch's users call it."""

import random

import pytest

from cutgen.families.base import Case
from cutgen.families.norm.compute import rows_of
from cutgen.gpu.kernel import LoadedKernel, find_device
from cutgen.gpu.samples import Sample
from cutgen.gpu.verify import run_sample, verify
from cutgen.gpu.worker import progress
from tests.norms import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_verifies(built, worker, name):
    kernel = built(KERNELS[name]).with_options(shape=(100_000, 392))
    result = worker.call(verify, kernel.artifact)
    assert result.cases > 15
    assert result.elements > 200_000


def run_random_widths(artifact):
    rng, elements, device = random.Random(artifact.key), 0, find_device(artifact)
    with device.current():
        kernel = LoadedKernel(artifact, device)
        for seed in range(24):
            n = int(2 ** rng.uniform(0, 13)) * rng.choice([1, 8])
            problem = rows_of(rng.randint(1, max(30_000 // n, 2)), n, rng.choice([1, 1, 3]))
            sample = Sample(artifact.recipe.spec, Case(problem, placement=rng.choice(["packed", "unaligned"])), seed)
            progress(str(sample))
            elements += sample.judge(run_sample(kernel, sample)).elements
    return elements


@pytest.mark.parametrize("name", ["rms_row", "layer_row", "quantise_groups", "ampere"])
def test_random_widths(built, worker, name):
    assert worker.call(run_random_widths, built(KERNELS[name]).artifact) > 100_000


@pytest.fixture
def randn(torch):
    return lambda *shape: torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def test_heads_of_a_fused_projection_in_place(built, torch, randn):
    qkv, weight = randn(70_000, 6 * 128), randn(128)
    before = qkv.clone()
    q = qkv[:, :512].unflatten(1, (4, 128))
    expected = torch.nn.functional.rms_norm(q.float(), (128,), weight.float(), 1e-6)
    built(KERNELS["rms"])(q, out=q, norm_weight=weight, eps=1e-6)
    torch.testing.assert_close(q.float(), expected, rtol=2**-7, atol=0)
    assert torch.equal(qkv[:, 512:], before[:, 512:])


def test_the_output_feeds_scaled_mm(built, torch, randn):
    x, residual, weight, b = randn(16, 1024), randn(16, 1024), randn(1024), randn(64, 1024).to(torch.float8_e4m3fn)
    total = x + residual
    kernel = built(KERNELS["rms_row"])
    out, scale, _ = kernel(x, residual=residual, residual_out=residual, norm_weight=weight, eps=1e-5)
    assert torch.equal(residual, total)
    got = torch._scaled_mm(out, b.T, scale, torch.ones(1, 64, device="cuda"), out_dtype=torch.bfloat16)
    expected = torch.nn.functional.rms_norm(total.float(), (1024,), weight.float(), 1e-5) @ b.float().T
    assert (got - expected).norm() < 0.04 * expected.norm()


def test_a_rows_bits_depend_on_neither_the_batch_nor_the_address(built, torch, randn):
    kernel, weight = built(KERNELS["gemma_groups"]), randn(2048)
    x = randn(600, 2049)[:, 1:]
    whole = kernel(x, residual=x, norm_weight=weight, eps=1e-6)
    one = x[333:334].clone()
    for together, alone in zip(whole, kernel(one, residual=one, norm_weight=weight, eps=1e-6), strict=True):
        assert torch.equal(together[333:334].float(), alone.float())


def test_each_launch_of_a_dependent_chain_sees_the_one_before(built, torch, randn):
    """Each output is the next launch's rows and weight."""
    start = randn(16, 4096)

    def chain(kernel):
        results, graph = [start], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(3):
                last = results[-1]
                results.append(kernel(last, out=torch.empty_like(last), norm_weight=last[15], eps=1e-6))
        for result in results[1:]:
            result.fill_(float("nan"))
        graph.replay()
        return results[-1].clone()

    kernel = built(KERNELS["rms"])
    assert torch.equal(chain(kernel), chain(kernel.with_options(pdl=False)))


def test_rows_more_than_4_gib_apart(built, torch, randn):
    x, weight = torch.empty(2, 2**31 + 64, device="cuda", dtype=torch.bfloat16)[:, :1024].normal_(), randn(1024)
    kernel = built(KERNELS["rms"])
    assert torch.equal(kernel(x, norm_weight=weight, eps=0), kernel(x.contiguous(), norm_weight=weight, eps=0))
