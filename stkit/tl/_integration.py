"""Integration scores of one embedding, and a table that compares it with baselines."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core.neighbours import links, spatial_neighbours
from stkit._core.sampling import sample
from stkit.domains.clustering import mixture_clusters
from stkit.embedding import graph
from stkit.embedding.inputs import slice_numbers, slice_pca
from stkit.metrics import integration
from stkit.tl._embed import categories, embedding

_COMPONENTS = 20


def _codes(adata: AnnData, key: str | None, default: str) -> np.ndarray:
    """Whole numbers for a column, −1 where it is missing. Only the default column may be absent."""
    if key is None or (key == default and key not in adata.obs):
        return np.full(adata.n_obs, -1)
    return categories(adata, key).codes.astype(int)


def integration_scores(
    adata: AnnData,
    *,
    label_key: str | None = keys.LABEL,
    domain_key: str | None = keys.DOMAIN,
    embedding_key: str = keys.EMBEDDING,
    slice_key: str = keys.SLICE,
    max_spots: int = 10_000,
    rng: int | np.random.Generator = 0,
) -> pd.DataFrame:
    """Score how an embedding mixes slices and keeps labels apart, and how domains agree with labels.

    Parameters
    ----------
    max_spots
        The six integration scores use a sample of this size. ARI and NMI use every labelled spot.

    Returns
    -------
    Columns `score` and `value`. Scores that the data cannot give, for want of labels or slices, are left out.
    """
    z, labels = embedding(adata, embedding_key, slice_key), _codes(adata, label_key, keys.LABEL)
    batch = slice_numbers(list(_access.slice_rows(adata, slice_key).values()))
    rows = sample(len(z), max_spots, np.random.default_rng(rng))
    scores = integration.integration_scores(z[rows], batch[rows], labels[rows])
    scores |= integration.agreement(labels, _codes(adata, domain_key, keys.DOMAIN))
    return pd.Series(scores).dropna().rename_axis("score").reset_index(name="value")


def benchmark(
    adata: AnnData,
    *,
    embeddings: Sequence[str] = (),
    label_key: str | None = keys.LABEL,
    n_domains: int | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    max_spots: int = 3000,
    rng: int = 0,
) -> pd.DataFrame:
    """Score unintegrated PCA, Harmony, neighbour-averaged PCA, stkit's embedding and any others alike.

    Parameters
    ----------
    embeddings
        More keys of `obsm` to score.
    n_domains
        Of the mixture that clusters every embedding for ARI and NMI; by default, the number of labels.
    max_spots
        The six integration scores use a sample of this size. Harmony and the mixture use 20,000 spots.

    Returns
    -------
    One row a `method` and one column a score. Neighbour-averaged PCA gets the best ARI of 7, 15 and 30
    neighbours, or 15 without labels. Scores that the data cannot give are left out.
    """
    random, labels = np.random.default_rng(rng), _codes(adata, label_key, keys.LABEL)
    rows = sample(adata.n_obs, max(graph.GRAPH_SPOTS, max_spots), random)
    extra = [embeddings] if isinstance(embeddings, str) else embeddings
    named = {"stkit": keys.EMBEDDING} | {key: key for key in extra}
    supplied = {name: embedding(adata, key, slice_key)[rows] for name, key in named.items()}
    slices = list(_access.slice_rows(adata, slice_key).values())
    xy = _access.positions(adata, spatial_key, slice_key)
    x = pp.log_normalize(pp.counts(adata, layer=layer, slice_key=slice_key))
    batch, labels = slice_numbers(slices)[rows], labels[rows]
    n_labels = len(np.unique(labels[labels >= 0]))

    def agreement(z: np.ndarray, **options: int) -> dict[str, float]:
        if not n_labels:
            return {}
        clusters = mixture_clusters(
            z, np.random.default_rng(rng), min(n_domains or n_labels, len(z)), **options
        )
        return integration.agreement(labels, clusters)

    plain = slice_pca(x[rows], [np.arange(len(rows))], _COMPONENTS, random)
    centred = slice_pca(x, slices, _COMPONENTS, random)
    near = np.c_[np.arange(len(xy)), spatial_neighbours(xy, slices, 29)]
    steps = (links(near[:, :k], 1 / k, len(xy)) for k in (15, 7, 30))
    averaged = max(
        (step[rows] @ (step @ centred) for step in steps),
        key=lambda z: agreement(z, restarts=3).get("ARI", 0),
    )
    methods = {"PCA": plain, "Harmony": _harmony(plain, batch, rng), "Neighbour-averaged PCA": averaged}
    few = sample(len(rows), max_spots, random)
    table = [
        {"method": name} | agreement(z) | integration.integration_scores(z[few], batch[few], labels[few])
        for name, z in (methods | supplied).items()
    ]
    return pd.DataFrame(table).dropna(axis=1, how="all")


def _harmony(z: np.ndarray, batch: np.ndarray, rng: int) -> np.ndarray:
    import harmonypy

    if not np.ptp(batch):
        return z
    clusters = int(np.clip(len(z) / 30, 2, 100))
    return harmonypy.run_harmony(
        z, {"slice": batch}, "slice", nclust=clusters, random_state=rng, verbose=False
    ).Z_corr
