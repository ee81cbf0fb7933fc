"""The spatial scale of the data: pooling of fine bins, a test for spatial structure, and smoothing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse, special

from stkit._core.neighbours import links, spatial_graph
from stkit._core.points import averager, pitch, squares
from stkit._core.rows import mix_rows, row_shares, row_sums

_POOLED_SPOTS = 12_000  # about what pooling leaves of a slice
_FALSE_ALARMS = 1e-3  # chance that spots in random places pass for spatial structure
_BANDWIDTH = 0.17  # spots averaged for each √(spots × noise / signal)
_LARGEST_NEIGHBOURHOOD = 120
_SPOTS_A_STEP = 3  # what a step of diffusion adds to the neighbourhood


def slice_numbers(slices: list[np.ndarray]) -> np.ndarray:
    """The number of each spot's slice."""
    numbers = np.empty(sum(map(len, slices)), int)
    for number, rows in enumerate(slices):
        numbers[rows] = number
    return numbers


@dataclass(frozen=True)
class Pools:
    """The spots of large slices gathered into squares. In other slices, each spot is its own pool.

    Pools are numbered slice by slice.
    """

    of_spot: np.ndarray
    xy: np.ndarray
    slices: list[np.ndarray]

    @cached_property
    def slice_of(self) -> np.ndarray:
        return slice_numbers(self.slices)

    @cached_property
    def graph(self) -> sparse.csr_matrix:
        return spatial_graph(self.xy, self.slices)

    @cached_property
    def members(self) -> sparse.csr_matrix:
        """Pools × spots, with a one for each spot."""
        return links(self.of_spot[:, None], 1, len(self.xy)).T.tocsr()

    def first(self, values: Any) -> Any:
        """The row of each pool's first spot."""
        return values[self.members.indices[self.members.indptr[:-1]]]

    def sum(self, counts: sparse.csr_matrix) -> sparse.csr_matrix:
        return self.first(counts) if len(self.xy) == len(self.of_spot) else mix_rows(self.members, counts)

    def mean(self, values: Any) -> Any:
        return row_shares(self.members) @ values

    def between(self, plans: sparse.csr_matrix) -> sparse.csr_matrix:
        """The mass that `plans` move from pool to pool."""
        return self.members @ (plans @ self.members.T)

    def only(self, rows: np.ndarray) -> "Pools":
        """Some pools, as a slice of their own."""
        return Pools(np.arange(len(rows)), self.xy[rows], [np.arange(len(rows))])


def pool(xy: np.ndarray, slices: list[np.ndarray]) -> Pools:
    """Pool large slices into squares, which are smaller than what smoothing would average in any case."""
    of_spot, ends = np.empty(len(xy), np.int32), [0]
    for rows in slices:
        numbers = np.arange(len(rows))
        if len(rows) >= 2 * _POOLED_SPOTS and np.ptp(xy[rows], axis=0).all():
            numbers = squares(xy[rows], pitch(xy[rows]) * np.sqrt(len(rows) / _POOLED_SPOTS))
        of_spot[rows] = ends[-1] + numbers
        ends.append(ends[-1] + numbers.max() + 1)
    return Pools(of_spot, averager(of_spot) @ xy, np.split(np.arange(ends[-1]), ends[1:-1]))


def random_walk(graph: sparse.csr_matrix) -> sparse.csr_matrix:
    """The matrix that averages each spot with its neighbours."""
    return row_shares(graph + sparse.identity(graph.shape[0], np.float32, "csr"))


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


def neighbourhood_sizes(x: np.ndarray, pools: Pools) -> np.ndarray:
    """How many spots each slice should average, from its variogram's nugget (noise) and partial sill (signal).

    The noise left falls as 1 / size, and the share of spots that a border blurs grows as size / spots. Their sum
    is least at size ∝ √(spots × noise / signal), which is the same area however finely the tissue is binned.
    """
    numbers, graph = pools.slice_of, pools.graph
    means, x = averager(numbers), centre_groups(x, numbers)
    if not is_spatial(x, graph, x.shape[1]):  # smoothing would make regions out of noise
        return np.ones(len(pools.slices))
    degrees, returns = row_sums(graph)[:, None], row_sums(graph, graph.data**2)[:, None]
    around, variance = graph @ x, means @ x**2
    one_step = means @ (x * around) / (means @ degrees + 1e-9)
    two_steps = means @ (around**2 - returns * x**2) / (means @ (degrees**2 - returns) + 1e-9)
    # Two steps that do not return reach half as far again as one, so this extrapolates to distance zero.
    at_zero = one_step + 2 * np.maximum(one_step - two_steps, 0)
    signal = np.clip(at_zero, 0, variance).sum(axis=1)
    noise = variance.sum(axis=1) - signal
    n_spots = np.bincount(numbers)
    sizes = _BANDWIDTH * np.sqrt(n_spots * np.maximum(noise, 0) / (signal + 1e-30))
    return np.clip(sizes, 1, np.clip(n_spots / 10, 1, _LARGEST_NEIGHBOURHOOD))


def smooth(
    x: np.ndarray, graph: sparse.csr_matrix, sizes: np.ndarray | float, weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Diffuse `x` over the graph about as far as averaging twice over `sizes` spots would, a number for each spot.

    A step averages a spot with its neighbours, in proportion to their `weights`. The last step may be partial.
    """
    steps, walk = np.broadcast_to((sizes - 1) / _SPOTS_A_STEP, len(x)), random_walk(graph)
    sums = np.c_[x, np.ones(len(x), np.float32)] * np.reshape(weights, (-1, 1)).astype(np.float32)
    for done in range(int(np.ceil(steps.max()))):
        share = np.clip(steps - done, 0, 1).astype(np.float32)
        sums += share[:, None] * (walk @ sums - sums)
    return sums[:, :-1] / sums[:, -1:]
