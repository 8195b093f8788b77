"""A model's whole step, against transformers, and as an engine calls it."""

import threading

import numpy as np
import pytest

import cutgen
from cutgen.gpu.device import Buffer
from tests import checkpoints, step_models
from tests.exports import build_engine, import_from, sh
from tests.step_models import MODELS, batches, errors, small
from tests.tiny_models import save_with_tokenizer

PROMPTS = [[5, 17, 300, 8], [9], list(range(20, 57))]


@pytest.fixture(autouse=True)
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def llama(torch):
    pytest.importorskip("transformers")
    return small("llama", eos_token_id=None)


@pytest.fixture(scope="module")
def decoder(llama):
    return cutgen.Decoder(llama, verify=False)


def as_step(decoder, pages=16, page_size=16):
    """The decoder as `errors` calls it, on a cache of NaN."""
    cache = decoder.new_cache(pages, page_size)
    for side in cache:
        side.copy_(side.float().fill_(float("nan")))

    def step(token_ids, q_offsets, lengths, table, row_ids=None):
        return decoder(token_ids, q_offsets, lengths, table, cache, rows=row_ids).float().cpu()

    return step


def on_gpu(torch, arrays):
    return [torch.tensor(array, device="cuda") for array in arrays.values()]


@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_then_decode_match_transformers(name):
    model = small(name)
    step_models.check(errors(as_step(cutgen.Decoder(model, verify=False)), model), model)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_moe"])
def test_long_chunks_and_a_wide_batch_match_transformers(name):
    model, schedule = small(name), [(300, 7, *[2] * 38), (130, *[1] * 39), (1,) * 40]
    step = as_step(cutgen.Decoder(model, verify=False), 1200)
    step_models.check(errors(step, model, schedule, 1200), model)


@pytest.mark.parametrize("name", checkpoints.WITHOUT_EXTRAS)
def test_a_quantised_checkpoint_matches_its_dequantised_model(tmp_path, name):
    model, most = checkpoints.write(name, tmp_path)
    assert np.median(errors(as_step(cutgen.Decoder(tmp_path, verify=False)), model)) < most


def test_pages_of_any_size_match_transformers(llama, decoder):
    for page_size in (1, 5):
        step_models.check(errors(as_step(decoder, 90, page_size), llama, pages=90), llama)


def test_deepseek_in_fp8_with_an_fp8_cache_matches_the_rounded_model():
    model = small("deepseek_v3", first_k_dense_replace=2)
    step = as_step(cutgen.Decoder(model, quantise="fp8-block", kv_dtype="e4m3", verify=False), 90, 1)
    checkpoints.round_weights(model, "fp8-block")
    assert np.median(errors(step, model, pages=90)) < checkpoints.FP8_INPUTS


@pytest.mark.unsanitized
def test_profile_times_deepseek_on_random_weights(cli, tmp_path):
    small("deepseek_v3").config.save_pretrained(tmp_path / "model")
    status, result = cli("profile", "--model", "model", "--shape", "1x100", "--json")
    assert (status, result.get("why_no_baseline")) == (0, "PyTorch has no kernel for latent attention."), result
    assert "latent_attention" in [own["name"] for own in result["operations"]]


@pytest.mark.parametrize("name", checkpoints.FORMATS)
def test_checkpoints_of_4_bit_formats_match_their_dequantised_models(tmp_path, name):
    model, most = checkpoints.write(name, tmp_path)
    assert np.median(errors(as_step(cutgen.Decoder(tmp_path, verify=False)), model)) < most


@pytest.mark.parametrize(
    ("scheme", "most"), [("fp8-weights", checkpoints.WEIGHTS_ONLY), ("fp8", checkpoints.FP8_INPUTS)]
)
def test_fp8_formats_in_narrow_experts_match_the_rounded_model(scheme, most):
    model = small("qwen3_moe", moe_intermediate_size=96)
    step = as_step(cutgen.Decoder(model, quantise=scheme, verify=False))
    checkpoints.round_weights(model, scheme)
    assert np.median(errors(step, model)) < most


