"""The centre of slices with too many spots and genes to factorise: merge pools, and carry the result to the spots."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import mix_rows, row_sums, scale_rows
from stkit._core.threads import spread
from stkit.registration.frame import Slice
from stkit.registration.transform import Transform
from stkit.transport.center import CenterSettings, Centre, Merger, mixing, reliability

_MOST_VALUES = 2**28  # of WH; each round visits them all
_POOLS = 4_000
_GENES = 1_000


def needs_pooling(template: Slice, settings: CenterSettings) -> bool:
    """Whether the problem is large, and leaves the plans' marginals free."""
    n_spots, n_genes = template.values.shape
    is_large = n_spots > 2 * _POOLS and n_spots * n_genes > _MOST_VALUES
    return is_large and settings.cost == "kl" and settings.overlap is None


def merge_pooled(
    slices: list[Slice], moves: list[Transform], shares: np.ndarray | None, settings: CenterSettings
) -> Centre:
    """As `Merger`, on pools of neighbouring spots and the genes that vary most between them.

    Spots are then matched by position, within the pools that overlap. The loadings cover only those genes.
    """
    template = slices[0]
    labels = spread(lambda side: points.group(side.xy, _POOLS, rounds=1), slices)
    pools = [_pool(side, own) for side, own in zip(slices, labels, strict=True)]
    genes = np.sort(np.argsort(-sum(_chi_squared(side.values) for side in pools))[:_GENES])
    pools = [replace(side, values=side.values[:, genes]) for side in pools]
    coarse = Merger(pools, moves, shares, settings).run()

    weights = template.weights / template.weights.sum()
    plans = [sparse.diags(weights, format="csr")]
    for side, own, move, plan in list(zip(slices, labels, moves, coarse.plans, strict=True))[1:]:
        matched = plan.getnnz(axis=1)[labels[0]] > 0, plan.getnnz(axis=0)[own] > 0
        links = _nearest_links(template.xy, move.apply(side.xy), *matched)
        plans.append(scale_rows(links, weights / np.maximum(row_sums(links), 1)))
    if shares is None:
        pairs = zip(slices[1:], plans[1:], strict=True)
        shares = np.array([1, *(reliability(template.values, side.values, plan) for side, plan in pairs)])
    shares = shares / shares.sum()

    around = points.kernel(pools[0].xy, template.xy, points.pitch(pools[0].xy) / 2, 4)
    mixtures = around @ coarse.factors.weights
    totals = mixing(plans, shares) @ np.concatenate([row_sums(side.values) for side in slices])
    mixtures *= ((totals + 1e-6) / mixtures.sum(axis=1))[:, None]
    factors = replace(coarse.factors, weights=mixtures.astype(np.float32))
    return replace(coarse, factors=factors, plans=plans, shares=shares)


def _pool(side: Slice, labels: np.ndarray) -> Slice:
    mean = points.averager(labels)
    counts = mix_rows(mean.sign(), side.values)
    return replace(side, xy=mean @ side.xy, values=counts, weights=np.bincount(labels, side.weights))


def _chi_squared(counts: sparse.csr_matrix) -> np.ndarray:
    """Pearson's statistic of each gene against having one share in all rows."""
    depths, totals = row_sums(counts), np.ones(counts.shape[0]) @ counts
    squares = (1 / np.maximum(depths, 1e-12)) @ counts.power(2)
    return squares * depths.sum() / np.maximum(totals, 1e-12) - totals


def _nearest_links(a: np.ndarray, b: np.ndarray, in_a: np.ndarray, in_b: np.ndarray) -> sparse.csr_matrix:
    """Link each chosen spot of either slice to the nearest chosen one of the other, unless that is far off."""
    rows, columns = np.flatnonzero(in_a), np.flatnonzero(in_b)
    if not len(rows):
        return sparse.csr_matrix((len(a), len(b)))
    (to_b, partner_b), (to_a, partner_a) = (
        points.nearest(b[columns], a[rows]),
        points.nearest(a[rows], b[columns]),
    )
    near = np.r_[to_b, to_a][:, 0] <= 2 * max(points.pitch(a), points.pitch(b))
    ends = np.r_[rows, rows[partner_a[:, 0]]][near], np.r_[columns[partner_b[:, 0]], columns][near]
    return sparse.csr_matrix((np.ones(near.sum()), ends), (len(a), len(b)))
