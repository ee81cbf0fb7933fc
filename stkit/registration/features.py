"""A few features, shared by two slices, that vary smoothly in space."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.pca import principal_axes
from stkit._core.rows import dense, group_sums, row_sums, scale_rows, with_data
from stkit._core.threads import spread
from stkit.registration.frame import Slice

N_FEATURES = 12  # 20 or 32 separate right from wrong poses no better
MAX_SITES = 6_000
_POOLS = 600  # neighbourhoods from which the components are found


@dataclass(frozen=True)
class Sites:
    """Places with features: the spots themselves, or pools of them in a large slice."""

    xy: np.ndarray
    features: np.ndarray
    on_grid: bool = False

    @cached_property
    def pitch(self) -> float:
        return points.pitch(self.xy)

    @cached_property
    def step(self) -> float:
        """The spacing of an array. A mean over four neighbours cancels the jitter of its spots."""
        return float(np.median(points.nearest(self.xy, self.xy, 5)[0][:, 1:].mean(axis=1))) or self.pitch

    @property
    def area(self) -> float:
        return len(self.xy) * self.pitch**2

    def pooled(self, n_groups: int) -> "Sites":
        """Means over about `n_groups` compact groups."""
        if n_groups >= len(self.xy):
            return self
        mean = points.averager(points.group(self.xy, n_groups))
        return Sites(mean @ self.xy, mean @ self.features)


def joint_sites(a: Slice, b: Slice) -> list[Sites]:
    """Both slices' sites, with the joint principal components of each representation side by side."""
    pools = spread(_pools, (a.xy, b.xy))
    places = [pool @ side.xy / row_sums(pool)[:, None] for pool, side in zip(pools, (a, b), strict=True)]

    def at_sites(pool: sparse.csr_matrix, values: Any, is_counts: bool) -> Any:
        if pool.shape[0] < pool.shape[1]:
            values = (pool if is_counts else scale_rows(pool, 1 / row_sums(pool))) @ values
        return _stabilised(values) if is_counts else values.astype(np.float32)

    blocks = []
    for number, sides in enumerate(zip((a.values, *a.others), (b.values, *b.others), strict=True)):
        is_counts = a.is_counts and number == 0
        blocks.append(
            _components(places, [at_sites(*side, is_counts) for side in zip(pools, sides, strict=True)])
        )
    return [
        Sites(xy, np.hstack(features), points.is_grid(side.xy))
        for xy, side, *features in zip(places, (a, b), *blocks, strict=True)
    ]


def _pools(xy: np.ndarray) -> sparse.csr_matrix:
    """Sites × spots: few enough sites for registration to take a bounded time, and none far from the tissue."""
    radii = np.linalg.norm(xy - np.median(xy, axis=0), axis=1)
    near = np.flatnonzero(radii <= 3 * np.quantile(radii, 0.98) + 1)
    labels = points.group(xy[near], int(MAX_SITES * (len(near) / MAX_SITES) ** 0.25), rounds=1)
    return sparse.csr_matrix((np.ones(len(near), np.float32), (labels, near)), (labels.max() + 1, len(xy)))


def _stabilised(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    """Counts at one depth, logged so that only large ones are compressed."""
    totals = row_sums(counts)
    typical = np.median(totals[totals > 0]) if totals.any() else 1.0
    scaled = scale_rows(counts, 0.3 * typical / (totals + 0.1 * typical))
    np.log1p(scaled.data, out=scaled.data)
    return scaled


def _components(places: list[np.ndarray], matrices: list[Any]) -> list[np.ndarray]:
    """Project both slices on the directions in which their neighbourhoods differ most, relative to noise."""

    def summarise(side: int) -> tuple[np.ndarray, np.ndarray]:
        matrix, n = matrices[side], len(places[side])
        labels = points.group(places[side], min(_POOLS, max(n // 3, 8)), rounds=1)
        sums = group_sums(matrix, labels).astype(np.float32)
        if sparse.issparse(matrix):
            squares = with_data(matrix, matrix.data**2).T @ np.full(n, 1 / n, dtype=np.float32)
            variance = np.maximum(squares - (sums.sum(axis=0) / n) ** 2, 0)
        else:
            variance = matrix.var(axis=0)
        means = sums / np.bincount(labels).astype(np.float32)[:, None]
        return means - means.mean(axis=0), variance

    means, variances = zip(*spread(summarise, (0, 1)), strict=True)
    variance = variances[0] + variances[1]
    weights = (1 / np.sqrt(variance + 0.3 * variance.mean() + 1e-30)).astype(np.float32)
    axes = principal_axes(np.vstack(means) * weights, None, N_FEATURES, np.random.default_rng(0))
    features = [dense(matrix @ (axes * weights[:, None])) for matrix in matrices]
    features = [side - side.mean(axis=0, dtype=float) for side in features]
    deviations = np.sqrt(sum(side.var(axis=0) for side in features) / 2)
    varies = deviations > 1e-3 * deviations[0] + 1e-6
    features = [
        side * np.divide(1, deviations, out=np.zeros_like(deviations), where=varies) for side in features
    ]
    return [2 * np.tanh(side / 2) for side in features]  # against outliers


def whitener(values: np.ndarray, weights: np.ndarray | None = None, floor: float = 1e-3) -> np.ndarray:
    """The symmetric matrix that gives centred `values` unit covariance. `floor` keeps empty directions quiet."""
    weights = np.ones(len(values)) if weights is None else weights
    variances, axes = np.linalg.eigh((values.T * weights) @ values / (weights.sum() + 1e-30))
    return axes / np.sqrt(np.maximum(variances, 0) + floor * variances.mean() + 1e-12) @ axes.T


def saturated(features: np.ndarray) -> np.ndarray:
    """Rows shrunk towards unit length, so that one bright patch cannot carry a match."""
    energy = (features**2).sum(axis=-1, keepdims=True)
    return (features / np.sqrt(energy + 0.5 * energy.mean() + 1e-12)).astype(np.float32)
