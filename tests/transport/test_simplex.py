import numpy as np
import ot
import pytest

from stkit import SolverError
from stkit.transport import simplex


@pytest.mark.parametrize("seed", range(30))
def test_optimum_equals_pot_from_any_guess(seed):
    random = np.random.default_rng(seed)
    n, m = random.integers(1, 40, 2) if seed % 3 else (25, 25)
    costs = random.integers(-2, 3, (n, m)).astype(float) if seed % 2 else random.random((n, m))
    supply = random.dirichlet(np.ones(n)) if seed % 5 == 0 else ot.unif(n)
    guess = random.random(n * m) < random.choice([0, 0.03, 0.3])
    flows, _ = simplex.transport(*np.indices((n, m)).reshape(2, -1), costs.ravel(), supply, ot.unif(m), guess)
    plan = flows.reshape(n, m)
    np.testing.assert_allclose(plan.sum(axis=1), supply, atol=1e-12)
    np.testing.assert_allclose(plan.sum(axis=0), 1 / m, atol=1e-12)
    assert (plan * costs).sum() == pytest.approx(ot.emd2(supply, ot.unif(m), costs + 2) - 2, abs=1e-8)


def solve(rows, columns, costs):
    halves = np.full(2, 0.5)
    return simplex.transport(
        *map(np.array, (rows, columns, costs)), halves, halves, np.zeros(len(rows), bool)
    )


def test_infeasible_support_raises():
    with pytest.raises(SolverError, match="feasible"):
        solve([0, 1], [0, 0], [1.0, 2.0])


def test_nan_cost_raises():
    with pytest.raises(SolverError, match="not finite"):
        solve([0, 1], [0, 1], [1.0, np.nan])


def test_step_limit_raises(monkeypatch):
    monkeypatch.setattr(simplex, "_PIVOTS_PER_NODE", 0)
    with pytest.raises(SolverError, match="limit"):
        solve([0, 1], [0, 1], [1.0, 2.0])
