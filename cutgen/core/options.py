"""Kernel options, declared once for flags, cutgen.toml keys and Python keywords."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from cutgen.core import spellings
from cutgen.core.arch import ARCH_NAMES
from cutgen.core.errors import Refused, quoted, suggest
from cutgen.core.spellings import MAX_SIZE, dtype_named, number, one_of, switch, text, word_of

# Parsed options, holding only what was chosen: `auto` and absent are the same.
Options = Mapping[str, Any]


class KernelOptions(TypedDict, total=False):
    """The keywords of `cutgen.build`. docs/options.md describes them."""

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
    residual: bool | None
    routing: str | None
    expert_map: bool | None
    id_dtype: object
    experts: str | int | None
    top_k: str | int | None
    skew: str | int | None
    head_dim: str | int | None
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


_LAYOUTS = ("rcr", "rrr", "crr", "ccr", "rcc", "rrc", "crc", "ccc")
ACTIVATIONS = (
    *("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"),
    *("swiglu", "geglu", "geglu_tanh", "reglu"),
)


@dataclass(frozen=True)
class Option:
    name: str
    part: str  # the value that it goes into: spec, config, launch or problem
    parse: Callable[[Any], Any]
    metavar: str | None  # None for a flag that takes no value
    help: str
    repeats: bool = False  # its flag may be given several times, and its value is a tuple

    @property
    def is_expression(self) -> bool:
        """Whether its value is the user's own text, in which `auto` is only a name."""
        return self.parse is text and not self.repeats

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


OPTIONS = {
    option.name: option
    for option in (
        Option("family", "spec", word_of, "NAME", "gemm (default), norm, grouped, sparse or attention."),
        Option(
            "arch",
            "config",
            spellings.arch_named,
            "SM",
            f"{', '.join(ARCH_NAMES)}. Default: the GPU present, else sm_90a.",
        ),
        Option(
            "dtype",
            "spec",
            dtype_named,
            "TYPE",
            "Type of A and B: bf16 (default), fp16, tf32, fp32, int8, e4m3 or e5m2.",
        ),
        Option("b_dtype", "spec", dtype_named, "TYPE", "Type of B: that of A, the other FP8 type, or int4."),
        Option(
            "out_dtype", "spec", dtype_named, "TYPE", "bf16, fp16, fp32, e4m3, e5m2, int8, or int32 for int8's sums."
        ),
        Option(
            "accumulate",
            "spec",
            one_of("fp32", "fp16", "int32", "fast", float32="fp32", float16="fp16"),
            "TYPE",
            "Type of the sums: fp32 (default; int32 for int8), fp16 for fp16 inputs, or fast for FP8.",
        ),
        Option(
            "layout",
            "spec",
            one_of(*_LAYOUTS, tn="rcr", tt="rrr", nt="crr", nn="ccr"),
            "ABD",
            "r or c for each of A, B and the output. The default, rcr, takes a Linear's weight.T as B.",
        ),
        Option("epilogue", "spec", text, "EXPR", 'What to store, such as "gelu(acc + bias) + residual".'),
        Option("bias", "spec", switch, None, "Add a bias of length N to the product."),
        Option("activation", "spec", one_of(*ACTIVATIONS, swish="silu"), "NAME", f"{', '.join(ACTIVATIONS)}."),
        Option(
            "input",
            "spec",
            spellings.epilogue_input,
            "NAME:SHAPE[:TYPE]",
            "An input of the epilogue; SHAPE is scalar, m, n or mn.",
            repeats=True,
        ),
        Option("interleaved", "spec", switch, None, "The weight alternates gate and up rather than stacking them."),
        Option("constant_b", "spec", switch, None, "Promise that no kernel still in flight writes B."),
        Option("batch_invariant", "spec", switch, None, "Make a row's bits independent of M and of its position."),
        Option(
            "scale_a",
            "spec",
            one_of("tensor", "row", "1x128", token="row"),
            "KIND",
            "A's scales: tensor, row or 1x128.",
        ),
        Option(
            "scale_b",
            "spec",
            one_of("tensor", "col", "128x128", column="col", channel="col"),
            "KIND",
            "B's scales: tensor, col or 128x128.",
        ),
        Option(
            "zero_a", "spec", one_of("tensor", "row", token="row"), "KIND", "An int8 A's zero points: tensor or row."
        ),
        Option("zero_b", "spec", switch, None, "An int4 B has a zero point for each group."),
        Option(
            "group_size",
            "spec",
            lambda value: int(one_of("32", "64", "128")(value)),
            "N",
            "Weights along K that share an int4 scale: 32, 64 or 128.",
        ),
        Option(
            "scale_out",
            "spec",
            one_of("tensor", "row", "1x128", static="tensor", token="row"),
            "KIND",
            "An 8-bit output's scales: tensor (given), or row or 1x128 (computed).",
        ),
        Option("amax", "spec", switch, None, "Keep a running maximum of the output's magnitude."),
        Option(
            "store",
            "spec",
            text,
            "NAME[:TYPE]=EXPR",
            'A further output, such as "before=acc + bias".',
            repeats=True,
        ),
        Option(
            "norm",
            "spec",
            one_of("rms", "layer", rmsnorm="rms", layernorm="layer"),
            "KIND",
            "Normalise each row: rms or layer.",
        ),
        Option("norm_bias", "spec", switch, None, "The norm adds a bias."),
        Option("norm_offset", "spec", switch, None, "The norm multiplies by 1 + weight, as Gemma's does."),
        Option(
            "norm_stage",
            "spec",
            one_of("begin", "finish", "both"),
            "STAGE",
            "Split an RMSNorm between GEMMs: begin it, finish it, or both.",
        ),
        Option("mainloop", "config", one_of("builder", "cute"), "NAME", "auto, builder or cute."),
        Option("tile", "config", spellings.sizes("128x256x64", 1, 4096), "MxNxK", "Tile of one block."),
        Option(
            "warp_tile",
            "config",
            spellings.sizes("64x64x32", 1, 4096),
            "MxNxK",
            "Tile of one warp; wgmma and tcgen05 have none.",
        ),
        Option("stages", "config", number(1, 4096), "N", "Pipeline stages, or auto."),
        Option("cluster", "config", spellings.sizes("2x1", 1, 4096), "MxN", "Blocks that share operands."),
        Option(
            "schedule",
            "config",
            one_of("cooperative", "pingpong", "stream-k"),
            "NAME",
            "auto, cooperative, pingpong or stream-k.",
        ),
        Option(
            "smem_swizzle",
            "config",
            one_of("none", "32", "64", "128"),
            "BYTES",
            "XOR pattern in shared memory: auto, none, 32, 64 or 128.",
        ),
        Option("swap", "config", switch, "ON|OFF", "Put the weights on the tile's first axis; suits small M."),
        Option("raster", "launch", one_of("m", "n"), "AXIS", "Axis along which tiles are walked: auto, m or n."),
        Option(
            "swizzle",
            "launch",
            lambda value: int(one_of("1", "2", "4", "8")(value)),
            "N",
            "Width of the bands in which tiles are walked: auto, 1, 2, 4 or 8.",
        ),
        Option("split_k", "launch", number(1, 128), "N", "Blocks that share one tile's K, or auto."),
        Option("pdl", "launch", switch, "ON|OFF", "Programmatic dependent launch. auto: on where supported."),
        Option("shape", "problem", spellings.shape, "MxNxK", "Size to choose for and to time."),
        Option("batch", "problem", number(0, MAX_SIZE), "N", "Matrices in a batch, with --shape."),
    )
}


