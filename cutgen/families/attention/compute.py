"""What an attention kernel computes: its options, its Spec and Signature, and its score as the kernel evaluates it."""

import keyword
from dataclasses import replace
from functools import lru_cache

import numpy as np

from cutgen.core.dtypes import KV_DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import Option, Options
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Input, Spec, traits_of
from cutgen.core.spellings import dtype_among, number, one_of, switch, text
from cutgen.epilogue.expr import Call, Expr, fold, names, to_text
from cutgen.epilogue.ops import RESERVED, Op
from cutgen.epilogue.parse import MAX_LENGTH, parse
from cutgen.families.attention.form import Form
from cutgen.families.requests import declared_inputs

HEAD_DIMS = (64, 96, 128, 256)
MAX_TOKENS = 1 << 30
MAX_INPUTS = 4
VARIABLES = ("score", "head", "heads", "q_pos", "k_pos")  # in the order that the kernel passes them

_MLA_HEAD_DIMS = (192, 512, 576)
_NO_MLA = "DeepSeek's multi-head latent attention (MLA) is not supported yet"
_ARGUMENTS = "q k v q_offsets k_offsets table lengths scale k_scale v_scale sinks out lse"
_SIZES = "tokens keys kv_heads batch pages page max_pages"
_RESERVED = {*f"{_ARGUMENTS} {_SIZES} inf stream self".split(), *VARIABLES, *RESERVED, *keyword.kwlist}

