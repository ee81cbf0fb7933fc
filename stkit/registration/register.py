"""Decide how one slice lies on another: propose transforms, refine each, and take the one with the best score.

score = log prior − z² / 2, where z is how many standard errors a candidate's predictive gain lies below the highest.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import special

from stkit._core import points
from stkit._core.threads import spread
from stkit.registration import pose
from stkit.registration.features import Sites
from stkit.registration.field import smoothing as _smoothing
from stkit.registration.prior import Prior
from stkit.registration.refine import Fit, Fitter
from stkit.registration.score import Prediction, Target
from stkit.registration.transform import Pieces, Transform, procrustes

Verdict = Literal["good", "doubtful", "no match"]

SIGNIFICANCE = 0.01  # for the surrogates' tail probability, and for the lead over another pose
_ALIKE = 0.5  # correlation of regions: real neighbours reach 0.65 to 0.98, and sections of other patients under 0.45
_MAX_STRAIN = 0.15  # of the overlap's radius
ANOTHER_POSE = 0.12  # of the larger slice's width
_STIFFNESSES = {
    4e3: 1.0,
    500.0: -1.0,
}  # each with its log prior odds against no warp: most sections are a little bent
_SAME_OUTLINE = 0.03  # of the radius
_FAINT_WARP = 4.0  # nats against bending a slice out of coinciding outlines, on a faint pattern
_RESOLUTION = 0.2  # of the kernel's width: a smaller warp cannot be told from none
_LEAD = -special.ndtri(SIGNIFICANCE)


@dataclass(frozen=True)
class Candidate:
    """A transform, its prediction, and its log prior. A warp's prediction is of patches left out of its fit."""

    transform: Transform
    prediction: Prediction
    log_prior: float
    trust: float = 1.0  # under 1 where outlines coincide and the pattern is too faint to overrule them
    bending: tuple[Fit, float] | None = None  # a warp's fit to half the patches, and its stiffness


@dataclass(frozen=True)
class Registration:
    """The best transform, rival poses, and the grounds for a verdict."""

    transform: Transform
    rivals: list[Transform]
    evidence: float
    p_value: float
    lead: float  # over the best other pose, in standard errors
    overlap: float  # twice the shared area, over the sum of both slices' areas
    strain: float
    prior: Prior = field(repr=False)
    prediction: Prediction = field(repr=False)

    @property
    def ambiguous(self) -> bool:
        """Whether another pose predicts about as well."""
        return self.lead < _LEAD

    def judge(self, final: Transform) -> tuple[Verdict, str]:
        """The verdict on the transform that the plan ended at, and its reason."""
        guided, significant = bool(self.prior.landmarks.size), self.p_value < SIGNIFICANCE
        xy = self.prior.b.xy
        moved = np.linalg.norm(final.apply(xy) - self.transform.apply(xy), axis=1).mean()
        # A search can always find a small likeness, so one that chance explains must hold over both slices.
        if self.prediction.correlation * (1 if significant else self.overlap) < _ALIKE:
            if guided:
                return "doubtful", "The pose rests on the landmarks; expression does not confirm it."
            return "no match", "The slices agree no better than unrelated tissues do."
        doubts = {
            "The slices look alike, but their pattern is so simple that unrelated tissues could share it.": (
                not significant
            ),
            "Expression alone would place the slice elsewhere.": (
                self.lead < -2 * _LEAD or moved > _another_pose(self.prior, final.scale)
            ),
            "Another pose fits about as well, as on a symmetric or layered tissue. Landmarks would settle it.": (
                self.ambiguous and not guided
            ),
            "The slices agree only under a strong warp. The tissue may be torn or in pieces.": (
                self.strain > _MAX_STRAIN
            ),
        }
        for reason, holds in doubts.items():
            if holds:
                return "doubtful", reason
        return "good", "The slices agree far better than unrelated tissues do, and at no other pose."


