"""Each kernel option is declared once here, and serves as a flag, a cutgen.toml key and a Python keyword."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from cutgen.core import spellings
from cutgen.core.dtypes import FLOATS, PACKED
from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.spellings import MAX_SIZE, ClosedSet, dtype_among, number, number_among, one_of, sizes, switch, text

# Parsed options, holding only what was chosen: `auto` and absent are the same.
Options = Mapping[str, Any]


class KernelOptions(TypedDict, total=False):
    """`cutgen.build` takes these keywords, which docs/options.md describes."""

    family: str | None
    arch: str | int | None
    dtype: object
    b_dtype: object
    out_dtype: object
    accumulate: str | None
    layout: str | None
    epilogue: str | None
    bias: bool | None
    activation: str | None
    input: str | Sequence[str] | None
    interleaved: bool | None
    constant_b: bool | None
    batch_invariant: bool | None
    scale_a: str | None
    scale_b: str | None
    zero_a: str | None
    zero_b: bool | None
    group_size: str | int | None
    scale_out: str | None
    amax: bool | None
    store: str | Sequence[str] | None
    norm: str | None
    norm_bias: bool | None
    norm_offset: bool | None
    norm_stage: str | None
    qk_norm: bool | None
    rope: str | None
    rotary_dim: str | int | None
    rope_dtype: object
    kv_cache: bool | None
    router: str | None
    renormalise: bool | None
    router_bias: bool | None
    router_groups: str | Sequence[int] | None
    reduce: str | None
    residual: bool | None
    gather: bool | None
    routing: str | None
    expert_map: bool | None
    scales_apart: bool | None
    id_dtype: object
    experts: str | int | None
    top_k: str | int | None
    skew: str | int | None
    head_dim: str | int | None
    head_dim_v: str | int | None
    mask: str | None
    window: str | int | None
    score: str | None
    paged: bool | None
    kv_dtype: object
    sinks: bool | None
    lse: bool | None
    mla: bool | None
    heads: str | int | None
    kv_heads: str | int | None
    page_size: str | int | None
    mainloop: str | None
    tile: str | Sequence[int] | None
    warp_tile: str | Sequence[int] | None
    stages: str | int | None
    cluster: str | Sequence[int] | None
    schedule: str | None
    smem_swizzle: str | int | None
    swap: str | bool | None
    raster: str | None
    swizzle: str | int | None
    split_k: str | int | None
    pdl: str | bool | None
    shape: str | Sequence[int] | None
    batch: str | int | None


@dataclass(frozen=True)
class Option:
    name: str
    part: str  # the value that it goes into: spec, config, launch or problem
    parse: Callable[[object], object]
    metavar: str | None  # None for a flag that takes no value
    help: str
    repeats: bool = False  # its flag may be given several times, and its value is a tuple
    spec_with: str = ""  # beside this other option, it goes into the Spec instead

    def part_among(self, options: Mapping[str, object]) -> str:
        return "spec" if options.get(self.spec_with) not in (None, "auto") else self.part

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def _choice(name: str, part: str, parse: ClosedSet[object], metavar: str, what: str) -> Option:
    """Returns an option whose help is `what`, followed by the values that its parser offers."""
    return Option(name, part, parse, metavar, f"{what}. One of {', '.join(parse.names)}.")


_EIGHT_BITS = ("e4m3", "e5m2", "int8")
_OPERANDS = (*FLOATS, "tf32", *_EIGHT_BITS)
_WEIGHTS = dtype_among(*_OPERANDS, *PACKED)
_ACCUMULATORS = one_of("fp32", "fp16", "int32", "fast", float32="fp32", float16="fp16")
_LAYOUTS = one_of("rcr", "rrr", "crr", "ccr", "rcc", "rrc", "crc", "ccc", tn="rcr", tt="rrr", nt="crr", nn="ccr")
_ACTIVATIONS = ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
_GATES = ("swiglu", "geglu", "geglu_tanh", "reglu")
_B_SCALES = one_of("tensor", "col", "128x128", column="col", channel="col")
_OUT_SCALES = one_of("tensor", "row", "1x128", static="tensor", token="row")
_ROPES = one_of("neox", "interleaved", gptj="interleaved")
_GROUPS = sizes("8x4", 1, 256, cluster=False)

# The shared options, under their headings in --help. Kernels' names hash this order, so keep it.
_SCHEDULES = one_of("cooperative", "pingpong", "stream-k", "warp-specialised", warp_specialized="warp-specialised")

SUBJECTS = {
    "Family, chip and types": (
        Option(
            "family", "spec", spellings.word_of, "NAME", "gemm (default), norm, grouped, sparse, attention, positions."
        ),
        _choice("arch", "config", spellings.arch_named, "SM", "Chip, by default the GPU present or else sm_90a"),
        _choice("dtype", "spec", dtype_among(*_OPERANDS), "TYPE", "Type of A and B, by default bf16"),
        Option("b_dtype", "spec", _WEIGHTS, "TYPE", "B's type: A's, the other FP8, or e4m3, int4, mxfp4 or nvfp4."),
        _choice("out_dtype", "spec", dtype_among(*FLOATS, *_EIGHT_BITS, "int32"), "TYPE", "Type of the output"),
        Option("accumulate", "spec", _ACCUMULATORS, "TYPE", "fp32 (default), int32 for int8, fp16, or fast for FP8."),
        Option("layout", "spec", _LAYOUTS, "ABD", "r or c for A, B and the output. The default, rcr, suits weight.T."),
    ),
    "Epilogue": (
        Option("epilogue", "spec", text, "EXPR", 'What to store, such as "gelu(acc + bias) + residual".'),
        Option("bias", "spec", switch, None, "Add a bias of length N to the product."),
        _choice("activation", "spec", one_of(*_ACTIVATIONS, *_GATES, swish="silu"), "NAME", "Activation or gate"),
        Option(
            "input",
            "spec",
            spellings.epilogue_input,
            "NAME:SHAPE[:TYPE]",
            "An input of the epilogue; SHAPE is scalar, m, n or mn.",
            repeats=True,
        ),
        Option("interleaved", "spec", switch, None, "The weight alternates gate and up rather than stacking them."),
    ),
    "Promises": (
        Option("constant_b", "spec", switch, None, "Promise that no kernel still in flight writes B."),
        Option("batch_invariant", "spec", switch, None, "Make a row's bits independent of M and of its position."),
    ),
    "Quantised operands": (
        _choice("scale_a", "spec", one_of("tensor", "row", "1x128", "none", token="row"), "KIND", "A's scales"),
        _choice("scale_b", "spec", _B_SCALES, "KIND", "B's scales"),
        _choice("zero_a", "spec", one_of("tensor", "row", token="row"), "KIND", "An int8 A's zero points"),
        Option("zero_b", "spec", switch, None, "An int4 B has a zero point for each group."),
        _choice("group_size", "spec", number_among(32, 64, 128), "N", "Weights along K that share an int4 scale"),
    ),
    "Quantised and extra outputs": (
        Option("scale_out", "spec", _OUT_SCALES, "KIND", "An 8-bit output's scales: tensor (given), row or 1x128."),
        Option("amax", "spec", switch, None, "Keep a running maximum of the output's magnitude."),
        Option("store", "spec", text, "NAME[:TYPE]=EXPR", 'An extra output, such as "pre=acc + bias".', repeats=True),
    ),
    "Norms": (
        _choice("norm", "spec", one_of("rms", "layer", rmsnorm="rms", layernorm="layer"), "KIND", "Normalise each row"),
        Option("norm_bias", "spec", switch, None, "The norm adds a bias."),
        Option("norm_offset", "spec", switch, None, "The norm multiplies by 1 + weight, as Gemma's does."),
        _choice("norm_stage", "spec", one_of("begin", "finish", "both"), "STAGE", "Split an RMSNorm between GEMMs"),
    ),
    "Steps that see a row": (
        Option("qk_norm", "spec", switch, None, "RMSNorm over each head of Q and K, in a merged QKV."),
        _choice("rope", "spec", _ROPES, "KIND", "Rotate Q and K of a merged QKV"),
        Option("rotary_dim", "spec", number(2, 4096), "N", "Columns of a head that RoPE turns. Default: all."),
        _choice("rope_dtype", "spec", dtype_among(*FLOATS), "TYPE", "Type of cos_sin, by default fp32"),
        Option("kv_cache", "spec", switch, None, "Write K and V into a paged cache, and return Q."),
        _choice("router", "spec", one_of("softmax", "sigmoid"), "KIND", "Return each row's --top-k experts"),
        Option("renormalise", "spec", switch, None, "A router's weights are divided by their sum."),
        Option("router_bias", "spec", switch, None, "A router adds a bias to its scores, only to choose."),
        Option("router_groups", "spec", _GROUPS, "GxK", "A router chooses within the best K of G groups."),
        _choice("reduce", "spec", one_of("argmax", "logsumexp", "sample"), "KIND", "Return one value for each row"),
    ),
    "Compile-time choices (each defaults to auto)": (
        _choice("mainloop", "config", one_of("builder", "cute"), "NAME", "CollectiveBuilder, or cutgen's own kernels"),
        Option("tile", "config", sizes("128x256x64", 1, 4096), "MxNxK", "Tile of one block."),
        Option("warp_tile", "config", sizes("64x64x32", 1, 4096), "MxNxK", "Tile of one warp, for mma.sync and fp32."),
        Option("stages", "config", number(1, 4096), "N", "Pipeline stages."),
        Option("cluster", "config", sizes("2x1", 1, 4096), "MxN", "Blocks that share operands."),
        _choice("schedule", "config", _SCHEDULES, "NAME", "Kernel schedule"),
        _choice("smem_swizzle", "config", one_of("none", "32", "64", "128"), "BYTES", "Swizzle of shared memory"),
        Option("swap", "config", switch, "ON|OFF", "Put the weights on the tile's first axis; suits small M."),
    ),
    "Launch choices (each defaults to auto, and never recompiles)": (
        _choice("raster", "launch", one_of("m", "n"), "AXIS", "Axis along which tiles are scheduled"),
        _choice("swizzle", "launch", number_among(1, 2, 4, 8), "N", "Width of the bands in which tiles are scheduled"),
        Option("split_k", "launch", number(1, 128), "N", "Blocks that share one tile's K."),
        Option("pdl", "launch", switch, "ON|OFF", "Programmatic dependent launch. auto: on where supported."),
    ),
    "Problem size": (
        Option("shape", "problem", spellings.shape, "MxNxK", "Size to choose for and to time."),
        Option("batch", "problem", number(0, MAX_SIZE), "N", "Matrices in a batch, with --shape."),
    ),
}
OPTIONS = {option.name: option for options in SUBJECTS.values() for option in options}
SHARED = frozenset(OPTIONS)


def declare(options: Sequence[Option]) -> None:
    """Adds a family's own options to OPTIONS."""
    for option in options:
        if OPTIONS.setdefault(option.name, option) != option:
            raise ValueError(f"{option.flag} is declared twice")


