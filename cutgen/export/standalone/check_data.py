"""Writes check.bin: the arguments on which a standalone `main` runs its kernel, and the bounds of sampled outputs.

The file is little-endian 64-bit words, in the order in which main.cpp reads them. A run of bytes has its length first,
and is padded to a whole word.
"""

import struct
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.bounds import Array, Bounds, bound, rounded
from cutgen.epilogue.expected import Expected
from cutgen.epilogue.expr import Call
from cutgen.families import family
from cutgen.families.comparison import poison_of
from cutgen.gpu.bench import WEIGHT_BYTES, launches_in_graph
from cutgen.gpu.workload_data import WorkloadData

FORMAT = 1
POOL_LENGTH = 65_521  # a prime, and short enough to keep the file small
_SAMPLE_ROWS = 32
_WORD = 8


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _run(content: bytes) -> bytes:
    return _words(len(content)) + content + bytes(-len(content) % _WORD)


def _is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iu"


def _ranks(values: Array, dtype: np.dtype[Any]) -> Array:
    """Returns integers in the order of the stored values, so that `main` needs no code for each type."""
    bits = values.astype(dtype).view(f"i{dtype.itemsize}").astype(np.int64)
    return np.where(bits < 0, -(bits & np.iinfo(f"i{dtype.itemsize}").max), bits) if _is_float(dtype) else bits


def _written(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Returns the least and greatest rank of an element that no longer holds poison. In int8, poison is a result."""
    largest = int(np.iinfo(f"i{dtype.itemsize}").max)
    return 1 - largest if _is_float(dtype) else poison_of(dtype)[1] + (dtype.itemsize > 1), largest


def _scales(data: WorkloadData, part: Expected, parts: list[Expected]) -> Bounds:
    """Returns the range of the scales that a quantised output may be stored with. It is NaN where none is known."""

    def at_end(end: int) -> Array:
        def read(name: str, /, *index: Any) -> Any:
            if (argument := data.arguments[name]).role != "output":
                return data.read(name, *index)
            known: dict[int, float] = {}
            for other in parts:
                if other.name == name and isinstance(other.bounds, Bounds):
                    offsets = data.offsets(argument, other.index)
                    values = np.broadcast_to(other.bounds.ends[end], offsets.shape)
                    known.update(zip(offsets.flat, values.flat, strict=True))
            return np.vectorize(lambda offset: known.get(offset, np.nan), [float])(data.offsets(argument, index))

        assert part.scales
        return part.scales(read)

    return Bounds(at_end(0), at_end(1), at_end(2))


def _samples(data: WorkloadData, part: Expected, parts: list[Expected]) -> Array:
    """Returns a row for each element: its offset, its least and greatest rank, and whether its value is checked."""
    argument = data.arguments[part.name]
    dtype, offsets = DTYPES[argument.dtype].numpy, data.offsets(argument, part.index)
    bounds = part.bounds if isinstance(part.bounds, Bounds) else Bounds.exactly(np.nan)  # several choices are right
    if part.scales:
        bounds = bound(Call("div", ("x", "scale")), {"x": bounds, "scale": _scales(data, part, parts)})
    bounds = bounds.broadcast_to(offsets.shape)
    is_exact = dtype.kind == "i" and dtype.itemsize > 1
    is_known = ~(np.isnan(bounds.value) if is_exact else bounds.may_be_nan | np.isnan(bounds.low))
    with np.errstate(all="ignore"):
        ends = [_ranks(bounds.value if is_exact else rounded(end, dtype), dtype) for end in (bounds.low, bounds.high)]
    low, high = (np.where(is_known, end, widest) for end, widest in zip(ends, _written(dtype), strict=True))
    return np.stack([offsets, low, high, is_known], -1).reshape(-1, 4).astype("<i8")


def _argument(data: WorkloadData, argument: Argument, parts: list[Expected]) -> bytes:
    dtype, pool = DTYPES[argument.dtype].numpy, data.pools.get(argument.name)
    if argument.is_scalar:
        return _words(0) + struct.pack("<d", float(data.pools[argument.name][0]))
    batch, row, col = data.strides(argument)[:3]
    pitch = data.pitch(argument) if argument.role == "weight" else 0
    pattern = bytes([poison_of(dtype)[0]]) * _WORD if pool is None else pool.tobytes()
    samples = b"".join(_samples(data, part, parts).tobytes() for part in parts if part.name == argument.name)
    layout = _words(1, row, col, batch, data.size_of(argument), pitch, dtype.itemsize, _is_float(dtype))
    return layout + _run(pattern) + _run(samples)


def check_data(spec: Spec, problem: Problem) -> bytes:
    kind = family(spec.family)
    if not kind.flops(problem):
        raise Refused(f"{kind.describe(problem)} has no work to check or time. Give a --shape without a zero.")
    data = WorkloadData(spec, problem, WEIGHT_BYTES, POOL_LENGTH)
    parts, signature = data.expected(_SAMPLE_ROWS), data.signature
    return b"".join(
        [
            _words(FORMAT, len(signature.sizes), len(signature.arguments)),
            _run(kind.describe(problem).encode()),
            _words(data.copies, launches_in_graph(data), kind.flops(problem), data.bytes_moved),
            _words(*(problem[size] for size in signature.sizes)),
            *(_argument(data, argument, parts) for argument in signature.arguments),
        ]
    )
