"""Whatever is done to a patched model, it computes what the stock model does. Stand-ins on the CPU are the kernels."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.tiny_models import tiny

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch.nn.utils import parametrize, prune  # noqa: E402

from tests import model_uses  # noqa: E402
from tests.model_uses import PROJECTIONS, linears, logits, tokens, with_lora  # noqa: E402
from tests.stand_in_kernels import cpu_counts_as_a_gpu, launches, patch  # noqa: E402, F401

nn = torch.nn
KERNELS = 9  # four in each of two blocks, and the head
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def compare(use, make=tiny, **tolerances):
    """Puts a stock model and a patched one to the same use, and returns the patched one and its patch."""
    expected = list(use(make()))
    done = patch(model := make())
    results = list(use(model))
    assert results
    assert_close(results, expected, **tolerances)
    return model, done


def launches_of(run, *args):
    launches.clear()
    run(*args)
    return len(launches)


def new_biases(model):
    for linear in linears(model).values():
        old, linear.bias = linear.bias, nn.Parameter(torch.linspace(-1, 1, linear.out_features))
        yield logits(model)
        linear.bias = None
        yield logits(model)
        linear.bias = old


def replaced_modules(model, run=logits):
    block = model.model.layers[0]
    others = {name: nn.Linear(own.in_features, own.out_features) for name, own in linears(model).items()}
    others |= {
        "mlp.act_fn": nn.Tanh(),
        "mlp": type(block.mlp)(model.config),
        "self_attn.k_proj": block.self_attn.v_proj,
    }
    for name, other in others.items():
        old = block.get_submodule(name)
        block.set_submodule(name, other)
        yield run(model)
        block.set_submodule(name, old)


def hooks(model):
    """Each hook records what it sees, and changes it."""
    seen = []

    def after(_module, _args, output):
        seen.append(output[0] if isinstance(output, tuple) else output)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    def before(_module, args, kwargs):
        seen.append(args[0].mul_(0.5).clone() if args else kwargs["hidden_states"].mul_(0.5).clone())

    for module in model.model.layers[0].modules():
        with module.register_forward_hook(after):
            yield logits(model)
        with module.register_forward_pre_hook(before, with_kwargs=True):
            yield logits(model)
    attention = model.model.layers[0].self_attn
    with attention.q_proj.register_forward_hook(lambda *given: seen.append(attention.o_proj(given[2]))):
        yield logits(model)
    with nn.modules.module.register_module_forward_hook(lambda *given: seen.append(given[2])):
        logits(model)
    yield from (output for output in seen if isinstance(output, torch.Tensor))


def own_forwards(model):
    def doubled(forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output

    for module in model.model.layers[0].modules():
        module.forward = partial(doubled, module.forward)
        yield logits(model)
        del module.forward
        for kind in type(module).__mro__[:2]:
            if kind.__name__ == type(module).__name__ and (
                kind is not type(module) or "_stock_class" not in vars(kind)
            ):
                with pytest.MonkeyPatch.context() as classes:
                    classes.setattr(
                        kind, "forward", lambda *args, f=kind.forward, **kwargs: doubled(f, *args, **kwargs)
                    )
                    yield logits(model)


def reparametrized(model):
    for linear in linears(model).values():
        parametrize.register_parametrization(linear, "weight", nn.Tanh())
        yield logits(model)
        yield logits(copy.deepcopy(model))
        parametrize.remove_parametrizations(linear, "weight", leave_parametrized=False)
        prune.l1_unstructured(linear, "weight", 0.5)
        yield logits(model)
        prune.remove(linear, "weight")
    model.double().float()


def functional_calls(model):
    for wrap in (torch.clone, nn.Parameter):
        others = {name: wrap(-parameter) for name, parameter in model.named_parameters()}
        addresses = [other.data_ptr() for other in others.values()]
        yield torch.func.functional_call(model, others, tokens(model)).logits
        assert [other.data_ptr() for other in others.values()] == addresses


def loading(model):
    other = tiny("qwen2", initializer_range=0.05)
    model.load_state_dict(other.state_dict())
    yield logits(model)
    model.load_state_dict(other.state_dict(), assign=True)
    for parameter in other.parameters():
        parameter.neg_()
    yield logits(model.float())
    yield logits(model.double())
    yield logits(model.float())


def transforms(model):
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 128)
    yield torch.func.jacrev(mlp)(x[0])
    yield torch.vmap(mlp)(x)
    with torch.autograd.forward_ad.dual_level():
        yield torch.autograd.forward_ad.unpack_dual(mlp(torch.autograd.forward_ad.make_dual(x, x))).tangent


def threads(model):
    with ThreadPoolExecutor(4) as pool:
        yield from pool.map(torch.no_grad()(lambda shift: model(tokens(model) + shift).logits), range(16))


@pytest.mark.parametrize(
    "use",
    [
        *(model_uses.new_weights, model_uses.saving, model_uses.gradients, model_uses.autocast),
        *(
            new_biases,
            replaced_modules,
            hooks,
            own_forwards,
            reparametrized,
            functional_calls,
            loading,
            transforms,
            threads,
        ),
    ],
)
def test_a_use_gives_the_stock_results_and_the_kernels_return_after_it(use):
    model, done = compare(use, partial(tiny, "qwen2"))
    assert (launches_of(logits, model), done.fallen_back) == (KERNELS, {})


@pytest.mark.parametrize("targets", [*([name] for name in PROJECTIONS), [*PROJECTIONS, "lm_head"]], ids="+".join)
def test_peft_adapters(targets):
    model, done = compare(partial(model_uses.adapters, targets=targets))
    assert (launches_of(logits, model), done.fallen_back) == (KERNELS, {})


@pytest.mark.parametrize("checkpointing", [False, True])
def test_adapters_train(checkpointing):
    def train(model):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        yield from model_uses.gradients(with_lora(model, ["q_proj"], lora_dropout=0.1).train())

    compare(train)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "phi3"])
def test_dropout_runs_in_training_mode(kind):
    def train(model):
        yield from model_uses.gradients(model)
        torch.manual_seed(1)
        yield from model_uses.gradients(model.train())
        for module in model.eval().modules():
            if isinstance(module, nn.Dropout):
                module.train().p = 0.5
        yield logits(model)

    compare(train, partial(tiny, kind))


def test_kernels_run_with_gradients_on_and_in_training_mode():
    patch(model := tiny().train())
    with torch.enable_grad():
        assert launches_of(logits, model) == KERNELS


def test_a_setting_that_a_fusion_read_may_change():
    def scale(model):
        model.model.layers[0].residual_multiplier = 0.5
        yield logits(model)

    _, done = compare(scale, partial(tiny, "granite"))
    assert done.fallen_back == {"model.layers.0.mlp.down_proj": "residual_multiplier has changed."}


def test_autocast_to_the_models_own_type_with_an_fp32_stream():
    def mixed(model):
        with torch.autocast("cpu", torch.bfloat16):
            yield model(inputs_embeds=model.model.embed_tokens(tokens(model)).float()).logits

    _, done = compare(mixed, partial(tiny, dtype=torch.bfloat16), atol=0, rtol=0)
    assert done.fallen_back == dict.fromkeys(done.swapped, "the latest call's input had another type.")


def test_a_model_on_another_device_is_a_stock_model():
    done = patch(model := tiny())
    assert model.to("meta").model.layers[0].mlp(torch.empty(3, 128, device="meta")).shape == (3, 128)
    assert done.fallen_back.keys() == done.swapped.keys()


class Attention(nn.Module):
    def __init__(self, writes):
        super().__init__()
        torch.manual_seed(0)
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(8, 8) for _ in range(3))
        self.writes = writes

    def forward(self, x):
        query = self.q_proj(x).mul_(2)
        if self.writes:
            x.mul_(2)
        return query, self.k_proj(x).add_(1), self.v_proj(x), self.k_proj(x)


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "enable_grad", "compile"])
def test_an_input_or_an_output_may_be_written_between_projections(mode, writes):
    def use(attention):
        torch.compiler.reset()
        run = torch.compile(attention, fullgraph=True, backend="aot_eager") if mode == "compile" else attention
        with getattr(torch, mode.replace("compile", "no_grad"))():
            x = torch.ones(3, 8)
            return *run(x), attention.q_proj(x), attention.k_proj(x.mul_(2))

    launches.clear()
    compare(use, partial(Attention, writes))
    assert writes or len(launches) == 1


@pytest.mark.parametrize(
    "use",
    [
        model_uses.compiled,
        partial(model_uses.compiled, backend="inductor"),
        lambda model: replaced_modules(model, torch.compile(logits, backend="eager")),
        lambda model: model_uses.gradients(model, torch.compile(logits, fullgraph=True, backend="aot_eager")),
    ],
    ids=["new_weights", "inductor", "replaced_modules", "gradients"],
)
def test_a_compiled_model_follows_changes(use):
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=16):
        compare(use, partial(tiny, "qwen2", num_hidden_layers=1))


@pytest.mark.parametrize("kind", ["llama", "gemma", "phi3", "gpt2"])
@pytest.mark.parametrize("grad", [False, True])
def test_every_kernel_is_in_one_graph_that_is_compiled_once(kind, grad):
    expected, done = logits(model := tiny(kind)), patch(model)
    torch.compiler.reset()
    run = torch.compile(logits, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        assert_close(run(model), expected)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert (launches_of(run, model), done.fallen_back) == (KERNELS, {})


def test_blocks_share_a_compiled_graph():
    patch(model := tiny())
    x = torch.randn(1, 5, 128)
    angles = model.model.rotary_emb(x, torch.arange(5)[None])
    torch.compiler.reset()
    run = torch.compile(lambda block: block(x, position_embeddings=angles), fullgraph=True, backend="aot_eager")
    run(model.model.layers[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(block := model.model.layers[1]), block(x, position_embeddings=angles))


def test_the_patch_says_what_has_fallen_back_and_why():
    done = patch(model := tiny())
    first, second = model.model.layers
    first.self_attn.register_forward_hook(lambda *_: None)
    first.self_attn.k_proj.weight.data = first.self_attn.k_proj.weight.clone()
    second.mlp.act_fn = nn.Tanh()
    apart = "a merged weight or bias was replaced. Call undo() and patch again to merge the new one."
    assert done.fallen_back == {
        **{f"model.layers.0.self_attn.{name}_proj": apart for name in "qkv"},
        "model.layers.0.self_attn.o_proj": "self_attn has hooks, or its own forward.",
        "model.layers.0.mlp.down_proj": "self_attn has hooks, or its own forward.",
        **{f"model.layers.1.mlp.{name}_proj": "act_fn was replaced or wrapped." for name in ("gate", "up", "down")},
    }
    assert "Fallen back to the stock forward: 8 layers\n  model.layers.0.self_attn.q_proj: a merged" in str(done)
    assert launches_of(logits, model) == KERNELS - 5
    done.undo()
    assert "model.layers.0.self_attn.k_proj" not in patch(model).fallen_back


def test_everything_is_stock_after_undo():
    hooks = pytest.importorskip("accelerate.hooks")
    expected = list(model_uses.saving(tiny()))
    done = patch(model := tiny())
    block = model.model.layers[0]
    parametrize.register_parametrization(block.mlp.up_proj, "weight", nn.Identity())
    hooks.add_hook_to_module(block, hooks.ModelHook())
    before = logits(model)
    done.undo()
    assert_close(logits(model), before)
    assert launches_of(logits, model) == 0
    parametrize.remove_parametrizations(block.mlp.up_proj, "weight")
    del block.forward, block._old_forward, block._hf_hook
    assert_close(list(model_uses.saving(model)), expected)


def test_a_deleted_model_is_freed_at_once():
    patch(model := tiny())
    logits(model)
    gc.collect()
    weight = weakref.ref(model.model.layers[0].self_attn.k_proj.weight)
    del model
    assert weight() is None