@pytest.mark.unsanitized
def test_profile_times_gpt_oss_on_random_weights(cli, tmp_path):
    checkpoints.write("gpt_oss", tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    status, result = cli("profile", "--model", "model", "--shape", "1x100", "--json")
    assert (status, result.get("why_no_baseline"), result.get("weights")) == (0, None, "random"), result
    assert "experts" in [own["name"] for own in result["operations"]]


@pytest.mark.parametrize(
    ("options", "most"), [({"kv_dtype": "e4m3"}, 0.08), ({"dtype": "fp16"}, 0.002), ({"quantise": "int8"}, 0.05)]
)
def test_other_types(llama, options, most):
    assert np.median(errors(as_step(cutgen.Decoder(llama, verify=False, **options)), llama)) < most


def test_every_kernel_of_a_step_passes_verification(tmp_path, cli):
    small("gemma3").save_pretrained(tmp_path / "model")
    status, result = cli("export", "model", "--json")
    assert (status, result.get("verified"), result.get("operations", [])[-1:]) == (0, True, ["step"]), result


@pytest.mark.unsanitized
def test_a_batch_invariant_tune_keeps_a_sequences_bits(torch, tmp_path, cli, llama):
    llama.save_pretrained(tmp_path / "model")
    status, text = cli("tune", "model", "--batch-invariant", "--m", "1,64", "--top", 2, "--no-baseline", "-o", "tuned")
    assert status == 0, text
    decoder = cutgen.Decoder(llama, tuned="tuned")
    alone = decoder(PROMPTS[0], [0, 4], [4], [[0]], decoder.new_cache(1))
    among = decoder(PROMPTS[2] + PROMPTS[0], [0, 37, 41], [37, 4], [[0, 1, 2], [3, 0, 0]], decoder.new_cache(4))
    assert torch.equal(alone[0], among[1])


def test_the_three_heads_agree(torch, llama, decoder):
    (arrays, places), cache = next(batches()), decoder.new_cache(16)
    batch = (*arrays.values(), cache)
    every = decoder(*batch, rows=range(len(places)))
    last = decoder(*batch)
    assert torch.allclose(last, every[arrays["q_offsets"][1:] - 1], atol=0.02)
    assert torch.equal(last.gather(1, decoder.sample(*batch).long()[:, None])[:, 0], last.amax(1))
    from_hidden = decoder.hidden_states(*batch).float() @ llama.lm_head.weight.detach().cuda().T
    assert torch.allclose(from_hidden, every.float(), atol=0.03)
    assert decoder(*batch, rows=[]).shape == (0, 320)


def test_a_captured_step_stays_right_as_lengths_change(torch, llama, decoder):
    cache, padded = decoder.new_cache(16), 32
    given = on_gpu(torch, next(batches())[0] | {"token_ids": np.zeros(padded, np.int32)})
    rows = torch.arange(padded, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = decoder(*given, cache, rows=rows)

    def step(row_ids, **arrays):
        for own, new in zip(given, on_gpu(torch, arrays), strict=True):
            own[: len(new)] = new
        graph.replay()
        return logits[: len(row_ids)].float().cpu()

    step_models.check(errors(step, llama), llama)


def test_a_sequence_may_share_a_page_that_the_same_step_writes(torch, decoder):
    ids, cache = list(range(30, 47)), decoder.new_cache(4)
    alone = decoder(ids, [0, 17], [17], [[2, 3]], decoder.new_cache(4))
    shared = decoder(ids, [0, 16, 17], [16, 17], [[0, 0], [0, 1]], cache)
    assert torch.equal(shared[1], alone[0])


def test_a_late_writer_of_every_weight_and_argument_is_waited_for(torch, device, decoder):
    from cutgen.gpu.disturbers import Disturbers

    arrays, cache = (
        {"token_ids": [7, 8], "q_offsets": [0, 1, 2], "lengths": [20, 9], "table": [[0, 1], [2, 3]]},
        decoder.new_cache(4),
    )
    for side in cache:
        side.normal_()
    tensors = {
        name: torch.tensor(own, dtype=torch.int32, device="cuda") for name, own in arrays.items()
    } | decoder.weights
    wanted = decoder(*(tensors[name] for name in arrays), cache)
    sizes = [-(-own.nbytes // 256) * 256 for own in tensors.values()]
    with device.current(), Buffer(sum(sizes)) as memory, Buffer(sum(sizes)) as inputs, Disturbers(device, 0) as disturb:

        def views(buffer):
            parts = torch.as_tensor(buffer, device="cuda").split(sizes)
            return {
                name: part[: own.nbytes].view(own.dtype).view(own.shape)
                for (name, own), part in zip(tensors.items(), parts, strict=True)
            }

        for name, view in views(inputs).items():
            view.copy_(tensors[name])
        late, got = views(memory), []
        runner = type(decoder).__base__(decoder.library, late)

        class Steps:
            def run(self):
                with torch.cuda.stream(torch.cuda.ExternalStream(disturb.stream)):
                    got.append(runner(*(late[name] for name in arrays), cache))

        for _ in range(3):  # the first may wait while it allocates
            memory.fill(0xFF)
            torch.cuda.synchronize()
            disturb.after_late_writer(Steps(), memory, inputs, delay_ns=20_000_000)
        assert all(torch.equal(own, wanted) for own in got)


@pytest.mark.parametrize(
    ("name", "tp", "ep"),
    [("llama_biases", 2, 1), ("gemma2", 4, 1), ("qwen2_moe", 2, 1), ("qwen2_moe", 2, 2), ("mixtral", 4, 4)],
)
def test_shards_on_one_gpu_match_the_whole_model(torch, tmp_path, cli, name, tp, ep):
    (model := small(name)).save_pretrained(tmp_path / "model")
    assert cli("pack", "model", "--tp", tp, "--ep", ep, "-o", "packed")[0] == 0
    barrier, parts = threading.Barrier(tp, timeout=60), [None] * tp

    def exchange(rank, own):
        parts[rank] = own.clone()
        barrier.wait()
        stacked = torch.stack(parts)
        barrier.wait()
        return stacked

    def shard(rank):
        collectives = {
            "all_reduce": lambda x: x.copy_(exchange(rank, x).float().sum(0)),
            "all_gather": lambda out, x: out.copy_(exchange(rank, x).flatten()),
        }
        return cutgen.Decoder("packed", rank=rank, verify=False, **collectives)

    def on_every_rank(calls):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(tp) as pool:
            first, *others = pool.map(lambda call: call(), calls)
        assert all(np.array_equal(first, other) for other in others)
        return first

    shards = list(map(shard, range(tp)))
    steps = list(map(as_step, shards))
    step_models.check(
        errors(lambda **given: on_every_rank([lambda own=own: own(**given) for own in steps]), model), model
    )
    drawn = on_every_rank([lambda own=own: own.generate(PROMPTS, 6, eos_token_ids=[]) for own in shards])
    assert_greedy(torch, model, PROMPTS, drawn)


def assert_greedy(torch, model, prompts, drawn):
    """Each token is within rounding of transformers' likeliest, from a pass over all the text before it.

    A text is judged only until a router comes within rounding of a tie, after which either expert is right.
    """
    top_k, judged = getattr(model.config, "num_experts_per_tok", 0), 0
    for prompt, new in zip(prompts, drawn, strict=True):
        for count, token in enumerate(new):
            with torch.no_grad():
                out = model(torch.tensor([prompt + new[:count]]), **{"output_router_logits": True} if top_k else {})
            if any((own.topk(top_k + 1).values.diff()[:, -1] > -0.03).any() for own in out.get("router_logits", ())):
                break
            logits, judged = out.logits[0, -1], judged + 1
            assert logits.max() - logits[token] < 0.1 * logits.std()
    assert judged


def test_generate_is_greedy_and_stops_at_eos(torch, llama, decoder):
    drawn = decoder.generate(PROMPTS, max_new_tokens=20)
    assert list(map(len, drawn)) == [20] * 3
    assert_greedy(torch, llama, PROMPTS, drawn)
    stopped = decoder.generate(PROMPTS, max_new_tokens=20, eos_token_ids=[drawn[0][3]])
    assert stopped[0] == drawn[0][: drawn[0].index(drawn[0][3]) + 1]
    assert (decoder.generate([]), decoder.generate(PROMPTS, 0)) == ([], [[], [], []])


def test_generate_samples_by_its_seed(decoder):
    first, again, other = (decoder.generate(PROMPTS, 12, temperature=1.5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert all(len(set(own)) > 8 for own in first)


def test_generate_follows_longrope_past_its_trained_length(torch):
    model, prompts = small("phi3", sliding_window=None), [list(range(1, 60)), list(range(1, 80)), [4, 5]]
    assert_greedy(torch, model, prompts, cutgen.Decoder(model, verify=False).generate(prompts, 12, eos_token_ids=[]))


def test_wrong_arguments_are_refused(torch, decoder):
    cache, good = decoder.new_cache(2), {"tokens": [1, 2], "q_offsets": [0, 2], "lengths": [2], "table": [[0]]}
    for change, words in [
        ({"tokens": [[1, 2]]}, "tokens has shape"),
        ({"tokens": [1.5, 2.0]}, "must hold integers"),
        ({"q_offsets": [0]}, "q_offsets has shape"),
        ({"table": [0]}, "table has shape"),
        ({"cache": type(cache)(cache.k.half(), cache.v.half())}, "Use new_cache"),
    ]:
        with pytest.raises(cutgen.Refused, match=words):
            decoder(**{**good, "cache": cache, **change})
    assert not cache.k.any()
    for prompts in ([[]], [[320]], [1, 2], ["text"]):
        with pytest.raises(cutgen.Refused, match="list of lists"):
            decoder.generate(prompts)


def test_the_engine_and_an_exported_package_draw_pythons_tokens(torch, tmp_path, cli, llama, decoder):
    from safetensors.torch import load_file

    llama.save_pretrained(tmp_path / "checkpoint")
    engine = build_engine(tmp_path, tmp_path / "checkpoint", "--no-run")
    (wanted,) = decoder.generate(PROMPTS[2:], 24)
    assert sh(engine, "weights/rank-0.safetensors", 24, *PROMPTS[2]).split() == list(map(str, wanted))
    assert cli("export", "weights", "--to", "torch", "--name", "small_llama", "-o", "package", "--no-run")[0] == 0
    exported = import_from(tmp_path / "package", "small_llama").Decoder(load_file("weights/rank-0.safetensors", "cuda"))
    assert exported.generate(PROMPTS[2:], 24) == [wanted]


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("name", "shape"), [("qwen3", "1x100"), ("phi3", "1x100"), ("llama", "40x100"), ("qwen2_moe", "1x100")]
)
def test_profile_accounts_for_the_whole_step(cli, tmp_path, name, shape):
    small(name).config.save_pretrained(tmp_path / "model")
    status, result = cli("profile", "--model", "model", "--shape", shape, "--batch", 3, "--json")
    assert (status, result.get("why_no_baseline"), result.get("weights")) == (0, None, "random"), result
    assert sum(own["seconds"] for own in result["operations"]) == pytest.approx(result["seconds"])
    assert "moe" in name or result["cosine"] > 0.999


@pytest.mark.unsanitized
def test_verify_checks_the_step_too(cli, tmp_path, llama):
    status, result = cli("verify", "--model", save_with_tokenizer(llama, tmp_path / "model"), "--json")
    assert (status, result.get("why_no_step")) == (0, None), result
    assert [layer["layer"] for layer in result["step"]] == [layer["layer"] for layer in result["layers"]]
