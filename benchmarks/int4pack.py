"""Races an int4 kernel against torch._weight_int4pack_mm. It runs in the GPU worker."""

from typing import Any

from benchmarks.race import against_forms
from cutgen.core.spec import Problem, Spec
from cutgen.families.baselines import Baseline, Tensors, once_for_each
from cutgen.families.gemm.form import Form
from cutgen.int4.weight import MIDDLE, from_words
from cutgen.jit.artifact import Artifact

_INT4PACK_TILES = 8


def _int4pack(spec: Spec, torch: Any) -> dict[str, Baseline]:
    """PyTorch's weight is (value - 8) * scale + offset, packed from bytes with the even k in the high nibble."""

    def pack(t: Tensors) -> tuple[Any, int, Any]:
        values, scales = from_words(t["b"], t["a"].shape[-1]), t["b_scale"]
        offsets = (MIDDLE - t["b_zero"]) * scales if "b_zero" in t else torch.zeros_like(scales)
        words = torch._convert_weight_to_int4pack((values[:, ::2] << 4 | values[:, 1::2]).contiguous(), _INT4PACK_TILES)
        return words, Form.of(spec).group_size, torch.stack([scales, offsets], -1)

    packed = once_for_each("b", pack)
    return {"int4pack": lambda t: torch._weight_int4pack_mm(t["a"], *packed(t))}


def against_int4pack(artifact: Artifact, problem: Problem) -> float:
    """Its time over the kernel's."""
    ours, times = against_forms(artifact, problem, _int4pack, 5)
    return times["int4pack"] / ours
