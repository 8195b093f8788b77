"""Exported operators that are not plain GEMMs give their kernels' bits: eagerly, compiled, and in a graph."""

import pytest

from cutgen import export, fp4, int4
from cutgen.sparse import compress, prune
from tests.exports import UNUSUAL, build_example, import_from, named, sh


@pytest.fixture(scope="module")
def ops(torch, built, tmp_path_factory):
    kernels = [named(built(flags), name) for name, flags in UNUSUAL.items()]
    return import_from(
        export.to_torch(kernels, "any_ops", tmp_path_factory.mktemp("ops"), verify=False).folder, "any_ops"
    )


def randn(torch, *shape, dtype=None):
    return torch.randn(shape, device="cuda").to(dtype or torch.bfloat16)


def norm(torch, operator, kernel):
    x, skip, weight = randn(torch, 2, 9, 576), randn(torch, 2, 9, 576), randn(torch, 576)
    return (
        x,
        lambda x: operator(x, residual=skip, norm_weight=weight, eps=1e-5),
        lambda x: kernel(x.flatten(0, 1), residual=skip.flatten(0, 1), norm_weight=weight, eps=1e-5),
    )


def blocks(torch, operator, kernel):
    x, weight = (randn(torch, *shape, 576, dtype=torch.float8_e4m3fn) for shape in ((2, 9), (512,)))
    a_scale, b_scale = (torch.rand(shape, device="cuda") for shape in ((2, 9, 5), (4, 5)))

    def ours(x):
        amax = torch.zeros((), device="cuda")
        return *operator(x, weight, a_scale=a_scale, b_scale=b_scale, amax=amax), amax

    scales = {"a_scale": a_scale.flatten(0, 1), "b_scale": b_scale.T}
    return x, ours, lambda x: kernel(x.flatten(0, 1), weight.T, amax=torch.zeros((), device="cuda"), **scales)


def rows(torch, operator, kernel):
    x, weight = ((randn(torch, *shape, 576) * 9).char() for shape in ((2, 9), (512,)))
    a_scale, b_scale = (torch.rand(shape, device="cuda") for shape in ((2, 9, 1), (512, 1)))
    zeros = {"a_zero": 3, "b_sums": weight.sum(1, dtype=torch.int32)}
    return (
        x,
        lambda x: operator(x, weight, a_scale=a_scale, b_scale=b_scale, **zeros),
        lambda x: kernel(x.flatten(0, 1), weight.T, a_scale=a_scale.flatten(), b_scale=b_scale.flatten(), **zeros),
    )


def experts(torch, operator, kernel):
    x, up, down = (randn(torch, *own, dtype=torch.float8_e4m3fn) for own in ((2, 9, 384), (8, 512, 384), (8, 384, 256)))
    shapes = {"a_scale": (2, 9, 3), "topk_weights": (2, 9, 2), "b_scale": (8, 4, 3), "b_down_scale": (8, 3, 2)}
    given = {name: torch.rand(shape, device="cuda") / 8 for name, shape in shapes.items()}
    given |= {"b_down": down, "topk_ids": torch.rand(2, 9, 8, device="cuda").topk(2).indices.int()}
    turned = {name: value.mT if name.startswith("b_") else value.flatten(0, 1) for name, value in given.items()}
    return x, lambda x: operator(x, up, **given), lambda x: kernel(x.flatten(0, 1), up.mT, **turned)


def packed(torch, operator, kernel):
    weight = int4.quantise(randn(torch, 200, 576), 64, zero_point=True)
    arguments = weight.arguments
    return randn(torch, 2, 9, 576), lambda x: operator(x, **arguments), lambda x: kernel(x.flatten(0, 1), weight)


def fp4_experts(torch, operator, kernel):
    up, down = (fp4.quantise(randn(torch, 8, *shape), "nvfp4") for shape in ((160, 208), (208, 80)))
    shares, ids = torch.rand(2, 9, 8, device="cuda").topk(2)
    ids, biases = ids.int(), {"bias": randn(torch, 8, 160), "down_bias": randn(torch, 8, 208)}
    arguments = up.arguments | down.down_arguments | biases
    return (
        randn(torch, 2, 9, 208),
        lambda x: operator(x, topk_ids=ids, topk_weights=shares, **arguments),
        lambda x: kernel(x.flatten(0, 1), up, down, ids.flatten(0, 1), shares.flatten(0, 1), **biases),
    )


def sparse(torch, operator, kernel):
    weight, bias = compress(prune(randn(torch, 200, 576))), randn(torch, 200)
    arguments = weight.arguments
    return (
        randn(torch, 2, 9, 576),
        lambda x: operator(x, bias=bias, **arguments),
        lambda x: kernel(x.flatten(0, 1), weight, bias=bias),
    )


