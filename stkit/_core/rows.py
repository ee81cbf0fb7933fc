"""Row-wise arithmetic on sparse counts, without copies of their pattern."""

from typing import Any

import numpy as np
from scipy import sparse

from stkit._core.threads import blocks, spread


def dense(values: Any) -> np.ndarray:
    """A sparse or dense block as a dense one."""
    return values.toarray() if sparse.issparse(values) else values


def row_sums(values: sparse.csr_matrix, data: np.ndarray | None = None) -> np.ndarray:
    """Each row's sum as float64, with `data` in place of the stored values if given."""
    sums, filled = np.zeros(values.shape[0]), np.diff(values.indptr) > 0
    sums[filled] = np.add.reduceat(values.data if data is None else data, values.indptr[:-1][filled])
    return sums


def mix_rows(weights: sparse.csr_matrix, values: sparse.csr_matrix) -> sparse.csr_matrix:
    """`weights @ values` as float32 with sorted columns, on all cores."""
    weights = sparse.csr_matrix(weights, dtype=np.float32)

    def mix(part: slice) -> sparse.csr_matrix:
        return (weights[part] @ values).tocsc().tocsr()  # sorts in linear time

    parts = blocks(weights.shape[0], min(weights.shape[0] // 4 + 1, 4096))
    data, columns, lengths = bytearray(), bytearray(), [0]  # they grow in place; stacking holds all twice
    for some in blocks(len(parts), 16):
        for block in spread(mix, parts[some]):
            data.extend(block.data.astype(np.float32, copy=False).data)
            columns.extend(block.indices.astype(np.int32, copy=False).data)
            lengths.extend(np.diff(block.indptr).tolist())
    arrays = np.frombuffer(data, np.float32), np.frombuffer(columns, np.int32), np.cumsum(lengths)
    return sparse.csr_matrix(arrays, (weights.shape[0], values.shape[1]))


def with_data(values: sparse.csr_matrix, data: np.ndarray) -> sparse.csr_matrix:
    """A matrix that shares the pattern of `values` and holds `data`."""
    return sparse.csr_matrix((data, values.indices, values.indptr), shape=values.shape)


def with_rest(counts: sparse.csr_matrix, genes: np.ndarray) -> sparse.csr_matrix:
    """The columns `genes`, and a last one for all others, so that each row keeps its total."""
    kept = counts[:, genes]
    rest = np.maximum(row_sums(counts) - row_sums(kept), 0)
    return sparse.hstack([kept, sparse.csr_matrix(rest[:, None])], "csr", np.float32)


def scale_rows(values: sparse.csr_matrix, factors: np.ndarray) -> sparse.csr_matrix:
    """Multiply each row by its factor."""
    return with_data(values, values.data * np.repeat(factors.astype(values.dtype), np.diff(values.indptr)))


def row_shares(weights: sparse.csr_matrix) -> sparse.csr_matrix:
    """Each row over its sum. Empty rows stay empty."""
    return scale_rows(weights, 1 / np.maximum(row_sums(weights), np.finfo(weights.dtype).tiny))


def log_normalize(
    counts: sparse.csr_matrix, *, totals: np.ndarray | None = None, target_sum: float = 1e4
) -> sparse.csr_matrix:
    """log1p of counts per `target_sum`, as a new float32 CSR matrix. Empty spots stay empty.

    `totals` are the spots' depths, if `counts` holds only some of their genes.
    """
    values = sparse.csr_matrix(counts, dtype=np.float32)
    totals = row_sums(values) if totals is None else totals
    scaled = scale_rows(values, target_sum / np.where(totals > 0, totals, 1))
    np.log1p(scaled.data, out=scaled.data)
    return sparse.csr_matrix((scaled.data, values.indices.copy(), values.indptr.copy()), values.shape)
