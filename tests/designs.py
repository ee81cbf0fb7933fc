"""Studies with a known truth, made from real spots, that tests and benchmarks share."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

# Spots of each control donor and each ill one, blocks a donor, and whether both conditions share donors.
NULL_DESIGNS = {
    "3 against 3": ([300] * 3, [300] * 3, 1, False),
    "2 against 2": ([500] * 2, [500] * 2, 1, False),
    "1,000 spots against 30": ([1000] * 3, [30] * 3, 1, False),
    "30 spots against 1,200": ([30] * 4, [1200] * 3, 1, False),
    "mixed sizes": ([25, 200, 1000], [1000, 100, 25], 1, False),
    "one tiny donor": ([600] * 3, [600] * 3 + [15], 1, False),
    "8 against 8": ([40, 400] * 4, [100] * 8, 1, False),
    "3 blocks a donor": ([300] * 3, [300] * 3, 3, False),
    "3 pairs": ([300] * 3, [300] * 3, 1, True),
    "4 pairs, 1,000 spots against 25": ([1000] * 4, [25] * 4, 1, True),
    "5 pairs of 2 blocks": ([50, 100, 200, 400, 800], [800, 20, 200, 100, 40], 2, True),
}


def study(pool, design, rng, *, spread=0.0, raised=()):
    """Donors drawn from the spots of `pool`, whose genes vary by `spread` (the sd of their logs).

    The genes `raised` are four times as high in the ill. Both effects thin real counts.
    """
    controls, ill, n_blocks, paired = design
    sizes, n_controls = [*controls, *ill], len(controls)
    donors = np.arange(len(sizes)) % (n_controls if paired else len(sizes))
    levels = np.exp(spread * (rng.normal(size=(len(sizes), pool.n_vars)).clip(-3, 3) - 3))[donors]
    levels[:n_controls, raised] /= 4
    sample = np.repeat(np.arange(len(sizes)), sizes)
    counts = sparse.csr_matrix(pool.X[rng.permutation(pool.n_obs)[: len(sample)]])
    kept = levels[np.repeat(sample, np.diff(counts.indptr)), counts.indices]
    counts.data = rng.binomial(counts.data.astype(int), kept).astype(np.float32)
    blocks = (sample * n_blocks + rng.integers(n_blocks, size=len(sample))).astype(str)
    obs = pd.DataFrame({"slice": blocks, "specimen": blocks, "donor": donors[sample].astype(str)})
    obs["condition"] = np.where(sample < n_controls, "control", "ill")
    return AnnData(counts, obs=obs.rename(index=str), var=pool.var[[]])


def domain_sizes(rng, fold=1):
    """Spots of five domains in four controls and four ill donors. Shares vary by a quarter.

    The first domain is a tenth of the tissue, times `fold` in the ill.
    """
    shares = np.array([0.1, 0.05, 0.15, 0.3, 0.4]) * rng.lognormal(0, 0.25, (8, 5))
    shares[4:, 0] *= fold
    shares[:, 1:] *= (1 - shares[:, :1]) / shares[:, 1:].sum(axis=1, keepdims=True)
    return rng.multinomial(rng.integers(500, 3000, 8), shares)


def cohort(sizes):
    """The labels alone of those donors' spots."""
    donors, domains = np.divmod(np.repeat(np.arange(sizes.size), sizes.ravel()), sizes.shape[1])
    obs = {"donor": donors, "condition": np.where(donors < 4, "control", "ill"), "domain": domains}
    return AnnData(obs=pd.DataFrame(obs).rename(index=str))


def smooth_genes(adata, rng, *, length, shared, n_genes=300, strength=0.5, level=3):
    """The spots of `adata` with genes that are smooth random fields, `length` units long, and no more.

    If `shared`, all slices show the same fields.
    """
    xy, slices = np.asarray(adata.obsm["spatial"], float), adata.obs["slice"].cat.codes.to_numpy()
    xy = xy if shared else xy + 1000 * length * slices[:, None]
    waves = np.cos(xy @ rng.normal(0, 1 / length, (2, 500)) + rng.uniform(0, 2 * np.pi, 500))
    fields = waves @ rng.normal(0, np.sqrt(2 / 500), (500, n_genes))
    counts = rng.poisson(level * rng.gamma(4, 1 / 4, (len(xy), 1)) * np.exp(strength * fields))
    return AnnData(
        sparse.csr_matrix(counts, dtype=np.float32), obs=adata.obs, obsm={"spatial": adata.obsm["spatial"]}
    )


def thinned(adata, share, kept):
    """A copy in which a random `share` of the spots, marked in obs["thin"], keep only some of their counts."""
    rng, copy = np.random.default_rng(0), adata.copy()
    copy.obs["thin"] = rng.random(adata.n_obs) < share
    chances = np.repeat(np.where(copy.obs["thin"], kept, 1), np.diff(copy.X.indptr))
    copy.X.data = rng.binomial(copy.X.data.astype(int), chances).astype(np.float32)
    return copy
