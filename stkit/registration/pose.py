"""Search every rotation, mirror image and shift at once, for the real slices and for surrogates.

Each pair of small regions votes, with its similarity, for the shift that would lay one on the other. The
surrogates keep the first slice's spatial spectrum and feature covariance but not its pattern (Moran spectral
randomisation; Wagner and Dray 2015), so their best scores show what unrelated smooth tissues reach by chance.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from stkit._core.jit import jit
from stkit._core.threads import blocks, spread
from stkit.registration import constants as const
from stkit.registration.features import Sites, saturated, whitener
from stkit.registration.prior import Prior
from stkit.registration.transform import Transform, rotation


@dataclass(frozen=True)
class Search:
    """The best distinct poses at one scale, with their scores as multiples of what surrogates reach."""

    poses: list[Transform]
    evidence: list[float]
    upright: Transform  # the best shift without turning
    chance: np.ndarray  # the best score of each surrogate, in the same unit


def propose(prior: Prior, rng: int) -> tuple[list[Transform], float, float]:
    """Starting poses, best first, with the evidence for the best and its tail probability.

    Where the likely scales disagree, scales around that of equal area are searched too, unless two arrays match.
    """
    mirrors = [False, True] if prior.mirror is None else [prior.mirror]
    equal_area, likely = np.sqrt(prior.a.area / prior.b.area), list(prior.scales)
    searches: dict[float, Search] = {}

    def search_at(scales: Iterable[float]) -> tuple[float, float]:
        for scale in scales:
            if all(abs(np.log(scale / tried)) > np.log(const.SCALE_STEP) / 2 for tried in searches):
                given = Transform.similarity(np.eye(2) * scale / prior.given.scale) @ prior.given
                searches[scale] = search(prior.a, prior.b, given, mirrors, np.random.default_rng(rng))
        # The surrogates get the same choice among scales. Their logs give a Student-t prediction interval.
        chance = np.log(np.max([found.chance for found in searches.values()], axis=0))
        best = max(max(found.evidence[0] for found in searches.values()), 1e-9)
        t = (np.log(best) - chance.mean()) / (chance.std(ddof=1) * np.sqrt(1 + 1 / len(chance)) + 1e-9)
        return float(best / np.exp(chance).mean()), float(special.stdtr(len(chance) - 1, -t))

    possible = [scale for scale in likely if abs(np.log(scale / equal_area)) < np.log(const.OTHER_UNITS)]
    evidence, p_value = search_at(possible or likely[-1:])
    arrays_match = prior.a.on_grid and prior.b.on_grid and p_value < const.SIGNIFICANCE
    if max(likely) > const.SCALE_STEP * min(likely) and not arrays_match:
        steps = np.arange(-const.SCALE_STEPS, const.SCALE_STEPS + 1)
        evidence, p_value = search_at(equal_area * const.SCALE_STEP**steps)
    found = [entry for one in searches.values() for entry in zip(one.evidence, one.poses, strict=True)]
    leaders = [start for _, start in sorted(found, key=lambda entry: -entry[0])[: const.N_POSES]]
    expected = [searches[scale] for scale in likely if scale in searches]
    return leaders + [start for one in expected for start in (one.poses[0], one.upright)], evidence, p_value


def search(a: Sites, b: Sites, given: Transform, mirrors: list[bool], rng: np.random.Generator) -> Search:
    """Find poses of `b` on `a` at the scale of `given`, which also says which way up `b` was supplied."""
    scale, middle_a, middle_b = given.scale, a.xy.mean(axis=0), b.xy.mean(axis=0)
    extent = np.hypot(*(a.xy - middle_a).T).max() + np.hypot(*(b.xy - middle_b).T).max() * scale
    side = np.sqrt(np.sqrt(a.area * b.area) * scale / const.REGIONS)
    side = max(side, a.pitch, b.pitch * scale, extent / const.ANGLES)  # of a region; the unit from here on
    a, b = a.pooled(max(round(a.area / side**2), 3)), b.pooled(max(round(b.area * (scale / side) ** 2), 3))
    at_a, at_b = (a.xy - middle_a) / side, (b.xy - middle_b) * scale / side
    detail_a, detail_b = _detail(at_a, a.features), _detail(at_b, b.features)
    white = whitener(np.vstack([detail_a, detail_b]), const.SHRINKAGE)
    versions = saturated(_with_surrogates(at_a, saturated(detail_a @ white), rng))
    votes = np.ones((len(at_a), len(at_b), 1 + len(versions)), dtype=np.float32)  # the first lane counts
    votes[:, :, 1:] = saturated(detail_b @ white) @ versions.transpose(1, 2, 0)

    angles = np.linspace(0, 2 * np.pi, const.ANGLES, endpoint=False)
    turns = [rotation(angle, mirror=mirror) for mirror in mirrors for angle in angles]
    linears = np.array([*turns, given.matrix[:2, :2] / scale])
    turned, reach = at_b @ linears.transpose(0, 2, 1), int(extent / side) + 2
    empty = const.EMPTY_VOTES * min(votes.shape[:2])
    parts = [*blocks(len(turns), const.ANGLES // 2), slice(-1, None)]
    tallies, bests = zip(
        *spread(lambda part: _vote(at_a, turned[part], votes, reach, empty), parts), strict=True
    )
    scores, chance = np.vstack(tallies), np.max(bests[:-1], axis=0)[2:] + 1e-6
    shifts = np.indices((2 * reach + 1,) * 2).reshape(2, -1).T - reach

    def pose(turn: int, shift: int) -> Transform:
        linear = scale * linears[turn]
        return Transform.similarity(linear, middle_a + shifts[shift] * side - linear @ middle_b)

    # Non-maximum suppression. Between these rows, distance is the regions' root-mean-square displacement.
    turn, shift = np.nonzero(scores[:-1] >= scores[:-1].max() / 2)
    spreads = (linears @ np.transpose(np.linalg.qr(at_b, "r"))).reshape(len(linears), -1) / np.sqrt(len(at_b))
    placements, left = np.hstack([spreads[turn], shifts[shift]]), scores[turn, shift]
    peaks: list[int] = []
    apart = 2 * max(1, const.ANOTHER_ANSWER * np.sqrt(min(votes.shape[:2])))
    while len(peaks) < const.N_POSES and left.max() > -np.inf:
        peaks.append(int(left.argmax()))
        left[np.linalg.norm(placements - placements[peaks[-1]], axis=1) <= apart] = -np.inf
    return Search(
        [pose(turn[peak], shift[peak]) for peak in peaks],
        (scores[turn[peaks], shift[peaks]] / chance.mean()).tolist(),
        pose(-1, scores[-1].argmax()),
        chance / chance.mean(),
    )


def _detail(xy: np.ndarray, features: np.ndarray) -> np.ndarray:
    weights = np.exp(-cdist(xy, xy, "sqeuclidean") / (2 * const.BACKGROUND**2))
    return features - weights @ features / weights.sum(axis=1, keepdims=True)


def _with_surrogates(xy: np.ndarray, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The features, and then copies with the signs of their spatial modes flipped at random."""
    weights = np.exp(-cdist(xy, xy, "sqeuclidean") / 2)
    roots = np.sqrt(weights.sum(axis=1))
    modes = np.linalg.eigh(weights / roots / roots[:, None])[1]
    signs = rng.choice([-1.0, 1.0], (1 + const.SURROGATES, len(xy), 1))
    signs[0] = 1
    return modes @ (signs * (modes.T @ features))


