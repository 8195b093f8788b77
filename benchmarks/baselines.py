"""Makes the baselines that no family has. The GPU worker imports them, so they cannot live in a command."""

from types import ModuleType
from typing import Any

import cutgen
from cutgen.core.spec import Spec
from cutgen.families import family
from cutgen.families.attention.baseline import flex
from cutgen.families.baselines import Baseline, Tensors, once_for_each
from cutgen.families.gemm.form import Form
from cutgen.int4.weight import MIDDLE, from_words

_AUTOTUNED = "max-autotune-no-cudagraphs"
_INT4PACK_TILES = 8


def _approximate_tanh(torch: ModuleType) -> Any:
    """Returns an operator that Inductor lowers to tanh.approx, which PyTorch has no public way to ask for."""
    from torch._inductor import lowering, virtualized

    operator = torch.library.custom_op(
        "cutgen_benchmarks::tanh", lambda x: torch.tanh(x), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    operator.register_vmap(lambda _, axes, x: (operator(x), axes[0]))

    def instruction(x: Any) -> Any:
        return virtualized.ops.inline_asm_elementwise(x, asm="tanh.approx.f32 $0, $1;")

    overload = torch.ops.cutgen_benchmarks.tanh.default
    lowering.register_lowering(overload)(lambda x: lowering.make_pointwise(instruction)(x))
    return overload


def tuned_flex(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns FlexAttention at its best: autotuned, and with the same approximate tanh."""
    forms = {"tanh_approx": _approximate_tanh(torch)}
    return {"FlexAttention, autotuned, approximate tanh": flex(spec, torch, _AUTOTUNED, forms)}


def int4pack(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns PyTorch's kernel. Its weight is (value - 8) * scale + offset, with the even k in the high nibble."""

    def pack(t: Tensors) -> tuple[Any, int, Any]:
        values, scales = from_words(t["b"], t["a"].shape[-1]), t["b_scale"]
        offsets = (MIDDLE - t["b_zero"]) * scales if "b_zero" in t else torch.zeros_like(scales)
        words = torch._convert_weight_to_int4pack((values[:, ::2] << 4 | values[:, 1::2]).contiguous(), _INT4PACK_TILES)
        return words, Form.of(spec).group_size, torch.stack([scales, offsets], -1)

    packed = once_for_each("b", pack)
    return {"int4pack": lambda t: torch._weight_int4pack_mm(t["a"], *packed(t))}


def tanh_gelu(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    """Returns the baselines of a bias and GELU's tanh form, which is the only form that cuBLASLt fuses."""
    return family(spec.family).baselines(cutgen.check(bias=True, activation="gelu_tanh").accepted().spec, torch)
