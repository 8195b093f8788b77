"""These functions are cutgen's Python interface."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from cutgen.core.errors import os_errors
from cutgen.core.options import KernelOptions
from cutgen.families import checking, family
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import check_destination
from cutgen.runtime.kernel import Kernel
from cutgen.runtime.tuned import Tuned
from cutgen.store import dispatch

if TYPE_CHECKING:
    from torch import nn

    from cutgen.export.shipped.patching import Patch
    from cutgen.pytorch.fidelity import Fidelity


def check(**options: Unpack[KernelOptions]) -> checking.Verdict:
    """Says whether the options make a valid kernel, without compiling."""
    return checking.check(options)


def generate(**options: Unpack[KernelOptions]) -> str:
    """Returns the CUDA source of the kernel that the options describe."""
    recipe = checking.check(options).accepted()
    return family(recipe.spec.family).source(recipe).text


@os_errors()
def build(
    *,
    name: str | None = None,
    output: str | os.PathLike[str] | None = None,
    verify: bool = True,
    nvcc: str | None = None,
    ccbin: str | None = None,
    no_compile: bool = False,
    **options: Unpack[KernelOptions],
) -> Kernel:
    """Compiles a kernel, or takes it from the cache. With a matching GPU, verifies it once for that card model."""
    recipe, builder = checking.check(options).accepted(), Builder(nvcc, ccbin, no_compile)
    if output is not None:
        check_destination(Path(output))
    kernel = Kernel(builder.build(recipe, name).artifact)
    if verify and kernel.why_not_runnable() is None:
        from cutgen.gpu.kernel import find_device

        card = find_device(kernel.artifact).name
        if not builder.cache.has_passed(kernel.artifact, card):
            kernel.verify()
            builder.cache.record_pass(kernel.artifact, card)
    return kernel if output is None else Kernel(kernel.artifact.save(Path(output)))


@os_errors()
def load(folder: str | os.PathLike[str], *, constant_b: bool = False) -> Kernel | Tuned:
    """Opens a built kernel or a tuned model. The folder holds native code, so load only what you trust.

    `constant_b` promises that no kernel still in flight writes a weight, which a format 1 tuned folder needs for speed.
    """
    if Path(folder, dispatch.FILE_NAME).exists():
        return Tuned.load(folder, constant_b=constant_b)
    return Kernel.load(folder)


@os_errors()
def patch(model: "nn.Module", tuned: str | os.PathLike[str] | None = None, *, constant_b: bool = False) -> "Patch":
    """Swaps a PyTorch model's linear layers and MLPs for fused kernels, in place. Print the result to see what it did.

    `tuned` is a folder from `cutgen tune`. Without one, kernels are chosen by the cost model, built and verified now.
    `constant_b` promises that no kernel still in flight writes a weight.
    """
    from cutgen.pytorch.patch import patch_model

    return patch_model(model, tuned, Builder(), constant_b=constant_b)


@os_errors()
def verify_model(
    model: str | os.PathLike[str],
    tuned: str | os.PathLike[str] | None = None,
    *,
    text: str | None = None,
    dtype: str | None = None,
    quantise: str | None = None,
) -> "Fidelity":
    """Runs text through a causal language model in fp32, as it is, and patched. Raises WrongResult, naming the first
    layer that the patch makes too far from fp32. `model` is a folder or a Hugging Face name.

    With `quantise` (fp8, fp8-block, int8 or int4) the kernels are quantised, and compared with a simulation.
    """
    from cutgen.pytorch.verify import measure

    fidelity = measure(os.fspath(model), tuned, text, dtype, Builder(), quantise=quantise)
    fidelity.check()
    return fidelity