def register(prior: Prior, *, warp: bool, rng: int) -> Registration:
    """Find the transform of the prior's second slice onto its first. With `warp`, its pieces may move apart."""
    whole = _register(prior, warp, rng)
    b, rigid = prior.b, whole.transform.rigid
    labels = points.pieces(b.xy) if warp and not prior.guides() else np.zeros(1, int)
    moves, leads = np.tile(rigid.matrix, (labels.max() + 1, 1, 1)), []
    for number in range(len(moves)) if len(moves) > 1 else ():
        piece = Sites(b.xy[labels == number], b.features[labels == number], b.on_grid)
        own = _register(replace(prior, b=piece, given=rigid, scale_known=True), False, rng)
        target = Target(prior.a, piece, rigid.scale)
        in_place = target.predict(rigid.apply(target.xy))
        if own.judge(own.transform)[0] != "no match" and own.prediction.lead_over(in_place) > _LEAD:
            moves[number] = own.transform.matrix
            leads.append(
                own.lead
                if own.prediction.distance_from(in_place) > _another_pose(own.prior, rigid.scale)
                else np.inf
            )
    if not leads:
        return whole
    apart = Transform(np.eye(3), (Pieces(b.xy, labels, np.linalg.inv(rigid.matrix) @ moves),))
    joined = replace(prior, b=replace(b, xy=apart.apply(b.xy)), given=rigid, scale_known=True, start=rigid)
    found = _register(joined, warp, rng)
    return replace(found, transform=found.transform @ apart, lead=min(found.lead, *leads), prior=prior)


def _register(prior: Prior, warp: bool, rng: int) -> Registration:
    starts, evidence, p_value = _propose(prior, rng)
    guides, trust = prior.guides(), float(np.clip(evidence - 2, 0.2, 1))
    target = Target(prior.a, prior.b, (guides or starts)[0].scale)
    searched = Contest(prior, Fitter(target, np.empty((2, 0, 2))), trust)
    searched.enter_poses(starts, by_outline=True)
    contest = searched
    if guides:
        contest = Contest(prior, Fitter(target, prior.landmarks), trust)
        contest.enter_poses(guides, by_outline=False)
    if len(prior.scales) > 1:
        contest.enter_scales(contest.best.transform)
    leader = contest.best
    rivals = sorted(contest.others(leader, contest.candidates), key=contest.score, reverse=True)
    if warp:
        close = rivals and contest.lead(leader, []) < 2 * _LEAD
        for candidate in [leader, *rivals[: bool(close)]]:
            contest.enter_warps(candidate)
    best = contest.best
    transform, cover = contest.finish(best), best.prediction.cover + 1e-9
    area_b = prior.b.area * transform.scale**2
    return Registration(
        transform=transform,
        rivals=[rival.transform for rival in rivals],
        evidence=evidence,
        p_value=p_value,
        lead=contest.lead(best, searched.candidates if guides else []),
        overlap=float(2 * area_b * cover.mean() / (prior.a.area + area_b)),
        strain=_strain(target.xy, transform, cover),
        prior=prior,
        prediction=best.prediction,
    )


def refine(prior: Prior, start: Transform, *, warp: bool) -> tuple[Transform, Prediction]:
    """Improve a nearly right pose, without a search."""
    apart = Transform(np.eye(3), start.warps)
    prior = replace(prior, b=replace(prior.b, xy=apart.apply(prior.b.xy)))
    contest = Contest(prior, Fitter(Target(prior.a, prior.b, start.scale), prior.landmarks), 1.0)
    contest.enter_poses([Transform(start.matrix)], by_outline=False)
    if warp:
        contest.enter_warps(contest.best)
    return contest.finish(contest.best) @ apart, contest.best.prediction


