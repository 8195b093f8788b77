"""Chooses the smallest set of kernels that stays close to the best everywhere."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

K = TypeVar("K", bound=Hashable)

_SOLVER_SECONDS = 10
_PRICE_MARGIN, _TIE_BREAK = 1e-3, 1e-6  # prices of a kernel, in the logarithm of the time


def _solve(costs: Sequence[Mapping[K, float]], weights: Sequence[float], price: float, limit: float) -> set[K] | None:
    """Minimises the weighted loss plus a price for each kernel. A variable is a kernel kept, or a kernel's use."""
    kernels = {kernel: index for index, kernel in enumerate(dict.fromkeys(k for task in costs for k in task))}
    uses = [(task, kernel, cost) for task, own in enumerate(costs) for kernel, cost in own.items()]
    entries = [(0, index, 1) for index in kernels.values()]  # row 0: the kernels kept
    for number, (task, kernel, _) in enumerate(uses):
        use, row = len(kernels) + number, 1 + len(costs) + number
        entries += [(1 + task, use, 1), (row, use, 1), (row, kernels[kernel], -1)]  # one a task; only if kept
    rows, columns, values = np.array(entries, np.int32).T
    low = [0] + [1] * len(costs) + [-math.inf] * len(uses)
    high = [limit] + [1] * len(costs) + [0] * len(uses)
    total = sum(weights)
    solution = milp(
        [price] * len(kernels) + [weights[task] / total * math.log(cost) for task, _, cost in uses],
        constraints=LinearConstraint(coo_array((values.astype(float), (rows, columns))), low, high),
        integrality=[1] * len(kernels) + [0] * len(uses),
        bounds=Bounds(0, 1),
        options={"time_limit": _SOLVER_SECONDS},
    )
    return None if solution.x is None else {kernel for kernel, index in kernels.items() if solution.x[index] > 0.5}


def within(costs: Sequence[Mapping[K, float]], weights: Sequence[float], tolerance: float) -> set[K]:
    """Returns the fewest kernels that serve every task within `tolerance`. A cost is a time over the task's best."""
    close = [{kernel: cost for kernel, cost in task.items() if cost <= 1 + tolerance} for task in costs]
    # No gain within the tolerance is worth a kernel.
    chosen = _solve(close, weights, 2 * math.log1p(tolerance) + _PRICE_MARGIN, math.inf)
    return chosen or {min(task, key=task.__getitem__) for task in costs}


def at_most(costs: Sequence[Mapping[K, float]], weights: Sequence[float], limit: int) -> set[K] | None:
    """Returns the `limit` kernels that lose least, or None if so few cannot serve every task."""
    return _solve(costs, weights, _TIE_BREAK, limit)
