"""What users and their files say about a pose before expression does."""

from dataclasses import dataclass

import numpy as np

from stkit.registration.transform import Transform, procrustes


@dataclass(frozen=True)
class Prior:
    """What is known about the second slice before looking at expression."""

    given: Transform  # its scale and orientation as supplied
    free_scale: bool = True
    allow_mirror: bool = True
    on_grids: bool = False  # both slices are regular grids, each in units of its spacing
    landmarks: np.ndarray | None = None  # 2 × k × 2: places in the first slice, and in the second
    start: Transform | None = None

    @property
    def mirror(self) -> bool | None:
        """The handedness that a fit must have, if any."""
        return None if self.allow_mirror else self.given.mirrored


def guides_of(prior: Prior, scale: float) -> list[Transform]:
    """Poses that the user's landmarks or starting plan dictate."""
    if prior.landmarks is None:
        return [] if prior.start is None else [prior.start]
    goal, source = prior.landmarks
    hands = [prior.given.mirrored, not prior.given.mirrored][: 1 + prior.allow_mirror]
    fits = [procrustes(source, goal, mirror=hand, scale=None) for hand in hands]
    errors = np.array([np.linalg.norm(fit.apply(source) - goal) for fit in fits])
    possible = errors <= errors.min() + 0.1 * np.linalg.norm(
        goal - goal.mean(axis=0)
    )  # in line, both hands fit
    implied = fits[errors.argmin()].scale
    if prior.free_scale and abs(np.log(implied / scale)) > 0.1:
        scale = implied
    return [
        procrustes(source, goal, mirror=hand, scale=scale)
        for hand, ok in zip(hands, possible, strict=True)
        if ok
    ]
