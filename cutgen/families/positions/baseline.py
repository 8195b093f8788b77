"""The same computation in PyTorch, compiled for its shape, on a batch with no padding."""

from types import ModuleType
from typing import TYPE_CHECKING

from cutgen.core.spec import Spec
from cutgen.families.baselines import Baseline, Tensors, static_compiler

if TYPE_CHECKING:
    from torch import Tensor


def baselines(spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
    def run(t: Tensors) -> tuple["Tensor", ...]:
        ends, lengths, page = t["q_offsets"][1:], t["lengths"], t["page"]
        rows = torch.arange(t["tokens"], dtype=torch.int32, device=ends.device)
        sequences = torch.bucketize(rows, t["q_offsets"], right=True) - 1
        positions = lengths[sequences] - ends[sequences] + rows
        angles = positions[:, None] * t["frequencies"][(lengths[sequences] > t["long_after"]).int()]
        slots = t["table"][sequences, positions // page] * page + positions % page
        return t["magnitude"] * torch.cat([angles.cos(), angles.sin()], 1), slots, rows, ends - 1

    return {"torch.compile": static_compiler(torch)(run)}
