"""Decide how one slice lies on another: propose poses, refine each, and take the one with the highest score.

A candidate's gain is how well it predicts expression (see `score`), and its score is

    log prior − z² / 2,

where z is how many standard errors its gain lies below the highest. One that is significantly worse is out.
Fine variants of the winner, such as a warp or another scale, differ along whole patches, which z cannot judge. Among
those, the gain is weighted by how distinct the search found the pattern.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from stkit._core.threads import spread
from stkit.registration import constants as const
from stkit.registration import pose
from stkit.registration.features import Sites
from stkit.registration.prior import Prior
from stkit.registration.refine import Fitter
from stkit.registration.score import Prediction, Target
from stkit.registration.tissue import pieces
from stkit.registration.transform import Pieces, Transform, procrustes
from stkit.registration.verdict import Grounds


@dataclass(frozen=True)
class Registration:
    """The best transform, the best rigid poses that are other answers, and the grounds for a verdict."""

    transform: Transform
    rivals: list[Transform]
    prediction: Prediction
    grounds: Grounds


@dataclass(frozen=True)
class Candidate:
    """A rigid pose, or that of a warp, with the prediction that it makes."""

    pose: Transform
    prediction: Prediction
    log_prior: float


def register(prior: Prior, *, warp: bool, rng: int) -> Registration:
    """Find the transform of the prior's second slice onto its first. With `warp`, pieces of either may move apart."""
    whole = _register(prior, warp, rng)
    if not warp or prior.guides():
        return whole
    rigid, (a, b) = whole.transform.rigid, (prior.a, prior.b)
    held = replace(prior, given=rigid, scale_known=True)
    pieces_a, pieces_b = pieces(a.xy), pieces(b.xy)
    if pieces_a.max() > pieces_b.max():
        (join_a, lead), join_b = _rejoin(held.reversed(), pieces_a, rng), Transform.similarity()
    else:
        (join_b, lead), join_a = _rejoin(held, pieces_b, rng), Transform.similarity()
    if not (join_a.warps or join_b.warps):
        return whole
    a, b = replace(a, xy=join_a.apply(a.xy)), replace(b, xy=join_b.apply(b.xy))
    found = _register(replace(held, a=a, b=b, start=rigid), warp, rng)
    grounds = replace(found.grounds, lead=min(found.grounds.lead, lead))
    return replace(found, transform=join_a.inverse() @ found.transform @ join_b, grounds=grounds)


def refine(prior: Prior, start: Transform, *, warp: bool) -> tuple[Transform, Prediction]:
    """Improve a nearly right pose, without a search."""
    join = Transform(np.eye(3), start.warps)
    prior = replace(prior, b=replace(prior.b, xy=join.apply(prior.b.xy)))
    candidates = Candidates(prior, Target(prior.a, prior.b, start.scale))
    candidates.add_poses([Transform(start.matrix)])
    transform, prediction = candidates.conclude(warp=warp)
    return transform @ join, prediction


class Candidates:
    """The rigid poses that have been tried for one pair."""

    def __init__(self, prior: Prior, target: Target, evidence: float = 1.0) -> None:
        self.prior, self.target, self.fitter = prior, target, Fitter(target, prior.landmarks)
        self.nearby_weight = const.NEARBY_WEIGHT * (evidence**2 - 1)
        self.all: list[Candidate] = []

    def add(self, poses: Iterable[Transform]) -> None:
        for rigid in poses:
            prediction = self.target.predict(rigid.apply(self.target.xy))
            self.all.append(Candidate(rigid, prediction, self.prior.log_density(rigid)))

    def add_poses(self, starts: list[Transform]) -> list[Transform]:
        """Refine rigid poses, and add and return those that stay distinct."""
        distinct: list[Transform] = []
        for fit in spread(self.fitter.rough_pose, starts):
            gaps = (fit.apply(self.fitter.pools) - other.apply(self.fitter.pools) for other in distinct)
            if all(np.abs(gap).max() > self.target.width for gap in gaps):
                distinct.append(fit)
        self.add(fits := spread(self.fitter.fine_pose, distinct))
        return fits

    def add_scales(self) -> None:
        """Let the best pose's scale go free, and then hold it at each likely one nearby."""
        rough = self.fitter.rough_pose(self.leader().pose, free_scale=True)
        free, middle = self.fitter.fine_pose(rough, free_scale=True), self.target.xy.mean(axis=0)
        growths = [scale / free.scale for scale in self.prior.scales]
        held = [
            free @ Transform.similarity(growth * np.eye(2), middle * (1 - growth))
            for growth in growths
            if abs(np.log(growth)) < np.log(const.SCALE_STEP)
        ]
        self.add([free, *spread(self.fitter.fine_pose, held)])

    def conclude(self, *, warp: bool) -> tuple[Transform, Prediction]:
        """The best transform. A warp of the leading pose competes on patches that were left out of its fit."""
        leader = self.leader()
        nearby, bent = self.split(leader.prediction, self.all)[0], None
        if warp:
            bent = replace(leader, prediction=self.target.predict(self.fitter.held_out(leader.pose)))
            if bent.prediction.gain > (1 + const.MODEL_ERROR) * leader.prediction.gain:
                nearby.append(bent)
        per_nat = max(self.nearby_weight, 1) / (abs(_most_gain(nearby).gain) + 1)
        best = max(nearby, key=lambda one: one.log_prior + per_nat * one.prediction.gain)
        return self.fitter.warp(best.pose) if best is bent else best.pose, best.prediction

    def leader(self) -> Candidate:
        """The pose with the most gain in the best answer. An answer has the highest prior of its variants."""
        top = _most_gain(self.all)

        def score(one: Candidate) -> float:
            if (z := top.lead_over(one.prediction)) > const.LEAD:
                return -np.inf
            return max(near.log_prior for near in self.split(one.prediction, self.all)[0]) - z**2 / 2

        return max(self.all, key=score)

    def split(self, chosen: Prediction, among: list[Candidate]) -> tuple[list[Candidate], list[Candidate]]:
        """The candidates that are the same answer as `chosen`, and the others."""
        is_near = [
            chosen.distance_from(one.prediction) <= self.prior.answer_radius(one.pose.scale) for one in among
        ]
        return list(compress(among, is_near)), list(compress(among, np.logical_not(is_near)))


