"""Seeded random expressions over the whole table of operations."""

import numpy as np

from cutgen.epilogue.expr import Call
from cutgen.epilogue.ops import OPS

NAMES = ("acc", "bias", "residual")


def random_expression(rng, depth=4):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(NAMES) if rng.random() < 0.75 else float(np.float32(rng.choice([0, 1, 0.1, 2.5, 30, 1e-5])))
    op = rng.choice([op for op in OPS.values() if op.public])
    args = [random_expression(rng, depth - 1) for _ in range(op.arity)]
    if op.name == "power":
        args[1] = float(rng.randint(1, 8))
    return Call(op.name, tuple(args))
