"""The Gromov–Wasserstein term Σ (d_ik − d′_jl)² π_ij π_kl, and its linearisation at a plan.

Linearised, the term is a squared distance between each spot's profile of distances to the plan's entries.
Merging nearby entries into a few anchors makes that cost linear in spots, and leaves it zero on an isometry.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from stkit._core import points
from stkit._core.jit import jit
from stkit._core.rows import row_sums, scale_rows
from stkit._core.threads import blocks, spread

_EXACT_ENTRIES = 20_000

# Embeds the points of both slices so that squared distance is the gradient of the term.
Profiles = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def by_pose(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Profiles at the plan that leaves the slices as they lie, with anchors far off in all directions."""
    return a, b


def by_eccentricity(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Profiles at the product of uniform weights, where POT starts. For small slices."""
    return np.sqrt(2) * cdist(a, a).mean(axis=1)[:, None], np.sqrt(2) * cdist(b, b).mean(axis=1)[:, None]


@dataclass(frozen=True)
class Anchors:
    """Profiles at a given plan."""

    places: np.ndarray  # x and y in the first slice, then in the second
    mass: np.ndarray

    @classmethod
    def of(cls, plan: sparse.csr_matrix, a: np.ndarray, b: np.ndarray, limit: int) -> "Anchors":
        """Merge the plan's entries into at most `limit` anchors."""
        places, mass = _entries(plan, a, b, 200 * limit)
        labels = points.group(places, limit, rounds=1)
        return cls(points.averager(labels, mass) @ places, np.bincount(labels, mass))

    def __call__(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = np.sqrt(2 * self.mass).astype(np.float32)
        places = np.ascontiguousarray(self.places.T, dtype=np.float32)
        return _profile(a, places[0], places[1], weights), _profile(b, places[2], places[3], weights)


def sample_entries(plan: sparse.csr_matrix, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, columns and masses of `size` entries, at equal steps of a plan's mass."""
    entries, step = plan.tocoo(), plan.data.sum() / size
    picked = np.searchsorted(np.cumsum(entries.data), (np.arange(size) + 0.5) * step)
    return entries.row[picked], entries.col[picked], np.full(size, step)


def _entries(
    plan: sparse.csr_matrix, a: np.ndarray, b: np.ndarray, limit: int
) -> tuple[np.ndarray, np.ndarray]:
    """Both ends and the mass of a plan's entries, or of an even sample of `limit` of them."""
    rows, columns, mass = (
        sample_entries(plan, limit) if plan.nnz > limit else (*plan.tocoo().coords, plan.data)
    )
    return np.hstack([a[rows], b[columns]]), mass


def plan_by_position(
    a: np.ndarray, b: np.ndarray, supply: np.ndarray, in_a: Any = True, in_b: Any = True
) -> sparse.csr_matrix:
    """Share each spot's `supply` between the nearest spot of `b` and those whose nearest it is.

    Only near spots are matched, and only those that the masks `in_a` and `in_b` allow.
    """
    (to_b, nearest_b), (to_a, nearest_a) = points.nearest(b, a), points.nearest(a, b)
    rows, columns = np.r_[: len(a), nearest_a[:, 0]], np.r_[nearest_b[:, 0], : len(b)]
    kept = np.r_[to_b, to_a][:, 0] <= 1.5 * max(points.pitch(a), points.pitch(b))
    kept &= np.broadcast_to(in_a, len(a))[rows] & np.broadcast_to(in_b, len(b))[columns]
    links = sparse.csr_matrix((np.ones(kept.sum()), (rows[kept], columns[kept])), (len(a), len(b)))
    return scale_rows(links, supply / np.maximum(row_sums(links), 1))


def distortion(plan: sparse.csr_matrix, a: np.ndarray, b: np.ndarray) -> float:
    """The term itself: exact up to 20,000 entries, and beyond that from an even sample of as many."""
    if not plan.nnz:
        return 0.0
    places, mass = _entries(plan, a, b, _EXACT_ENTRIES)
    values = np.ascontiguousarray(np.column_stack([places - places.mean(axis=0), mass]).T, dtype=np.float32)
    return float(
        np.sum(spread(lambda part: _distortion(values, part.start, part.stop), blocks(len(mass), 2048)))
    )


@jit(fastmath=True)
def _distortion(values: np.ndarray, start: int, stop: int) -> float:
    ax, ay, bx, by, mass = values[0], values[1], values[2], values[3], values[4]
    total = 0.0
    for e in range(start, stop):
        inner = np.float32(0)
        for f in range(e):
            in_a = np.sqrt((ax[e] - ax[f]) ** 2 + (ay[e] - ay[f]) ** 2)
            in_b = np.sqrt((bx[e] - bx[f]) ** 2 + (by[e] - by[f]) ** 2)
            inner += mass[f] * (in_a - in_b) ** 2
        total += 2.0 * mass[e] * inner
    return total


@jit(fastmath=True)
def _profile(spots: np.ndarray, xs: np.ndarray, ys: np.ndarray, weights: np.ndarray) -> np.ndarray:
    out = np.empty((len(spots), len(weights)), np.float32)
    for spot in range(len(spots)):
        x, y = np.float32(spots[spot, 0]), np.float32(spots[spot, 1])
        for anchor in range(len(weights)):
            out[spot, anchor] = weights[anchor] * np.sqrt((x - xs[anchor]) ** 2 + (y - ys[anchor]) ** 2)
    return out


@jit(fastmath=True)
def gaps(a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Squared distance between the given rows of `a` and of `b`."""
    out = np.empty(len(rows))
    for pair in range(len(rows)):
        first, second = a[rows[pair]], b[columns[pair]]
        total = a.dtype.type(0)
        for axis in range(len(first)):
            total += (first[axis] - second[axis]) ** 2
        out[pair] = total
    return out


def all_gaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Squared distance between every row of `a` and every row of `b`."""
    middle = a.mean(axis=0)
    a, b = a - middle, b - middle
    return (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1) - 2 * a @ b.T
