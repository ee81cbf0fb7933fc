"""Spatial domains, and which slices, donors or conditions have them."""

import logging
import zlib
from copy import deepcopy
from numbers import Integral

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit._core.threads import one_blas_thread
from stkit.domains.clustering import graph_clusters, mixture_clusters
from stkit.domains.consensus import LEAVES, fit_tree, regional
from stkit.domains.tree import Tree, by_size, stored
from stkit.errors import InputError
from stkit.tl._embed import categories, embedding, groups

METHODS = "consensus", "mixture", "leiden", "louvain"
_PRESENT = 0.1  # of a domain's largest share in any group
_NOT_SPATIAL = (
    "Neighbouring spots are no more alike than spots in random places, so there are no regions to find."
)
_NO_SPLIT = "Repeated clusterings agree on no division of the tissue."

logger = logging.getLogger(__name__)


@one_blas_thread
def domains(
    adata: AnnData,
    *,
    n_domains: int | None = None,
    method: str = "consensus",
    resolution: float | None = None,
    embedding_key: str = keys.EMBEDDING,
    slice_key: str = keys.SLICE,
    spatial_key: str | None = keys.SPATIAL,
    key_added: str = keys.DOMAIN,
    rng: int | np.random.Generator = 0,
) -> None:
    """Cluster an embedding into domains that all slices share, in `obs[key_added]`.

    Parameters
    ----------
    n_domains
        How many to find. By default the data decide, and the graph methods follow `resolution`.
    method
        "consensus" cuts a tree that links spots by how often many clusterings put them together. The tree is
        stored, so another `n_domains` is instant, and its domains are nested in these. The others are single
        clusterings: "mixture" (Gaussians with one shared covariance, mclust's EEE), "leiden" and "louvain".
    resolution
        Of the graph methods, when `n_domains` is not given; 0.3 by default.
    embedding_key
        Any representation in `obsm`, such as components or proteins, or a column of `obs` with cell types.
    spatial_key
        The embedding is first smoothed over these positions as far as it needs, so that domains are regions.
        None clusters it as it is.

    Notes
    -----
    Domains are named "1", "2", ... from the largest to the smallest. `obs[key_added + "_confidence"]` says, from
    0 to 1, how much more often the spot was clustered with its own domain than with the next likeliest.
    """
    _access.lookup(dict.fromkeys(METHODS), method, "The list of methods")
    z, random = embedding(adata, embedding_key, slice_key), np.random.default_rng(rng)
    if n_domains is not None and not (isinstance(n_domains, Integral) and 1 <= n_domains <= len(z)):
        raise InputError(
            f"n_domains is {n_domains!r}. Give a whole number from 1 to the {len(z)} spots, or None."
        )
    is_graph = method in ("leiden", "louvain")
    if resolution is not None and (not is_graph or n_domains or not resolution > 0):
        raise InputError(
            "`resolution` is a positive number for 'leiden' or 'louvain' without `n_domains`. Drop one."
        )
    xy, slices = None, list(_access.slice_rows(adata, slice_key).values())
    if spatial_key and (spatial_key in adata.obsm or spatial_key != keys.SPATIAL):
        xy = _access.positions(adata, spatial_key, slice_key)

    records, n_leaves = _access.record(adata).setdefault("domains", {}), max(LEAVES, n_domains or 0)
    fingerprint = _fingerprint(
        [z, xy, *slices], (z.shape, [*map(len, slices)], n_leaves, random.bit_generator.state)
    )
    same = (record for record in records.values() if record.get("tree", {}).get("fingerprint") == fingerprint)
    tree, spare = stored(next(same, {}), adata.obsm), deepcopy(random)
    if tree is None or method != "consensus":
        data = regional(z, xy, slices)
        tree = tree or fit_tree(data, random, n_leaves)
    if method == "consensus" or not (n_domains or tree.is_spatial):
        labels = tree.cut(n_domains)
    elif is_graph:
        labels = graph_clusters(data.z, spare, n_domains, method=method, resolution=resolution or 0.3)[
            data.pools
        ]
    else:
        labels = mixture_clusters(data.z, spare, n_domains or tree.n_automatic)[data.pools]

    labels = by_size(labels)
    n_found = int(labels.max()) + 1
    reason = _NOT_SPATIAL if not tree.is_spatial else _NO_SPLIT if n_found == 1 and not n_domains else ""
    if reason:
        logger.warning(reason)
    if n_found < (n_domains or 0):
        logger.warning("The embedding supports only %d of %d domains.", n_found, n_domains)
    adata.obs[key_added] = pd.Categorical.from_codes(labels, [str(n + 1) for n in range(n_found)])
    adata.obs[f"{key_added}_confidence"] = tree.confidence(labels)
    adata.obsm[f"{key_added}_pools"] = tree.pools[:, None]
    parts = {name: value for name, value in vars(tree).items() if name != "pools"}
    _access.record(adata)["domains"][key_added] = {
        "method": method,
        "n_domains": n_found,
        "automatic": n_domains is None,
        "embedding_key": embedding_key,
        "reason": reason,
        "single_donor": _single_donor(adata, key_added, slice_key),
        "tree": parts | {"pools_key": f"{key_added}_pools", "fingerprint": fingerprint},
    }


def _fingerprint(arrays: list[np.ndarray | None], options: object) -> str:
    checksums = [0 if values is None else zlib.crc32(np.ascontiguousarray(values).data) for values in arrays]
    return f"{checksums[0]:08x}{zlib.crc32(repr((checksums, options)).encode()):08x}"


def stored_tree(adata: AnnData, key: str = keys.DOMAIN) -> Tree | None:
    """The tree of the domains in `obs[key]`, or None if they have none or a new embedding has outdated it."""
    return stored(adata.uns.get(keys.UNS, {}).get("domains", {}).get(key, {}), adata.obsm)


def _single_donor(adata: AnnData, key: str, slice_key: str) -> pd.DataFrame:
    table = _sharing(categories(adata, key), groups(adata, keys.DONOR, slice_key))
    alone = table[table["present"] & (table["status"] == "specific")]
    return pd.DataFrame({"domain": alone["domain"].to_numpy(str), "donor": alone["group"].to_numpy(str)})


def domain_sharing(adata: AnnData, *, by: str = keys.SLICE, domain_key: str = keys.DOMAIN) -> pd.DataFrame:
    """Which domains are shared, and which are specific to one slice, specimen, donor or condition.

    Parameters
    ----------
    by
        The column of `obs` whose groups are compared. Without a "donor" column, each specimen is a donor.

    Returns
    -------
    One row for each `domain` and `group`: `spots`, their `fraction` of the group, whether the domain is
    `present` there (at a tenth of its largest fraction or more), and the domain's `status`: "shared" by all
    groups, "specific" to one, or "partial". This describes the data; it is no test of significance.
    """
    return _sharing(categories(adata, domain_key), groups(adata, by))


def _sharing(domain: pd.Categorical, group: pd.Categorical) -> pd.DataFrame:
    pairs = pd.DataFrame({"domain": domain, "group": group})
    spots = pairs.groupby(["domain", "group"], observed=False).size().unstack()
    fraction = spots / spots.sum()
    present = fraction.ge(_PRESENT * fraction.max(axis=1), axis=0)
    table = pd.DataFrame({"spots": spots.stack(), "fraction": fraction.stack(), "present": present.stack()})
    n_groups = table.groupby("domain", observed=True)["present"].transform("sum")
    table["status"] = np.select(
        [n_groups == spots.shape[1], n_groups == 1], ["shared", "specific"], "partial"
    )
    return table.reset_index()
