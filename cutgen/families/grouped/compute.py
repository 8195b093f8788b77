"""What a grouped kernel computes: its options, its Spec, its Signature and its sizes."""

from dataclasses import astuple, replace
from functools import lru_cache
from typing import Any

from cutgen.core.arch import HOPPER
from cutgen.core.dtypes import FLOATS, ID_DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import OPTIONS as ALL_OPTIONS
from cutgen.core.options import Option, Options
from cutgen.core.signature import Argument, Extent, Signature
from cutgen.core.spec import Config, Problem, Recipe, Spec, traits_of
from cutgen.core.spellings import MAX_SIZE, dtype_among, number, one_of, switch
from cutgen.epilogue.quantise import BLOCK
from cutgen.epilogue.steps import ScaleOut, Step
from cutgen.families.gemm import compute as gemm
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.weights import NAMES, Product, down_product, first_product, takes_width, weight_traits
from cutgen.families.requests import has_shape, with_arch
from cutgen.families.shared_memory import ceil_div

MOST_SORTED_EXPERTS = 4096  # as grouped/routing.hpp has it

OPTIONS = (
    Option(
        "routing",
        "spec",
        one_of("sorted", "gather", "combine", "layer"),
        "KIND",
        "How rows reach their experts: sorted (default), gather, combine, or a whole layer.",
    ),
    Option("expert_map", "spec", switch, None, "A layer's ids go through a table of the experts on this GPU."),
    Option("scales_apart", "spec", switch, None, "Gate and up each have their own blocks of 128x128 scales."),
    Option("id_dtype", "spec", dtype_among(*ID_DTYPES), "TYPE", "Type of ids, positions and slots. Default: int32."),
    Option("experts", "problem", number(1, MAX_SIZE), "N", "Experts on this GPU, with --shape. Default: 8."),
    Option(
        "top_k",
        "problem",
        number(1, 1024),
        "N",
        "Experts that each token uses: a router's, or with --shape a layer's. A layer's default is 2.",
        spec_with="router",
    ),
    Option("skew", "problem", number(0, 400), "N", "How uneven the timed routing is: 0 (default), or 100 for Zipf's."),
)
TAKES = frozenset(
    {
        *("dtype", "b_dtype", "out_dtype", "accumulate", "layout", "scale_a", "scale_b", "scale_out"),
        *("group_size", "zero_b"),
        *("epilogue", "bias", "activation", "input", "interleaved", "constant_b", "batch_invariant"),
        *("mainloop", "tile", "stages", "cluster", "schedule", "swap", "raster", "swizzle", "split_k", "pdl"),
        *("shape", "batch"),
    }
)

_OF_WEIGHTS = ("b_dtype", "scale_a", "scale_b", "group_size", "zero_b")
_ARGUMENTS = {*("offsets", "token_ids", "positions", "topk_ids", "topk_weights", "expert_map", "out_scale"), *NAMES}


def routing_of(spec: Spec) -> str:
    return Form.of(spec).routing


def steps_of(spec: Spec) -> list[Step]:
    """Returns the epilogue steps, which a second launch runs on the product's 16-bit results."""
    return [ScaleOut(scale, spec.out_dtype)] if (scale := Form.of(spec).scale_out) else []


def _check_output(options: Options, routing: str) -> None:
    if "scale_out" in options:
        if (options["scale_out"], options.get("out_dtype", "e4m3")) != ("1x128", "e4m3"):
            raise Refused("a grouped kernel quantises its output only to e4m3, with --scale-out 1x128.", "scale_out")
        if routing in ("combine", "layer"):
            raise Refused("only --routing sorted and gather quantise their output. Drop --scale-out.", "scale_out")
    elif options.get("out_dtype", "bf16") not in FLOATS:
        raise Refused(
            f"a grouped kernel's --out-dtype is one of {', '.join(FLOATS)}; or e4m3, with --scale-out 1x128.",
            "out_dtype",
        )
    if options.get("accumulate", "fp32") != "fp32":
        raise Refused("a grouped kernel accumulates in fp32. Drop --accumulate.", "accumulate")


