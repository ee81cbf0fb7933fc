"""Integration scores of one embedding, and a table that compares it with baselines."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from tqdm.auto import tqdm

from stkit import _access, keys
from stkit._core.neighbours import links, spatial_neighbours
from stkit._core.pca import principal_axes
from stkit._core.points import averager
from stkit._core.rows import log_normalize
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread, spread
from stkit.embedding.smoothing import Pools, centre_groups, slice_numbers
from stkit.metrics import integration
from stkit.tl._domains import domains, stored_tree
from stkit.tl._embed import categories, embedding
from stkit.tl._project import embedded_genes, pooled_counts

_PCA_SPOTS = 8000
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


@one_blas_thread
def benchmark(
    adata: AnnData,
    *,
    embeddings: Sequence[str] = (),
    label_key: str | None = keys.LABEL,
    n_domains: int | None = None,
    domain_key: str | None = keys.DOMAIN,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
    spatial_key: str = keys.SPATIAL,
    max_spots: int = 3000,
    rng: int = 0,
) -> pd.DataFrame:
    """Score unintegrated PCA, Harmony, neighbour-averaged PCA, stkit's embedding and any others alike.

    For ARI and NMI, every embedding is clustered by `domains`, on all spots and with the same options. These are
    the options of `obs[domain_key]`, whose own embedding is scored on those very domains.

    Parameters
    ----------
    embeddings
        More keys of `obsm` to score.
    n_domains
        Another number of domains. Where there are no stored domains, it is by default the number of labels.
    max_spots
        The six integration scores use one sample of this size.

    Returns
    -------
    One row a `method`, with the `n_domains` that it found and one column a score. What the data cannot give, for
    want of labels or slices, is left out.
    """
    random, labels = np.random.default_rng(rng), _codes(adata, label_key, keys.LABEL)
    named = {"stkit": keys.EMBEDDING} | {key: key for key in np.atleast_1d(embeddings).tolist()}
    supplied = {name: embedding(adata, key, slice_key) for name, key in named.items()}
    counts, pools = pooled_counts(adata, embedded_genes(adata), layer, slice_key, spatial_key)
    components = _components(counts, random)
    batch, rows = slice_numbers(pools.slices), sample(adata.n_obs, max_spots, random)
    options, shown = _clustering(adata, domain_key, n_domains, labels)

    def score(name: str) -> dict[str, object]:
        row: dict[str, object] = {"method": name}
        z = supplied[name] if name in supplied else _BASELINES[name](components, pools, rng)
        drawn = z[rows] if name in supplied else z[pools.of_spot[rows]]
        if labels.max() >= 0:
            if name in named and named[name] == shown:
                clusters = categories(adata, str(domain_key)).codes
            else:
                pooled = averager(pools.of_spot).astype(z.dtype) @ z if name in supplied else z
                units = AnnData(obsm={keys.SPATIAL: pools.xy, keys.EMBEDDING: pooled})
                units.obs[keys.SLICE] = batch
                domains(units, rng=rng, **options)
                clusters = categories(units, keys.DOMAIN).codes[pools.of_spot]
            row |= {"n_domains": clusters.max() + 1} | integration.agreement(labels, clusters)
        progress.update()
        return row | integration.integration_scores(drawn, batch[pools.of_spot[rows]], labels[rows])

    methods = list(_BASELINES | supplied)
    with tqdm(desc="Benchmark", total=len(methods), leave=False, disable=None) as progress:
        return pd.DataFrame(spread(score, methods)).dropna(axis=1, how="all")


def _clustering(
    adata: AnnData, domain_key: str | None, n_domains: int | None, labels: np.ndarray
) -> tuple[dict[str, Any], str | None]:
    """The options of `domains` for every method, and the embedding whose stored domains already have them."""
    if domain_key is None or domain_key not in adata.obs or stored_tree(adata, domain_key) is None:
        return {"n_domains": n_domains or int(labels.max()) + 1}, None
    record = adata.uns[keys.UNS]["domains"][domain_key]
    n_stored = int(record["n_domains"])
    automatic = record["automatic"] and record["method"] == "consensus"
    options = {"method": record["method"], "n_domains": n_domains or (None if automatic else n_stored)}
    return options, record["embedding_key"] if n_domains in (None, n_stored) else None


def _components(counts: sparse.csr_matrix, rng: np.random.Generator) -> np.ndarray:
    x = log_normalize(counts)
    scores = x @ principal_axes(x[sample(x.shape[0], _PCA_SPOTS, rng)], None, _COMPONENTS, rng)
    return scores - scores.mean(axis=0)


def _harmony(z: np.ndarray, pools: Pools, rng: int) -> np.ndarray:
    import harmonypy

    if len(pools.slices) < 2:
        return z
    batch, clusters = {"slice": slice_numbers(pools.slices)}, int(np.clip(len(z) / 30, 2, 100))
    result = harmonypy.run_harmony(
        z, batch, "slice", nclust=clusters, random_state=rng, verbose=False, ncores=1
    )
    return result.Z_corr.astype(np.float32)


def _neighbour_averaged(z: np.ndarray, pools: Pools, _: int) -> np.ndarray:
    """Centred in each slice and averaged twice over seven spots. `domains` widens that where it is too little."""
    step = links(np.c_[np.arange(len(z)), spatial_neighbours(pools.xy, pools.slices, 6)], 1 / 7, len(z))
    return step @ (step @ centre_groups(z, slice_numbers(pools.slices)))


_BASELINES: dict[str, Callable[[np.ndarray, Pools, int], np.ndarray]] = {
    "PCA": lambda z, *_: z,
    "Harmony": _harmony,
    "Neighbour-averaged PCA": _neighbour_averaged,
}
