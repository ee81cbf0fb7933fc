"""Semi-synthetic slices like those of Visium HD."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit._core.neighbours import links
from stkit._core.points import nearest, spacing


def fine_bins(section, *, um=8, depth=150, n_genes=18_000, rng=0):
    """Bins over a Visium section's labelled spots: about 500,000 at 8 µm, each with its nearest spot's label.

    A third of the counts come from the mean profile of that spot and its ring, and the rest from flat genes.
    """
    rng, section = np.random.default_rng(rng), section[section.obs["label"].notna()]
    spots = np.asarray(section.obsm["spatial"], float)
    spots = (spots - spots.min(axis=0)) * 100 / spacing(spots)
    lattice = np.indices((spots.max(axis=0) // um + 1).astype(int)).reshape(2, -1).T * float(um)
    distance, home = (column[:, 0] for column in nearest(spots, lattice))
    xy, home = lattice[distance < 60], home[distance < 60]
    profiles = (links(nearest(spots, spots, 7)[1], 1, len(spots)) @ sparse.csr_matrix(section.X)).toarray()
    flat = rng.lognormal(0, 1.7, n_genes - section.n_vars)
    order, parts = np.argsort(home, kind="stable"), []
    for profile, n_bins in zip(profiles.astype(float), np.bincount(home, minlength=len(spots)), strict=True):
        chances = np.r_[profile / profile.sum(), 2 * flat / flat.sum()] / 3
        starts = np.r_[0, np.cumsum(rng.negative_binomial(2, 2 / (2 + depth), n_bins))]
        genes = rng.permutation(np.repeat(np.arange(n_genes), rng.multinomial(starts[-1], chances)))
        parts.append(sparse.csr_matrix((np.ones(len(genes), np.float32), genes, starts), (n_bins, n_genes)))
    counts = sparse.vstack(parts, "csr")
    counts.sum_duplicates()
    obs = pd.DataFrame({"label": section.obs["label"].to_numpy()[home[order]], "um_per_unit": 1.0})
    var = pd.DataFrame(index=[*section.var_names, *(f"flat{number}" for number in range(len(flat)))])
    return AnnData(counts, obs.set_axis(obs.index.astype(str)), var, obsm={"spatial": xy[order]})
