"""Chooses the elements that a check of a large output looks at."""

import numpy as np

from cutgen.epilogue.bounds import Array
from cutgen.families.shared_memory import ceil_div


def spaced(count: int, limit: int | None) -> Array:
    """Returns up to `limit` indices: both ends, and a seeded scatter between. With no limit, returns them all."""
    if limit is None or count <= limit:
        return np.arange(count)
    return np.unique([0, count - 1, *np.random.default_rng(count).integers(0, count, max(limit - 2, 0))])


def whole_groups(count: int, limit: int | None, group: int) -> Array:
    """Returns about `limit` indices in whole groups of neighbours, such as the columns that share a scale."""
    first = spaced(ceil_div(count, group), limit and max(limit // group, 2)) * group
    indices: Array = (first[:, None] + np.arange(group)).ravel()
    return indices[indices < count]
