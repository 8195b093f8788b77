"""Attention against the float64 reference and against PyTorch, and as an engine calls it."""

import itertools

import numpy as np
import pytest

from cutgen.core.errors import Refused
from cutgen.core.spec import Launch
from cutgen.families.attention.problems import problem_for
from cutgen.families.attention.testing import LONG_CONTEXT, ragged
from cutgen.gpu.device import Buffer, synchronize
from cutgen.gpu.kernel import LoadedKernel, find_device
from cutgen.gpu.samples import Sample
from cutgen.gpu.verify import run_sample, verify
from tests.attention_kernels import KERNELS

SCALE = 0.11


@pytest.mark.parametrize("name", KERNELS)
def test_verifies(built, worker, name):
    kernel = built(KERNELS[name])
    lengths = [(300, LONG_CONTEXT)] if name == "prefill" else [(300, 2500)] * 3
    result = worker.call(verify, kernel.artifact, problem_for(kernel.spec, lengths, 6, 2))
    assert result.cases > 15
    assert result.cosine > (0.9999 if kernel.spec.out_dtype == kernel.spec.dtype else 0.99)


def run_forced_splits(artifact):
    spec, device = artifact.recipe.spec, find_device(artifact)
    sample = Sample(spec, ragged(spec, [(1, 20_000), (70, 900), (2, 0), (300, 300)], (4, 2)))
    with device.current():
        kernel = LoadedKernel(artifact, device)
        return [sample.judge(run_sample(kernel, sample, Launch(split_k=n))).elements for n in (1, 2, 7, 128)]


@pytest.mark.parametrize(("name", "each"), [("decode", 128), ("chunks", 129), ("scaled", 129), ("latent", 513)])
def test_any_number_of_splits(built, worker, name, each):
    assert worker.call(run_forced_splits, built(KERNELS[name]).artifact) == [373 * 4 * each] * 4


def run_with_wild_indices(artifact, rounds):
    """The result means nothing, but only the outputs may change. Returns how many runs ended."""
    spec, device, rng = artifact.recipe.spec, find_device(artifact), np.random.default_rng(0)
    with device.current():
        kernel = LoadedKernel(artifact, device)
        for seed in range(rounds):
            sample = Sample(spec, ragged(spec, [(40, 1500)] * 6, (4, 2), 16 if seed % 3 else 1), seed)
            for argument in (a for a in sample.signature.arguments if a.role == "index"):
                view = sample.view(argument.name)
                view[...] = rng.integers(-(2**31), 2**31, view.shape) >> rng.integers(0, 28, view.shape)
            with Buffer(sample.memory.size) as memory:
                memory.upload(sample.memory)
                tensors, launch = (
                    sample.tensors(memory.address),
                    Launch(split_k=3 if seed % 2 and 3 in artifact.supports["split_k"] else None),
                )
                with Buffer(kernel.plan(sample.case.problem, tensors, launch=launch).workspace_bytes) as workspace:
                    plan = kernel.plan(sample.case.problem, tensors, (workspace.address, workspace.size), launch)
                    kernel.bind(plan, workspace.address, 0).run()
                    synchronize()
                after = memory.download()
            for output in sample.signature.outputs:
                sample.view(output.name, after)[...] = sample.view(output.name)
            assert np.array_equal(after, sample.memory)
    return rounds


@pytest.mark.parametrize("name", ["prefill", "decode", "latent"])
def test_wild_indices_touch_nothing_else(built, worker, name):
    assert worker.call(run_with_wild_indices, built(KERNELS[name]).artifact, 6) == 6


def offsets(torch, lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")


def randn(torch, *shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def sdpa(torch, q, k, v):
    """One sequence, as [token, head, dim]."""
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device="cuda").tril(len(k) - len(q))
    q, k, v = (x.float().transpose(0, 1)[None] for x in (q, k, v))
    found = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=SCALE, enable_gqa=True)
    return found[0].transpose(0, 1)


def assert_close(torch, got, wanted):
    assert (got.float() - wanted).norm() < 0.005 * wanted.norm()


