"""The plan between two registered slices, and the pose that a plan implies."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from stkit._core.rows import log_normalize
from stkit.registration import constants as const
from stkit.registration.field import robust_weights
from stkit.registration.overlap import Context, soft_plan
from stkit.registration.prior import Prior
from stkit.registration.register import Registration
from stkit.registration.transform import Transform, procrustes
from stkit.transport import costs, fgw, geometry
from stkit.transport.problem import Problem
from stkit.transport.starts import solve_from_best

CostName = Literal["kl", "gkl", "euclidean"]


def expression_cost(a: Any, b: Any, name: CostName, *, counts: bool = True) -> costs.Cost:
    """The named cost between the rows of `a` and of `b`. Counts are log-normalised for the Euclidean one."""
    if name != "euclidean":
        return costs.divergence(sparse.csr_matrix(a), sparse.csr_matrix(b), generalised=name == "gkl")
    return costs.squared_distance(*((log_normalize(side) if counts else side) for side in (a, b)))


def solve_in_overlap(problem: Problem, cost: costs.Cost, context: Context) -> fgw.Solution:
    """Transport between the spots that have a counterpart, with the slices already on each other."""
    soft = soft_plan(problem.a, problem.b, (problem.supply, problem.demand), context)
    if not soft.nnz:
        return fgw.Solution(soft, True)
    # Context varies smoothly, so it never calls for far pairs.
    guided = replace(problem, cost=context.added_to(cost, problem.a, problem.b), known_local=problem.is_local)
    return fgw.solve_within(guided, soft, tolerance=fgw.FROM_A_POSE)


def solve_given_mass(
    problem: Problem,
    xy: np.ndarray,
    prior: Prior,
    registration: Registration,
    start: sparse.csr_matrix | None,
) -> fgw.Solution:
    """Transport of the problem's mass, from a plan or else from the registered poses of the second slice's `xy`."""
    transform = registration.transform
    growth = prior.b.area * transform.scale**2 / prior.a.area
    if problem.mass < 1 and growth > 1 + const.SIMILAR:
        # The larger slice gets as much mass for each unit of area as the first.
        problem = replace(problem, demand=problem.demand * growth)
    if start is not None:
        posed = replace(problem, b=(transform if transform.warps else prior.start or transform).apply(xy))
        start = start * (problem.mass / start.sum())
        return fgw.solve(posed, geometry.Anchors.of(start, posed.a, posed.b, const.POOLS))
    if transform.warps or prior.landmarks.size:
        return fgw.solve(replace(problem, b=transform.apply(xy)))
    unscale, fits = Transform.similarity(np.eye(2) / transform.scale), [transform, *registration.rivals[:2]]
    poses = [fit @ unscale for fit in fits if np.isclose(fit.scale, transform.scale)]
    return solve_from_best(problem, poses, prior.mirror, keep_first=registration.grounds.is_ambiguous)


def fit_to_plan(
    plan: sparse.csr_matrix,
    a: np.ndarray,
    b: np.ndarray,
    mirror: bool | None,
    scale: float,
    *,
    robust: bool = False,
) -> Transform:
    """Weighted Procrustes. The robust form ignores the few partners that lie far apart."""
    entries = plan.tocoo()
    source, target, weights = b[entries.col], a[entries.row], entries.data
    for _ in range(const.STEPS if robust else 0):
        errors = procrustes(source, target, weights, mirror=mirror, scale=scale).apply(source) - target
        typical = np.sqrt(np.average(errors**2, axis=0, weights=weights).sum() + 1e-12)
        weights = entries.data * robust_weights(errors / typical) ** 2
    return procrustes(source, target, weights, mirror=mirror, scale=scale)
