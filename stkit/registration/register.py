"""Decide how one slice lies on another: its scale, pose and warp, and whether to believe them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stkit.registration import pose
from stkit.registration.features import Sites
from stkit.registration.outline import fit_outline
from stkit.registration.prior import Prior, guides_of
from stkit.registration.refine import Target, fit_pose, fit_warp
from stkit.registration.scale import search_scales, settle_scale
from stkit.registration.transform import Transform

Verdict = Literal["good", "doubtful", "no match"]

_SAME_OUTLINE = 0.03  # gap between outlines, as a share of their radius
_TIE = 0.8  # share of the best pose's information above which another may fit as well
_BY_LANDMARKS = "The pose rests on the landmarks; expression does not confirm it."
_BY_SPOTS = "Single spots agree at this pose, but the broader pattern is too faint to tell."
_BY_LIKENESS = (
    "The slices share a clear pattern, but one so simple that unrelated tissues could share it too."
)


@dataclass(frozen=True)
class Registration:
    """The best transform, rival poses, and the grounds for a verdict."""

    transform: Transform
    rivals: list[Transform]
    evidence: float
    ambiguous: bool
    rescaled: bool
    guided: bool
    reprieve: str | None  # why a pose stands though its evidence is no better than chance
    best_information: float
    target: Target = field(repr=False)

    def judge(self, transform: Transform, overlap: float) -> tuple[Verdict, str]:
        """The verdict on a final transform, and its reason. `overlap` is the larger matched share."""
        if self.evidence < pose.CHANCE:
            if self.reprieve:
                return "doubtful", self.reprieve
            return "no match", "The slices agree no better than unrelated tissues do by chance."
        if self.target.information(transform) < 0.3 * self.best_information:
            return "doubtful", "Expression fits another pose much better than the one these settings give."
        if self.evidence < pose.GOOD:
            return "doubtful", "The slices agree only a little better than unrelated tissues do by chance."
        if self.ambiguous:
            return (
                "doubtful",
                "The tissue is symmetric: two poses fit about equally. The one nearest the given orientation stands.",
            )
        if overlap < 0.1:
            return "doubtful", "Under a tenth of either slice is matched."
        return "good", "The slices agree far better than unrelated tissues do by chance."


def register(
    a: Sites,
    b: Sites,
    prior: Prior,
    *,
    warp: bool,
    confirms: Callable[[Transform], bool],
    rng: np.random.Generator,
) -> Registration:
    """Find the transform of `b` onto `a`. `confirms` is an independent test for a pose with too little evidence."""
    found, evidence = search_scales(a, b, prior, rng)
    starts = [
        start
        for start, score in zip(found.poses, found.scores, strict=True)
        if score >= 0.65 * found.scores[0]
    ][:4]
    guides = guides_of(prior, found.upright.scale)
    scale = (guides or starts)[0].scale
    coarse = _target(a, b, scale, 600, prior.landmarks, prior.on_grids)
    fitted = sorted(
        (fit_pose(coarse, start, steps=7) for start in guides or starts), key=coarse.information, reverse=True
    )
    fitted = [fit for fit in fitted if coarse.information(fit) >= 0.6 * coarse.information(fitted[0])]
    best, rivals, ambiguous = fitted[0], fitted[1:], False
    fine = _target(a, b, scale, np.inf, prior.landmarks, prior.on_grids)

    weak, reprieve = evidence < pose.CHANCE, None
    if weak and guides:
        best, reprieve = guides[0], None if prior.landmarks is None else _BY_LANDMARKS
    elif weak and confirms(starts[0]):
        best, reprieve = starts[0], _BY_SPOTS
    elif weak and not _plainly_alike(coarse, best, a, b):
        has_pattern = found.scores[0] > 0
        best = (
            _break_ties(coarse, best, rivals, found.upright, prior)[0]
            if has_pattern
            else fit_outline(a.xy, b.xy, found.upright, turn=False)[0]
        )
    else:
        reprieve = _BY_LIKENESS
        if not guides:
            best, ambiguous = _break_ties(coarse, best, rivals, found.upright, prior)
        # The less expression can fix the pose, the more it must show to overrule outlines that coincide.
        unsure = evidence < pose.SURE
        proof = 6.5 if unsure else 3.3
        placed = fit_pose(fine, best, steps=5)
        outlined = None if guides else _by_outline(a, b, fine, placed, fitted, prior, proof, ambiguous)
        if outlined:
            ambiguous |= outlined.mirrored != best.mirrored
        elif prior.free_scale:
            settled = settle_scale(a, b, coarse, best, prior)
            if settled is not best:
                placed = fit_pose(
                    fine, settled, free_scale=not np.isclose(settled.scale, [prior.given.scale, 1.0]).any()
                )
        best = outlined or placed
        if warp and not (outlined and unsure):
            best = _bend(a, b, fine, best, prior.landmarks, unlikely=outlined is not None)
    unguided = fit_pose(coarse, starts[0]) if guides else best
    rescaled = not np.isclose(best.scale, prior.given.scale, rtol=1e-6, atol=0)
    guided = prior.landmarks is not None
    return Registration(
        best, rivals, evidence, ambiguous, rescaled, guided, reprieve, coarse.information(unguided), coarse
    )


def refine(a: Sites, b: Sites, start: Transform, *, warp: bool, on_grids: bool) -> tuple[Transform, float]:
    """Improve a nearly right pose, without a search. Also returns the information shared per site."""
    coarse, fine = (_target(a, b, start.scale, n_sites, None, on_grids) for n_sites in (600, np.inf))
    best = fit_pose(fine, fit_pose(coarse, start), steps=5)
    if warp:
        best = _bend(a, b, fine, best, None)
    return best, coarse.agreement(best)


def smoothing(a: Sites, b: Sites, scale: float, on_grids: bool) -> float:
    """The narrowest kernel that leaves no holes between sites, in the first slice's units."""
    return max(a.pitch, b.pitch * scale) * (0.75 if on_grids else 1.2)


