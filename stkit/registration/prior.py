"""What is known about a pose before expression is read."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from stkit.registration.features import Sites
from stkit.registration.transform import Transform, procrustes, rotation

SCALE_STEP = 1.2  # between the scales of a search; refinement covers the gaps

_AS_MOUNTED = 4.0  # odds against a section mounted face down, and against one mounted at random: a judgement
_UPRIGHT = 5.0  # degrees between sections mounted the same way up: typical of the heart and HER2 series
_OUTLINE_GAPS = (
    0.005,
    0.08,
)  # of the radius: from outlines that coincide to those of real, freely cut neighbours
_EXACT_SCALE = 1e-3  # how far a given scale, or the ratio of two arrays' spacings, is off if it holds at all
_DENSITY = 0.1  # how far the spacing of scattered cells differs between sections, as in BaristaSeq
_SAME_SPACING = (
    0.02  # measured spacings of one platform in one unit differ by less, as in HER2's jittered arrays
)

_ANGLES = np.linspace(0, 2 * np.pi, 180, endpoint=False)
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])


@dataclass(frozen=True)
class Prior:
    """A prior over the transforms of `b` onto `a`."""

    a: Sites
    b: Sites
    given: Transform  # the scale and orientation of `b` as supplied
    scale_known: bool = False
    allow_mirror: bool = True
    landmarks: np.ndarray = field(default_factory=lambda: np.empty((2, 0, 2)))  # places in `a`, and in `b`
    start: Transform | None = None

    @property
    def mirror(self) -> bool | None:
        """The handedness that a fit must have, if any."""
        return None if self.allow_mirror else self.given.mirrored

    @cached_property
    def scales(self) -> dict[float, float]:
        """The likely scales, each with its relative tolerance. If there is only one, no other is possible."""
        if self.scale_known:
            return {self.given.scale: _EXACT_SCALE}
        if not (self.a.on_grid and self.b.on_grid):
            return {self.given.scale: _EXACT_SCALE, self.a.pitch / self.b.pitch * (1 + 1e-9): _DENSITY}
        equal_spacing = self.a.step / self.b.step
        if abs(np.log(equal_spacing / self.given.scale)) < _SAME_SPACING:
            return {self.given.scale: _EXACT_SCALE}
        return {self.given.scale: 10 * _EXACT_SCALE, equal_spacing: _EXACT_SCALE}

    def log_density(self, transform: Transform) -> float:
        """Up to a constant. Tails are heavy, so that clear expression overrules any of the terms."""
        relative = transform.rigid @ self.given.inverse()
        orientation = (
            -np.log(_AS_MOUNTED)
            if relative.mirrored
            else np.log1p(_AS_MOUNTED * 360 * _cauchy(relative.angle, _UPRIGHT))
        )
        scale = np.log(
            sum(_cauchy(np.log(transform.scale / likely), width) for likely, width in self.scales.items())
        )
        # The density of a gap that is equally likely at any magnitude, in the three dimensions of a pose.
        outline = -3 * np.log1p(min(self.outline_gap(transform), _OUTLINE_GAPS[1]) / _OUTLINE_GAPS[0])
        return float(orientation + scale + outline)

    def outline_gap(self, transform: Transform) -> float:
        """The root-mean-square distance between the slices' convex hulls, as a share of their radius."""
        gaps = self._reach_a - _reach(transform.apply(self._hull_b))
        return float(np.sqrt((gaps**2).mean()) / (abs(self._reach_a.mean()) + 1e-12))

    def by_outline(self, pose: Transform) -> Transform:
        """The pose, turned by at most 20° from `pose`, at which the convex hulls differ least."""
        turns = np.radians(np.linspace(-20, 20, 81))
        reach_b = _reach(pose.apply(self._hull_b))
        gaps = self._reach_a - np.interp(_ANGLES - turns[:, None], _ANGLES, reach_b, period=2 * np.pi)
        shifts = gaps @ _DIRECTIONS.T * (2 / len(_ANGLES))
        misfits = np.linalg.norm(gaps - shifts @ _DIRECTIONS, axis=1)
        best = np.argmin(misfits * (1 + np.abs(turns)))  # a round outline gives no reason to turn
        return Transform.similarity(rotation(turns[best]), shifts[best]) @ pose

    def guides(self) -> list[Transform]:
        """The poses that landmarks or a start dictate: at each likely scale, and both ways up if they are in line."""
        goal, source = self.landmarks
        if not len(goal):
            return [] if self.start is None else [self.start]
        hands = [False, True] if self.mirror is None else [self.mirror]
        scales = [*self.scales, None] if len(self.scales) > 1 else list(self.scales)
        fits = [procrustes(source, goal, mirror=hand, scale=scale) for scale in scales for hand in hands]
        errors = np.array([np.linalg.norm(fit.apply(source) - goal) for fit in fits])
        slack = 0.1 * np.linalg.norm(goal - goal.mean(axis=0))
        return [fit for fit, error in zip(fits, errors, strict=True) if error <= errors.min() + slack]

    @cached_property
    def _reach_a(self) -> np.ndarray:
        return _reach(self.a.xy)

    @cached_property
    def _hull_b(self) -> np.ndarray:
        return self.b.xy[np.unique((self.b.xy @ _DIRECTIONS).argmax(axis=0))]


def _reach(xy: np.ndarray) -> np.ndarray:
    """The support function of the points' convex hull."""
    return (xy @ _DIRECTIONS).max(axis=0)


def _cauchy(value: float, width: float) -> float:
    return width / (np.pi * (width**2 + value**2))
