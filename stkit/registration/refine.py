"""Gauss–Newton fits of a pose, and of a smooth warp, to two feature fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from stkit._core import points
from stkit._core.threads import spread
from stkit.registration.field import Comparison, robust_weights
from stkit.registration.score import Target
from stkit.registration.transform import Lattice, Transform, rotation

_STEPS = 3  # on the sites, from a fit to pools; a coarser fit takes twice as many
_OVERSTEP = 1.3  # noise in the slopes inflates the curvature, which makes plain steps too short
_LANDMARK_SHARE = 0.2  # of all the expression's pull


@dataclass(frozen=True)
class Fit:
    """The map pose(xy + basis · weights)."""

    pose: Transform
    weights: np.ndarray = field(
        default_factory=lambda: np.empty((2, 0))
    )  # 2 × modes of the warp; no columns if it is rigid


@dataclass(frozen=True)
class Fitter:
    """Fits the second slice of a target to its first."""

    target: Target
    landmarks: np.ndarray  # 2 × k × 2: places in the first slice, and in the second

    @cached_property
    def lattice(self) -> Lattice:
        return Lattice.around(self.target.xy)

    @property
    def _rough(self) -> int:
        """The finest level with at most a thousand pools."""
        return sum(len(xy) > 1000 for xy in self.target.levels)

    @cached_property
    def _bases(self) -> list[np.ndarray]:
        return [
            self.lattice.basis(np.vstack([xy, self.landmarks[1]]))
            for xy in self.target.levels[: self._rough + 1]
        ]

    def rough_pose(self, start: Transform, *, free_scale: bool = False) -> Transform:
        """Refine a rotation and shift, and perhaps the scale, on at most about a thousand pools."""
        return self._descend(
            Fit(start), self._rough, (6 if free_scale else 2) * _STEPS, free_scale=free_scale
        ).pose

    def fine_pose(self, start: Transform, *, free_scale: bool = False) -> Transform:
        """The same on the sites themselves."""
        return self._descend(Fit(start), 0, _STEPS, free_scale=free_scale).pose

    def held_out(self, pose: Transform, stiffnesses: list[float]) -> Iterator[tuple[float, np.ndarray, Fit]]:
        """For ever softer warps: where each site lands when its patch is left out of the fit, and one such fit."""
        target, basis = self.target, self._bases[0][: len(self.target.xy)]
        patches = points.group(target.xy, min(len(target.xy) // 12 + 2, 100), rounds=1)
        halves = np.argsort(points.spatial_order(points.averager(patches) @ target.xy))[patches] % 2
        folds = [Fit(pose, np.zeros((2, basis.shape[1])))] * 2

        def fit_without(fold: int, stiffness: float) -> Fit:
            fit = self._descend(folds[fold], self._rough, _STEPS, stiffness / 2, seen=halves != fold)
            return self._descend(fit, 0, _STEPS - 1, stiffness / 2, seen=halves != fold)

        for stiffness in stiffnesses:
            folds = spread(partial(fit_without, stiffness=stiffness), (0, 1))
            moved = [fit.pose.apply(target.xy + basis @ fit.weights.T) for fit in folds]
            yield stiffness, np.where(halves[:, None], moved[1], moved[0]), folds[0]

    def warp(self, start: Fit, stiffness: float) -> Transform:
        """The warp fitted to all sites, from coarse to fine."""
        fit = self._descend(
            self._descend(start, self._rough, 2 * _STEPS, stiffness), 0, 2 * _STEPS, stiffness
        )
        return fit.pose @ self.lattice.warp(fit.weights)

    def _pulls(
        self, moved: np.ndarray, level: int, seen: np.ndarray | bool, trust: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pool's 2 × 2 curvature and gradient of the misfit with respect to its place, and new weights."""
        target = self.target
        read = target.field.read(moved)
        values, mass = target.pooled(
            np.hstack([read[:, :-1], target.features]), read[:, -1] * seen, range(level)
        )
        under, slopes_x, slopes_y, own = np.hsplit(values, 4)
        comparison = Comparison.of(under, mass, own, trust)
        metric = comparison.metric(trust)
        residuals = comparison.residuals(metric)
        trust = robust_weights(residuals)
        to_residuals = comparison.standards[0][1][:, None] * metric
        slopes = np.stack([slopes_x @ to_residuals, slopes_y @ to_residuals], axis=1)
        weighted = slopes * (mass * trust)[:, None, None]
        return (
            np.einsum("nak,nbk->nab", weighted, slopes),
            np.einsum("nak,nk->na", weighted, residuals),
            trust,
        )

    def _descend(
        self,
        start: Fit,
        level: int,
        steps: int,
        stiffness: float = 0.0,
        *,
        free_scale: bool = False,
        seen: np.ndarray | bool = True,
    ) -> Fit:
        """Minimise the misfit of the `seen` sites plus stiffness · ‖weights‖²."""
        pose, weights, (goals, marks) = start.pose, start.weights, self.landmarks
        n_sites, n_modes = len(self.target.xy), weights.shape[1]
        sites, pools = (np.vstack([self.target.levels[k], marks]) for k in (0, level))
        site_basis, basis = (
            (self._bases[0], self._bases[level])
            if n_modes
            else (np.empty((len(xy), 0)) for xy in (sites, pools))
        )
        middle = sites.mean(axis=0)
        radius = np.linalg.norm(sites.std(axis=0)) + 1e-12
        x, y = (pools - middle).T / radius
        ones, zeros = np.ones_like(x), np.zeros_like(x)
        # How each pool moves, in its own frame, under a unit of shift, turn and growth.
        motions = np.array([[ones, zeros, -y, x], [zeros, ones, x, y]], np.float32)[:, : 3 + free_scale]
        n_rigid = motions.shape[1]
        prior = np.concatenate([np.zeros(n_rigid), np.full(2 * n_modes, stiffness / radius**2)])
        trust: np.ndarray | float = 1.0
        for _ in range(steps):
            moved = pose.apply(sites + site_basis @ weights.T.astype(np.float32))
            curvature, gradient, trust = self._pulls(moved[:n_sites], level, seen, trust)
            if len(marks):
                strength = _LANDMARK_SHARE * (np.einsum("naa->", curvature) + 1e-6) / len(marks)
                curvature = np.vstack([curvature, np.broadcast_to(strength * np.eye(2), (len(marks), 2, 2))])
                gradient = np.vstack([gradient, strength * (moved[n_sites:] - goals)])
            linear = pose.matrix[:2, :2].astype(np.float32)
            gradient = gradient @ linear
            curvature = (curvature.reshape(-1, 4) @ np.kron(linear, linear)).reshape(-1, 2, 2)
            bent = np.einsum("nab,bpn->apn", curvature, motions)
            normal = np.einsum("apn,aqn->pq", bent, motions).astype(np.float64)
            damping = 1e-3 * np.trace(normal) / n_rigid + 1e-12
            if n_modes:
                mixed = np.hstack([bent[0] @ basis, bent[1] @ basis])
                xx, xy, yy = ((basis.T * curvature[:, i, j]) @ basis for i, j in ((0, 0), (0, 1), (1, 1)))
                normal = np.block([[normal, mixed], [mixed.T, np.block([[xx, xy], [xy, yy]])]])
            slope = np.concatenate([np.einsum("apn,na->p", motions, gradient), (gradient.T @ basis).ravel()])
            slope = slope + prior * np.concatenate([np.zeros(n_rigid), weights.ravel()])
            change = -_OVERSTEP * np.linalg.solve(
                normal + np.diag(np.where(prior > 0, prior, damping)), slope
            )
            weights = weights + change[n_rigid:].reshape(2, -1)
            growth = np.exp(np.clip(change[3] / radius, -0.1, 0.1)) if free_scale else 1
            turn = growth * rotation(change[2] / radius)
            pose = pose @ Transform.similarity(turn, middle + change[:2] - turn @ middle)
            if np.abs(change).max() * pose.scale < (0.004 if free_scale else 0.02) * self.target.width:
                break
        return Fit(pose, weights)
