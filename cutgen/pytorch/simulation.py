"""Quantisation and quantised layers in plain PyTorch, in fp32. None of it uses a cutgen kernel."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from cutgen.core.dtypes import DTYPES
from cutgen.export.shipped.products import ACTIVATIONS

_LARGEST = {"e4m3": 448.0, "int8": 127.0, "int4": 15.0}
_LEAST_RANGE = 1e-10

Block = tuple[int, int | None]


class Quantised(NamedTuple):
    """A matrix whose real values are `(codes - zeros) * scales`, with a scale and a zero for each block."""

    codes: Any
    scales: Any
    zeros: Any
    block: Block

    def real(self) -> Any:
        """In fp32, but rounded to the scales' type, as an int4 weight is before it is multiplied."""
        codes = self.codes.float()
        if self.zeros is not None:
            codes = codes - _spread(self.zeros, self.block, codes)
        return (codes * _spread(self.scales, self.block, codes)).to(self.scales.dtype).float()


def _spread(each: Any, block: Block, matrix: Any) -> Any:
    """A value for each block, as one for each element."""
    rows, cols = matrix.shape
    return each.float().repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1] or cols, 1)[:, :cols]


def _largest(matrix: Any, block: Block) -> Any:
    """Of each block, and at least 0. The last blocks may be partial."""
    height, width = block[0], block[1] or matrix.shape[1]
    padded = functional.pad(matrix, (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)).clamp(min=0)


def quantise(matrix: Any, dtype: str, block: Block) -> Quantised:
    """Rounds to nearest. int4 has zero points, and scales of the matrix's own type, as GPTQ and AWQ store them."""
    values, top = matrix.float(), _LARGEST[dtype]
    if dtype == "int4":
        below = _largest(-values, block)
        scales = ((_largest(values, block) + below) / top).to(matrix.dtype).clamp(min=torch.finfo(matrix.dtype).tiny)
        zeros = (below / scales.float()).round().clamp(0, top)
        codes = (values / _spread(scales, block, values)).round() + _spread(zeros, block, values)
        return Quantised(codes.clamp(0, top).to(torch.uint8), scales, zeros.to(torch.uint8), block)
    scales = _largest(values.abs(), block).clamp(min=_LEAST_RANGE) / top
    codes = (values / _spread(scales, block, values)).clamp(-top, top)
    codes = codes.round() if dtype == "int8" else codes
    return Quantised(codes.to(DTYPES[dtype].in_torch(torch)), scales, None, block)


def layer(x: Any, weight: Any, epilogue: str, inputs: Mapping[str, Any]) -> Any:
    """One of the patcher's epilogues of `x @ weight.T`, short of its residual."""
    sums = x.float() @ weight.T
    if "bias" in inputs:
        sums = sums + inputs["bias"].float()
    activation = ACTIVATIONS.get(epilogue.partition("(")[0])
    if activation and "gate" in epilogue:
        gate, up = sums.chunk(2, -1)
        return activation(gate) * up
    return activation(sums) if activation else sums


def stray(got: Any, exact: Any, rounded: Any, own_part: Any) -> float:
    """The worst token's error beyond what storing `exact` as `rounded` costs, over the size of the layer's own part.

    A value near a tie may fairly round either way, so comparing `got` with `rounded` would overstate the error.
    """
    excess = ((got.float() - exact).abs() - (rounded.float() - exact).abs()).clamp(min=0)
    errors = excess.norm(dim=-1) / own_part.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float(errors.nan_to_num(torch.inf).max())