def _most_gain(candidates: list[Candidate]) -> Prediction:
    return max((one.prediction for one in candidates), key=lambda prediction: prediction.gain)


def _register(prior: Prior, warp: bool, rng: int) -> Registration:
    starts, evidence, p_value = pose.propose(prior, rng)
    guides = prior.guides()
    target = Target(prior.a, prior.b, (guides or starts)[0].scale)
    searched = chosen = Candidates(replace(prior, landmarks=prior.landmarks[:, :0]), target, evidence)
    fits = searched.add_poses(starts)
    if guides:
        chosen = Candidates(prior, target, evidence)
        chosen.add_poses(guides)
        chosen.add(guides)
    elif prior.has_drawn_outlines:
        chosen.add(map(prior.by_outline, fits))
    if len(prior.scales) > 1:
        chosen.add_scales()
    transform, prediction = chosen.conclude(warp=warp)

    same, others = chosen.split(chosen.leader().prediction, chosen.all + searched.all * bool(guides))
    others.sort(key=lambda one: -one.prediction.gain)
    rigid, area_b = _most_gain(same), prior.b.area * transform.scale**2
    fullest = max(rigid, prediction, key=lambda one: one.gain)
    grounds = Grounds(
        evidence=evidence,
        p_value=p_value,
        lead=min((rigid.lead_over(one.prediction) for one in others), default=np.inf),
        correlation=prediction.correlation,
        agreement=fullest.agreement,
        shared_area=float(2 * area_b * prediction.cover.mean() / (prior.a.area + area_b)),
        strain=_strain(target.xy, transform, prediction.cover + 1e-9),
    )
    return Registration(transform, [one.pose for one in others], fullest, grounds)


def _rejoin(prior: Prior, labels: np.ndarray, rng: int) -> tuple[Transform, float]:
    """Moves that put the second slice's pieces where they belong beside each other, and the least lead among them.

    `prior.given` lays the whole slice on the first. A piece moves if, registered alone, it predicts clearly better.
    """
    b, whole = prior.b, prior.given
    moves, leads = np.tile(np.eye(3), (labels.max() + 1, 1, 1)), []
    for number in range(len(moves)) if len(moves) > 1 else ():
        piece = Sites(b.xy[labels == number], b.features[labels == number], b.on_grid)
        own, target = _register(replace(prior, b=piece), False, rng), Target(prior.a, piece, whole.scale)
        in_place = target.predict(whole.apply(target.xy))
        if own.grounds.is_alike and own.prediction.lead_over(in_place) > const.LEAD:
            moves[number] = (whole.inverse() @ own.transform).matrix
            is_far = own.prediction.distance_from(in_place) > prior.answer_radius(whole.scale)
            leads.append(own.grounds.lead if is_far else np.inf)
    stages = (Pieces(b.xy, labels, moves),) if leads else ()
    return Transform(np.eye(3), stages), min(leads, default=np.inf)


def _strain(xy: np.ndarray, transform: Transform, cover: np.ndarray) -> float:
    """How far the overlap is from its best rigid fit, as a share of its radius."""
    moved = transform.apply(xy)
    rigid = procrustes(xy, moved, cover, mirror=transform.mirrored, scale=transform.scale).apply(xy)
    radii = cover @ (moved - np.average(moved, axis=0, weights=cover)) ** 2
    return float(np.sqrt((cover @ (moved - rigid) ** 2).sum() / (radii.sum() + 1e-30)))
