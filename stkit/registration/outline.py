"""Lay one slice's outline on another's, by the support functions of their convex hulls."""

import numpy as np

from stkit.registration.transform import Transform, rotation

_DIRECTIONS = 180
_MAX_TURN = 20  # degrees


def fit_outline(
    a: np.ndarray, b: np.ndarray, pose: Transform, *, turn: bool = True
) -> tuple[Transform, float]:
    """The pose near `pose` that best fits the outlines, and the gap left between them as a share of their radius."""
    angles = np.arange(_DIRECTIONS) * (2 * np.pi / _DIRECTIONS)
    directions = np.array([np.cos(angles), np.sin(angles)])
    turns = np.radians(np.linspace(-_MAX_TURN, _MAX_TURN, 81)) if turn else np.zeros(1)
    reach_a, reach_b = ((side @ directions).max(axis=0) for side in (a, pose.apply(b)))
    gaps = reach_a - np.interp(angles - turns[:, None], angles, reach_b, period=2 * np.pi)
    shifts = gaps @ directions.T * (2 / _DIRECTIONS)
    misfits = np.sqrt(((gaps - shifts @ directions) ** 2).mean(axis=1)) / (reach_a.mean() + 1e-12)
    best = np.argmin(misfits * (1 + np.abs(turns)))  # a round outline gives no reason to turn
    return Transform.similarity(rotation(turns[best]), shifts[best]) @ pose, float(misfits[best])
