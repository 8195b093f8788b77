"""The same computation on torch._grouped_mm, with compiled kernels around it."""

from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

from cutgen.core.arrays import library
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Spec
from cutgen.families.baselines import Baseline, Tensors, once_for_each, static_compiler
from cutgen.families.gemm.baseline import elementwise
from cutgen.families.gemm.form import Form as GemmForm
from cutgen.families.grouped.compute import routing_of
from cutgen.families.grouped.form import Form
from cutgen.families.grouped.weights import Product, down_product, first_product, has_bias, is_decoded

if TYPE_CHECKING:
    from torch import Tensor


def _epilogue(spec: Spec, torch: ModuleType) -> Callable[["Tensor", "Tensor", Tensors], "Tensor"]:
    """Returns the epilogue as a function of the product, its offsets and the inputs."""
    plain = replace(spec, family="gemm", b_dtype=spec.dtype)
    finish = elementwise(GemmForm(scale_out=Form.of(spec).scale_out).applied_to(plain), torch)
    stacked = {item.name for item in spec.inputs if item.shape == "n"}

    def run(product: "Tensor", offsets: "Tensor", inputs: Tensors) -> "Tensor":
        own = {
            name: _of_rows(torch, value, offsets, product) if name in stacked else value
            for name, value in inputs.items()
        }
        return finish(product, own)

    return run


def _of_rows(torch: ModuleType, vectors: "Tensor", offsets: "Tensor", rows: "Tensor") -> "Tensor":
    """Returns, for each row, the vector of the row's expert."""
    places = torch.arange(len(rows), device=rows.device, dtype=offsets.dtype)
    return vectors.reshape(len(offsets), -1)[torch.searchsorted(offsets[:-1], places, right=True)]


def matrices_of(product: Product, tensors: Tensors) -> "Tensor":
    """Returns a product's weights as plain matrices. Scales that the product applies afterwards are left out."""
    own = {argument.name: tensors[product.name(argument.name)] for argument in product.arrays()}
    if not is_decoded(product.of):
        return own["b"]
    n = tensors["b"].shape[2 if product.of.b_dtype == "e4m3" else 1]
    rows = tensors["a"].new_empty(0, n // product.of.halves) if product.is_down else tensors["a"]
    matrices = [
        product.weight.dense_tensor({"a": rows} | {name: array[e : e + 1] for name, array in own.items()}).mT
        for e in range(len(own["b"]))
    ]
    return library(rows).cat(matrices).mT


def baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns PyTorch's grouped GEMM in bf16, which on Hopper is its only type. It has no scales."""
    routing, out_dtype = routing_of(spec), DTYPES[spec.out_dtype].in_torch(torch)
    compiled, epilogue, biased = static_compiler(torch), _epilogue(spec, torch), has_bias(spec)

    def in_bf16(product: Product) -> Baseline:
        return once_for_each(product.name("b"), lambda t: matrices_of(product, t).to(torch.bfloat16))

    tokens = once_for_each("a", lambda t: t["a"].to(torch.bfloat16))
    weight, down_weight = in_bf16(first_product(spec)), in_bf16(down_product(spec))

    def inputs(t: Tensors) -> Tensors:
        return {item.name: t[item.name] for item in spec.inputs}

    def weighted(rows: "Tensor", positions: "Tensor", weights: "Tensor") -> "Tensor":
        return (rows[positions.clamp(min=0)].float() * weights[..., None]).sum(1).to(out_dtype)

    def route(a: "Tensor", ids: "Tensor", experts: int, expert_map: "Tensor | None") -> tuple["Tensor", ...]:
        """Sorts the choices, and returns their rows of a, the offsets and each choice's row."""
        local, order = torch.sort((ids if expert_map is None else expert_map.reshape(-1)[ids]).flatten())
        offsets = torch.searchsorted(local, torch.arange(experts, device=a.device), right=True, out_int32=True)
        positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=a.device))
        return a[order // ids.shape[1]], offsets, positions.view(ids.shape)

    def sum_layer(
        rows: "Tensor", offsets: "Tensor", bias: "Tensor", positions: "Tensor", weights: "Tensor"
    ) -> "Tensor":
        return weighted(rows + _of_rows(torch, bias, offsets, rows) if biased else rows, positions, weights)

    gather, finish, sort, add = map(compiled, (lambda a, ids: a[ids], epilogue, route, sum_layer))
    finish_hidden = compiled(lambda *given: epilogue(*given).to(torch.bfloat16))
    finish_and_add = compiled(lambda given, positions, weights: weighted(epilogue(*given), positions, weights))

    def layer(t: Tensors) -> "Tensor":
        a, offsets, positions = sort(tokens(t), t["topk_ids"], len(t["b"]), t.get("expert_map"))
        hidden = finish_hidden(torch._grouped_mm(a, weight(t), offsets), offsets, inputs(t))
        rows = torch._grouped_mm(hidden, down_weight(t), offsets)
        return add(rows, offsets, t.get("down_bias"), positions, t["topk_weights"])

    is_plain = spec.epilogue == "acc" and DTYPES[spec.out_dtype].bits == 16

    def product(t: Tensors) -> "Tensor":
        a = gather(tokens(t), t["token_ids"].reshape(-1)) if routing == "gather" else tokens(t)
        offsets = t["offsets"].reshape(-1)
        given = torch._grouped_mm(a, weight(t), offsets), offsets, inputs(t)
        if routing == "combine":
            return finish_and_add(given, t["positions"], t["topk_weights"])
        return given[0] if is_plain else finish(*given)

    name = "torch._grouped_mm" if spec.b_dtype == "bf16" else "torch._grouped_mm in bf16"
    if routing != "sorted" or not is_plain:
        name += " + compiled kernels"
    return {name: layer if routing == "layer" else product}
