"""How well the first slice, once the second is laid on it, predicts the second's features.

At each level of a Laplacian pyramid, the details of the two slices are taken as correlated Gaussians. A site's gain
is the log likelihood ratio against independence: what the other slice tells about it beyond its own surroundings.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit.registration import constants as const
from stkit.registration.features import Sites, saturated, whitener
from stkit.registration.field import Field, smoothing

Level = tuple[np.ndarray, np.ndarray, np.ndarray]  # values, weights, and what the next level does not predict


@dataclass(frozen=True)
class Prediction:
    """What the first slice says about the second's sites, at given places."""

    places: np.ndarray
    cover: np.ndarray  # of each site by the first slice, from 0 to 1
    gains: np.ndarray  # of each patch, in nats
    agreement: float  # the mean gain of a covered site, if weak features count in full
    correlation: float  # of the slices' regional features, in the overlap

    @property
    def gain(self) -> float:
        return float(self.gains.sum())

    def error(self, baseline: np.ndarray | float = 0.0) -> float:
        """The standard error, over patches, of the gain beyond `baseline`."""
        differences = self.gains - baseline
        differences = differences[differences != 0]  # the other patches lie outside the overlap
        scatter = differences.var() * len(differences) if len(differences) else 0
        return float(np.sqrt(scatter + (const.MODEL_ERROR * (abs(self.gain) + 1)) ** 2))

    def lead_over(self, other: "Prediction") -> float:
        """The difference in gain, in standard errors (Vuong 1989)."""
        return (self.gain - other.gain) / self.error(other.gains)

    def distance_from(self, other: "Prediction") -> float:
        """The mean distance between the two places of the sites in this overlap."""
        return float(np.average(np.hypot(*(self.places - other.places).T), weights=self.cover + 1e-9))


def interpolator(knots: np.ndarray, xy: np.ndarray, pitch: float) -> sparse.csr_matrix:
    """The points × knots matrix that spreads values smoothly from knots this far apart."""
    return points.kernel(knots, xy, const.INTERPOLATION * pitch, const.NEIGHBOURS).astype(np.float32)


class Target:
    """The first slice's field, and a pyramid of pools over the second slice's sites.

    Both slices are pooled over their overlap only, so that an edge biases neither.
    """

    def __init__(self, a: Sites, b: Sites, scale: float) -> None:
        self.width = smoothing(a, b, scale)
        crowding = (self.width / scale / b.pitch / const.KERNEL_ON_GRID) ** 2  # closer sites add nothing
        self.xy = b.xy[points.spatial_order(b.xy)[:: max(1, min(int(crowding), len(b.xy) // const.REGIONS))]]
        self.field = Field(a, self.width)
        self.features = Field(b, self.width / scale).at(self.xy)[0]
        self.patches = points.group(
            self.xy, min(len(self.xy) // const.PATCH_SITES + 2, const.PATCHES), rounds=1
        )
        self.levels, self._up = [self.xy], []
        while len(finer := self.levels[-1]) > 1:
            n_pools = len(finer) // const.POOLING
            labels = points.group(finer, n_pools if n_pools >= const.POOLING else 1, rounds=1)
            pools = points.averager(labels) @ finer
            self._up.append(interpolator(pools, finer, np.sqrt(b.area / len(pools))))
            self.levels.append(pools)
        self._down = [kernel.T.tocsr() for kernel in self._up]
        own = self._pyramid(self.features, np.ones(len(self.xy), np.float32))
        spreads = (a.features.var(axis=0) + b.features.var(axis=0) + 1e-12) ** const.IMPORTANCE
        self._importance = (spreads / spreads.mean()).astype(np.float32)
        self._whiteners = [whitener(detail, const.SHRINKAGE) for _, _, detail in own]

    def summed(self, values: np.ndarray, levels: range) -> np.ndarray:
        """Sums of `values` in the pools that lie these levels down the pyramid."""
        for level in levels:
            values = self._down[level] @ values
        return values

    def pooled(self, values: np.ndarray, mass: np.ndarray, levels: range) -> tuple[np.ndarray, np.ndarray]:
        """Weighted means of `values` in those pools, and their weights."""
        total = self.summed(mass, levels)
        return self.summed(values * mass[:, None], levels) / (total[:, None] + np.float32(1e-6)), total

    def predict(self, places: np.ndarray) -> Prediction:
        """Score the sites as lying at `places`, in the first slice's frame."""
        under, cover = self.field.at(places)
        pyramid = self._pyramid(np.hstack([under, self.features]), cover)
        regions = next((level for level in pyramid[1:] if len(level[0]) <= const.REGIONS), pyramid[0])
        correlation = _correlation(*regions[:2])
        gains = np.zeros((1, under.shape[1]), np.float32)
        for (_, mass, detail), white, up in [*zip(pyramid, self._whiteners, self._up, strict=True)][::-1]:
            per_site = np.float32(len(mass) / len(cover))
            # Detail cannot agree better than the regions do. An array's own barcode effects would, and only they.
            under, own = (side @ white for side in np.hsplit(detail, 2))
            gains = up @ gains + per_site * _log_ratios(under, own, mass * per_site, correlation)
        of_patches = np.bincount(self.patches, gains @ self._importance * cover)
        return Prediction(
            places, cover, of_patches, float((cover @ gains).sum() / (cover.sum() + 1)), correlation
        )

    def _pyramid(self, values: np.ndarray, mass: np.ndarray) -> list[Level]:
        pyramid = []
        for level, up in enumerate(self._up):
            coarse, coarse_mass = self.pooled(values, mass, range(level, level + 1))
            pyramid.append((values, mass, values - up @ coarse))
            values, mass = coarse, coarse_mass
        return pyramid


def _correlation(both: np.ndarray, mass: np.ndarray) -> float:
    """The weighted correlation of the left half of the columns with the right half, all columns together."""
    shares = mass / (mass.sum() + 1e-6)
    a, b = np.hsplit(both - shares @ both, 2)
    return float((shares @ (a * b)).sum() / np.sqrt((shares @ a**2).sum() * (shares @ b**2).sum() + 1e-12))


def _log_ratios(a: np.ndarray, b: np.ndarray, weights: np.ndarray, limit: float) -> np.ndarray:
    """Each entry's log likelihood ratio for columns that correlate, by up to `limit`, against independent ones."""
    shares = weights / (weights.sum() + 1e-6)
    a, b = (saturated(side, shares) for side in (a, b))
    a, b = (side / np.sqrt(shares @ side**2 + 1e-4) for side in (a, b))
    shrinkage = const.HIGHEST * weights.sum() / (weights.sum() + const.EMPTY_ROWS)
    r = shrinkage * (shares @ (a * b)).clip(0, max(limit, 0))
    return (a * b - (a**2 + b**2) * r / 2) * (r / (1 - r**2)) - np.log1p(-(r**2)) / 2
