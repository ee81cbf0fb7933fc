"""A slice in a frame and row order of its own, so that how it was mounted and saved cannot change a result."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stkit._core import points
from stkit.registration import constants as const
from stkit.registration.transform import Transform


@dataclass(frozen=True)
class Slice:
    """One slice's arrays."""

    xy: np.ndarray
    values: Any
    is_counts: bool  # otherwise a representation, used as it is
    weights: np.ndarray
    um_per_unit: float = np.nan
    others: tuple[Any, ...] = ()  # further representations, which inform registration only

    def pooled(self, labels: np.ndarray) -> "Slice":
        """One spot for each label, with the sum of its members' counts and the mean of anything else."""
        mean = points.averager(labels).astype(np.float32)
        values = (mean.sign() if self.is_counts else mean) @ self.values
        others = tuple(mean @ other for other in self.others)
        xy = points.averager(labels) @ self.xy
        return Slice(xy, values, self.is_counts, np.bincount(labels, self.weights), self.um_per_unit, others)


@dataclass(frozen=True, kw_only=True)
class Framed(Slice):
    """A slice in its own spacings, with weights that sum to 1 and neighbours in neighbouring rows."""

    rows: np.ndarray  # each row's number in the input
    frame: Transform  # from the input's coordinates

    @classmethod
    def of(cls, side: Slice) -> "Framed":
        """The axes point at two outer spots, picked by a fingerprint of their expression."""
        xy, values, weights = side.xy, side.values, side.weights
        middle, unit = xy.mean(axis=0), points.spacing(xy)
        centred = (xy - middle) / unit
        radii = np.hypot(*centred.T)
        probe = np.random.default_rng(0).random(values.shape[1], dtype=np.float32)
        fingerprints = np.asarray(values @ probe, dtype=np.float64) + 1e-9 * np.round(radii, 3)

        def pick(reach: np.ndarray) -> np.ndarray:
            is_outer = reach >= const.OUTER * np.quantile(reach, const.STRAY)
            return centred[np.argmax(np.where(is_outer, fingerprints, -np.inf))]

        ahead = pick(radii + 1e-9) if np.quantile(radii, const.STRAY) > 0 else centred[radii.argmax()]
        ahead = ahead / np.linalg.norm(ahead)
        aside = np.array([-ahead[1], ahead[0]])
        axes = np.array([ahead, aside if pick(np.abs(centred @ aside)) @ aside >= 0 else -aside])
        own = np.round(centred @ axes.T, 3)  # removes the rounding errors of the input's pose
        rows = np.lexsort((fingerprints, own[:, 1], own[:, 0]))
        rows = rows[points.spatial_order(own[rows])]
        frame = Transform.similarity(axes / unit, -axes @ middle / unit)
        shares, others = weights[rows] / weights.sum(), tuple(other[rows] for other in side.others)
        return cls(own[rows], values[rows], side.is_counts, shares, others=others, rows=rows, frame=frame)
