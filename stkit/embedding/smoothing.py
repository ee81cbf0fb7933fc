"""Averaging over spatial neighbours, as widely as each slice needs."""

import numpy as np

from stkit._core.neighbours import links
from stkit._core.points import nearest, spatial_order
from stkit._core.sampling import sample
from stkit._core.threads import blocks

_SIZES = (4, 7, 10, 14, 20, 28, 40)
_FOLDS = 8
_PATCH, _PATCHES = 1000, 5  # large slices are judged on a few patches


def _twice(
    near: np.ndarray, x: np.ndarray, weights: np.ndarray, affinity: np.ndarray | float = 1
) -> np.ndarray:
    step = links(near, affinity, len(x))
    sums = step @ (step @ np.float32(np.c_[x * weights[:, None], weights]))
    return sums[:, :-1] / np.maximum(sums[:, -1:], 1e-20)


def best_size(
    xy: np.ndarray, x: np.ndarray, weights: np.ndarray, rng: np.random.Generator
) -> tuple[int, float]:
    """The neighbourhood that best predicts hidden spots, and the share of their variance that it explains."""
    order, patches = spatial_order(xy), blocks(len(xy), _PATCH)
    rows = np.concatenate([order[patches[number]] for number in sample(len(patches), _PATCHES, rng)])
    near, x = nearest(xy[rows], xy[rows], _SIZES[-1])[1], x[rows] - x[rows].mean(axis=0)
    fold, guess, explained = rng.integers(_FOLDS, size=len(x)), np.empty_like(x), []
    for size in _SIZES:
        for hidden in fold == np.arange(_FOLDS)[:, None]:
            guess[hidden] = _twice(near[:, :size], x, weights[rows] * ~hidden)[hidden]
        # Each column's guess is rescaled at its best, or columns of pure noise would vote for the widest.
        explained.append(
            (np.maximum((guess * x).sum(axis=0), 0) ** 2 / ((guess**2).sum(axis=0) + 1e-12)).sum()
        )
        if len(explained) > np.argmax(explained) + 2:
            break
    return _SIZES[np.argmax(explained)], float(max(explained) / ((x**2).sum() + 1e-12))


def regional(xy: np.ndarray, z: np.ndarray, rng: np.random.Generator, *, loose: bool = False) -> np.ndarray:
    """Smooth an embedding that follows space only loosely, as one of single cells does, or is known to be `loose`."""
    weights = np.ones(len(z))
    size, explained = best_size(xy, z, weights, rng)
    return (
        smooth(xy, z, weights, size) if 0.02 + 10 / len(z) < explained and (loose or explained < 0.9) else z
    )


def smooth(xy: np.ndarray, x: np.ndarray, weights: np.ndarray, size: int, sharpness: float = 0) -> np.ndarray:
    """Average twice over `size` nearest spots, itself included.

    With `sharpness`, unlike neighbours count less, unless the spots lie on a grid and so are no single cells.
    """
    distance, near = nearest(xy, xy, size)
    if (
        not sharpness
        or near.shape[1] < 2
        or np.divide(*np.quantile(distance[:, 1], [0.25, 0.75]) + 1e-12) > 0.85
    ):
        return _twice(near, x, weights)
    unlike = np.stack([((x - x[column]) ** 2).sum(axis=1) for column in near.T], axis=1)
    affinity = np.exp(-sharpness * unlike / (np.median(unlike[:, 1:]) + 1e-12)) + 1e-6
    return _twice(near, x, weights, affinity / affinity.sum(axis=1, keepdims=True))
