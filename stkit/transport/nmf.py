"""Non-negative factorisation of sparse values, X ≈ WH, by multiplicative updates.

WH is made a block of rows at a time, and never exists whole.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from stkit._core.jit import jit
from stkit._core.rows import row_sums
from stkit._core.threads import blocks, spread

_TINY = np.float32(1e-12)
_BLOCK_VALUES = 2**16  # of WH at a time, so that they stay in the cache
_STRIDE = 1.8  # KL updates are raised to this power, which nearly halves the sweeps; 2 would diverge


@dataclass(frozen=True)
class Factors:
    """Spots × rank `weights` (W) and genes × rank `loadings` (H transposed), whose columns sum to 1."""

    weights: np.ndarray
    loadings: np.ndarray

    @classmethod
    def random(cls, values: sparse.csr_matrix, rank: int, rng: np.random.Generator) -> "Factors":
        """A start that shares each spot's total evenly among noisy copies of the mean profile."""
        mean = np.asarray(values.mean(axis=0)).T
        loadings = (mean * rng.uniform(0.5, 1.5, (len(mean), rank)) + _TINY).astype(np.float32)
        weights = np.tile(row_sums(values)[:, None] / rank + _TINY, rank).astype(np.float32)
        return cls(weights, loadings / loadings.sum(axis=0))


def factorise(
    values: sparse.csr_matrix,
    start: Factors,
    spot_weights: np.ndarray,
    *,
    kl: bool,
    sweeps: int,
    blend: sparse.csr_matrix | None = None,
) -> Factors:
    """Lower the generalised KL divergence from X to WH, or else the squared error, with rows weighted.

    Before each sweep, the spots × spots matrix `blend` mixes the rows of W, which keep their totals.
    """
    importance = (spot_weights / spot_weights.mean()).astype(np.float32)
    weights, loadings = start.weights, start.loadings
    for sweep in range(sweeps):
        if blend is not None:
            mixed = blend @ weights
            weights = mixed * (weights.sum(axis=1) / mixed.sum(axis=1))[:, None]
        if kl:
            stride = np.float32(_STRIDE if 0 < sweep < sweeps - 1 else 1)
            weights, shares = _kl_sweep(values, Factors(weights, loadings), importance, stride)
            loadings = loadings * (shares / (importance @ weights)) ** stride
        else:
            weights = _least_squares(weights, values @ loadings, loadings.T @ loadings)
            weighted = weights * importance[:, None]
            loadings = _least_squares(loadings, values.T @ weighted, weights.T @ weighted)
        loadings = np.maximum(loadings, _TINY)
        sizes = loadings.sum(axis=0)
        weights, loadings = weights * sizes, loadings / sizes
    return Factors(weights, loadings)


def regress(values: sparse.csr_matrix, weights: np.ndarray) -> Factors:
    """Factors of X in which each spot keeps its total and its shares of `weights`.

    H is fitted by non-negative least squares, with Poisson weights for the spots.
    """
    shares = weights / weights.sum(axis=1, keepdims=True)
    weights = shares * (row_sums(values)[:, None].astype(np.float32) + _TINY)
    parts = blocks(len(weights), len(weights) // 16 + 1)
    products = np.sum(spread(lambda part: values[part].T @ shares[part], parts), axis=0)
    gram = weights.T @ shares
    loadings = _least_squares(products / gram.sum(axis=0) + _TINY, products, gram, updates=300)
    totals = products.sum(axis=1) + _TINY
    loadings *= (totals / (loadings @ weights.sum(axis=0)))[:, None]  # as at the optimum of KL
    sizes = loadings.sum(axis=0)
    return Factors(weights * sizes, loadings / sizes)


def _least_squares(
    factor: np.ndarray, products: np.ndarray, gram: np.ndarray, updates: int = 8
) -> np.ndarray:
    """Updates are cheap beside `products`, so take several."""
    for _ in range(updates):
        factor = np.maximum(factor * products / (factor @ gram), _TINY)
    return factor


def _kl_sweep(
    values: sparse.csr_matrix, start: Factors, importance: np.ndarray, stride: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """The updated W, and the numerator of H's update at it."""
    weights, loadings = start.weights.copy(), start.loadings
    profiles = np.ascontiguousarray(loadings.T)
    n_spots, n_genes = values.shape

    def sweep(part: slice) -> np.ndarray:
        numerator = np.zeros_like(profiles)
        for block in blocks(part.stop - part.start, _BLOCK_VALUES // n_genes + 16):
            own, starts = weights[part][block], values.indptr[part.start + block.start :]
            counts = _dense_rows(starts, values.indices, values.data, len(own), n_genes)
            np.maximum(own * (counts / (own @ profiles) @ loadings) ** stride, _TINY, out=own)
            numerator += (own * importance[part][block, None]).T @ (counts / (own @ profiles))
        return numerator

    n_parts = 1 if n_spots * n_genes < 2**20 else 8  # not by cores, which would change the sums' rounding
    return weights, np.sum(spread(sweep, blocks(n_spots, n_spots // n_parts + 1)), axis=0).T


@jit()
def _dense_rows(
    starts: np.ndarray, genes: np.ndarray, values: np.ndarray, height: int, width: int
) -> np.ndarray:
    block = np.zeros((height, width), np.float32)
    for row in range(height):
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            block[row, np.uint32(genes[entry])] = values[entry]
    return block
