"""Place a series of sections in shared frames, by one fit to all the links between them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import ndtr

from stkit._core import points
from stkit.registration import constants as const
from stkit.registration.pair import Link, PairAlignment
from stkit.registration.score import interpolator
from stkit.registration.transform import Transform, approximate

Ends = tuple[int, int]  # the numbers of two sections, in order


@dataclass(frozen=True)
class Series:
    """Every pair that was tried, and each section's transform into the frame of its stack's first section."""

    pairs: dict[Ends, PairAlignment]
    used: set[Ends]
    transforms: list[Transform]
    roots: list[int]
    notes: list[str]


def place(
    xy: list[np.ndarray],
    by_hand: set[Ends],
    align: Callable[[list[Ends]], list[PairAlignment]],
    refit: Callable[[dict[Ends, Transform]], list[Link]] | None,
) -> Series:
    """Align consecutive sections, and those around any weak link; let the links vote; and fit all that agree.

    `align` and `refit` take batches of independent work. `refit` ties each section to a key section, so that errors
    do not add up, and compares it with the next but one, which shows sections out of order. Without it, the
    winning links are only composed.
    """
    n = len(xy)
    samples = [points.thinned(own[np.lexsort(own.T)], const.MAX_SITES) for own in xy]
    consecutive = list(pairwise(range(n)))
    pairs = dict(zip(consecutive, align(consecutive), strict=True))
    weak = {i for (i, j), pair in pairs.items() if pair.verdict != "good" and (i, j) not in by_hand}
    bridges = [(k, k + 2) for k in range(n - 2) if {k, k + 1} & weak]
    pairs |= dict(zip(bridges, align(bridges), strict=True))
    worth = {"good": const.GOOD_VOTES, "doubtful": 1, "no match": -1}
    votes = {(i, j): worth[one.verdict] / (j - i) for (i, j), one in pairs.items()}
    votes |= dict.fromkeys(by_hand, const.BY_HAND)
    transforms, roots, used = _elect(samples, pairs, votes)

    agreements = {ends: _information(pair.correlation) for ends, pair in pairs.items()}
    if refit:
        wanted = [ends for ends in _long_links(roots) if ends not in pairs]
        starts = {(i, j): _rigid_between(transforms[i], transforms[j], samples[j]) for i, j in wanted}
        links = {ends: Link(pairs[ends].transform, pairs[ends].correlation) for ends in sorted(used)}
        for (i, j), found in zip(wanted, refit(starts), strict=True):
            agreements[i, j] = _information(found.correlation)
            if j - i >= const.KEY_GAP and _same(found.transform, starts[i, j], samples[j]):
                links[i, j] = found
        for root in set(roots):
            transforms = _fit(
                samples, transforms, {e: k for e, k in links.items() if roots[e[0]] == root}, by_hand
            )
    return Series(dict(sorted(pairs.items())), used, transforms, roots, _notes(agreements, transforms, roots))


def _elect(
    samples: list[np.ndarray], pairs: dict[Ends, PairAlignment], votes: dict[Ends, float]
) -> tuple[list[Transform], list[int], set[Ends]]:
    """Join stacks along the strongest links first. Returns the transforms, their roots and the links that won.

    All the links between two stacks vote: for the relative pose that each implies or, if it is no match, against any.
    """
    transforms, roots, used = [Transform.similarity()] * len(samples), list(range(len(samples))), set()
    sureness = {
        ends: 1.0 if votes[ends] == const.BY_HAND else ndtr(pair.lead) for ends, pair in pairs.items()
    }
    ranked = sorted(pairs, key=lambda ends: (-votes[ends], ends))
    for first in ranked:
        earlier, later = sorted(roots[k] for k in first)
        between = [ends for ends in ranked if sorted(roots[k] for k in ends) == [earlier, later]]
        if earlier == later or votes[first] < 0:
            continue
        moves = {}
        for i, j in (ends for ends in between if votes[ends] > 0):
            move = transforms[i] @ pairs[i, j].transform @ transforms[j].inverse()
            moves[i, j] = move if roots[j] == later else move.inverse()
        sample = samples[later]
        camps = [[ends for ends in moves if _same(moves[ends], move, sample)] for move in moves.values()]
        winners = max(camps, key=lambda camp: sum(votes[ends] * sureness[ends] for ends in camp))
        if sum(votes[ends] for ends in between if ends in winners or votes[ends] < 0) < 0:
            continue
        used.update(winners)
        for k in np.flatnonzero(np.array(roots) == later):
            placed, roots[k] = moves[winners[0]] @ transforms[k], earlier
            if len(placed.warps) >= const.KEY_GAP or placed.n_pieces > 1:
                placed = approximate(samples[k], placed.apply(samples[k]), like=placed, warp=placed.warped)
            transforms[k] = placed
    return transforms, roots, used


def _information(correlation: float) -> float:
    """The mutual information of two Gaussians with this correlation, kept finite and positive."""
    return float(-np.log1p(-(np.clip(correlation, 1 - const.HIGHEST, const.HIGHEST) ** 2)) / 2)


def _same(one: Transform, other: Transform, sample: np.ndarray) -> bool:
    """Whether two transforms are one answer."""
    here, there = (move.apply(points.thinned(sample, const.POOLS)) for move in (one, other))
    apart = np.linalg.norm(here - there, axis=1).mean()
    return bool(apart <= const.ANOTHER_ANSWER * np.ptp(here, axis=0).max())


def _long_links(roots: list[int]) -> list[Ends]:
    links = []
    for root in sorted(set(roots)):
        members = [k for k, own in enumerate(roots) if own == root]
        links += list(zip(members, members[2:], strict=False))
        links += [(members[n - n % const.KEY_STRIDE], k) for n, k in enumerate(members[const.KEY_GAP :])]
    return links


def _rigid_between(first: Transform, second: Transform, sample: np.ndarray) -> Transform:
    between = first.inverse() @ second
    sample = sample if between.n_pieces > 1 else points.thinned(sample, const.POOLS)
    return approximate(sample, between.apply(sample), like=between, warp=False)


def _fit(
    samples: list[np.ndarray], transforms: list[Transform], links: dict[Ends, Link], by_hand: set[Ends]
) -> list[Transform]:
    """Correct one stack's transforms by weighted least squares over its links, at each of some points of its frame."""
    members = sorted({k for ends in links for k in ends})
    if len(links) < max(len(members), 1):
        return transforms
    everywhere = np.vstack([transforms[k].apply(points.thinned(samples[k], const.POOLS)) for k in members])
    knots = points.averager(points.group(everywhere, const.POOLS)) @ everywhere
    own = {k: transforms[k].inverse().apply(knots) for k in members}
    misfits = np.array(
        [(transforms[i] @ link.transform).apply(own[j]) - knots for (i, j), link in links.items()]
    )
    incidence = np.array([[(k == j) - (k == i) for k in members[1:]] for i, j in links], float)
    # Sections that agree less differ for real, which no alignment should undo: their links count for far less.
    information = np.array([_information(link.correlation) for link in links.values()])
    weights = (information / information.max()) ** 2 * [1 if j == i + 1 else const.FAR_LINK for i, j in links]
    weights = np.where([ends in by_hand for ends in links], const.BY_HAND, weights)[:, None]
    corrections = np.linalg.lstsq(weights * incidence, weights * misfits.reshape(len(links), -1))[0]
    warp = any(link.transform.warped for link in links.values())
    fitted = list(transforms)
    for k, correction in zip(members[1:], corrections, strict=True):
        placed = transforms[k].apply(samples[k])
        placed += interpolator(knots, placed, points.pitch(knots)) @ correction.reshape(-1, 2)
        fitted[k] = approximate(samples[k], placed, like=transforms[k], warp=warp)
    return fitted


