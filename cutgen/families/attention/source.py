"""An attention recipe's options and source text."""

from typing import Any

from cutgen.core.options import show
from cutgen.core.spec import Recipe, Spec
from cutgen.epilogue.expr import to_cpp
from cutgen.families.attention import kernels
from cutgen.families.attention.compute import TAKES, VARIABLES, lowered_score, scaling_of, signature
from cutgen.families.attention.form import Form
from cutgen.families.gemm.kernels.sm90 import wgmma
from cutgen.families.requests import common_options
from cutgen.families.sources import digest, render_source
from cutgen.jit.render import Source

_TYPES = {"bf16": "F32BF16BF16", "fp16": "F32F16F16"}
_MEMBERS = {"keys": "page", "k_offsets": "keys", "lengths": "keys"}  # where attention/plan.hpp's Call has another name


def options_of(recipe: Recipe) -> dict[str, Any]:
    spec, sizes = recipe.spec, recipe.problem.to_json() if recipe.problem else {}
    own = {
        "family": spec.family,
        "out_dtype": spec.out_dtype != spec.dtype and spec.out_dtype,
        "kv_dtype": spec.b_dtype != spec.dtype and spec.b_dtype,
        "score": spec.epilogue != "score" and spec.epilogue,
        "input": tuple((item.name, item.shape, item.dtype) for item in spec.inputs),
        "batch_invariant": spec.batch_invariant,
        "shape": sizes and (sizes["m"], sizes["n"]),
        "page_size": sizes.get("page"),
    }
    options = common_options(recipe, TAKES - own.keys()) | {name: value for name, value in own.items() if value}
    return options | {name: sizes[name] for name in ("batch", "heads", "kv_heads") if sizes}


def default_name(recipe: Recipe) -> str:
    kind = "paged" if Form.of(recipe.spec).paged else "prefill"
    return f"attention_{recipe.spec.dtype}_{kind}_{show(recipe.config.tile)}_{digest(options_of(recipe))}"


def formula(spec: Spec) -> str:
    form = Form.of(spec)
    seen = f"the last {form.window} keys" if form.window else "the keys"
    seen += " up to each query's own" if form.causal else " of each sequence"
    if form.sinks:
        seen += " and a sink"
    product, values = "scale * q @ k.T", f"k[..., :{form.value_dim}]" if form.mla else "v"
    if form.fp8:
        product, values = f"{product} * k_scale", f"{values} * {form.cache_of_values}_scale"
    values += " / out_scale" if form.scale_out else ""
    return f"softmax({spec.epilogue}) @ {values} over {seen}, where score is {product}"


def source(recipe: Recipe) -> Source:
    spec, config, form = recipe.spec, recipe.config, Form.of(recipe.spec)
    arguments, holds_q, keys = signature(spec), kernels.q_in_registers(spec, config), config.tile[1]
    variables = {name: name for name in VARIABLES} | {item.name: f"in_{item.name}" for item in spec.inputs}
    members = {item.name: f"inputs[{index}]" for index, item in enumerate(spec.inputs)} | _MEMBERS
    fields = {size: size for size in arguments.sizes} | {item.name: item.field for item in arguments.arguments}
    cache = f"a paged {spec.b_dtype} cache" if form.paged else "packed sequences"
    width, scaling = kernels.values_width(spec, config), scaling_of(spec)
    heads = f"{form.head_dim} and {form.value_dim}" if form.head_dim_v else form.head_dim
    scores_mma = f"MMA_64x{keys}x16_{_TYPES[spec.dtype]}_{'RS' if holds_q else 'SS'}"
    values_mma = f"MMA_64x{width}x16_{_TYPES[spec.dtype]}_RS"
    context = {
        "summary": f"Attention in {spec.dtype} for {config.arch}, with heads of {heads}, over {cache}:",
        "formula": formula(spec).replace(", where ", ",\n//         where "),
        "form": form,
        "scaling": scaling.scaling if scaling else "none",
        "macros": [] if kernels.uses_mma_sync(config) else wgmma.macros(keys, width),
        "parameters": [f"float {variable}" for variable in variables.values()],
        "statements": to_cpp(lowered_score(spec), variables),
        "registers": kernels.registers(spec, config),
        "holds_q": holds_q,
        "instructions": [] if kernels.uses_mma_sync(config) else [scores_mma, values_mma],
        "bindings": [(members.get(name, name), field) for name, field in fields.items()],
    }
    return render_source("attention/attention.cu.j2", recipe, options_of(recipe), arguments, context)
