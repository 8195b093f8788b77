"""The same computation on cuBLAS, through PyTorch, in the best forms that PyTorch offers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import MachineLacks
from cutgen.core.spec import Input, Spec
from cutgen.epilogue.expr import to_torch
from cutgen.epilogue.rows.base import rows_in_torch
from cutgen.epilogue.steps import steps_in_torch
from cutgen.families.baselines import Baseline, Tensors, once_for_each, static_compiler
from cutgen.families.gemm.compute import COL, ROW, columns_of, dense_spec, float_dtype, functor, is_plain, signature
from cutgen.families.gemm.form import FP8, Form, weight_format
from cutgen.families.gemm.scales import factor_of_b

if TYPE_CHECKING:
    from torch import Tensor

# The epilogues that cuBLASLt fuses: whether each is its GELU, or None for no activation.
_FUSED = {"acc + bias": None, "relu(acc + bias)": False, "gelu_tanh(acc + bias)": True}


def elementwise(spec: Spec, torch: ModuleType) -> Callable[["Tensor", Tensors], Any]:
    """Returns the epilogue as a function of the product and the inputs, which torch.compile makes one kernel.

    That function returns the output, or a tuple of several in the Signature's order.
    """
    lowered = functor(spec)
    compute, finish = to_torch(lowered.expr, torch), steps_in_torch(lowered.steps, spec.out_dtype, torch)
    reads = [(read.name, read.input.name, read.half, read.is_mean_square, read.picked_by) for read in lowered.reads]
    reads_coordinates, halves = bool(lowered.coordinates), spec.halves

    def run(product: "Tensor", tensors: Tensors) -> Any:
        n = product.shape[-1]
        known = {half: product[..., columns_of(spec, half, n)].float() for half in lowered.accumulators}
        if reads_coordinates:
            known[ROW] = torch.arange(product.shape[-2], device=product.device).float()[:, None]
            known[COL] = torch.arange(n // halves, device=product.device).float()
        for name, source, half, is_mean_square, ids in reads:
            given = rows_in_torch(tensors[source], tensors[ids][..., 0]) if ids else tensors[source]
            known[name] = (given[..., columns_of(spec, half, n)] if half else given).float()
            if is_mean_square:
                known[name] = known[name].sum(-1, keepdim=True) / tensors["a"].shape[-1]
        results = finish(compute(known), {**tensors, **known})
        return results[0] if len(results) == 1 else tuple(results)

    return run


def compiled_epilogue(spec: Spec, torch: ModuleType) -> Callable[["Tensor", Tensors], Any]:
    """Returns `elementwise`, compiled. It takes all of a call's tensors, and passes on those that it reads."""
    finish, arguments = static_compiler(torch)(elementwise(spec, torch)), signature(spec).arguments
    read = [a.name for a in arguments if a.role in ("input", "index") or a.updated] + list(
        dict(signature(spec).keywords)
    )
    if Form.of(spec).finishes_norm:
        read.append("a")  # for its width
    return lambda product, t: finish(product, {name: t[name] for name in read})


def _fp8_product(spec: Spec, torch: ModuleType) -> tuple[Baseline, Spec]:
    """Returns torch._scaled_mm, and the Spec of what it leaves to do. It takes no batch, and not every size."""
    form = Form.of(spec)
    kinds = form.scale_a, form.scale_b
    is_native = kinds in (("tensor", "tensor"), ("row", "col"), ("1x128", "128x128"))
    if any(weight_format(spec).block_scales) and not is_native:
        raise MachineLacks("PyTorch has no product with these two kinds of scale.")
    one, dtype = torch.ones((), device="cuda"), float_dtype(spec.dtype, spec.out_dtype)
    settings = {"out_dtype": DTYPES[dtype].in_torch(torch), "use_fast_accum": spec.accumulate == "fast"}
    if not is_native:
        return lambda t: torch._scaled_mm(t["a"], t["b"], one, one, **settings), spec
    inputs = tuple(item for item in spec.inputs if item.name not in ("a_scale", "b_scale"))
    rest = replace(form, scale_a=None, scale_b=None).applied_to(replace(spec, inputs=inputs))
    is_bias = is_plain(rest) and (rest.epilogue, rest.inputs) == ("acc + bias", (Input("bias", "n", dtype),))
    if fuses_bias := is_bias and dtype != "fp32" and kinds[0] != "1x128":
        rest = replace(rest, epilogue="acc", inputs=())

    def run(t: Tensors) -> "Tensor":
        bias = t["bias"].reshape(-1) if fuses_bias else None
        return torch._scaled_mm(t["a"], t["b"], t["a_scale"], t["b_scale"], bias=bias, **settings)

    return run, rest


