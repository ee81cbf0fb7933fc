"""Which spots lie on the tissue, and on which separate piece of it."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from stkit._core.points import nearest
from stkit._core.sampling import sample
from stkit.registration import constants as const


def on_tissue(xy: np.ndarray) -> np.ndarray:
    """The rows of the spots that are not strays, far from all the rest."""
    radii = np.linalg.norm(xy - np.median(xy, axis=0), axis=1)
    return np.flatnonzero(radii <= 3 * (np.quantile(radii, const.STRAY) or radii.max()))


def pieces(xy: np.ndarray) -> np.ndarray:
    """Each spot's separate piece, numbered from 0, the largest. Stray spots join the nearest piece."""
    spots = np.unique(xy[sample(len(xy), const.PIECE_SAMPLE, np.random.default_rng(0))], axis=0)
    ends = nearest(spots, spots, const.PIECE_NEIGHBOURS)[1]
    starts = np.broadcast_to(ends[:, :1], ends.shape).ravel()
    graph = sparse.csr_matrix((np.ones(ends.size), (starts, ends.ravel())))
    # Mutual neighbours adapt to the density, and a stray spot has under half in common with any of its own.
    mutual, half = graph.minimum(graph.T), const.PIECE_NEIGHBOURS // 2
    part = connected_components((mutual @ mutual).multiply(mutual) >= half, directed=False)[1]
    sizes = np.bincount(part)
    solid = sizes[part] > max(const.PIECE_NEIGHBOURS, const.SMALLEST_PIECE * sizes.max())
    if len(np.unique(part[solid])) < 2:
        return np.zeros(len(xy), int)
    part = np.unique(part[solid], return_inverse=True)[1][nearest(spots[solid], spots)[1][:, 0]]
    member = sparse.csr_matrix((np.ones(len(part)), (np.arange(len(part)), part)))
    side = np.sqrt(np.bincount(part))
    # A sparse layer joins its two sides along a whole front.
    front = np.maximum(half, const.FRONT * np.minimum.outer(side, side))
    joined = (member.T @ mutual @ member).toarray() > front
    piece = connected_components(joined, directed=False)[1][part][nearest(spots, xy)[1][:, 0]]
    return np.argsort(np.argsort(-np.bincount(piece), kind="stable"))[piece]
