"""The centre of several slices (Zeira et al. 2022): alternate transport plans and a factorisation."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from stkit.transport import fgw, nmf, points
from stkit.transport.costs import PSEUDOCOUNT, Cost
from stkit.transport.features import Sites, joint_features
from stkit.transport.frame import Framed
from stkit.transport.nmf import Factors
from stkit.transport.overlap import Context, soft_plan
from stkit.transport.pair import Slice, expression_cost
from stkit.transport.problem import Problem
from stkit.transport.register import smoothing
from stkit.transport.rows import log_normalize, row_sums, scale_rows
from stkit.transport.threads import blocks, spread
from stkit.transport.transform import Transform

_TOLERANCE = 1e-3
Q = dict(pools=400, s0=60, s1=10, s2=5, inner=1, pair=0, trust=0)


@dataclass(frozen=True)
class Settings:
    """The options of `stkit.tl.center` that the solver needs, checked."""

    rank: int
    cost: str
    alpha: float
    overlap: float | None  # None: estimate it
    max_rounds: int
    rng: int


@dataclass(frozen=True)
class Center:
    """The full-rank average and its factors on the template's spots, and plans from those to each slice's."""

    average: sparse.csr_matrix
    factors: Factors
    plans: list[sparse.csr_matrix]
    objectives: list[float]  # one for each round
    converged: bool


def fit(slices: list[Slice], moves: list[Transform], shares: np.ndarray, settings: Settings) -> Center:
    """Merge `slices`, weighted by `shares`, on the first one's spots. `moves` take each into its frame."""
    framed = spread(lambda side: Framed.of(side.xy, side.values, side.weights), slices)
    template, kl = framed[0], settings.cost == "kl"
    counts = [side.values for side in framed]
    values = counts if kl or not slices[0].is_counts else spread(log_normalize, counts)
    poses = [template.frame @ move @ side.frame.inverse() for move, side in zip(moves, framed, strict=True)]
    xy = [pose.apply(side.xy) for pose, side in zip(poses, framed, strict=True)]

    def problem(q: int, cost: Cost | np.ndarray) -> Problem:
        weights = template.weights, framed[q].weights
        return Problem(template.xy, xy[q], cost, *weights, settings.alpha, settings.overlap or 1.0)

    def first_plan(q: int) -> sparse.csr_matrix:
        if not q:
            return sparse.diags(template.weights, format="csr")
        if settings.overlap:
            return fgw.solve(replace(problem(q, np.zeros((1, 1))), alpha=1), max_rounds=1).plan
        soft = _overlay(template, framed[q], poses[q], slices[0].is_counts)
        if not Q["pair"]:
            return soft
        cost = expression_cost(counts[0], counts[q], settings.cost, counts=slices[0].is_counts)
        return fgw.solve_within(replace(problem(q, cost), known_local=True), soft, max_rounds=Q["pair"]).plan

    def improve(q: int, profiles: _Profiles) -> tuple[sparse.csr_matrix, float]:
        plan = plans[q]
        posed = problem(q, profiles.cost(values[q]))
        if q and settings.overlap:
            plan = fgw.solve(posed, None, plan, max_rounds=Q["inner"]).plan
        elif q and plan.nnz:
            plan = fgw.solve_within(
                replace(posed, known_local=settings.alpha >= 0.05), plan, start=None, max_rounds=Q["inner"]
            ).plan
        return plan, posed.objective(plan) if plan.nnz else 0.0

    everyone = range(len(slices))
    plans = spread(first_plan, everyone)
    if Q["trust"]:
        trust = np.array([1.0] + [_trust(counts[0], counts[q], plans[q]) for q in everyone[1:]]); Q["last"] = trust.round(2)
        shares = shares * trust / (shares @ trust)
    factors = _first_factors(average(plans, values, shares), template, settings)
    objectives: list[float] = []
    converged = False
    while len(objectives) < settings.max_rounds and not converged:
        profiles = _Profiles(factors, kl)
        plans, scores = map(
            list, zip(*spread(lambda q, now=profiles: improve(q, now), everyone), strict=True)
        )
        target = average(plans, values, shares)
        factors = nmf.factorise(target, factors, template.weights, kl=kl, sweeps=Q["s2"])
        objectives.append(float(shares @ scores))
        converged = len(objectives) > 1 and abs(objectives[-2] - objectives[-1]) < _TOLERANCE * objectives[-1]

    back = np.argsort(template.rows)
    merged = (target if values is counts else average(plans, counts, shares))[back]
    merged.sort_indices()
    plans = [plan[back][:, np.argsort(side.rows)] for plan, side in zip(plans, framed, strict=True)]
    return Center(merged, replace(factors, weights=factors.weights[back]), plans, objectives, converged)


