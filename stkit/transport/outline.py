"""Lay one slice's outline on another's, by the support functions of their convex hulls."""

import numpy as np

from stkit.transport.transform import Transform, rotation

_DIRECTIONS = 180
_MAX_TURN = 15  # degrees
_ALIKE = 0.03  # root mean square gap between outlines, as a share of their radius


def fit_outline(a: np.ndarray, b: np.ndarray, pose: Transform, *, turn: bool = True) -> Transform | None:
    """The pose near `pose` at which the outlines coincide, or None if their shapes differ."""
    angles = np.arange(_DIRECTIONS) * (2 * np.pi / _DIRECTIONS)
    directions = np.array([np.cos(angles), np.sin(angles)])
    turns = np.radians(np.linspace(-_MAX_TURN, _MAX_TURN, 61)) if turn else np.zeros(1)
    reach_a, reach_b = ((side @ directions).max(axis=0) for side in (a, pose.apply(b)))
    gaps = reach_a - np.interp(angles - turns[:, None], angles, reach_b, period=2 * np.pi)
    shifts = gaps @ directions.T * (2 / _DIRECTIONS)
    misfits = np.sqrt(((gaps - shifts @ directions) ** 2).mean(axis=1)) / (reach_a.mean() + 1e-12)
    best = np.argmin(misfits * (1 + np.abs(turns)))  # a round outline gives no reason to turn
    if misfits[best] > _ALIKE:
        return None
    return Transform.similarity(rotation(turns[best]), shifts[best]) @ pose
