"""Align two slices: register them, then solve for the plan."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import log_normalize, row_sums, scale_rows
from stkit._core.threads import one_blas_thread, spread
from stkit.registration.features import MAX_SITES, joint_sites
from stkit.registration.frame import Framed, Slice
from stkit.registration.overlap import Context, soft_plan
from stkit.registration.prior import Prior
from stkit.registration.register import Registration, Verdict, refine, register
from stkit.registration.transform import Transform, procrustes
from stkit.transport import costs, fgw, geometry
from stkit.transport.problem import Problem
from stkit.transport.starts import solve_from_best

CostName = Literal["kl", "gkl", "euclidean"]
_TRUST = {"good": 1.0, "doubtful": 0.6, "no match": 0.0}
_FIXES_POSE = 0.2  # the least overlap from which a plan can fix a rigid pose
_HYSTERESIS = 0.03  # of F, which another pose must gain to overturn the prior's choice on a symmetric tissue
_TOLERANCE = 2e-3  # of F, for solves that start at a registered pose
_FINE_ARRAY = 50_000  # bins, above which an array's bins are too shallow to be matched one by one
_PRICED = 10_000  # entries of such a plan from which its objective is estimated


@dataclass(frozen=True)
class Settings:
    """The options of `stkit.tl.align_pair`, checked."""

    alpha: float
    cost: CostName
    overlap: float | None  # None: estimate it
    warp: bool
    scale: float | None  # None: from the slices' units if both are known, and otherwise estimated
    allow_mirror: bool
    rng: int


@dataclass(frozen=True)
class PairAlignment:
    """How a second slice, b, lies on a first, a.

    Attributes
    ----------
    plan
        Mass moved between spots of a (rows) and of b (columns).
    transform
        From b's coordinates into a's frame and units.
    objective
        The FGW objective at `plan`, on unwarped positions in a's spacings.
    converged
        Whether the solver stopped because further rounds no longer helped.
    verdict, reason
        "good", "doubtful" or "no match", and one plain sentence on why.
    evidence, p_value
        The best pose's score as a multiple of what surrogate tissues reach, and its tail probability among them.
    lead
        By how many standard errors this pose predicts expression better than any other.
    correlation
        Of the slices' regional expression, where they overlap.
    agreement
        What one slice tells about the other's expression, in nats for each spot in the overlap.
    strain
        How far the warp departs from a rigid fit, as a share of the overlap's radius.
    confidence_a, confidence_b
        From 0, for an unmatched spot, to 1.
    """

    plan: sparse.csr_matrix = field(repr=False)
    transform: Transform = field(repr=False)
    objective: float
    converged: bool
    verdict: Verdict
    reason: str
    evidence: float
    p_value: float
    lead: float
    correlation: float
    agreement: float
    strain: float
    confidence_a: np.ndarray = field(repr=False)
    confidence_b: np.ndarray = field(repr=False)

    @property
    def overlap(self) -> float:
        """The matched share of a."""
        return float(self.plan.sum())

    @property
    def matched_a(self) -> np.ndarray:
        """Whether each spot of a has a partner."""
        return self.plan.getnnz(axis=1) > 0

    @property
    def matched_b(self) -> np.ndarray:
        """Whether each spot of b has a partner."""
        return self.plan.getnnz(axis=0) > 0


@dataclass(frozen=True)
class Link:
    """How one slice lies on another that is not its neighbour."""

    transform: Transform
    correlation: float


@one_blas_thread
def align(
    first: Slice,
    second: Slice,
    settings: Settings,
    *,
    landmarks: np.ndarray | None = None,
    start: sparse.csr_matrix | None = None,
) -> PairAlignment:
    """Align `second` to `first`. `landmarks` (2 × k × 2) or the plan `start` say where to begin."""
    if settings.overlap is None and start is None and (pools := _array_pools(first, second)):
        coarse = align(first.pooled(pools[0]), second.pooled(pools[1]), settings, landmarks=landmarks)
        return _unpooled(coarse, first, second, pools, settings)
    a, b, prior = _prepare(first, second, settings)
    if landmarks is not None:
        prior = replace(prior, landmarks=np.array([a.frame.apply(landmarks[0]), b.frame.apply(landmarks[1])]))
    if start is not None:
        start = start[a.rows][:, b.rows]
        prior = replace(prior, start=_fit_to_plan(start, a.xy, b.xy, prior.mirror, prior.given.scale))
    registration = register(prior, warp=settings.warp, rng=settings.rng)
    transform = registration.transform

    cost = expression_cost(a.values, b.values, settings.cost, counts=first.is_counts)
    problem = Problem(
        a.xy, b.xy * transform.scale, cost, a.weights, b.weights, settings.alpha, settings.overlap or 1.0
    )
    context = Context.of((prior.a, prior.b), (a.xy, b.xy), transform)
    if settings.overlap is None:
        solution = _solve_in_overlap(replace(problem, b=transform.apply(b.xy)), cost, context)
    else:
        solution = _solve_given_mass(problem, b.xy, registration, start)
    plan = solution.plan
    exact_a, exact_b = a.frame.apply(first.xy[a.rows]), b.frame.apply(second.xy[b.rows])  # not rounded
    if plan.nnz > 2 and not transform.warps and problem.mass > _FIXES_POSE:
        # The plan's partners are single spots, which place a rigid slice more finely than smoothed features do.
        mirror = transform.mirrored if settings.overlap is None else prior.mirror
        transform = _fit_to_plan(
            plan, exact_a, exact_b, mirror, transform.scale, robust=settings.overlap is None
        )

    verdict, reason = registration.judge(transform)
    confidence_a, confidence_b = (_TRUST[verdict] * side for side in context.confidence(plan))
    return PairAlignment(
        plan=_in_input_order(plan, a, b),
        transform=a.frame.inverse() @ transform @ b.frame,
        objective=replace(problem, a=exact_a, b=exact_b * transform.scale).objective(plan),
        converged=solution.converged,
        verdict=verdict,
        reason=reason,
        evidence=registration.evidence,
        p_value=registration.p_value,
        lead=registration.lead,
        correlation=registration.prediction.correlation,
        agreement=registration.agreement,
        strain=registration.strain,
        confidence_a=confidence_a[np.argsort(a.rows)],
        confidence_b=confidence_b[np.argsort(b.rows)],
    )


@one_blas_thread
def link(first: Slice, second: Slice, settings: Settings, start: Transform, *, rigid: bool) -> Link:
    """Improve a nearly right transform, with no search and no plan."""
    if pools := _array_pools(first, second):
        first, second = first.pooled(pools[0]), second.pooled(pools[1])
    a, b, prior = _prepare(first, second, settings)
    fitted, prediction = refine(prior, a.frame @ start @ b.frame.inverse(), warp=settings.warp and not rigid)
    return Link(a.frame.inverse() @ fitted @ b.frame, prediction.correlation)


@one_blas_thread
def rematch(
    first: Slice, second: Slice, transform: Transform, variants: list[Settings]
) -> list[tuple[sparse.csr_matrix, Transform]]:
    """The plan and transform of each variant of the settings, starting from a known transform."""
    a, b = Framed.of(first), Framed.of(second)
    known = a.frame @ transform @ b.frame.inverse()
    cost = expression_cost(a.values, b.values, variants[0].cost, counts=first.is_counts)
    dense_cost = (
        cost.block(np.arange(len(a.xy)), np.arange(len(b.xy))) if len(a.xy) * len(b.xy) < 4e6 else cost
    )

    def solve(settings: Settings) -> tuple[sparse.csr_matrix, Transform]:
        posed = (known if settings.warp else Transform(known.matrix)).apply(b.xy)
        problem = Problem(
            a.xy, posed, dense_cost, a.weights, b.weights, settings.alpha, settings.overlap or 1.0
        )
        if settings.overlap is None:
            context = Context.of(joint_sites(a, b), (a.xy, b.xy), known)
            return _in_input_order(_solve_in_overlap(problem, cost, context).plan, a, b), transform
        plan = _in_input_order(fgw.solve(problem, tolerance=_TOLERANCE).plan, a, b)
        return plan, transform if settings.warp else _fit_to_plan(
            plan, first.xy, second.xy, None, transform.scale
        )

    return spread(solve, variants)


def overlay(a: Framed, b: Framed, pose: Transform) -> sparse.csr_matrix:
    """A blurred plan between the spots that have a counterpart once `pose` lays `b` on `a`."""
    context = Context.of(joint_sites(a, b), (a.xy, b.xy), pose)
    return soft_plan(a.xy, pose.apply(b.xy), (a.weights, b.weights), context)


def expression_cost(a: Any, b: Any, name: CostName, *, counts: bool = True) -> costs.Cost:
    """The named cost between the rows of `a` and of `b`. Counts are log-normalised for the Euclidean one."""
    if name != "euclidean":
        return costs.divergence(sparse.csr_matrix(a), sparse.csr_matrix(b), generalised=name == "gkl")
    return costs.squared_distance(*((log_normalize(side) if counts else side) for side in (a, b)))


def _prepare(first: Slice, second: Slice, settings: Settings) -> tuple[Framed, Framed, Prior]:
    a, b = spread(Framed.of, (first, second))
    scale = settings.scale or second.um_per_unit / first.um_per_unit
    known = bool(np.isfinite(scale))
    given = a.frame @ Transform.similarity((scale if known else 1.0) * np.eye(2)) @ b.frame.inverse()
    sites_a, sites_b = joint_sites(a, b)
    return a, b, Prior(sites_a, sites_b, given, known, settings.allow_mirror)


def _in_input_order(plan: sparse.csr_matrix, a: Framed, b: Framed) -> sparse.csr_matrix:
    entries = plan.tocoo()
    return sparse.csr_matrix((entries.data, (a.rows[entries.row], b.rows[entries.col])), plan.shape)


def _array_pools(first: Slice, second: Slice) -> list[np.ndarray]:
    """For two fine arrays, each bin's square pool, with as many bins in the pools of both. Otherwise nothing."""
    sizes = len(first.xy), len(second.xy)
    if min(sizes) <= _FINE_ARRAY or not all(spread(points.is_grid, (first.xy, second.xy))):
        return []
    bins = int(np.sqrt(min(sizes) / MAX_SITES)) + 1
    return spread(lambda xy: points.squares(xy, bins * points.spacing(xy)), (first.xy, second.xy))


