"""The centre of several slices (Zeira et al. 2022): alternate transport plans and a factorisation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import log_normalize, mix_rows, row_sums, scale_rows
from stkit._core.threads import spread
from stkit.registration.frame import Framed, Slice
from stkit.registration.pair import CostName, overlay
from stkit.registration.transform import Transform
from stkit.transport import fgw, nmf
from stkit.transport.costs import Cost, Fitted
from stkit.transport.nmf import Factors
from stkit.transport.problem import Problem

_TOLERANCE = 1e-3
_POOLS = 300
_FIRST_SWEEPS, _LATER_SWEEPS = 18, 8
_LEAST_RELIABILITY = 0.5


@dataclass(frozen=True)
class CenterSettings:
    """The options of `stkit.tl.center` that the solver needs, checked."""

    rank: int
    cost: CostName
    alpha: float
    overlap: float | None  # None: estimate it
    smoothing: float
    max_rounds: int
    rng: int


@dataclass(frozen=True)
class Centre:
    """A fitted centre, in the row orders of the slices as they were given."""

    factors: Factors
    plans: list[sparse.csr_matrix]  # from the template to each slice
    shares: np.ndarray  # each slice's weight
    objectives: list[float]  # one for each round
    converged: bool


class Merger:
    """Merges slices on the first one's spots. It works in frames and row orders of its own.

    `moves` take each slice into the first one's frame. Without `shares`, slices are weighted by `reliability`.
    """

    def __init__(
        self, slices: list[Slice], moves: list[Transform], shares: np.ndarray | None, settings: CenterSettings
    ) -> None:
        self.settings, self._kl, is_counts = settings, settings.cost == "kl", slices[0].is_counts
        self._framed = spread(Framed.of, slices)
        self._template = template = self._framed[0]
        self._counts = [side.values for side in self._framed]
        self._values = spread(log_normalize, self._counts) if is_counts and not self._kl else self._counts
        self._stacked = sparse.vstack(self._values, "csr")
        poses = [template.frame @ moves[q] @ side.frame.inverse() for q, side in enumerate(self._framed)]
        self._xy = [pose.apply(side.xy) for pose, side in zip(poses, self._framed, strict=True)]

        def first_plan(q: int) -> sparse.csr_matrix:
            if settings.overlap:
                return fgw.solve(replace(self._problem(q, np.zeros((1, 1))), alpha=1), max_rounds=1).plan
            return overlay(template, self._framed[q], poses[q])

        others = range(1, len(slices))
        self._plans = [sparse.diags(template.weights, format="csr"), *spread(first_plan, others)]
        if shares is None:
            shares = np.r_[
                1, spread(lambda q: reliability(template.values, self._counts[q], self._plans[q]), others)
            ]
        self.shares = shares / shares.sum()
        around, alone = points.kernel(template.xy, template.xy, np.inf, 7), sparse.eye(len(template.xy))
        self._blend = (alone + settings.smoothing * (around - alone)).astype(np.float32)
        self._factors = self._first_factors()
        self.objectives: list[float] = []

    def run(self) -> Centre:
        """Alternate the two steps until the objective settles."""
        converged = False
        for number in range(self.settings.max_rounds):
            self.transport()
            sweeps = _LATER_SWEEPS if number else _FIRST_SWEEPS
            self._factors = self._factorise(self._mean(), self._factors, sweeps)
            change = np.ptp(self.objectives[-2:])
            if converged := bool(number and change < _TOLERANCE * max(1, self.objectives[-1])):
                break
        factors = replace(self._factors, weights=self._factors.weights[np.argsort(self._template.rows)])
        return Centre(factors, self.plans(), self.shares, self.objectives, converged)

    def transport(self) -> None:
        """With WH fixed, improve each plan from its last value, and record the objective."""
        # As in the paper, the first plans answer to the template's own expression.
        factors = self._factors if self.objectives else self._factorise(self._values[0], self._factors, 5)
        profiles = Fitted(factors, self._kl)

        def improve(q: int) -> float:
            problem, plan = self._problem(q, profiles.cost(self._values[q])), self._plans[q]
            if q and self.settings.overlap:
                self._plans[q] = fgw.solve(problem, None, plan, max_rounds=10).plan
            elif q and plan.nnz:
                self._plans[q] = fgw.solve_within(problem, plan, start=None, max_rounds=1).plan
            return problem.objective(self._plans[q]) if plan.nnz else 0.0

        self.objectives.append(float(self.shares @ spread(improve, range(len(self._plans)))))

    def plans(self) -> list[sparse.csr_matrix]:
        """From the template to each slice, in their row orders."""
        back = [np.argsort(side.rows) for side in self._framed]
        return [plan[back[0]][:, columns] for plan, columns in zip(self._plans, back, strict=True)]

    def _problem(self, q: int, cost: Cost | np.ndarray) -> Problem:
        weights = self._template.weights, self._framed[q].weights
        return Problem(
            self._template.xy, self._xy[q], cost, *weights, self.settings.alpha, self.settings.overlap or 1.0
        )

    def _mean(self) -> sparse.csr_matrix:
        return mix_rows(mixing(self._plans, self.shares), self._stacked)

    def _factorise(self, target: sparse.csr_matrix, start: Factors, sweeps: int) -> Factors:
        return nmf.factorise(
            target, start, self._template.weights, kl=self._kl, sweeps=sweeps, blend=self._blend
        )

    def _first_factors(self) -> Factors:
        """Factorise pools of neighbouring spots: that is cheap, and finds what varies in space."""
        template, rank = self._template, self.settings.rank
        labels = points.group(template.xy, max(min(_POOLS, len(template.xy) // 4), 3 * rank))
        pooling = points.averager(labels, template.weights)
        pools = mix_rows(pooling @ mixing(self._plans, self.shares), self._stacked)
        start = Factors.random(pools, rank, np.random.default_rng(self.settings.rng))
        sizes = np.bincount(labels, template.weights)
        coarse = nmf.factorise(pools, start, sizes, kl=self._kl, sweeps=max(len(sizes) // 3, 30))
        return replace(coarse, weights=coarse.weights[labels] + 0.05 * coarse.weights.mean())


def mixing(plans: Sequence[sparse.csr_matrix], shares: np.ndarray) -> sparse.csr_matrix:
    """Template spots × the spots of all slices: the weights, by plan mass and slice share, of each spot's mean."""
    mass = sparse.hstack([plan * share for plan, share in zip(plans, shares, strict=True)], "csr")
    mass.eliminate_zeros()
    return scale_rows(mass, 1 / np.maximum(row_sums(mass), 1e-300))


