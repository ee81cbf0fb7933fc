"""Gauss–Newton fits of a pose, and then of a smooth warp, to two feature fields."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stkit._core import points
from stkit.registration.features import Sites
from stkit.registration.field import Comparison, Field, robust_weights
from stkit.registration.transform import Lattice, Transform, rotation

# From stiff to soft, with the held-out gain, in standard errors, that each step needs. 4,000 is the usual one.
_STIFFNESSES = {3e4: 0.0, 4e3: -1.5, 700: 3.5, 120: 3.0}
_CROPPED_STIFFNESSES = {7e3: 0.0, 700: 4.5, 120: 3.0}
_PATCH = 36  # sites in a patch that is held out, or tested, as one
_FEW_SITES = 600
_OVERSTEP = 1.3  # noise in the slopes inflates the curvature, which makes plain steps too short
_LANDMARK_SHARE = 0.2  # of all the expression's pull


@dataclass(frozen=True)
class Target:
    """The first slice's field, and sites of the second with features smoothed as widely."""

    field: Field
    xy: np.ndarray
    features: np.ndarray
    goals: np.ndarray  # where landmarks must land; NaN for other sites
    width: float

    @classmethod
    def of(
        cls,
        a: Sites,
        b: Sites,
        scale: float,
        width: float,
        landmarks: np.ndarray | None = None,
        margin: float = 0.2,
    ) -> "Target":
        """`width` is in the first slice's units. Sites closer than that add nothing, so they are thinned."""
        step = max(1, min(int((width / scale / b.pitch) ** 2), len(b.xy) // 200))
        xy = b.xy[points.spatial_order(b.xy)[::step]]
        goals = np.full_like(xy, np.nan)
        if landmarks is not None:
            xy, goals = np.vstack([xy, landmarks[1]]), np.vstack([goals, landmarks[0]])
        return cls(Field(a, width, margin), xy, Field(b, width / scale).at(xy)[0], goals, width)

    @cached_property
    def patches(self) -> np.ndarray:
        return points.group(self.xy, min(max(12, len(self.xy) // _PATCH), 120), rounds=1)

    def compare(self, transform: Transform) -> Comparison:
        return Comparison.of(self.field, transform.apply(self.xy), self.features)

    def information(self, transform: Transform) -> float:
        """Shared information over the overlap, whose size is the geometric mean of both slices' views of it."""
        return self.compare(transform).information * transform.scale

    def agreement(self, transform: Transform) -> float:
        """Shared information for each site in the overlap."""
        comparison = self.compare(transform)
        return float(comparison.information / (comparison.cover.sum() + 1))

    def subset(self, kept: np.ndarray) -> "Target":
        return replace(self, xy=self.xy[kept], features=self.features[kept], goals=self.goals[kept])

    def pulls(
        self, moved: np.ndarray, trust: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each site's 2 × 2 curvature and gradient of the misfit with respect to its place, and new weights."""
        comparison = Comparison.of(self.field, moved, self.features, trust)
        metric = comparison.metric(trust)
        residuals = comparison.residuals(metric)
        trust = robust_weights(residuals)
        slopes = (comparison.slopes.reshape(-1, len(metric)) @ metric).reshape(len(moved), 2, -1)
        weighted = slopes * (comparison.cover * trust)[:, None, None]
        curvature, gradient = (
            np.einsum("nak,nbk->nab", weighted, slopes),
            np.einsum("nak,nk->na", weighted, residuals),
        )
        if (pinned := ~np.isnan(self.goals[:, 0])).any():
            strength = _LANDMARK_SHARE * (np.einsum("naa->", curvature) + 1e-6) / pinned.sum()
            curvature[pinned], gradient[pinned] = (
                strength * np.eye(2),
                strength * (moved - self.goals)[pinned],
            )
        return curvature, gradient, trust

    def improvement(self, old: np.ndarray, new: np.ndarray) -> float:
        """How much better the sites fit at `new` than at `old`, in standard errors over patches."""
        before, after = (Comparison.of(self.field, places, self.features) for places in (old, new))
        gains = sum(
            np.log(robust_weights(after.residuals(metric)) / robust_weights(before.residuals(metric)))
            for metric in (before.metric(), after.metric())
        )
        totals = np.bincount(self.patches, gains * np.minimum(before.cover, after.cover))
        return float(totals.sum() / (totals.std() * np.sqrt(len(totals)) + 1e-6))


def fit_pose(target: Target, pose: Transform, *, free_scale: bool = False, steps: int = 10) -> Transform:
    """Refine a rotation and shift, and perhaps the scale."""
    no_basis = np.empty((len(target.xy), 0), dtype=np.float32)
    return _descend(target, no_basis, (pose, np.empty((2, 0))), 0.0, steps, free_scale)[0]


def fit_warp(
    target: Target, fine: Target, pose: Transform, *, cropped: bool = False, unlikely: bool = False
) -> Transform:
    """Add a warp, fitted on `target` and polished on `fine`, unless held-out patches of tissue speak against it.

    Its stiffness is the usual one unless those patches clearly call for another. A `cropped` slice gets a firmer warp,
    since it must reach far beyond the overlap, and more steps, since little stops its layers from sliding. An
    `unlikely` warp needs strong proof.
    """
    lattice = Lattice.around(target.xy)
    basis = lattice.basis(target.xy)
    order = np.argsort(points.spatial_order(points.averager(target.patches) @ target.xy))
    halves = order[target.patches] % 2 == 0
    pinned = ~np.isnan(target.goals[:, 0])
    unbent = pose, np.zeros((2, basis.shape[1]))
    folds = [unbent, unbent]
    chosen, chosen_places, start = np.inf, target.xy, unbent
    for stiffness, proof in (_CROPPED_STIFFNESSES if cropped else _STIFFNESSES).items():
        places = np.empty_like(target.xy)
        for number, held_out in enumerate((halves, ~halves)):
            kept = ~held_out | pinned
            share = kept.sum() / len(fine.xy)
            fit = folds[number] = _descend(
                target.subset(kept), basis[kept], folds[number], stiffness * share, 4
            )
            places[held_out] = fit[0].apply(target.xy[held_out] + basis[held_out] @ fit[1].T)
        if chosen < np.inf and target.improvement(chosen_places, places) < proof:
            break
        chosen, chosen_places, start = stiffness, places, folds[0]
    fit = _descend(target, basis, start, chosen * len(target.xy) / len(fine.xy), 30 if cropped else 6)
    bent, weights = _descend(fine, lattice.basis(fine.xy), fit, chosen, 10)
    size = (basis @ weights.T).std(axis=0).max() * bent.scale / fine.width
    # Noise alone bends a little, and a small slice a lot, so those warps need proof. The test favours `pose`,
    # which has seen every patch, so a large warp stands unless it is clearly worse.
    proof = 2.8 if unlikely or len(fine.xy) < _FEW_SITES else 1.0 if size < 0.5 else -2.5
    is_real = size > 0.12 and target.improvement(pose.apply(target.xy), chosen_places) > proof
    return bent @ lattice.warp(weights) if is_real else pose


def _descend(
    target: Target,
    basis: np.ndarray,
    start: tuple[Transform, np.ndarray],
    stiffness: float,
    steps: int,
    free_scale: bool = False,
) -> tuple[Transform, np.ndarray]:
    """Minimise the misfit at pose(xy + basis · weights) plus stiffness · ‖weights‖²."""
    pose, weights = start
    middle = target.xy.mean(axis=0)
    x, y = (target.xy - middle).T
    radius = np.sqrt((x**2 + y**2).mean()) + 1e-12
    ones, zeros = np.ones_like(x), np.zeros_like(x)
    # How each site moves, in its own frame, under a unit of shift, turn and growth.
    motions = np.array([[ones, zeros, -y / radius, x / radius], [zeros, ones, x / radius, y / radius]])
    motions = motions[:, : 3 + free_scale].astype(np.float32)
    n_rigid, n_modes = motions.shape[1], basis.shape[1]
    prior = np.concatenate([np.zeros(n_rigid), np.full(2 * n_modes, stiffness / radius**2)])
    trust: np.ndarray | float = 1.0
    for _ in range(steps):
        curvature, gradient, trust = target.pulls(pose.apply(target.xy + basis @ weights.T), trust)
        linear = pose.matrix[:2, :2].astype(np.float32)
        gradient = gradient @ linear
        curvature = (curvature.reshape(-1, 4) @ np.kron(linear, linear)).reshape(-1, 2, 2)
        bent = np.einsum("nab,bpn->apn", curvature, motions)
        rigid = np.einsum("apn,aqn->pq", bent, motions)
        mixed = np.hstack([bent[0] @ basis, bent[1] @ basis])
        xx, xy, yy = ((basis.T * curvature[:, i, j]) @ basis for i, j in ((0, 0), (0, 1), (1, 1)))
        normal = np.block([[rigid, mixed], [mixed.T, np.block([[xx, xy], [xy, yy]])]]).astype(np.float64)
        slope = np.concatenate([np.einsum("apn,na->p", motions, gradient), (gradient.T @ basis).ravel()])
        slope = slope + prior * np.concatenate([np.zeros(n_rigid), weights.ravel()])
        damping = 1e-3 * np.trace(rigid) / n_rigid + 1e-12
        change = -_OVERSTEP * np.linalg.solve(normal + np.diag(np.where(prior > 0, prior, damping)), slope)
        weights = weights + change[n_rigid:].reshape(2, -1)
        turn = rotation(change[2] / radius) * (
            np.exp(np.clip(change[3] / radius, -0.1, 0.1)) if free_scale else 1
        )
        pose = pose @ Transform.similarity(turn, middle + change[:2] - turn @ middle)
        if not n_modes and np.abs(change).max() * pose.scale < (0.004 if free_scale else 0.02) * target.width:
            break
    return pose, weights