def average(
    plans: list[sparse.csr_matrix], values: list[sparse.csr_matrix], shares: np.ndarray
) -> sparse.csr_matrix:
    """Each row's mean of the values that reach it, weighted by plan mass and slice share."""
    reach = sparse.hstack([plan * share for plan, share in zip(plans, shares, strict=True)], format="csr")
    reach.eliminate_zeros()
    reach = scale_rows(reach, 1 / np.maximum(row_sums(reach), 1e-300)).astype(np.float32)
    return reach @ sparse.vstack(values, format="csr")


def _overlay(a: Framed, b: Framed, pose: Transform, is_counts: bool) -> sparse.csr_matrix:
    """A blurred plan between the spots that have a counterpart once `pose` lays `b` on `a`."""
    sites = [
        Sites.reduced(side) for side in joint_features((a.xy, b.xy), (a.values, b.values), counts=is_counts)
    ]
    context = Context.of(sites, (a.xy, b.xy), pose, smoothing(*sites, pose.scale, points.is_grid(a.xy) and points.is_grid(b.xy)))
    return soft_plan(a.xy, pose.apply(b.xy), (a.weights, b.weights), context)


def _trust(a: sparse.csr_matrix, b: sparse.csr_matrix, plan: sparse.csr_matrix) -> float:
    """The share of the differences between matched spots, in the top genes, that is only counting noise."""
    entries = plan.tocoo()
    picked = np.searchsorted(np.cumsum(entries.data), np.linspace(0, entries.data.sum(), 2002)[1:-1])
    x, y = a[entries.row[picked]], b[entries.col[picked]]
    genes = np.argsort(-np.asarray(x.sum(axis=0) + y.sum(axis=0)).ravel(), kind="stable")[:200]
    x, y = (side[:, genes].toarray() for side in (x, y))
    # Depth and each slice's gene efficiencies say how two spots of one tissue would split their counts.
    expected_x, expected_y = (np.outer(side.sum(axis=1), side.sum(axis=0) / side.sum()) for side in (x, y))
    split = expected_x / (expected_x + expected_y + 1e-30)
    noise, seen = ((x + y) * split * (1 - split)).sum(axis=0), ((x - (x + y) * split) ** 2).sum(axis=0)
    return float(1 / max(np.mean(seen / noise), 1))


def _first_factors(target: sparse.csr_matrix, template: Framed, settings: Settings) -> Factors:
    """Factorise pools of neighbouring spots first: that is cheap, and finds what varies in space."""
    kl = settings.cost == "kl"
    labels = points.group(template.xy, Q["pools"])
    pools = points.averager(labels, template.weights).astype(np.float32) @ target
    start = Factors.random(pools, settings.rank, np.random.default_rng(settings.rng))
    coarse = nmf.factorise(pools, start, np.bincount(labels, template.weights), kl=kl, sweeps=Q["s0"])
    start = replace(coarse, weights=coarse.weights[labels] + 0.05 * coarse.weights.mean())
    return nmf.factorise(target, start, template.weights, kl=kl, sweeps=Q["s1"])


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
