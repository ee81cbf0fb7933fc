"""How well the first slice, once the second is laid on it, predicts the second's features.

At each level of a Laplacian pyramid, the details of the two slices are taken as correlated Gaussians. A site's gain
is the log likelihood ratio against independence: what the other slice tells about it beyond its own surroundings.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stkit._core import points
from stkit.registration.features import Sites, whitener
from stkit.registration.field import ON_GRID, Field, smoothing

_PATCHES = 64  # taken as independent; fewer where one would have under eight sites
_MODEL_ERROR = 0.02  # of a gain: pooling alone moves it by as much between equal poses
_HIGHEST = 0.98  # correlation, which keeps the gain of exact copies finite
_EMPTY_ROWS = 4  # imagined rows without correlation, which keep a small overlap from scoring by luck
_REGIONS = 200  # at most, in the level at which correlation is read


@dataclass(frozen=True)
class Prediction:
    """What the first slice says about the second's sites, at given places."""

    places: np.ndarray
    cover: np.ndarray  # of each site by the first slice, from 0 to 1
    gains: np.ndarray  # of each patch, in nats
    correlation: float  # of the slices' regional features, in the overlap

    @property
    def information(self) -> float:
        """The gain for each site in the overlap."""
        return float(self.gains.sum() / (self.cover.sum() + 1))

    def lead_over(self, other: "Prediction") -> float:
        """The difference in gain, in standard errors over patches (Vuong 1989)."""
        differences = (self.gains - other.gains)[(self.gains != 0) | (other.gains != 0)]
        error = np.sqrt(((differences - differences.sum() / max(len(differences), 1)) ** 2).sum())
        floor = _MODEL_ERROR * max(self.gains.sum(), other.gains.sum()) + 0.1
        return float(differences.sum() / np.hypot(error, floor))

    def distance_from(self, other: "Prediction") -> float:
        """The mean distance between the two places of the sites in this overlap."""
        weights = self.cover + 1e-9
        return float(np.hypot(*(self.places - other.places).T) @ weights / weights.sum())


class Target:
    """The first slice's field, and a pyramid of pools over the second slice's sites.

    Both slices are pooled over their overlap only, so that an edge biases neither.
    """

    def __init__(self, a: Sites, b: Sites, scale: float) -> None:
        self.width = smoothing(a, b, scale)
        step = max(1, min(int((self.width / scale / b.pitch / ON_GRID) ** 2), len(b.xy) // 200))
        self.xy = b.xy[points.spatial_order(b.xy)[::step]]  # closer sites add nothing
        self.field = Field(a, self.width)
        self.features = Field(b, self.width / scale).at(self.xy)[0]
        self.patches = points.group(self.xy, min(len(self.xy) // 8 + 2, _PATCHES), rounds=1)
        self.levels, self._up = [self.xy], []
        while len(finer := self.levels[-1]) > 1:
            labels = points.group(finer, len(finer) // 4 if len(finer) >= 16 else 1, rounds=1)
            pools = points.averager(labels) @ finer
            self._up.append(
                points.kernel(pools, finer, 0.6 * np.sqrt(b.area / len(pools)), 6).astype(np.float32)
            )
            self.levels.append(pools)
        self._down = [kernel.T.tocsr() for kernel in self._up]

    def pooled(self, values: np.ndarray, mass: np.ndarray, steps: range) -> tuple[np.ndarray, np.ndarray]:
        """Weighted means of `values`, and their weights, after these steps down the pyramid."""
        if not steps:
            return values, mass
        sums = values * mass[:, None]
        for level in steps:
            sums, mass = self._down[level] @ sums, self._down[level] @ mass
        return sums / (mass[:, None] + np.float32(1e-6)), mass

    def predict(self, places: np.ndarray) -> Prediction:
        """Score the sites as lying at `places`, in the first slice's frame."""
        under, cover = self.field.at(places)
        pyramid = self._pyramid(np.hstack([under, self.features]), cover)
        regions = next((level for level in pyramid[1:] if len(level[0]) <= _REGIONS), pyramid[0])
        correlation = _correlation(*regions[:2])
        gains = np.zeros(1, np.float32)
        for (_, mass, detail), white, up in reversed(
            list(zip(pyramid, self._whiteners, self._up, strict=True))
        ):
            per_site = np.float32(len(mass) / len(cover))
            # Detail cannot agree better than the regions do. An array's own barcode effects would, and only they.
            under, own = (side @ white for side in np.hsplit(detail, 2))
            ratios = _log_ratios(under, own, mass * per_site, correlation)
            gains = up @ gains + ratios * per_site
        return Prediction(places, cover, np.bincount(self.patches, gains * cover), correlation)

    def _pyramid(
        self, values: np.ndarray, mass: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Each level's values, their weights, and their detail: what the next coarser level does not predict."""
        pyramid = []
        for level, up in enumerate(self._up):
            coarse, coarse_mass = self.pooled(values, mass, range(level, level + 1))
            pyramid.append((values, mass, values - up @ coarse))
            values, mass = coarse, coarse_mass
        return pyramid

    @cached_property
    def _whiteners(self) -> list[np.ndarray]:
        pyramid = self._pyramid(self.features, np.ones(len(self.xy), np.float32))
        return [whitener(detail, floor=0.5).astype(np.float32) for _, _, detail in pyramid]


def _correlation(both: np.ndarray, mass: np.ndarray) -> float:
    """The weighted correlation of the left half of the columns with the right half, all columns together."""
    shares = mass / (mass.sum() + 1e-6)
    a, b = np.hsplit(both - shares @ both, 2)
    return float((shares @ (a * b)).sum() / np.sqrt((shares @ a**2).sum() * (shares @ b**2).sum() + 1e-12))


def _log_ratios(a: np.ndarray, b: np.ndarray, weights: np.ndarray, limit: float) -> np.ndarray:
    """Each row's log likelihood ratio for correlated against independent columns, with correlations up to `limit`."""
    shares = weights / (weights.sum() + 1e-6)

    def standardised(side: np.ndarray) -> np.ndarray:
        energy = (side**2).sum(axis=1, keepdims=True)
        side = side / np.sqrt(energy + shares @ energy + 1e-9)  # one bright spot must not carry a match
        return side / np.sqrt(shares @ side**2 + 1e-4)

    a, b = standardised(a), standardised(b)
    shrinkage = _HIGHEST * weights.sum() / (weights.sum() + _EMPTY_ROWS)
    r = shrinkage * (shares @ (a * b)).clip(0, max(limit, 0))
    return ((a * b) @ (r / (1 - r**2)) - (a**2 + b**2) @ (r**2 / (1 - r**2)) / 2) - np.log1p(
        -(r**2)
    ).sum() / 2
