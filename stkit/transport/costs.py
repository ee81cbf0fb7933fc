"""Expression costs between the spots of two slices, computed only where a solver asks.

Every cost has the form c(i, j) = row[i] + column[j] − left[i] · right[j], with sparse factors for sparse counts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from stkit._core.jit import jit
from stkit._core.rows import dense, row_sums, scale_rows, with_data
from stkit._core.threads import blocks, spread
from stkit.transport.nmf import Factors

PSEUDOCOUNT = 0.01
_BLOCK_VALUES = 2**20


@dataclass(frozen=True)
class Cost:
    """c(i, j) = row[i] + column[j] − left[i] · right[j] − thin_left[i] · thin_right[j]."""

    row: np.ndarray
    column: np.ndarray
    left: Any  # anything that gives a sparse or dense block when indexed by rows
    right: sparse.csr_matrix
    thin_left: np.ndarray  # a few dense columns
    thin_right: np.ndarray

    def on(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Costs of the given pairs, which are sorted by row."""
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        bounds = np.append(firsts, len(rows))
        products = np.empty(len(rows))
        right = self.right

        def fill(part: slice) -> None:
            left = np.ascontiguousarray(dense(self.left[rows[firsts[part]]]), dtype=np.float32)
            pairs = bounds[part.start : part.stop + 1]
            _dots(left, (right.indptr, right.indices, right.data), pairs, columns, products)

        spread(fill, blocks(len(firsts), _BLOCK_VALUES // right.shape[1] + 1))
        thin = np.einsum("ij,ij->i", self.thin_left[rows], self.thin_right[columns])
        return self.row[rows] + self.column[columns] - products - thin

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Costs of every given row with every given column."""
        thin = self.thin_left[rows] @ self.thin_right[columns].T
        costs = self.row[rows, None] + self.column[columns] - thin
        step = min(4 * _BLOCK_VALUES // self.right.shape[1] + 1, max(len(columns) // 2 + 1, 100))

        def subtract(across: slice) -> None:
            right = self.right[columns[across]].toarray()
            for down in blocks(len(rows), 2 * step):
                costs[down, across] -= dense(self.left[rows[down]]) @ right.T

        spread(subtract, blocks(len(columns), step))
        return costs

    def tabulated(self) -> "Cost | np.ndarray":
        """Every pair's cost, for solves that share it; or this cost, if they are too many."""
        is_small = len(self.row) * len(self.column) <= 4 * _BLOCK_VALUES
        return self.block(np.arange(len(self.row)), np.arange(len(self.column))) if is_small else self

    def pooled(self, row_means: sparse.csr_matrix, column_means: sparse.csr_matrix) -> np.ndarray:
        """Mean cost between each group of rows and each group of columns."""
        left = dense(row_means.astype(np.float32) @ self.left)
        right = dense(column_means.astype(np.float32) @ self.right)
        thin = (row_means @ self.thin_left) @ (column_means @ self.thin_right).T
        return (row_means @ self.row)[:, None] + column_means @ self.column - left @ right.T - thin


@jit(fastmath=True)
def _dots(left: np.ndarray, right: tuple, bounds: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Products of each dense row with the CSR rows `columns[bounds[row]:bounds[row + 1]]`."""
    starts, genes, values = right
    for row in range(len(left)):
        profile = left[row]
        for pair in range(bounds[row], bounds[row + 1]):
            total = np.float32(0)
            for entry in range(np.uint64(starts[columns[pair]]), np.uint64(starts[columns[pair] + 1])):
                total += profile[np.uint32(genes[entry])] * values[entry]
            out[pair] = total


def _log_padded(counts: sparse.csr_matrix) -> np.ndarray:
    """log(count + pseudocount) of the stored entries, less the constant that makes it zero wherever the count is."""
    return np.log(counts.data * np.float32(1 / PSEUDOCOUNT) + 1)  # log1p is several times slower


def _padded_moments(counts: sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Σ u and Σ u log(u / pseudocount) of each row, where u is a count plus the pseudocount."""
    totals = row_sums(counts) + PSEUDOCOUNT * counts.shape[1]
    return totals, row_sums(counts, (counts.data + np.float32(PSEUDOCOUNT)) * _log_padded(counts))


def divergence(a: sparse.csr_matrix, b: sparse.csr_matrix, *, generalised: bool = False) -> Cost:
    """KL from each spot of `a` to each of `b`, after adding a pseudocount to the counts.

    The plain form scales each spot to sum 1; the generalised form, Σ u log(u/v) − u + v, does not.
    """
    total_a, negentropy = _padded_moments(a)
    total_b, log_b = row_sums(b) + PSEUDOCOUNT * b.shape[1], _log_padded(b)
    if generalised:
        row, column, per_count = negentropy - total_a, total_b, np.ones_like(total_a)
    else:
        row, column, per_count = negentropy / total_a - np.log(total_a), np.log(total_b), 1 / total_a
    thin_right = PSEUDOCOUNT * row_sums(b, log_b)[:, None]
    return Cost(row, column, scale_rows(a, per_count), with_data(b, log_b), per_count[:, None], thin_right)


def squared_distance(a: Any, b: Any) -> Cost:
    """Squared Euclidean distance between the rows of two sparse or dense matrices."""
    if not sparse.issparse(a):
        middle = a.mean(axis=0)  # keeps float32 products precise
        a, b = a - middle, b - middle
    a, b = sparse.csr_matrix(a, dtype=np.float32), sparse.csr_matrix(b, dtype=np.float32)
    return _plain_cost(row_sums(a, a.data**2), row_sums(b, b.data**2), a, with_data(b, 2 * b.data))


class _LogProduct:
    """Rows of log(WH + pseudocount), made only when a solver indexes them."""

    def __init__(self, factors: Factors) -> None:
        self.weights, self.profiles = factors.weights, np.ascontiguousarray(factors.loadings.T)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.log(self.weights[rows] @ self.profiles + np.float32(PSEUDOCOUNT))


def from_factors(factors: Factors, *, kl: bool) -> Callable[[sparse.csr_matrix], Cost]:
    """What gives the cost between the rows of WH and any observed spots: KL from the spot, or squared distance."""
    weights, loadings = factors.weights, factors.loadings
    if not kl:
        lengths = (weights @ (loadings.T @ loadings) * weights).sum(axis=1)
        return lambda values: _plain_cost(
            lengths, row_sums(values, values.data**2), weights, sparse.csr_matrix(2 * (values @ loadings))
        )
    logs, parts = _LogProduct(factors), blocks(len(weights), 2**18 // len(loadings) + 1)
    log_sums = np.concatenate(spread(lambda part: logs[part].sum(axis=1), parts))
    row = np.log(weights.sum(axis=1, dtype=float) + PSEUDOCOUNT * len(loadings))

    def cost(counts: sparse.csr_matrix) -> Cost:
        totals, negentropy = _padded_moments(counts)
        column = negentropy / totals - np.log(totals) + np.log(PSEUDOCOUNT)
        shares, floors = scale_rows(counts, 1 / totals), PSEUDOCOUNT / totals[:, None]
        return Cost(row, column, logs, shares, log_sums[:, None], floors)

    return cost


def _plain_cost(row: np.ndarray, column: np.ndarray, left: Any, right: sparse.csr_matrix) -> Cost:
    return Cost(row, column, left, right, np.empty((len(row), 0)), np.empty((len(column), 0)))
