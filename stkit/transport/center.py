"""The centre of several slices (Zeira et al. 2022): alternate transport plans and a factorisation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.progress import progress
from stkit._core.rows import log_normalize, mix_rows, row_shares, with_rest
from stkit._core.sums import weighted_sums
from stkit._core.threads import spread
from stkit.registration.frame import Framed, Slice
from stkit.registration.pair import overlay
from stkit.registration.plan import CostName
from stkit.registration.transform import Transform
from stkit.transport import costs, fgw, geometry, nmf
from stkit.transport.nmf import Factors
from stkit.transport.problem import Problem

_TOLERANCE = 1e-3
_FIRST_SWEEPS, _LATER_SWEEPS = 18, 8
_LEAST_RELIABILITY = 0.5
_GENES = 1_000  # the fewest that a large fit keeps
_VALUES = 2**22  # of WH, to which a large fit is cut by leaving out genes
_MOST_VALUES = 2**28  # of WH, above which it also pools spots
_POOLS = 4_000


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

    @property
    def may_reduce(self) -> bool:
        """Whether a large problem may be solved on some of its genes, or on pools of its spots."""
        return self.cost == "kl" and self.overlap is None


@dataclass(frozen=True)
class Centre:
    """A fitted centre, in the row orders of the slices as they were given."""

    factors: Factors  # of the genes that the fit used; if it pooled spots, in the counts of a pool
    plans: list[sparse.csr_matrix]  # from the template to each slice
    shares: np.ndarray  # each slice's weight
    objectives: list[float]  # one for each round
    converged: bool


def needs_pooling(template: Slice, settings: CenterSettings) -> bool:
    """Whether the problem is too large for `merge_spots`, and may go to `merge_pools`."""
    n_spots, n_genes = template.values.shape
    return settings.may_reduce and n_spots > 2 * _POOLS and n_spots * n_genes > _MOST_VALUES


def merge_spots(
    slices: list[Slice], moves: list[Transform], shares: np.ndarray | None, settings: CenterSettings
) -> Centre:
    """Merge slices on the first one's spots, into whose frame `moves` take them.

    Without `shares`, slices are weighted by `reliability`.
    """
    sides, kl = spread(Framed.of, slices), settings.cost == "kl"
    if settings.may_reduce:
        sides = _with_varying_genes(sides)
    template, others = sides[0], range(1, len(sides))
    poses = [template.frame @ move @ side.frame.inverse() for move, side in zip(moves, sides, strict=True)]
    alpha, mass, no_cost = settings.alpha, settings.overlap or 1.0, np.zeros((1, 1))
    problems = [
        Problem(template.xy, pose.apply(side.xy), no_cost, template.weights, side.weights, alpha, mass)
        for pose, side in zip(poses, sides, strict=True)
    ]
    values = [log_normalize(side.values) if side.is_counts and not kl else side.values for side in sides]
    stacked = sparse.vstack(values, "csr")
    around, alone = points.kernel(template.xy, template.xy, np.inf, 7), sparse.eye(len(template.xy))
    blend = (alone + settings.smoothing * (around - alone)).astype(np.float32)

    def first_plan(q: int) -> sparse.csr_matrix:
        if settings.overlap:
            return fgw.solve(replace(problems[q], alpha=1), max_rounds=1).plan
        return overlay(template, sides[q], poses[q])

    def improve_plan(q: int) -> float:
        problem = replace(problems[q], cost=cost_to(values[q]))
        if q and settings.overlap:
            plans[q] = fgw.solve(problem, None, plans[q], max_rounds=10).plan
        elif q and plans[q].nnz:
            plans[q] = fgw.solve_within(problem, plans[q], start=None, max_rounds=1).plan
        return problem.objective(plans[q])

    def factorise(target: sparse.csr_matrix, start: Factors, sweeps: int) -> Factors:
        return nmf.factorise(target, start, template.weights, kl=kl, sweeps=sweeps, blend=blend)

    plans = [sparse.diags(template.weights, format="csr"), *spread(first_plan, others)]
    shares = _shares(sides, plans, shares)
    factors = _first_factors(template, mixing(plans, shares), stacked, settings)
    objectives: list[float] = []
    for number in progress("Merging", range(settings.max_rounds)):
        # As in the paper, the first plans answer to the template's own expression.
        cost_to = costs.from_factors(factors if number else factorise(values[0], factors, 5), kl=kl)
        objectives.append(float(shares @ spread(improve_plan, range(len(sides)))))
        mean = mix_rows(mixing(plans, shares), stacked)
        factors = factorise(mean, factors, _LATER_SWEEPS if number else _FIRST_SWEEPS)
        if converged := bool(number and np.ptp(objectives[-2:]) < _TOLERANCE * max(1, objectives[-1])):
            break
    back = [np.argsort(side.rows) for side in sides]
    plans = [plan[back[0]][:, columns] for plan, columns in zip(plans, back, strict=True)]
    return Centre(replace(factors, weights=factors.weights[back[0]]), plans, shares, objectives, converged)


def merge_pools(
    slices: list[Slice], moves: list[Transform], shares: np.ndarray | None, settings: CenterSettings
) -> Centre:
    """Merge pools of neighbouring spots. Then match spots by position, within the pools that overlap."""
    labels = spread(lambda side: points.group(side.xy, _POOLS, rounds=1), slices)
    pools = spread(lambda q: slices[q].pooled(labels[q]), range(len(slices)))
    coarse, template = merge_spots(pools, moves, shares, settings), slices[0]
    weights = template.weights / template.weights.sum()
    plans = [sparse.diags(weights, format="csr")]
    for side, own, move, plan in list(zip(slices, labels, moves, coarse.plans, strict=True))[1:]:
        matched = plan.getnnz(axis=1)[labels[0]] > 0, plan.getnnz(axis=0)[own] > 0
        plans.append(geometry.plan_by_position(template.xy, move.apply(side.xy), weights, *matched))
    shares = _shares(slices, plans, shares)

    around = points.kernel(pools[0].xy, template.xy, points.pitch(pools[0].xy) / 2, 4)
    factors = replace(coarse.factors, weights=(around @ coarse.factors.weights).astype(np.float32))
    return replace(coarse, factors=factors, plans=plans, shares=shares)


def _neighbourhoods(xy: np.ndarray, at_least: int = 1) -> np.ndarray:
    return points.group(xy, max(min(300, len(xy) // 4), at_least))


def _with_varying_genes(sides: list[Framed]) -> list[Framed]:
    """Large slices with the genes that vary most between neighbourhoods, by Pearson's χ², and the rest as one."""
    n_spots, n_genes = sides[0].values.shape
    n_kept = max(_GENES, _VALUES // n_spots)
    if n_kept > n_genes / 2:  # too little to gain
        return sides

    def chi_squared(side: Framed) -> np.ndarray:
        counts = weighted_sums(points.averager(_neighbourhoods(side.xy)).sign(), side.values)
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0) / counts.sum())
        return ((counts - expected) ** 2 / (expected + 1)).sum(axis=0)  # the 1 quiets rare genes

    genes = np.sort(np.argsort(-sum(spread(chi_squared, sides)), kind="stable")[:n_kept])
    return spread(lambda side: replace(side, values=with_rest(side.values, genes)), sides)


