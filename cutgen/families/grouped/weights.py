"""An expert's one or two products as Specs of the GEMM family, and their weights as stacks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from cutgen.core.dtypes import DTYPES, PACKED
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS, Options
from cutgen.core.signature import Argument, Extent
from cutgen.core.spec import Input, Problem, Spec, traits_of
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Positions, Reader
from cutgen.epilogue.quantise import BLOCK
from cutgen.families.gemm import scales
from cutgen.families.gemm.form import weight_format
from cutgen.families.gemm.formats.decoded import decoded_traits
from cutgen.families.gemm.formats.dense import WeightFormat
from cutgen.families.grouped.form import Form

_MMA_ROWS = 64  # so many of a weight's rows must share a block of scales
_DOWN_NAMES = {
    **{f"b{array}": f"b_down{array}" for array in ("", "_scale", "_zero", "_global_scale")},
    "a_scale": "hidden_scale",
    "bias": "down_bias",
}
NAMES = frozenset({*_DOWN_NAMES, *_DOWN_NAMES.values()} - {"bias"})


def weight_traits(options: Options, routing: str) -> dict[str, object]:
    """Returns the traits of the operands' types and scales, and refuses those that do not go together."""
    dtype = options.get("dtype", "bf16")
    b_dtype, scale_a, scale_b = options.get("b_dtype", dtype), options.get("scale_a"), options.get("scale_b")
    if dtype not in ("bf16", "fp16", "e4m3", *PACKED):
        raise Refused(f"experts are bf16, fp16 or e4m3, not {dtype}. Change --dtype.", "dtype")
    if b_dtype not in (dtype, "e4m3", *PACKED):
        raise Refused(f"B must be {dtype} like A, or e4m3, {', '.join(PACKED)}. Drop --b-dtype.", "b_dtype")
    if b_dtype == "e4m3":
        scale_b = scale_b or {"row": "col", "tensor": "tensor"}.get(scale_a or "", "128x128")
        by_default = "1x128" if scale_b == "128x128" and routing == "layer" else None
        scale_a = scale_a or (
            {"col": "row", "tensor": "tensor"}.get(scale_b, "1x128") if dtype == "e4m3" else by_default
        )
    scale_a = None if scale_a == "none" else scale_a
    if dtype == b_dtype == "e4m3" and not scale_a:
        raise Refused("e4m3 tokens need scales. Give --scale-a 1x128, row or tensor.", "scale_a")
    for name, kind in (("scale_a", scale_a), ("scale_b", scale_b)):
        if kind and b_dtype != "e4m3":
            raise Refused(f"only e4m3 experts have scales of this kind. Drop {OPTIONS[name].flag}.", name)
    if scale_a and dtype != "e4m3" and routing != "layer":
        raise Refused(
            "only --routing layer quantises A for an e4m3 B. Give --dtype e4m3, or drop --scale-a.", "scale_a"
        )
    if options.get("scales_apart") and scale_b != "128x128":
        raise Refused("--scales-apart describes 128x128 scales. Drop it.", "scales_apart")
    if not scale_a:
        scales.check_options({**options, "scale_b": scale_b, "scale_a": None}, dtype, b_dtype)
    own = {"scale_a": scale_a, "scale_b": scale_b, "scales_apart": options.get("scales_apart")}
    return own | decoded_traits({**options, "dtype": b_dtype} if scale_a else options)


def is_scaled(spec: Spec) -> bool:
    """Returns whether the tensor cores multiply FP8."""
    return Form.of(spec).scale_a is not None


def is_decoded(spec: Spec) -> bool:
    return first_product(spec).weight.FEED == "registers"


def has_bias(spec: Spec) -> bool:
    return any((item.name, item.shape) == ("bias", "n") for item in spec.inputs)


def hidden_dtype(spec: Spec) -> str:
    """Returns the type that results are rounded to on their way to a second product, or to FP8."""
    return next((name for name in (spec.dtype, spec.out_dtype) if DTYPES[name].bits == 16), "bf16")


