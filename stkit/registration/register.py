"""Decide how one slice lies on another, and whether to believe it."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from scipy import special

from stkit._core import points
from stkit.registration import pose
from stkit.registration.contest import Contest, answer_radius
from stkit.registration.features import Sites
from stkit.registration.prior import SCALE_STEP, Prior
from stkit.registration.refine import Fitter
from stkit.registration.score import Prediction, Target
from stkit.registration.transform import Pieces, Transform, procrustes

Verdict = Literal["good", "doubtful", "no match"]

_SIGNIFICANCE = 0.01  # for the surrogates' tail probability
_LEAD = 1.96  # standard errors over another answer: the usual 95% interval
# Other parts of one organ, such as its two sides, share a broad pattern. On the real tissues they reach an evidence
# of 2.8 and, but for one, an agreement under 1.1 nats a spot. Nearly all real neighbours exceed one or the other.
_UNIQUE, _CLOSE = 3.0, 1.1
_ALIKE = (
    0.5  # correlation of regions: real neighbours reach 0.65 to 0.98, and other patients' mostly under 0.45
)
_CLEARLY = 4.65  # standard errors: a lead that counts as clear, twice the one-sided 1% point
_MAX_STRAIN = 0.15  # of the overlap's radius: good real neighbours need up to 0.1, or 0.15 in a fly embryo
_DISTINCTIVE = 2.0  # evidence: layers alone reach about that, and trust in the pattern rises from there
_LEAST_TRUST = 0.2  # the most at which BaristaSeq's layers do not overrule its outlines


@dataclass(frozen=True)
class Registration:
    """The best transform, rival poses, and the grounds for a verdict."""

    transform: Transform
    rivals: list[Transform]
    evidence: float
    p_value: float
    agreement: float  # the answer's best gain for each spot in the overlap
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
        guided, significant = bool(self.prior.landmarks.size), self.p_value < _SIGNIFICANCE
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
                self.lead < -_CLEARLY or moved > answer_radius(self.prior, final.scale)
            ),
            "Another pose fits about as well, as on a symmetric or layered tissue. Landmarks would settle it.": (
                self.ambiguous and not guided
            ),
            "The slices share a broad pattern but little detail, as other parts of one organ could.": (
                self.evidence < _UNIQUE and self.agreement < _CLOSE and not guided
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
            is_far = own.prediction.distance_from(in_place) > answer_radius(own.prior, rigid.scale)
            leads.append(own.lead if is_far else np.inf)
    if not leads:
        return whole
    apart = Transform(np.eye(3), (Pieces(b.xy, labels, np.linalg.inv(rigid.matrix) @ moves),))
    joined = replace(prior, b=replace(b, xy=apart.apply(b.xy)), given=rigid, scale_known=True, start=rigid)
    found = _register(joined, warp, rng)
    return replace(found, transform=found.transform @ apart, lead=min(found.lead, *leads), prior=prior)


def _register(prior: Prior, warp: bool, rng: int) -> Registration:
    starts, evidence, p_value = _propose(prior, rng)
    guides, trust = prior.guides(), float(np.clip(evidence - _DISTINCTIVE, _LEAST_TRUST, 1))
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
    rivals = sorted(contest.rivals(leader, contest.candidates), key=contest.score, reverse=True)
    if warp:
        is_close = contest.lead(leader, []) < _CLEARLY
        for candidate in [leader, *rivals[:1]] if is_close else [leader]:
            contest.enter_warps(candidate)
    best = contest.best
    transform, cover = contest.finish(best), best.prediction.cover + 1e-9
    area_b = prior.b.area * transform.scale**2
    return Registration(
        transform=transform,
        rivals=[rival.transform for rival in rivals],
        evidence=evidence,
        p_value=p_value,
        agreement=contest.champion(best, contest.candidates).prediction.information,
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
    contest = Contest(prior, Fitter(Target(prior.a, prior.b, start.scale), prior.landmarks))
    contest.enter_poses([Transform(start.matrix)], by_outline=False)
    if warp:
        contest.enter_warps(contest.best)
    return contest.finish(contest.best) @ apart, contest.best.prediction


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
            if all(abs(np.log(scale / tried)) > np.log(SCALE_STEP) / 2 for tried in searches):
                given = Transform.similarity(np.eye(2) * scale / prior.given.scale) @ prior.given
                searches[scale] = pose.search(prior.a, prior.b, given, mirrors, np.random.default_rng(rng))
        # The surrogates get the same choice among scales. Their logs give a Student-t prediction interval.
        chance = np.log(np.max([found.chance for found in searches.values()], axis=0))
        best = max(max(found.evidence[0] for found in searches.values()), 1e-9)
        t = (np.log(best) - chance.mean()) / (chance.std(ddof=1) * np.sqrt(1 + 1 / len(chance)) + 1e-9)
        return float(best / np.exp(chance).mean()), float(special.stdtr(len(chance) - 1, -t))

    likely = list(prior.scales)
    evidence, p_value = search([scale for scale in likely if 0.1 < scale / equal_area < 10] or likely[-1:])
    one_platform = prior.a.on_grid and prior.b.on_grid and p_value < _SIGNIFICANCE
    if np.ptp(np.log(likely)) > np.log(SCALE_STEP) and evidence < _DISTINCTIVE and not one_platform:
        evidence, p_value = search([equal_area * SCALE_STEP**step for step in (0, -1, 1, -2, 2, -3, 3)])
    found = [entry for one in searches.values() for entry in zip(one.evidence, one.poses, strict=True)]
    leaders = [start for _, start in sorted(found, key=lambda entry: -entry[0])[: pose.N_POSES]]
    expected = [searches[scale] for scale in likely if scale in searches]
    return leaders + [start for one in expected for start in (one.poses[0], one.upright)], evidence, p_value
