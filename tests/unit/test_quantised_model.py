"""`verify --model --quantise` on the CPU, with float64 products standing in for the kernels."""

import pytest

import cutgen
from cutgen.core.errors import WrongResult
from cutgen.models.rounding import SCHEMES
from cutgen.pytorch import fidelity, verify
from tests import checkpoints
from tests.step_models import small
from tests.tiny_models import pretend_gpu, save_with_tokenizer, tiny

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from cutgen.export.shipped import runtime  # noqa: E402
from cutgen.pytorch import products, quantised, simulation  # noqa: E402


def test_blocks_may_be_partial_and_each_fills_its_range():
    matrix = torch.randn(130, 200, generator=torch.Generator().manual_seed(0))
    matrix[128:, 128:] *= 1000
    found = simulation.quantise(matrix, "e4m3", (128, 128))
    assert found.scales[1, 1] == matrix[128:, 128:].abs().max() / 448
    assert found.scales[0, 0] == matrix[:128, :128].abs().max() / 448
    torch.testing.assert_close(found.real(), matrix, rtol=2**-4, atol=1e-4)


def test_integers_round_to_nearest_and_zeros_stay_zero():
    rows = torch.tensor([[-254.0, 3.1, 2.9, 0], [0, 0, 0, 0]])
    assert simulation.quantise(rows, "int8", (1, None)).real().tolist() == [[-254, 4, 2, 0], [0] * 4]
    rows = torch.tensor([[-3.0, 12, 0.4, 0.6], [0, 0, 0, 0]]).bfloat16()
    found = simulation.quantise(rows, "int4", (1, 128))
    assert (found.codes[0].tolist(), found.real().tolist()) == ([0, 15, 3, 4], [[-3, 12, 0, 1], [0] * 4])


def test_a_tie_rounded_the_other_way_is_not_an_error():
    exact = torch.tensor([[2.5001, 0.0]])
    assert simulation.kernel_error(torch.tensor([[2.0, 0]]), exact, exact.round(), exact) < 1e-3
    assert simulation.kernel_error(torch.tensor([[4.0, 0]]), exact, exact.round(), exact) > 0.3
    assert simulation.kernel_error(exact * torch.nan, exact, exact, exact) > 1


@pytest.fixture
def check(monkeypatch, tmp_path):
    """`damage` may change the weight that a layer's kernel sees."""
    folder = save_with_tokenizer(tiny("qwen2", intermediate_size=256, initializer_range=0.04), tmp_path)
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(runtime, "gpu_of", lambda _: 0)
    monkeypatch.setattr(fidelity, "DECODED_TOKENS", 4)

    def run(name, damage=lambda _need, _rows, weight: weight, gain=1):
        def stand_in(need):
            def product(a, weight, inputs):
                x = a.real() if isinstance(a, simulation.Quantised) else a
                accumulators = x.double() @ damage(need, len(x), weight.real()).double().T + inputs.get("bias", 0)
                if "gate" in need.epilogue:
                    accumulators = torch.nn.functional.silu(accumulators.chunk(2, -1)[0]) * accumulators.chunk(2, -1)[1]
                if quantised.chains(SCHEMES[name], need):
                    return simulation.quantise(accumulators, "e4m3", (1, 128))
                return (accumulators + inputs.get("residual", 0)).bfloat16()

            return product

        def build(needs, scheme, *_):
            assert all(cutgen.check(**options).ok for options in products.requests(needs, scheme, 60))
            block = scheme.activation_block
            quantiser = block and (lambda x: simulation.quantise(x * gain, scheme.b_dtype, block))
            return quantised.Kernels({need: stand_in(need) for need in needs}, quantiser)

        monkeypatch.setattr(products, "build", build)
        return verify.run(str(folder), None, verify.TEXT[:60], "bf16", (), name)

    return run


@pytest.mark.parametrize("name", SCHEMES)
def test_sound_kernels_cost_what_the_simulation_does(check, name):
    found = check(name)
    found.check()
    assert "model.layers.1.mlp.down_proj" in found.swapped
    for layer in found.layers:
        assert layer.simulated < layer.stock
        assert 1 - layer.patched == pytest.approx(1 - layer.simulated, rel=0.3)
        assert layer.stray < 1e-4


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_moe"])
def test_the_simulation_rounds_experts(kind):
    model, rounded, x = small(kind), small(kind), torch.randn(5, 256)
    checkpoints.round_weights(rounded, "mxfp4")
    ours, theirs = (own.model.layers[1].mlp for own in (model, rounded))
    quantised.QuantisedBlocks(ours, SCHEMES["mxfp4"], "bfloat16")
    torch.testing.assert_close(ours(x[None])[0], theirs(x[None])[0], rtol=1e-4, atol=1e-4)


def test_gpt_oss_is_checked_against_its_dequantised_experts(monkeypatch, tmp_path):
    model, _ = checkpoints.write("gpt_oss", tmp_path / "model")
    save_with_tokenizer(model, tmp_path / "plain")
    for path in (tmp_path / "plain").glob("tokenizer*"):
        path.rename(tmp_path / "model" / path.name)
    pretend_gpu(monkeypatch)
    monkeypatch.setattr(fidelity, "DECODED_TOKENS", 1)

    def stop(loaded, stored, *_):
        assert torch.equal(*(own.model.layers[1].mlp.experts.down_proj.float() for own in (loaded, model)))
        raise InterruptedError(stored)

    monkeypatch.setattr(verify, "_step_outputs", stop)
    with pytest.raises(InterruptedError, match=r"model$"):
        verify.run(str(tmp_path / "model"), None, "Some text", "bf16", ())
    with pytest.raises(cutgen.Refused, match="quantised already"):
        verify.run(str(tmp_path / "model"), None, "Some text", "bf16", (), "fp8")


@pytest.mark.parametrize("name", ["fp8-block", "int4"])
def test_a_fault_smaller_than_quantising_costs_is_caught(check, name):
    def damage(need, rows, weight):
        return weight * 1.025 if need.k == 256 and rows == 1 else weight

    with pytest.raises(WrongResult, match=rf"^model\.layers\.0 is the first .* {name} simulation: in decode, by 2"):
        check(name, damage).check()


def test_a_quantiser_that_is_off_is_caught(check):
    assert check("int8", gain=1.04).first_failure.layer == "model.layers.0"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--model", "m", "--quantise", "fp9"], "fp8"),
        (["tuned", "--model", "m", "--quantise", "fp8"], "builds its own kernels"),
        (["--quantise", "fp8"], "Give a model too"),
    ],
)
def test_refusals(cli, flags, complaint):
    status, text = cli("verify", *flags)
    assert (status, complaint in text) == (2, True), text
