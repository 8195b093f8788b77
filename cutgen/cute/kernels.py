"""Finds the layouts of a built kernel, or says by name that they are not known."""

import os
from pathlib import Path

from cutgen.core.arch import ARCHS
from cutgen.core.errors import Refused
from cutgen.core.spec import Recipe
from cutgen.cute import blackwell_kernels, hopper_kernels, mma_kernels, simt_kernels
from cutgen.cute.kernel_parts import KernelLayouts
from cutgen.families.gemm.form import FP8
from cutgen.families.gemm.kernels import serving
from cutgen.families.gemm.kernels.simt_fma import SimtFma
from cutgen.families.gemm.kernels.sm80_mma import Sm80Mma
from cutgen.families.gemm.kernels.sm90_builder import Sm90Builder
from cutgen.families.gemm.kernels.sm90_wgmma import Sm90Wgmma
from cutgen.families.gemm.kernels.sm100_tcgen05 import Sm100Tcgen05
from cutgen.families.shared_memory import STAGES
from cutgen.jit.artifact import Artifact
from cutgen.runtime.kernel import Kernel

_KNOWN = {
    Sm90Builder: hopper_kernels.builder_kernel,
    Sm90Wgmma: hopper_kernels.cute_kernel,
    Sm100Tcgen05: blackwell_kernels.blackwell_kernel,
    Sm80Mma: mma_kernels.mma_kernel,
    SimtFma: simt_kernels.simt_kernel,
}


def layouts_of(recipe: Recipe) -> KernelLayouts:
    """Returns a kernel's layouts, with the sizes that `check` predicts for it. Empty buffers are left out."""
    spec, config = recipe.spec, recipe.config
    is_gemm = spec.family == "gemm" and config.arch in ARCHS
    kernel = serving(spec, config.arch).get(config.mainloop) if is_gemm else None
    if kernel and type(kernel) in _KNOWN and not (type(kernel) is Sm80Mma and spec.dtype in FP8):
        memory = kernel.shared_memory(spec, config, config.stages)
        buffers, instruction, roles, accumulators = _KNOWN[type(kernel)](spec, config, memory)
        shown, limit = tuple(buffer for buffer in buffers if buffer.bytes), ARCHS[config.arch].smem_per_block
        stages = config.stages, memory[STAGES].size // config.stages, kernel.most_stages(spec, config)
        return KernelLayouts(shown, memory.total, limit, *stages, instruction, tuple(roles), accumulators)
    types = spec.dtype if spec.b_dtype == spec.dtype else f"{spec.dtype} by {spec.b_dtype}"
    raise Refused(
        f"cutgen cannot show the layouts of the {config.mainloop} mainloop's {types} {spec.family} kernel for "
        f"{config.arch}. Its kernel.cu names the C++ types, and `cutgen layout` reads what cute::print makes of them."
    )


def kernel_layouts(kernel: Kernel | str | os.PathLike[str]) -> KernelLayouts:
    """Returns the shared memory, stage budget and thread map of a kernel, or of the folder that holds one."""
    artifact = kernel.artifact if isinstance(kernel, Kernel) else Artifact.open(Path(kernel))
    if artifact.edited:
        raise Refused(f"{artifact.name} was edited, so cutgen does not know its layouts. Give the original's options.")
    layouts = layouts_of(artifact.recipe)
    for what in ("smem_bytes", "stages", "threads"):
        if (built := getattr(artifact.report, what)) != getattr(layouts, what):
            raise Refused(
                f"{artifact.name} was compiled with {what} {built:,}, and this cutgen would give it "
                f"{getattr(layouts, what):,}. Its layouts may differ too, so run `cutgen build` again."
            )
    return layouts
