"""Search every rotation, mirror image and shift at once, for the real slices and for surrogates.

Each pair of small regions votes, with its similarity, for the shift that would lay one on the other. The
surrogates keep the first slice's spatial spectrum and feature covariance but not its pattern (Moran spectral
randomisation; Wagner and Dray 2015), so their best scores show what unrelated smooth tissues reach by chance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from stkit._core.jit import jit
from stkit._core.threads import blocks, spread
from stkit.registration.features import Sites, saturated, whitener
from stkit.registration.transform import Transform, rotation

_REGIONS = 256
_ANGLES = 48
_LANES = 16  # the vote count, the real slice and 14 surrogates
_SMALL_OVERLAP = 0.4  # votes of no similarity added to every shift, as a share of the smaller slice
_BACKGROUND = 3.5  # regions; broader trends are removed, and with them any batch offset
N_POSES = 8


@dataclass(frozen=True)
class Search:
    """The best distinct poses at one scale, with their scores as multiples of what surrogates reach."""

    poses: list[Transform]
    evidence: list[float]
    upright: Transform  # the best shift without turning
    chance: np.ndarray  # the best score of each surrogate, in the same unit


def search(a: Sites, b: Sites, given: Transform, mirrors: list[bool], rng: np.random.Generator) -> Search:
    """Find poses of `b` on `a` at the scale of `given`, which also says which way up `b` was supplied."""
    scale = given.scale
    side = max(np.sqrt(np.sqrt(a.area * b.area) * scale / _REGIONS), a.pitch, b.pitch * scale)
    side = max(side, np.sqrt(max(a.area, b.area * scale**2) / (4 * _REGIONS)))
    a, b = a.pooled(max(round(a.area / side**2), 3)), b.pooled(max(round(b.area * (scale / side) ** 2), 3))
    middle_a, middle_b = a.xy.mean(axis=0), b.xy.mean(axis=0)
    at_a, at_b = (a.xy - middle_a) / side, (b.xy - middle_b) * scale / side
    detail_a, detail_b = _detail(at_a, a.features), _detail(at_b, b.features)
    white = whitener(np.vstack([detail_a, detail_b]), floor=0.5)
    versions = saturated(_with_surrogates(at_a, saturated(detail_a @ white), rng))
    votes = np.ones((len(at_a), len(at_b), _LANES), dtype=np.float32)
    votes[:, :, 1:] = saturated(detail_b @ white) @ versions.transpose(1, 2, 0)

    turns = [
        rotation(2 * np.pi * step / _ANGLES, mirror=mirror) for mirror in mirrors for step in range(_ANGLES)
    ]
    linears = np.array([*turns, given.matrix[:2, :2] / scale])
    extent = sum(np.hypot(*places.T).max() for places in (at_a, at_b))
    cell = max(1.0, extent / 80)  # a very thin tissue would make the grid huge
    turned, reach = at_b @ linears.transpose(0, 2, 1) / cell, int(extent / cell) + 2
    prior = _SMALL_OVERLAP * min(votes.shape[:2])
    parts = [*blocks(len(turns), _ANGLES // 2), slice(-1, None)]
    tallies, bests = zip(
        *spread(lambda part: _vote(at_a / cell, turned[part], votes, reach, prior), parts), strict=True
    )
    scores, chance = np.vstack(tallies), np.max(bests[:-1], axis=0)[2:] + 1e-6

    def shift(cells: np.ndarray) -> np.ndarray:
        return np.stack(np.divmod(cells, 2 * reach + 1), axis=-1) - reach

    def pose(turn: int, at: np.ndarray) -> Transform:
        linear = scale * linears[turn]
        return Transform.similarity(linear, middle_a + shift(at) * cell * side - linear @ middle_b)

    flat = scores[:-1].ravel()
    leading = np.flatnonzero(flat >= flat.max() / 2)
    turn, at = np.divmod(leading[np.argsort(-flat[leading], kind="stable")[:2000]], scores.shape[1])
    probes = turned[:, :: 1 + len(at_b) // 16][turn] + shift(at)[:, None]
    apart = max(2.0, 0.2 * np.sqrt(min(votes.shape[:2])) / cell)
    peaks = _distinct(probes, apart)
    return Search(
        [pose(turn[peak], at[peak]) for peak in peaks],
        (scores[turn[peaks], at[peaks]] / chance.mean()).tolist(),
        pose(-1, scores[-1].argmax()),
        chance / chance.mean(),
    )


def _distinct(placements: np.ndarray, apart: float) -> list[int]:
    """Non-maximum suppression: the first placements that lie `apart` from all earlier ones."""
    peaks: list[int] = []
    free = np.ones(len(placements), bool)
    while free.any() and len(peaks) < N_POSES:
        peaks.append(int(free.argmax()))
        free &= np.linalg.norm(placements - placements[peaks[-1]], axis=2).mean(axis=1) > apart
    return peaks


def _detail(xy: np.ndarray, features: np.ndarray) -> np.ndarray:
    weights = np.exp(-cdist(xy, xy, "sqeuclidean") / (2 * _BACKGROUND**2))
    return features - weights @ features / weights.sum(axis=1, keepdims=True)


def _with_surrogates(xy: np.ndarray, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The features, and then copies with the signs of their spatial modes flipped at random."""
    weights = np.exp(-cdist(xy, xy, "sqeuclidean") / 2)
    roots = np.sqrt(weights.sum(axis=1))
    modes = np.linalg.eigh(weights / roots / roots[:, None])[1]
    signs = rng.choice([-1.0, 1.0], (_LANES - 1, len(xy), 1))
    signs[0] = 1
    return modes @ (signs * (modes.T @ features))


@jit(fastmath=True)
def _vote(
    a: np.ndarray, turned: np.ndarray, votes: np.ndarray, reach: int, prior: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sums of votes over the root of their number: the real lane's at each turn and shift, and each lane's best."""
    width = 2 * reach + 1
    scores = np.zeros((len(turned), width * width), np.float32)
    best = np.zeros(_LANES, np.float32)
    tally = np.zeros((width * width, _LANES), np.float32)
    cells = np.empty(turned.shape[1], np.uint32)
    for turn in range(len(turned)):
        b = turned[turn]
        for i in range(len(a)):
            x, y = a[i, 0] + reach + 0.5, a[i, 1] + reach + 0.5
            for j in range(len(b)):
                cells[j] = int(x - b[j, 0]) * width + int(y - b[j, 1])
            mine = votes[i]
            for j in range(len(b)):
                here, vote = tally[cells[j]], mine[j]
                for lane in range(len(vote)):  # a constant bound would be unrolled, not vectorised
                    here[lane] += vote[lane]
        for cell in range(len(tally)):
            if tally[cell, 0] > 0:
                factor = np.float32(1) / np.sqrt(tally[cell, 0] + np.float32(prior))
                scores[turn, cell] = tally[cell, 1] * factor
                for lane in range(_LANES):
                    best[lane] = max(best[lane], tally[cell, lane] * factor)
                    tally[cell, lane] = 0
    return scores, best
