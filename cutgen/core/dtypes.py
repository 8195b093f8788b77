"""Lists the element types."""

from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import torch


@dataclass(frozen=True)
class DType:
    name: str
    bits: int
    array_name: str  # what numpy, PyTorch and CuPy call the arrays that hold it
    aliases: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def numpy(self) -> "np.dtype":
        import ml_dtypes
        import numpy as np

        return np.dtype(getattr(ml_dtypes, self.array_name, self.array_name))

    def in_torch(self, torch: ModuleType) -> "torch.dtype":
        return getattr(torch, self.array_name)


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bf16", 16, "bfloat16", ("bfloat16",)),
        DType("fp16", 16, "float16", ("float16", "half", "f16")),
        DType("tf32", 32, "float32", ("tfloat32",)),
        DType("fp32", 32, "float32", ("float32", "float", "f32")),
        DType("e4m3", 8, "float8_e4m3fn", ("float8_e4m3fn", "fp8")),
        DType("e5m2", 8, "float8_e5m2", ("float8_e5m2",)),
        DType("int8", 8, "int8"),
        DType("int4", 4, "int4"),
        DType("mxfp4", 4, "float4_e2m1fn"),
        DType("nvfp4", 4, "float4_e2m1fn"),
        DType("int32", 32, "int32"),
        DType("int64", 64, "int64"),
        DType("uint8", 8, "uint8"),
    )
}

# What an epilogue can read and write.
FLOATS = ("bf16", "fp16", "fp32")

# What only a weight can be. It is packed, and has a scale for each group along K.
PACKED = ("int4", "mxfp4", "nvfp4")

# What an id, a position or a slot can be.
ID_DTYPES = ("int32", "int64")

# What a cache of K and V can be.
KV_DTYPES = ("bf16", "fp16", "e4m3", "e5m2")

# The types that a result is quantised to, each with the value that its largest element is scaled to.
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "int8": 127.0}


def default_out_dtype(dtype: str) -> str:
    """Returns the type that an epilogue stores by default, for operands of this type."""
    return "fp32" if dtype == "tf32" else dtype if dtype in FLOATS else "bf16"
