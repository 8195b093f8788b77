"""Weights that a kernel decodes in registers to A's type: int4, MXFP4, NVFP4, and FP8 beside 16-bit activations."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator

from cutgen.core.arrays import cast, indices
from cutgen.core.dtypes import DTYPES, PACKED
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Problem
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Positions, Reader
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.base import Case, weight_deviation
from cutgen.families.baselines import Tensors
from cutgen.families.gemm.formats.dense import WeightFormat, block_scales_of_b, blocks_of
from cutgen.fp4 import weight as fp4
from cutgen.int4.weight import CHUNK, CHUNK_WORDS, MIDDLE, from_words, real_values

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULT_GROUP = 128
_DEVIATIONS = {"int4": 5, "fp4": 3}  # of a random value, less any zero point


def is_decoded(dtype: str, b_dtype: str) -> bool:
    return b_dtype in PACKED or (b_dtype == "e4m3" and DTYPES[dtype].bits > 8)


def decoded_traits(options: Options) -> dict[str, Any]:
    """Returns a decoded B's traits. It refuses what does not go with such a B, and what goes only with one."""
    dtype, layout = options.get("dtype", "bf16"), options.get("layout", "rcr")
    b_dtype = options.get("b_dtype", dtype)
    if dtype in PACKED:
        raise Refused(f"only B can be {dtype}. Give --b-dtype {dtype}, with --dtype bf16 or fp16.", "dtype")
    for name in filter(options.get, ("group_size", "zero_b") if b_dtype != "int4" else ()):
        fix = f"{b_dtype} has its own groups, so drop it" if b_dtype in PACKED else "Add --b-dtype int4, or drop it"
        raise Refused(f"{OPTIONS[name].flag} describes a 4-bit weight of integers. {fix}.", name)
    if not is_decoded(dtype, b_dtype):
        return {}
    if dtype not in ("bf16", "fp16"):
        raise Refused(f"{b_dtype} weights go with --dtype bf16 or fp16, not {dtype}.", "dtype")
    if layout[1] != "c":
        raise Refused(f"a {dtype} kernel's {b_dtype} B is K-major. Use --layout {layout[0]}c{layout[2]}.", "layout")
    if b_dtype in PACKED and options.get("scale_b"):
        raise Refused(f"an {b_dtype} B has a scale for each group along K. Drop --scale-b.", "scale_b")
    if b_dtype != "int4":
        return {}
    return {"group_size": options.get("group_size", _DEFAULT_GROUP), "zero_b": options.get("zero_b", False)}


@dataclass(frozen=True)
class Nibbles(WeightFormat):
    """Values of 4 bits, which cutgen.int4 or cutgen.fp4 packs into words."""

    FEED = "registers"

    def arguments(self) -> list[Argument]:
        """Returns the words. No checkpoint's own tensor has their three axes."""
        return [
            Argument("b", "weight", "int32", Extent("n"), Extent("k", group=CHUNK), inner=Extent.fixed(CHUNK_WORDS))
        ]

    def draw(self, case: Case, name: str, shape: Shape, rng: Generator) -> Array | None:
        return rng.integers(-(2**31), 2**31, shape, np.int32) if name == "b" else None

    def decode(self, k: int, arrays: Tensors) -> Any:
        """Returns N x K values from the format's arrays, which are numpy's or PyTorch's."""
        raise NotImplementedError

    def dense_reader(self, problem: Problem, read: Reader) -> Reader:
        def read_dense(name: str, /, *index: Positions) -> Array:
            if name != "b":
                return read(name, *index)
            batches, depths, cols = index
            tables = {own.name: read(own.name, batches, None, cols) for own in self.arguments()[1:]}
            weight = self.decode(problem["k"], {"b": read("b", batches, cols).astype(np.int32), **tables})
            return np.asarray(weight, np.float64).mT[:, depths]

        return read_dense

    def dense_tensor(self, tensors: Tensors) -> "Tensor":
        return self.decode(tensors["a"].shape[-1], tensors).mT


