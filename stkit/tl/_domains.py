"""Spatial domains, and which slices or conditions have them."""

import logging
from numbers import Integral

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.domains.borders import redraw
from stkit.domains.clustering import graph_clusters, mixture_clusters
from stkit.embedding.smoothing import regional
from stkit.errors import InputError
from stkit.tl._embed import categories, embedding

_PRESENT = 0.1  # of a domain's largest share in any group


def domains(
    adata: AnnData,
    *,
    n_domains: int | None = None,
    method: str = "mixture",
    resolution: float | None = None,
    embedding_key: str = keys.EMBEDDING,
    slice_key: str = keys.SLICE,
    spatial_key: str | None = keys.SPATIAL,
    key_added: str = keys.DOMAIN,
    rng: int | np.random.Generator = 0,
) -> None:
    """Cluster the embedding into domains that all slices share, in `obs[key_added]`.

    Parameters
    ----------
    n_domains
        How many to find. By default the mixture chooses, and the graph methods follow `resolution`.
    method
        "mixture" (Gaussians with one shared covariance, mclust's EEE), "leiden" or "louvain".
    resolution
        Of the graph methods, when `n_domains` is not given; 0.3 by default.
    spatial_key
        Where the embedding still varies from cell to cell, it is first averaged over neighbours in these
        positions, so that domains are regions, and their borders are then redrawn from each cell's own
        expression. None clusters the embedding as it is.

    Notes
    -----
    Domains are named "1", "2", ... from the largest to the smallest.
    """
    _access.lookup(dict.fromkeys(["mixture", "leiden", "louvain"]), method, "The list of methods")
    z, random = embedding(adata, embedding_key, slice_key), np.random.default_rng(rng)
    if n_domains is not None and not (isinstance(n_domains, Integral) and 1 <= n_domains <= len(z)):
        raise InputError(
            f"n_domains is {n_domains!r}. Give a whole number from 1 to the {len(z)} spots, or None."
        )
    if resolution is not None and (method == "mixture" or n_domains or not resolution > 0):
        raise InputError(
            "`resolution` is a positive number for 'leiden' or 'louvain' without `n_domains`. Drop one."
        )
    own = None
    if spatial_key and (spatial_key in adata.obsm or spatial_key != keys.SPATIAL):
        xy, z = _access.positions(adata, spatial_key, slice_key), z.copy()
        slices = list(_access.slice_rows(adata, slice_key).values())
        if embedding_key + keys.UNAVERAGED in adata.obsm:
            own = _access.finite_rows(adata, embedding_key + keys.UNAVERAGED, slice_key)
        made = adata.uns.get(keys.UNS, {}).get("embeddings", {}).get(embedding_key)
        settled = own is None and made is not None and made["parameters"]["inputs"] == "components"
        for rows in () if settled else slices:
            z[rows] = regional(xy[rows], z[rows], np.random.default_rng(0), loose=own is not None)
    if method == "mixture":
        labels = mixture_clusters(z, random, n_domains)
    else:
        labels = graph_clusters(z, random, n_domains, method=method, resolution=resolution or 0.3)
    if own is not None:
        labels = redraw(xy, own, slices, labels)
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) < (n_domains or 0):
        logging.getLogger(__name__).warning(
            "The embedding supports only %d of %d domains.", len(sizes), n_domains
        )
    rank = np.argsort(np.argsort(-sizes, kind="stable"))
    adata.obs[key_added] = pd.Categorical.from_codes(rank[labels], [str(n + 1) for n in range(len(sizes))])
    _access.record(adata).setdefault("domains", {})[key_added] = {
        "method": method,
        "n_domains": len(sizes),
        "automatic": n_domains is None,
        "embedding_key": embedding_key,
    }


def domain_sharing(adata: AnnData, *, by: str = keys.SLICE, domain_key: str = keys.DOMAIN) -> pd.DataFrame:
    """Which domains are shared, and which are specific to one slice, specimen or condition.

    Parameters
    ----------
    by
        The column of `obs` whose groups are compared.

    Returns
    -------
    One row for each `domain` and `group`: `spots`, their `fraction` of the group, whether the domain is
    `present` there (at a tenth of its largest fraction or more), and the domain's `status`: "shared" by all
    groups, "specific" to one, or "partial". This describes the data; it is no test of significance.
    """
    spots = pd.crosstab(
        categories(adata, domain_key), categories(adata, by), rownames=["domain"], colnames=["group"]
    )
    fraction = spots / spots.sum()
    present = fraction.ge(_PRESENT * fraction.max(axis=1), axis=0)
    table = pd.DataFrame({"spots": spots.stack(), "fraction": fraction.stack(), "present": present.stack()})
    groups = table.groupby("domain", observed=True)["present"].transform("sum")
    table["status"] = np.select([groups == spots.shape[1], groups == 1], ["shared", "specific"], "partial")
    return table.reset_index()
