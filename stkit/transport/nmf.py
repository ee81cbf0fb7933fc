"""Non-negative factorisation of sparse values, X ≈ WH, by multiplicative updates (Lee and Seung 2001).

Only stored entries are visited, so WH never exists whole.
"""

from dataclasses import dataclass

import numpy as np
from numba import njit
from scipy import sparse

from stkit.transport.rows import row_sums
from stkit.transport.threads import blocks, spread

_TINY = np.float32(1e-12)
_LANES = 16  # the rank is padded to a multiple of this, which vectorises
P = dict(stride=1.6)


@dataclass(frozen=True)
class Factors:
    """Spots × rank `weights` (W) and genes × rank `loadings` (H transposed), whose columns sum to 1."""

    weights: np.ndarray
    loadings: np.ndarray

    @classmethod
    def random(cls, values: sparse.csr_matrix, rank: int, rng: np.random.Generator) -> "Factors":
        """A start in which every factor is a noisy copy of the mean profile."""
        mean = np.asarray(values.mean(axis=0)).T
        loadings = (mean * rng.uniform(0.5, 1.5, (len(mean), rank)) + _TINY).astype(np.float32)
        return cls.even(values, loadings / loadings.sum(axis=0))

    @classmethod
    def even(cls, values: sparse.csr_matrix, loadings: np.ndarray) -> "Factors":
        """A start that shares each spot's total evenly among given factors."""
        rank = loadings.shape[1]
        return cls(np.tile((row_sums(values) / rank + _TINY).astype(np.float32)[:, None], rank), loadings)


def factorise(
    values: sparse.csr_matrix, start: Factors, spot_weights: np.ndarray, *, kl: bool, sweeps: int
) -> Factors:
    """Lower the generalised KL divergence from X to WH, or else the squared error, with rows weighted."""
    importance = (spot_weights / spot_weights.mean()).astype(np.float32)
    weights, loadings = start.weights, start.loadings
    for sweep in range(sweeps):
        if kl:
            weights, shares = _kl_sweep(
                values, weights, loadings, importance, P["stride"] if sweep < sweeps - 1 else 1
            )
            loadings = loadings * (shares / (importance @ weights)) ** np.float32(
                P["stride"] if sweep < sweeps - 1 else 1
            )
        else:
            weights = _least_squares(weights, values @ loadings, loadings.T @ loadings)
            weighted = weights * importance[:, None]
            loadings = _least_squares(loadings, values.T @ weighted, weights.T @ weighted)
        loadings = np.maximum(loadings, _TINY)
        sizes = loadings.sum(axis=0)
        weights, loadings = weights * sizes, loadings / sizes
    return Factors(weights, loadings)


def _least_squares(factor: np.ndarray, products: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Updates are cheap beside `products`, so take several."""
    for _ in range(8):
        factor = np.maximum(factor * products / (factor @ gram), _TINY)
    return factor


def _kl_sweep(
    values: sparse.csr_matrix,
    weights: np.ndarray,
    loadings: np.ndarray,
    importance: np.ndarray,
    stride: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The updated W, and the numerator of H's update at it."""
    rank = weights.shape[1]
    weights, loadings = (np.pad(factor, [(0, 0), (0, -rank % _LANES)]) for factor in (weights, loadings))
    lanes = (0,) * weights.shape[1]

    def sweep(part: slice) -> np.ndarray:
        starts = values.indptr[part.start : part.stop + 1]
        return _kl_rows(
            starts,
            values.indices,
            values.data,
            weights[part],
            loadings,
            importance[part],
            stride,
            rank,
            lanes,
        )

    shares = sum(
        spread(sweep, blocks(len(weights), len(weights) // int(np.clip(values.nnz // 2**19, 1, 8)) + 1))
    )
    return weights[:, :rank], shares[:, :rank]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _kl_rows(starts, genes, values, weights, loadings, importance, stride, rank, lanes):  # type: ignore[no-untyped-def]
    width = len(lanes)  # a tuple's length is a constant to the compiler
    shares = np.zeros_like(loadings)
    pull = np.empty(width, np.float32)
    for row in range(len(weights)):
        own, entries = weights[row], range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        pull[:] = 0
        for entry in entries:
            gene, fitted = np.uint32(genes[entry]), np.float32(1e-30)
            for k in range(width):
                fitted += own[k] * loadings[gene, k]
            ratio = values[entry] / fitted
            for k in range(width):
                pull[k] += ratio * loadings[gene, k]
        for k in range(rank):
            own[k] = max(own[k] * pull[k] ** np.float32(stride), _TINY)
        for entry in entries:
            gene, fitted = np.uint32(genes[entry]), np.float32(1e-30)
            for k in range(width):
                fitted += own[k] * loadings[gene, k]
            ratio = importance[row] * values[entry] / fitted
            for k in range(width):
                shares[gene, k] += ratio * own[k]
    return shares