def make_spec(options: Options) -> Spec:
    if (arch := with_arch(options)["arch"]) != HOPPER.name:
        raise Refused(f"grouped kernels need Hopper, not {arch}. Use --arch {HOPPER.name}.", "arch")
    routing = options.get("routing", "sorted")
    dtype, of_weights = options.get("dtype", "bf16"), weight_traits(options, routing)
    _check_output(options, routing)
    for name in ("expert_map", "id_dtype"):
        if options.get(name) and routing != "layer":
            raise Refused(f"{ALL_OPTIONS[name].flag} is for a whole layer. Add --routing layer, or drop it.", name)
    if options.get("id_dtype", "int32") not in ID_DTYPES:
        raise Refused("--id-dtype is int32 or int64.", "id_dtype")
    # The epilogue is that of a 16-bit GEMM with the same output.
    scale_out = options.get("scale_out")
    dropped = (*_OF_WEIGHTS, "scale_out", "out_dtype") if scale_out else _OF_WEIGHTS
    plain = {name: value for name, value in options.items() if name not in (*dropped, "id_dtype", "top_k")}
    spec = gemm.make_spec(plain | {"dtype": "bf16" if dtype == "e4m3" else dtype})
    for item in spec.inputs:
        if item.name in _ARGUMENTS:
            raise Refused(f"an input cannot be called {item.name}, which is an argument already. Rename it.", "input")
    if tables := gemm.picks(spec):
        raise Refused(
            f"a grouped kernel cannot pick rows of {next(iter(tables))}. Pass them as an mn input.", "epilogue"
        )
    along_rows = [item.name for item in spec.inputs if item.shape in ("m", "mn")]
    along_rows += ["row"] * (gemm.ROW in gemm.functor(spec).coordinates)
    if routing == "layer" and along_rows:
        raise Refused(
            f"a layer's epilogue cannot read {along_rows[0]}, which runs along rows that only the layer's sort knows. "
            "Use --routing gather and --routing combine.",
            "epilogue",
        )
    traits = traits_of(
        routing=routing != "sorted" and routing,
        expert_map=options.get("expert_map"),
        id_dtype=options.get("id_dtype") == "int64" and "int64",
        scale_out=scale_out,
        **of_weights,
    )
    b_dtype, out_dtype = options.get("b_dtype", dtype), "e4m3" if scale_out else spec.out_dtype
    return replace(spec, family="grouped", dtype=dtype, b_dtype=b_dtype, out_dtype=out_dtype, traits=traits)


def _weight(product: Product) -> list[Argument]:
    return [product.stacked(argument) for argument in product.arrays()]


def _inputs(product: Product) -> list[Argument]:
    """Returns the inputs of a product's epilogue. Each expert has its own vectors along the columns."""
    inputs = [argument for argument in gemm.signature(product.spec).arguments if argument.role == "input"]
    own = [product.stacked(a) if a.cols and not a.rows else replace(a, name=product.name(a.name)) for a in inputs]
    return [replace(argument, role="operand") for argument in own] if product.is_down else own