@dataclass(frozen=True)
class Int4(Nibbles):
    HEADER, DECODER = "int4.hpp", "int4.cuh"
    group: int
    has_zeros: bool

    @property
    def cpp(self) -> str:
        return f"Int4</*GroupSize=*/{self.group}, /*HasZeros=*/{str(self.has_zeros).lower()}>"

    @property
    def formula(self) -> str:
        return f"((b - {'b_zero' if self.has_zeros else MIDDLE}) * b_scale)"

    @property
    def span(self) -> int:
        return self.group

    @property
    def span_entries(self) -> tuple[int, ...]:
        return (2, 1) if self.has_zeros else (2,)

    def arguments(self) -> list[Argument]:
        n, groups = Extent("n"), Extent("k", group=self.group)
        zeros = [Argument("b_zero", "weight", "int8", groups, n)] if self.has_zeros else []
        return [*super().arguments(), Argument("b_scale", "weight", self.spec.dtype, groups, n), *zeros]

    def draw(self, case: Case, name: str, shape: Shape, rng: Generator) -> Array | None:
        if name == "b_zero":
            return rng.integers(0, 16, shape, np.int8)
        if name != "b_scale":
            return super().draw(case, name, shape, rng)
        spread = weight_deviation(case.problem) / _DEVIATIONS["int4"]
        scales = rng.integers(-2, 3, shape) if case.integers else rng.standard_normal(shape) * spread
        return scales.astype(np.float32).astype(DTYPES[self.spec.dtype].numpy)

    def decode(self, k: int, arrays: Tensors) -> Any:
        zeros = arrays["b_zero"].mT if self.has_zeros else None
        return real_values(from_words(arrays["b"], k), arrays["b_scale"].mT, zeros, self.group, self.spec.dtype)


@dataclass(frozen=True)
class Fp4(Nibbles):
    HEADER, DECODER = "fp4.hpp", "fp4.cuh"

    @property
    def cpp(self) -> str:
        return f"Fp4</*GroupSize=*/{fp4.GROUP_SIZES[self.spec.b_dtype]}>"

    @property
    def formula(self) -> str:
        return f"(b * b_scale * {self.column_factor})" if self.column_factor else "(b * b_scale)"

    @property
    def span(self) -> int:
        return fp4.SPAN

    @property
    def span_entries(self) -> tuple[int, ...]:
        return (fp4.SPAN // fp4.GROUP_SIZES[self.spec.b_dtype],)

    @property
    def column_factor(self) -> str | None:
        return "b_global_scale" if self.spec.b_dtype == "nvfp4" else None

    def arguments(self) -> list[Argument]:
        spans, inner = Extent("k", group=fp4.SPAN), Extent.fixed(self.span_entries[0])
        scales = Argument("b_scale", "weight", "uint8", spans, Extent("n"), inner=inner, is_aligned=True)
        return [*super().arguments(), scales]

    def draw(self, case: Case, name: str, shape: Shape, rng: Generator) -> Array | None:
        """Draws scales that make whole numbers of the values, or else bring the accumulators near 1."""
        if name != "b_scale":
            return super().draw(case, name, shape, rng)
        spread = (1 if self.column_factor else weight_deviation(case.problem)) / _DEVIATIONS["fp4"]
        wanted = 2.0 ** rng.integers(1, 3, shape) if case.integers else spread * 2 ** rng.uniform(-2, 0.5, shape)
        known = fp4.scale_values(self.spec.b_dtype)
        return np.searchsorted(known[np.isfinite(known)], wanted).astype(np.uint8)

    def decode(self, k: int, arrays: Tensors) -> Any:
        scales = cast(arrays["b_scale"], "uint8")
        return fp4.real_values(fp4.from_words(arrays["b"], k), scales, self.spec.b_dtype, self.spec.dtype)


@dataclass(frozen=True)
class Fp8(WeightFormat):
    """A plain e4m3 matrix. Scales for blocks apply as it is decoded, and any others in the epilogue."""

    HEADER, FEED, DECODER = "fp8.hpp", "registers", "fp8.cuh"
    in_blocks: bool

    @property
    def cpp(self) -> str:
        return f"Fp8</*InBlocks=*/{str(self.in_blocks).lower()}>"

    def later_arguments(self) -> list[Argument]:
        return [block_scales_of_b(self.spec)] if self.in_blocks else []

    def _scaled(self, b: Any, scales: Any) -> Any:
        """Returns the weights as a kernel rounds them. `scales` is blocks of K by N."""
        rows = indices(b.shape[-2], b) // BLOCK
        return cast(cast(b, "float32") * cast(scales, "float32")[..., rows, :], DTYPES[self.spec.dtype].array_name)

    def dense_reader(self, problem: Problem, read: Reader) -> Reader:
        def read_dense(name: str, /, *index: Positions) -> Array:
            if name != "b" or not self.in_blocks:
                return read(name, *index)
            batches, depths, cols = index
            scales = read("b_scale", batches, None, blocks_of(block_scales_of_b(self.spec).cols, problem["n"], cols))
            return np.asarray(self._scaled(read("b", batches, None, cols), scales), np.float64)[:, depths]

        return read_dense

    def dense_tensor(self, tensors: Tensors) -> "Tensor":
        b = tensors["b"]
        if self.in_blocks:
            blocks = blocks_of(block_scales_of_b(self.spec).cols, b.shape[-1], None)
            b = self._scaled(b, tensors["b_scale"][..., blocks.tolist()])
        return cast(b.mT, DTYPES[self.spec.dtype].array_name).mT