def _first_factors(
    template: Framed, weights: sparse.csr_matrix, values: sparse.csr_matrix, settings: CenterSettings
) -> Factors:
    """Factorise `weights @ values` in neighbourhoods: that is cheap, and finds what varies in space."""
    labels = _neighbourhoods(template.xy, 3 * settings.rank)
    pools = mix_rows(points.averager(labels, template.weights) @ weights, values)
    start = Factors.random(pools, settings.rank, np.random.default_rng(settings.rng))
    sizes = np.bincount(labels, template.weights)
    coarse = nmf.factorise(pools, start, sizes, kl=settings.cost == "kl", sweeps=max(len(sizes) // 3, 30))
    return replace(coarse, weights=coarse.weights[labels] + 0.05 * coarse.weights.mean())


def mixing(plans: Sequence[sparse.csr_matrix], shares: np.ndarray) -> sparse.csr_matrix:
    """Template spots × the spots of all slices: the weights, by plan mass and slice share, of each spot's mean."""
    mass = sparse.hstack([plan * share for plan, share in zip(plans, shares, strict=True)], "csr")
    mass.eliminate_zeros()
    return row_shares(mass)


def _shares(slices: Sequence[Slice], plans: list[sparse.csr_matrix], given: np.ndarray | None) -> np.ndarray:
    if given is None:
        pairs = zip(slices[1:], plans[1:], strict=True)
        given = np.array([1, *(reliability(slices[0].values, side.values, plan) for side, plan in pairs)])
    return given / given.sum()


def reliability(a: sparse.csr_matrix, b: sparse.csr_matrix, plan: sparse.csr_matrix) -> float:
    """How much a count of `b` says about the spot of `a` that it matches: 1 if they differ only by chance.

    Of the error in reading `b` for `a`, this is the share that is counting noise and not a change of tissue.
    """
    if not plan.nnz:
        return _LEAST_RELIABILITY
    rows, columns, _ = geometry.sample_entries(plan, min(2 * plan.shape[0], 2000))
    x, y = a[rows], b[columns]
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
