"""Two slices' features as smooth fields, and how they differ once one is moved."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from stkit.registration import constants as const
from stkit.registration.features import Sites, whitener


def smoothing(a: Sites, b: Sites, scale: float) -> float:
    """The narrowest kernel that leaves no holes between sites, in the first slice's units."""
    return max(a.kernel_width, b.kernel_width * scale)


class Field:
    """Gaussian-weighted means of the sites' features, which can be read, with their slopes, at any point."""

    def __init__(self, sites: Sites, width: float) -> None:
        self.cell = max(width * const.CELL, np.ptp(sites.xy, axis=0).max() / const.MAX_CELLS)
        margin = 2 * (width + self.cell)
        self.origin = sites.xy.min(axis=0) - margin
        self.shape = np.ceil((sites.xy.max(axis=0) + margin - self.origin) / self.cell).astype(int) + 1
        loads = np.column_stack([sites.features, np.ones(len(sites.xy))]).astype(np.float32)
        sums = (self._bilinear(sites.xy).T @ loads).reshape(*self.shape, -1)
        sums = ndimage.gaussian_filter(sums, width / self.cell, mode="constant", axes=(0, 1))
        sums *= np.float32((sites.pitch / self.cell) ** 2)
        density = sums[..., -1:]
        means = sums[..., :-1] / (density + np.float32(1e-4))
        # Density is a quarter at a corner of the tissue, and a half at a straight edge.
        cover = np.interp(density, [1 / 4, 1 / 2], [0, 1]).astype(np.float32)
        slopes = np.gradient(means, np.float32(self.cell), axis=(0, 1))
        self.table = np.concatenate([means, *slopes, cover], axis=2).reshape(self.shape.prod(), -1)

    def _bilinear(self, xy: np.ndarray) -> sparse.csr_matrix:
        place = np.clip((xy - self.origin) / self.cell, 0, self.shape - 2)
        corner = place.astype(np.int32)
        x, y = (place - corner).astype(np.float32).T
        stride = int(self.shape[1])
        offsets = np.array([0, 1, stride, stride + 1], np.int32)
        columns = (corner[:, 0] * stride + corner[:, 1])[:, None] + offsets
        weights = np.column_stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y])
        starts = np.arange(0, weights.size + 1, len(offsets), dtype=np.int32)
        return sparse.csr_matrix((weights.ravel(), columns.ravel(), starts), (len(xy), self.shape.prod()))

    def read(self, xy: np.ndarray) -> np.ndarray:
        """For each point: the values, their slopes along x and along y, and how fully tissue covers it."""
        return self._bilinear(xy) @ self.table

    def at(self, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the cover at each point."""
        read = self.read(xy)
        return read[:, : read.shape[1] // 3], read[:, -1]


@dataclass(frozen=True)
class Comparison:
    """Linear maps that take two slices' features to one space, where they differ by about 1 in each direction.

    Both are standardised inside the overlap only, which removes a batch effect whatever the outlines. Directions
    in which the slices correlate best count most.
    """

    means: list[np.ndarray]
    maps: list[np.ndarray]

    @classmethod
    def of(cls, a: np.ndarray, b: np.ndarray, weights: np.ndarray, floor: float = 0.0) -> "Comparison":
        """Fit to rows that lie on each other. Every direction has an emphasis of at least `floor`."""
        shares = (weights + 1e-9).astype(np.float32)
        shares /= shares.sum()
        means = [shares @ a, shares @ b]
        a, b = a - means[0], b - means[1]
        factors = [1 / np.sqrt(shares @ side**2 + const.RIDGE) for side in (a, b)]
        a, b = a * factors[0], b * factors[1]
        white = whitener(a - b, const.DIFFERENCE_SHRINKAGE, shares)
        sums = (a + b) @ white
        ratios, axes = np.linalg.eigh((sums.T * shares) @ sums)
        emphasis = np.maximum((ratios - 1) / (ratios + 1), 0) ** const.EMPHASIS + floor
        metric = white @ axes * emphasis / np.sqrt((emphasis**2).mean() + 1e-12)
        return cls(means, [factor[:, None] * metric for factor in factors])

    def project(self, side: int, features: np.ndarray) -> np.ndarray:
        """The features of the first (0) or second (1) slice in the shared space."""
        return (features - self.means[side]) @ self.maps[side]

    def residuals(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self.project(0, a) - self.project(1, b)


def robust_weights(residuals: np.ndarray) -> np.ndarray:
    """Student-t weights with two degrees of freedom, so that damage and regions of one slice only pull little."""
    return 3 / (2 + (residuals**2).mean(axis=1))