def _parse(option: Option, value: object) -> object:
    try:
        return option.parse(value)
    except ValueError as error:
        raise Refused(f"{option.flag} cannot be {quoted(value)}. {error}", option.name) from None


def parse_options(raw: Mapping[str, object]) -> dict[str, Any]:
    """Reads options in any accepted spelling."""
    parsed: dict[str, object] = {}
    for name, value in raw.items():
        if name not in OPTIONS:
            raise Refused(f"there is no kernel option {quoted(name)}. {suggest(name, OPTIONS)}", name)
        option = OPTIONS[name]
        is_expression = option.parse is text and not option.repeats  # in the user's own text, `auto` is only a name
        if value is None or (isinstance(value, str) and not is_expression and spellings.word_of(value) == "auto"):
            continue
        if option.repeats:
            items = value if isinstance(value, list | tuple) else [value]
            parsed[name] = tuple(_parse(option, item) for item in items)
        else:
            parsed[name] = _parse(option, value)
    return parsed


def _items(name: str, value: object) -> list[Any]:
    """Parses a list or a range of values. Text that reads as one value, as 128,256,64 does, is not split."""
    try:
        return [parse_options({name: value}).get(name)]
    except Refused:
        if isinstance(value, str) and (span := re.fullmatch(r"\s*(\d{1,3})\s*(?:-|\.\.)\s*(\d{1,3})\s*", value)):
            parts: Sequence[object] = range(int(span[1]), int(span[2]) + 1)
        elif isinstance(value, str):
            parts = next((pieces for mark in ";, " if len(pieces := value.strip().split(mark)) > 1), [])
        else:
            parts = value if isinstance(value, list | tuple) else []
        if not (parts := [part for part in parts if str(part).strip()]):
            raise
        return [item for part in parts for item in _items(name, part)]


