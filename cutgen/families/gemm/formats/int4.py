"""4-bit weights, with a scale and perhaps a zero point for each group along K. cutgen.int4 packs them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Positions, Reader
from cutgen.families.base import Case
from cutgen.families.baselines import Tensors
from cutgen.families.gemm.formats.dense import WeightFormat
from cutgen.int4.weight import CHUNK, CHUNK_WORDS, MIDDLE, from_words, real_values

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_GROUP = 128
_DEVIATION = 5  # of a random value less its zero point


def int4_traits(options: Options) -> dict[str, Any]:
    """Returns a 4-bit B's traits. It refuses what does not go with such a B, and what goes only with one."""
    dtype, layout = options.get("dtype", "bf16"), options.get("layout", "rcr")
    if dtype == "int4":
        raise Refused("only B can be int4. Give --b-dtype int4, with --dtype bf16 or fp16.", "dtype")
    if options.get("b_dtype") != "int4":
        for name in filter(options.get, ("group_size", "zero_b")):
            raise Refused(f"{OPTIONS[name].flag} describes a 4-bit weight. Add --b-dtype int4, or drop it.", name)
        return {}
    if dtype not in ("bf16", "fp16"):
        raise Refused(f"int4 weights go with --dtype bf16 or fp16, not {dtype}.", "dtype")
    if layout[1] != "c":
        raise Refused(f"a packed int4 B is K-major. Use --layout {layout[0]}c{layout[2]}.", "layout")
    if options.get("scale_b"):
        raise Refused("an int4 B has a scale for each --group-size of K. Drop --scale-b.", "scale_b")
    return {"group_size": options.get("group_size", _DEFAULT_GROUP), "zero_b": options.get("zero_b", False)}


@dataclass(frozen=True)
class Int4(WeightFormat):
    HEADER, FEED, DECODER = "int4.hpp", "registers", "w4::Loop"
    group: int
    has_zeros: bool

    @property
    def cpp(self) -> str:
        return f"Int4</*GroupSize=*/{self.group}, /*HasZeros=*/{str(self.has_zeros).lower()}>"

    @property
    def formula(self) -> str:
        return f"((b - {'b_zero' if self.has_zeros else MIDDLE}) * b_scale)"

    @property
    def group_size(self) -> int:
        return self.group

    @property
    def group_entries(self) -> tuple[int, ...]:
        return (2, 1) if self.has_zeros else (2,)

    def arguments(self) -> list[Argument]:
        """Returns the words, the scales and any zero points. No checkpoint's own tensor has the words' three axes."""
        n, groups = Extent("n"), Extent("k", group=self.group)
        words = Argument("b", "weight", "int32", n, Extent("k", group=CHUNK), inner=Extent.fixed(CHUNK_WORDS))
        zeros = [Argument("b_zero", "weight", "int8", groups, n)] if self.has_zeros else []
        return [words, Argument("b_scale", "weight", self.spec.dtype, groups, n), *zeros]

    def draw(self, case: Case, name: str, shape: Shape, rng: Generator) -> Array | None:
        if name == "b":
            return rng.integers(-(2**31), 2**31, shape, np.int32)
        if name == "b_zero":
            return rng.integers(0, 16, shape, np.int8)
        spread = 1 / (_DEVIATION * math.sqrt(max(case.problem["k"], 1)))
        scales = rng.integers(-2, 3, shape) if case.integers else rng.standard_normal(shape) * spread
        return scales.astype(np.float32).astype(DTYPES[self.spec.dtype].numpy)

    def dense_reader(self, problem: Problem, read: Reader) -> Reader:
        def read_dense(name: str, /, *index: Positions) -> Array:
            if name != "b":
                return read(name, *index)
            batches, depths, cols = index
            values = from_words(read("b", batches, cols).astype(np.int32), problem["k"])
            zeros = read("b_zero", batches, None, cols).mT if self.has_zeros else None
            weight = real_values(values, read("b_scale", batches, None, cols).mT, zeros, self.group, self.spec.dtype)
            return np.asarray(weight, np.float64).mT[:, depths]

        return read_dense

    def dense_tensor(self, tensors: Tensors) -> "Tensor":
        values = from_words(tensors["b"], tensors["a"].shape[-1])
        zeros = tensors["b_zero"].mT if self.has_zeros else None
        return real_values(values, tensors["b_scale"].mT, zeros, self.group, self.spec.dtype).mT
