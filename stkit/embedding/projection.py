"""New slices in a reference's space, through the genes that both measured."""

import numpy as np
from scipy import sparse

from stkit._core.neighbours import most_alike, neighbourhood_means
from stkit._core.pca import principal_axes
from stkit._core.rows import log_normalize, row_sums, with_data
from stkit._core.sampling import sample
from stkit._core.sums import weighted_sums
from stkit.embedding.batches import match_batches
from stkit.embedding.labels import predict
from stkit.embedding.smoothing import Pools, centre_groups, neighbourhood_sizes, pool, smooth

_AXES, _OTHER_AXES = 40, 3
_CONTEXT_SPOTS = 31  # averaged for a second view of each spot that shows what surrounds it
_COMPOSITION = 0.03  # prior variance of a slice's mean for what it is made of, against that between spots
_EXAMPLES = 6000
_LANDMARKS = 1500
_NEAREST = 30


class Reference:
    """The directions in gene space along which an embedding `z` and some `values` vary between a reference's pools.

    They span the covariance of standardised genes with both, as in partial least squares.
    """

    def __init__(
        self, counts: sparse.csr_matrix, pools: Pools, z: np.ndarray, values: np.ndarray, averaged: bool
    ) -> None:
        self.xy, self.values, self.averaged = pools.xy, values, averaged
        targets = (z / max(np.sqrt(z.var(axis=0).sum()), 1e-20)).astype(np.float32)
        if not averaged:  # the directions that tell labels apart are kept, however faint
            targets = np.c_[targets, np.float32(5) * (values[:, None] == np.unique(values)[:100])]
        x, self.means, self.scales = _standardised(counts)
        within = centre_groups(targets, pools.slice_of)
        axes, sizes, _ = np.linalg.svd(x.T @ within, full_matrices=False)
        self.axes = axes[:, sizes >= 1e-4 * sizes[0]][:, :_AXES]
        scores = _scores(x @ self.axes, pools)
        # Centring removed each slice's composition with its batch effect. The targets still hold the former.
        slopes = np.linalg.lstsq(within.T @ within, within.T @ scores, rcond=1e-4)[0]
        self.scores = scores + (targets - within - targets.mean(axis=0)) @ slopes

    def label(self, counts: sparse.csr_matrix, pools: Pools, rng: np.random.Generator) -> np.ndarray:
        """The value, the confidence and the novelty of each pool of one new slice, as three rows."""
        x, means, scales = _standardised(counts)
        shift = (means * (self.scales.mean() / scales.mean()) - self.means) / self.scales
        scores = _scores(x @ self.axes, pools)
        scores += np.tile(self._composition(shift), 2)

        known, unknown = np.flatnonzero(~np.isnan(self.values)), np.flatnonzero(np.isnan(self.values))
        examples = known[sample(len(known), _EXAMPLES, rng)]
        others = unknown[sample(len(unknown), _EXAMPLES * len(unknown) // len(self.values), rng)]
        both = np.vstack([self.scores[np.r_[examples, others]], scores])
        is_new = np.arange(len(both)) >= len(examples) + len(others)
        match_batches(both, is_new.astype(int), np.ones(len(both), bool), rng)
        old, new = both[~is_new], both[is_new]
        novelty = _novelty(old, new, _unexplained(x, self.axes, pools, rng), rng)

        n = len(examples)
        together = pool(np.r_[self.xy[examples], pools.xy], np.split(np.arange(n + len(new)), [n]))
        values = np.r_[self.values[examples], np.full(len(new), np.nan)]
        return np.vstack([predict(values, self.averaged, np.r_[old[:n], new], together)[:, n:], novelty])

    def _composition(self, shift: np.ndarray) -> np.ndarray:
        """The posterior mean of the part of a shift in gene means that lies along the axes.

        The rest is a batch effect, independent between genes, whose variance the other directions show.
        """
        own = self.scores[:, : self.axes.shape[1]]
        prior, kept = _COMPOSITION * own.T @ own / len(own), np.zeros(own.shape[1])
        for _ in range(5):
            batch = np.mean((shift - self.axes @ kept) ** 2) + 1e-9
            kept = prior @ np.linalg.solve(prior + batch * np.eye(len(prior)), shift @ self.axes)
        return kept


def _standardised(counts: sparse.csr_matrix) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
    """Log expression with each gene scaled but not centred, and the genes' means and scales."""
    totals = row_sums(counts)
    x = log_normalize(counts, totals=totals, target_sum=np.median(totals[totals > 0]))
    shares = np.full(len(totals), 1 / len(totals), np.float32)
    means = shares @ x
    scales = np.sqrt(np.maximum(shares @ with_data(x, x.data**2) - means**2, 0))
    scales += 0.1 * scales.mean() + 1e-6
    return with_data(x, x.data / scales[x.indices]), means, scales


def _scores(own: np.ndarray, pools: Pools) -> np.ndarray:
    """Centred scores, smoothed as far as each slice needs, beside the same smoothed more widely."""
    own = centre_groups(own, pools.slice_of)
    local = smooth(own, pools.graph, neighbourhood_sizes(own, pools)[pools.slice_of])
    return np.c_[local, smooth(local, pools.graph, _CONTEXT_SPOTS)]


def _unexplained(
    x: sparse.csr_matrix, axes: np.ndarray, pools: Pools, rng: np.random.Generator
) -> np.ndarray:
    """How much further than its slice's usual each spot lies off the `axes`, along the main spatial patterns."""
    around = neighbourhood_means(pools.xy, pools.slices, 7)
    means = weighted_sums(around[sample(len(pools.xy), _LANDMARKS, rng)], x)
    others = principal_axes(means - means @ axes @ axes.T, None, _OTHER_AXES, rng)
    scores = _scores(x @ others, pools)
    squares = ((scores - np.median(scores, axis=0)) ** 2).sum(axis=1)
    return np.sqrt(np.maximum(squares - 3 * np.median(squares), 0))  # noise seldom exceeds three medians


def _novelty(known: np.ndarray, new: np.ndarray, off: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """d / (d + d₉₉), for the distance d from the nearest known points, and its 99th percentile among those."""
    landmarks = known[sample(len(known), _LANDMARKS, rng)]
    usual = np.quantile(most_alike(landmarks, _NEAREST + 1, landmarks)[0].mean(axis=1), 0.99)
    distances = np.hypot(most_alike(landmarks, _NEAREST, new)[0].mean(axis=1), off)
    return distances / (distances + usual + 1e-20)
