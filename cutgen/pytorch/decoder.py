"""Builds a model's step and loads its weights, for use from Python."""

import ctypes
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cutgen import models
from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import KernelFailed, MachineLacks, Refused, os_errors, quoted
from cutgen.export import evidence, untuned
from cutgen.export.library import Library, collect, is_tuned, library_of
from cutgen.export.package import sizes_of
from cutgen.export.shipped.decoder import Sizes, StepRunner
from cutgen.families.pipeline import Builder
from cutgen.models import packed, packing
from cutgen.models.checkpoint import Checkpoint, eos_token_ids
from cutgen.models.layer import Plan
from cutgen.models.model import Model
from cutgen.models.planning import plan_for_step
from cutgen.models.safetensors import numpy_type
from cutgen.models.step import Step, step_of
from cutgen.pytorch.loading import load_once, require
from cutgen.store.dispatch import Dispatch

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Progress = Callable[[str], object]


def _as_numpy(tensor: "Tensor") -> np.ndarray:
    import torch

    if tensor.is_meta:
        raise Refused("some of the model's weights are offloaded or were never loaded. Give its folder instead.")
    octets: np.ndarray = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return octets.view(numpy_type(str(tensor.dtype).removeprefix("torch."))).reshape(tuple(tensor.shape))


def plan_of_module(model: "torch.nn.Module", tp: int, ep: int, choices: Mapping[str, str | None]) -> Plan:
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        raise Refused(f"a model is a folder, a Hugging Face name or a transformers model, and not {quoted(model)}.")
    if hasattr(model, "peft_config"):
        raise Refused("the model has PEFT adapters, which the step would leave out. Call merge_and_unload() first.")
    config = json.loads(model.config.to_json_string(use_diff=False))
    config |= {"dtype": str(model.dtype).removeprefix("torch."), "architectures": [type(model).__name__]}
    name = type(model).__name__
    types = choices["dtype"], choices["quantise"], choices["kv_dtype"]
    return plan_for_step(Model(name, config, tp, *types, ep=ep), Path(name))


def checkpoint_of(model: "torch.nn.Module") -> Checkpoint:
    return Checkpoint(type(model).__name__, {name: partial(_as_numpy, own) for name, own in model.state_dict().items()})


def check_chip(device: "torch.device") -> None:
    import torch

    if torch.cuda.get_device_capability(device) != HOPPER.capability:
        raise MachineLacks(f"a whole step needs a Hopper GPU, and this is {torch.cuda.get_device_name(device)}.")


def step_as_tuned(plan: Plan, tuned: str | os.PathLike[str] | None) -> Step:
    """Returns a model's step, in its batch-invariant form if the folder was tuned for that."""
    stored = Dispatch.open(Path(tuned)).model if tuned is not None and is_tuned(tuned) else None
    if plan.model and stored and stored.get("batch_invariant"):
        plan = plan_for_step(replace(plan.model, batch_invariant=True), Path(plan.name))
    return step_of(plan)


def library_for(
    plan: Plan, step: Step, tuned: str | os.PathLike[str] | None, builder: Builder, on_progress: Progress = len
) -> Library:
    """Returns the step's operations: the tuned folder's where it has them, and otherwise the cost model's."""
    if tuned is not None and not is_tuned(tuned):
        raise Refused(f"{os.fspath(tuned)} is one kernel. Give a folder that `cutgen tune` wrote.")
    held = {} if tuned is None else {own.title: own for own in collect("", tuned).operations}
    held = {name: own for name, own in held.items() if own.routes[0].arch == HOPPER.name}
    kept = {name: held[name] for name, call in step.calls.items() if name in held and held[name].computes(call)}
    other = [call.name for call in plan.calls if call.name in held and not held[call.name].computes(call)]
    if tuned is not None and (other or not kept):
        how = f"its {other[0]} is not this one's" if other else "it has none of this one's layers"
        raise Refused(
            f"{os.fspath(tuned)} is a tune of another model: {how}. Check --tp, --ep, --dtype, --quantise and the chip."
        )
    missing = [call for name, call in step.calls.items() if name not in kept]
    built = untuned.operations_for(missing, HOPPER.name, step.calls, builder, on_progress)
    return library_of("", [*kept.values(), *built], step=step)


