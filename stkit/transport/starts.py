"""F is not convex, so solve from several poses and keep the best."""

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
_DRAFT = 300  # groups on which a large problem's starts compete


def solve_from_best(
    problem: Problem, poses: list[Transform], mirror: bool | None, *, hysteresis: float
) -> fgw.Solution:
    """The best solution from `poses` of the second slice and from poses that fit the outlines.

    The first pose stands unless another lowers F by more than the share `hysteresis`.
    """

    def solve(
        within: Problem, pose: Transform, start: geometry.Profiles = geometry.by_pose, rounds: int = 60
    ) -> fgw.Solution:
        return fgw.solve(replace(within, b=pose.apply(within.b)), start, max_rounds=rounds)

    def marks(
        within: Problem, solutions: list[fgw.Solution], numbers: list[int], margin: float
    ) -> np.ndarray:
        values = [_objective(within, solution, mirror) for solution in solutions]
        return np.array(values) * np.where(numbers, 1 + margin, 1)

    if problem.alpha == 0:
        return solve(problem, poses[0])
    if problem.is_small:
        problem = draft = replace(
            problem, cost=problem.cost_block(np.arange(len(problem.a)), np.arange(len(problem.b)))
        )
    else:
        draft = _pooled(problem, _DRAFT)
    poses = _distinct(
        poses if problem.is_partial else poses + _outline_poses(_pooled(draft, _SKETCH), mirror)
    )
    starts: list[tuple[Transform, geometry.Profiles]] = [(pose, geometry.by_pose) for pose in poses]
    if problem.is_small:
        starts.append((poses[0], geometry.by_eccentricity))
    drafts = spread(lambda start: solve(draft, *start, rounds=1), starts)
    first_marks = marks(draft, drafts, list(range(len(starts))), hysteresis if problem.is_small else 0.03)
    order = np.argsort(first_marks, kind="stable").tolist()
    if problem.is_small:
        finalists = [number for number in order[:2] if first_marks[number] <= 1.04 * abs(first_marks.min())]
        finals = spread(
            lambda number: fgw.solve(problem, None, drafts[number].plan, tolerance=1e-3), finalists
        )
    else:  # pooling blurs F, so a rival must beat the first pose in full
        finalists = sorted({0, order[0]})
        finals = spread(lambda number: solve(problem, poses[number]), finalists)
    return finals[0] if len(finals) == 1 else finals[np.argmin(marks(problem, finals, finalists, hysteresis))]


def _objective(problem: Problem, solution: fgw.Solution, mirror: bool | None) -> float:
    """F, or infinity for a forbidden mirror image: F cannot tell one, so a descent may end there."""
    entries = solution.plan.tocoo()
    if (
        mirror is not None
        and procrustes(problem.b[entries.col], problem.a[entries.row], entries.data).mirrored != mirror
    ):
        return np.inf
    return problem.objective(solution.plan)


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
