"""Measures how close a model's layers stay to an fp32 run, before and after patching."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from cutgen.core.errors import Refused, WrongResult

if TYPE_CHECKING:
    import torch

    from cutgen.export.shipped.decoder import StepRunner

LEAST_SIMILARITY = 0.999
DRIFT = 10  # times stock's distance from fp32: more than rounding explains
MAX_ERROR = 0.01  # a third of what rounding to FP8 costs a layer, and several times what its accumulators lose
QUANTISED_DRIFT = 2  # times the simulation's distance from fp32, for a quantised step
DECODED_TOKENS = 32
HEAD = "logits"
_PAGE = 16

Outputs = dict[tuple[str, str], "torch.Tensor"]  # each layer's (tokens, width) output, by layer and stage


@dataclass(frozen=True)
class LayerFidelity:
    """Holds a layer's cosine similarities to fp32, as means over tokens, so that no huge token hides the rest.

    A quantised model also has the simulation's. `stray` is then the largest relative error of the layer's kernels, for
    any token, against the simulation of the same product on the same input.
    """

    layer: str
    stage: str  # prefill or decode
    stock: float
    patched: float
    simulated: float | None = None
    stray: float | None = None

    @property
    def ok(self) -> bool:
        if self.stray is not None:
            return self.stray <= MAX_ERROR and math.isfinite(self.patched)
        if self.simulated is not None and 1 - self.patched <= QUANTISED_DRIFT * (1 - self.simulated):
            return True
        return self.patched >= LEAST_SIMILARITY or self.patched >= self.stock  # false of NaN


@dataclass(frozen=True)
class Fidelity:
    """`top_token` has the share of positions where the likeliest token agrees: `stock` and `patched` with fp32's, and
    `both` with each other; if quantised, `simulated` with fp32's too. `swapped` and `left_alone` are the patch's.

    `step` has the same rows as `layers`, in which `patched` is the whole step's similarity.
    """

    model: str
    card: str
    dtype: str
    tokens: int
    layers: list[LayerFidelity]
    top_token: dict[str, float]
    swapped: dict[str, str]
    left_alone: dict[str, str]
    quantise: str | None = None
    step: list[LayerFidelity] = field(default_factory=list)
    why_no_step: str | None = None

    @property
    def first_failure(self) -> LayerFidelity | None:
        return next((layer for layer in (*self.layers, *self.step) if not layer.ok), None)

    @property
    def warning(self) -> str | None:
        """Names the first layer that drifts far more than stock does, since a fault need not fail the threshold."""
        drifting = next((layer for layer in self.layers if 1 - layer.patched > DRIFT * (1 - layer.stock) > 0), None)
        if not drifting or self.quantise:
            return None
        return f"{drifting.layer} is the first layer over {DRIFT} times as far from fp32 as stock {self.dtype} is."

    def check(self) -> None:
        bad = self.first_failure
        if bad and all(layer.ok for layer in self.layers):
            known = (
                f"stock {self.dtype} has {bad.stock:.6f}"
                if bad.simulated is None
                else f"the simulation has {bad.simulated:.6f}"
            )
            raise WrongResult(
                f"{bad.layer} is the first layer of the whole step that is too far from fp32: in {bad.stage} its "
                f"cosine similarity is {bad.patched:.6f}, where {known} and {LEAST_SIMILARITY} is enough."
            )
        if bad and bad.stray is not None:
            how = f"by {bad.stray:.2%} of a token's output, and {MAX_ERROR:.0%} is allowed"
            raise WrongResult(
                f"{bad.layer} is the first layer that differs from the {self.quantise} simulation: in {bad.stage}, "
                f"{how if bad.stray > MAX_ERROR else 'its output is not finite'}."
            )
        if bad:
            raise WrongResult(
                f"{bad.layer} is the first layer that is too far from fp32: in {bad.stage} its cosine similarity is "
                f"{bad.patched:.6f}, where stock {self.dtype} has {bad.stock:.6f} and {LEAST_SIMILARITY} is enough."
                + (f" {self.warning}" if self.warning else "")
            )


def stack_of(model: "torch.nn.Module") -> tuple[str, "torch.nn.ModuleList"]:
    """Returns the name and the list of the decoder blocks, taken to be the model's largest list of modules."""
    import torch

    lists = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    if not lists:
        raise Refused(f"{type(model).__name__} has no stack of layers to compare.")
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    return name, lists[name]