def loaded(library: Library, builder: Builder) -> tuple[ctypes.CDLL, str, Sizes]:
    assert library.step
    sizes = sizes_of(library.step)
    return load_once(library, builder, lambda path, name: (ctypes.CDLL(path), name, sizes))


def uploaded(step: Step, shards: Iterable[packing.Shards], index: int, device: "torch.device") -> dict[str, "Tensor"]:
    """Returns the weights on a GPU, taking shard `index` of each."""
    import torch

    weights = {}
    for name, arrays in shards:
        dtype, shape = step.weights[name]
        octets = torch.from_numpy(np.require(packing.as_bytes(arrays[index]), requirements="W"))
        weights[name] = octets.to(device).view(DTYPES[dtype].in_torch(torch)).view(shape)
    return weights


def weights_of(
    model: "str | torch.nn.Module", plan: Plan, step: Step, rank: int
) -> tuple[Iterable[packing.Shards], int, list[int]]:
    """Opens a model's weights. Returns their shards, still unread; which of them is this rank's; and the EOS tokens."""
    if not isinstance(model, str):
        generation = getattr(model, "generation_config", None)
        eos = eos_token_ids(generation.to_dict() if generation else {}, step.model.config)
        return packing.Packer(plan, step, checkpoint_of(model)), rank, eos
    if ((folder := packing.folder_of(model)) / packed.FILE_NAME).exists():
        return packing.unpacked(folder, step, [rank]), 0, packed.Packed.open(folder).eos_token_ids
    return packing.Packer(plan, step, Checkpoint.open(folder)), rank, packing.eos_in(folder, plan)


def current_gpu(device: "torch.device | str | int | None" = None) -> "torch.device":
    import torch

    if not torch.cuda.is_available():
        raise MachineLacks("PyTorch cannot use a GPU here. Install a CUDA build of it, on a machine with a GPU.")
    if (wanted := torch.device("cuda" if device is None else device)).type != "cuda":
        raise Refused(f"a step runs on a GPU, and the device is {wanted}.")
    return torch.device("cuda", torch.cuda.current_device() if wanted.index is None else wanted.index)


class Runner(StepRunner):
    _Refused, _Failed = Refused, KernelFailed


class Decoder(Runner):
    """Runs a model's whole step, through the C function that `cutgen export` writes.

    `model` is a checkpoint's folder, a packed folder, a Hugging Face name or a transformers model, whose weights are
    copied. `tuned` is a folder from `cutgen tune`. Any kernel that it lacks is chosen by the cost model and built now,
    and unless `verify` is off, verified once for each model of card.
    """

    @os_errors()
    def __init__(
        self,
        model: "str | os.PathLike[str] | torch.nn.Module",
        tuned: str | os.PathLike[str] | None = None,
        quantise: str | None = None,
        *,
        dtype: object = None,
        kv_dtype: object = None,
        device: "torch.device | str | int | None" = None,
        tp: int = 1,
        ep: int = 1,
        rank: int = 0,
        all_reduce: Callable[["Tensor"], object] | None = None,
        all_gather: Callable[["Tensor", "Tensor"], object] | None = None,
        verify: bool = True,
    ) -> None:
        for name, shared, degree in (("tp", "model", tp), ("ep", "experts", ep)):
            if type(degree) is not int or degree < 1:
                raise Refused(f"{name} counts the GPUs that share the {shared}, and cannot be {quoted(degree)}.")
        if isinstance(model, str | os.PathLike):
            model = os.fspath(model)
            plan = models.plan(model, tp, dtype, quantise, kv_dtype, ep)
        else:
            plan = plan_of_module(model, tp, ep, models.choices_of(dtype, quantise, kv_dtype))
            device = model.device if device is None and model.device.type == "cuda" else device
        step, builder = step_as_tuned(plan, tuned), Builder()
        if rank not in range(plan.tp):
            raise Refused(f"rank is {quoted(rank)}, and must be from 0 to {plan.tp - 1}.")
        if plan.tp > 1 and not (all_reduce and all_gather):
            raise Refused(f"the model is split over {plan.tp} GPUs. Pass all_reduce and all_gather.")
        require("torch")
        check_chip(gpu := current_gpu(device))
        shards, index, eos = weights_of(model, plan, step, rank)
        library = library_for(plan, step, tuned, builder)
        library = evidence.verify_the_rest(library) if verify else library
        super().__init__(loaded(library, builder), uploaded(step, shards, index, gpu), eos, all_reduce, all_gather)
