"""What single spots say about a pose, where slices are too small and noisy for smoothed expression."""

from functools import partial

import numpy as np

from stkit._core import points
from stkit.registration.features import joint_features, stabilise
from stkit.registration.frame import Framed, Slice
from stkit.registration.transform import Transform, procrustes
from stkit.transport import fgw
from stkit.transport.costs import divergence
from stkit.transport.problem import SMALL, Problem

_MOST_SPOTS = 1000
_PROOF = 6.0  # standard errors


def confirms(a: Framed, b: Framed, pose: Transform) -> bool:
    """Whether the spots that `pose` overlays differ alike from their neighbours, in counts that no search saw.

    Local means and the searched features are taken out first, so unrelated tissues score as standard normal noise.
    """
    if max(len(a.xy), len(b.xy)) > _MOST_SPOTS:
        return False
    quirks = []
    for side, sites in zip(
        (a, b), joint_features((a.xy, b.xy), (a.values, b.values), counts=True), strict=True
    ):
        around, values = (
            points.kernel(side.xy, side.xy, np.inf, 9).astype(np.float32),
            stabilise(side.values).toarray(),
        )
        values -= around @ values
        seen = np.linalg.qr(sites.features - around @ sites.features)[0].astype(np.float32)
        values -= seen @ (seen.T @ values)
        quirks.append(values / (np.linalg.norm(values, axis=1, keepdims=True) + 1e-3))
    distances, partners = points.nearest(pose.apply(b.xy), a.xy)
    overlaid = distances[:, 0] < 0.75 * points.pitch(a.xy)
    cosines = np.einsum("ij,ij->i", quirks[0][overlaid], quirks[1][partners[overlaid, 0]])
    return len(cosines) >= 50 and bool(cosines.mean() * np.sqrt(len(cosines)) > _PROOF * cosines.std() + 1e-3)


def sharpen(template: Slice, other: Slice, move: Transform) -> Transform:
    """`move`, or a rigid fit to single spots if it clearly lays more alike spots on each other."""
    n, m, unit = len(template.xy), len(other.xy), points.spacing(template.xy)
    if n * m > SMALL or not template.is_counts:
        return move
    cost = divergence(template.values, other.values).block(np.arange(n), np.arange(m))
    cost += cost.mean() - cost.mean(axis=0) - cost.mean(axis=1, keepdims=True)  # takes out each spot's depth
    moved, fit = move.apply(other.xy), partial(procrustes, mirror=move.mirrored, scale=move.scale)
    rigid = fit(other.xy, moved)
    # Expression leads, and only the likest spots are matched.
    places, weights = (
        (template.xy / unit, rigid.apply(other.xy) / unit),
        (np.full(n, 1 / n), np.full(m, 1 / m)),
    )
    plan = fgw.solve(Problem(*places, cost, *weights, alpha=0.01, mass=0.7), max_rounds=3).plan.tocoo()
    rigid = fit(other.xy[plan.col], template.xy[plan.row], plan.data)
    before, after = (points.nearest(template.xy, xy)[1][:, 0] for xy in (moved, rigid.apply(other.xy)))
    gains = cost[before, np.arange(m)] - cost[after, np.arange(m)]
    return rigid if gains.sum() > 2.5 * np.linalg.norm(gains) else move
