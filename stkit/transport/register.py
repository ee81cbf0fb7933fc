"""Decide how one slice lies on another: its scale, pose and warp, and whether to believe them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from stkit.transport import pose
from stkit.transport.features import Sites
from stkit.transport.outline import fit_outline
from stkit.transport.refine import Target, fit_pose, fit_warp
from stkit.transport.threads import spread
from stkit.transport.transform import Transform, procrustes

Verdict = Literal["good", "doubtful", "no match"]

# Evidence is the best pose's score as a multiple of what look-alike tissues reach.
_SAME_OUTLINE = 0.03
_SURE = 2.4
_GOOD = 1.6
_CHANCE = 1.38
_CLEARLY = 1.15  # how much better another scale must fit than the given one
_TIE = 0.8  # share of the best pose's information above which another may fit as well


@dataclass(frozen=True)
class Prior:
    """What is known about the second slice before looking at expression."""

    given: Transform  # its scale and orientation as supplied
    free_scale: bool = True
    allow_mirror: bool = True
    on_grids: bool = False  # both slices are regular grids, each in units of its spacing
    landmarks: np.ndarray | None = None  # 2 × k × 2: places in the first slice, and in the second
    start: Transform | None = None

    @property
    def mirror(self) -> bool | None:
        """The handedness that a fit must have, if any."""
        return None if self.allow_mirror else self.given.mirrored


@dataclass(frozen=True)
class Registration:
    """The best transform, rival poses, and the grounds for a verdict."""

    transform: Transform
    rivals: list[Transform]
    evidence: float
    ambiguous: bool
    rescaled: bool
    guided: bool
    best_information: float
    target: Target = field(repr=False)

    def judge(self, transform: Transform, overlap: float) -> tuple[Verdict, str]:
        """The verdict on a final transform, and its reason. `overlap` is the larger matched share."""
        if self.evidence < _CHANCE:
            if self.guided:
                return "doubtful", "The pose rests on the landmarks; expression does not confirm it."
            return "no match", "The slices agree no better than unrelated tissues do by chance."
        if self.target.information(transform) < 0.3 * self.best_information:
            return "doubtful", "Expression fits another pose much better than the one these settings give."
        if self.evidence < _GOOD:
            return "doubtful", "The slices agree only a little better than unrelated tissues do by chance."
        if self.ambiguous:
            return (
                "doubtful",
                "The tissue is symmetric: two poses fit about equally. The one nearest the given orientation stands.",
            )
        if overlap < 0.1:
            return "doubtful", "Under a tenth of either slice is matched."
        return "good", "The slices agree far better than unrelated tissues do by chance."


def register(a: Sites, b: Sites, prior: Prior, *, warp: bool, rng: np.random.Generator) -> Registration:
    """Find the transform of `b` onto `a`."""
    found, evidence = _search_scales(a, b, prior, rng)
    starts = [
        start
        for start, score in zip(found.poses, found.scores, strict=True)
        if score >= 0.6 * found.scores[0]
    ][:5]
    guides = _guides(prior, found.upright.scale)
    scale = (guides or starts)[0].scale
    coarse = _target(a, b, scale, 600, prior.landmarks, prior.on_grids)
    fitted = sorted(
        (fit_pose(coarse, start, steps=7) for start in guides or starts), key=coarse.information, reverse=True
    )
    fitted = [fit for fit in fitted if coarse.information(fit) >= 0.6 * coarse.information(fitted[0])]
    best, rivals, ambiguous = fitted[0], fitted[1:], False
    fine = _target(a, b, scale, np.inf, prior.landmarks, prior.on_grids)

    if evidence < _CHANCE:
        best = guides[0] if guides else fit_outline(a.xy, b.xy, found.upright, turn=False)[0]
    else:
        if not guides:
            best, ambiguous = _break_ties(coarse, best, rivals, found.upright, prior)
        # The less expression can fix the pose, the more it must show to overrule outlines that coincide.
        unsure = evidence < _SURE
        proof = 6.5 if unsure else 3.3
        placed = fit_pose(fine, best, steps=5)
        outlined = None if guides else _by_outline(a, b, fine, placed, fitted, prior, proof, ambiguous)
        if outlined:
            ambiguous |= outlined.mirrored != best.mirrored
        elif prior.free_scale:
            settled = _settle_scale(a, b, coarse, best, prior)
            if settled is not best:
                placed = fit_pose(
                    fine, settled, free_scale=not np.isclose(settled.scale, [prior.given.scale, 1.0]).any()
                )
        best = outlined or placed
        if warp and not (outlined and unsure):
            best = _bend(a, b, fine, best, prior.landmarks)
    unguided = fit_pose(coarse, starts[0]) if guides else best
    rescaled = not np.isclose(best.scale, prior.given.scale, rtol=1e-6, atol=0)
    guided = prior.landmarks is not None
    return Registration(
        best, rivals, evidence, ambiguous, rescaled, guided, coarse.information(unguided), coarse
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


def _guides(prior: Prior, scale: float) -> list[Transform]:
    """Poses that the user's landmarks or starting plan dictate."""
    if prior.landmarks is None:
        return [] if prior.start is None else [prior.start]
    goal, source = prior.landmarks
    hands = [prior.given.mirrored, not prior.given.mirrored][: 1 + prior.allow_mirror]
    fits = [procrustes(source, goal, mirror=hand, scale=None) for hand in hands]
    errors = np.array([np.linalg.norm(fit.apply(source) - goal) for fit in fits])
    possible = errors <= errors.min() + 0.1 * np.linalg.norm(
        goal - goal.mean(axis=0)
    )  # in line, both hands fit
    implied = fits[errors.argmin()].scale
    if prior.free_scale and abs(np.log(implied / scale)) > 0.1:
        scale = implied
    return [
        procrustes(source, goal, mirror=hand, scale=scale)
        for hand, ok in zip(hands, possible, strict=True)
        if ok
    ]


