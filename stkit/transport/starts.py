"""F is not convex, so solve from several poses and keep the best."""

from dataclasses import replace

import numpy as np

from stkit.transport import fgw, geometry, points
from stkit.transport.problem import Problem
from stkit.transport.simplex import transport
from stkit.transport.threads import spread
from stkit.transport.transform import Transform, procrustes, rotation

_ANGLES = 24
_SKETCH = 36  # groups on which every turn is tried
_DRAFT = 300  # groups on which a large problem's starts compete


def solve_from_best(
    problem: Problem, poses: list[Transform], mirror: bool | None, *, loyalty: float
) -> fgw.Solution:
    """The best solution from `poses` of the second slice and from poses that fit the outlines.

    The first pose stands unless another lowers F by more than the share `loyalty`.
    """
    if problem.alpha == 0:
        return fgw.solve(replace(problem, b=poses[0].apply(problem.b)))
    if problem.is_small:
        draft = replace(
            problem, cost=problem.cost_block(np.arange(len(problem.a)), np.arange(len(problem.b)))
        )
    else:
        draft, loyalty = _pooled(problem, _DRAFT), 0.03  # pooling blurs F by about this much
    if not problem.is_partial:
        poses = poses + _outline_poses(_pooled(draft, _SKETCH), mirror)
    poses = _distinct(poses)
    starts: list[tuple[Transform, geometry.Profiles]] = [(pose, geometry.by_pose) for pose in poses]
    if problem.is_small:
        starts.append((poses[0], geometry.by_eccentricity))

    def attempt(start: tuple[Transform, geometry.Profiles]) -> tuple[fgw.Solution, float]:
        solution = fgw.solve(replace(draft, b=start[0].apply(draft.b)), start[1], max_rounds=1)
        return solution, score(solution)

    def score(solution: fgw.Solution) -> float:
        entries = solution.plan.tocoo()
        if mirror is not None:
            # F cannot tell a mirror image, so a descent may end in one.
            if procrustes(draft.b[entries.col], draft.a[entries.row], entries.data).mirrored != mirror:
                return np.inf
        return draft.objective(solution.plan)

    if len(starts) == 1:
        return fgw.solve(replace(problem, b=poses[0].apply(problem.b)))
    solutions, values = (list(column) for column in zip(*spread(attempt, starts), strict=True))
    handicaps = np.r_[1, np.full(len(starts) - 1, 1 + loyalty)]
    if not problem.is_small:
        return fgw.solve(replace(problem, b=poses[np.argmin(values * handicaps)].apply(problem.b)))
    marks = values * handicaps
    leaders = [
        index
        for index in np.argsort(marks, kind="stable")[:2].tolist()
        if marks[index] <= 1.04 * abs(marks.min())
    ]
    finished = spread(lambda index: fgw.solve(draft, None, solutions[index].plan), leaders)
    return finished[np.argmin([score(solution) for solution in finished] * handicaps[leaders])]


def _pooled(problem: Problem, n_groups: int) -> Problem:
    return problem.coarse(
        *(points.group(side, n_groups, rounds=1) for side in (problem.a, problem.b)), expression=True
    )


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
    dips = [
        index
        for index in np.argsort(values, kind="stable")
        if is_dip[index] and values[index] <= 1.5 * values.min()
    ]
    return [Transform.similarity(linears[index], middle_a - linears[index] @ middle_b) for index in dips[:3]]


def _distinct(poses: list[Transform]) -> list[Transform]:
    """Drop poses turned within 8 degrees of an earlier one."""
    kept: list[Transform] = []
    for pose in poses:
        if all(pose.mirrored != other.mirrored or abs((pose @ other.inverse()).angle) > 8 for other in kept):
            kept.append(pose)
    return kept
