"""The steps on a merged QKV, whose row is the heads of Q, then `kv_heads` of K, then as many of V."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.epilogue.bounds import Array, Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart, Reader, picked_rows
from cutgen.epilogue.expr import Call
from cutgen.epilogue.norm import norm_bounds
from cutgen.epilogue.rows.base import RowStep, for_each_row, rows_in_torch, scalar, scatter_wild
from cutgen.epilogue.steps import TorchStep

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Takes "q" or "k", and those heads. The second also takes the tensors by name.
Change = Callable[[str, Bounds], Bounds]
TorchChange = Callable[[str, "Tensor", dict[str, Any]], "Tensor"]
TorchSplit = Callable[["Tensor", dict[str, Any]], Sequence["Tensor"]]

_HEADS_PER_KV_HEAD = 6  # in a row, where four heads of Q share each of K and V
USUAL_PAGE, _MOST_TESTED_POSITIONS = 16, 8192


@dataclass(frozen=True)
class OnHeads(RowStep):
    SIZES: ClassVar[tuple[str, ...]] = ("kv_heads",)
    ROOM = 1
    CACHED: ClassVar[str] = "kv"  # the parts of a row that follow Q
    CPP_TAIL: ClassVar[str] = ""  # of the template's arguments
    head_dim: int

    @property
    def keywords(self) -> Mapping[str, int | None]:
        return {"kv_heads": None}

    def _heads_for(self, given: Mapping[str, int]) -> dict[str, int]:
        heads = given["n"] // self.head_dim
        return {"kv_heads": given.get("kv_heads", max(heads // _HEADS_PER_KV_HEAD, int(heads > 1)))}

    def sizes_for(self, given: Mapping[str, int]) -> dict[str, int]:
        return self._heads_for(given)

    def nearest_width(self, n: int) -> int:
        return n and max(-(-n // self.head_dim), 3) * self.head_dim

    def why_not(self, sizes: Mapping[str, int]) -> str | None:
        heads, rest = divmod(sizes["n"], self.head_dim)
        if rest:
            return f"N is {sizes['n']}, which is not a whole number of heads of {self.head_dim}. Check --head-dim."
        if 2 * sizes["kv_heads"] > heads:
            return f"N is only {heads} heads of {self.head_dim} for Q, K and V, so --kv-heads is at most {heads // 2}."
        return None

    def _split(self, part: OutputPart) -> list[Bounds]:
        """Returns Q, K and V, each of shape (batches, rows, heads, head_dim)."""
        batches, rows, n = part.out.value.shape
        heads, kv_heads = n // self.head_dim, part.sizes["kv_heads"]
        ends = 0, heads - 2 * kv_heads, heads - kv_heads, heads
        whole = part.out.map(lambda x: x.reshape(batches, rows, heads, self.head_dim))
        return [whole.map(partial(np.take, indices=np.arange(ends[i], ends[i + 1]), axis=2)) for i in range(3)]

    def _change_q_and_k(self, part: OutputPart, change: Change) -> Iterator[Expected]:
        q, k, v = self._split(part)
        part.out = Bounds.joined(*(own.map(_merge_heads) for own in (change("q", q), change("k", k), v)))
        return iter(())

    def _split_in_torch(self, torch: ModuleType) -> TorchSplit:
        head_dim = self.head_dim
        return lambda value, tensors: _heads_in_torch(torch, value, head_dim, tensors["kv_heads"])[:3]

    def _change_in_torch(self, torch: ModuleType, change: TorchChange) -> TorchStep:
        split = self._split_in_torch(torch)

        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> _Heads:
            q, k, v = split(value, tensors)
            return _Heads(change("q", q, tensors), change("k", k, tensors), v, torch.cat)

        return run


def _merge_heads(values: Array) -> Array:
    return values.reshape(*values.shape[:2], values.shape[2] * values.shape[3])


class _Heads(NamedTuple):
    """Holds a row's parts between steps in PyTorch, since joining them each time costs a pass over memory."""

    q: "Tensor"
    k: "Tensor"
    v: "Tensor"
    cat: Callable[..., "Tensor"]

    def to(self, dtype: "torch.dtype") -> "Tensor":
        return self.cat([self.q.to(dtype), self.k.to(dtype), self.v.to(dtype)], -2).flatten(-2)


def _heads_in_torch(torch: ModuleType, value: "Tensor | _Heads", head_dim: int, kv_heads: int) -> _Heads:
    if isinstance(value, _Heads):
        return value
    heads = value.unflatten(-1, (-1, head_dim))
    q, k, v = heads.split_with_sizes([heads.shape[-2] - 2 * kv_heads, kv_heads, kv_heads], -2)
    return _Heads(q, k, v, torch.cat)


