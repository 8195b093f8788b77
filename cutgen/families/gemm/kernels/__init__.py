"""The GEMM kernels, each in a module named for its chip and its instruction, and which of them serve a Spec."""

from functools import cache, lru_cache

from cutgen.core.arch import ARCHS
from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.spec import Config, Spec
from cutgen.families.gemm.form import weight_format
from cutgen.families.gemm.kernels.base import GemmKernel
from cutgen.families.gemm.kernels.simt_fma import SimtFma
from cutgen.families.gemm.kernels.sm80_mma import Sm80Mma, Sm80MmaDecoding
from cutgen.families.gemm.kernels.sm90_builder import Sm90Builder
from cutgen.families.gemm.kernels.sm90_wgmma import Sm90Wgmma
from cutgen.families.gemm.kernels.sm90_wgmma_rs import Sm90WgmmaRs
from cutgen.families.gemm.kernels.sm90_wgmma_sp import Sm90WgmmaSparse
from cutgen.families.gemm.kernels.sm100_tcgen05 import Sm100Tcgen05

KERNELS = (
    *(Sm90Wgmma(), Sm90Builder(), Sm100Tcgen05(), Sm80Mma(), SimtFma()),  # for dense weights
    *(Sm90WgmmaRs(), Sm80MmaDecoding(), Sm90WgmmaSparse()),  # for packed ones
)


@cache
def _serving(arch: str, dtype: str, feed: str = GemmKernel.FEED) -> dict[str, GemmKernel]:
    return {kernel.MAINLOOP: kernel for kernel in KERNELS if kernel.serves(ARCHS[arch], dtype) and feed == kernel.FEED}


def check_type(options: Options) -> None:
    """Refuses a type that the chip has no kernel for. A weight format has rules of its own."""
    arch, dtype = options["arch"], options.get("dtype", "bf16")
    if _serving(arch, dtype) or min(DTYPES[dtype].bits, DTYPES[options.get("b_dtype", dtype)].bits) < 8:
        return
    types = ", ".join(name for name in DTYPES if _serving(arch, name))
    message = f"there are no {dtype} kernels yet for {arch}, where --dtype is one of {types}."
    if chips := ", ".join(name for name in ARCHS if _serving(name, dtype)):
        message += f" They exist for --arch {chips}."
    if DTYPES[dtype].bits == 8:
        message += " On 8-bit tensor cores, B must be K-major."
    raise Refused(message, "dtype")


@lru_cache(maxsize=256)
def serving(spec: Spec, arch: str) -> dict[str, GemmKernel]:
    """Returns the kernels for a Spec's types and weight format on a chip, by their --mainloop."""
    kernels = _serving(arch, spec.dtype, weight_format(spec).FEED)
    return {name: kernel for name, kernel in kernels.items() if DTYPES[spec.b_dtype].bits <= kernel.WIDEST_B}


def kernels_for(spec: Spec, given: Options) -> list[GemmKernel]:
    check_type({"arch": given["arch"], "dtype": spec.dtype, "b_dtype": spec.b_dtype})
    kernels, name = serving(spec, given["arch"]), given.get("mainloop")
    if not kernels:
        chips = ", ".join(arch for arch in ARCHS if serving(spec, arch))
        raise Refused(f"kernels for {spec.dtype} by {spec.b_dtype} need --arch {chips}, not {given['arch']}.", "arch")
    if name and name not in kernels:
        raise Refused(
            f"there is no {name} mainloop for {spec.b_dtype} on {given['arch']}. Use --mainloop {', '.join(kernels)}.",
            "mainloop",
        )
    able = [kernel for kernel in kernels.values() if not kernel.lacking(spec)]
    return [kernels[name]] if name else able or list(kernels.values())


def kernel_of(spec: Spec, config: Config) -> GemmKernel:
    return serving(spec, config.arch)[config.mainloop]
