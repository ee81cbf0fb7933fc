"""A few features, shared by two slices, that vary smoothly in space."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse

from stkit._core import points
from stkit._core.rows import dense, log_normalize, row_shares, row_sums, with_data
from stkit._core.sums import weighted_sums
from stkit._core.threads import spread
from stkit.registration import constants as const
from stkit.registration.frame import Slice
from stkit.registration.tissue import on_tissue


@dataclass(frozen=True)
class Sites:
    """Places with features: the spots themselves, or pools of them in a large slice."""

    xy: np.ndarray
    features: np.ndarray
    on_grid: bool = False

    @cached_property
    def pitch(self) -> float:
        return points.pitch(self.xy)

    @property
    def area(self) -> float:
        return len(self.xy) * self.pitch**2

    @property
    def kernel_width(self) -> float:
        return kernel_width(self.pitch, self.on_grid)

    def pooled(self, n_groups: int) -> "Sites":
        """Means over about `n_groups` compact groups."""
        mean = points.averager(points.group(self.xy, n_groups))
        return Sites(mean @ self.xy, mean @ self.features)


def kernel_width(pitch: float, on_grid: bool) -> float:
    """The narrowest Gaussian that leaves no holes between points this far apart."""
    return pitch * (const.KERNEL_ON_GRID if on_grid else const.KERNEL_SCATTERED)


def joint_sites(a: Slice, b: Slice) -> list[Sites]:
    """Both slices' sites, with the joint principal components of each representation side by side."""
    places, representations = zip(*spread(_at_sites, (a, b)), strict=True)
    blocks = [_components(places, sides) for sides in zip(*representations, strict=True)]
    return [
        Sites(xy, np.hstack(features), points.is_grid(side.xy))
        for xy, side, *features in zip(places, (a, b), *blocks, strict=True)
    ]


def _at_sites(side: Slice) -> tuple[np.ndarray, list[Any]]:
    """Few enough sites for registration to take a bounded time, and each representation's values there."""
    near = on_tissue(side.xy)
    labels = points.group(side.xy[near], const.MAX_SITES, rounds=1)
    xy, representations = side.xy, [side.values, *side.others]
    if labels.max() + 1 < len(xy):
        members = np.ones(len(near), np.float32), (labels, near)
        mean = row_shares(sparse.csr_matrix(members, (labels.max() + 1, len(xy))))
        xy, representations = mean @ xy, [mean @ values for values in representations]
    if side.is_counts:
        totals = row_sums(representations[0])
        typical = np.median(totals[totals > 0]) if totals.any() else 1.0
        padded, depth = totals + const.PSEUDO_DEPTH * typical, const.DEPTH * typical
        representations[0] = log_normalize(representations[0], totals=padded, target_sum=depth)
    return xy, [values.astype(np.float32, copy=False) for values in representations]


def _components(places: tuple[np.ndarray, ...], matrices: tuple[Any, ...]) -> list[np.ndarray]:
    """Project both slices on the directions in which their neighbourhoods differ most, relative to noise."""

    def summarise(side: int) -> tuple[np.ndarray, np.ndarray]:
        matrix, n = matrices[side], len(places[side])
        labels = points.group(places[side], min(const.POOLS, n // const.POOL_SITES + 2), rounds=1)
        mean = points.averager(labels)
        if sparse.issparse(matrix):
            means = weighted_sums(mean, matrix)
            squares = with_data(matrix, matrix.data**2).T @ np.full(n, 1 / n, dtype=np.float32)
            variance = np.maximum(squares - (np.bincount(labels).astype(np.float32) @ means / n) ** 2, 0)
        else:
            means, variance = (mean @ matrix).astype(np.float32), matrix.var(axis=0)
        return means - means.mean(axis=0), variance

    means, variances = zip(*spread(summarise, (0, 1)), strict=True)
    variance = variances[0] + variances[1]
    weights = (1 / np.sqrt(variance + const.SHRINKAGE * variance.mean() + 1e-30)).astype(np.float32)
    pooled = np.vstack(means) * weights
    # Without its diagonal, the Gram matrix holds no pool's own noise, which shallow pools have most of.
    gram = pooled @ pooled.T
    np.fill_diagonal(gram, 0)
    leading = max(len(gram) - const.N_FEATURES, 0), len(gram) - 1
    strengths, scores = linalg.eigh(gram, subset_by_index=leading)
    axes = pooled.T @ scores[:, ::-1]
    # A representation with a pattern in one slice only, such as a failed library's, must not outvote another.
    n = len(means[0])
    patterns = [np.mean(own**2) + 1e-30 for own in (gram[:n, :n], gram[n:, n:])]
    balance = np.sqrt(min(patterns) / max(patterns))
    strengths = np.maximum(strengths[::-1] / (abs(strengths[-1]) + 1e-30), 0) * balance
    features = [dense(matrix @ (axes * weights[:, None])) for matrix in matrices]
    features = [side - side.mean(axis=0, dtype=float) for side in features]
    deviations = np.sqrt(sum(side.var(axis=0) for side in features) / 2)
    deviations[deviations <= const.RIDGE * deviations[0] + 1e-6] = np.inf
    # Outliers stop at two deviations.
    return [2 * np.tanh(side / deviations / 2) * np.sqrt(strengths) for side in features]


def whitener(values: np.ndarray, shrinkage: float, shares: np.ndarray | None = None) -> np.ndarray:
    """The symmetric matrix that gives centred `values` unit covariance, less so in directions of low variance."""
    variances, axes = np.linalg.eigh((values.T * (1 / len(values) if shares is None else shares)) @ values)
    return axes / np.sqrt(np.maximum(variances, 0) + shrinkage * variances.mean() + 1e-12) @ axes.T


def saturated(features: np.ndarray, shares: np.ndarray | None = None) -> np.ndarray:
    """Rows shrunk towards unit length, so that one bright patch cannot carry a match."""
    energy = (features**2).sum(axis=-1, keepdims=True)
    typical = energy.mean() if shares is None else shares @ energy
    return (features / np.sqrt(energy + const.SHRINKAGE * typical + 1e-9)).astype(np.float32)
