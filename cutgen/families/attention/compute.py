"""What an attention kernel computes: its options, its Spec and Signature, and its score as the kernel evaluates it."""

import keyword
from dataclasses import replace
from functools import lru_cache

import numpy as np

from cutgen.core.dtypes import DTYPES, KV_DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import Option, Options
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Input, Spec, traits_of
from cutgen.core.spellings import dtype_among, number, one_of, switch, text
from cutgen.epilogue.expr import Call, Expr, fold, names, to_text
from cutgen.epilogue.ops import RESERVED, Op
from cutgen.epilogue.parse import MAX_LENGTH, parse
from cutgen.epilogue.quantise import BLOCK
from cutgen.epilogue.rows.latent import KEY_DIM, LATENT_DIM
from cutgen.epilogue.steps import ScaleOut
from cutgen.families.attention.form import Form
from cutgen.families.gemm.form import FP8
from cutgen.families.requests import declared_inputs

HEAD_DIMS = (*range(32, 257, 8), 512)
LATENT_DIMS = KEY_DIM, LATENT_DIM  # of a key, and of the value that it starts with
MAX_TOKENS = 1 << 30
MAX_INPUTS = 4
VARIABLES = ("score", "head", "heads", "q_pos", "k_pos")  # in the order that the kernel passes them

_VECTOR_BYTES = 16  # TMA needs each head to start on a multiple of this
_ARGUMENTS = "q k v q_offsets k_offsets table lengths scale k_scale v_scale sinks out lse out_scale"
_SIZES = "tokens keys kv_heads batch pages page max_pages"
_RESERVED = {*f"{_ARGUMENTS} {_SIZES} inf stream self".split(), *VARIABLES, *RESERVED, *keyword.kwlist}

