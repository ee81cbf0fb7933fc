"""The scale between two slices: the given one stands unless another fits clearly better."""

import numpy as np

from stkit._core.threads import spread
from stkit.registration import pose
from stkit.registration.features import Sites
from stkit.registration.prior import Prior
from stkit.registration.refine import Target, fit_pose
from stkit.registration.transform import Transform

_CLEARLY = 1.15


def search_scales(a: Sites, b: Sites, prior: Prior, rng: np.random.Generator) -> tuple[pose.Search, float]:
    """Search at the given scale, at equal spacing and at equal area, and more widely if none convinces."""
    given, equal_area = prior.given.scale, np.sqrt(a.area / b.area)
    upright = prior.given.matrix[:2, :2] / given
    mirrors = [False, True] if prior.mirror is None else [prior.mirror]
    seed = int(rng.integers(2**32))
    searches: dict[float, pose.Search] = {}
    # The spacing and area of a few scattered cells are too uncertain to suggest a nearby scale.
    apart = 0.1 if prior.on_grids else max(0.1, 2.5 / np.sqrt(min(len(a.xy), len(b.xy))))

    def search(scales: list[float]) -> None:
        new: list[float] = []
        for scale in scales:
            if all(abs(np.log(scale / tried)) > apart for tried in [*searches, *new]):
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
    if as_given:
        # A given scale that itself fits no better than chance has less of a claim.
        needed = pose.GOOD if as_given.evidence >= pose.CHANCE else 1.1 * as_given.evidence
        if best.evidence < _CLEARLY * as_given.evidence or best.evidence / chance < needed:
            return as_given, as_given.evidence
    return best, best.evidence / chance


def settle_scale(a: Sites, b: Sites, target: Target, fitted: Transform, prior: Prior) -> Transform:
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
        if near < 0.025 or (near > 0.2 and option is not fitted):
            return bool(near < 0.025)
        if target.information(free) < _CLEARLY * target.information(option):
            return True
        return target.improvement(option.apply(target.xy), free.apply(target.xy)) < (3 if near < 0.1 else 2)

    as_given, by_density = at(given), np.log(a.pitch / b.pitch / given)
    if abs(by_density) > 0.025 and prior.on_grids:
        # Two grids of one platform have exactly the same spacing, which expression only approaches.
        equal = at(1.0)
        fits = holds(equal) and _CLEARLY * target.information(equal) > target.information(as_given)
        if fits and abs(np.log(given)) > 0.025:
            return equal
    elif abs(by_density) > 0.025:
        # If density points the same way as expression, less proof is needed.
        agree = np.log(free.scale / given) / by_density > 0.4
        if agree and target.improvement(as_given.apply(target.xy), free.apply(target.xy)) > 2.5:
            return free
    return as_given if holds(as_given) else free
