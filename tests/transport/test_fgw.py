import numpy as np

from stkit.transport import fgw
from stkit.transport.problem import Problem


def test_a_solve_that_stalls_has_not_converged(monkeypatch):
    random, weights = np.random.default_rng(0), np.full(30, 1 / 30)
    problem = Problem(
        *random.random((2, 30, 2)), random.random((30, 30)), weights, weights, alpha=0.1, mass=1.0
    )
    assert fgw.solve(problem).converged
    rounds = []
    monkeypatch.setattr(fgw, "_round", lambda tiles, plan, profiles: rounds.append(1) or (first, 1.0, 0.5))
    first = fgw.sparse.diags(weights, format="csr")
    assert not fgw.solve(problem).converged
    assert len(rounds) < 10