SHARED = frozenset(OPTIONS)


def declare(options: Sequence[Option]) -> None:
    """Adds a family's own options."""
    for option in options:
        if OPTIONS.setdefault(option.name, option) != option:
            raise ValueError(f"{option.flag} is declared twice")


def _parse(option: Option, value: object) -> Any:
    try:
        return option.parse(value)
    except ValueError as error:
        raise Refused(f"{option.flag} cannot be {quoted(value)}. {error}", option.name) from None


def parse_options(raw: Mapping[str, object]) -> dict[str, Any]:
    """Reads options in any accepted spelling."""
    parsed = {}
    for name, value in raw.items():
        if name not in OPTIONS:
            raise Refused(f"there is no kernel option {quoted(name)}. {suggest(name, OPTIONS)}", name)
        if value is None or (isinstance(value, str) and not OPTIONS[name].is_expression and word_of(value) == "auto"):
            continue
        if OPTIONS[name].repeats:
            items = value if isinstance(value, list | tuple) else [value]
            parsed[name] = tuple(_parse(OPTIONS[name], item) for item in items)
        else:
            parsed[name] = _parse(OPTIONS[name], value)
    return parsed


def _items(name: str, value: object) -> list[Any]:
    """One value if it reads as one, as 128,256,64 does; otherwise a list, or text with commas or ranges."""
    try:
        return [parse_options({name: value}).get(name)]
    except Refused:
        if isinstance(value, str) and (span := re.fullmatch(r"\s*(\d{1,3})\s*(?:-|\.\.)\s*(\d{1,3})\s*", value)):
            parts: Sequence[object] = range(int(span[1]), int(span[2]) + 1)
        elif isinstance(value, str):
            parts = next((found for mark in ";, " if len(found := value.strip().split(mark)) > 1), [])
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
    """A parsed value, as it is typed."""
    if isinstance(value, bool):
        return "on" if value else "off"
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def to_args(options: Options) -> list[str]:
    """The flags that spell out parsed options."""
    args = []
    for name, option in OPTIONS.items():
        value = options.get(name)
        if value is None:
            continue
        if option.repeats:
            for item in value:
                args += [option.flag, item if isinstance(item, str) else ":".join(filter(None, item))]
        elif option.metavar is None:
            args += [option.flag] * value
        else:
            args += [option.flag, show(value)]
    return args
