"""The steps of heads.py on a row of latent attention: any columns of Q, then 512 latent values and 64 rotary ones."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from cutgen.core.signature import Argument, Extent
from cutgen.epilogue.bounds import Bounds
from cutgen.epilogue.expected import Expected, OutputPart
from cutgen.epilogue.rows.base import WIDEST_WHOLE_ROW
from cutgen.epilogue.rows.heads import Change, KvCache, OnHeads, QkNorm, Rope, TorchChange, TorchSplit
from cutgen.epilogue.steps import TorchStep

if TYPE_CHECKING:
    from torch import Tensor

LATENT_DIM, ROTARY_DIM = 512, 64
KEY_DIM = LATENT_DIM + ROTARY_DIM

_Q_COLUMNS = Extent("n", plus=-KEY_DIM)
_Q, _K = slice(None, -KEY_DIM), slice(-KEY_DIM, None)
_LATENT, _ROTARY = slice(-KEY_DIM, -ROTARY_DIM), slice(-ROTARY_DIM, None)


def _as_one_head(row: Bounds, columns: slice) -> Bounds:
    return row.map(lambda x: x[:, :, None, columns])


@dataclass(frozen=True)
class _OnLatent(OnHeads):
    """Replaces how a step finds Q and K in a row. A kernel sees the row as heads of the rotary part's size."""

    SIZES: ClassVar[tuple[str, ...]] = ()
    CACHED, CPP_TAIL, USUAL_WIDTH = "k", ", /*kLatent=*/true", 1536 + KEY_DIM
    CHANGED: ClassVar[tuple[str, str, str]] = "", "", ""  # the name by which it changes each part of a row, if it does

    @property
    def keywords(self) -> Mapping[str, int | None]:
        return {}

    def _heads_for(self, given: Mapping[str, int]) -> dict[str, int]:
        return {}

    def nearest_width(self, n: int) -> int:
        return max(-(-n // ROTARY_DIM) * ROTARY_DIM, KEY_DIM)

    def why_not(self, sizes: Mapping[str, int]) -> str | None:
        if (n := sizes["n"]) == (nearest := self.nearest_width(n)):
            return None
        most = f" up to {WIDEST_WHOLE_ROW} with --qk-norm" if self.NEEDS_WHOLE_ROWS else ""
        return (
            f"N is {n}, but with --mla it is a multiple of {ROTARY_DIM} from {KEY_DIM}{most}, such as {nearest}. "
            f"A row ends in {LATENT_DIM} latent values and {ROTARY_DIM} rotary ones."
        )

    def _split(self, part: OutputPart) -> list[Bounds]:
        return [_as_one_head(part.out, columns) for columns in (_Q, _K)]

    def _change_q_and_k(self, part: OutputPart, change: Change) -> Iterator[Expected]:
        parts = zip(self.CHANGED, (_as_one_head(part.out, own) for own in (_Q, _LATENT, _ROTARY)), strict=True)
        part.out = Bounds.joined(*(change(name, own) if name else own for name, own in parts)).map(lambda x: x[:, :, 0])
        return iter(())

    def _split_in_torch(self, torch: ModuleType) -> TorchSplit:
        return lambda value, tensors: (value[..., None, _Q], value[..., None, _K])

    def _change_in_torch(self, torch: ModuleType, change: TorchChange) -> TorchStep:
        changed = self.CHANGED

        def run(value: "Tensor", tensors: dict[str, Any], outputs: dict[str, "Tensor"]) -> Any:
            parts = zip(changed, [value[..., None, own] for own in (_Q, _LATENT, _ROTARY)], strict=True)
            return torch.cat([change(name, own, tensors) if name else own for name, own in parts], -1).squeeze(-2)

        return run


@dataclass(frozen=True)
class LatentNorm(_OnLatent, QkNorm):
    """Applies one RMSNorm to all the columns of Q, and another to the latent values."""

    NEEDS_WHOLE_ROWS, CHANGED = True, ("q", "k", "")

    def nearest_width(self, n: int) -> int:
        return min(super().nearest_width(n), WIDEST_WHOLE_ROW)

    def last_arguments(self, out: Argument) -> list[Argument]:
        q_weight, k_weight, eps = super().last_arguments(out)
        return [replace(q_weight, cols=_Q_COLUMNS), replace(k_weight, cols=Extent.fixed(LATENT_DIM)), eps]


@dataclass(frozen=True)
class LatentRope(_OnLatent, Rope):
    """Turns the rotary values, and leaves the rest of the row."""

    SIZES, CHANGED = ("max_positions",), ("", "", "k")


@dataclass(frozen=True)
class LatentCache(_OnLatent, KvCache):
    """Writes the latent and the rotary values into a paged cache, as one head. Only Q goes on to `out`."""

    SIZES = ("pages", "page")

    def left_of(self, out: Argument) -> Argument:
        return replace(out, cols=_Q_COLUMNS)

    def arguments(self, out: Argument) -> list[Argument]:
        return [replace(super().arguments(out)[0], cols=Extent.fixed(1), inner=Extent.fixed(KEY_DIM))]

    def formula(self, value: str) -> str:
        return f"Q of {value}, whose last {KEY_DIM} columns go to k_cache[slots]"