class Contest:
    """Candidate transforms of one pair, and the best of them so far."""

    def __init__(self, prior: Prior, fitter: Fitter, trust: float) -> None:
        self.prior, self.fitter, self.target, self.trust = prior, fitter, fitter.target, trust
        self.candidates: list[Candidate] = []

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=self.score)

    def score(self, candidate: Candidate) -> float:
        """The log prior, less half the squared shortfall of its answer, and less its own within that answer."""
        top, champion = max(self.candidates, key=_gain), self._champion(candidate, self.candidates)
        return (
            candidate.log_prior
            - _shortfall(top, champion)
            - candidate.trust**2 * _shortfall(champion, candidate)
        )

    def others(self, chosen: Candidate, among: list[Candidate]) -> list[Candidate]:
        """The candidates that are another answer than `chosen`."""
        apart = _another_pose(self.prior, chosen.transform.scale)
        far = [one for one in among if chosen.prediction.distance_from(one.prediction) > apart]
        return far

    def lead(self, chosen: Candidate, unguided: list[Candidate]) -> float:
        """By how many standard errors the answer `chosen` leads every other one, on expression alone."""
        rigid = [one for one in self.candidates if chosen.bending or not one.bending]  # like for like
        champion, favourite = (self._champion(chosen, group).prediction for group in (rigid, self.candidates))
        leads = [champion.lead_over(one.prediction) for one in self.others(chosen, rigid + unguided)]
        if (
            chosen.prediction.distance_from(favourite)
            > _another_pose(self.prior, chosen.transform.scale) * 2 / 3
        ):
            leads.append(chosen.prediction.lead_over(favourite))
        return min(leads, default=np.inf)

    def _champion(self, candidate: Candidate, among: list[Candidate]) -> Candidate:
        """The candidate with the highest gain among those that are the same answer."""
        apart = _another_pose(self.prior, candidate.transform.scale)
        ranked = sorted([candidate, *among], key=_gain, reverse=True)
        return next(one for one in ranked if candidate.prediction.distance_from(one.prediction) <= apart)

    def enter_poses(self, starts: list[Transform], *, by_outline: bool) -> None:
        """Refine rigid poses. Each also enters as it came or, if `by_outline`, as moved to fit the outlines."""
        fits: list[Transform] = []
        sample = self.target.levels[len(self.target.levels) // 2]
        for fit in spread(self.fitter.rough_pose, starts):
            if all(
                np.abs(fit.apply(sample) - other.apply(sample)).max() > self.target.width for other in fits
            ):
                fits.append(fit)
        fits = spread(self.fitter.fine_pose, fits)
        for fit in [*fits, *(map(self.prior.by_outline, fits) if by_outline else starts)]:
            self._enter(fit)

    def enter_scales(self, start: Transform) -> None:
        """Let the scale go free, and then hold it at each likely one nearby."""
        free = self.fitter.fine_pose(self.fitter.rough_pose(start, free_scale=True), free_scale=True)
        self._enter(free)
        middle = self.target.xy.mean(axis=0)
        for growth in np.array(list(self.prior.scales)) / free.scale:
            if abs(np.log(growth)) < 0.2:
                held = free @ Transform.similarity(growth * np.eye(2), middle * (1 - growth))
                self._enter(self.fitter.fine_pose(held))

    def enter_warps(self, start: Candidate) -> None:
        """Try ever softer warps, for as long as they predict held-out patches better."""
        gain = _gain(start)
        for stiffness, places, fit in self.fitter.held_out(start.transform, list(_STIFFNESSES)):
            transform, prediction = self.fitter.transform(fit), self.target.predict(places)
            if prediction.distance_from(start.prediction) < _RESOLUTION * self.target.width:
                break
            log_prior = start.log_prior + _STIFFNESSES[stiffness] - _FAINT_WARP * (1 - start.trust)
            self.candidates.append(Candidate(transform, prediction, log_prior, bending=(fit, stiffness)))
            if gain > (gain := _gain(self.candidates[-1])):
                break

    def finish(self, candidate: Candidate) -> Transform:
        """The candidate's transform, with any warp fitted to all patches."""
        return self.fitter.warp(*candidate.bending) if candidate.bending else candidate.transform

    def _enter(self, rigid: Transform) -> None:
        prediction = self.target.predict(rigid.apply(self.target.xy))
        trust = self.trust if self.prior.outline_gap(rigid) < _SAME_OUTLINE else 1.0
        self.candidates.append(Candidate(rigid, prediction, self.prior.log_density(rigid), trust))


def _gain(candidate: Candidate) -> float:
    return float(candidate.prediction.gains.sum())


def _shortfall(better: Candidate, worse: Candidate) -> float:
    """z² / 2. Uneven gains inflate the standard error of a large shortfall, so it counts in proportion as well."""
    z = better.prediction.lead_over(worse.prediction)
    return z**2 / 2 * (abs(_gain(better)) + 1) / (max(_gain(worse), 0) + 1)


def _another_pose(prior: Prior, scale: float) -> float:
    return ANOTHER_POSE * np.sqrt(max(prior.a.area, prior.b.area * scale**2))


def _strain(xy: np.ndarray, transform: Transform, cover: np.ndarray) -> float:
    """How far the overlap is from its best rigid fit, as a share of its radius."""
    moved = transform.apply(xy)
    rigid = procrustes(xy, moved, cover, mirror=transform.mirrored, scale=transform.scale).apply(xy)
    spread_out = cover @ (moved - np.average(moved, axis=0, weights=cover)) ** 2
    return float(np.sqrt((cover @ (moved - rigid) ** 2).sum() / (spread_out.sum() + 1e-30)))


def _propose(prior: Prior, rng: int) -> tuple[list[Transform], float, float]:
    """Starting poses, best first, with the evidence for the best and its tail probability.

    Where the likely scales disagree and none convinces, scales around that of equal area are searched as well.
    """
    mirrors = [False, True] if prior.mirror is None else [prior.mirror]
    equal_area = np.sqrt(prior.a.area / prior.b.area)
    searches: dict[float, pose.Search] = {}

    def search(scales: list[float]) -> tuple[float, float]:
        for scale in scales:
            if all(abs(np.log(scale / tried)) > 0.1 for tried in searches):
                given = Transform.similarity(np.eye(2) * scale / prior.given.scale) @ prior.given
                searches[scale] = pose.search(prior.a, prior.b, given, mirrors, np.random.default_rng(rng))
        # The surrogates get the same choice among scales. Their logs give a Student-t prediction interval.
        chance = np.log(np.max([found.chance for found in searches.values()], axis=0))
        best = max(max(found.evidence[0] for found in searches.values()), 1e-9)
        t = (np.log(best) - chance.mean()) / (chance.std(ddof=1) * np.sqrt(1 + 1 / len(chance)) + 1e-9)
        return float(best / np.exp(chance).mean()), float(special.stdtr(len(chance) - 1, -t))

    likely = list(prior.scales)
    evidence, p_value = search([scale for scale in likely if 0.1 < scale / equal_area < 10] or likely[-1:])
    one_platform = prior.a.on_grid and prior.b.on_grid and p_value < SIGNIFICANCE
    if np.ptp(np.log(likely)) > 0.2 and evidence < 2 and not one_platform:
        evidence, p_value = search([equal_area * 1.2**step for step in (0, -1, 1, -2, 2, -3, 3)])
    found = [entry for one in searches.values() for entry in zip(one.evidence, one.poses, strict=True)]
    leaders = [start for _, start in sorted(found, key=lambda entry: -entry[0])[: pose.N_POSES]]
    expected = [searches[scale] for scale in likely if scale in searches]
    return leaders + [start for one in expected for start in (one.poses[0], one.upright)], evidence, p_value


def smoothing(a: Sites, b: Sites, scale: float, _: bool) -> float:
    """For the centre, until it uses `pair.overlay`."""
    return _smoothing(a, b, scale)
