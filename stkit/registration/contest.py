"""Candidate transforms of one pair, and the one score that ranks them.

score = log prior − z² / 2, where z is how many standard errors a candidate's predictive gain lies below the highest.
Candidates that lie close together are one answer. An answer's shortfall always counts in full. Within an answer,
a pose whose outlines coincide is forgiven part of its shortfall if the shared pattern is faint, since real
differences between the sections then move the best fit.
"""

from dataclasses import dataclass

import numpy as np

from stkit._core.threads import spread
from stkit.registration.prior import SCALE_STEP, Prior
from stkit.registration.refine import Fit, Fitter
from stkit.registration.score import Prediction
from stkit.registration.transform import Transform

ANOTHER_ANSWER = 0.12  # of the larger slice's width: about where an error stops being a small one
# Stiffnesses, each with its log prior odds against no warp. The first suits DLPFC and the hypothalamus best.
_STIFFNESSES = {4e3: 1.0, 500.0: -1.0}
_SAME_OUTLINE = 0.03  # of the radius; BaristaSeq's sections, which were cut to one outline, are within it
_FAINT_WARP = (
    4.0  # nats against bending out of coinciding outlines on a faint pattern: what coinciding is worth
)
_RESOLUTION = 0.2  # of the kernel's width: rigid copies get warps under half of that


@dataclass(frozen=True)
class Candidate:
    """A transform, its prediction, and its log prior. A warp's prediction is of patches left out of its fit."""

    transform: Transform
    prediction: Prediction
    log_prior: float
    trust: float = 1.0  # how much of its shortfall within its answer counts
    bending: tuple[Fit, float] | None = None  # a warp's fit to half the patches, and its stiffness

    @property
    def gain(self) -> float:
        return float(self.prediction.gains.sum())

    def shortfall(self, better: "Candidate") -> float:
        """z² / 2. Uneven gains inflate the standard error of a large shortfall, so it counts in proportion too."""
        z = better.prediction.lead_over(self.prediction)
        return z**2 / 2 * (abs(better.gain) + 1) / (max(self.gain, 0) + 1)


def answer_radius(prior: Prior, scale: float) -> float:
    """How far apart two transforms may put the spots and still be one answer."""
    return ANOTHER_ANSWER * np.sqrt(max(prior.a.area, prior.b.area * scale**2))


class Contest:
    """The candidates so far. `trust`, up to 1, says how distinctive the slices' shared pattern is."""

    def __init__(self, prior: Prior, fitter: Fitter, trust: float = 1.0) -> None:
        self.prior, self.fitter, self.target, self.trust = prior, fitter, fitter.target, trust
        self.candidates: list[Candidate] = []

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=self.score)

    def score(self, one: Candidate) -> float:
        top, champion = (
            max(self.candidates, key=lambda other: other.gain),
            self.champion(one, self.candidates),
        )
        return one.log_prior - champion.shortfall(top) - one.trust**2 * one.shortfall(champion)

    def rivals(self, chosen: Candidate, among: list[Candidate]) -> list[Candidate]:
        """The candidates that are another answer than `chosen`."""
        return [one for one in among if self._distance(chosen, one) > 1]

    def lead(self, chosen: Candidate, outsiders: list[Candidate]) -> float:
        """By how many standard errors the answer `chosen` leads every other one, on expression alone."""
        peers = [one for one in self.candidates if chosen.bending or not one.bending]
        champion, favourite = (self.champion(chosen, group) for group in (peers, self.candidates))
        leads = [
            champion.prediction.lead_over(one.prediction) for one in self.rivals(chosen, peers + outsiders)
        ]
        if (
            self._distance(chosen, favourite) > 2 / 3
        ):  # the prior has moved it most of the way to another answer
            leads.append(chosen.prediction.lead_over(favourite.prediction))
        return min(leads, default=np.inf)

    def enter_poses(self, starts: list[Transform], *, by_outline: bool) -> None:
        """Refine rigid poses. Each also enters as it came or, if `by_outline`, as moved to fit the outlines."""
        sample = self.target.levels[len(self.target.levels) // 2]
        distinct: list[Transform] = []
        for fit in spread(self.fitter.rough_pose, starts):
            gaps = (np.abs(fit.apply(sample) - other.apply(sample)).max() for other in distinct)
            if min(gaps, default=np.inf) > self.target.width:
                distinct.append(fit)
        fits = spread(self.fitter.fine_pose, distinct)
        for fit in [*fits, *(map(self.prior.by_outline, fits) if by_outline else starts)]:
            self._enter(fit)

    def enter_scales(self, start: Transform) -> None:
        """Let the scale go free, and then hold it at each likely one nearby."""
        free = self.fitter.fine_pose(self.fitter.rough_pose(start, free_scale=True), free_scale=True)
        self._enter(free)
        middle = self.target.xy.mean(axis=0)
        for growth in np.array(list(self.prior.scales)) / free.scale:
            if abs(np.log(growth)) < np.log(SCALE_STEP):
                held = free @ Transform.similarity(growth * np.eye(2), middle * (1 - growth))
                self._enter(self.fitter.fine_pose(held))

    def enter_warps(self, start: Candidate) -> None:
        """Try ever softer warps, for as long as they predict held-out patches better."""
        previous = start
        for stiffness, places, fit in self.fitter.held_out(start.transform, list(_STIFFNESSES)):
            prediction = self.target.predict(places)
            if prediction.distance_from(start.prediction) < _RESOLUTION * self.target.width:
                break
            log_prior = start.log_prior + _STIFFNESSES[stiffness] - _FAINT_WARP * (1 - start.trust)
            warped = Candidate(fit.pose, prediction, log_prior, bending=(fit, stiffness))
            self.candidates.append(warped)
            if warped.gain < previous.gain:
                break
            previous = warped

    def finish(self, candidate: Candidate) -> Transform:
        """The candidate's transform, with any warp fitted to all patches."""
        return self.fitter.warp(*candidate.bending) if candidate.bending else candidate.transform

    def _enter(self, rigid: Transform) -> None:
        prediction = self.target.predict(rigid.apply(self.target.xy))
        trust = self.trust if self.prior.outline_gap(rigid) < _SAME_OUTLINE else 1.0
        self.candidates.append(Candidate(rigid, prediction, self.prior.log_density(rigid), trust))

    def _distance(self, one: Candidate, other: Candidate) -> float:
        return one.prediction.distance_from(other.prediction) / answer_radius(self.prior, one.transform.scale)

    def champion(self, one: Candidate, among: list[Candidate]) -> Candidate:
        """The candidate with the highest gain among those that are the same answer."""
        ranked = sorted([one, *among], key=lambda other: -other.gain)
        return next(other for other in ranked if self._distance(one, other) <= 1)