OPTIONS = (
    Option("head_dim", "spec", number(1, 4096), "N", "Size of a head: 128 (default). Attention also has 64, 96, 256."),
    Option("mask", "spec", one_of("causal", "none"), "KIND", "Attention's mask: causal (default) or none."),
    Option("window", "spec", number(1, MAX_TOKENS // 2), "N", "Keys that a query sees, counting its own position."),
    Option("score", "spec", text, "EXPR", 'What goes into the softmax, such as "50 * tanh(score / 50)".'),
    Option("paged", "spec", switch, None, "K and V are a paged cache, with a block table."),
    Option("kv_dtype", "spec", dtype_among(*KV_DTYPES), "TYPE", "Type of K and V: that of Q, e4m3 or e5m2."),
    Option("sinks", "spec", switch, None, "Each head has a logit that joins the softmax and has no value."),
    Option("lse", "spec", switch, None, "Also return each row's log-sum-exp."),
    Option("mla", "spec", switch, None, "Multi-head latent attention, which is refused for now."),
    Option("heads", "problem", number(1, 1 << 16), "N", "Query heads, with --shape. Default: 32."),
    Option("kv_heads", "problem", number(1, 1 << 16), "N", "Heads of K and V, with --shape. Attention's default: all."),
    Option("page_size", "problem", number(1, MAX_TOKENS), "N", "Tokens in a page, with --shape. Default: 16."),
)  # fmt: skip
TAKES = frozenset(
    {"dtype", "input", "constant_b", "batch_invariant", "tile", "stages", "split_k", "pdl", "shape", "batch"}
)


def _types(options: Options) -> tuple[str, str]:
    dtype = options.get("dtype", "bf16")
    if dtype not in ("bf16", "fp16"):
        raise Refused(f"attention's --dtype is bf16 or fp16, not {dtype}. For an FP8 cache, give --kv-dtype.", "dtype")
    kv_dtype = options.get("kv_dtype", dtype)
    if kv_dtype not in (dtype, "e4m3", "e5m2"):
        raise Refused(f"--kv-dtype is {dtype} like Q, e4m3 or e5m2, not {kv_dtype}.", "kv_dtype")
    return dtype, kv_dtype


def _head_dim(options: Options) -> int:
    if options.get("mla"):
        raise Refused(f"{_NO_MLA}. Drop --mla for ordinary or grouped-query attention.", "mla")
    head_dim = int(options.get("head_dim", 128))
    if head_dim not in HEAD_DIMS:
        mla = f" {_NO_MLA}." if head_dim in _MLA_HEAD_DIMS else ""
        raise Refused(f"--head-dim is one of {', '.join(map(str, HEAD_DIMS))}, not {head_dim}.{mla}", "head_dim")
    return head_dim


def _score(options: Options) -> tuple[Expr, tuple[Input, ...]]:
    inputs: dict[str, Input] = {}
    for name, (shape, dtype) in declared_inputs(options).items():
        if name in _RESERVED:
            raise Refused(f"an input cannot be called {name}, which already means something. Rename it.", "input")
        if shape not in ("scalar", "n"):
            raise Refused(f"a score's input has the shape scalar, or n for one value a head, not {shape}.", "input")
        if shape == "scalar" and dtype not in (None, "fp32"):
            raise Refused(f"a score's scalar is fp32, not {dtype}.", "input")
        inputs[name] = Input(name, shape, dtype or "fp32")
    if len(inputs) > MAX_INPUTS:
        raise Refused(f"a score reads at most {MAX_INPUTS} inputs.", "input")
    expr = parse(options.get("score", "score"), [*VARIABLES, *inputs], option="score")
    used = names(expr)
    if "score" not in used:
        raise Refused("--score never reads score, the scaled product of a query and a key. Add it.", "score")
    if unused := [name for name in inputs if name not in used]:
        raise Refused(f"the score never reads --input {unused[0]}. Use it in --score, or drop it.", "input")
    return expr, tuple(inputs[name] for name in used if name in inputs)


def make_spec(options: Options) -> Spec:
    head_dim, (dtype, kv_dtype), (expr, inputs) = _head_dim(options), _types(options), _score(options)
    mask = options.get("mask", "causal")
    if "window" in options and mask != "causal":
        raise Refused("a --window ends at the query's own position, so it needs --mask causal.", "mask")
    given = {name: options.get(name) for name in ("window", "paged", "sinks", "lse")}
    return Spec(
        family="attention",
        dtype=dtype,
        b_dtype=kv_dtype,
        out_dtype=dtype,
        accumulate="fp32",
        layout="rcr",
        epilogue=to_text(expr),
        inputs=inputs,
        constant_b=options.get("constant_b", False),
        batch_invariant=options.get("batch_invariant", False),
        traits=traits_of(head_dim=head_dim, mask=mask, **given),
    )


@lru_cache(maxsize=64)
def lowered_score(spec: Spec) -> Expr:
    """Returns the score with one-instruction forms of tanh and of division, as it runs for every query and key."""

    def lower(op: Op, args: list[Expr]) -> Expr:
        if op.name == "div" and isinstance(args[1], float) and 2.0**-100 < args[1] < 2.0**100:
            return Call("mul", (args[0], float(np.float32(1 / args[1]))))
        return Call("tanh_approx" if op.name == "tanh" else op.name, tuple(args))

    known = [*VARIABLES, *(item.name for item in spec.inputs)]
    written = parse(spec.epilogue, known, 100 * MAX_LENGTH, "score")  # the canonical text may be the longer
    return fold(written, lambda leaf: leaf, lower)


@lru_cache(maxsize=64)
def signature(spec: Spec) -> Signature:
    form = Form.of(spec)
    tokens, heads, batch, dim = Extent("tokens"), Extent("heads"), Extent("batch"), Extent.fixed(form.head_dim)
    rows, stack = (Extent("page"), Extent("pages")) if form.paged else (Extent("keys"), None)
    offsets = Extent("batch", plus=1)
    cached = Argument("", "weight", spec.b_dtype, rows, Extent("kv_heads"), stack=stack, inner=dim, is_state=True)
    arguments = [
        Argument("q", "operand", spec.dtype, tokens, heads, inner=dim),
        *(replace(cached, name=n) for n in "kv"),
    ]
    of_keys = {"lengths": (None, batch), "table": (batch, Extent("max_pages"))}
    indices = {"q_offsets": (None, offsets), **(of_keys if form.paged else {"k_offsets": (None, offsets)})}
    arguments += [Argument(name, "index", "int32", *axes, is_parameter=True) for name, axes in indices.items()]
    arguments.append(Argument("out", "output", spec.dtype, tokens, heads, inner=dim, has_padding=True))
    if form.lse:
        arguments.append(Argument("lse", "output", "fp32", tokens, heads, has_padding=True))
    scales = ("scale", "k_scale", "v_scale") if form.fp8 else ("scale",)
    arguments += [Argument(name, "input", "fp32", None, None) for name in scales]
    if form.sinks:
        arguments.append(Argument("sinks", "input", "fp32", None, heads))
    arguments += [Argument(i.name, "input", i.dtype, None, heads if i.shape == "n" else None) for i in spec.inputs]
    cache = ("pages", "page", "max_pages") if form.paged else ("keys",)
    return Signature(("tokens", "heads", "kv_heads", "batch", *cache), tuple(arguments), batched=False)