def _notes(agreements: dict[Ends, float], transforms: list[Transform], roots: list[int]) -> list[str]:
    def gain(skip: Ends, link: Ends) -> float:
        """How much better two sections agree across a third than one of them does with it."""
        stacked = skip in agreements and len(set(roots[skip[0] : skip[1] + 1])) == 1
        return agreements[skip] / max(agreements[link], 1e-9) if stacked else 0.0

    def swapped(k: int) -> bool:
        return min(gain((k - 1, k + 1), (k - 1, k)), gain((k, k + 2), (k + 1, k + 2))) > const.OUT_OF_ORDER

    notes = []
    for k, root in enumerate(roots):
        fellows = [transforms[other].mirrored for other, own in enumerate(roots) if own == root]
        found = []
        if len(fellows) == 1 and len(roots) > 1:
            found.append("Matches no neighbour, so it is set aside.")
        elif k == root and any(roots.count(earlier) > 1 for earlier in roots[:k]):
            found.append("Does not match the sections before it, so it starts a separate stack.")
        if transforms[k].mirrored != (2 * sum(fellows) > len(fellows)):
            found.append("Looks flipped: it is a mirror image of the rest of its stack.")
        if swapped(k) or swapped(k - 1):
            found.append("May be out of order: it fits better swapped with a neighbour.")
        elif min(gain((k - 1, k + 1), (k - 1, k)), gain((k - 1, k + 1), (k, k + 1))) > const.OUT_OF_ORDER:
            found.append(
                "May be out of order or of poor quality: its neighbours agree better with each other."
            )
        notes.append(" ".join(found))
    return notes
