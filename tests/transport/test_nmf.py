import numpy as np
import pytest
from scipy import sparse, special
from sklearn.decomposition import NMF

from stkit.transport.nmf import Factors, factorise


def counts(seed, rank=4):
    rng = np.random.default_rng(seed)
    return sparse.csr_matrix(
        rng.poisson(rng.gamma(0.5, 2, (90, rank)) @ rng.gamma(0.5, 1, (rank, 40))), dtype=np.float32
    )


def fit(values, rank, weights=None, **options):
    start = Factors.random(values, rank, np.random.default_rng(0))
    return factorise(values, start, np.ones(values.shape[0]) if weights is None else weights, **options)


def loss(values, fitted, kl):
    return (
        special.kl_div(values.toarray(), fitted + 1e-12) if kl else (values.toarray() - fitted) ** 2
    ).sum()


@pytest.mark.parametrize("kl", [True, False])
@pytest.mark.parametrize("rank", [1, 4, 16, 19])
def test_fits_as_well_as_scikit_learn(kl, rank):
    values = counts(rank)
    ours = fit(values, rank, kl=kl, sweeps=500)
    oracle = NMF(
        rank, solver="mu", beta_loss=1 if kl else 2, max_iter=5000, tol=1e-4, init="random", random_state=0
    )
    theirs = oracle.fit_transform(values.toarray()) @ oracle.components_
    assert loss(values, ours.weights @ ours.loadings.T, kl) <= 1.05 * loss(values, theirs, kl)
    assert min(ours.weights.min(), ours.loadings.min()) >= 0
    np.testing.assert_allclose(ours.loadings.sum(axis=0), 1, rtol=1e-4)


@pytest.mark.parametrize("kl", [True, False])
def test_a_weight_of_three_equals_three_copies_of_the_spot(kl):
    values, times = counts(0), np.tile([1, 3], 45)
    rows = np.repeat(np.arange(90), times)
    start = Factors.random(values, 3, np.random.default_rng(0))
    weighted = factorise(values, start, times, kl=kl, sweeps=10)
    copied = factorise(
        values[rows], Factors(start.weights[rows], start.loadings), np.ones(len(rows)), kl=kl, sweeps=10
    )
    np.testing.assert_allclose(weighted.loadings, copied.loadings, atol=1e-4)


@pytest.mark.parametrize("kl", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_empty_spots_empty_genes_and_a_huge_count_stay_finite(kl, seed):
    values = counts(seed).toarray()
    values[:5], values[:, :5], values[9, 9] = 0, 0, 1e6
    found = fit(sparse.csr_matrix(values), 15, kl=kl, sweeps=100, blend=sparse.eye(90, dtype=np.float32))
    fitted = found.weights @ found.loadings.T
    assert np.isfinite(fitted).all()
    assert fitted[:5].max() < 1e-3
    assert fitted[9, 9] == pytest.approx(1e6, rel=0.01)
