"""Spreading known values to other spots: along alignment plans, and by a hidden Markov random field.

Values are measurements if `averaged`, and otherwise the codes of labels. They are NaN where unknown.
"""

import numpy as np
from scipy import sparse
from scipy.special import softmax

from stkit._core.neighbours import links, most_alike, neighbourhood_means
from stkit._core.points import nearest
from stkit._core.rows import row_shares, scale_rows
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread
from stkit.embedding.smoothing import Pools
from stkit.errors import InputError

_MOST_LABELS = 1000
_EXAMPLES = 5000  # of a number, among which each spot finds its nearest in the embedding
_AVERAGED = 15
_ITERATIONS = 5
_NEIGHBOURHOOD = 9
_POTTS = 5.0  # log odds that a spot's neighbours give their label, and its aligned partners theirs
_FIRST_RIDGE, _RIDGE = 0.5, 0.1  # shares of the mean variance; a few marks say little about the covariance
_CARRIED_FLOOR = 0.1  # added to the share that plans carry, so that they never rule a label out
_TEMPERATURE = 4.0  # neighbours are not independent evidence, so the field's own odds are too sure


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


def push(
    values: np.ndarray, averaged: bool, plans: sparse.csr_matrix, xy: np.ndarray, slices: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean or the commonest value that the plans bring to each spot, and its share of the spot's mass.

    A spot that nothing reaches takes the nearest value in its slice. A slice that nothing reaches stays NaN.
    """
    known = ~np.isnan(values)
    if averaged:
        sums, shares = (
            carry(sparse.csr_matrix(np.c_[np.nan_to_num(values), known]), known, plans, slices).toarray().T
        )
        values = sums / np.where(shares > 0, shares, np.nan)
    else:
        arrived = carry(_one_hot(values), known, plans, slices).tocoo()
        values, shares = np.full(len(known), np.nan), arrived.max(axis=1).toarray().ravel()
        largest = arrived.data == shares[arrived.row]
        values[arrived.row[largest]] = arrived.col[largest]
    for rows in slices:
        reached, missed = rows[shares[rows] > 0], rows[shares[rows] == 0]
        if len(reached) and len(missed):
            values[missed] = values[reached[nearest(xy[reached], xy[missed])[1][:, 0]]]
    return values, np.minimum(shares, 1, dtype=float)


def predict(
    values: np.ndarray, averaged: bool, z: np.ndarray, pools: Pools, plans: sparse.csr_matrix | None = None
) -> np.ndarray:
    """Each spot's likeliest value given its embedding `z`, above the confidence in it.

    A measurement is the mean of the nearest known spots, and its confidence how much less they vary than all do.
    """
    known, pooled = np.flatnonzero(~np.isnan(values)), pools.mean(z)
    if averaged:
        drawn = known[sample(len(known), _EXAMPLES, np.random.default_rng(0))]
        near = values[drawn][most_alike(z[drawn], _AVERAGED, pooled)[1]]
        explained = 1 - near.var(axis=1) / (values[known].var() or 1)
        return np.array([near.mean(axis=1), explained.clip(0)])[:, pools.of_spot]
    codes = np.unique(values[known]).astype(int)
    if len(codes) > _MOST_LABELS:
        raise InputError(
            f"There are {len(codes)} different labels, and at most {_MOST_LABELS} can be spread. "
            "Merge some, or store them as numbers if they are measurements."
        )
    marks = row_shares(pools.members @ _one_hot(values))[:, codes].toarray()
    chances = _classify(
        pooled, marks, pools, pools.between(plans) if plans is not None and plans.nnz else None
    )
    return np.array([codes[chances.argmax(axis=1)], chances.max(axis=1)])[:, pools.of_spot]


def _one_hot(codes: np.ndarray) -> sparse.csr_matrix:
    """Spots × labels, with an empty row where the code is NaN."""
    filled = np.nan_to_num(codes).astype(int)[:, None]
    return links(filled, ~np.isnan(codes)[:, None], filled.max() + 1)


@one_blas_thread
def _classify(z: np.ndarray, marks: np.ndarray, pools: Pools, plans: sparse.csr_matrix | None) -> np.ndarray:
    """Each pool's probability of each label, by mean-field EM (Celeux et al. 2003) with marked pools held fixed.

    Labels are Gaussians in `z` with one covariance. A Potts prior joins spatial neighbours and aligned partners.
    `marks` is pools × labels, with rows that sum to 1 or to 0.
    """
    known, z = marks.sum(axis=1) > 0, (z - z.mean(axis=0)).astype(np.float32)
    around = neighbourhood_means(pools.xy, pools.slices, _NEIGHBOURHOOD)
    prior, partners = np.float32(0), sparse.csr_matrix(around.shape, dtype=np.float32)
    if plans is not None:
        carried = carry(sparse.csr_matrix(marks), known, plans, pools.slices).toarray()
        prior = np.log(around @ (around @ carried) + np.float32(_CARRIED_FLOOR))
        partners = row_shares(plans + plans.T)

    scatter = z.T @ z
    shares = softmax(_discriminants(z, marks, z[known].T @ z[known], _FIRST_RIDGE) + prior, axis=1)
    for _ in range(_ITERATIONS):
        shares[known] = marks[known]
        field = prior + _POTTS * (around @ (shares + partners @ shares))
        log_odds = _discriminants(z, shares, scatter, _RIDGE) + field
        shares = softmax(log_odds, axis=1)
    return np.where(known[:, None], marks, softmax(log_odds / _TEMPERATURE, axis=1))


def _discriminants(z: np.ndarray, shares: np.ndarray, scatter: np.ndarray, ridge: float) -> np.ndarray:
    """Linear discriminant scores. `scatter` is the sum of z zᵀ over the spots that have `shares`."""
    sizes = shares.sum(axis=0, dtype=float)
    means = (z.T @ shares) / sizes
    covariance = (scatter - (means * sizes) @ means.T) / sizes.sum()
    floor = ridge * max(covariance.diagonal().mean(), 1e-4 * z[::16].var(), 1e-20)
    weights = np.linalg.solve(covariance + floor * np.eye(len(covariance)), means)
    return z @ np.float32(weights) + np.float32(np.log(sizes) - (means * weights).sum(axis=0) / 2)
