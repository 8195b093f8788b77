"""Loads a language model three ways in a GPU worker, and runs one text through each."""

import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import MachineLacks, Refused, quoted
from cutgen.core.options import parse_options
from cutgen.families.pipeline import Builder
from cutgen.gpu.worker import Worker, progress
from cutgen.models import choices_of, plan
from cutgen.models.rounding import SCHEMES, Scheme, scheme_name
from cutgen.pytorch import fidelity
from cutgen.pytorch.fidelity import Fidelity
from cutgen.pytorch.loading import require
from cutgen.pytorch.patch import patch_model, patchable

if TYPE_CHECKING:
    import torch

    from cutgen.export.shipped.patching import Patch

MOST_TOKENS = 1024
_FEWEST_TOKENS = 4
_SLOW_SECONDS = 3600  # downloading or loading weights, and compiling kernels
_LAYER_SECONDS = 60  # running one layer, or a patched model
_TYPES = ("bf16", "fp16")

TEXT = """\
A lighthouse keeper's day began at dusk. She climbed the hundred and twelve steps, wiped the salt from the glass, and \
lit the lamp before the fishing boats turned for home. In winter the wind came from the north-east and the whole tower \
hummed with it. She kept a log: the hour, the weather, the ships that passed, and how much oil remained. "Nothing to \
report," she wrote on most nights, and she thought of that as the best entry a keeper could make.

Question: A train leaves at 9:40 and travels 150 kilometres at 60 kilometres an hour. When does it arrive?
Answer: The journey takes 150 / 60 = 2.5 hours, so it arrives at 12:10.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

Plants make sugar from water and carbon dioxide, using the energy of sunlight, and they give off oxygen as they do. \
Most of a tree's mass therefore comes from the air, and not from the soil in which it stands. When the wood burns or \
rots, the same carbon goes back into the air, and the energy that was stored in it is released as heat.
"""


def _load(loader: Any, source: str, **options: object) -> Any:
    """Loads a config, a tokenizer or a model, and never runs code from the model's folder."""
    try:
        return loader.from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise Refused(
            f"transformers cannot load {quoted(source)} as a causal language model with a tokenizer: {reason}"
        ) from None


def _gpu() -> tuple[str, str]:
    import torch

    if not torch.cuda.is_available():
        raise MachineLacks("PyTorch cannot use a GPU here. Install a CUDA build of it.")
    torch.set_float32_matmul_precision("highest")
    return "cuda", torch.cuda.get_device_name()


def _doing(what: str) -> None:
    progress(what, extra_seconds=_SLOW_SECONDS)


def _quantised_outputs(
    model: "torch.nn.Module", tokens: list[int], scheme: Scheme, builder: Builder
) -> tuple["Patch", fidelity.Outputs, fidelity.Outputs, dict[tuple[str, str], float]]:
    """Returns the patch, the simulation's outputs, the kernels' outputs, and each layer's largest kernel error."""
    from cutgen.pytorch import products
    from cutgen.pytorch.quantised import QuantisedBlocks

    prefix, stack = fidelity.stack_of(model)
    blocks = QuantisedBlocks(stack, scheme, str(model.dtype).removeprefix("torch."))
    if not blocks.needs:
        raise Refused(f"the blocks of {type(model).__name__} have no plain linear layer to quantise.")
    patch = blocks.patch
    patch.swapped, patch.left_alone = (
        {f"{prefix}.{layer}": text for layer, text in own.items()} for own in (patch.swapped, patch.left_alone)
    )
    built = products.build(blocks.needs, scheme, len(tokens), builder, _doing)
    _doing("simulating")
    simulated = fidelity.outputs_of(model, tokens)
    blocks.kernels, errors = built, dict.fromkeys(simulated, 0.0)

    def after(layer: str, stage: str) -> None:
        errors[layer, stage] = max(errors[layer, stage], blocks.worst_error())
        progress("running the quantised model", extra_seconds=_LAYER_SECONDS)

    progress("running the quantised model", extra_seconds=_LAYER_SECONDS)
    return patch, simulated, fidelity.outputs_of(model, tokens, after), errors


def _dequantising(source: str, settings: Mapping[str, Any], quantise: str | None) -> dict[str, Any]:
    """Returns settings that load gpt-oss's MXFP4 experts as plain weights. That model has no 16-bit original."""
    if settings.get("quant_method") != "mxfp4":
        raise Refused(f"{source} is quantised, so it has no fp32 form. Give the original model, and --quantise.")
    if quantise:
        raise Refused(f"{source} is quantised already, and --quantise rounds a 16-bit model. Drop it.")
    return {**settings, "dequantize": True}