def _unpooled(
    coarse: PairAlignment, first: Slice, second: Slice, pools: list[np.ndarray], settings: Settings
) -> PairAlignment:
    """Match each bin of a matched pool with the one that lies on it."""
    moved = coarse.transform.apply(second.xy)
    (to_b, in_b), (to_a, in_a) = points.nearest(moved, first.xy), points.nearest(first.xy, moved)
    rows, columns = np.r_[np.arange(len(in_b)), in_a[:, 0]], np.r_[in_b[:, 0], np.arange(len(in_a))]
    unit = points.spacing(first.xy)
    near = np.r_[to_b[:, 0], to_a[:, 0]] <= max(unit, points.spacing(moved))
    kept = near & coarse.matched_a[pools[0][rows]] & coarse.matched_b[pools[1][columns]]
    plan = sparse.csr_matrix((np.ones(kept.sum()), (rows[kept], columns[kept])), (len(in_b), len(in_a)))
    plan = scale_rows(plan, first.weights / first.weights.sum() / np.maximum(row_sums(plan), 1))

    entries, objective = plan.tocoo(), 0.0
    if plan.nnz:
        picked = np.searchsorted(np.cumsum(entries.data), (np.arange(_PRICED) + 0.5) * plan.sum() / _PRICED)
        rows, columns, shares = (
            entries.row[picked],
            entries.col[picked],
            np.full(_PRICED, plan.sum() / _PRICED),
        )
        cost = expression_cost(
            first.values[rows], second.values[columns], settings.cost, counts=first.is_counts
        )
        places = first.xy[rows] / unit, second.xy[columns] * coarse.transform.scale / unit
        objective = Problem(*places, cost, shares, shares, settings.alpha, plan.sum()).objective(
            sparse.diags(shares)
        )
    return replace(
        coarse,
        plan=plan,
        objective=objective,
        confidence_a=coarse.confidence_a[pools[0]] * (plan.getnnz(axis=1) > 0),
        confidence_b=coarse.confidence_b[pools[1]] * (plan.getnnz(axis=0) > 0),
    )