@dataclass(frozen=True)
class QkNorm(OnHeads):
    """Applies an RMSNorm to each head of Q and of K."""

    RULE, WHAT, OPTION, HEADER, REGISTERS = "qk-norm", "--qk-norm", "qk_norm", "qk_norm.hpp", 16
    dtype: str  # of the weights
    has_offset: bool

    @property
    def cpp(self) -> str:
        return f"QkNorm<{self.head_dim}, Type::{self.dtype}, /*kOffset=*/{str(self.has_offset).lower()}{self.CPP_TAIL}>"

    @property
    def sums(self) -> bool:
        return True

    def last_arguments(self, out: Argument) -> list[Argument]:
        weight = Argument("", "input", self.dtype, None, Extent.fixed(self.head_dim), is_aligned=True)
        return [replace(weight, name="q_norm_weight"), replace(weight, name="k_norm_weight"), scalar("eps")]

    def formula(self, value: str) -> str:
        return f"qk_norm({value})"

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        def normalise(name: str, heads: Bounds) -> Bounds:
            weight = part.read(f"{name}_norm_weight", part.index[0])[:, None]
            return norm_bounds(heads, "rms", part.read("eps"), weight, None, self.has_offset)

        return self._change_q_and_k(part, normalise)

    def in_torch(self, torch: ModuleType) -> TorchStep:
        offset = float(self.has_offset)

        def normalise(name: str, x: "Tensor", tensors: dict[str, Any]) -> "Tensor":
            weight = tensors[name + "_norm_weight"].float() + offset
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + tensors["eps"]) * weight

        return self._change_in_torch(torch, normalise)