def dense_weight(spec: Spec, tensors: Tensors) -> "Tensor":
    """Returns the B of `dense_spec`."""
    weight = weight_format(spec)
    matrix, factor = weight.dense_tensor(tensors), factor_of_b(spec)
    return matrix.mul_(tensors[factor]) if factor and weight.FEED == "registers" else matrix


def baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns the baselines. A packed weight is unpacked once, on its first use, so its time is a dense GEMM's."""
    if (dense := dense_spec(spec)) == spec:
        return _dense_baselines(spec, torch)
    label = "dense" if dense.b_dtype == spec.b_dtype else dense.b_dtype
    weight = once_for_each("b", partial(dense_weight, spec))

    def on_dense_weight(run: Baseline) -> Baseline:
        return lambda t: run({**t, "b": weight(t)})

    return {f"{label} {name}": on_dense_weight(run) for name, run in _dense_baselines(dense, torch).items()}


def _dense_baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    same_type = DTYPES[spec.dtype].array_name == DTYPES[spec.out_dtype].array_name

    def choose(library: str) -> None:
        torch.backends.cuda.preferred_blas_library(library)
        torch.backends.cuda.matmul.allow_tf32 = spec.dtype != "fp32"
        torch.backends.cuda.matmul.allow_fp16_accumulation = spec.accumulate == "fp16"

    def product(library: str) -> Baseline:
        def run(t: Tensors) -> "Tensor":
            choose(library)
            if spec.out_dtype == "fp32" and DTYPES[spec.dtype].bits == 16 and spec.accumulate == "fp32":
                return (torch.mm if t["a"].dim() == 2 else torch.bmm)(t["a"], t["b"], out_dtype=torch.float32)
            return torch.matmul(t["a"], t["b"], out=t["out"] if same_type and not spec.gated else None)

        return run

    plain = {"cuBLAS": product("cublas"), "cuBLASLt": product("cublaslt")}
    stores_out = same_type or (spec.out_dtype, spec.accumulate) == ("fp32", "fp32")
    if spec.dtype == "int8":
        plain, stores_out = {"torch._int_mm": lambda t: torch._int_mm(t["a"], t["b"])}, spec.out_dtype == "int32"
    elif spec.dtype in FP8:
        scaled_mm, spec = _fp8_product(spec, torch)
        plain, stores_out = {"torch._scaled_mm": scaled_mm}, True
    same_type &= is_plain(spec)
    if spec.epilogue == "acc" and stores_out and is_plain(spec):
        return plain

    def in_place(library: str) -> Baseline:
        def run(t: Tensors) -> "Tensor":
            choose(library)
            return (t["out"].addmm_ if t["a"].dim() == 2 else t["out"].baddbmm_)(t["a"], t["b"])

        return run

    def then_add(first: Baseline) -> Baseline:
        return lambda t: first(t).add_(t["residual"])  # one kernel already, so there is nothing to compile

    # cuBLAS adds a residual in place, with beta = 1. That moves the same bytes as reading one buffer to write another.
    if spec.epilogue == "acc + residual" and same_type and spec.inputs == (Input("residual", "mn", spec.out_dtype),):
        fused_forms = {f"{name}, beta = 1": in_place(name.lower()) for name in plain}
        return fused_forms | {f"{name} + add": then_add(first) for name, first in plain.items()}

    finish = compiled_epilogue(spec, torch)

    def unfused(first: Baseline) -> Baseline:
        return lambda t: finish(first(t), t)

    def fused(t: Tensors) -> "Tensor":
        if t["a"].dim() != 2:  # PyTorch has no batched form of it
            return unfused(plain["cuBLAS"])(t)
        torch.backends.cuda.matmul.allow_tf32 = spec.dtype != "fp32"
        operands = t["bias"].reshape(-1), t["a"], t["b"]
        gelu = _FUSED[spec.epilogue]
        return torch.addmm(*operands) if gelu is None else torch._addmm_activation(*operands, use_gelu=gelu)

    if spec.epilogue in _FUSED and same_type and spec.inputs == (Input("bias", "n", spec.out_dtype),):
        return {"cuBLASLt fused": fused}
    return {f"{name} + compiled epilogue": unfused(first) for name, first in plain.items()}
