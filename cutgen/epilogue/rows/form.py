"""Reads the options that ask for row steps, for every family that has them."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from cutgen.core.dtypes import FLOATS, ID_DTYPES, KV_DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options, show
from cutgen.core.spec import View
from cutgen.epilogue.rows.base import RowStep
from cutgen.epilogue.rows.heads import KvCache, QkNorm, Rope
from cutgen.epilogue.rows.latent import ROTARY_DIM, LatentCache, LatentNorm, LatentRope
from cutgen.epilogue.rows.reduce import Argmax, LogSumExp, Sample
from cutgen.epilogue.rows.router import MOST_EXPERTS, Router

_ON_HEADS = ("qk_norm", "rope", "kv_cache")
STEP_OPTIONS = (*_ON_HEADS, "router", "reduce")
_USUAL_HEAD, _WIDEST_HEAD, _HEAD_UNIT = 128, 256, 8  # a warp holds a head, and each lane 8 of its columns

# Each option that only describes a step, and the options that ask for such a step.
_DESCRIBES = {
    **dict.fromkeys(("head_dim", "kv_heads", "mla"), _ON_HEADS),
    **dict.fromkeys(("rotary_dim", "rope_dtype"), ("rope",)),
    **dict.fromkeys(("kv_dtype", "page_size"), ("kv_cache",)),
    **dict.fromkeys(("top_k", "renormalise", "router_bias", "router_groups"), ("router",)),
    "id_dtype": ("rope", "kv_cache", "router", "reduce", "gather"),
}


@dataclass(frozen=True)
class RowForm(View):
    """The traits of the row steps. Each is also the name of its option."""

    head_dim: int = 0
    qk_norm: bool = False
    norm_offset: bool = False
    rope: Literal["neox", "interleaved"] | None = None
    rotary_dim: int = 0
    rope_dtype: str | None = None
    kv_cache: bool = False
    kv_dtype: str | None = None
    router: Literal["softmax", "sigmoid"] | None = None
    top_k: int = 0
    renormalise: bool = False
    router_bias: bool = False
    router_groups: tuple[int, int] | None = None
    reduce: Literal["argmax", "logsumexp", "sample"] | None = None
    id_dtype: str | None = None
    mla: bool = False

    @property
    def ids(self) -> str:
        return self.id_dtype or "int32"

    def row_steps(self, weight_dtype: str) -> list[RowStep]:
        """Returns the steps in the order that they run."""
        steps: list[RowStep] = []
        norm, rope, cache = (LatentNorm, LatentRope, LatentCache) if self.mla else (QkNorm, Rope, KvCache)
        head_dim = ROTARY_DIM if self.mla else self.head_dim
        if self.qk_norm:
            steps.append(norm(head_dim, weight_dtype, self.norm_offset))
        if self.rope:
            rotary_dim, table = self.rotary_dim or head_dim, self.rope_dtype or "fp32"
            steps.append(rope(head_dim, rotary_dim, self.rope == "interleaved", table, self.ids))
        if self.kv_dtype:
            steps.append(cache(head_dim, self.kv_dtype, self.ids))
        if self.router:
            groups, kept = self.router_groups or (1, 1)
            steps.append(Router(self.router, self.top_k, self.renormalise, self.router_bias, groups, kept, self.ids))
        if self.reduce:
            steps.append(
                {"argmax": Argmax(self.ids), "logsumexp": LogSumExp(), "sample": Sample(self.ids)}[self.reduce]
            )
        return steps


TAKES = frozenset({*(field.name for field in fields(RowForm)), *_DESCRIBES})


def _flag(name: str) -> str:
    return OPTIONS[name].flag


def asked_for(options: Options) -> str | None:
    """Returns the first option that asks for a row step."""
    return next((name for name in STEP_OPTIONS if options.get(name)), None)


def _head_traits(options: Options, out_dtype: str) -> dict[str, Any]:
    for name in ("head_dim", "rotary_dim", "kv_heads"):
        if options.get("mla") and name in options:
            raise Refused(f"--mla has one head of 512 latent values and 64 rotary ones. Drop {_flag(name)}.", name)
    head_dim = options.get("head_dim", _USUAL_HEAD)
    if head_dim % _HEAD_UNIT or head_dim > _WIDEST_HEAD:
        raise Refused(
            f"--head-dim is a multiple of {_HEAD_UNIT} up to {_WIDEST_HEAD}, and {head_dim} is not.", "head_dim"
        )
    rotary_dim = options.get("rotary_dim", head_dim)
    if rotary_dim % 2 or rotary_dim > head_dim:
        raise Refused(f"--rotary-dim is even and at most --head-dim, {head_dim}; {rotary_dim} is not.", "rotary_dim")
    table = options.get("rope_dtype", "fp32")
    if table not in FLOATS:
        raise Refused(f"--rope-dtype is one of {', '.join(FLOATS)}, not {table}.", "rope_dtype")
    cache = options.get("kv_dtype", "fp16" if out_dtype == "fp16" else "bf16")
    if cache not in KV_DTYPES:
        raise Refused(f"--kv-dtype is one of {', '.join(KV_DTYPES)}, not {cache}.", "kv_dtype")
    return {
        "head_dim": not options.get("mla") and head_dim,
        "rotary_dim": rotary_dim < head_dim and rotary_dim,
        "rope_dtype": table != "fp32" and table,
        "kv_dtype": options.get("kv_cache") and cache,
    }


def _router_traits(options: Options) -> dict[str, Any]:
    if "top_k" not in options:
        raise Refused("--router needs --top-k, the experts that each token uses.", "router")
    groups, kept = options.get("router_groups", (1, 1))
    if kept > groups:
        message = f"--router-groups is the groups and then how many are kept, such as 8x4; not {groups}x{kept}."
        raise Refused(message, "router_groups")
    if groups * -(-options["top_k"] // kept) > MOST_EXPERTS:
        message = f"--router-groups {show((groups, kept))} would need over {MOST_EXPERTS} experts. Keep more groups."
        raise Refused(message, "router_groups")
    return {"router_groups": kept < groups and (groups, kept)}


def traits(options: Options, out_dtype: str) -> dict[str, Any]:
    """Returns the row steps' traits in one spelling, and refuses the options that do not go together."""
    for name, steps in _DESCRIBES.items():
        if options.get(name) and not any(options.get(step) for step in steps):
            wanted = " or ".join(map(_flag, (step for step in steps if step != "gather")))
            raise Refused(f"{_flag(name)} means nothing without {wanted}. Add one, or drop it.", name)
    if options.get("id_dtype", "int32") not in ID_DTYPES:
        raise Refused("--id-dtype is int32 or int64.", "id_dtype")
    asked = [name for name in STEP_OPTIONS if options.get(name)]
    if len(asked) > 1 and asked[-1] not in _ON_HEADS:
        raise Refused(f"{_flag(asked[-1])} cannot follow {_flag(asked[0])}. Drop one.", asked[-1])
    if asked and out_dtype not in FLOATS:
        fix = "For an FP8 cache, give --kv-dtype." if "kv_cache" in asked else "Drop one."
        option = "scale_out" if "scale_out" in options else "out_dtype"
        raise Refused(f"{_flag(asked[0])} cannot have an {out_dtype} output. {fix}", option)
    own = {field.name: options.get(field.name) for field in fields(RowForm)}
    own["id_dtype"] = options.get("id_dtype") == "int64" and "int64"
    if asked and asked[0] in _ON_HEADS:
        own |= _head_traits(options, out_dtype)
    return own | (_router_traits(options) if "router" in asked else {})
