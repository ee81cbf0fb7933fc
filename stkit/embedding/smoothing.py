"""The spatial scale of the data: pooling of fine bins, a test for spatial structure, and smoothing."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from stkit._core.points import averager, pitch
from stkit._core.rows import row_sums, scale_rows

_POOLED_SPOTS = 12_000  # about what pooling leaves of a slice
_FALSE_ALARMS = 1e-3  # chance that spots in random places pass for spatial structure
_BANDWIDTH = 0.04  # steps of diffusion for each √(spots × noise / signal)
_MOST_STEPS = 40


def slice_numbers(slices: list[np.ndarray]) -> np.ndarray:
    """The number of each spot's slice."""
    numbers = np.empty(sum(map(len, slices)), int)
    for number, rows in enumerate(slices):
        numbers[rows] = number
    return numbers


@dataclass(frozen=True)
class Pools:
    """The spots of large slices gathered into squares. In other slices, each spot is its own pool."""

    of_spot: np.ndarray
    first_spots: np.ndarray  # one spot of each pool
    xy: np.ndarray
    slices: list[np.ndarray]


def pool(xy: np.ndarray, slices: list[np.ndarray]) -> Pools:
    """Pool large slices into squares, which are smaller than what smoothing would average in any case."""
    of_spot, ends = np.empty(len(xy), np.int32), [0]
    for rows in slices:
        numbers = np.arange(len(rows))
        if len(rows) >= 2 * _POOLED_SPOTS and np.ptp(xy[rows], axis=0).all():
            side = pitch(xy[rows]) * np.sqrt(len(rows) / _POOLED_SPOTS)
            column, row = ((xy[rows] - xy[rows].min(axis=0)) / side).astype(np.int64).T
            numbers = np.unique(column * (row.max() + 1) + row, return_inverse=True)[1]
        of_spot[rows] = ends[-1] + numbers
        ends.append(ends[-1] + numbers.max() + 1)
    first_spots = np.empty(ends[-1], int)
    first_spots[of_spot[::-1]] = np.arange(len(xy))[::-1]
    return Pools(of_spot, first_spots, averager(of_spot) @ xy, np.split(np.arange(ends[-1]), ends[1:-1]))


def centre_groups(x: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`x` less the mean of each row's group."""
    return x - (averager(numbers) @ x).astype(x.dtype)[numbers]


def is_spatial(x: np.ndarray, graph: sparse.csr_matrix, n_tests: int) -> bool:
    """Whether neighbours covary in any centred column, after Bonferroni's correction for `n_tests` columns.

    Each column's products along edges are summed and divided by their own norm, which is safe with outliers.
    """
    x = x.astype(float)
    sums = (x * (graph @ x)).sum(axis=0)
    norms = np.sqrt(2 * (x**2 * (graph.power(2) @ x**2)).sum(axis=0))
    return bool((sums > -special.ndtri(_FALSE_ALARMS / n_tests) * norms).any())


def diffusion_steps(x: np.ndarray, graph: sparse.csr_matrix, slices: list[np.ndarray]) -> np.ndarray:
    """How many steps of `smooth` each slice needs, from the share of its variance that neighbours share.

    The noise left falls as 1 / steps, and the share of spots blurred by a border grows as steps / spots.
    Their sum is least at steps ∝ √(spots × noise / signal), which is the same width whatever the bins' size.
    """
    numbers, degrees = slice_numbers(slices), row_sums(graph)
    x = centre_groups(x, numbers)
    total = np.bincount(numbers, degrees * (x**2).sum(axis=1))
    signal = np.maximum(np.bincount(numbers, (x * (graph @ x)).sum(axis=1)), 1e-30)
    noise = np.maximum(total - signal, 0)
    return np.minimum(_BANDWIDTH * np.sqrt(np.bincount(numbers) * noise / signal), _MOST_STEPS)


def smooth(
    x: np.ndarray, graph: sparse.csr_matrix, steps: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Diffuse `x` over the graph. A step averages a spot with its neighbours, in proportion to `weights`.

    `steps` has a number for each spot, and may be fractional.
    """
    weights = np.ones(len(x)) if weights is None else weights
    walk = graph + sparse.identity(len(x), np.float32, "csr")
    walk = scale_rows(walk, 1 / row_sums(walk))
    sums = np.c_[x * weights[:, None], weights].astype(np.float32)
    for done in range(int(np.ceil(steps.max()))):
        share = np.clip(steps - done, 0, 1).astype(np.float32)
        sums += share[:, None] * (walk @ sums - sums)
    return sums[:, :-1] / sums[:, -1:]