OPTIONS = (
    Option("head_dim", "spec", number(1, 4096), "N", "Size of a head: 128 (default), 32 to 256 in eights, or 512."),
    Option("head_dim_v", "spec", number(1, 4096), "N", "Size of a head of V and of the output. Default: --head-dim."),
    Option("mask", "spec", one_of("causal", "none"), "KIND", "Attention's mask: causal (default) or none."),
    Option("window", "spec", number(1, MAX_TOKENS // 2), "N", "Keys that a query sees, counting its own position."),
    Option("score", "spec", text, "EXPR", 'What goes into the softmax, such as "50 * tanh(score / 50)".'),
    Option("paged", "spec", switch, None, "K and V are a paged cache, with a block table."),
    Option("kv_dtype", "spec", dtype_among(*KV_DTYPES), "TYPE", "Type of K and V: that of Q, e4m3 or e5m2."),
    Option("sinks", "spec", switch, None, "Each head has a logit that joins the softmax and has no value."),
    Option("lse", "spec", switch, None, "Also return each row's log-sum-exp."),
    Option("mla", "spec", switch, None, "Multi-head latent attention: one paged cache, of 512 + 64 for each token."),
    Option("heads", "problem", number(1, 1 << 16), "N", "Query heads, with --shape. Default: 32."),
    Option("kv_heads", "problem", number(1, 1 << 16), "N", "Heads of K and V, with --shape. Attention's default: all."),
    Option("page_size", "problem", number(1, MAX_TOKENS), "N", "Tokens in a page, with --shape. Default: 16."),
)  # fmt: skip
TAKES = frozenset(
    {
        *("dtype", "out_dtype", "scale_out", "input", "constant_b", "batch_invariant"),
        *("tile", "stages", "split_k", "pdl", "shape", "batch"),
    }
)


def _types(options: Options) -> tuple[str, str]:
    dtype = options.get("dtype", "bf16")
    if dtype not in ("bf16", "fp16"):
        raise Refused(f"attention's --dtype is bf16 or fp16, not {dtype}. For an FP8 cache, give --kv-dtype.", "dtype")
    kv_dtype = options.get("kv_dtype", dtype)
    if kv_dtype not in (dtype, "e4m3", "e5m2"):
        raise Refused(f"--kv-dtype is {dtype} like Q, e4m3 or e5m2, not {kv_dtype}.", "kv_dtype")
    return dtype, kv_dtype


def _head_dims(options: Options, kv_dtype: str) -> tuple[int, int]:
    """Returns the head sizes of K and of V."""
    names = "head_dim", "head_dim_v"
    if options.get("mla"):
        for name, dim in zip(names, LATENT_DIMS, strict=True):
            if options.get(name, dim) != dim:
                raise Refused(f"with --mla, --{name.replace('_', '-')} is {dim}. Drop it.", name)
        return LATENT_DIMS
    dims = (head_dim := options.get("head_dim", 128)), options.get("head_dim_v", head_dim)
    for name, dim in zip(names, dims, strict=True):
        flag = f"--{name.replace('_', '-')}"
        if dim not in HEAD_DIMS:
            mla = " For DeepSeek's latent cache, give --mla." if dim == KEY_DIM else ""
            raise Refused(f"{flag} is a multiple of 8 from 32 to 256, or 512, and {dim} is not.{mla}", name)
        if short := -dim % (_VECTOR_BYTES // DTYPES[kv_dtype].size):
            raise Refused(
                f"heads of {dim} in {kv_dtype} would not start on multiples of {_VECTOR_BYTES} bytes. Pad each with "
                f"{short} zeros, and give {flag} {dim + short}.",
                name,
            )
    return dims


def _output(options: Options, dtype: str, value_dim: int) -> tuple[str, str | None]:
    """Returns the output's type, and the kind of its scale."""
    out_dtype = options.get("out_dtype", "e4m3" if "scale_out" in options else dtype)
    if out_dtype not in (dtype, *FP8):
        raise Refused(f"attention's --out-dtype is {dtype} like Q, e4m3 or e5m2, not {out_dtype}.", "out_dtype")
    scale = options.get("scale_out", "tensor" if out_dtype in FP8 else None)
    if scale and out_dtype not in FP8:
        raise Refused("--scale-out is for an 8-bit output. Give --out-dtype e4m3 or e5m2.", "scale_out")
    if scale == "row":
        raise Refused("a tile does not span a token's heads, so --scale-out is tensor or 1x128.", "scale_out")
    if scale == "1x128" and value_dim % BLOCK:
        raise Refused(
            f"--scale-out 1x128 needs heads that are whole blocks of {BLOCK}, and V's are {value_dim}. "
            "Use --scale-out tensor.",
            "scale_out",
        )
    return out_dtype, scale


def scaling_of(spec: Spec) -> ScaleOut | None:
    return ScaleOut(scale, spec.out_dtype) if (scale := Form.of(spec).scale_out) else None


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
    (dtype, kv_dtype), (expr, inputs) = _types(options), _score(options)
    head_dim, value_dim = _head_dims(options, kv_dtype)
    out_dtype, scale_out = _output(options, dtype, value_dim)
    mask = options.get("mask", "causal")
    if "window" in options and mask != "causal":
        raise Refused("a --window ends at the query's own position, so it needs --mask causal.", "mask")
    given = {name: options.get(name) for name in ("window", "sinks", "lse", "mla")}
    given |= {"paged": options.get("paged") or given["mla"], "head_dim_v": value_dim != head_dim and value_dim}
    return Spec(
        family="attention",
        dtype=dtype,
        b_dtype=kv_dtype,
        out_dtype=out_dtype,
        accumulate="fp32",
        layout="rcr",
        epilogue=to_text(expr),
        inputs=inputs,
        constant_b=options.get("constant_b", False),
        batch_invariant=options.get("batch_invariant", False),
        traits=traits_of(head_dim=head_dim, mask=mask, scale_out=scale_out, **given),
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
    cached = Argument("", "weight", spec.b_dtype, rows, Extent("kv_heads"), stack=stack, is_state=True)
    arguments = [
        Argument("q", "operand", spec.dtype, tokens, heads, inner=dim),
        *(replace(cached, name=name, inner=Extent.fixed(size)) for name, size in form.caches.items()),
    ]
    of_keys = {"lengths": (None, batch), "table": (batch, Extent("max_pages"))}
    indices = {"q_offsets": (None, offsets), **(of_keys if form.paged else {"k_offsets": (None, offsets)})}
    arguments += [Argument(name, "index", "int32", *axes, is_parameter=True) for name, axes in indices.items()]
    out = Argument("out", "output", spec.out_dtype, tokens, heads, inner=Extent.fixed(form.value_dim), has_padding=True)
    arguments.append(out)
    for own in scaling.arguments(replace(out, inner=None)) if (scaling := scaling_of(spec)) else ():
        blocks = Extent("heads", times=form.value_dim // BLOCK)
        arguments.append(replace(own, cols=blocks, has_padding=True) if own.cols else own)
    if form.lse:
        arguments.append(Argument("lse", "output", "fp32", tokens, heads, has_padding=True))
    scales = ["scale", *(f"{name}_scale" for name in form.caches if form.fp8)]
    arguments += [Argument(name, "input", "fp32", None, None) for name in scales]
    if form.sinks:
        arguments.append(Argument("sinks", "input", "fp32", None, heads))
    arguments += [Argument(i.name, "input", i.dtype, None, heads if i.shape == "n" else None) for i in spec.inputs]
    cache = ("pages", "page", "max_pages") if form.paged else ("keys",)
    return Signature(("tokens", "heads", "kv_heads", "batch", *cache), tuple(arguments), batched=False)
