"""Test data for a 4-bit B. Its reference and its baselines are the 16-bit GEMM's, on the dequantised weight."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Spec
from cutgen.families.base import Case, Reader
from cutgen.families.gemm import int4_spec
from cutgen.families.peers import Baseline, Tensors, with_weight
from cutgen.int4.weight import from_words, real_values

_DEVIATION = 5  # of a random value less its zero point


def draw(spec: Spec, case: Case, argument: Argument, shape: Any, rng: Any) -> Any:
    """For one of B's arguments. Scales have either sign."""
    if argument.name == "b":
        return rng.integers(-(2**31), 2**31, shape, np.int32)
    if argument.name == "b_zero":
        return rng.integers(0, 16, shape, np.int8)
    spread = 1 / (_DEVIATION * math.sqrt(max(case.problem["k"], 1)))
    scales = rng.integers(-2, 3, shape) if case.integers else rng.standard_normal(shape) * spread
    return scales.astype(np.float32).astype(DTYPES[spec.dtype].numpy)


def as_plain(spec: Spec, problem: Problem, read: Reader) -> tuple[Spec, Reader]:
    """The 16-bit Spec, and a Reader that gives its B."""

    def read_plain(name: str, /, *index: Any) -> Any:
        if name != "b":
            return read(name, *index)
        batches, depths, cols = index
        values = from_words(read("b", batches, cols).astype(np.int32), problem["k"])
        zeros = read("b_zero", batches, None, cols).mT if spec.trait("zero_b") else None
        weight = real_values(
            values, read("b_scale", batches, None, cols).mT, zeros, spec.trait("group_size"), spec.dtype
        )
        return weight.astype(np.float64).mT[:, depths]

    return int4_spec.plain(spec), read_plain


def on_dequantised(spec: Spec, baselines: Mapping[str, Baseline]) -> dict[str, Baseline]:
    """Each weight is dequantised once, on its first use, so the time is that of a 16-bit GEMM."""

    def dequantised(tensors: Tensors) -> Any:
        values = from_words(tensors["b"], tensors["a"].shape[-1])
        zeros = tensors["b_zero"].mT if spec.trait("zero_b") else None
        return real_values(values, tensors["b_scale"].mT, zeros, spec.trait("group_size"), spec.dtype).mT

    return with_weight(spec.dtype, baselines, dequantised)
