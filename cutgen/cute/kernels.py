"""Finds the layouts of a built kernel, or says by name that they are not known."""

import os
from pathlib import Path

from cutgen.core.arch import ARCHS
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.errors import Refused
from cutgen.core.spec import Recipe
from cutgen.cute import blackwell_kernels, hopper_kernels, mma_kernels, simt_kernels
from cutgen.cute.kernel_parts import KernelLayouts
from cutgen.jit.artifact import Artifact
from cutgen.runtime.kernel import Kernel

_FLOATS = ("bf16", "fp16", "tf32")
_MMA_SYNC = ("sm_80", "sm_86", "sm_89", "sm_100a", "sm_120a")

# The chips, mainloop and operand types of each kind of GEMM kernel.
_KNOWN = (
    (("sm_90a",), "builder", _FLOATS, hopper_kernels.builder_kernel),
    (("sm_90a",), "cute", (*_FLOATS, *LARGEST), hopper_kernels.cute_kernel),
    (("sm_100a",), "builder", (*_FLOATS, "e4m3", "e5m2"), blackwell_kernels.blackwell_kernel),
    (_MMA_SYNC, "cute", (*_FLOATS, "int8"), mma_kernels.mma_kernel),
    ((*_MMA_SYNC, "sm_90a"), "cute", ("fp32",), simt_kernels.simt_kernel),
)


def layouts_of(recipe: Recipe) -> KernelLayouts:
    spec, config = recipe.spec, recipe.config
    is_plain = spec.family == "gemm" and DTYPES[spec.b_dtype].bits == DTYPES[spec.dtype].bits
    for archs, mainloop, dtypes, describe in _KNOWN if is_plain else ():
        if config.arch in archs and config.arch in ARCHS and config.mainloop == mainloop and spec.dtype in dtypes:
            return describe(spec, config)
    types = spec.dtype if spec.b_dtype == spec.dtype else f"{spec.dtype} by {spec.b_dtype}"
    raise Refused(
        f"cutgen cannot show the layouts of the {config.mainloop} mainloop's {types} {spec.family} kernel for "
        f"{config.arch}. Its kernel.cu names the C++ types, and `cutgen layout` reads what cute::print makes of them."
    )


def kernel_layouts(kernel: Kernel | str | os.PathLike[str]) -> KernelLayouts:
    """The shared memory, stage budget and thread map of a kernel, or of the folder that holds one."""
    artifact = kernel.artifact if isinstance(kernel, Kernel) else Artifact.open(Path(kernel))
    found = layouts_of(artifact.recipe)
    for what in ("smem_bytes", "stages", "threads"):
        if (built := getattr(artifact.report, what)) != getattr(found, what):
            raise Refused(
                f"{artifact.name} was compiled with {what} {built:,}, and this cutgen would give it "
                f"{getattr(found, what):,}. Its layouts may differ too, so run `cutgen build` again."
            )
    return found