def _target(
    a: Sites, b: Sites, scale: float, n_sites: float, landmarks: np.ndarray | None, on_grids: bool
) -> Target:
    width = max(smoothing(a, b, scale, on_grids), np.sqrt(min(a.area, b.area * scale**2) / n_sites))
    return Target.of(a, b, scale, width, landmarks)


def _bend(
    a: Sites,
    b: Sites,
    fine: Target,
    rigid: Transform,
    landmarks: np.ndarray | None,
    *,
    unlikely: bool = False,
) -> Transform:
    if fine.compare(rigid).cover.mean() < 0.78:
        # An edge that cuts across the other slice is smoothed from one side only, which would make layers slide.
        wide, fine = (Target.of(a, b, rigid.scale, times * fine.width, landmarks, 0.6) for times in (2, 1))
        return fit_warp(wide, fine, fit_pose(wide, rigid), cropped=True)
    return fit_warp(Target.of(a, b, rigid.scale, 2 * fine.width, landmarks), fine, rigid, unlikely=unlikely)


def _plainly_alike(target: Target, fitted: Transform, a: Sites, b: Sites) -> bool:
    """Whether some pattern correlates over most of both slices, and far better than smoothed noise can."""
    comparison = target.compare(fitted)
    area_b = b.area * fitted.scale**2
    shared = area_b * comparison.cover.mean()
    if shared < 0.6 * max(a.area, area_b):
        return False
    return bool(
        -np.log1p(-(comparison.directions()[1].max() ** 2)) > max(2.2, 45 * target.width / np.sqrt(shared))
    )


def _apart(target: Target, one: Transform, other: Transform) -> bool:
    """Whether two poses are different answers rather than one answer twice."""
    gap = np.linalg.norm(one.apply(target.xy) - other.apply(target.xy), axis=1).mean()
    return bool(
        one.mirrored != other.mirrored or gap > 0.15 * one.scale * np.linalg.norm(target.xy.std(axis=0))
    )


def _break_ties(
    target: Target, best: Transform, rivals: list[Transform], upright: Transform, prior: Prior
) -> tuple[Transform, bool]:
    """Among poses that fit about equally, prefer the given orientation, and failing that the given side up."""

    def ties(rival: Transform, proof: float) -> bool:
        close = _apart(target, best, rival) and target.information(rival) > _TIE * target.information(best)
        return close and target.improvement(rival.apply(target.xy), best.apply(target.xy)) < proof

    kept = fit_pose(target, upright, steps=7)
    if ties(kept, 3.0) and abs((kept @ upright.inverse()).angle) < 20:
        return kept, True
    tied = [best, *(rival for rival in rivals if ties(rival, 2.0))]
    if _apart(target, best, kept) or len(tied) == 1:
        best = min(tied, key=lambda fit: fit.mirrored != prior.given.mirrored)
    return best, len(tied) > 1


def _by_outline(
    a: Sites,
    b: Sites,
    target: Target,
    fitted: Transform,
    rivals: list[Transform],
    prior: Prior,
    proof: float,
    ambiguous: bool,
) -> Transform | None:
    """Where outlines coincide and expression does not object, they place a slice more surely than noisy genes."""
    options = [fit_outline(a.xy, b.xy, start) for start in [fitted, *rivals]]
    if ambiguous and not _apart(target, fitted, given := _shifted_like(prior.given, fitted, b.xy)):
        options.insert(0, fit_outline(a.xy, b.xy, given, turn=False))
    chosen, to_beat = None, _SAME_OUTLINE
    for option, gap in options:
        fits = gap < to_beat and target.information(option) > 0.7 * target.information(fitted)
        if fits and target.improvement(option.apply(target.xy), fitted.apply(target.xy)) < proof:
            chosen, to_beat = option, 0.7 * gap - 0.005
    return chosen


def _shifted_like(orientation: Transform, placed: Transform, xy: np.ndarray) -> Transform:
    linear, middle = orientation.matrix[:2, :2] * placed.scale / orientation.scale, xy.mean(axis=0)
    return Transform.similarity(linear, placed.apply(middle) - linear @ middle)
