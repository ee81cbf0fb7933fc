"""Align two slices: register them, then solve for the plan."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.rows import log_normalize
from stkit._core.threads import one_blas_thread, spread
from stkit.errors import InputError
from stkit.registration import spotwise
from stkit.registration.features import Sites, joint_features
from stkit.registration.frame import Framed, Slice
from stkit.registration.overlap import Context, soft_plan
from stkit.registration.prior import Prior
from stkit.registration.register import Registration, Verdict, refine, register, smoothing
from stkit.registration.transform import Transform, procrustes
from stkit.transport import costs, fgw, geometry
from stkit.transport.problem import Problem
from stkit.transport.starts import solve_from_best

CostName = Literal["kl", "gkl", "euclidean"]
_TRUST = {"good": 1.0, "doubtful": 0.6, "no match": 0.0}


@dataclass(frozen=True)
class Settings:
    """The options of `stkit.tl.align_pair`, checked."""

    alpha: float
    cost: CostName
    overlap: float | None  # None: estimate it
    warp: bool
    scale: float | None  # None: as given, unless another fits clearly better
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
    evidence
        The best pose's score as a multiple of what unrelated look-alike tissues reach.
    agreement
        Information that the slices' smoothed expression shares, in nats for each place in the overlap.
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
    agreement: float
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


@one_blas_thread
def align(
    first: Slice,
    second: Slice,
    settings: Settings,
    *,
    landmarks: np.ndarray | None = None,
    start: sparse.csr_matrix | None = None,
) -> PairAlignment:
    """Align `second` to `first`. `landmarks` (2 × k × 2) or the plan `start` replace the search for a pose."""
    a, b, sites = _prepare(first, second)
    scale = settings.scale or float(np.nan_to_num(second.um_per_unit / first.um_per_unit, nan=1.0))
    given = a.frame @ Transform.similarity(scale * np.eye(2)) @ b.frame.inverse()
    prior = Prior(
        given, settings.scale is None, settings.allow_mirror, points.is_grid(a.xy) and points.is_grid(b.xy)
    )
    if landmarks is not None:
        prior = replace(prior, landmarks=np.array([a.frame.apply(landmarks[0]), b.frame.apply(landmarks[1])]))
    if start is not None:
        start = start[a.rows][:, b.rows]
        prior = replace(prior, start=_fit_to_plan(start, a.xy, b.xy, prior.mirror, given.scale))
    registration = register(
        *sites,
        prior,
        warp=settings.warp,
        confirms=lambda pose: first.is_counts and spotwise.confirms(a, b, pose),
        rng=np.random.default_rng(settings.rng),
    )
    transform = registration.transform

    cost = expression_cost(a.values, b.values, settings.cost, counts=first.is_counts)
    problem = Problem(
        a.xy, b.xy * transform.scale, cost, a.weights, b.weights, settings.alpha, settings.overlap or 1.0
    )
    context = Context.of(sites, (a.xy, b.xy), transform, smoothing(*sites, transform.scale, prior.on_grids))
    if settings.overlap is None:
        solution = _solve_in_overlap(replace(problem, b=transform.apply(b.xy)), cost, context)
    else:
        solution = _solve_given_mass(problem, b.xy, registration, prior, start)
    plan = solution.plan
    exact_a, exact_b = (
        a.frame.apply(first.xy[a.rows]),
        b.frame.apply(second.xy[b.rows]),
    )  # frames round positions
    if plan.nnz > 2 and not transform.warps and (settings.overlap is None or problem.mass > 0.2):
        mirror = transform.mirrored if settings.overlap is None else prior.mirror
        scale_fit = (
            None
            if registration.rescaled and not prior.on_grids and settings.overlap is None
            else transform.scale
        )
        transform = _fit_to_plan(plan, exact_a, exact_b, mirror, scale_fit, robust=settings.overlap is None)

    verdict, reason = registration.judge(
        transform, max(np.mean(plan.getnnz(axis=axis) > 0) for axis in (0, 1))
    )
    confidence_a, confidence_b = (_TRUST[verdict] * side for side in context.confidence(plan))
    entries = plan.tocoo()
    return PairAlignment(
        plan=sparse.csr_matrix((entries.data, (a.rows[entries.row], b.rows[entries.col])), plan.shape),
        transform=a.frame.inverse() @ transform @ b.frame,
        objective=replace(problem, a=exact_a, b=exact_b * transform.scale).objective(plan),
        converged=solution.converged,
        verdict=verdict,
        reason=reason,
        evidence=registration.evidence,
        agreement=registration.target.agreement(transform),
        confidence_a=confidence_a[np.argsort(a.rows)],
        confidence_b=confidence_b[np.argsort(b.rows)],
    )


@one_blas_thread
def refit(first: Slice, second: Slice, start: Transform, *, warp: bool) -> tuple[Transform, float]:
    """Improve a nearly right transform, with no search and no plan. Also returns how well the slices agree."""
    a, b, sites = _prepare(first, second)
    fitted, agreement = refine(
        *sites,
        a.frame @ start @ b.frame.inverse(),
        warp=warp,
        on_grids=points.is_grid(a.xy) and points.is_grid(b.xy),
    )
    return a.frame.inverse() @ fitted @ b.frame, agreement


@dataclass(frozen=True)
class Link:
    """How one slice lies on another that is not its neighbour."""

    transform: Transform
    agreement: float


def link(first: Slice, second: Slice, start: Transform, *, warp: bool) -> Link:
    """`refit`, as a result that can be cached."""
    return Link(*refit(first, second, start, warp=warp))


def expression_cost(a: Any, b: Any, name: CostName, *, counts: bool = True) -> costs.Cost:
    """The named cost between the rows of `a` and of `b`. Counts are log-normalised for the Euclidean one."""
    if name != "euclidean":
        return costs.divergence(sparse.csr_matrix(a), sparse.csr_matrix(b), generalised=name == "gkl")
    return costs.squared_distance(*((log_normalize(side) if counts else side) for side in (a, b)))


def _prepare(first: Slice, second: Slice) -> tuple[Framed, Framed, tuple[Sites, Sites]]:
    if first.is_counts != second.is_counts:
        raise InputError("One slice holds counts and the other transformed values. Give counts for both.")
    a, b = spread(Framed.of, (first, second))
    sites = joint_features((a.xy, b.xy), (a.values, b.values), counts=first.is_counts)
    sites_a, sites_b = spread(Sites.reduced, sites)
    return a, b, (sites_a, sites_b)


def _solve_in_overlap(problem: Problem, cost: costs.Cost, context: Context) -> fgw.Solution:
    """Transport between the spots that have a counterpart, with the slices already on each other."""
    soft = soft_plan(problem.a, problem.b, (problem.supply, problem.demand), context)
    if not soft.nnz:
        return fgw.Solution(soft, True)
    # Context varies smoothly, so it never calls for far pairs.
    guided = replace(problem, cost=context.added_to(cost, problem.a, problem.b), known_local=problem.is_local)
    return fgw.solve_within(guided, soft, tolerance=2e-3)


def _solve_given_mass(
    problem: Problem,
    xy: np.ndarray,
    registration: Registration,
    prior: Prior,
    start: sparse.csr_matrix | None,
) -> fgw.Solution:
    transform = registration.transform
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
    if transform.warps or registration.guided:
        return fgw.solve(replace(problem, b=transform.apply(xy)))
    unscale = Transform.similarity(np.eye(2) / transform.scale)
    poses = [
        fit @ unscale
        for fit in (transform, *registration.rivals[:2])
        if np.isclose(fit.scale, transform.scale)
    ]
    return solve_from_best(problem, poses, prior.mirror, loyalty=0.03 if registration.ambiguous else 0.0)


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
