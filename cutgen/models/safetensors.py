"""Reads safetensors files a tensor at a time, and makes the header of one that is written as a stream.

The safetensors package can do neither for numpy's FP8 types.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from cutgen.core.documents import decoding
from cutgen.core.errors import Refused, reading

_TYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _TYPES.items()}
_LENGTH_BYTES, _MOST_HEADER_BYTES = 8, 100_000_000
_FIX = "Copy or download it again."


def numpy_type(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(frozen=True)
class Entry:
    path: Path
    code: str
    shape: tuple[int, ...]
    offset: int

    def read(self) -> np.ndarray:
        if self.code not in _TYPES:
            raise Refused(f"{self.path} holds {self.code} values, which cutgen does not read.")
        with reading(self.path):
            return np.fromfile(
                self.path, numpy_type(_TYPES[self.code]), math.prod(self.shape), offset=self.offset
            ).reshape(self.shape)


def entries_of(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Returns a file's tensors and its metadata, and refuses a file that does not hold all that it lists."""
    with reading(path, _FIX), decoding(path, _FIX), path.open("rb") as file:
        start, size = file.read(_LENGTH_BYTES), path.stat().st_size
        if start == b"version ":
            raise Refused(f"{path} is a Git LFS pointer, and not the weights. Run `git lfs pull`.")
        if (length := int.from_bytes(start, "little")) > min(size, _MOST_HEADER_BYTES):
            raise ValueError("it does not start with a safetensors header")
        header, entries = json.loads(file.read(length)), {}
        metadata = dict(header.pop("__metadata__", None) or {})
        for name, own in header.items():
            first, end = (_LENGTH_BYTES + length + int(offset) for offset in own["data_offsets"])
            entries[name] = entry = Entry(path, own["dtype"], tuple(map(int, own["shape"])), first)
            if end > size:
                raise ValueError(f"it ends before {name} does")
            if entry.code in _TYPES and end - first != math.prod(entry.shape) * numpy_type(_TYPES[entry.code]).itemsize:
                raise ValueError(f"the size of {name} is not that of its shape")
        return entries, metadata


def header_for(tensors: Mapping[str, tuple[np.dtype, tuple[int, ...]]], metadata: Mapping[str, str]) -> bytes:
    """Returns the start of a file in which these tensors follow in order."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, (dtype, shape) in tensors.items():
        first, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": [first, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
