"""The same computation through PyTorch: on cuSPARSELt with its searched algorithm, and on dense cuBLAS."""

from types import ModuleType
from typing import TYPE_CHECKING

from cutgen.core.arrays import padded
from cutgen.core.dtypes import DTYPES
from cutgen.core.spec import Spec
from cutgen.families.baselines import Baseline, Tensors, once_for_each
from cutgen.families.gemm import baseline as dense
from cutgen.families.gemm.compute import functor
from cutgen.families.gemm.form import weight_format
from cutgen.sparse import form

if TYPE_CHECKING:
    from torch import Tensor

_ALIGNMENT = 32  # cuSPARSELt takes any multiple of this as N and K, in any type


def _padded(matrix: "Tensor", rows: int) -> "Tensor":
    return padded(form.bits_of(matrix), rows, _ALIGNMENT).view(matrix.dtype)


def _sparse_product(spec: Spec, torch: ModuleType, compressed: Baseline, row_major: bool) -> Baseline:
    """Returns cuSPARSELt's product. It computes N x M, and either transposes that or leaves it column-major."""
    is_fp8 = DTYPES[spec.dtype].bits == 8
    out_dtype = DTYPES[spec.out_dtype].in_torch(torch) if is_fp8 else None
    algorithm: list[int] = []

    def run(t: Tensors) -> "Tensor":
        tokens, n = t["a"].flatten(0, -2), t["n"]
        operands = compressed(t), _padded(tokens, 16 if is_fp8 else 8).T, None, None, out_dtype, row_major
        if not algorithm:
            algorithm.extend(torch._C._cusparselt.mm_search(*operands)[:3])
        product = torch._cslt_sparse_mm(*operands, *algorithm)
        return (product if row_major else product.T)[: len(tokens), :n].unflatten(0, t["a"].shape[:-1])

    return run


def _sparse_forms(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    compressed = once_for_each(
        "b", lambda t: torch._cslt_compress(_padded(weight_format(spec).dense_tensor(t).T, _ALIGNMENT))
    )
    products = {
        "cuSPARSELt": _sparse_product(spec, torch, compressed, True),
        "cuSPARSELt, column-major output": _sparse_product(spec, torch, compressed, False),
    }
    is_bare = spec.epilogue == "acc" and not spec.inputs and not functor(spec).steps
    if is_bare and (DTYPES[spec.dtype].bits == 8 or spec.dtype == spec.out_dtype):
        return products
    finish, product = dense.compiled_epilogue(spec, torch), products["cuSPARSELt"]
    return {"cuSPARSELt + compiled epilogue": lambda t: finish(product(t), t)}


def baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    return dense.baselines(spec, torch) | _sparse_forms(spec, torch)
