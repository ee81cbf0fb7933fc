"""What is known about a pose before expression is read."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from stkit._core import points
from stkit.registration import constants as const
from stkit.registration.features import Sites
from stkit.registration.transform import Transform, procrustes, rotation

_ANGLES = np.linspace(0, 2 * np.pi, const.DIRECTIONS, endpoint=False)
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

    @property
    def has_drawn_outlines(self) -> bool:
        """Imaged cells lie in a window that may follow the anatomy. An array's edge says nothing of the tissue."""
        return not (self.a.on_grid or self.b.on_grid)

    @cached_property
    def scales(self) -> dict[float, float]:
        """The likely scales, each with its relative tolerance. If there is only one, no other is possible."""
        given = {self.given.scale: const.EXACT}
        if self.scale_known:
            return given
        if not (self.a.on_grid and self.b.on_grid):
            return given | {self.a.pitch / self.b.pitch * (1 + 1e-9): const.SIMILAR}
        equal_spacing = _step(self.a) / _step(self.b)
        is_same = abs(np.log(equal_spacing / self.given.scale)) < const.SAME_SPACING
        return given if is_same else given | {equal_spacing: const.EXACT}

    def log_density(self, transform: Transform) -> float:
        """Up to a constant. Tails are heavy, so that clear expression overrules any of the terms."""
        relative = transform @ self.given.inverse()
        upright = 2 * np.pi * _cauchy(np.radians(relative.angle), np.radians(const.UPRIGHT))
        orientation = 1 / const.AS_MOUNTED if relative.mirrored else 1 + const.AS_MOUNTED * upright
        scale = sum(_cauchy(np.log(transform.scale / likely), width) for likely, width in self.scales.items())
        gaps = (self._reach_a - _reach(transform.apply(self._hull_b))) / (abs(self._reach_a.mean()) + 1e-12)
        coincidence = np.exp(-(gaps**2).mean() / (2 * const.SAME_OUTLINE**2)) * self.has_drawn_outlines
        return float(np.log(orientation * scale * (1 + const.OUTLINE_ODDS * coincidence)))

    def by_outline(self, pose: Transform) -> Transform:
        """The pose near `pose` at which the convex hulls differ least."""
        for _ in range(const.STEPS):
            reach = _reach(pose.apply(self._hull_b))
            motions = np.column_stack([*_DIRECTIONS, -np.gradient(reach, _ANGLES)])
            *shift, turn = np.linalg.lstsq(motions, self._reach_a - reach)[0]
            pose = Transform.similarity(rotation(turn), np.array(shift)) @ pose
        return pose

    def guides(self) -> list[Transform]:
        """The poses that landmarks or a start dictate: at each likely scale, and both ways up if they are in line."""
        goal, source = self.landmarks
        if not len(goal):
            return [] if self.start is None else [self.start]
        hands = [False, True] if self.mirror is None else [self.mirror]
        scales = [*self.scales, None] if len(self.scales) > 1 else list(self.scales)
        fits = [procrustes(source, goal, mirror=hand, scale=scale) for scale in scales for hand in hands]
        errors = np.array([np.linalg.norm(fit.apply(source) - goal) for fit in fits])
        slack = const.ANOTHER_ANSWER * np.linalg.norm(goal - goal.mean(axis=0))
        return [fit for fit, error in zip(fits, errors, strict=True) if error <= errors.min() + slack]

    def answer_radius(self, scale: float) -> float:
        """How far apart two transforms may put the spots and still be one answer."""
        return const.ANOTHER_ANSWER * np.sqrt(max(self.a.area, self.b.area * scale**2))

    def is_one_answer(self, one: Transform, other: Transform) -> bool:
        gaps = np.linalg.norm(one.apply(self.b.xy) - other.apply(self.b.xy), axis=1)
        return bool(gaps.mean() <= self.answer_radius(one.scale))

    def reversed(self) -> "Prior":
        """The prior over the transforms of `a` onto `b`."""
        return replace(self, a=self.b, b=self.a, given=self.given.inverse())

    @cached_property
    def _reach_a(self) -> np.ndarray:
        return _reach(self.a.xy)

    @cached_property
    def _hull_b(self) -> np.ndarray:
        return self.b.xy[np.unique((self.b.xy @ _DIRECTIONS).argmax(axis=0))]


def _step(sites: Sites) -> float:
    """The spacing of an array. A mean over adjacent spots cancels their jitter; diagonal ones stand in for holes."""
    distances = points.nearest(sites.xy, sites.xy, 1 + 4)[0][:, 1:]
    is_adjacent = distances <= 2 ** (1 / 4) * np.median(distances[:, :2])
    return float(distances[is_adjacent].mean()) or sites.pitch


def _reach(xy: np.ndarray) -> np.ndarray:
    """The support function of the points' convex hull."""
    return (xy @ _DIRECTIONS).max(axis=0)


def _cauchy(value: float, width: float) -> float:
    return width / (np.pi * (width**2 + value**2))
