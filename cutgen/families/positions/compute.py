"""What the positions kernel computes: its one Spec, its Signature and its sizes."""

from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Problem, Spec
from cutgen.epilogue.rows.heads import USUAL_PAGE
from cutgen.families.requests import has_shape
from cutgen.families.shared_memory import ceil_div

TAKES = frozenset({"dtype", "pdl", "shape", "batch", "page_size"})
NEVER = 1 << 30  # as `long_after`: no sequence is longer

_CONTEXT = 4096  # the tokens that each timed sequence has before its new ones
_TOKENS, _BATCH = Extent("tokens"), Extent("batch")
_SIGNATURE = Signature(
    ("tokens", "batch", "max_pages", "page", "angles", "long_after"),
    (
        Argument("q_offsets", "index", "int32", None, Extent("batch", plus=1)),
        Argument("lengths", "index", "int32", None, _BATCH),
        Argument("table", "index", "int32", _BATCH, Extent("max_pages")),
        Argument("frequencies", "operand", "fp32", Extent.fixed(2), Extent("angles")),
        Argument("cos_sin", "output", "fp32", _TOKENS, Extent("angles", times=2)),
        Argument("slots", "output", "int32", _TOKENS, None, is_flat=True),
        Argument("every_row", "output", "int32", _TOKENS, None, is_flat=True),
        Argument("last_rows", "output", "int32", _BATCH, None, is_flat=True),
        Argument("magnitude", "input", "fp32", None, None, default=1.0),
    ),
    batched=False,
    keywords=(("tokens", None), ("page", None), ("long_after", NEVER)),
)


def make_spec(options: Options) -> Spec:
    return Spec("positions", "fp32", "fp32", "fp32", "fp32", layout="", epilogue="")


def signature(spec: Spec) -> Signature:
    return _SIGNATURE


def sized(tokens: int, rotary_dim: int, batch: int, page: int = USUAL_PAGE, spare: int = 0) -> Problem:
    """Returns the Problem of `batch` sequences with `tokens` new tokens each. `spare` tokens belong to none."""
    sizes = {"tokens": tokens * batch + spare, "max_pages": ceil_div(_CONTEXT + tokens, page), "page": page}
    return Problem.of(
        m=tokens, n=rotary_dim, k=1, batch=batch, angles=rotary_dim // 2, long_after=_CONTEXT // 2, **sizes
    )


def problem_of(options: Options, spec: Spec) -> Problem | None:
    if not has_shape(options, "batch", "page_size"):
        return None
    if len(options["shape"]) != 2 or options["shape"][1] % 2:
        raise Refused("this --shape is a sequence's new tokens by RoPE's even width, such as 1x128.", "shape")
    tokens, rotary_dim = options["shape"]
    return sized(tokens, rotary_dim, options.get("batch", 1), options.get("page_size", USUAL_PAGE))
