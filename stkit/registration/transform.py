"""Maps of the plane that apply to any points, invert, compose and save as arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy import ndimage
from scipy.interpolate import BSpline

from stkit._core.points import nearest, thinned
from stkit.errors import InputError
from stkit.registration import constants as const
from stkit.registration.tissue import on_tissue, pieces


def rotation(angle: float, *, mirror: bool = False) -> np.ndarray:
    """The matrix that turns by `angle` radians, after flipping y if `mirror`."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin], [sin, cos]]) * [1, -1 if mirror else 1]


def _affine(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


@dataclass(frozen=True)
class Warp:
    """A cubic B-spline displacement of the plane.

    With a steepness below 1 the displacement is a contraction, so the map cannot fold and iteration inverts it.
    """

    to_lattice: np.ndarray  # 3 × 3 similarity from points to lattice indices
    controls: np.ndarray  # 2 × rows × columns, in lattice units
    inverted: bool = False

    @property
    def steepness(self) -> float:
        """An upper bound on the norm of the displacement's Jacobian."""
        padded = np.pad(self.controls, [(0, 0), (1, 1), (1, 1)], mode="edge")
        along = (np.diff(padded, axis=1)[:, :, :-1], np.diff(padded, axis=2)[:, :-1])
        return float(
            np.sqrt(np.add(*(ndimage.maximum_filter((step**2).sum(axis=0), 5) for step in along)).max())
        )

    def apply(self, points: np.ndarray) -> np.ndarray:
        """Move n × 2 points."""
        target = _affine(self.to_lattice, points)
        shift = self._displacement(target)
        if self.inverted:
            for _ in range(int(np.log(1e-12) / np.log(const.STEEPEST))):
                previous, shift = shift, self._displacement(target - shift)
                if not (np.abs(shift - previous) > 1e-11).any():
                    break
            shift = -shift
        return points + shift @ np.linalg.inv(self.to_lattice[:2, :2]).T

    def inverse(self) -> "Warp":
        """The warp that undoes this one."""
        return replace(self, inverted=not self.inverted)

    def seen_through(self, matrix: np.ndarray) -> "Warp":
        """The same warp, for points that `matrix` has yet to move."""
        return replace(self, to_lattice=self.to_lattice @ matrix)

    def _displacement(self, indices: np.ndarray) -> np.ndarray:
        inside = np.clip(indices, -2, np.add(self.controls.shape[1:], 1)).T
        return np.column_stack(
            [
                ndimage.map_coordinates(axis, inside, order=3, prefilter=False, mode="nearest")
                for axis in self.controls
            ]
        )


@dataclass(frozen=True)
class Pieces:
    """A rigid move for each separate piece of tissue. A point moves with the piece of its nearest anchor."""

    anchors: np.ndarray
    labels: np.ndarray  # each anchor's piece
    matrices: np.ndarray  # pieces × 3 × 3

    def apply(self, points: np.ndarray) -> np.ndarray:
        """Move n × 2 points."""
        own = self.matrices[self.labels[nearest(self.anchors, np.nan_to_num(points))[1][:, 0]]]
        return np.einsum("nij,nj->ni", own[:, :2, :2], points) + own[:, :2, 2]

    def inverse(self) -> "Pieces":
        """The moves that undo these."""
        return Pieces(self.apply(self.anchors), self.labels, np.linalg.inv(self.matrices))

    def seen_through(self, matrix: np.ndarray) -> "Pieces":
        """The same moves, for points that `matrix` has yet to move."""
        back = np.linalg.inv(matrix)
        return Pieces(_affine(back, self.anchors), self.labels, back @ self.matrices @ matrix)


@dataclass(frozen=True)
class Transform:
    """Warps and moves of pieces, in order, and then a rotation, mirror, scale and shift. `outer @ inner` composes."""

    matrix: np.ndarray  # 3 × 3, homogeneous
    warps: tuple[Warp | Pieces, ...] = ()

    @classmethod
    def similarity(cls, linear: np.ndarray | None = None, shift: np.ndarray | float = 0.0) -> "Transform":
        """The map `linear @ point + shift`; the identity by default."""
        matrix = np.eye(3)
        matrix[:2, :2] = np.eye(2) if linear is None else linear
        matrix[:2, 2] = shift
        return cls(matrix)

    def apply(self, points: Any) -> np.ndarray:
        """Move points, given as an array whose last axis is x and y."""
        given = np.asarray(points, dtype=np.float64)
        if given.shape[-1:] != (2,):
            raise InputError(f"Points have shape {given.shape}. Pass x and y along the last axis.")
        warped = reduce(lambda moved, warp: warp.apply(moved), self.warps, given.reshape(-1, 2))
        return _affine(self.matrix, warped).reshape(given.shape)

    def inverse(self) -> "Transform":
        """The transform that undoes this one."""
        undo = tuple(warp.inverse() for warp in reversed(self.warps))
        return Transform(np.eye(3), undo) @ Transform(np.linalg.inv(self.matrix))

    def __matmul__(self, inner: "Transform") -> "Transform":
        carried = tuple(warp.seen_through(inner.matrix) for warp in self.warps)
        return Transform(self.matrix @ inner.matrix, inner.warps + carried)

    @property
    def rigid(self) -> "Transform":
        """This transform without its smooth warps. It changes no shape or relative size."""
        return Transform(self.matrix, tuple(stage for stage in self.warps if isinstance(stage, Pieces)))

    @property
    def warped(self) -> bool:
        """Whether it holds a smooth warp."""
        return any(isinstance(stage, Warp) for stage in self.warps)

    @property
    def n_pieces(self) -> int:
        """How many pieces of tissue it moves separately."""
        return max((len(stage.matrices) for stage in self.warps if isinstance(stage, Pieces)), default=1)

    @property
    def mirrored(self) -> bool:
        """Whether it turns the plane face down."""
        return bool(np.linalg.det(self.matrix) < 0)

    @property
    def scale(self) -> float:
        """Output units for each input unit."""
        return float(f"{np.hypot(*self.matrix[:2, 0]):.10g}")  # the last digits would depend on the angle

    @property
    def angle(self) -> float:
        """Degrees turned, from x towards y, after any mirroring of y."""
        return float(np.degrees(np.arctan2(self.matrix[1, 0], self.matrix[0, 0])))

    def to_arrays(self) -> dict[str, Any]:
        """Nested arrays that h5ad can store."""
        return {
            "matrix": self.matrix,
            "warps": {str(n): vars(warp).copy() for n, warp in enumerate(self.warps)},
        }

    @classmethod
    def from_arrays(cls, stored: Mapping[str, Any]) -> "Transform":
        """Undo `to_arrays`."""
        stages = [stored["warps"][str(n)] for n in range(len(stored["warps"]))]
        return cls(
            stored["matrix"], tuple((Pieces if "anchors" in parts else Warp)(**parts) for parts in stages)
        )


@dataclass(frozen=True)
class Lattice:
    """The smooth displacements that a warp over some points is built from: cosines, damped as they get finer."""

    to_lattice: np.ndarray
    modes: np.ndarray  # nodes × nodes × modes

    @classmethod
    def around(cls, points: np.ndarray) -> "Lattice":
        low, high = points.min(axis=0), points.max(axis=0)
        rim = 2  # nodes, as far as a cubic spline reaches
        step = max((high - low).max(), 1e-12) / (const.NODES - 1 - 2 * rim)
        frame = Transform.similarity(np.eye(2) / step, (const.NODES - 1) / 2 - (low + high) / 2 / step)
        across, down = np.indices((const.FINEST, const.FINEST)).reshape(2, -1)
        frequency = np.hypot(across, down)
        kept = frequency < const.FINEST
        middles = (np.arange(const.NODES) + 1 / 2) / const.NODES
        waves = np.cos(np.pi * np.outer(middles, np.arange(const.FINEST)))
        amplitudes = (1 + (frequency[kept] / 2) ** 2) ** const.SPECTRUM
        return cls(frame.matrix, waves[:, None, across[kept]] * waves[:, down[kept]] * amplitudes)

    def basis(self, points: np.ndarray) -> np.ndarray:
        """Each mode's value at each point."""
        indices = np.clip(_affine(self.to_lattice, points), 1, const.NODES - 2)
        knots = np.arange(-2.0, const.NODES + 2)
        across, down = (
            BSpline.design_matrix(axis, knots, 3).toarray().astype(np.float32) for axis in indices.T
        )
        weights = (across[:, :, None] * down[:, None]).reshape(len(points), -1)
        return weights @ self.modes.reshape(const.NODES**2, -1).astype(np.float32)

    def warp(self, weights: np.ndarray) -> Transform:
        """The warp with these 2 × modes weights, calmed wherever it comes near to folding."""
        warp = Warp(self.to_lattice, np.moveaxis(self.modes @ weights.T, 2, 0) * self.to_lattice[0, 0])
        while warp.steepness > const.STEEPEST:
            calmer = ndimage.gaussian_filter(warp.controls, 1 / 2, mode="nearest", axes=(1, 2))
            warp = replace(warp, controls=calmer)
        return Transform(np.eye(3), (warp,))


def approximate(source: np.ndarray, target: np.ndarray, *, like: Transform, warp: bool) -> Transform:
    """One pose, with the scale, handedness and pieces of `like`, and at most one warp, from `source` to `target`."""
    pose = procrustes(source, target, mirror=like.mirrored, scale=like.scale)
    if like.n_pieces > 1 and (labels := pieces(source)).any():
        goal = pose.inverse().apply(target)
        moves = [procrustes(source[labels == k], goal[labels == k]).matrix for k in range(labels.max() + 1)]
        pose = Transform(pose.matrix, (Pieces(source, labels, np.array(moves)),))
    if not warp:
        return pose
    some = thinned(on_tissue(source), const.NODES**2 * 2)
    placed = pose.apply(source[some])
    lattice = Lattice.around(placed)
    basis, left_over = lattice.basis(placed).astype(np.float64), target[some] - placed
    weights = np.linalg.solve(basis.T @ basis + 1e-4 * np.eye(basis.shape[1]), basis.T @ left_over)
    return lattice.warp(weights.T) @ pose


def procrustes(
    source: np.ndarray,
    target: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    mirror: bool | None = None,
    scale: float | None = 1.0,
) -> Transform:
    """The similarity T that minimises Σ weights · ‖target − T(source)‖².

    `mirror` and `scale` are fitted when `None`, and otherwise held at the value given.
    """
    weights = np.full(len(source), 1 / len(source)) if weights is None else weights / weights.sum()
    source_mean, target_mean = weights @ source, weights @ target
    centred = source - source_mean
    left, strengths, right = np.linalg.svd((target - target_mean).T @ (centred * weights[:, None]))
    if mirror is None and strengths[1] <= 1e-9 * strengths[0]:
        mirror = False  # points on a line fit either way up
    if mirror is not None and (np.linalg.det(left @ right) < 0) != mirror:
        left[:, 1] *= -1
        strengths[1] *= -1
    if scale is None:
        scale = strengths.sum() / (weights @ (centred**2).sum(axis=1))
    linear = scale * left @ right
    return Transform.similarity(linear, target_mean - linear @ source_mean)
