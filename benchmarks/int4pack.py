"""Makes a baseline of torch._weight_int4pack_mm. The GPU worker imports it, so it cannot live in a command."""

from typing import Any

from cutgen.core.spec import Spec
from cutgen.families.peers import Baseline, Tensors, once_for_each
from cutgen.int4.weight import MIDDLE, from_words

_INT4PACK_TILES = 8


def int4pack(spec: Spec, torch: Any) -> dict[str, Baseline]:
    """PyTorch's weight is (value - 8) * scale + offset, packed from bytes with the even k in the high nibble."""

    def pack(t: Tensors) -> tuple[Any, int, Any]:
        values, scales = from_words(t["b"], t["a"].shape[-1]), t["b_scale"]
        offsets = (MIDDLE - t["b_zero"]) * scales if "b_zero" in t else torch.zeros_like(scales)
        words = torch._convert_weight_to_int4pack((values[:, ::2] << 4 | values[:, 1::2]).contiguous(), _INT4PACK_TILES)
        return words, spec.trait("group_size"), torch.stack([scales, offsets], -1)

    packed = once_for_each("b", pack)
    return {"int4pack": lambda t: torch._weight_int4pack_mm(t["a"], *packed(t))}
