"""Search every rotation, mirror image and shift at once, for the real slices and for look-alikes.

Each pair of small regions votes, with its similarity, for the shift that would lay one on the other. The
look-alikes keep the first slice's spatial spectrum and feature covariance but not its pattern (Moran spectral
randomisation), so their best scores show what two unrelated smooth tissues reach by chance.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from stkit._core.jit import jit
from stkit._core.threads import blocks, spread
from stkit.registration.features import Sites, whitener
from stkit.registration.transform import Transform, rotation

# Evidence below CHANCE is no match, from GOOD on it is good, and from SURE on expression alone fixes the pose.
CHANCE, GOOD, SURE = 1.38, 1.6, 2.4

_REGIONS = 256
_ANGLES = 48
_LANES = 16  # the vote count, the real slice and 14 look-alikes
_SMALL_OVERLAP = 0.4  # votes of no similarity added to every shift, as a share of the smaller slice
_BACKGROUND = 3.5  # regions; broader trends are removed, and with them any batch offset


@dataclass(frozen=True)
class Search:
    """The best distinct poses at one scale, and how the best compares with chance."""

    poses: list[Transform]
    scores: list[float]
    upright: Transform  # the best shift without turning
    chance: np.ndarray  # the best score of each look-alike

    @property
    def evidence(self) -> float:
        """The best score as a multiple of what chance reaches."""
        return float(self.scores[0] / self.chance.mean())


def search(
    a: Sites, b: Sites, scale: float, upright: np.ndarray, mirrors: list[bool], rng: np.random.Generator
) -> Search:
    """Find poses of `b`, times `scale`, on `a`. `upright` is the orthogonal map that keeps `b` as it was given."""
    side = max(np.sqrt(np.sqrt(a.area * b.area) * scale / _REGIONS), a.pitch, b.pitch * scale)
    side = max(side, np.sqrt(max(a.area, b.area * scale**2) / (4 * _REGIONS)))
    a, b = a.pooled(max(round(a.area / side**2), 3)), b.pooled(max(round(b.area * (scale / side) ** 2), 3))
    middle_a, middle_b = a.xy.mean(axis=0), b.xy.mean(axis=0)
    at_a, at_b = (a.xy - middle_a) / side, (b.xy - middle_b) * scale / side
    detail_a, detail_b = _detail(at_a, a.features), _detail(at_b, b.features)
    white = whitener(np.vstack([detail_a, detail_b]), floor=0.5)
    versions = _unit(_with_lookalikes(at_a, _unit(detail_a @ white), rng))
    votes = np.ones((len(at_a), len(at_b), _LANES), dtype=np.float32)
    votes[:, :, 1:] = _unit(detail_b @ white) @ versions.transpose(1, 2, 0)

    turns = [
        rotation(2 * np.pi * step / _ANGLES, mirror=mirror) for mirror in mirrors for step in range(_ANGLES)
    ]
    linears = np.array([*turns, upright])
    # Cells grow if stray regions or a very thin tissue would make the grid huge.
    reach = sum(np.hypot(*places.T).max() for places in (at_a, at_b))
    cell = max(1.0, reach / 80)
    turned, prior = at_b @ linears.transpose(0, 2, 1) / cell, _SMALL_OVERLAP * min(votes.shape[:2])
    tallied = spread(
        lambda part: _vote(at_a / cell, turned[part], votes, int(reach / cell) + 2, prior),
        blocks(len(turned), 25),
    )
    scores, shifts = map(np.concatenate, zip(*tallied, strict=True))

    def pose(index: int) -> Transform:
        linear = scale * linears[index]
        return Transform.similarity(linear, middle_a + shifts[index] * cell * side - linear @ middle_b)

    around = scores[:-1, 1].reshape(len(mirrors), _ANGLES)
    is_peak = np.all([around >= np.roll(around, step, axis=1) for step in (-2, -1, 1, 2)], axis=0).ravel()
    peaks = [int(index) for index in np.argsort(-scores[:-1, 1], kind="stable") if is_peak[index]][:8]
    return Search(
        [pose(index) for index in peaks],
        scores[peaks, 1].tolist(),
        pose(-1),
        scores[:-1, 2:].max(axis=0) + 1e-6,
    )


def _detail(xy: np.ndarray, features: np.ndarray) -> np.ndarray:
    weights = np.exp(-cdist(xy, xy, "sqeuclidean") / (2 * _BACKGROUND**2))
    return features - weights @ features / weights.sum(axis=1, keepdims=True)


def _with_lookalikes(xy: np.ndarray, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The features, and then copies with the signs of their spatial modes flipped at random."""
    weights = np.exp(-cdist(xy, xy, "sqeuclidean") / 2)
    roots = np.sqrt(weights.sum(axis=1))
    modes = np.linalg.eigh(weights / roots / roots[:, None])[1]
    signs = rng.choice([-1.0, 1.0], (_LANES - 1, len(xy), 1))
    signs[0] = 1
    return modes @ (signs * (modes.T @ features))


def _unit(features: np.ndarray) -> np.ndarray:
    """Shrink strong regions, so that one bright patch cannot carry a match."""
    energy = (features**2).sum(axis=-1, keepdims=True)
    return (features / np.sqrt(energy + 0.5 * energy.mean() + 1e-12)).astype(np.float32)


@jit(fastmath=True)
def _vote(
    a: np.ndarray, turned: np.ndarray, votes: np.ndarray, reach: int, prior: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each turn of b: each lane's best sum of votes over the root of their number, and the real lane's shift."""
    width = 2 * reach + 1
    scores = np.zeros((len(turned), _LANES), np.float32)
    shifts = np.zeros((len(turned), 2))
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
                if tally[cell, 1] * factor > scores[turn, 1]:
                    shifts[turn, 0], shifts[turn, 1] = cell // width - reach, cell % width - reach
                for lane in range(_LANES):
                    scores[turn, lane] = max(scores[turn, lane], tally[cell, lane] * factor)
                    tally[cell, lane] = 0
    return scores, shifts
