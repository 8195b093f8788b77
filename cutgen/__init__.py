"""cutgen generates, compiles, verifies and times fused CUTLASS and CuTe kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cutgen.api import build, check, generate, load, patch, verify_model
from cutgen.core.errors import CompileFailed, CutgenError, KernelFailed, KernelHung, MachineLacks, Refused, WrongResult
from cutgen.core.options import KernelOptions
from cutgen.core.spec import Config, Launch, Problem, Spec
from cutgen.core.version import __version__
from cutgen.families.checking import Verdict
from cutgen.runtime.kernel import Kernel
from cutgen.runtime.tuned import Tuned, TunedLayer

if TYPE_CHECKING:
    from cutgen.pytorch.decoder import Decoder

__all__ = [
    "CompileFailed",
    "Config",
    "CutgenError",
    "Decoder",
    "Kernel",
    "KernelFailed",
    "KernelHung",
    "KernelOptions",
    "Launch",
    "MachineLacks",
    "Problem",
    "Refused",
    "Spec",
    "Tuned",
    "TunedLayer",
    "Verdict",
    "WrongResult",
    "__version__",
    "build",
    "check",
    "generate",
    "load",
    "patch",
    "verify_model",
]


def __getattr__(name: str) -> Any:
    """Imports `Decoder` or a public subpackage on its first use, so that `import cutgen` stays quick."""
    if name == "Decoder":
        return import_module(f"{__name__}.pytorch.decoder").Decoder
    if name not in ("cute", "export", "fp4", "int4", "sparse"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