def test_slices_of_a_fused_projection_match_pytorch(built, torch):
    lengths = [1, 700, 0, 129]
    q, k, v = randn(torch, sum(lengths), 12, 128).split([8, 2, 2], 1)
    starts = offsets(torch, lengths)
    out = built(KERNELS["prefill"])(q, k, v, starts, starts, scale=SCALE)
    for got, *own in zip(*(x.split(lengths) for x in (out, q, k, v)), strict=True):
        if len(got):
            assert_close(torch, got, sdpa(torch, *own))


def test_rows_past_the_last_offset_are_zeros(built, torch):
    q, starts = randn(torch, 64, 2, 128), offsets(torch, [5, 9])
    torch.full_like(q, torch.nan)  # the allocator hands its memory to the output
    out = built(KERNELS["prefill"])(q, q, q, starts, starts, scale=SCALE)
    assert out[:14].isfinite().all() and not out[14:].any()


def test_a_captured_graph_stays_right_as_sequences_grow(built, torch):
    kernel, max_pages = built(KERNELS["decode"]), 2048
    k, v = randn(torch, 3 * max_pages, 2, 2, 16, 128).transpose(2, 3).unbind(1)  # heads before tokens, K beside V
    table = torch.randperm(3 * max_pages, dtype=torch.int32, device="cuda").view(3, max_pages)
    q, starts, lengths = randn(torch, 6, 8, 128), offsets(torch, [1, 4, 1]), offsets(torch, [4, 4])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernel(q, k, v, starts, lengths, table, scale=SCALE)
    for grown in ([1, 4, 16], [2, 130, 17], [5000, 131, 900], [32768, 20001, 901]):
        lengths.copy_(torch.tensor(grown))
        graph.replay()
        for pages, length, got, own in zip(table, grown, out.split([1, 4, 1]), q.split([1, 4, 1]), strict=True):
            assert_close(torch, got, sdpa(torch, own, *(x[pages].flatten(0, 1)[:length] for x in (k, v))))


def test_a_batch_invariant_row_has_the_same_bits_in_prefill_and_in_decode(built, torch):
    kernel, sinks = built(KERNELS["sinks"]), torch.randn(8, device="cuda")
    q, k, v = randn(torch, 1000, 8, 64), randn(torch, 63, 16, 1, 64), randn(torch, 63, 16, 1, 64)
    table = torch.arange(63, dtype=torch.int32, device="cuda")[None]

    def run(first, end):
        starts = offsets(torch, [end - first])
        return kernel(q[first:end], k, v, starts, offsets(torch, [end])[1:], table, scale=SCALE, sinks=sinks)

    whole = run(0, 1000)
    for first, end in ((999, 1000), (500, 503), (77, 640)):
        assert all(torch.equal(part, full[first:end]) for part, full in zip(run(first, end), whole, strict=True))


def test_a_call_with_the_wrong_arrays_is_refused(built, torch):
    kernel, q, starts = built(KERNELS["prefill"]), randn(torch, 4, 2, 128), offsets(torch, [4])
    for arguments, message in (
        ((q[..., :64], q, q, starts, starts), "q has shape"),
        ((q, q, q[:3], starts, starts), "v has shape"),
        ((q, q, q, starts.long(), starts), "int64"),
    ):
        with pytest.raises(Refused, match=message):
            kernel(*arguments, scale=SCALE)


def test_a_bf16_query_of_any_size_meets_an_fp8_cache(built, torch):
    """The 16-row tile multiplies in fp16, whose range is far narrower."""
    k, v = torch.randn(2, 8, 16, 1, 128, device="cuda").to(torch.float8_e4m3fn)
    q = torch.randn(1, 4, 128, device="cuda").bfloat16()
    routes = [torch.tensor(x, dtype=torch.int32, device="cuda") for x in ([0, 1], [128], [[*range(8)]])]
    first, *others = (
        built(KERNELS["e4m3"])(q * 2.0**power, k, v, *routes, scale=2.0 ** (-3 - power), k_scale=1, v_scale=1)
        for power in (0, 80, -80)
    )
    assert first.abs().max() > 0.1 and all(torch.equal(first, other) for other in others)
