"""Two slices' features as smooth fields, and how well they agree once one is moved."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, sparse

from stkit.registration.features import Sites, whitener

ON_GRID, _SCATTERED = 0.75, 1.2  # kernel widths, in pitches, that leave no holes between sites
_MAX_CELLS = 400  # along one side of the raster


class Field:
    """Gaussian-weighted means of the sites' features, which can be read, with their slopes, at any point."""

    def __init__(self, sites: Sites, width: float) -> None:
        low, high = np.quantile(sites.xy, [0.002, 0.998], axis=0)  # stray spots must not coarsen the raster
        self.cell = max(width / 1.3, (high - low).max() / _MAX_CELLS)
        self.origin = low - 3 * width - 2 * self.cell
        self.shape = np.ceil((high + low - 2 * self.origin) / self.cell).astype(int) + 1
        loads = np.column_stack([sites.features, np.ones(len(sites.xy))]).astype(np.float32)
        sums = (self._bilinear(sites.xy).T @ loads).reshape(*self.shape, -1)
        sums = ndimage.gaussian_filter(sums, (width / self.cell,) * 2 + (0,), mode="constant", truncate=3)
        density = sums[..., -1:] * np.float32((sites.pitch / self.cell) ** 2)
        means = sums[..., :-1] / (sums[..., -1:] + np.float32(1e-4 * (self.cell / sites.pitch) ** 2))
        cover = np.clip((density - 0.2) / 0.3, 0, 1)  # at a straight edge, density is a half
        cover[[0, -1]] = cover[:, [0, -1]] = 0
        slopes = np.gradient(means, np.float32(self.cell), axis=(0, 1))
        self.table = np.concatenate([means, *slopes, cover], axis=2).reshape(self.shape.prod(), -1)

    def _bilinear(self, xy: np.ndarray) -> sparse.csr_matrix:
        place = np.clip((xy - self.origin) / self.cell, 0, self.shape - 1.001)
        corner = place.astype(np.int32)
        x, y = (place - corner).astype(np.float32).T
        stride = int(self.shape[1])
        columns = (corner[:, 0] * stride + corner[:, 1])[:, None] + np.array(
            [0, 1, stride, stride + 1], np.int32
        )
        weights = np.column_stack([(1 - x) * (1 - y), (1 - x) * y, x * (1 - y), x * y])
        starts = np.arange(0, weights.size + 1, 4, dtype=np.int32)
        return sparse.csr_matrix(
            (weights.ravel(), columns.ravel(), starts), (len(xy), int(self.shape.prod()))
        )

    def read(self, xy: np.ndarray) -> np.ndarray:
        """For each point: the values, their slopes along x and along y, and how fully tissue covers it."""
        return self._bilinear(xy) @ self.table

    def at(self, xy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and the cover at each point."""
        read = self.read(xy)
        return read[:, : read.shape[1] // 3], read[:, -1]


@dataclass(frozen=True)
class Comparison:
    """The first slice's field under the moved sites of the second, beside those sites' own features.

    Both are standardised inside the overlap only, which removes a batch effect whatever the outlines.
    """

    under: np.ndarray
    own: np.ndarray
    cover: np.ndarray
    standards: list[tuple[np.ndarray, np.ndarray]]  # each slice's offset and factor

    @classmethod
    def of(
        cls, under: np.ndarray, cover: np.ndarray, own: np.ndarray, trust: np.ndarray | float = 1.0
    ) -> "Comparison":
        """`trust` weights the sites in the standardisation."""
        weights = (cover * trust + 1e-9).astype(np.float32)
        weights /= weights.sum()
        means = weights @ under, weights @ own
        under, own = under - means[0], own - means[1]
        scale_under, scale_own = (1 / np.sqrt(weights @ side**2 + 1e-3) for side in (under, own))
        return cls(
            under * scale_under,
            own * scale_own,
            cover,
            [(means[0], scale_under), (means[1], scale_own)],
        )

    def directions(self, trust: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Directions of feature space in which the slices' difference has unit variance, and their correlation."""
        weights = self.cover * trust
        white = whitener(self.under - self.own, weights, floor=0.02)
        both = (self.under + self.own) @ white.astype(np.float32)
        ratios, axes = np.linalg.eigh((both.T * weights) @ both / (weights.sum() + 1e-30))
        return white @ axes, np.clip((ratios - 1) / (ratios + 1), 0, 0.999)

    def metric(self, trust: np.ndarray | float = 1.0, floor: float = 0.0) -> np.ndarray:
        """Maps differences to residuals of mean square 1, trusting most what the slices share best."""
        axes, correlations = self.directions(trust)
        emphasis = correlations**1.5 + floor
        return (axes * emphasis / np.sqrt((emphasis**2).mean() + 1e-12)).astype(np.float32)

    def residuals(self, metric: np.ndarray) -> np.ndarray:
        return (self.under - self.own) @ metric


def robust_weights(residuals: np.ndarray) -> np.ndarray:
    """Student-t weights, which keep damage and regions found in one slice only from pulling the fit."""
    return 3 / (2 + (residuals**2).mean(axis=1))


def smoothing(a: Sites, b: Sites, scale: float) -> float:
    """The narrowest kernel that leaves no holes between sites, in the first slice's units."""
    return max(
        side.pitch * size * (ON_GRID if side.on_grid else _SCATTERED) for side, size in ((a, 1), (b, scale))
    )