@jit(fastmath=True)
def _vote(
    a: np.ndarray, turned: np.ndarray, votes: np.ndarray, reach: int, empty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sums of votes over the root of their number: the real lane's at each turn and shift, and each lane's best."""
    width, lanes = 2 * reach + 1, votes.shape[2]
    scores = np.zeros((len(turned), width * width), np.float32)
    best = np.zeros(lanes, np.float32)
    tally = np.zeros((width * width, lanes), np.float32)
    cells = np.empty(turned.shape[1], np.uint32)
    for turn in range(len(turned)):
        b = turned[turn]
        for i in range(len(a)):
            x, y = a[i, 0] + width / 2, a[i, 1] + width / 2
            for j in range(len(b)):
                cells[j] = int(x - b[j, 0]) * width + int(y - b[j, 1])
            mine = votes[i]
            for j in range(len(b)):
                here, vote = tally[cells[j]], mine[j]
                for lane in range(len(vote)):
                    here[lane] += vote[lane]
        for cell in range(len(tally)):
            if tally[cell, 0] > 0:
                factor = np.float32(1) / np.sqrt(tally[cell, 0] + np.float32(empty))
                scores[turn, cell] = tally[cell, 1] * factor
                for lane in range(lanes):
                    best[lane] = max(best[lane], tally[cell, lane] * factor)
                    tally[cell, lane] = 0
    return scores, best
