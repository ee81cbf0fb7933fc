"""F is not convex, so solve from several poses and keep the best."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from stkit._core import points
from stkit._core.threads import spread
from stkit.registration.transform import Transform, procrustes, rotation
from stkit.transport import fgw, geometry
from stkit.transport.problem import Problem
from stkit.transport.simplex import transport

_ANGLES = 24
_SKETCH = 36  # groups on which every turn is tried
_CLEARLY = 0.03  # of F
_DRAFT = 300  # groups on which a large problem's starts compete


def solve_from_best(
    problem: Problem, poses: list[Transform], mirror: bool | None, *, keep_first: bool
) -> fgw.Solution:
    """The best solution from `poses` of the second slice and from poses that fit the outlines.

    With `keep_first`, as on a symmetric tissue, the first pose stands unless another is clearly better.
    """
    hysteresis = _CLEARLY if keep_first else 0.0
    if problem.alpha == 0:
        return fgw.solve(_posed(problem, poses[0]))
    if problem.is_small:
        problem = replace(problem, cost=problem.cost_block(*map(np.arange, (len(problem.a), len(problem.b)))))
        poses = _with_outline_poses(problem, poses, mirror)
        starts = [*((pose, geometry.by_pose) for pose in poses), (poses[0], geometry.by_eccentricity)]
        drafts = spread(lambda start: fgw.solve(_posed(problem, start[0]), start[1], max_rounds=1), starts)
        values = _objectives(problem, dict(enumerate(drafts)), mirror, hysteresis)
        best = sorted(values, key=values.__getitem__)[:2]
        finalists = [number for number in best if values[number] <= 1.04 * abs(values[best[0]])]
        solved = spread(
            lambda number: fgw.solve(problem, None, drafts[number].plan, tolerance=1e-3), finalists
        )
        finals = dict(zip(finalists, solved, strict=True))
    else:  # pooling blurs F, so a rival must beat the first pose in full
        with ThreadPoolExecutor(1) as thread:
            rival = thread.submit(_rival, problem, poses, mirror)
            finals = {0: fgw.solve(_posed(problem, poses[0]))} | rival.result()
    return finals[_best(problem, finals, mirror, hysteresis)]


def _rival(problem: Problem, poses: list[Transform], mirror: bool | None) -> dict[int, fgw.Solution]:
    """The solution from the pose that clearly does best on pooled spots, unless that is the first."""
    draft = _pooled(problem, _DRAFT)
    poses = _with_outline_poses(draft, poses, mirror)
    drafts = {number: fgw.solve(_posed(draft, pose), max_rounds=1) for number, pose in enumerate(poses)}
    best = _best(draft, drafts, mirror, _CLEARLY)
    return {best: fgw.solve(_posed(problem, poses[best]))} if best else {}


def _posed(problem: Problem, pose: Transform) -> Problem:
    return replace(problem, b=pose.apply(problem.b))


def _best(problem: Problem, solutions: dict[int, fgw.Solution], mirror: bool | None, margin: float) -> int:
    if len(solutions) == 1:
        return min(solutions)
    values = _objectives(problem, solutions, mirror, margin)
    return min(values, key=values.__getitem__)


def _objectives(
    problem: Problem, solutions: dict[int, fgw.Solution], mirror: bool | None, margin: float
) -> dict[int, float]:
    """F by start, raised by the share `margin` for all but the first start.

    It is infinite for a forbidden mirror image: F cannot tell one, so a descent may end there.
    """
    values = {}
    for number, solution in solutions.items():
        entries = solution.plan.tocoo()
        fit = procrustes(problem.b[entries.col], problem.a[entries.row], entries.data)
        value = problem.objective(solution.plan) if mirror in (None, fit.mirrored) else np.inf
        values[number] = value * (1 + margin if number else 1)
    return values


def _pooled(problem: Problem, n_groups: int) -> Problem:
    labels_a, labels_b = (points.group(side, n_groups, rounds=1) for side in (problem.a, problem.b))
    return problem.coarse(labels_a, labels_b, expression=True)


def _with_outline_poses(problem: Problem, poses: list[Transform], mirror: bool | None) -> list[Transform]:
    """`poses` and, if all mass must move, those that fit the outlines; none within 8 degrees of an earlier one."""
    kept: list[Transform] = []
    for pose in poses + ([] if problem.is_partial else _outline_poses(_pooled(problem, _SKETCH), mirror)):
        if all(pose.mirrored != other.mirrored or abs((pose @ other.inverse()).angle) > 8 for other in kept):
            kept.append(pose)
    return kept


def _outline_poses(sketch: Problem, mirror: bool | None) -> list[Transform]:
    """The turns about the centres of mass at which moving everything costs least."""
    middle_a, middle_b = sketch.supply @ sketch.a, sketch.demand @ sketch.b
    rows, columns = np.indices((len(sketch.a), len(sketch.b))).reshape(2, -1)
    expression = (1 - sketch.alpha) * sketch.cost_on(rows, columns)
    hands = [False, True] if mirror is None else [mirror]
    linears = [rotation(2 * np.pi * step / _ANGLES, mirror=hand) for hand in hands for step in range(_ANGLES)]
    values, flows = np.empty(len(linears)), np.zeros(len(rows))
    for number, linear in enumerate(linears):
        moved = geometry.all_gaps(sketch.a - middle_a, (sketch.b - middle_b) @ linear.T).ravel()
        costs = expression + sketch.alpha * moved
        flows = transport(rows, columns, costs, sketch.supply, sketch.demand, flows > 0)[0]
        values[number] = flows @ costs
    around = values.reshape(len(hands), _ANGLES)
    is_dip = ((around <= np.roll(around, 1, axis=1)) & (around <= np.roll(around, -1, axis=1))).ravel()
    dips = np.flatnonzero(is_dip & (values <= 1.5 * values.min()))
    best = dips[np.argsort(values[dips], kind="stable")[:3]]
    return [Transform.similarity(linears[index], middle_a - linears[index] @ middle_b) for index in best]