def cache_keyword(module: "torch.nn.Module") -> str:
    """Returns what this model, in this version of transformers, calls its cache."""
    parameters = inspect.signature(module.forward).parameters
    if keyword := next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), None):
        return keyword
    raise Refused(f"{type(module).__name__} takes no cache, so it cannot decode token by token.")


def _steps(tokens: Sequence[int]) -> list[tuple[str, Sequence[int]]]:
    split = max(len(tokens) - DECODED_TOKENS, len(tokens) // 2)
    return [("prefill", tokens[:split]), *(("decode", [token]) for token in tokens[split:])]


def step_outputs(runner: "StepRunner", prefix: str, tokens: Sequence[int]) -> Outputs:
    """Returns the same as `outputs_of`, from the whole step. `prefix` is that of the blocks' names."""
    import torch

    sizes, pages, length = runner.sizes, -(-len(tokens) // _PAGE), 0
    cache, seen = runner.new_cache(pages, _PAGE), defaultdict(list)
    for stage, ids in _steps(tokens):
        length += len(ids)
        blocks = torch.empty(
            sizes.blocks, len(ids), sizes.hidden, dtype=getattr(torch, sizes.dtype), device=runner.device
        )
        logits = runner(ids, [0, len(ids)], [length], [range(pages)], cache, rows=range(len(ids)), block_outputs=blocks)
        for name, output in zip(
            [*(f"{prefix}.{i}" for i in range(sizes.blocks)), HEAD], [*blocks, logits], strict=True
        ):
            seen[name, stage].append(output.cpu())
    return {key: torch.cat(parts) for key, parts in seen.items()}


def outputs_of(
    model: "torch.nn.Module", tokens: Sequence[int], after: Callable[[str, str], object] | None = None
) -> Outputs:
    """Returns each layer's output. The text's end is decoded token by token, which takes other kernels than prefill.

    `after` is called with each layer and stage as it ends.
    """
    import torch

    prefix, stack = stack_of(model)
    blocks = {f"{prefix}.{index}": block for index, block in enumerate(stack)}
    keyword, stage, cache = cache_keyword(model), "", None
    seen = {(name, s): list[torch.Tensor]() for name in (*blocks, HEAD) for s in ("prefill", "decode")}

    def keep(name: str) -> Callable[..., None]:
        def hook(_module: torch.nn.Module, _args: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
            tensor = output[0] if isinstance(output, tuple) else output
            seen[name, stage].append(tensor.flatten(0, -2).to("cpu", copy=True))
            if after:
                after(name, stage)

        return hook

    hooks = [block.register_forward_hook(keep(name)) for name, block in blocks.items()]
    try:
        with torch.no_grad():
            for stage, ids in _steps(tokens):  # noqa: B007 (the hooks read it)
                result = model(torch.tensor([ids], device=model.device), use_cache=True, **{keyword: cache})
                cache = result[keyword]
                keep(HEAD)(model, (), result.logits)
    finally:
        for hook in hooks:
            hook.remove()
    return {key: torch.cat(parts) for key, parts in seen.items() if parts}


def compare(
    exact: Outputs, stock: Outputs, patched: Outputs, simulated: Outputs, errors: Mapping[tuple[str, str], float]
) -> tuple[list[LayerFidelity], dict[str, float]]:
    """Returns a Fidelity's `layers` and `top_token`. `simulated` and `errors` are empty unless it is quantised."""
    import torch

    def cosine(outputs: Outputs, key: tuple[str, str]) -> float:
        return float(torch.nn.functional.cosine_similarity(outputs[key].double(), exact[key].double(), dim=-1).mean())

    def top(outputs: Outputs) -> torch.Tensor:
        return torch.cat([logits.argmax(-1) for (name, _), logits in outputs.items() if name == HEAD])

    layers = [LayerFidelity(*key, cosine(stock, key), cosine(patched, key)) for key in exact]
    pairs = {"stock": (stock, exact), "patched": (patched, exact), "both": (patched, stock)}
    if simulated:
        pairs["simulated"] = simulated, exact
        keyed = zip(exact, layers, strict=True)
        layers = [replace(layer, simulated=cosine(simulated, key), stray=errors.get(key)) for key, layer in keyed]
    return layers, {name: float((top(one) == top(other)).double().mean()) for name, (one, other) in pairs.items()}
