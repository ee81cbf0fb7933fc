"""A test for a smooth trend, in the presence of smooth spatial patterns that have nothing to do with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import null_space
from scipy.spatial.distance import cdist

from stkit._core.progress import progress
from stkit._core.threads import one_blas_thread, spread

_LENGTHS = (0.1, 0.2, 0.4, 0.8, 1.6)  # of a pattern, in the units of a block's positions
# Of a pattern's variance to the noise's. None is near zero, as a pattern too weak to see can fake a trend.
_RATIOS = np.geomspace(0.5, 1e4, 10)

Kernel = Callable[[np.ndarray], np.ndarray]


class Block(NamedTuple):
    """Observations that share a baseline and a spatial pattern, such as the tiles of one slice."""

    rates: np.ndarray  # observations × genes
    weights: np.ndarray  # inverse to the variance of the noise
    basis: np.ndarray  # observations × the curves that a trend is made of
    positions: np.ndarray
    measured: np.ndarray  # of each gene
    siblings: int  # how many blocks may show the same pattern, this one included


def _matern(distances: np.ndarray) -> np.ndarray:
    return (1 + np.sqrt(3) * distances) * np.exp(-np.sqrt(3) * distances)


def _gaussian(distances: np.ndarray) -> np.ndarray:
    return np.exp(-(distances**2) / 2)


@one_blas_thread
def trend_test(blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's F statistic and p-value for rate = baseline + trend + pattern + noise, against no trend.

    The pattern is a Gaussian process, rough or smooth, and a trend must stand out against both. Siblings
    are taken as copies of each other, which is the worst case.
    """
    statistics, p_values = zip(*spread(partial(_test, blocks), [_matern, _gaussian]), strict=True)
    return np.min(statistics, axis=0), np.max(p_values, axis=0)


def _test(blocks: Sequence[Block], kernel: Kernel) -> tuple[np.ndarray, np.ndarray]:
    """Wald tests for each length and variance that the pattern may have, averaged by their REML."""
    block = np.repeat(np.arange(len(blocks)), [len(each.rates) - 1 for each in blocks])
    siblings = np.array([each.siblings for each in blocks])[block]
    panels, panel = np.unique([each.measured for each in blocks], axis=1, return_inverse=True)
    used, panel = panels[block].T.astype(float), panel.ravel()  # panels × contrasts
    n = used.sum(axis=1)[panel]

    def wald(scores: np.ndarray, basis: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each gene's s'A⁻¹s for its scores s and A = basis' diag(weights) basis; A's rank and log determinant."""
        strengths, axes = np.linalg.eigh(np.tensordot(used * weights, basis[:, :, None] * basis[:, None], 1))
        present = strengths > 1e-9 * strengths[:, -1:] + 1e-20
        inverses = (axes / np.where(present, strengths, np.inf)[:, None]) @ axes.mT
        squares = np.einsum("jg,gjk,kg->g", scores, inverses[panel], scores)
        return squares, present.sum(axis=1)[panel], np.log(np.where(present, strengths, 1)).sum(axis=1)[panel]

    fits = []
    for length in progress("Trends", _LENGTHS):
        parts = zip(*(_decorrelate(each, kernel, length) for each in blocks), strict=True)
        spectrum, basis, rates = (np.concatenate(part) for part in parts)
        variances = 1 + _RATIOS[:, None] * spectrum
        # Weights fitted to each gene would lean on the kernel's finest detail, so the test uses fixed ones.
        working = 1 / (1 + spectrum) / siblings
        working_scores = (basis.T * working) @ rates
        all_scores = np.tensordot(basis.T / variances[:, None], rates, 1)
        totals = (1 / variances) @ rates**2 + 1e-30
        for variance, scores, total in zip(variances, all_scores, totals, strict=True):
            explained, rank, log_information = wald(scores, basis, 1 / variance)
            df = np.where(n > rank, n - rank, np.nan)
            noise = np.maximum(total - explained, 1e-12 * total) / df
            squares = wald(working_scores, basis, working**2 * variance * siblings)[0]
            statistic = squares / rank.clip(1) / noise
            deviance = (used @ np.log(variance))[panel] + log_information + df * np.log(noise)
            fits.append((deviance, statistic, special.fdtrc(rank, df, statistic)))

    deviances, statistics, p_values = np.swapaxes(fits, 0, 1)
    posterior = special.softmax(-deviances / 2, axis=0)
    return (posterior * statistics).sum(axis=0), (posterior * p_values).sum(axis=0).clip(max=1)


def _decorrelate(block: Block, kernel: Kernel, length: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Contrasts free of the baseline, with independent unit noise and independent patterns.

    Returns the pattern's variance in each contrast, and the basis and the rates as those contrasts.
    """
    correlations = kernel(cdist(block.positions, block.positions) / length)
    root = np.sqrt(block.weights)
    contrasts = null_space(root[None]).T * root
    spectrum, axes = np.linalg.eigh(contrasts @ correlations @ contrasts.T)
    contrasts = axes.T @ contrasts
    return spectrum.clip(0), contrasts @ block.basis, contrasts @ block.rates * block.measured