def _search_scales(a: Sites, b: Sites, prior: Prior, rng: np.random.Generator) -> tuple[pose.Search, float]:
    """Search at the given scale, at equal spacing and at equal area, and more widely if none convinces."""
    given, equal_area = prior.given.scale, np.sqrt(a.area / b.area)
    upright = prior.given.matrix[:2, :2] / given
    mirrors = [False, True] if prior.mirror is None else [prior.mirror]
    seed = int(rng.integers(2**32))
    searches: dict[float, pose.Search] = {}

    def search(scales: list[float]) -> None:
        new: list[float] = []
        for scale in scales:
            if all(abs(np.log(scale / tried)) > 0.1 for tried in [*searches, *new]):
                new.append(scale)
        results = spread(
            lambda scale: pose.search(a, b, scale, upright, mirrors, np.random.default_rng(seed)), new
        )
        searches.update(zip(new, results, strict=True))

    if not prior.free_scale:
        search([given])
    else:
        # In units of each slice's spacing, equal spacing is a scale of 1.
        search([scale for scale in (given, 1.0, equal_area) if 0.1 < scale / equal_area < 10])
        if max(found.evidence for found in searches.values()) < 2 and abs(np.log(given)) > 0.2:
            search([equal_area * 1.2**step for step in (-1, 1, -2, 2, -3, 3)])
    best = max(searches.values(), key=lambda found: found.evidence)
    # Look-alikes get the same choice among scales.
    chance = np.max([found.chance / found.chance.mean() for found in searches.values()], axis=0).mean()
    as_given = searches.get(given)
    if as_given and (best.evidence < _CLEARLY * as_given.evidence or best.evidence / chance < _GOOD):
        return as_given, as_given.evidence
    return best, best.evidence / chance


def _bend(a: Sites, b: Sites, fine: Target, rigid: Transform, landmarks: np.ndarray | None) -> Transform:
    return fit_warp(Target.of(a, b, rigid.scale, 2 * fine.width, landmarks), fine, rigid)


def _settle_scale(a: Sites, b: Sites, target: Target, fitted: Transform, prior: Prior) -> Transform:
    """Let the scale go free, and keep the result only where it clearly beats the given scale or equal spacing."""
    free, given = fit_pose(target, fitted, free_scale=True, steps=25), prior.given.scale

    def at(scale: float) -> Transform:
        if np.isclose(scale, fitted.scale):
            return fitted
        growth = scale / free.scale
        grown = Transform.similarity(growth * np.eye(2), target.xy.mean(axis=0) * (1 - growth))
        return fit_pose(target, free @ grown, steps=4)

    def holds(option: Transform) -> bool:
        near = abs(np.log(free.scale / option.scale))
        if near < 0.025 or near > 0.2:
            return bool(near < 0.025)
        if target.information(free) < _CLEARLY * target.information(option):
            return True
        return near < 0.1 and target.improvement(option.apply(target.xy), free.apply(target.xy)) < 3

    as_given, by_density = at(given), np.log(a.pitch / b.pitch / given)
    if abs(by_density) > 0.025 and prior.on_grids:
        # Two grids of one platform have exactly the same spacing, which expression only approaches.
        equal = at(1.0)
        fits = holds(equal) and _CLEARLY * target.information(equal) > target.information(as_given)
        if fits and abs(np.log(given)) > 0.025:
            return equal
    elif abs(by_density) > 0.025 and np.log(free.scale / given) / by_density > 0.4:
        # Density points the same way as expression, so less proof is needed.
        if target.improvement(as_given.apply(target.xy), free.apply(target.xy)) > 2.5:
            return free
    return as_given if holds(as_given) else free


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
