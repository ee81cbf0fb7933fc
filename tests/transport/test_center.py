import numpy as np
import pytest
from scipy import sparse, special
from scipy.spatial.distance import cdist

from stkit.transport.center import reliability
from stkit.transport.costs import from_factors
from stkit.transport.nmf import Factors


@pytest.mark.parametrize("kl", [True, False])
def test_cost_runs_from_the_observed_spot_to_the_factorisation(kl):
    rng = np.random.default_rng(0)
    factors = Factors(rng.gamma(1, 9, (7, 3)).astype("f4"), rng.dirichlet(np.ones(30), 3).T.astype("f4"))
    observed, fitted = rng.poisson(0.8, (11, 30)), factors.weights @ factors.loadings.T
    observed[0] = 0
    u, v = ((side + 0.01) / (side + 0.01).sum(axis=1, keepdims=True) for side in (observed, fitted))
    expected = (
        special.rel_entr(u[None], v[:, None]).sum(axis=2) if kl else cdist(fitted, observed, "sqeuclidean")
    )
    cost = from_factors(factors, kl=kl)(sparse.csr_matrix(observed, dtype="f4"))
    np.testing.assert_allclose(cost.block(np.arange(7), np.arange(11)), expected, rtol=1e-4)
    np.testing.assert_allclose(cost.on(*np.indices((7, 11)).reshape(2, -1)), expected.ravel(), rtol=1e-4)


def test_reliability_ignores_depth_and_batch_but_not_a_change_of_tissue():
    rng = np.random.default_rng(0)
    rates, plan = rng.gamma(2, 2, (800, 60)), sparse.eye(800, format="csr")
    first, batched, changed = (
        sparse.csr_matrix(rng.poisson(own), dtype="f4")
        for own in (rates, rates * rng.uniform(0.2, 2, (800, 1)) * rng.uniform(0.5, 2, 60), rates[::-1])
    )
    assert reliability(first, batched, plan) > 0.93
    assert reliability(first, changed, plan) == 0.5