def paged(torch, operator, kernel):
    offsets, lengths = torch.tensor([0, 1, 3]), torch.tensor([1000, 37])
    indices = [own.int().cuda() for own in (offsets, lengths, torch.randperm(128).view(2, 64))]
    rest = randn(torch, 128, 2, 16, 64).transpose(1, 2), randn(torch, 128, 16, 2, 64), *indices
    return randn(torch, 3, 8, 64), lambda q: operator(q, *rest, scale=0.125), lambda q: kernel(q, *rest, scale=0.125)


def flat(given):
    """Merges the two leading axes of the tensors that have a value for each token."""
    return {name: own.flatten() if getattr(own, "shape", ()) == (2, 9) else own for name, own in given.items()}


def qkv(torch, operator, kernel):
    weight, tokens = randn(torch, 512, 576), torch.randperm(18, dtype=torch.int32, device="cuda").view(2, 9)
    given = {"q_norm_weight": randn(torch, 64), "k_norm_weight": randn(torch, 64), "eps": 1e-6}
    given |= {"positions": tokens, "cos_sin": randn(torch, 18, 64).float(), "slots": tokens}

    def caches():
        return {name: weight.new_zeros(2, 16, 2, 64) for name in ("k_cache", "v_cache")}

    def ours(x):
        own = caches()
        return operator(x, weight, **own, **given), *own.values()

    return randn(torch, 2, 9, 576), ours, lambda x: kernel(x.flatten(0, 1), weight.T, **caches(), **flat(given))


def router(torch, operator, kernel):
    weight = randn(torch, 24, 576) / 24
    return randn(torch, 2, 9, 576), lambda x: operator(x, weight), lambda x: kernel(x.flatten(0, 1), weight.T)


def sample(torch, operator, kernel):
    weight, counts = randn(torch, 1000, 576) / 24, torch.arange(18, device="cuda").view(2, 9)
    given = {"temperature": counts / 9, "seed": counts, "offset": counts, "col_offset": 5}
    given |= {"table": randn(torch, 20, 1000), "ids": counts.int()}
    return (
        randn(torch, 2, 9, 576),
        lambda x: operator(x, weight, **given),
        lambda x: kernel(x.flatten(0, 1), weight.T, **flat(given)),
    )


def embedding(torch, operator, kernel):
    ids = torch.randint(100, (2, 9), device="cuda")
    return randn(torch, 100, 576), lambda x: operator(x, ids), lambda x: kernel(x, ids)


def positions(torch, operator, kernel):
    batch = [torch.tensor(own, dtype=torch.int32, device="cuda") for own in ([0, 2, 3], [17, 5], [[4, 2], [1, 0]])]
    sizes = {"tokens": 3, "page": 16}
    frequencies = randn(torch, 2, 32, dtype=torch.float32)
    return frequencies, lambda x: operator(*batch, x, **sizes), lambda x: kernel(*batch, x, **sizes)


def same_bits(torch, got, wanted):
    got, wanted = (own if isinstance(own, tuple) else (own,) for own in (got, wanted))
    for one, other in zip(got, wanted, strict=True):
        assert one.dtype == other.dtype
        assert torch.equal(one.float().flatten(), other.float().flatten())
        assert one.float().abs().max() > 0


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", UNUSUAL)
def test_operators(torch, ops, built, name):
    x, ours, kernels = globals()[name](torch, getattr(ops, name), built(UNUSUAL[name]))
    same_bits(torch, ours(x), kernels(x))
    torch.compiler.reset()  # every case compiles the same lambda, which may be done only a few times
    same_bits(torch, torch.compile(lambda x: ours(x), fullgraph=True)(x), kernels(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = ours(x)
    x.copy_(randn(torch, *x.shape, dtype=x.dtype))
    graph.replay()
    same_bits(torch, got, kernels(x))


@pytest.mark.unsanitized
@pytest.mark.parametrize("compiled", [False, True])
def test_outputs_go_where_the_caller_says(torch, ops, compiled):
    x, skip, weight = randn(torch, 2, 9, 576), randn(torch, 2, 9, 576), randn(torch, 576)
    wanted = ops.norm(x, residual=skip, norm_weight=weight, eps=1e-5)

    def in_place(x, skip, out):
        return ops.norm(x, residual=skip, norm_weight=weight, eps=1e-5, out=out, residual_out=skip)[1]

    out = torch.empty_like(wanted[0])
    scales = (torch.compile(in_place, fullgraph=True) if compiled else in_place)(x, skip, out)
    same_bits(torch, (out, scales, skip), wanted)


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", UNUSUAL)
def test_the_c_example_runs(built, tmp_path, name):
    export.to_c(built(UNUSUAL[name]), name, tmp_path, verify=False)
    assert sh(build_example(tmp_path)).startswith(f"{name}_run ran at")