def _solve_in_overlap(problem: Problem, cost: costs.Cost, context: Context) -> fgw.Solution:
    """Transport between the spots that have a counterpart, with the slices already on each other."""
    soft = soft_plan(problem.a, problem.b, (problem.supply, problem.demand), context)
    if not soft.nnz:
        return fgw.Solution(soft, True)
    # Context varies smoothly, so it never calls for far pairs.
    guided = replace(problem, cost=context.added_to(cost, problem.a, problem.b), known_local=problem.is_local)
    return fgw.solve_within(guided, soft, tolerance=_TOLERANCE)


def _solve_given_mass(
    problem: Problem,
    xy: np.ndarray,
    registration: Registration,
    start: sparse.csr_matrix | None,
) -> fgw.Solution:
    transform, prior = registration.transform, registration.prior
    if problem.mass < 1:
        # A larger second slice gets as much mass for each unit of area as the first.
        areas = [len(side) * points.pitch(side) ** 2 for side in (problem.a, problem.b)]
        problem = replace(
            problem, demand=problem.demand * max(1, areas[1] / areas[0] if areas[1] > 1.1 * areas[0] else 1)
        )
    if start is not None:
        posed = replace(problem, b=(transform if transform.warps else prior.start or transform).apply(xy))
        return fgw.solve(
            posed, geometry.Anchors.of(start * (problem.mass / start.sum()), posed.a, posed.b, 400)
        )
    if transform.warps or prior.landmarks.size:
        return fgw.solve(replace(problem, b=transform.apply(xy)))
    unscale = Transform.similarity(np.eye(2) / transform.scale)
    poses = [
        fit @ unscale
        for fit in (transform, *registration.rivals[:2])
        if np.isclose(fit.scale, transform.scale)
    ]
    return solve_from_best(
        problem, poses, prior.mirror, hysteresis=_HYSTERESIS if registration.ambiguous else 0.0
    )


def _fit_to_plan(
    plan: sparse.csr_matrix,
    a: np.ndarray,
    b: np.ndarray,
    mirror: bool | None,
    scale: float | None,
    *,
    robust: bool = False,
) -> Transform:
    """Weighted Procrustes. The robust form ignores the few partners that lie far apart."""
    entries = plan.tocoo()
    source, target, weights = b[entries.col], a[entries.row], entries.data
    for _ in range(4 if robust else 0):
        errors = (
            (procrustes(source, target, weights, mirror=mirror, scale=scale).apply(source) - target) ** 2
        ).sum(axis=1)
        weights = entries.data / (1 + errors / (4 * np.average(errors, weights=weights) + 1e-12)) ** 2
    return procrustes(source, target, weights, mirror=mirror, scale=scale)
