"""The step that turns a row of logits into the ids and weights of its experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.dtypes import DTYPES
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Extent
from cutgen.epilogue.bounds import Array, Bounds, bound
from cutgen.epilogue.expected import Expected, OutputPart, Reader
from cutgen.epilogue.expr import Call
from cutgen.epilogue.quantise import sum_bounds
from cutgen.epilogue.rows.base import WIDEST_WHOLE_ROW, RowStep, log_sum_exp, may_win, ranks_of, scalar
from cutgen.epilogue.steps import TorchStep

if TYPE_CHECKING:
    from torch import Tensor

MOST_EXPERTS = WIDEST_WHOLE_ROW
_SOFTMAX_ERROR, _FLUSHED = 2.0**-15, 2.0**-118  # relative; and the scores that may become zero
_TINY_SUM = float(np.float32(1e-20))  # keeps weights that are all zero from becoming NaN


def _softmax(logits: Bounds) -> Bounds:
    with np.errstate(all="ignore"):
        total, least, most = map(log_sum_exp, logits.ends)
        value, low, high = (
            np.where(np.isfinite(total), np.exp(end - shift), np.nan)
            for end, shift in zip(logits.ends, (total, most, least), strict=True)
        )
        is_unsure = np.any(logits.may_be_nan | ~np.isfinite(least + most), -1, keepdims=True)
    return Bounds(
        value, np.maximum(low * (1 - _SOFTMAX_ERROR) - _FLUSHED, 0), high * (1 + _SOFTMAX_ERROR) + _FLUSHED, is_unsure
    )


@dataclass(frozen=True)
class Router(RowStep):
    """Chooses the `top_k` best experts, within the best `kept` of `groups` equal groups."""

    RULE, WHAT, OPTION, HEADER, REGISTERS = "router", "--router", "router", "router.hpp", 96
    NEEDS_WHOLE_ROWS, INSTRUCTIONS, USUAL_WIDTH = True, 160, 128
    scoring: str  # softmax or sigmoid
    top_k: int
    renormalises: bool
    has_bias: bool
    groups: int
    kept: int
    id_dtype: str

    @property
    def cpp(self) -> str:
        flags = f"/*kRenormalises=*/{str(self.renormalises).lower()}, /*kHasBias=*/{str(self.has_bias).lower()}"
        scoring = f"cutgen::step::Scoring::{self.scoring}"
        return f"Router<{scoring}, {self.top_k}, {flags},\n          {self.groups}, {self.kept}, Type::{self.id_dtype}>"

    @property
    def sums(self) -> bool:
        return self.scoring == "softmax" or self.renormalises

    @property
    def fewest(self) -> int:
        """Returns the fewest experts from which it can choose."""
        return self.groups * max(-(-self.top_k // self.kept), 2 if self.has_bias and self.groups > 1 else 1)

    def left_of(self, out: Argument) -> None:
        return None

    def arguments(self, out: Argument) -> list[Argument]:
        outputs = ("topk_ids", self.id_dtype), ("topk_weights", "fp32")
        return [Argument(name, "output", dtype, out.rows, Extent.fixed(self.top_k)) for name, dtype in outputs]

    def last_arguments(self, out: Argument) -> list[Argument]:
        bias = [Argument("router_bias", "input", "fp32", None, out.cols)] if self.has_bias else []
        return [*bias, scalar("routed_scale", 1.0)]

    def formula(self, value: str) -> str:
        within = f", within {self.kept} of {self.groups} groups" if self.groups > 1 else ""
        return f"the top {self.top_k} of {self.scoring}({value}){' + router_bias' if self.has_bias else ''}{within}"

    def nearest_width(self, n: int) -> int:
        return min(-(-max(n, self.fewest) // self.groups), MOST_EXPERTS // self.groups) * self.groups

    def why_not(self, sizes: Mapping[str, int]) -> str | None:
        if (n := sizes["n"]) == self.nearest_width(n):
            return None
        groups = f", in {self.groups} equal groups" if self.groups > 1 else ""
        return f"this router takes from {self.fewest} to {MOST_EXPERTS} experts{groups}, and N is {n}."

    def draw(self, name: str, shape: Shape, rng: Generator) -> ArrayLike | None:
        spread = 0.2 if self.scoring == "sigmoid" else 0.02  # as large as the differences between the best scores
        return rng.standard_normal(shape) * spread if name == "router_bias" else None

    def _group_ranks(self, choice: Bounds) -> tuple[Array, Array, Array]:
        """Returns the ranks of what each group counts for."""
        grouped = choice.map(lambda x: x.reshape(*x.shape[:2], self.groups, -1))
        value, low, high = (np.sort(end, -1) for end in grouped.ends)
        places = -1, -2 if self.has_bias and self.groups > 1 else -1
        first, second = (Bounds(value[..., i], low[..., i], high[..., i], grouped.may_be_nan.any(-1)) for i in places)
        return ranks_of(bound(Call("add", ("x", "y")), {"x": first, "y": second}))

    def _right_ids(self, choice: Bounds, stored: Array) -> Array:
        """Returns the stored ids where they may be right, and otherwise the reference's."""
        (value, low, high), columns = ranks_of(choice), np.arange(choice.value.shape[-1])
        group_of, order = columns // (len(columns) // self.groups), np.arange(self.groups)
        of_group, least, most = self._group_ranks(choice)

        def is_kept(own: Array, rivals: Array) -> Array:
            own, rivals = own[..., None], rivals[..., None, :]
            beaten = np.where(order < order[:, None], rivals >= own, (rivals > own) & (order != order[:, None]))
            return np.asarray(beaten.sum(-1) < self.kept)

        value = np.where(is_kept(of_group, of_group)[..., group_of], value, -np.inf)
        reference = np.argsort(-value, -1, kind="stable")[..., : self.top_k]
        ids = np.clip(stored, 0, columns[-1]).astype(np.int64)
        used = is_kept(least, most) | (group_of[ids][..., None] == order).any(-2)
        is_right = (used.sum(-1, keepdims=True) <= self.kept) & (ids == stored).all(-1, keepdims=True)
        rivals, is_open = np.where(used[..., group_of], low, -np.inf), is_kept(most, least)[..., group_of]
        for rank in range(self.top_k):
            own = ids[..., rank, None]
            is_right &= np.take_along_axis(is_open, own, -1) & may_win(
                np.take_along_axis(high, own, -1), own, rivals, columns
            )
            rivals, is_open = np.where(columns == own, -np.inf, rivals), is_open & (columns != own)
        return np.where(is_right, ids, reference)

    def expected(self, part: OutputPart) -> Iterator[Expected]:
        logits, index, scale = part.out, (*part.index[:2], None), Bounds.exactly(part.read("routed_scale"))
        scores = _softmax(logits) if self.scoring == "softmax" else bound(Call("sigmoid", ("x",)), {"x": logits})
        choice = logits
        if self.has_bias:
            known = {"x": scores, "bias": Bounds.exactly(part.read("router_bias", index[0]))}
            choice = bound(Call("add", ("x", "bias")), known)

        def weights(read_after: Reader) -> Bounds:
            ids = read_after("topk_ids", *index).astype(np.int64)
            known = {"x": scores.map(lambda x: np.take_along_axis(x, ids, -1)), "scale": scale}
            if self.renormalises:
                total = replace(sum_bounds(known["x"], None), may_be_nan=known["x"].may_be_nan.any(-1, keepdims=True))
                known["scale"] = bound(Call("div", ("scale", Call("add", ("sum", _TINY_SUM)))), known | {"sum": total})
            return bound(Call("mul", ("x", "scale")), known)

        yield Expected(
            "topk_ids", index, lambda read: Bounds.exactly(self._right_ids(choice, read("topk_ids", *index)))
        )
        yield Expected("topk_weights", index, weights)

    def in_torch(self, torch: ModuleType) -> TorchStep:
        is_softmax, top_k, groups, kept = self.scoring == "softmax", self.top_k, self.groups, self.kept
        has_bias, renormalises, id_dtype = self.has_bias, self.renormalises, DTYPES[self.id_dtype].in_torch(torch)

        def top(values: "Tensor", count: int) -> tuple["Tensor", "Tensor"]:
            """Takes one maximum at a time, which torch.compile fuses into one kernel, as it does not topk."""
            picks, columns = [], torch.arange(values.shape[-1], device=values.device)
            for _ in range(count):
                picks.append(values.max(-1, keepdim=True))
                values = values.masked_fill(columns == picks[-1][1], -torch.inf)
            return torch.cat([pick[0] for pick in picks], -1), torch.cat([pick[1] for pick in picks], -1)

        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> "Tensor":
            scores = value.softmax(-1) if is_softmax else value.sigmoid()
            choice = scores + tensors["router_bias"] if has_bias else scores
            if kept < groups:
                grouped = choice.unflatten(-1, (groups, -1))
                worth = top(grouped, 2)[0].sum(-1) if has_bias else grouped.amax(-1)
                is_kept = torch.zeros_like(worth, dtype=torch.bool).scatter(-1, top(worth, kept)[1], True)
                choice = grouped.where(is_kept[..., None], -torch.inf).flatten(-2)
            best, ids = top(choice, top_k)
            best = scores.gather(-1, ids) if has_bias else best
            best = best / (best.sum(-1, keepdim=True) + _TINY_SUM) if renormalises else best
            outputs["topk_ids"], outputs["topk_weights"] = ids.to(id_dtype), best * tensors["routed_scale"]
            return value

        return run