def reliability(a: sparse.csr_matrix, b: sparse.csr_matrix, plan: sparse.csr_matrix) -> float:
    """How much a count of `b` says about the spot of `a` that it matches: 1 if they differ only by chance.

    Of the error in reading `b` for `a`, this is the share that is counting noise and not a change of tissue.
    """
    if not plan.nnz:
        return _LEAST_RELIABILITY
    entries, count = plan.tocoo(), min(2 * plan.shape[0], 2000)
    picked = np.searchsorted(np.cumsum(entries.data), (np.arange(count) + 0.5) * (plan.sum() / count))
    x, y = a[entries.row[picked]], b[entries.col[picked]]
    genes = np.argsort(-np.ravel(x.sum(axis=0) + y.sum(axis=0)), kind="stable")[:200]
    x, y = (side[:, genes].toarray().astype(float) for side in (x, y))
    if (x % 1).any() or (y % 1).any() or not (x.any() and y.any()):
        return 1.0
    # Depth and each slice's gene efficiencies say how two spots of one tissue would split their counts.
    expected_x, expected_y = (np.outer(side.sum(axis=1), side.sum(axis=0) / side.sum()) for side in (x, y))
    split = expected_x / (expected_x + expected_y + 1e-30)
    chance, seen = ((x + y) * split * (1 - split)).sum(axis=0), ((x - (x + y) * split) ** 2).sum(axis=0)
    change = max(np.mean((seen + 1) / (chance + 1)) - 1, 0)
    noise = x.sum() / (x.sum() + y.sum())  # the part of chance that comes from b
    return float(max(noise / (noise + change), _LEAST_RELIABILITY))