@dataclass(frozen=True)
class Rope(OnHeads):
    """Turns pairs of columns in each head of Q and of K, by the angles of the row's position."""

    RULE, WHAT, OPTION, HEADER, REGISTERS = "rope", "--rope", "rope", "rope.hpp", 32
    SIZES: ClassVar[tuple[str, ...]] = ("kv_heads", "max_positions")
    rotary_dim: int
    is_interleaved: bool
    dtype: str  # of the table
    id_dtype: str

    @property
    def cpp(self) -> str:
        kind = f"/*kInterleaved=*/{str(self.is_interleaved).lower()}"
        types = f"Type::{self.dtype}, Type::{self.id_dtype}"
        return f"Rope<{self.head_dim}, {self.rotary_dim}, {kind}, {types}{self.CPP_TAIL}>"

    def last_arguments(self, out: Argument) -> list[Argument]:
        table = Extent("max_positions"), Extent.fixed(self.rotary_dim)
        return [
            for_each_row("positions", "index", self.id_dtype, out),
            Argument("cos_sin", "input", self.dtype, *table, is_aligned=True),
        ]

    def formula(self, value: str) -> str:
        return f"rope({value}, cos_sin[positions])"

    def sizes_for(self, given: Mapping[str, int]) -> dict[str, int]:
        return super().sizes_for(given) | {"max_positions": min(given["m"] + 9, _MOST_TESTED_POSITIONS)}

    def arrange(self, arrays: Mapping[str, Array], sizes: Mapping[str, int], is_wild: bool, rng: Generator) -> None:
        arrays["positions"][...] = rng.integers(0, sizes["max_positions"], arrays["positions"].shape)
        if is_wild:
            scatter_wild(arrays["positions"], sizes["max_positions"], rng)

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        (batches, rows, _), half, turned = part.index, self.rotary_dim // 2, np.arange(self.rotary_dim)
        table = picked_rows(
            part.read, "cos_sin", part.sizes["max_positions"], batches, part.read("positions", batches, rows)
        )
        angle, partner = (turned // 2, turned ^ 1) if self.is_interleaved else (turned % half, np.roll(turned, half))
        cosines, sines = table[:, :, None, angle], table[:, :, None, half + angle] * np.sign(turned - partner)
        rotation = Call("add", (Call("mul", ("x", "cos")), Call("mul", ("partner", "sin"))))

        def turn(_: str, heads: Bounds) -> Bounds:
            known = {"x": heads.map(lambda x: x[..., turned]), "partner": heads.map(lambda x: x[..., partner])}
            known |= {"cos": Bounds.exactly(cosines), "sin": Bounds.exactly(sines)}
            return Bounds.joined(bound(rotation, known), heads.map(lambda x: x[..., self.rotary_dim :]))

        return self._change_q_and_k(part, turn)

    def in_torch(self, torch: ModuleType) -> TorchStep:
        head_dim, rotary_dim, is_interleaved = self.head_dim, self.rotary_dim, self.is_interleaved

        def turn(_: str, heads: "Tensor", tensors: dict[str, Any]) -> "Tensor":
            axis, pairs = (-1, (-1, 2)) if is_interleaved else (-2, (2, -1))
            table = rows_in_torch(tensors["cos_sin"], tensors["positions"]).float().unsqueeze(-2)
            cos, sin = (half.unsqueeze(axis) for half in table.chunk(2, -1))
            signs = (2 * torch.arange(2, device=table.device) - 1).unflatten(0, pairs)
            x = heads[..., :rotary_dim].unflatten(-1, pairs)
            x = (x * cos + x.flip(axis) * (sin * signs)).flatten(-2)
            return x if rotary_dim == head_dim else torch.cat([x, heads[..., rotary_dim:]], -1)

        return self._change_in_torch(torch, turn)


@dataclass(frozen=True)
class KvCache(OnHeads):
    """Writes K and V into a paged cache, at each row's slot. Only Q goes on to `out`."""

    RULE, WHAT, OPTION, HEADER = "kv-cache", "--kv-cache", "kv_cache", "kv_cache.hpp"
    SIZES: ClassVar[tuple[str, ...]] = ("kv_heads", "pages", "page")
    INSTRUCTIONS, ROOM = 1, 2
    dtype: str
    id_dtype: str

    @property
    def cpp(self) -> str:
        return f"KvCache<{self.head_dim}, Type::{self.dtype}, Type::{self.id_dtype}{self.CPP_TAIL}>"

    @property
    def keywords(self) -> Mapping[str, int | None]:
        return {"kv_heads": 0}

    def left_of(self, out: Argument) -> Argument:
        return replace(out, cols=Extent("n", less=("kv_heads", 2 * self.head_dim)))

    def arguments(self, out: Argument) -> list[Argument]:
        cache = Argument("", "output", self.dtype, Extent("page"), Extent("kv_heads"), updated=True, is_aligned=True)
        cache = replace(cache, stack=Extent("pages"), inner=Extent.fixed(self.head_dim))
        return [replace(cache, name="k_cache"), replace(cache, name="v_cache")]

    def last_arguments(self, out: Argument) -> list[Argument]:
        scales = [scalar(f"{name}_scale") for name in self.CACHED] if self.dtype in LARGEST else []
        return [for_each_row("slots", "index", self.id_dtype, out), *scales]

    def formula(self, value: str) -> str:
        return f"Q of {value}, whose K and V go to k_cache[slots] and v_cache[slots]"

    def sizes_for(self, given: Mapping[str, int]) -> dict[str, int]:
        page = given.get("page_size", USUAL_PAGE)
        return super().sizes_for(given) | {"pages": given["m"] * given["batch"] // page + 2, "page": page}

    def draw(self, name: str, shape: Shape, rng: Generator) -> ArrayLike | None:
        if name not in ("k_scale", "v_scale"):
            return None
        return rng.uniform(2, 4, shape) / LARGEST[self.dtype]  # a few values saturate

    def arrange(self, arrays: Mapping[str, Array], sizes: Mapping[str, int], is_wild: bool, rng: Generator) -> None:
        slots, page = arrays["slots"], sizes["page"]
        tokens = rng.integers(page) + np.arange(slots.size).reshape(slots.shape)
        slots[...] = rng.permutation(sizes["pages"])[tokens // page] * page + tokens % page
        if is_wild:
            scatter_wild(slots, sizes["pages"] * page, rng)

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        (batches, rows, _), (q, *others), page = part.index, self._split(part), part.sizes["page"]
        slots = part.read("slots", batches, rows)[..., 0]
        for number in np.unique(slots[(slots >= 0) & (slots < part.sizes["pages"] * page)] // page):
            tokens = np.nonzero(slots // page == number)
            for name, heads in zip(self.CACHED, others, strict=True):
                scales = partial(_read, f"{name}_scale") if self.dtype in LARGEST else None
                own = heads.map(partial(_as_one_page, tokens))
                yield Expected(f"{name}_cache", ([number], slots[tokens] % page, None, None), own, scales)
        part.out = q.map(_merge_heads)
        part.index = batches, rows, np.arange(part.out.value.shape[-1])

    def in_torch(self, torch: ModuleType) -> TorchStep:
        split, cached, largest = self._split_in_torch(torch), self.CACHED, LARGEST.get(self.dtype)
        dtype = DTYPES[self.dtype].in_torch(torch)

        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> "Tensor":
            q, *others = split(value, tensors)
            for name, heads in zip(cached, others, strict=True):
                cache, slots = tensors[name + "_cache"], tensors["slots"]
                stored = (heads / tensors[name + "_scale"]).clamp(-largest, largest) if largest else heads
                cache[slots // cache.shape[1], slots % cache.shape[1]] = stored.to(dtype)
                outputs[name + "_cache"] = cache
            return q.flatten(-2)

        return run


def _read(name: str, read: Reader) -> Array:
    return read(name)


def _as_one_page(tokens: tuple[Array, ...], heads: Array) -> Array:
    return heads[tokens][None]
