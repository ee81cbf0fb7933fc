"""The centre of several slices (Zeira et al. 2022): alternate transport plans and a factorisation."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import log_normalize, row_sums, scale_rows
from stkit._core.threads import blocks, spread
from stkit.registration.features import joint_features
from stkit.registration.frame import Framed, Slice
from stkit.registration.overlap import Context, soft_plan
from stkit.registration.pair import CostName
from stkit.registration.register import smoothing
from stkit.registration.transform import Transform
from stkit.transport import fgw, nmf
from stkit.transport.costs import PSEUDOCOUNT, Cost
from stkit.transport.nmf import Factors
from stkit.transport.problem import Problem

_TOLERANCE = 1e-3
_POOLS = 300
_FIRST_SWEEPS, _LATER_SWEEPS = 18, 8
_LEAST_TRUST = 0.5


@dataclass(frozen=True)
class Settings:
    """The options of `stkit.tl.center` that the solver needs, checked."""

    rank: int
    cost: CostName
    alpha: float
    overlap: float | None  # None: estimate it
    smoothing: float
    max_rounds: int
    rng: int


class Merger:
    """Merges slices on the first one's spots. It works in frames and row orders of its own.

    `moves` take each slice into the first one's frame. Without `shares`, each slice is weighted by `_trust`.
    """

    def __init__(
        self, slices: list[Slice], moves: list[Transform], shares: np.ndarray | None, settings: Settings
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
            return _overlay(template, self._framed[q], poses[q], is_counts)

        others = range(1, len(slices))
        self._plans = [sparse.diags(template.weights, format="csr"), *spread(first_plan, others)]
        if shares is None:
            shares = np.r_[
                1, spread(lambda q: _trust(template.values, self._counts[q], self._plans[q]), others)
            ]
        self.shares = shares / shares.sum()
        around, alone = points.kernel(template.xy, template.xy, np.inf, 7), sparse.eye(len(template.xy))
        self._blend = (alone + settings.smoothing * (around - alone)).astype(np.float32)
        self._factors = self._first_factors()
        self.objectives: list[float] = []

    def run(self) -> bool:
        """Alternate the two steps. Returns whether the objective settled."""
        for number in range(self.settings.max_rounds):
            self.transport()
            sweeps = _LATER_SWEEPS if number else _FIRST_SWEEPS
            self._factors = self._factorise(self._mean(self._stacked), self._factors, sweeps)
            if number and np.ptp(self.objectives[-2:]) < _TOLERANCE * max(1, self.objectives[-1]):
                return True
        return False

    def transport(self) -> None:
        """With WH fixed, improve each plan from its last value, and record the objective."""
        # As in the paper, the first plans answer to the template's own expression.
        factors = self._factors if self.objectives else self._factorise(self._values[0], self._factors, 5)
        profiles = _Profiles(factors, self._kl)

        def improve(q: int) -> float:
            problem, plan = self._problem(q, profiles.cost(self._values[q])), self._plans[q]
            if q and self.settings.overlap:
                self._plans[q] = fgw.solve(problem, None, plan, max_rounds=10).plan
            elif q and plan.nnz:
                self._plans[q] = fgw.solve_within(problem, plan, start=None, max_rounds=1).plan
            return problem.objective(self._plans[q]) if plan.nnz else 0.0

        self.objectives.append(float(self.shares @ spread(improve, range(len(self._plans)))))

    def average(self) -> sparse.csr_matrix:
        """The full-rank centre, in the template's row order."""
        back = sparse.eye(len(self._template.xy), format="csr")[np.argsort(self._template.rows)]
        counts = self._stacked if self._values is self._counts else sparse.vstack(self._counts, "csr")
        return self._mean(counts, back).tocsc().tocsr()  # sorts the indices in linear time

    def factors(self) -> Factors:
        """W, in the template's row order, and H."""
        return replace(self._factors, weights=self._factors.weights[np.argsort(self._template.rows)])

    def plans(self) -> list[sparse.csr_matrix]:
        """From the template to each slice, in their row orders."""
        back = [np.argsort(side.rows) for side in self._framed]
        return [plan[back[0]][:, columns] for plan, columns in zip(self._plans, back, strict=True)]

    def _problem(self, q: int, cost: Cost | np.ndarray) -> Problem:
        weights = self._template.weights, self._framed[q].weights
        return Problem(
            self._template.xy, self._xy[q], cost, *weights, self.settings.alpha, self.settings.overlap or 1.0
        )

    def _mean(
        self, stacked: sparse.csr_matrix, pooling: sparse.csr_matrix | None = None
    ) -> sparse.csr_matrix:
        """Each spot's mean of what reaches it, by plan mass and slice share. `pooling` then mixes spots."""
        reach = sparse.hstack(
            [plan * share for plan, share in zip(self._plans, self.shares, strict=True)], "csr"
        )
        reach.eliminate_zeros()
        reach = scale_rows(reach, 1 / np.maximum(row_sums(reach), 1e-300))
        reach = (reach if pooling is None else pooling @ reach).astype(np.float32)
        return sparse.vstack(
            spread(lambda part: reach[part] @ stacked, blocks(reach.shape[0], reach.shape[0] // 4 + 1)), "csr"
        )

    def _factorise(self, target: sparse.csr_matrix, start: Factors, sweeps: int) -> Factors:
        return nmf.factorise(
            target, start, self._template.weights, kl=self._kl, sweeps=sweeps, blend=self._blend
        )

    def _first_factors(self) -> Factors:
        """Factorise pools of neighbouring spots: that is cheap, and finds what varies in space."""
        template, rank = self._template, self.settings.rank
        labels = points.group(template.xy, max(min(_POOLS, len(template.xy) // 4), 3 * rank))
        pools = self._mean(self._stacked, points.averager(labels, template.weights))
        start = Factors.random(pools, rank, np.random.default_rng(self.settings.rng))
        sizes = np.bincount(labels, template.weights)
        coarse = nmf.factorise(pools, start, sizes, kl=self._kl, sweeps=max(len(sizes) // 3, 30))
        return replace(coarse, weights=coarse.weights[labels] + 0.05 * coarse.weights.mean())


def _overlay(a: Framed, b: Framed, pose: Transform, is_counts: bool) -> sparse.csr_matrix:
    """A blurred plan between the spots that have a counterpart once `pose` lays `b` on `a`."""
    sites = [side.reduced() for side in joint_features((a.xy, b.xy), (a.values, b.values), counts=is_counts)]
    width = smoothing(sites[0], sites[1], pose.scale, points.is_grid(a.xy) and points.is_grid(b.xy))
    context = Context.of(sites, (a.xy, b.xy), pose, width)
    return soft_plan(a.xy, pose.apply(b.xy), (a.weights, b.weights), context)


def _trust(a: sparse.csr_matrix, b: sparse.csr_matrix, plan: sparse.csr_matrix) -> float:
    """How much a count of `b` says about the spot of `a` that it matches: 1 if they differ only by chance.

    Of the error in reading `b` for `a`, this is the share that is counting noise and not a change of tissue.
    """
    if not plan.nnz:
        return _LEAST_TRUST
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
    return float(max(noise / (noise + change), _LEAST_TRUST))


class _Profiles:
    """Rows of WH, or for KL of log(WH + pseudocount), made only when a solver indexes them."""

    def __init__(self, factors: Factors, kl: bool) -> None:
        self.weights, self.loadings, self.kl = factors.weights, np.ascontiguousarray(factors.loadings.T), kl
        parts = blocks(len(self.weights), 2**18 // len(factors.loadings) + 1)
        self.sums = np.concatenate(spread(lambda part: self[part].sum(axis=1), parts)) if kl else None

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        block = self.weights[rows] @ self.loadings
        if self.kl:
            block += np.float32(PSEUDOCOUNT)
            np.log(block, out=block)
        return block

    def cost(self, values: sparse.csr_matrix) -> Cost:
        """KL from each observed spot to each row of WH, or their squared distance."""
        if self.sums is None:
            lengths = (self.weights @ (self.loadings @ self.loadings.T) * self.weights).sum(axis=1)
            thin = 2 * (values @ self.loadings.T)
            nothing = sparse.csr_matrix((values.shape[0], 1), dtype=np.float32)
            return Cost(
                lengths,
                row_sums(values, values.data**2),
                np.zeros((len(lengths), 1)),
                nothing,
                self.weights,
                thin,
            )
        floor = PSEUDOCOUNT * values.shape[1]
        totals = row_sums(values) + floor
        padded = values.data + np.float32(PSEUDOCOUNT)
        own = row_sums(values, padded * np.log(padded)) + (
            floor - PSEUDOCOUNT * np.diff(values.indptr)
        ) * np.log(PSEUDOCOUNT)
        row = np.log(self.weights.sum(axis=1, dtype=float) + floor)
        column = own / totals - np.log(totals)
        return Cost(
            row,
            column,
            self,
            scale_rows(values, 1 / totals),
            self.sums[:, None],
            PSEUDOCOUNT / totals[:, None],
        )
