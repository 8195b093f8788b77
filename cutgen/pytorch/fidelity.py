"""How close a model's layers stay to an fp32 run, as it is and once patched."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cutgen.core.errors import Refused, WrongResult

ENOUGH = 0.999
DRIFT = 10  # times stock's distance from fp32: more than rounding explains
STRAY = 0.01  # a third of what rounding to FP8 costs a layer, and several times what its sums' precision does
DECODED_TOKENS = 32
HEAD = "logits"

Outputs = dict[tuple[str, str], Any]  # each layer's (tokens, width) output, by the layer and the pass


@dataclass(frozen=True)
class LayerFidelity:
    """Cosine similarities to fp32. Each is a mean over tokens, so that one token's huge values cannot hide the rest.

    A quantised model's also has the simulation's. `stray` is then the largest relative error of the layer's kernels,
    for any token, against the simulation of the same product on the same input.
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
            return self.stray <= STRAY and math.isfinite(self.patched)
        return self.patched >= ENOUGH or self.patched >= self.stock  # false of NaN


@dataclass(frozen=True)
class Fidelity:
    """`top_token` has the share of positions where the likeliest token agrees: `stock` and `patched` with fp32's, and
    `both` with each other; if quantised, `simulated` with fp32's too. `swapped` and `left_alone` are the patch's."""

    model: str
    card: str
    dtype: str
    tokens: int
    layers: list[LayerFidelity]
    top_token: dict[str, float]
    swapped: dict[str, str]
    left_alone: dict[str, str]
    quantise: str | None = None

    @property
    def first_failure(self) -> LayerFidelity | None:
        return next((layer for layer in self.layers if not layer.ok), None)

    @property
    def warning(self) -> str | None:
        """A fault can start while the similarity is still enough, or never take it lower."""
        drifting = next((layer for layer in self.layers if 1 - layer.patched > DRIFT * (1 - layer.stock) > 0), None)
        if not drifting or self.quantise:
            return None
        return f"{drifting.layer} is the first layer over {DRIFT} times as far from fp32 as stock {self.dtype} is."

    def check(self) -> None:
        bad = self.first_failure
        if bad and bad.stray is not None:
            how = f"by {bad.stray:.2%} of a token's output, and {STRAY:.0%} is allowed"
            raise WrongResult(
                f"{bad.layer} is the first layer that strays from the {self.quantise} simulation: in {bad.stage}, "
                f"{how if bad.stray > STRAY else 'its output is not finite'}."
            )
        if bad:
            raise WrongResult(
                f"{bad.layer} is the first layer that is too far from fp32: in {bad.stage} its cosine similarity is "
                f"{bad.patched:.6f}, where stock {self.dtype} has {bad.stock:.6f} and {ENOUGH} is enough."
                + f" {self.warning}"
                * bool(self.warning)
            )


def stack_of(torch: Any, model: Any) -> tuple[str, Any]:
    """The decoder blocks, and their name: the largest list of modules."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList)}
    if not lists:
        raise Refused(f"{type(model).__name__} has no stack of layers to compare.")
    name = max(lists, key=lambda name: sum(parameter.numel() for parameter in lists[name].parameters()))
    return name, lists[name]


def cache_keyword(module: Any) -> str:
    """What this model, in this version of transformers, calls its cache."""
    parameters = inspect.signature(module.forward).parameters
    if found := next((name for name in ("cache", "past_key_values", "cache_params") if name in parameters), None):
        return found
    raise Refused(f"{type(module).__name__} takes no cache, so it cannot decode token by token.")


def outputs_of(
    torch: Any, model: Any, tokens: Sequence[int], after: Callable[[str, str], object] | None = None
) -> Outputs:
    """Prefills the text but for its end, and then decodes that token by token, which takes other kernels.

    `after` hears of each layer and pass as it ends.
    """
    split = max(len(tokens) - DECODED_TOKENS, len(tokens) // 2)
    steps = [("prefill", tokens[:split]), *(("decode", [token]) for token in tokens[split:])]
    prefix, stack = stack_of(torch, model)
    blocks = {f"{prefix}.{index}": block for index, block in enumerate(stack)}
    keyword, stage, cache = cache_keyword(model), "", None
    seen: dict[tuple[str, str], list[Any]] = {(name, s): [] for name in (*blocks, HEAD) for s in ("prefill", "decode")}

    def keep(name: str) -> Callable[..., None]:
        def hook(_module: Any, _args: Any, output: Any) -> None:
            tensor = output[0] if isinstance(output, tuple) else output
            seen[name, stage].append(tensor.flatten(0, -2).to("cpu", copy=True))
            if after:
                after(name, stage)

        return hook

    hooks = [block.register_forward_hook(keep(name)) for name, block in blocks.items()]
    try:
        with torch.no_grad():
            for stage, ids in steps:  # noqa: B007 (the hooks read it)
                result = model(torch.tensor([ids], device=model.device), use_cache=True, **{keyword: cache})
                cache = result[keyword]
                keep(HEAD)(model, (), result.logits)
    finally:
        for hook in hooks:
            hook.remove()
    return {key: torch.cat(parts) for key, parts in seen.items() if parts}


def compare(
    torch: Any, exact: Outputs, stock: Outputs, patched: Outputs
) -> tuple[list[LayerFidelity], dict[str, float]]:
    def cosine(got: Any, wanted: Any) -> float:
        return float(torch.nn.functional.cosine_similarity(got.double(), wanted.double(), dim=-1).mean())

    def top(outputs: Outputs) -> Any:
        return torch.cat([logits.argmax(-1) for (name, _), logits in outputs.items() if name == HEAD])

    layers = [LayerFidelity(*key, cosine(stock[key], own), cosine(patched[key], own)) for key, own in exact.items()]
    pairs = {"stock": (stock, exact), "patched": (patched, exact), "both": (patched, stock)}
    return layers, {name: float((top(one) == top(other)).double().mean()) for name, (one, other) in pairs.items()}


def compare_quantised(
    torch: Any, exact: Outputs, stock: Outputs, simulated: Outputs, patched: Outputs, strays: Mapping[Any, float]
) -> tuple[list[LayerFidelity], dict[str, float]]:
    (layers, top_token), (twins, theirs) = (compare(torch, exact, stock, own) for own in (patched, simulated))
    return [
        replace(layer, simulated=twin.patched, stray=strays[layer.layer, layer.stage])
        for layer, twin in zip(layers, twins, strict=True)
    ], top_token | {"simulated": theirs["patched"]}