def shares_a_block(spec: Spec) -> bool:
    """Returns whether the blocks of scales run on from gate into up, as those of one matrix do."""
    form = Form.of(spec)
    return spec.gating == "halves" and is_scaled(spec) and form.scale_b == "128x128" and not form.scales_apart


def takes_width(spec: Spec, width: int) -> bool:
    """Returns False for a gate whose scales fit neither one matrix's blocks, nor two matrices' in as many."""
    return not (shares_a_block(spec) and 0 < width % BLOCK < _MMA_ROWS)


@dataclass(frozen=True)
class Product:
    """One product of an expert. `spec` has all of its scales but those of A's rows, which follow the routing."""

    spec: Spec
    of: Spec
    is_down: bool

    @property
    def weight(self) -> WeightFormat:
        return weight_format(self.spec)

    def name(self, in_gemm: str) -> str:
        """Returns what a grouped kernel calls one of the GEMM's arguments."""
        return _DOWN_NAMES[in_gemm] if self.is_down else in_gemm

    def sizes(self, problem: Problem) -> Problem:
        n, k = problem["n"], problem["k"]
        return Problem.gemm(0, k, n // self.of.halves) if self.is_down else Problem.gemm(0, n, k)

    def reader(self, read: Reader) -> Reader:
        def renamed(name: str, /, *index: Positions) -> Array:
            return read(self.name(name), *index)

        return renamed

    def stacked(self, argument: Argument) -> Argument:
        """Returns one of the GEMM's arguments as the grouped kernel takes it, with an axis for the experts."""

        def axis(own: Extent | None) -> Extent | None:
            if not own or not self.is_down:
                return own
            return replace(own, size="k") if own.size == "n" else replace(own, size="n", divisor=self.of.halves)

        rows, cols = axis(argument.rows), axis(argument.cols)
        if argument.name == "b_scale" and Form.of(self.of).scale_b == "tensor":
            cols = None
        elif argument.name == "b_scale" and shares_a_block(self.of) and not self.is_down:
            cols = Extent("n", group=BLOCK)
        return replace(argument, name=self.name(argument.name), rows=rows, cols=cols, stack=Extent("experts"))

    def arrays(self) -> Iterator[Argument]:
        """Yields the weight's arrays, as the GEMM has them."""
        yield from self.weight.arguments()
        yield from (own for own in self.weight.later_arguments() if own.role == "weight")

    def across(self, n: int) -> Extent | None:
        """Returns how the blocks of B's scales lie along its `n` columns."""
        return None if shares_a_block(self.of) and n % BLOCK == 0 else self.weight.later_arguments()[-1].cols


def _as_gemm(spec: Spec, plain: Spec) -> Spec:
    form = Form.of(spec)
    traits = traits_of(
        scale_a=form.scale_a != "row" and form.scale_a,
        scale_b="col" if form.scale_b == "tensor" else form.scale_b,  # each expert's one number, repeated
        group_size=form.group_size,
        zero_b=form.zero_b,
    )
    bare = replace(plain, family="gemm", dtype=spec.b_dtype if is_scaled(spec) else spec.dtype, traits=traits)
    return replace(bare, inputs=(*bare.inputs, *scales.inputs(bare)))


@lru_cache(maxsize=256)
def first_product(spec: Spec) -> Product:
    out_dtype = hidden_dtype(spec) if Form.of(spec).scale_out else spec.out_dtype
    return Product(_as_gemm(spec, replace(spec, out_dtype=out_dtype)), spec, is_down=False)


@lru_cache(maxsize=256)
def down_product(spec: Spec) -> Product:
    inputs = (Input("bias", "n", spec.out_dtype),) if has_bias(spec) else ()
    plain = replace(spec, epilogue="acc + bias" if inputs else "acc", inputs=inputs, gating="none")
    return Product(_as_gemm(spec, plain), spec, is_down=True)


def products(spec: Spec) -> list[Product]:
    return [first_product(spec), *[down_product(spec)] * (Form.of(spec).routing == "layer")]
