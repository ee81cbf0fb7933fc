"""The linearised problem, cut into tiles that are solved exactly on a short list of arcs.

A tile may redistribute only the mass that it holds, so the whole plan stays feasible.
"""

from functools import cached_property

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.jit import jit
from stkit.transport import geometry
from stkit.transport.problem import SMALL, Problem
from stkit.transport.simplex import transport

_ONE_TILE = 6_000  # spots, up to which a round is one exact solve
_TILE = 1_000
_NEIGHBOURS = 7


def split(problem: Problem, plan: sparse.csr_matrix, number: int) -> list["Tile"]:
    """Tiles for round `number`. Their borders move from round to round."""
    n, m = plan.shape
    if max(n, m) <= _ONE_TILE or problem.is_small:
        return [Tile(problem, np.arange(n), np.arange(m), problem.demand, problem.mass)]
    labels = points.group(problem.a, max(n, m) // _TILE, phase=number * 0.382 % 1, rounds=1)
    members = points.averager(labels).sign()
    shares = members @ plan
    held = np.asarray(shares.sum(axis=1)).ravel()
    if problem.is_partial:
        spare = np.maximum(problem.demand - np.asarray(plan.sum(axis=0)).ravel(), 0)
        homes = points.nearest(points.averager(labels) @ problem.a, problem.b)[1][:, 0]
        shares += sparse.csr_matrix((spare, (homes, np.arange(m))), shares.shape)
    shares.sort_indices()
    return [
        Tile(problem, rows.indices.astype(np.intp), share.indices.astype(np.intp), share.data, mass)
        for rows, share, mass in zip(members, shares, held, strict=True)
        if mass > 0
    ]


class Tile:
    """Some rows, and the columns' mass that is theirs. Arcs are flat indices into its rows × columns."""

    def __init__(
        self, problem: Problem, rows: np.ndarray, columns: np.ndarray, demand: np.ndarray, mass: float
    ) -> None:
        self.problem, self.rows, self.columns, self.mass = problem, rows, columns, mass
        self.a, self.b = problem.a[rows], problem.b[columns]
        self.supply, self.demand = problem.supply[rows], demand
        self.shape = len(rows), len(columns)
        self.is_local, self.is_partial = problem.is_local, problem.is_partial
        self._known_arcs, self._known_costs = np.array([-1]), np.zeros(1)

    def improve(
        self, plan: sparse.csr_matrix, profiles: geometry.Profiles
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, float]:
        """The optimum's rows, columns and flows, its cost, and its gain on `plan`."""
        alpha, width = self.problem.alpha, len(self.columns)
        held = plan[self.rows]
        held = sparse.csr_matrix(
            (held.data, np.searchsorted(self.columns, held.indices), held.indptr), self.shape
        )
        old = _flat(held)
        in_a, in_b = profiles(self.a, self.b)
        if self.is_local:
            arcs = self._arcs_near(held)
            distortions = geometry.gaps(in_a, in_b, *np.divmod(arcs, width))
            costs = (1 - alpha) * self._expression(arcs) + alpha * distortions
            before = costs[np.searchsorted(arcs, old)] @ held.data
            arcs, flows, value = self._solve(arcs, costs, old, 1e-4)[:3]
        else:
            costs = self._all_expression + (alpha * geometry.all_gaps(in_a, in_b) if alpha else 0)
            before = costs.ravel()[old] @ held.data
            arcs, flows, value = self._solve_dense(costs, old)
        return self.rows[arcs // width], self.columns[arcs % width], flows, value, before - value

    def _arcs_near(self, held: sparse.csr_matrix) -> np.ndarray:
        """Offer each row its neighbours' partners and its partners' neighbours, so that even a tear can move."""
        near_a, near_b, overlying = self._neighbours
        offered = near_a @ held + held @ near_b + held + overlying
        offered.sort_indices()
        return _flat(offered)

    @cached_property
    def _neighbours(self) -> tuple[sparse.csr_matrix, sparse.csr_matrix, sparse.csr_matrix]:
        near_a, near_b = (points.kernel(side, side, np.inf, _NEIGHBOURS) for side in (self.a, self.b))
        return near_a, near_b, points.kernel(self.b, self.a, np.inf, 4 if self.is_partial else 1)

    def _expression(self, arcs: np.ndarray) -> np.ndarray:
        """Each round asks for nearly the same arcs as the last."""
        found = np.searchsorted(self._known_arcs, arcs).clip(max=len(self._known_arcs) - 1)
        costs, new = self._known_costs[found], self._known_arcs[found] != arcs
        rows, columns = np.divmod(arcs[new], len(self.columns))
        costs[new] = self.problem.cost_on(self.rows[rows], self.columns[columns])
        self._known_arcs, self._known_costs = arcs, costs
        return costs

    @cached_property
    def _all_expression(self) -> np.ndarray:
        return (1 - self.problem.alpha) * self.problem.cost_block(self.rows, self.columns)

    def _solve(
        self, arcs: np.ndarray, costs: np.ndarray, old: np.ndarray, precision: float
    ) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
        """The arcs that carry mass, their flows, the total cost and the columns' prices."""
        supply, demand, (n, m) = self.supply, self.demand, self.shape
        rows, columns = np.divmod(arcs, m)
        guess = np.zeros(len(arcs), dtype=bool)
        guess[np.searchsorted(arcs, old)] = True
        tolerance = precision * float(np.abs(costs[guess]).mean() if len(old) else abs(costs.min())) + 1e-12
        offered = costs
        if self.is_partial:  # one more row and column take what stays unmatched
            rows = np.concatenate([rows, np.arange(n), np.full(m, n)])
            columns = np.concatenate([columns, np.full(n, m), np.arange(m)])
            offered, guess = np.pad(costs, (0, n + m)), np.pad(guess, (0, n + m))
            supply = np.append(self.supply, max(self.demand.sum() - self.mass, 0))
            demand = np.append(self.demand, max(self.supply.sum() - self.mass, 0))
        flows, prices = transport(rows, columns, offered, supply, demand, guess, tolerance)
        used = np.flatnonzero(flows[: len(arcs)])
        return arcs[used], flows[used], float(flows[used] @ costs[used]), prices[:m]

    def _solve_dense(self, costs: np.ndarray, old: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The optimum over all pairs. Large problems add each row's best-priced arcs until none helps."""
        if costs.size <= SMALL:
            return self._solve(np.arange(costs.size), costs.ravel(), old, 1e-7)[:3]
        arcs, prices, value = old, costs.min(axis=0), np.inf
        count = min(16 * max(1, costs.shape[1] // len(costs)), costs.shape[1])
        while True:
            best = _best_priced(costs, prices, count)
            arcs, previous = _merged(arcs, best + costs.shape[1] * np.arange(len(costs))[:, None]), value
            old, flows, value, prices = self._solve(arcs, costs.ravel()[arcs], old, 1e-7)
            if previous - value <= 1e-6 * abs(value):
                return old, flows, value


@jit()
def _best_priced(costs: np.ndarray, prices: np.ndarray, count: int) -> np.ndarray:
    """For each row, the cheapest column after prices in each of `count` interleaved classes."""
    best = np.zeros((len(costs), count), np.intp)
    least = np.empty(count)
    for row in range(len(costs)):
        least[:] = np.inf
        for first in range(0, len(prices), count):
            for offset in range(min(count, len(prices) - first)):
                reduced = costs[row, first + offset] - prices[first + offset]
                if reduced < least[offset]:
                    least[offset], best[row, offset] = reduced, first + offset
    return best


def _merged(arcs: np.ndarray, more: np.ndarray) -> np.ndarray:
    joined = np.sort(np.append(arcs, more))
    return joined[np.diff(joined, prepend=-1) > 0]


def _flat(matrix: sparse.csr_matrix) -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]) * matrix.shape[1], np.diff(matrix.indptr)) + matrix.indices
