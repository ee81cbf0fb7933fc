"""A fused Gromov–Wasserstein problem (Zeira et al. 2022).

F(π) = (1 − α) Σ c_ij π_ij + α Σ (d_ik − d′_jl)² π_ij π_kl, over plans π ≥ 0 of a given total mass whose row and
column sums do not exceed the spots' weights.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit.transport import geometry
from stkit.transport.costs import Cost

SMALL = 500_000  # pairs of spots, up to which every pair is offered


@dataclass(frozen=True)
class Problem:
    """Positions in one unit, a cost, and the most that each spot may send or take."""

    a: np.ndarray
    b: np.ndarray
    cost: Cost | np.ndarray
    supply: np.ndarray
    demand: np.ndarray
    alpha: float
    mass: float
    known_local: bool = False
    spots: tuple[np.ndarray, np.ndarray] | None = None  # the cost's rows and columns, if not all

    @property
    def is_small(self) -> bool:
        return len(self.a) * len(self.b) <= SMALL

    @property
    def is_partial(self) -> bool:
        return max(self.supply.sum(), self.demand.sum()) > self.mass * (1 + 1e-9)

    def cost_on(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if isinstance(self.cost, np.ndarray):
            return np.broadcast_to(self.cost, (len(self.a), len(self.b)))[rows, columns]
        return self.cost.on(*self._in_cost(rows, columns))

    def cost_block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if not isinstance(self.cost, np.ndarray):
            return self.cost.block(*self._in_cost(rows, columns))
        is_whole = self.cost.shape == (len(rows), len(columns))
        return self.cost if is_whole else self.cost_on(*np.ix_(rows, columns))

    def _in_cost(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (rows, columns) if self.spots is None else (self.spots[0][rows], self.spots[1][columns])

    @cached_property
    def is_local(self) -> bool:
        """Whether geometry outweighs expression beyond a few neighbours, so that far pairs need no pricing."""
        if self.is_small or self.known_local:
            return not self.is_small
        sample = self.cost_block(*(np.linspace(0, len(xy) - 1, 48).astype(int) for xy in (self.a, self.b)))
        contrast = (sample - sample.mean(axis=0) - sample.mean(axis=1, keepdims=True)).std()
        return bool((1 - self.alpha) * contrast <= 8 * self.alpha * points.pitch(self.a) ** 2)

    def objective(self, plan: sparse.csr_matrix) -> float:
        """F at a plan."""
        entries = plan.tocoo()
        expression = entries.data @ self.cost_on(entries.row, entries.col.astype(np.intp))
        return float((1 - self.alpha) * expression + self.alpha * geometry.distortion(plan, self.a, self.b))

    def coarse(self, labels_a: np.ndarray, labels_b: np.ndarray, *, expression: bool) -> "Problem":
        """The problem between groups of spots."""
        mean_a, mean_b = points.averager(labels_a, self.supply), points.averager(labels_b, self.demand)
        if not expression:
            cost = np.zeros((1, 1))
        elif isinstance(self.cost, np.ndarray):
            cost = mean_a @ self.cost @ mean_b.T
        else:
            cost = self.cost.pooled(mean_a, mean_b)
        supply, demand = np.bincount(labels_a, self.supply), np.bincount(labels_b, self.demand)
        alpha = self.alpha if expression else 1
        return Problem(mean_a @ self.a, mean_b @ self.b, cost, supply, demand, alpha, self.mass)
