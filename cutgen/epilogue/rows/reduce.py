"""The step that leaves one value for each row: its argmax, its log-sum-exp, or a sample from its softmax."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.dtypes import DTYPES
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument
from cutgen.epilogue.bounds import Array, Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart, Reader
from cutgen.epilogue.expr import Call
from cutgen.epilogue.rows.base import RowStep, for_each_row, log_sum_exp, may_win, ranks_of
from cutgen.epilogue.steps import TorchStep, in_blocks

if TYPE_CHECKING:
    from torch import Tensor

_NOISE_ERROR, _LOG_ERROR = 2.0**-13, 2.0**-16  # absolute
_BASELINE_BLOCK = 128
_LOG_ROUNDING = 2.0**-21  # relative
# The hashes' constants, as the signed numbers that numpy and PyTorch both multiply with wrap-around.
_SPLIT_MIX = tuple(word - 2**64 for word in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_TRIPLE = 0xED5AD4BB - 2**32, 0xAC4C1B51 - 2**32, 0x31848BAB


def _folded(words: Any, shift: int, width: int) -> Any:
    return words ^ ((words >> shift) & ((1 << (width - shift)) - 1))


def _split_mix(words: Any) -> Any:
    words = _folded(words + _SPLIT_MIX[0], 30, 64) * _SPLIT_MIX[1]
    return _folded(_folded(words, 27, 64) * _SPLIT_MIX[2], 31, 64)


def _random_bits(seed: Any, offset: Any, columns: Any, to_int32: Callable[[Any], Any]) -> Any:
    """Returns an int32 for each column of each row, from int64 arrays or tensors. steps/reduce.hpp draws the same."""
    both = _split_mix(_split_mix(seed) + offset)
    bits = _folded(to_int32(both) + to_int32(columns), 17, 32) * _TRIPLE[0]
    bits = (_folded(bits, 11, 32) ^ to_int32(both >> 32)) * _TRIPLE[1]
    return _folded(bits, 15, 32) * _TRIPLE[2]


def gumbel(seed: Array, offset: Array, columns: Array) -> Array:
    bits = _random_bits(seed, offset, columns, lambda words: words.astype(np.int32)).view(np.uint32)
    fraction, exponent = np.frexp(bits)
    uniform = (np.ldexp(np.floor(fraction * 2**24), exponent - 24) + 0.5) * 2.0**-32  # cut to fp32's 24 bits
    return np.asarray(-np.log(-np.log1p(-uniform)))


@dataclass(frozen=True)
class Reduce(RowStep):
    RULE, WHAT, OPTION, HEADER, REGISTERS = "reduce", "--reduce", "reduce", "reduce.hpp", 16
    MERGES = True

    def left_of(self, out: Argument) -> None:
        return None

    def nearest_width(self, n: int) -> int:
        return max(n, 1)

    def why_not(self, sizes: Mapping[str, int]) -> str | None:
        return None if sizes["n"] else "N is 0, and a reduction needs at least one column."


@dataclass(frozen=True)
class LogSumExp(Reduce):
    INSTRUCTIONS = 8

    @property
    def cpp(self) -> str:
        return "Reduce<cutgen::step::Reduction::logsumexp, Type::int32>"

    @property
    def sums(self) -> bool:
        return True

    def arguments(self, out: Argument) -> list[Argument]:
        return [for_each_row("out", "output", "fp32", out)]

    def formula(self, value: str) -> str:
        return f"logsumexp({value})"

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        value, low, high = map(log_sum_exp, part.out.ends)
        error = np.where(np.isfinite(value), _LOG_ERROR + _LOG_ROUNDING * np.abs(value), 0)
        is_unsure = np.any(np.broadcast_to(part.out.may_be_nan, part.out.value.shape), -1, keepdims=True)
        if part.other_columns:  # they can only add to it
            value, high, is_unsure = value * np.nan, np.full_like(high, np.inf), is_unsure | np.isnan(value)
        yield Expected("out", (*part.index[:2], None), Bounds(value, low - error, high + error, is_unsure))

    def in_torch(self, torch: ModuleType) -> TorchStep:
        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> "Tensor":
            outputs["out"] = value.logsumexp(-1)
            return value

        return run


@dataclass(frozen=True)
class Argmax(Reduce):
    """Returns the lowest column that has the row's largest value, counted from `col_offset`, and that value."""

    SIZES = ("col_offset",)
    id_dtype: str

    @property
    def cpp(self) -> str:
        return f"Reduce<cutgen::step::Reduction::{type(self).__name__.lower()}, Type::{self.id_dtype}>"

    @property
    def keywords(self) -> Mapping[str, int | None]:
        return {"col_offset": 0}

    def arguments(self, out: Argument) -> list[Argument]:
        return [for_each_row("out", "output", self.id_dtype, out), for_each_row("value", "output", "fp32", out)]

    def formula(self, value: str) -> str:
        return f"col_offset + argmax({value})"

    def sizes_for(self, given: Mapping[str, int]) -> dict[str, int]:
        return {"col_offset": given.get("col_offset", 0)}

    def _scores(self, values: Bounds, columns: Array, read: Reader, part: OutputPart) -> Bounds:
        """Returns what is maximised, for some of a part's columns."""
        return values

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        index, first, columns = (*part.index[:2], None), part.sizes["col_offset"], part.columns
        scores = self._scores(part.out, columns, part.read, part)
        ranks, rivals, _ = ranks_of(scores)

        def chosen(read_after: Reader) -> tuple[Array, Bounds]:
            """Returns the stored columns, kept within the row, and their scores."""
            stored = np.clip(read_after("out", *index) - first, 0, part.sizes["n"] - 1).astype(np.int64)
            own, places = scores, stored
            if part.other_columns:
                wanted, places = np.unique(stored, return_inverse=True)
                own = self._scores(part.other_columns(read_after, wanted), wanted, read_after, part)
            return stored, own.map(lambda x: np.take_along_axis(x, places.reshape(stored.shape), -1))

        def ids(read_after: Reader) -> Bounds:
            stored, own = chosen(read_after)
            is_right = may_win(ranks_of(own)[2], stored, rivals, columns)
            return Bounds.exactly(first + np.where(is_right, stored, columns[ranks.argmax(-1, keepdims=True)]))

        yield Expected("out", index, ids)
        yield Expected("value", index, lambda read_after: chosen(read_after)[1])

    def in_torch(self, torch: ModuleType) -> TorchStep:
        id_dtype = DTYPES[self.id_dtype].in_torch(torch)

        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> "Tensor":
            # torch.compile gives a whole argmax one block for each row, so this takes two stages.
            maxima, places = in_blocks(torch, value, _BASELINE_BLOCK, -torch.inf).max(-1)
            outputs["value"], block = maxima.max(-1)
            ids = block * _BASELINE_BLOCK + places.gather(-1, block[..., None])[..., 0]
            outputs["out"] = (ids + tensors["col_offset"]).to(id_dtype)
            return value

        return run


