"""The PASTE paper's simulation: a noisy, rotated copy of a real slice."""

import numpy as np
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys, pp
from stkit.registration.transform import rotation

_GRID_SIDE = 40
_GRID_MIDDLE = 15.0


def replicate(adata: AnnData, *, angle: float = 60.0, pseudocount: float = 1.0, rng: int = 0) -> AnnData:
    """Simulate a second section of an ST-array slice (Zeira et al. 2022).

    Parameters
    ----------
    adata
        One slice whose positions are in array units, from 0 to 39.
    angle
        Degrees to turn about the array's middle. Spots snap to the grid, and the first to reach a point keeps it.
    pseudocount
        Added to every count before resampling. Real replicates resemble 0.1 to 0.2; the paper goes to 5.

    Returns
    -------
    The copy. `obs["source_row"]` holds each spot's row in `adata`.
    """
    random = np.random.default_rng(rng)
    turned = (_access.positions(adata) - _GRID_MIDDLE) @ rotation(np.radians(angle)).T + _GRID_MIDDLE
    snapped = np.clip(np.rint(turned), 0, _GRID_SIDE - 1)
    kept = np.sort(np.unique(snapped, axis=0, return_index=True)[1])

    counts = pp.counts(adata)
    totals = np.asarray(counts.sum(axis=1), dtype=float).ravel()
    mean, variance = totals.mean(), totals.var()
    if variance > mean:
        depths = random.negative_binomial(mean**2 / (variance - mean), mean / variance, len(kept))
    else:
        depths = random.poisson(mean, len(kept))
    shares = counts[kept].toarray().astype(float) + pseudocount
    drawn = random.multinomial(np.maximum(depths, 1), shares / shares.sum(axis=1, keepdims=True))
    return AnnData(
        sparse.csr_matrix(drawn, dtype=np.float32),
        obs=adata.obs.iloc[kept].assign(source_row=kept),
        var=adata.var.copy(),
        obsm={keys.SPATIAL: snapped[kept]},
    )
