"""Refine the pose of a small slice from single spots, where smoothed expression leaves it half a spot off."""

from functools import partial

import numpy as np

from stkit._core import points
from stkit.registration.frame import Slice
from stkit.registration.transform import Transform, procrustes
from stkit.transport import fgw
from stkit.transport.costs import divergence
from stkit.transport.problem import SMALL, Problem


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
    places = template.xy / unit, rigid.apply(other.xy) / unit
    weights = np.full(n, 1 / n), np.full(m, 1 / m)
    plan = fgw.solve(Problem(*places, cost, *weights, alpha=0.01, mass=0.7), max_rounds=3).plan.tocoo()
    rigid = fit(other.xy[plan.col], template.xy[plan.row], plan.data)
    before, after = (points.nearest(template.xy, xy)[1][:, 0] for xy in (moved, rigid.apply(other.xy)))
    gains = cost[before, np.arange(m)] - cost[after, np.arange(m)]
    return rigid if gains.sum() > 2.5 * np.linalg.norm(gains) else move
