"""Makes a baseline of FlexAttention at its best: autotuned, and with the same approximate tanh."""

from typing import Any

from cutgen.core.spec import Spec
from cutgen.families.attention.baseline import flex
from cutgen.families.baselines import Baseline

_AUTOTUNED = "max-autotune-no-cudagraphs"


def _approximate_tanh(torch: Any) -> Any:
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


def tuned_flex(spec: Spec, torch: Any) -> dict[str, Baseline]:
    forms = {"tanh_approx": _approximate_tanh(torch)}
    return {"FlexAttention, autotuned, approximate tanh": flex(spec, torch, _AUTOTUNED, forms)}
