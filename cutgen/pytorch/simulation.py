"""Simulates quantisation and quantised layers in plain PyTorch, in fp32. None of it uses a cutgen kernel."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch.nn import functional

from cutgen import fp4
from cutgen.core.dtypes import DTYPES, LARGEST
from cutgen.models.probes import ACTIVATIONS, activate

_LARGEST = LARGEST | {"int4": 15.0}
_LEAST_RANGE = 1e-10  # keeps the scale of a block of zeros above 0
_E2M1_MAX = 6.0
_LEAST_MXFP4_PEAK = 3.5  # a group's scale puts its largest magnitude from here to twice this

Block = tuple[int, int | None]


class Quantised(NamedTuple):
    """Holds a matrix whose real values are `(codes - zeros) * scales`, with a scale and a zero for each block."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    block: Block
    global_scale: float | None = None  # NVFP4's, which multiplies them all

    def real(self) -> torch.Tensor:
        """Returns the values in fp32, rounded to the scales' type as an int4 weight is before it is multiplied."""
        codes = self.codes.float()
        if self.zeros is not None:
            codes = codes - _spread(self.zeros, self.block, codes)
        real = (codes * _spread(self.scales, self.block, codes)).to(self.scales.dtype).float()
        return real if self.global_scale is None else real * self.global_scale


Matrix: TypeAlias = torch.Tensor | Quantised


def _spread(each: torch.Tensor, block: Block, matrix: torch.Tensor) -> torch.Tensor:
    """Repeats each block's value for every element of the block."""
    rows, cols = matrix.shape
    return each.float().repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1] or cols, 1)[:, :cols]


def _largest(matrix: torch.Tensor, block: Block) -> torch.Tensor:
    """Returns each block's largest value, or 0 if that is larger. The last blocks may be partial."""
    height, width = block[0], block[1] or matrix.shape[1]
    padded = functional.pad(matrix, (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)).clamp(min=0)


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with either sign."""
    spacing = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / spacing).round() * spacing).clamp(-_E2M1_MAX, _E2M1_MAX)


def _to_fp4(values: torch.Tensor, dtype: str, block: Block) -> Quantised:
    """Returns e2m1 values as codes. MXFP4's scales are powers of two, and NVFP4's are e4m3 under a global scale."""
    peaks, global_scale = _largest(values.abs(), block), None
    if dtype == "mxfp4":
        scales = torch.exp2(torch.log2(peaks.clamp(min=_LEAST_RANGE) / _LEAST_MXFP4_PEAK).floor())
    else:
        global_scale = max(float(peaks.max()), _LEAST_RANGE) / (_E2M1_MAX * LARGEST["e4m3"])
        scales = (peaks / _E2M1_MAX / global_scale).clamp(max=LARGEST["e4m3"]).to(torch.float8_e4m3fn).float()
    steps = _spread(scales, block, values) * (global_scale or 1)
    return Quantised(_to_e2m1(torch.where(steps > 0, values / steps, 0)), scales, None, block, global_scale)


def quantise(matrix: torch.Tensor, dtype: str, block: Block) -> Quantised:
    """Rounds to nearest. int4 has zero points, and scales of the matrix's own type, as GPTQ and AWQ store them."""
    if dtype in fp4.GROUP_SIZES:
        return _to_fp4(matrix.float(), dtype, block)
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


def layer(x: torch.Tensor, weight: torch.Tensor, epilogue: str, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Returns one of the patcher's epilogues of `x @ weight.T`, without adding its residual."""
    accumulators = x.float() @ weight.T
    if "bias" in inputs:
        accumulators = accumulators + inputs["bias"].float()
    activation = epilogue.partition("(")[0]
    return activate(accumulators, activation, "gate" in epilogue) if activation in ACTIVATIONS else accumulators


def kernel_error(got: torch.Tensor, exact: torch.Tensor, rounded: torch.Tensor, own_part: torch.Tensor) -> float:
    """Returns the worst token's error beyond what storing `exact` as `rounded` costs, relative to `own_part`.

    A value near a tie may fairly round either way, so comparing `got` with `rounded` would overstate the error.
    """
    excess = ((got.float() - exact).abs() - (rounded.float() - exact).abs()).clamp(min=0)
    errors = excess.norm(dim=-1) / own_part.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float(errors.nan_to_num(torch.inf).max())
