"""Small models of each architecture that has a step, and the batches that a step is tried on."""

import numpy as np

from tests.tiny_models import tiny

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 320, "initializer_range": 0.05}
_WINDOW = {"sliding_window": 12}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TRAINED = {"original_max_position_embeddings": 64}
_LONG = {
    "rope_type": "longrope",
    "short_factor": [1.0 + i / 9 for i in range(24)],
    "long_factor": [9.0 - i / 4 for i in range(24)],
}
_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_GEMMA = {**_WINDOW, "query_pre_attn_scalar": 24}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 1.0, **_TRAINED},
}

# Each is a model type, with the settings that reach its own paths.
MODELS = {
    "llama": ("llama", {"rope_parameters": {**_LLAMA3, **_TRAINED, "rope_theta": 5e5}, "tie_word_embeddings": True}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 323, "num_key_value_heads": 1}),
    "mistral": ("mistral", _WINDOW),
    "phi3": ("phi3", {"rope_parameters": {**_LONG, "partial_rotary_factor": 0.75}, **_TRAINED, **_WINDOW}),
    "qwen2": ("qwen2", {**_WINDOW, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": (
        "qwen3",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, **_TRAINED}, "max_position_embeddings": 256},
    ),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _GEMMA3_ROPE},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2_moe": ("qwen2_moe", {**_MOE, "shared_expert_intermediate_size": 512}),
    "qwen3_moe": ("qwen3_moe", {**_MOE, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "gpt_oss": ("gpt_oss", {**_WINDOW, "num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.0}),
    "deepseek_v3": ("deepseek_v3", {**_DEEPSEEK, "q_lora_rank": 128}),
    "deepseek_v2": (
        "deepseek_v2",
        {**_DEEPSEEK, "q_lora_rank": None, "topk_method": "group_limited_greedy", "num_experts_per_tok": 3},
    ),
}

# Each step's new tokens for three sequences: ragged prefill, a mixed batch with an idle sequence, and then decode.
SCHEDULE = ((19, 1, 5), (1, 14, 0), (1, 1, 1), (1, 1, 1))


def small(name, **changes):
    """Its values are all exact in bf16, and its norms' weights are not their defaults."""
    import torch

    kind, own = MODELS[name]
    model = tiny(kind, **SIZES | own | changes)
    model.set_attn_implementation("eager")  # which alone has the soft cap
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter) * 0.2
        if name.endswith("sinks"):
            parameter.data.normal_(1, 2)
        if name.endswith(("mlp.gate.weight", "mlp.router.weight")):  # so that few choices are near ties
            parameter.data.normal_(std=0.3)
        parameter.data = parameter.data.bfloat16().float()
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":  # some releases of transformers ignore the config's limit
            module.limit = model.config.swiglu_limit
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(std=0.3)
    return model


def texts(schedule=SCHEDULE):
    return [np.random.default_rng(i).integers(1, 320, total) for i, total in enumerate(np.sum(schedule, 0))]


def batches(schedule=SCHEDULE, pages=16):
    """Yields each step's arrays, and the sequence and position of each of its tokens."""
    ids, done = texts(schedule), np.zeros(len(schedule[0]), int)
    table = np.random.default_rng(0).permutation(pages)[: pages // len(ids) * len(ids)].reshape(len(ids), -1)
    for counts in schedule:
        places = [(i, done[i] + j) for i, count in enumerate(counts) for j in range(count)]
        done = done + counts
        arrays = {"token_ids": [ids[i][j] for i, j in places], "q_offsets": np.cumsum([0, *counts])}
        arrays |= {"lengths": done, "table": table}
        yield {name: np.array(own, np.int32) for name, own in arrays.items()}, places


def logits_of(model, schedule=SCHEDULE):
    """transformers' logits for each sequence, from one pass over all of it."""
    import torch

    with torch.no_grad():
        return [
            model(torch.tensor(ids, device=model.device)[None]).logits[0].float().cpu().numpy()
            for ids in texts(schedule)
        ]


def errors(step, model, schedule=SCHEDULE, pages=16):
    """Each token's relative error. `step` takes a batch's arrays and the rows to name, and returns their logits."""
    wanted, found = logits_of(model, schedule), []
    for arrays, places in batches(schedule, pages):
        got = np.asarray(step(**arrays, row_ids=np.arange(len(places), dtype=np.int32)), np.float32)
        found += [
            np.linalg.norm(row - wanted[i][j]) / np.linalg.norm(wanted[i][j])
            for row, (i, j) in zip(got, places, strict=True)
        ]
    return np.array(found)


def check(found, model):
    """bf16 leaves about 1%. In a model with experts, a near tie may send a few tokens to another expert."""
    has_experts = any("experts" in name for name, _ in model.named_parameters())
    assert np.median(found) < 0.015
    assert np.quantile(found, 0.85 if has_experts else 1) < 0.03