@lru_cache(maxsize=256)
def signature(spec: Spec) -> Signature:
    m, n, k, experts, tokens, top_k = map(Extent, ("m", "n", "k", "experts", "tokens", "top_k"))
    routing, width = routing_of(spec), Extent("n", 2) if spec.gated else n
    a = Argument("a", "operand", spec.dtype, tokens if routing == "gather" else m, k, spec.layout[0] == "r")
    out = Argument(
        "out", "output", spec.out_dtype, m, width, spec.layout[2] == "r", has_padding=routing in ("sorted", "gather")
    )
    b, *later = _weight(first_product(spec))
    if spec.dtype == "e4m3" and (scale := Form.of(spec).scale_a) != "tensor":
        blocks = None if scale == "row" else replace(k, group=BLOCK)
        later.insert(0, Argument("a_scale", "operand", "fp32", a.rows, blocks))
    later[:0] = [replace(own, row_major=True) for step in steps_of(spec) for own in step.arguments(out)]
    sizes, routes = ["m", "n", "k", "experts"], [Argument("offsets", "index", "int32", experts, None)]
    if routing == "gather":
        sizes.append("tokens")
        routes.append(Argument("token_ids", "index", "int32", m, None))
    elif routing == "combine":
        sizes += ["tokens", "top_k"]
        routes.append(Argument("positions", "index", "int32", tokens, top_k))
        routes.append(Argument("topk_weights", "operand", "fp32", tokens, top_k))
        out = replace(out, rows=tokens)
    elif routing == "layer":
        sizes.append("top_k")
        down, *down_scale = _weight(down_product(spec))
        ids = Argument("topk_ids", "index", Form.of(spec).id_dtype, m, top_k)
        routes, out = [down, ids, Argument("topk_weights", "operand", "fp32", m, top_k)], replace(out, cols=k)
        later += down_scale
        if Form.of(spec).expert_map:
            sizes.append("all_experts")
            later.append(Argument("expert_map", "index", "int32", Extent("all_experts"), None))
        later += _inputs(down_product(spec))
    inputs = _inputs(first_product(spec))
    return Signature(tuple(sizes), (a, b, *routes, out, *later, *inputs), batched=False)


def sized(spec: Spec, m: int, n: int, k: int, experts: int, top_k: int = 2, skew: int = 0) -> Problem:
    """Returns a Problem. `m` counts a layer's tokens, and otherwise rows. `skew` shapes only the data."""
    routing, sizes = routing_of(spec), {"m": m, "n": n, "k": k, "batch": 1, "experts": experts, "skew": skew}
    if routing == "layer":
        sizes |= {"top_k": top_k, "intermediate": n // 2 if spec.gated else n}
        sizes |= {"all_experts": experts} if Form.of(spec).expert_map else {}
    elif routing != "sorted":
        sizes |= {"top_k": top_k, "tokens": ceil_div(m, top_k)}
    return Problem.of(**sizes)


def rows_of(problem: Problem) -> int:
    """Returns the rows of all the experts together."""
    return problem["m"] * (problem["top_k"] if "intermediate" in problem.to_json() else 1)


def problem_of(options: Options, spec: Spec) -> Problem | None:
    if options.get("batch", 1) != 1:
        raise Refused("a grouped kernel has no batch. Give the number of weights as --experts.", "batch")
    if not has_shape(options, "experts", "top_k", "skew"):
        return None
    if len(options["shape"]) != 3:
        raise Refused("a grouped --shape is MxNxK, with the rows of all experts as M, such as 256x1536x2048.", "shape")
    m, n, k = options["shape"]
    gemm.check_halves(spec, n)
    if not takes_width(spec, n // 2):
        raise Refused(f"N is {n}, so gate and up need blocks of scales of their own. Give --scales-apart.", "shape")
    if "top_k" in options and routing_of(spec) == "sorted":
        raise Refused("sorted rows have no --top-k: M counts them all. Drop it, or give --routing.", "top_k")
    experts = options.get("experts", 8)
    if experts > MOST_SORTED_EXPERTS and routing_of(spec) == "layer":
        raise Refused(f"a layer sorts at most {MOST_SORTED_EXPERTS} experts on one GPU.", "experts")
    return sized(spec, m, n, k, experts, options.get("top_k", 2), options.get("skew", 0))


def typical(spec: Spec, config: Config) -> Problem:
    """Returns the size of Qwen3-30B's experts, at 64 rows each."""
    return sized(spec, 1024 if routing_of(spec) == "layer" else 8192, 1536, 2048, 128, 8)


def options_of(recipe: Recipe) -> dict[str, Any]:
    sizes = recipe.problem.to_json() if recipe.problem else {}
    options = gemm.options_of(recipe) | {"family": "grouped"}
    options.pop("batch", None)
    if inputs := recipe.spec.inputs:  # unlike a GEMM's, they are only those that the user wrote
        options["input"] = tuple(map(astuple, inputs))
    if options.get("scale_b") == "128x128":
        options.setdefault("scale_a", "none")
    return options | {name: sizes[name] for name in ("experts", "top_k", "skew") if name in sizes}
