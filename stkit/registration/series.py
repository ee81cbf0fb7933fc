"""Place a series of sections in shared frames, from alignments of pairs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from stkit.registration.pair import PairAlignment
from stkit.registration.transform import Transform, approximate

Link = tuple[int, int]
Refit = tuple[Transform, float]

_RANK = {"good": 0, "doubtful": 1, "no match": 2}
_KEY_STRIDE = 24  # sections between key sections
_KEY_GAP = 4  # a key section nearer than this adds nothing to the chain
_MAX_WARPS = 3


@dataclass(frozen=True)
class Series:
    """Every pair that was tried, and each section's transform into the frame of its stack's first section."""

    pairs: dict[Link, PairAlignment]
    used: set[Link]
    transforms: list[Transform]
    roots: list[int]
    notes: list[str]


def place(
    samples: list[np.ndarray],
    align: Callable[[list[Link]], list[PairAlignment]],
    refit: Callable[[list[tuple[Link, Transform]]], list[Refit]] | None,
) -> Series:
    """Chain consecutive sections, bridge a damaged one, and tie each to a key section so that errors do not add up.

    `samples` holds some positions of each section. `align` and `refit` take batches of independent work; without
    `refit`, transforms are only composed.
    """
    n = len(samples)
    links = [(k, k + 1) for k in range(n - 1)]
    pairs = dict(zip(links, align(links), strict=True))
    rank = [_RANK[pair.verdict] for pair in pairs.values()]
    bridges = [(k - 1, k + 1) for k in range(1, n - 1) if rank[k - 1] + rank[k] >= 2]
    pairs |= dict(zip(bridges, align(bridges), strict=True))
    parents, roots = _forest(n, pairs)
    used = {(min(child, parent), max(child, parent)) for child, parent in parents.items()}

    transforms = _chain(samples, pairs, parents, {})
    skips: dict[Link, float] = {}
    if refit:
        keys = _key_sections(roots)
        over = [(k - 1, k + 1) for k in range(1, n - 1) if {(k - 1, k), (k, k + 1)} <= used]
        wanted = over + [(key, k) for k, key in keys.items()]
        starts = [_relative(transforms[i], transforms[j], samples[j]) for i, j in wanted]
        refits = dict(zip(wanted, refit(list(zip(wanted, starts, strict=True))), strict=True))
        transforms = _chain(samples, pairs, parents, {k: (key, refits[key, k]) for k, key in keys.items()})
        skips = {link: refits[link][1] for link in over}
    return Series(
        dict(sorted(pairs.items())), used, transforms, roots, _notes(pairs, skips, transforms, roots)
    )


def _forest(n: int, pairs: dict[Link, PairAlignment]) -> tuple[dict[int, int], list[int]]:
    """Each section's parent, parents first, and its root. Better verdicts win, then nearer sections."""
    graph = sparse.lil_matrix((n, n))
    for (i, j), pair in pairs.items():
        if pair.verdict != "no match":
            graph[i, j] = 2 * _RANK[pair.verdict] + j - i
    forest = csgraph.minimum_spanning_tree(graph)
    parents: dict[int, int] = {}
    roots = [-1] * n
    for root in range(n):
        if roots[root] < 0:
            members, before = csgraph.breadth_first_order(forest, root, directed=False)
            parents |= {int(member): int(before[member]) for member in members[1:]}
            for member in members:
                roots[member] = root
    return parents, roots


def _key_sections(roots: list[int]) -> dict[int, int]:
    keys = {}
    for root in sorted(set(roots)):
        members = [k for k, own in enumerate(roots) if own == root]
        for position, k in enumerate(members[_KEY_GAP:]):
            keys[k] = members[position // _KEY_STRIDE * _KEY_STRIDE]
    return keys


def _relative(first: Transform, second: Transform, sample: np.ndarray) -> Transform:
    between = first.inverse() @ second
    return approximate(sample, between.apply(sample), like=between, warp=False)


def _chain(
    samples: list[np.ndarray],
    pairs: dict[Link, PairAlignment],
    parents: dict[int, int],
    keys: dict[int, tuple[int, Refit]],
) -> list[Transform]:
    transforms = [Transform.similarity()] * len(samples)
    for k, parent in parents.items():
        pair = pairs[min(k, parent), max(k, parent)]
        placed = transforms[parent] @ (pair.transform if parent < k else pair.transform.inverse())
        if k in keys or len(placed.warps) > _MAX_WARPS:
            goal, bent = placed.apply(samples[k]), bool(placed.warps)
            if k in keys:
                key, (direct, agreement) = keys[k]
                # The key section counts for less as the tissue changes away from it.
                odds = 3 * min(agreement / (pair.agreement + 1e-9), 1.5) ** 6
                goal += odds / (1 + odds) * ((transforms[key] @ direct).apply(samples[k]) - goal)
                bent |= bool(direct.warps)
            placed = approximate(samples[k], goal, like=placed, warp=bent)
        transforms[k] = placed
    return transforms


def _notes(
    pairs: dict[Link, PairAlignment], skips: dict[Link, float], transforms: list[Transform], roots: list[int]
) -> list[str]:
    def gain(skip: Link, link: Link) -> float:
        """How much better two sections agree across a third than one of them does with it."""
        return skips[skip] / (pairs[link].agreement + 1e-9) if skip in skips else 0.0

    def swapped(k: int) -> bool:
        return min(gain((k - 1, k + 1), (k - 1, k)), gain((k, k + 2), (k + 1, k + 2))) > 1.15

    notes = []
    for k, root in enumerate(roots):
        fellows = [transforms[other].mirrored for other, own in enumerate(roots) if own == root]
        found = []
        if len(fellows) == 1 and len(roots) > 1:
            found.append("Matches no neighbour, so it is set aside.")
        elif k == root and any(roots.count(earlier) > 1 for earlier in roots[:k]):
            found.append("Does not match the sections before it, so it starts a separate stack.")
        if transforms[k].mirrored != (np.mean(fellows) > 0.5):
            found.append("Looks flipped: it is a mirror image of the rest of its stack.")
        if swapped(k) or swapped(k - 1):
            found.append("May be out of order: it fits better swapped with a neighbour.")
        elif min(gain((k - 1, k + 1), (k - 1, k)), gain((k - 1, k + 1), (k, k + 1))) > 1.25:
            found.append(
                "May be out of order or of poor quality: its neighbours agree better with each other."
            )
        notes.append(" ".join(found))
    return notes
