"""Align two slices: register them, then solve for the plan."""

from dataclasses import asdict, dataclass, field, replace

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.threads import one_blas_thread, spread
from stkit.registration import constants as const
from stkit.registration.features import joint_sites
from stkit.registration.frame import Framed, Slice
from stkit.registration.overlap import Context, soft_plan
from stkit.registration.plan import CostName, expression_cost, fit_to_plan, solve_given_mass, solve_in_overlap
from stkit.registration.prior import Prior
from stkit.registration.register import refine, register
from stkit.registration.transform import Transform
from stkit.registration.verdict import Grounds, Verdict, judge
from stkit.transport import fgw, geometry
from stkit.transport.problem import Problem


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
class PairAlignment(Grounds):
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
    shared_area
        The area of the overlap, over the mean of the two slices' areas.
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
    estimates_overlap = settings.overlap is None
    if estimates_overlap and start is None and (pools := _array_pools(first, second)):
        coarse = align(*_pooled(first, second, pools), settings, landmarks=landmarks)
        return _unpooled(coarse, first, second, pools, settings)
    a, b, prior = _prepare(first, second, settings)
    if landmarks is not None:
        prior = replace(prior, landmarks=np.array([a.frame.apply(landmarks[0]), b.frame.apply(landmarks[1])]))
    if start is not None:
        start = start[a.rows][:, b.rows]
        prior = replace(prior, start=fit_to_plan(start, a.xy, b.xy, prior.mirror, prior.given.scale))
    registration = register(prior, warp=settings.warp, rng=settings.rng)
    transform = registration.transform

    cost = expression_cost(a.values, b.values, settings.cost, counts=first.is_counts)
    mass = settings.overlap or 1.0
    problem = Problem(a.xy, b.xy * transform.scale, cost, a.weights, b.weights, settings.alpha, mass)
    context = Context.of((prior.a, prior.b), (a.xy, b.xy), transform)
    if estimates_overlap:
        solution = solve_in_overlap(replace(problem, b=transform.apply(b.xy)), cost, context)
    else:
        solution = solve_given_mass(problem, b.xy, prior, registration, start)
    plan = solution.plan
    exact_a, exact_b = a.frame.apply(first.xy[a.rows]), b.frame.apply(second.xy[b.rows])  # not rounded
    if plan.nnz > 2 and not transform.warps and mass > const.FIXES_POSE:
        # The plan's partners are single spots, which place a rigid slice more finely than smoothed features do.
        mirror = transform.mirrored if estimates_overlap else prior.mirror
        transform = fit_to_plan(plan, exact_a, exact_b, mirror, transform.scale, robust=estimates_overlap)

    displaced = not prior.is_one_answer(transform, registration.transform)
    verdict, reason = judge(registration.grounds, by_hand=landmarks is not None, displaced=displaced)
    trust = {"good": 1, "doubtful": 1 / 2, "no match": 0}[verdict]
    confidence_a, confidence_b = context.confidence(plan)
    return PairAlignment(
        plan=_in_input_order(plan, a, b),
        transform=a.frame.inverse() @ transform @ b.frame,
        objective=replace(problem, a=exact_a, b=exact_b * transform.scale).objective(plan),
        converged=solution.converged,
        verdict=verdict,
        reason=reason,
        confidence_a=trust * confidence_a[np.argsort(a.rows)],
        confidence_b=trust * confidence_b[np.argsort(b.rows)],
        **asdict(registration.grounds),
    )


@one_blas_thread
def link(first: Slice, second: Slice, settings: Settings, start: Transform, *, rigid: bool) -> Link:
    """Improve a nearly right transform, with no search and no plan."""
    if pools := _array_pools(first, second):
        first, second = _pooled(first, second, pools)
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
    table = cost.tabulated()

    def solve(settings: Settings) -> tuple[sparse.csr_matrix, Transform]:
        posed = (known if settings.warp else Transform(known.matrix)).apply(b.xy)
        problem = Problem(a.xy, posed, table, a.weights, b.weights, settings.alpha, settings.overlap or 1.0)
        if settings.overlap is None:
            context = Context.of(joint_sites(a, b), (a.xy, b.xy), known)
            return _in_input_order(solve_in_overlap(problem, cost, context).plan, a, b), transform
        plan = _in_input_order(fgw.solve(problem, tolerance=fgw.FROM_A_POSE).plan, a, b)
        return plan, transform if settings.warp else fit_to_plan(
            plan, first.xy, second.xy, None, transform.scale
        )

    return spread(solve, variants)


def overlay(a: Framed, b: Framed, pose: Transform) -> sparse.csr_matrix:
    """A blurred plan between the spots that have a counterpart once `pose` lays `b` on `a`."""
    context = Context.of(joint_sites(a, b), (a.xy, b.xy), pose)
    return soft_plan(a.xy, pose.apply(b.xy), (a.weights, b.weights), context)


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
    if min(sizes) <= const.FINE_ARRAY or not all(spread(points.is_grid, (first.xy, second.xy))):
        return []
    bins = int(np.sqrt(min(sizes) / const.MAX_SITES)) + 1
    return spread(lambda xy: points.squares(xy, bins * points.spacing(xy)), (first.xy, second.xy))


def _pooled(first: Slice, second: Slice, pools: list[np.ndarray]) -> tuple[Slice, Slice]:
    a, b = spread(lambda side: (first, second)[side].pooled(pools[side]), (0, 1))
    return a, b


def _unpooled(
    coarse: PairAlignment, first: Slice, second: Slice, pools: list[np.ndarray], settings: Settings
) -> PairAlignment:
    """Match each bin of a matched pool with the one that lies on it."""
    moved, supply = coarse.transform.apply(second.xy), first.weights / first.weights.sum()
    matched = coarse.matched_a[pools[0]], coarse.matched_b[pools[1]]
    plan, objective = geometry.plan_by_position(first.xy, moved, supply, *matched), 0.0
    if plan.nnz:
        (rows, columns, mass), unit = geometry.sample_entries(plan, const.MAX_SITES), points.spacing(first.xy)
        cost = expression_cost(
            first.values[rows], second.values[columns], settings.cost, counts=first.is_counts
        )
        places = first.xy[rows] / unit, second.xy[columns] * coarse.transform.scale / unit
        objective = Problem(*places, cost, mass, mass, settings.alpha, plan.sum()).objective(
            sparse.diags(mass, format="csr")
        )
    return replace(
        coarse,
        plan=plan,
        objective=objective,
        confidence_a=coarse.confidence_a[pools[0]] * (plan.getnnz(axis=1) > 0),
        confidence_b=coarse.confidence_b[pools[1]] * (plan.getnnz(axis=0) > 0),
    )
