"""Dense sums of sparse rows."""

import numpy as np
from scipy import sparse

from stkit._core.jit import jit
from stkit._core.threads import blocks, spread


# scipy builds a sparse product first, which takes five times as long.
def weighted_sums(weights: sparse.csr_matrix, values: sparse.csr_matrix) -> np.ndarray:
    """`weights @ values` as a dense float32 array, on all cores."""
    sums = np.zeros((weights.shape[0], values.shape[1]), np.float32)
    left = weights.indptr.astype(np.intp), weights.indices.astype(np.intp), weights.data.astype(np.float32)
    right = values.indptr, values.indices, values.data
    parts = blocks(len(sums), 1 + len(sums) // 8)
    spread(lambda part: _add_rows(part.start, part.stop, *left, *right, sums), parts)
    return sums


@jit()
def _add_rows(first, last, bounds, rows, weights, starts, columns, values, sums):  # type: ignore[no-untyped-def]
    for target in range(first, last):
        for term in range(bounds[target], bounds[target + 1]):
            total, weight = sums[target], weights[term]
            entries = slice(starts[rows[term]], starts[rows[term] + 1])
            for column, value in zip(columns[entries], values[entries]):  # noqa: B905
                total[np.uintp(column)] += weight * value
