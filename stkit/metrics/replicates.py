"""Tests with donors as the replicates: of summed counts, and of shares.

`treated` marks the samples of the condition, against the reference's. If `paired`, the first half of the
samples are the condition's, and the second half are the same donors' references in the same order.
"""

import numpy as np
from scipy import special

_PRIOR_COUNT = 0.125  # on the shallower side, and in proportion on the other: keeps fold changes finite
_WELL_COUNTED = 10
_TREND_GENES = 20  # fewer say too little about each other's variance


def count_test(
    counts: np.ndarray, measured: np.ndarray, treated: np.ndarray, paired: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's log2 fold change and p-value, from samples × genes counts.

    A negative binomial regression with offsets, and the quasi-likelihood F-test of Lund et al. (2012).
    `measured` is the share of each sample's depth in which each gene was measured.
    pydeseq2 takes 3 s to import and 3 s for each 1,000 genes of each group, so it is the tests' oracle.
    """
    complete = (measured == 1).all(axis=0)
    common = complete if complete.any() else slice(None)
    sizes = _size_factors(counts[:, common], treated)[:, None] * np.maximum(measured, 1e-9)
    counts = counts + _PRIOR_COUNT * sizes / np.minimum(treated @ sizes, ~treated @ sizes)
    n_blocks = treated.sum() if paired else 1
    blocks = np.eye(n_blocks)[:, np.arange(len(counts)) % n_blocks]
    df = np.maximum((measured > 0).sum(axis=0) - (blocks @ measured > 0).sum(axis=0) - 1, 1)

    def fit(dispersion: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The effects, the residual deviance, and how far the effects lower it."""
        means, effects = _regress(counts, sizes, blocks, treated, dispersion)
        null_means = _regress(counts, sizes, blocks, np.zeros_like(treated), dispersion)[0]
        deviance = _deviance(counts, means, dispersion)
        return effects, deviance, np.maximum(_deviance(counts, null_means, dispersion) - deviance, 0)

    dispersion = _common_dispersion(counts[:, common], sizes[:, common], blocks, treated)
    effects, deviance, gain = fit(dispersion)
    variances, total_df = _moderate(deviance / df, df, np.log(counts.sum(axis=0)))
    p_values = special.fdtrc(1, total_df, gain / variances)
    poisson_bound = special.chdtrc(1, fit(1e-8)[2])  # however alike the donors, counting noise remains
    return effects / np.log(2), np.maximum(p_values, poisson_bound)


def _size_factors(counts: np.ndarray, treated: np.ndarray) -> np.ndarray:
    """Each sample's depth. Neither a few abundant genes nor a few strong changes shift it.

    Sums with abundant genes damped stay unbiased in a tiny sample, where a median of ratios does not. The
    median ratio is taken only between the two sides' totals.
    """
    levels = counts.sum(axis=0)
    sizes = counts @ (1 / (levels + np.quantile(levels, 0.9) + 1)) + 1e-9
    sides = [(counts[side].sum(axis=0), sizes[side].sum()) for side in (treated, ~treated)]
    expected = levels * min(size for _, size in sides) / sizes.sum()
    reliable = expected >= _WELL_COUNTED
    if reliable.sum() >= 5:
        first, second = (np.log((total[reliable] + 0.5) / size) for total, size in sides)
        weights = np.minimum(expected[reliable], 1000)
        sizes[treated] *= np.exp(np.quantile(first - second, 0.5, weights=weights, method="inverted_cdf"))
    return sizes


def _regress(
    counts: np.ndarray, sizes: np.ndarray, blocks: np.ndarray, treated: np.ndarray, dispersion: float
) -> tuple[np.ndarray, np.ndarray]:
    """Means and effects of log mean = log size + block + effect × treated, by Fisher scoring."""
    levels, effects = np.log(blocks @ counts / (blocks @ sizes)), np.zeros(counts.shape[1])
    treated_blocks = blocks * treated
    for _ in range(30):
        means = sizes * np.exp(blocks.T @ levels + treated[:, None] * effects)
        scores, weights = (counts - means) / (1 + dispersion * means), means / (1 + dispersion * means)
        # Blocks share no sample, so their levels are eliminated one by one.
        block_weights, block_scores = blocks @ weights, blocks @ scores
        treated_weights = treated_blocks @ weights
        shares = treated_weights / block_weights
        information = (treated_weights * (1 - shares)).sum(axis=0) + 1e-12
        step = np.clip((treated @ scores - (shares * block_scores).sum(axis=0)) / information, -1, 1)
        level_steps = np.clip(block_scores / block_weights - shares * step, -1, 1)
        if max(np.abs(step).max(), np.abs(level_steps).max()) < 1e-3:
            break
        levels, effects = levels + level_steps, effects + step
    return means, effects


def _common_dispersion(
    counts: np.ndarray, sizes: np.ndarray, blocks: np.ndarray, treated: np.ndarray
) -> float:
    """The dispersion at which the median well-counted gene has the Pearson statistic that is expected."""
    best = np.argsort(-counts.sum(axis=0), kind="stable")[: max(counts.shape[1] // 4, _TREND_GENES)]
    expected = special.chdtri(max(len(counts) - len(blocks) - 1, 1), 0.5)
    options, dispersion = np.geomspace(1e-5, 3, 40), 0.01
    for _ in range(2):
        means = _regress(counts[:, best], sizes[:, best], blocks, treated, dispersion)[0]
        squares = (counts[:, best] - means) ** 2 / means
        pearson = np.array([np.median((squares / (1 + option * means)).sum(axis=0)) for option in options])
        dispersion = options[np.argmin(np.abs(pearson - expected))]
    return dispersion


def _deviance(counts: np.ndarray, means: np.ndarray, dispersion: float) -> np.ndarray:
    excess = np.log1p(dispersion * (counts - means) / (1 + dispersion * means))
    return 2 * (counts * np.log(counts / means) - (counts + 1 / dispersion) * excess).sum(axis=0)


def _moderate(variances: np.ndarray, df: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Variances shrunk towards those of genes of similar level, and their degrees of freedom (Smyth 2004).

    A gene that varies far more than its like, as one on a sex chromosome does, keeps its own variance.
    """
    variances = np.maximum(variances, 1e-4 * np.median(variances) + 1e-12)
    if len(variances) < _TREND_GENES:
        return variances, df
    logs = np.log(variances) - special.digamma(df / 2) + np.log(df / 2)
    design = np.vander(levels - levels.mean(), 3)
    trend = design @ np.linalg.lstsq(design, logs)[0]
    excess = ((logs - trend) ** 2).sum() / (len(logs) - 3) - special.polygamma(1, df / 2).mean()
    options = np.geomspace(0.1, 30, 200)
    prior_df = options[np.argmin(np.abs(special.polygamma(1, options / 2) - excess))]
    prior = np.exp(trend + special.digamma(prior_df / 2) - np.log(prior_df / 2))
    weights = np.where(special.fdtrc(df, prior_df, variances / prior) < 0.01, 0, prior_df)
    return (weights * prior + df * variances) / (weights + df), weights + df


def share_test(spots: np.ndarray, treated: np.ndarray, paired: bool) -> tuple[np.ndarray, np.ndarray]:
    """Each group's log2 ratio of mean shares and p-value, from samples × groups numbers of spots.

    A t-test of logit shares, as in propeller (Phipson et al. 2022). Without replicates, p is NaN.
    """
    totals = spots.sum(axis=1, keepdims=True)
    half_spot = 0.5 / totals.min()  # one offset for all, so that a sample's size does not move its logit
    shares = (spots / totals + half_spot) / (1 + 2 * half_spot)
    changes = np.log2(shares[treated].mean(axis=0) / shares[~treated].mean(axis=0))
    n, m = treated.sum(), (~treated).sum()
    if min(n, m) < 2:
        return changes, np.full(len(changes), np.nan)

    first, second = special.logit(shares[treated]), special.logit(shares[~treated])
    if paired:
        df, variances = n - 1, (first - second).var(axis=0, ddof=1) / n
    else:
        df = n + m - 2
        variances = (n * first.var(axis=0) + m * second.var(axis=0)) / df * (1 / n + 1 / m)
    differences = np.abs(first.mean(axis=0) - second.mean(axis=0))
    p_values = 2 * special.stdtr(df, -differences / np.sqrt(variances + 1e-12))

    # However alike the donors happen to be, binomial noise remains.
    overall = shares.mean(axis=0)
    noise = (np.where(treated, 1 / n**2, 1 / m**2) @ (1 / totals)) / (overall * (1 - overall))
    return changes, np.maximum(p_values, 2 * special.ndtr(-differences / np.sqrt(noise)))
