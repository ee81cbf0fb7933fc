"""Spreading known labels to other spots: along alignment plans, and by a hidden Markov random field."""

import numpy as np
from scipy import sparse

from stkit._core.neighbours import links, spatial_neighbours
from stkit._core.rows import row_sums, scale_rows
from stkit._core.threads import one_blas_thread

_ITERATIONS = 5
_NEIGHBOURS = 8
_POTTS = 5.0  # log odds that a spot's neighbours give their label, and its aligned partners theirs
_FIRST_RIDGE, _RIDGE = 0.5, 0.1  # shares of the mean variance; a few marks say little about the covariance
_CARRIED_FLOOR = 0.1  # added to the share that plans carry, so that they never rule a label out
_TEMPERATURE = 4.0  # neighbours are not independent evidence, so the field's own odds are too sure


def row_shares(weights: sparse.csr_matrix) -> sparse.csr_matrix:
    """Each row over its sum. Empty rows stay empty."""
    return scale_rows(weights, 1 / np.maximum(row_sums(weights), 1e-30))


def carry(
    values: sparse.csr_matrix, known: np.ndarray, plans: sparse.csr_matrix, slices: list[np.ndarray]
) -> sparse.csr_matrix:
    """Push the `known` rows of `values` down the series and up it, and add what arrives from both sides.

    `plans` holds each pair's plan once, with the earlier slice in its rows. Known spots keep their values.
    """
    values = scale_rows(values, known)
    total = values
    for incoming, order in ((plans.T.tocsr(), slices), (plans, slices[::-1])):
        steps, arrived = scale_rows(row_shares(incoming), ~known), values
        for rows in order:
            place = links(rows[:, None], 1, len(known)).T.tocsr()
            arrived = arrived + place @ (steps[rows] @ arrived)
        total = total + scale_rows(arrived, ~known)
    total.eliminate_zeros()
    return total


@one_blas_thread
def classify(
    z: np.ndarray,
    marks: np.ndarray,
    xy: np.ndarray,
    slices: list[np.ndarray],
    plans: sparse.csr_matrix | None = None,
) -> np.ndarray:
    """Each spot's probability of each label, by mean-field EM (Celeux et al. 2003) with marked spots held fixed.

    Labels are Gaussians in `z` with one covariance. A Potts prior joins spatial neighbours and aligned partners.

    Parameters
    ----------
    marks
        Spots × labels. A marked spot's row sums to 1, and any other is zero.
    """
    known, z = marks.sum(axis=1) > 0, (z - z.mean(axis=0)).astype(np.float32)
    table = np.c_[np.arange(len(z)), spatial_neighbours(xy, slices, _NEIGHBOURS)]
    around = links(table, 1 / table.shape[1], len(z))
    prior, partners = np.float32(0), sparse.csr_matrix(around.shape, dtype=np.float32)
    if plans is not None:
        carried = carry(sparse.csr_matrix(marks), known, plans, slices).toarray()
        prior = np.log(around @ (around @ carried) + np.float32(_CARRIED_FLOOR))
        partners = row_shares(plans + plans.T)

    scatter = z.T @ z
    shares = _softmax(_discriminants(z, marks, z[known].T @ z[known], _FIRST_RIDGE) + prior)
    for _ in range(_ITERATIONS):
        shares[known] = marks[known]
        field = prior + _POTTS * (around @ (shares + partners @ shares))
        log_odds = _discriminants(z, shares, scatter, _RIDGE) + field
        shares = _softmax(log_odds)
    return np.where(known[:, None], marks, _softmax(log_odds / _TEMPERATURE))


def _discriminants(z: np.ndarray, shares: np.ndarray, scatter: np.ndarray, ridge: float) -> np.ndarray:
    """Linear discriminant scores. `scatter` is the sum of z zᵀ over the spots that have `shares`."""
    sizes = shares.sum(axis=0, dtype=float)
    means = (z.T @ shares) / sizes
    covariance = (scatter - (means * sizes) @ means.T) / sizes.sum()
    floor = ridge * max(covariance.diagonal().mean(), 1e-4 * z[::16].var(), 1e-20)
    weights = np.linalg.solve(covariance + floor * np.eye(len(covariance)), means)
    return z @ np.float32(weights) + np.float32(np.log(sizes) - (means * weights).sum(axis=0) / 2)


def _softmax(log_odds: np.ndarray) -> np.ndarray:
    odds = np.exp(log_odds - log_odds.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)