def _step_outputs(
    model: "torch.nn.Module",
    stored: str | None,
    tokens: list[int],
    tuned: str | None,
    quantise: str | None,
    builder: Builder,
) -> tuple[fidelity.Outputs, str | None]:
    """Returns the whole step's outputs; or where the model or the chip has no step, none and the reason.

    `stored` is the quantised checkpoint that the model was dequantised from, if any. The step then runs on that.
    """
    from cutgen.pytorch import decoder

    try:
        planned = plan(stored) if stored else decoder.plan_of_module(model, 1, 1, choices_of(None, quantise, None))
        step = decoder.step_as_tuned(planned, tuned)
        decoder.check_chip(model.device)
        library = decoder.library_for(planned, step, tuned, builder, _doing)
    except (Refused, MachineLacks) as error:
        return {}, str(error)
    _doing("running the whole step")
    shards, index, _ = decoder.weights_of(stored or model, planned, step, 0)
    runner = decoder.Runner(decoder.loaded(library, builder), decoder.uploaded(step, shards, index, model.device))
    return fidelity.step_outputs(runner, fidelity.stack_of(model)[0], tokens), None


def run(
    source: str, tuned: str | None, text: str, dtype: str, compilers: tuple[Any, ...], quantise: str | None = None
) -> Fidelity:
    """Runs the text through the fp32, stock and patched models, with one of them on the GPU at a time."""
    _doing("loading PyTorch")
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device, card = _gpu()
    config = _load(transformers.AutoConfig, source)
    if settings := getattr(config, "quantization_config", None):
        config.quantization_config = _dequantising(source, settings, quantise)
    limit = min(getattr(config.get_text_config(), "max_position_embeddings", MOST_TOKENS), MOST_TOKENS)
    tokens = _load(transformers.AutoTokenizer, source)(text, truncation=True, max_length=limit)["input_ids"]
    if len(tokens) < _FEWEST_TOKENS:
        raise Refused(f"the text has {len(tokens)} tokens, and a check needs at least {_FEWEST_TOKENS}. Give more.")

    def model_in(name: str) -> torch.nn.Module:
        _doing(f"loading the model in {name}")
        loaded = _load(
            transformers.AutoModelForCausalLM, source, config=deepcopy(config), dtype=DTYPES[name].in_torch(torch)
        )
        return loaded.to(device).eval()

    try:
        exact = fidelity.outputs_of(model_in("fp32"), tokens)
        stock = fidelity.outputs_of(model := model_in(dtype), tokens)
    except torch.OutOfMemoryError:
        raise MachineLacks(f"{source} does not fit on {card} in fp32. Check a copy with fewer layers.") from None
    stepped, why_no_step = _step_outputs(
        model, source if settings else None, tokens, tuned, quantise, Builder(*compilers)
    )
    _doing("patching")
    if quantise:
        patch, simulated, patched, errors = _quantised_outputs(model, tokens, SCHEMES[quantise], Builder(*compilers))
    else:
        patch = patch_model(model, tuned, Builder(*compilers), _doing)
        if not patch.swapped:
            raise Refused(f"{tuned} has no kernel for any layer of {source}. Tune that model, at --tp 1.\n{patch}")
        progress("running the patched model", extra_seconds=_LAYER_SECONDS)
        simulated, patched, errors = {}, fidelity.outputs_of(model, tokens), {}
    _doing("comparing")
    layers, top_token = fidelity.compare(exact, stock, patched, simulated, errors)
    step, of_step = fidelity.compare(exact, stock, stepped, simulated, {}) if stepped else ([], {})
    top_token |= {"step": of_step["patched"]} if stepped else {}
    swaps = patch.swapped, patch.left_alone
    return Fidelity(source, card, dtype, len(tokens), layers, top_token, *swaps, quantise, step, why_no_step)


def _dtype(tuned: str | None, asked: str | None) -> str:
    asked = parse_options({"dtype": asked}).get("dtype")
    operations = () if tuned is None else patchable(tuned).operations
    if others := [one.title for one in operations if one.spec.b_dtype not in (*_TYPES, "tf32", "fp32")]:
        raise Refused(f"{tuned} has quantised layers, such as {others[0]}, which no patch swaps. Use --quantise alone.")
    held = {operation.spec.dtype for operation in operations}
    if asked and held and asked not in held:
        raise Refused(f"{tuned} has {' and '.join(sorted(held))} kernels, not {asked}. Drop --dtype, or tune with it.")
    dtype: str = asked or min(held, default=_TYPES[0])
    if dtype not in _TYPES:
        raise Refused(f"a model is checked in {' or '.join(_TYPES)}, against fp32, and not in {dtype}.")
    return dtype


def measure(
    source: str,
    tuned: str | os.PathLike[str] | None,
    text: str | None,
    dtype: str | None,
    builder: Builder,
    on_progress: Callable[[str], object] | None = None,
    quantise: str | None = None,
) -> Fidelity:
    from cutgen.gpu.device import get_device

    if quantise is not None:
        quantise = scheme_name(quantise)
        if tuned is not None:
            raise Refused(f"--quantise builds its own kernels, and would not check those in {tuned}. Drop one of them.")
    folder = None if tuned is None else os.fspath(tuned)
    dtype, path = _dtype(folder, dtype), Path(source).expanduser()
    source = str(path.parent if path.is_file() else path) if path.exists() else source
    require("torch", "transformers")
    get_device()  # before a download
    with Worker(on_progress) as worker:
        compilers = builder.nvcc, builder.ccbin, builder.no_compile
        return worker.call(run, source, folder, TEXT if text is None else text, dtype, compilers, quantise)