@dataclass(frozen=True)
class Sample(Argmax):
    """The argmax of x + temperature * Gumbel noise, which is a draw from softmax(x / temperature)."""

    INSTRUCTIONS = 24

    def last_arguments(self, out: Argument) -> list[Argument]:
        counters = (for_each_row(name, "index", "int64", out) for name in ("seed", "offset"))
        return [for_each_row("temperature", "input", "fp32", out), *counters]

    def formula(self, value: str) -> str:
        return super().formula(f"({value}) + temperature * gumbel(seed, offset, col_offset + col)")

    def draw(self, name: str, shape: Shape, rng: Generator) -> ArrayLike | None:
        return rng.choice([0, 0.6, 1, 1.5], shape) if name == "temperature" else None

    def arrange(self, arrays: Mapping[str, Array], sizes: Mapping[str, int], is_wild: bool, rng: Generator) -> None:
        for name in ("seed", "offset"):
            arrays[name][...] = rng.integers(*((-(2**63), 2**63) if is_wild else (0, 1000)), arrays[name].shape)

    def _scores(self, values: Bounds, columns: Array, read: Reader, part: OutputPart) -> Bounds:
        temperature, seed, offset = (read(name, *part.index[:2]) for name in ("temperature", "seed", "offset"))
        noise = Bounds.around(gumbel(seed, offset, part.sizes["col_offset"] + columns), _NOISE_ERROR)
        known = {"x": values, "noise": noise, "temperature": Bounds.exactly(np.fmax(temperature, 0))}
        return bound(Call("add", ("x", Call("mul", ("temperature", "noise")))), known)

    def in_torch(self, torch: ModuleType) -> TorchStep:
        choose = super().in_torch(torch)

        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> "Tensor":
            columns = torch.arange(value.shape[-1], device=value.device) + tensors["col_offset"]
            bits = _random_bits(tensors["seed"][..., None], tensors["offset"][..., None], columns, lambda x: x.int())
            uniform = (bits.float() + 0.5) * 2.0**-32 + (bits < 0)
            noise = -(-(-uniform).log1p()).log()
            return choose(value + tensors["temperature"][..., None].clamp(min=0) * noise, tensors, outputs)

        return run
