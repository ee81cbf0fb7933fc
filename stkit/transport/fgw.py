"""Conditional gradient for fused Gromov–Wasserstein transport, from coarse to fine and tile by tile.

With fixed marginals F is concave, so each round takes the whole step to the optimum of the linearised problem.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from stkit._core import points
from stkit._core.threads import spread
from stkit.transport import geometry
from stkit.transport.problem import Problem
from stkit.transport.tiles import Tile, split

_COARSENING = 6
_ANCHORS = 96
FROM_A_POSE = 2e-3  # the tolerance for solves that start at a registered pose
_PATIENCE = 3  # rounds without progress, after which a solve has stalled


@dataclass(frozen=True)
class Solution:
    """A plan, and whether its Frank–Wolfe gap fell below the tolerance. A solve that stalled has not converged."""

    plan: sparse.csr_matrix
    converged: bool


def solve(
    problem: Problem,
    start: geometry.Profiles | None = geometry.by_pose,
    plan: sparse.csr_matrix | None = None,
    *,
    tolerance: float = 2e-4,
    max_rounds: int = 60,
) -> Solution:
    """Descend from the linearisation `start`, with the slices lying roughly on each other.

    `plan` is any feasible plan to begin with; without `start`, the problem is linearised at it.
    Rounds stop when one gains under `tolerance` of the objective.
    """
    if plan is None:
        plan = _first_plan(problem)
    tiles: list[Tile] = []
    best, stalled, converged = np.inf, 0, False
    for number in range(max_rounds):
        if len(tiles) != 1:
            tiles = split(problem, plan, number)
        profiles = (not number and start) or geometry.Anchors.of(plan, problem.a, problem.b, _ANCHORS)
        plan, value, gain = _round(tiles, plan, profiles)
        # Anchors and tiles are redrawn every round, which leaves a floor under the gain.
        stalled = stalled + 1 if value > best * (1 - tolerance) else 0
        best = min(best, value) if number else np.inf
        is_linear = problem.alpha == 0 and len(tiles) == 1
        converged = bool(is_linear or (number and gain <= tolerance * abs(value)))
        if converged or stalled == _PATIENCE:
            break
    return Solution(plan, converged)


def _round(
    tiles: list[Tile], plan: sparse.csr_matrix, profiles: geometry.Profiles
) -> tuple[sparse.csr_matrix, float, float]:
    """Solve the linearised problem. Returns the plan, its linear cost and its gain on the old one."""
    # A lone tile keeps its costs for the next round. One of many works on a copy, which frees them.
    solved = spread(lambda tile: (tile if len(tiles) == 1 else copy(tile)).improve(plan, profiles), tiles)
    rows, columns, flows, values, gains = zip(*solved, strict=True)
    ends = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_matrix((np.concatenate(flows), ends), plan.shape), sum(values), sum(gains)


def _first_plan(problem: Problem) -> sparse.csr_matrix:
    """A feasible plan that moves mass a short way: a coarser problem's, shared out among the spots."""
    shape = len(problem.a), len(problem.b)
    if problem.is_small:
        return sparse.csr_matrix(shape)
    labels_a, labels_b = (
        points.group(side, max(len(side) // _COARSENING, 200), rounds=1) for side in (problem.a, problem.b)
    )
    coarse = problem.coarse(labels_a, labels_b, expression=False)
    plan = _first_plan(coarse)
    for number in range(1 if coarse.is_small else 3):
        plan = _round(split(coarse, plan, number), plan, geometry.by_pose)[0]
    entries = plan.tocoo()
    into_a = _share_out(entries.row, entries.data, labels_a, problem.supply)
    into_b = _share_out(entries.col, entries.data, labels_b, problem.demand)
    mass, (from_a, from_b) = _pair_off(into_a.data, into_b.data)
    return sparse.csr_matrix((mass, (into_a.indices[from_a], into_b.indices[from_b])), shape)


def _share_out(
    groups: np.ndarray, mass: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> sparse.csr_matrix:
    """Entries × spots: split each coarse entry's mass among its group's spots, in proportion to their weights."""
    used = np.bincount(groups, mass, labels.max() + 1) / np.bincount(labels, weights)
    entries, spots = np.argsort(groups, kind="stable"), np.argsort(labels, kind="stable")
    pieces, (entry, spot) = _pair_off(mass[entries], (weights * used[labels])[spots])
    return sparse.csr_matrix((pieces, (entries[entry], spots[spot])), (len(mass), len(labels)))


def _pair_off(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Lay two lists of masses along one line. Returns the overlaps and which item of each list they belong to."""
    ends = [np.cumsum(masses, dtype=np.longdouble).astype(float) for masses in (first, second)]
    cuts = np.sort(np.concatenate([[0], *ends]))
    lengths, middles = np.diff(cuts), (cuts[1:] + cuts[:-1]) / 2
    real = lengths > 1e-13 * cuts[-1]
    return lengths[real], [np.searchsorted(end, middles[real]).clip(max=len(end) - 1) for end in ends]


def solve_within(problem: Problem, plan: sparse.csr_matrix, **options: Any) -> Solution:
    """Improve a plan while every spot keeps the mass that it has there; spots without any stay unmatched."""
    supply, demand = (np.asarray(plan.sum(axis=axis)).ravel() for axis in (1, 0))
    rows, columns = np.flatnonzero(supply), np.flatnonzero(demand)
    inner = replace(problem, a=problem.a[rows], b=problem.b[columns], spots=(rows, columns))
    inner = replace(inner, supply=supply[rows], demand=demand[columns], mass=supply.sum())
    solution = solve(inner, plan=plan[rows][:, columns], **options)
    entries = solution.plan.tocoo()
    whole = sparse.csr_matrix((entries.data, (rows[entries.row], columns[entries.col])), plan.shape)
    return replace(solution, plan=whole)
