"""Integration scores of one embedding, and a table that compares it with baselines."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core.neighbours import neighbourhood_means
from stkit._core.pca import principal_axes
from stkit._core.progress import tracked
from stkit._core.rows import log_normalize
from stkit._core.sampling import sample
from stkit._core.threads import one_blas_thread
from stkit.domains.consensus import find_domains
from stkit.embedding.smoothing import Pools, centre_groups, slice_numbers
from stkit.metrics import integration
from stkit.tl._embedded import embedded_genes, embedding, pools_of, records

_PCA_SPOTS = 8000
_COMPONENTS = 20


def _codes(adata: AnnData, key: str | None, default: str) -> np.ndarray:
    """Whole numbers for a column, −1 where it is missing. Only the default column may be absent."""
    if key is None or (key == default and key not in adata.obs):
        return np.full(adata.n_obs, -1)
    return pd.factorize(_access.lookup(adata.obs, key, "obs"))[0]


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
    pools = pools_of(adata, slice_key, spatial_key)
    counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    x = log_normalize(pools.sum(counts[:, embedded_genes(adata)]))
    components = x @ principal_axes(x[sample(x.shape[0], _PCA_SPOTS, random)], None, _COMPONENTS, random)
    components -= components.mean(axis=0)
    baselines = {
        "PCA": lambda: components,
        "Harmony": lambda: _harmony(components, pools, rng),
        "Neighbour-averaged PCA": lambda: _neighbour_averaged(components, pools),
    }
    rows = sample(adata.n_obs, max_spots, random)
    method, n_domains, shown = _clustering(adata, domain_key, n_domains, int(labels.max()) + 1)

    def score(name: str) -> dict[str, object]:
        z = pools.mean(supplied[name]) if name in supplied else baselines[name]()
        row: dict[str, object] = {"method": name}
        if labels.max() >= 0:
            if named.get(name, "") == shown:
                clusters = _codes(adata, domain_key, keys.DOMAIN)
            else:
                clusters = find_domains(z, pools, np.random.default_rng(rng), n_domains, method)[0]
            row |= {"n_domains": clusters.max() + 1} | integration.agreement(labels, clusters)
        drawn = supplied[name][rows] if name in supplied else z[pools.of_spot[rows]]
        return row | integration.integration_scores(drawn, pools.slice_of[pools.of_spot[rows]], labels[rows])

    return pd.DataFrame(tracked("Benchmark", score, list(baselines | supplied))).dropna(axis=1, how="all")


def _clustering(
    adata: AnnData, domain_key: str | None, n_domains: int | None, n_labels: int
) -> tuple[str, int | None, str | None]:
    """The method and the number of domains for every embedding, and the one whose stored domains have them."""
    record = records(adata, "domains").get(str(domain_key), {})
    if domain_key not in adata.obs or "tree" not in record:
        return "consensus", n_domains or n_labels, None
    method, n_stored = record["method"], int(record["n_domains"])
    shown = record["embedding_key"] if n_domains in (None, n_stored) else None
    return method, n_domains or (None if record["automatic"] and method == "consensus" else n_stored), shown


def _harmony(z: np.ndarray, pools: Pools, rng: int) -> np.ndarray:
    from harmonypy import run_harmony

    if len(pools.slices) < 2:
        return z
    batch, clusters = {"slice": pools.slice_of}, int(np.clip(len(z) / 30, 2, 100))
    result = run_harmony(z, batch, "slice", nclust=clusters, random_state=rng, verbose=False, ncores=1)
    return result.Z_corr.astype(np.float32)


def _neighbour_averaged(z: np.ndarray, pools: Pools) -> np.ndarray:
    """Centred in each slice and averaged twice over seven spots. `domains` widens that where it is too little."""
    step = neighbourhood_means(pools.xy, pools.slices, 7)
    return step @ (step @ centre_groups(z, pools.slice_of))
