"""Spatial coherence of labels (Zeira et al. 2022), on grids and on irregular cells."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from stkit._core import points
from stkit._core.threads import blocks, spread
from stkit.errors import InputError

_CANDIDATES = 8
_WIDEST = np.cos(np.radians(76))  # between a hexagonal grid's 60 degrees and a square grid's 90


def adjacent_pairs(xy: np.ndarray) -> np.ndarray:
    """Edges × 2 row numbers: four neighbours on a square grid, six on a hexagonal one, about four for cells.

    Two near spots are adjacent unless a third lies between them, and so sees them at a wide angle.
    """
    distances, near = (found[:, 1:] for found in points.nearest(xy, xy, _CANDIDATES + 1))
    places = xy[:, 0] + 1j * xy[:, 1]

    def unblocked(part: slice) -> np.ndarray:
        around = places[near[part]] - places[part, None]
        turns = (around[:, :, None] - around[:, None]) * -around[:, None].conj()
        return ~(turns.real < _WIDEST * np.abs(turns)).any(axis=2)

    kept = np.concatenate(spread(unblocked, blocks(len(xy), 2048)))
    if points.is_grid(xy):
        kept &= distances <= 1.3 * np.median(distances[:, 0])  # on a grid, no edge crosses a hole
    first, second = np.nonzero(kept)[0], near[kept]
    edges, times = np.unique(
        np.minimum(first, second) * len(xy) + np.maximum(first, second), return_counts=True
    )
    return np.column_stack(np.divmod(edges[times == 2], len(xy)))


def spatial_coherence(xy: Any, labels: Any, *, n_permutations: int | None = None, rng: int = 0) -> float:
    """The absolute z-score of the entropy of adjacent spots' label pairs, against shuffled labels.

    Unlabelled spots are left out. The score grows with the number of spots, and is NaN where shuffling
    changes nothing. By default there are 1,000 permutations, falling to 100 on large slices.
    """
    return coherence_scores(xy, labels, n_permutations, rng)[0]


def coherence_scores(xy: Any, labels: Any, n_permutations: int | None, rng: int) -> tuple[float, float]:
    """`spatial_coherence`, and Cohen's kappa between adjacent spots: 0 by chance, 1 if all share a label."""
    codes, xy = pd.Categorical(labels).remove_unused_categories().codes, np.asarray(xy, dtype=float)
    if (
        xy.shape != (len(codes), 2)
        or not np.isfinite(xy).all()
        or (n_permutations is not None and n_permutations < 2)
    ):
        raise InputError("Coherence needs a finite x and y for each label, and at least two permutations.")
    n_labels = int(codes.max(initial=-1)) + 1
    if n_labels > 1000:
        raise InputError(f"There are {n_labels} different labels. Give clusters, not measurements or names.")
    if n_labels < 2:
        return np.nan, np.nan
    order = points.spatial_order(xy)
    edges = order[adjacent_pairs(xy[order])]
    edges = edges[(codes[edges] >= 0).all(axis=1)]
    if not len(edges):
        return np.nan, np.nan
    random = np.random.default_rng(rng)
    labelled = random.permutation(np.flatnonzero(codes >= 0))
    position = np.empty(len(codes), np.intp)
    position[labelled] = np.arange(len(labelled))
    first, second = np.ascontiguousarray(position[edges].T)
    own, upper = codes[labelled].astype(np.min_scalar_type(n_labels**2)), np.triu_indices(n_labels, 1)

    def entropy(own: np.ndarray) -> float:
        pairs = np.bincount(own[first] * n_labels + own[second], minlength=n_labels**2).reshape(n_labels, -1)
        return entr(np.concatenate([pairs.diagonal(), (pairs + pairs.T)[upper]]) / len(edges)).sum()

    count = n_permutations or int(np.clip(3e6 / len(edges), 100, 1000))
    # Spots are numbered at random, so a shuffle's rotations are as good as new ones, and far cheaper.
    turns = min(1 + len(own) // 10_000, count)
    shuffles = (random.permutation(own) for _ in range(count // turns))
    shuffled = np.array([entropy(np.roll(shuffle, turn)) for shuffle in shuffles for turn in range(turns)])
    score = abs(entropy(own) - shuffled.mean()) / shuffled.std() if shuffled.std() > 1e-12 else np.nan
    chance = ((np.bincount(own) / len(own)) ** 2).sum()
    return float(score), float((np.mean(own[first] == own[second]) - chance) / (1 - chance))
