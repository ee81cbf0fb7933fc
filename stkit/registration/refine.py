"""Gauss–Newton fits of a pose, and of a smooth warp, to two feature fields."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from stkit._core import points
from stkit._core.threads import spread
from stkit.registration import constants as const
from stkit.registration.field import Comparison, robust_weights
from stkit.registration.score import Target
from stkit.registration.transform import Lattice, Transform, rotation


@dataclass(frozen=True)
class Fit:
    """The map pose(xy + basis · weights), and the stiffness that holds its weights."""

    pose: Transform
    weights: np.ndarray = field(default_factory=lambda: np.empty((2, 0)))  # 2 × modes; none if it is rigid
    stiffness: float = 0.0


class Fitter:
    """Fits the second slice of a target to its first. `landmarks` are 2 × k × 2 places in each."""

    def __init__(self, target: Target, landmarks: np.ndarray) -> None:
        self.target, self.goals = target, landmarks[0]
        self.coarse = range(sum(len(xy) > const.POOLS for xy in target.levels))
        self.sites, self.pools = (np.vstack([target.levels[k], landmarks[1]]) for k in (0, len(self.coarse)))
        self.lattice = Lattice.around(target.xy)

    @cached_property
    def _bases(self) -> list[np.ndarray]:
        return [self.lattice.basis(xy) for xy in (self.sites, self.pools)]

    def rough_pose(self, start: Transform, *, free_scale: bool = False) -> Transform:
        """Refine a rotation and shift, and perhaps the scale, on pools, which see further than sites."""
        return self._descend(Fit(start), 2 * const.STEPS, pooled=True, free_scale=free_scale).pose

    def fine_pose(self, start: Transform, *, free_scale: bool = False) -> Transform:
        """The same on the sites themselves."""
        return self._descend(Fit(start), const.STEPS, pooled=False, free_scale=free_scale).pose

    def held_out(self, pose: Transform) -> np.ndarray:
        """Where each site lands under a warp that was fitted to the other half of a chequerboard of patches."""
        xy = self.target.xy
        patches = points.group(xy, min(len(xy) // const.PATCH_SITES + 2, const.SQUARES), rounds=1)
        halves = np.argsort(points.spatial_order(points.averager(patches) @ xy))[patches] % 2
        fits = spread(lambda half: self._bend(pose, const.WARP_STEPS, halves != half), (0, 1))
        moved = [self._moved(fit)[: len(xy)] for fit in fits]
        return np.where(halves[:, None], moved[1], moved[0])

    def warp(self, pose: Transform) -> Transform:
        """The warp fitted to all sites."""
        fit = self._bend(pose, 2 * const.WARP_STEPS, True)
        return fit.pose @ self.lattice.warp(fit.weights)

    def _bend(self, pose: Transform, steps: int, seen: np.ndarray | bool) -> Fit:
        """From a stiff fit to pools, to the final one."""
        stiffness = const.STIFFNESS * float(np.mean(seen))
        start = Fit(pose, np.zeros((2, self._bases[0].shape[1])), const.ANNEALING * stiffness)
        rough = self._descend(start, steps, pooled=True, seen=seen)
        return self._descend(replace(rough, stiffness=stiffness), steps, pooled=False, seen=seen)

    def _moved(self, fit: Fit) -> np.ndarray:
        shifts = self._bases[0] @ fit.weights.T.astype(np.float32) if fit.weights.size else 0
        return fit.pose.apply(self.sites + shifts)

    def _pulls(
        self, moved: np.ndarray, pooled: bool, seen: np.ndarray | bool, trust: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The misfit's 2 × 2 curvature and its gradient, side by side, at each pool and landmark. Also new weights."""
        target = self.target
        moved, marks = np.split(moved, [len(target.xy)])
        read = target.field.read(moved)
        values, mass = np.hstack([read[:, :-1], target.features]), read[:, -1] * seen
        if pooled:
            values, mass = target.pooled(values, mass, self.coarse)
        under, *slopes, own = np.split(values, np.arange(1, 4) * target.features.shape[1], axis=1)
        comparison = Comparison.of(under, own, mass * trust)
        residuals = comparison.residuals(under, own)
        trust = robust_weights(residuals)
        terms = np.stack([*(slope @ comparison.maps[0] for slope in slopes), residuals], axis=1)
        pulls = np.einsum("nak,nbk->nab", terms[:, :2], terms) * (mass * trust)[:, None, None]
        if not pooled:
            pulls = target.summed(pulls.reshape(len(pulls), -1), self.coarse).reshape(-1, 2, 3)
        springs = np.dstack([np.tile(np.eye(2), (len(marks), 1, 1)), marks - self.goals])
        strength = const.LANDMARK_SHARE * (np.einsum("naa->", pulls[:, :, :2]) + 1e-6) / max(len(marks), 1)
        return np.vstack([pulls, strength * springs], dtype=np.float32), trust

    def _descend(
        self, fit: Fit, steps: int, *, pooled: bool, free_scale: bool = False, seen: np.ndarray | bool = True
    ) -> Fit:
        """Minimise the misfit of the `seen` sites plus stiffness · ‖weights‖²."""
        middle, radius = self.sites.mean(axis=0), np.linalg.norm(self.sites.std(axis=0)) + 1e-12
        x, y = (self.pools - middle).T / radius
        ones, zeros = np.ones_like(x), np.zeros_like(x)
        # How each pool moves along x and along y, in its own frame, under a unit of shift, turn and growth.
        rigid = np.array([[ones, zeros, -y, x], [zeros, ones, x, y]], np.float32)[:, : 3 + free_scale]
        n_rigid = rigid.shape[1]
        basis = self._bases[1] if fit.weights.size else np.empty((len(x), 0), np.float32)
        penalty = fit.stiffness / radius**2
        trust: np.ndarray | float = 1.0
        for _ in range(steps):
            pulls, trust = self._pulls(self._moved(fit), pooled, seen, trust)
            linear = fit.pose.matrix[:2, :2].astype(np.float32)
            gradient = pulls[:, :, 2] @ linear
            curvature = (pulls[:, :, :2].reshape(len(x), -1) @ np.kron(linear, linear)).reshape(-1, 2, 2)
            pulled = np.einsum("nab,bpn->apn", curvature, rigid)
            of_pose, mixed = np.einsum("apn,aqn->pq", pulled, rigid), np.hstack(list(pulled @ basis))
            xx, xy, yy = ((basis.T * curvature[:, i, j]) @ basis for i, j in ((0, 0), (0, 1), (1, 1)))
            normal = np.block([[of_pose, mixed], [mixed.T, np.block([[xx, xy], [xy, yy]])]]).astype(float)
            damping = const.RIDGE * np.trace(of_pose) / n_rigid + 1e-12
            normal += np.diag(np.repeat([damping, penalty], [n_rigid, fit.weights.size]))
            of_weights = gradient.T @ basis + penalty * fit.weights
            slope = np.r_[np.einsum("apn,na->p", rigid, gradient), of_weights.ravel()]
            change = -const.OVERSTEP * np.linalg.solve(normal, slope)

            most = np.log(const.SCALE_STEP)
            growth = np.exp(most * np.tanh(change[3] / radius / most)) if free_scale else 1
            turn = growth * rotation(change[2] / radius)
            pose = fit.pose @ Transform.similarity(turn, middle + change[:2] - turn @ middle)
            fit = Fit(pose, fit.weights + change[n_rigid:].reshape(2, -1), fit.stiffness)
            if np.abs(change).max() * pose.scale < const.TOLERANCE * self.target.width:
                break
        return fit
