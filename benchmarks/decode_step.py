"""Compiles and captures one decode step of transformers' Llama in three ways. It runs in a GPU worker."""

from pathlib import Path
from types import ModuleType
from typing import Any

import cutgen
from benchmarks.tuning import LLAMA_8B
from cutgen.export.library import collect
from cutgen.export.package import schema_of
from cutgen.pytorch.fidelity import cache_keyword

CONTEXT = 512
LAYERS_PER_REGION = 4  # compiled once and reused; only a residual add at each region's end goes unfused
_WARM_UP = 3

_captured: dict[str, tuple[Any, Any]] = {}  # each graph, and what it reads


class _Cache:
    """Holds one layer's keys and values. A step writes the last position, and attends to them all."""

    def __init__(self, torch: ModuleType, shape: tuple[int, ...]) -> None:
        self.keys, self.values = (torch.randn(shape, dtype=torch.bfloat16) for _ in range(2))
        self.position = torch.tensor([CONTEXT - 1])

    def update(self, key: Any, value: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.keys.index_copy_(2, self.position, key), self.values.index_copy_(2, self.position, value)


def _on_cublas(torch: ModuleType, tuned: Path) -> dict[Any, Any]:
    """Returns the tuned operations as plain PyTorch, which gives cuBLAS the patch's merged weights."""
    functional = torch.nn.functional

    def gated(x: Any, weight: Any) -> Any:
        gate, up = functional.linear(x, weight).chunk(2, -1)
        return functional.silu(gate) * up

    forms = {
        "acc": functional.linear,
        "acc + residual": lambda x, weight, residual: functional.linear(x, weight) + residual,
        "silu(gate) * up": gated,
    }
    return {schema_of(operation): forms[operation.spec.epilogue] for operation in collect("", tuned).operations}


def _stepper(torch: ModuleType, model: Any, batch: int) -> Any:
    config, layers = model.config, list(model.model.layers)
    shape = batch, config.num_key_value_heads, CONTEXT, config.hidden_size // config.num_attention_heads
    with torch.device(model.device):
        caches = [_Cache(torch, shape) for _ in layers]
        tokens, positions = torch.randint(config.vocab_size, (batch, 1)), torch.full((batch, 1), CONTEXT - 1)
    for layer in layers:
        layer.self_attn.layer_idx = 0  # each has a cache of its own, and its number would force a compile

    keyword = cache_keyword(layers[0])

    def start() -> Any:
        hidden = model.model.embed_tokens(tokens)
        return hidden, model.model.rotary_emb(hidden, positions)

    def region(hidden: Any, angles: Any, own: list[Any], own_caches: list[_Cache]) -> Any:
        for layer, cache in zip(own, own_caches, strict=True):
            hidden = layer(hidden, position_embeddings=angles, **{keyword: cache})
        return hidden

    first, middle, last = (
        torch.compile(part, fullgraph=True, dynamic=False)
        for part in (start, region, lambda hidden: model.lm_head(model.model.norm(hidden)))
    )

    def step() -> Any:
        hidden, angles = first()
        for i in range(0, len(layers), LAYERS_PER_REGION):
            hidden = middle(hidden, angles, layers[i : i + LAYERS_PER_REGION], caches[i : i + LAYERS_PER_REGION])
        return last(hidden)

    return step


def prepare(tuned: Path, batch: int) -> None:
    import torch
    import transformers

    from cutgen.export.shipped.patching import patch_with

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    step, logits = _stepper(torch, model, batch), {}
    # Merging moves the weights, so it comes before any capture.
    patches = {
        "merged": lambda: patch_with(model, _on_cublas(torch, tuned)),
        "patched": lambda: cutgen.patch(model, tuned, constant_b=True),
    }
    for name in (*patches, "stock"):
        patch = patches[name]() if name in patches else None
        if patch and patch.left_alone:
            raise cutgen.Refused(f"{tuned} is not a whole tune of Llama-3.1-8B.\n{patch}")
        with torch.no_grad():
            for _ in range(_WARM_UP):
                step()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits[name] = step()
        graph.replay()
        _captured[name] = graph, (step, logits[name], model.state_dict())
        if patch:
            patch.undo()
    for name in patches:
        cosine = float(torch.nn.functional.cosine_similarity(logits[name].float(), logits["stock"].float(), -1).min())
        if not cosine > 0.99:
            raise cutgen.WrongResult(f"the {name} model's logits have a cosine similarity of {cosine} to the stock's.")


def time_steps(rounds: int) -> dict[str, float]:
    """Returns each captured step's median seconds, timed in alternation."""
    import torch

    events: dict[str, list[Any]] = {name: [] for name in _captured}
    for _ in range(_WARM_UP + rounds):
        for name, (graph, _) in _captured.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: sorted(start.elapsed_time(end) for start, end in pairs[_WARM_UP:])[rounds // 2] / 1e3
        for name, pairs in events.items()
    }
