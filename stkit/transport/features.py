"""A few expression features, shared by two slices, that vary smoothly in space."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from stkit.transport import points
from stkit.transport.rows import dense, row_sums, scale_rows, with_data
from stkit.transport.threads import spread

N_FEATURES = 16
_POOLS = 450
F=dict(floor=.3,depth=1,pw=.5,target=1)
_MAX_SITES = 6_000


@dataclass(frozen=True)
class Sites:
    """Places with features: the spots themselves, or groups of them in a large slice."""

    xy: np.ndarray
    features: np.ndarray

    @cached_property
    def pitch(self) -> float:
        return points.pitch(self.xy)

    @property
    def area(self) -> float:
        return len(self.xy) * self.pitch**2

    def pooled(self, n_groups: int) -> "Sites":
        """Means over about `n_groups` compact groups."""
        if n_groups >= len(self.xy):
            return self
        mean = points.averager(points.group(self.xy, n_groups))
        return Sites(mean @ self.xy, mean @ self.features)

    def reduced(self) -> "Sites":
        """Few enough sites for registration to take a bounded time."""
        n = len(self.xy)
        return self if n <= _MAX_SITES else self.pooled(int(_MAX_SITES * (n / _MAX_SITES) ** 0.25))


def joint_features(xy: tuple[np.ndarray, np.ndarray], values: tuple[Any, Any], *, counts: bool) -> list[Sites]:
    """Project both slices on the directions in which their neighbourhoods differ most, relative to noise.

    Slices are centred only to find those directions: their means may differ for real, as crops do.
    """

    def prepare(side: int) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray]:
        matrix, depth = _stabilise(values[side]) if counts else (values[side].astype(np.float32), None)
        n = matrix.shape[0]
        mean = points.averager(points.group(xy[side], min(_POOLS, max(n // 3, 8)), rounds=1)).astype(np.float32)
        pools = dense(mean @ matrix)
        if sparse.issparse(matrix):
            squares = with_data(matrix, matrix.data**2).T @ np.full(n, 1 / n, dtype=np.float32)
            variance = np.maximum(squares - (np.diff(mean.indptr) / n @ pools) ** 2, 0)
        else:
            variance = matrix.var(axis=0)
        return matrix, pools - pools.mean(axis=0), variance, np.zeros(n) if depth is None else depth

    matrices, pools, variances, depths = zip(*spread(prepare, (0, 1)), strict=True)
    variance = variances[0] + variances[1]
    gene_weights = ((variance + F['floor'] * variance.mean() + 1e-30)**-F['pw']).astype(np.float32)
    loadings = _top_directions(np.vstack(pools) * gene_weights, N_FEATURES - 1) * gene_weights[:, None]
    scores = spread(lambda matrix: matrix @ loadings, matrices)
    features = [np.column_stack([score, depth]) for score, depth in zip(scores, depths, strict=True)]
    spreads = np.sqrt((features[0].var(axis=0) + features[1].var(axis=0)) / 2)
    varies = spreads > 1e-4 * np.abs(np.vstack([side[:1000] for side in features])).max(axis=0) + 1e-12
    varies[:-1] &= spreads[:-1] > 1e-3 * spreads[0]
    scaling = np.divide(1, spreads, out=np.zeros_like(spreads), where=varies)
    return [Sites(place, (side - side.mean(axis=0)) * scaling) for place, side in zip(xy, features, strict=True)]


def _stabilise(counts: sparse.csr_matrix) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Log counts at the slice's own typical depth, and each spot's log depth."""
    totals = row_sums(counts)
    typical = np.median(totals[totals > 0]) if totals.any() else 1.0
    relative = (totals + 0.1 * typical) / typical
    scaled = scale_rows(counts, F['target'] / relative)
    np.log1p(scaled.data, out=scaled.data)
    return scaled, np.log(relative)*F['depth']


def _top_directions(matrix: np.ndarray, count: int) -> np.ndarray:
    """Leading right singular vectors, from subspace iteration on the short side."""
    gram = (matrix @ matrix.T).astype(np.float64)
    basis = np.random.default_rng(0).normal(size=(len(gram), min(2 * count, len(gram))))
    for _ in range(4):
        basis = np.linalg.qr(gram @ basis)[0]
    strengths, mixing = np.linalg.eigh(basis.T @ gram @ basis)
    top = slice(None, -count - 1, -1)
    left = basis @ mixing[:, top] / np.sqrt(np.maximum(strengths[top], 1e-6 * strengths[-1]) + 1e-30)
    return matrix.T @ left.astype(np.float32)


def whitener(values: np.ndarray, weights: np.ndarray | None = None, floor: float = 1e-3) -> np.ndarray:
    """The matrix that gives centred `values` unit covariance. `floor` keeps empty directions quiet."""
    weights = np.ones(len(values)) if weights is None else weights
    variances, axes = np.linalg.eigh((values.T * weights) @ values / (weights.sum() + 1e-30))
    return axes / np.sqrt(np.maximum(variances, 0) + floor * variances.mean() + 1e-12)
