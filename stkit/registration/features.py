"""A few expression features, shared by two slices, that vary smoothly in space."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import group_sums, row_sums, scale_rows, with_data
from stkit._core.threads import spread

N_FEATURES = 12
_POOLS = 600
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
        """Few enough sites for registration to take a bounded time, and none far from the tissue."""
        radii = np.linalg.norm(self.xy - self.xy.mean(axis=0), axis=1)
        core = self.xy[radii <= np.quantile(radii, 0.9)]
        radii = np.linalg.norm(self.xy - core.mean(axis=0), axis=1)
        near = radii <= 3 * np.quantile(radii, 0.98) + 1
        sites, n = Sites(self.xy[near], self.features[near]), near.sum()
        return sites if n <= _MAX_SITES else sites.pooled(int(_MAX_SITES * (n / _MAX_SITES) ** 0.25))


def joint_features(
    xy: tuple[np.ndarray, np.ndarray], values: tuple[Any, Any], *, counts: bool
) -> list[Sites]:
    """Project both slices on the directions in which their neighbourhoods differ most, relative to noise.

    Slices are centred only to find those directions: their means may differ for real, as crops do.
    """

    def prepare(side: int) -> tuple[Any, np.ndarray, np.ndarray]:
        matrix = stabilise(values[side]) if counts else values[side].astype(np.float32)
        n = matrix.shape[0]
        labels = points.group(xy[side], min(_POOLS, max(n // 3, 8)), rounds=1)
        pools = group_sums(matrix, labels)
        if sparse.issparse(matrix):
            squares = with_data(matrix, matrix.data**2).T @ np.full(n, 1 / n, dtype=np.float32)
            variance = np.maximum(squares - (pools.sum(axis=0) / n) ** 2, 0)
        else:
            variance = matrix.var(axis=0)
        pools /= np.bincount(labels).astype(np.float32)[:, None]
        return matrix, pools - pools.mean(axis=0), variance

    matrices, pools, variances = zip(*spread(prepare, (0, 1)), strict=True)
    variance = variances[0] + variances[1]
    gene_weights = (1 / np.sqrt(variance + 0.3 * variance.mean() + 1e-30)).astype(np.float32)
    loadings = _top_directions(np.vstack(pools) * gene_weights, N_FEATURES) * gene_weights[:, None]
    features = spread(lambda matrix: matrix @ loadings, matrices)
    spreads = np.sqrt(sum(side.var(axis=0, dtype=float) for side in features) / 2)
    varies = spreads > 1e-4 * np.abs(np.vstack([side[:1000] for side in features])).max(axis=0) + 1e-12
    varies &= spreads > 1e-3 * spreads[0]
    scaling = np.divide(1, spreads, out=np.zeros_like(spreads), where=varies)
    softened = (
        2 * np.tanh((side - side.mean(axis=0, dtype=float)) * scaling / 2) for side in features
    )  # against outliers
    return [Sites(place, side) for place, side in zip(xy, softened, strict=True)]


def stabilise(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    """Counts at one depth, logged so that only large ones are compressed."""
    totals = row_sums(counts)
    typical = np.median(totals[totals > 0]) if totals.any() else 1.0
    scaled = scale_rows(counts, 0.3 * typical / (totals + 0.1 * typical))
    np.log1p(scaled.data, out=scaled.data)
    return scaled


def _top_directions(matrix: np.ndarray, count: int) -> np.ndarray:
    """Leading right singular vectors, from subspace iteration on the short side."""
    basis = (
        np.random.default_rng(0).normal(size=(len(matrix), min(2 * count, len(matrix)))).astype(np.float32)
    )
    for _ in range(4):
        basis = np.linalg.qr(matrix @ (basis.T @ matrix).T)[0]
    sketch = (basis.T @ matrix).astype(np.float64)
    strengths, mixing = np.linalg.eigh(sketch @ sketch.T)
    top = slice(None, -count - 1, -1)
    lengths = np.sqrt(np.maximum(strengths[top], 1e-6 * strengths[-1]) + 1e-30)
    return (sketch.T @ mixing[:, top] / lengths).astype(np.float32)


def whitener(values: np.ndarray, weights: np.ndarray | None = None, floor: float = 1e-3) -> np.ndarray:
    """The matrix that gives centred `values` unit covariance. `floor` keeps empty directions quiet."""
    weights = np.ones(len(values)) if weights is None else weights
    variances, axes = np.linalg.eigh((values.T * weights) @ values / (weights.sum() + 1e-30))
    return axes / np.sqrt(np.maximum(variances, 0) + floor * variances.mean() + 1e-12)