def parse_lists(raw: Mapping[str, object]) -> dict[str, list[Any]]:
    """Reads options that may each have several values. `auto` among them becomes None."""
    lists = {name: list(dict.fromkeys(_items(name, value))) for name, value in raw.items()}
    return {name: values for name, values in lists.items() if values != [None]}


def show(value: object) -> str:
    """Returns a parsed value as a user would type it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def to_args(options: Options) -> list[str]:
    """Returns the flags that spell out parsed options."""
    args = []
    for name, option in OPTIONS.items():
        value = options.get(name)
        if value is None:
            continue
        if option.repeats:
            for item in value:
                args += [option.flag, item if isinstance(item, str) else ":".join(filter(None, item))]
        elif option.metavar is not None:
            args += [option.flag, show(value)]
        elif value:
            args.append(option.flag)
    return args


def from_args(args: Sequence[str]) -> dict[str, Any]:
    """Returns the options that flags spell out, still to be parsed."""
    by_flag, words = {option.flag: option for option in OPTIONS.values()}, list(args)
    options: dict[str, Any] = {}
    while words:
        flag, has_value, value = words.pop(0).partition("=")
        if not (option := by_flag.get(flag)):
            raise Refused(f"there is no kernel option {quoted(flag)}. {suggest(flag, by_flag)}")
        if option.metavar is None and not has_value:
            options[option.name] = True
            continue
        if not has_value and not words:
            raise Refused(f"{flag} needs a value.", option.name)
        value = value if has_value else words.pop(0)
        if not option.repeats and options.get(option.name, value) != value:
            raise Refused(f"{flag} is given twice. Keep one.", option.name)
        options[option.name] = [*options.get(option.name, []), value] if option.repeats else value
    return options
