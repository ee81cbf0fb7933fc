"""Spatial domains, and which slices, donors or conditions have them."""

import logging
import zlib
from numbers import Integral

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.domains.consensus import LEAVES, find_domains
from stkit.domains.tree import Tree
from stkit.embedding.smoothing import pool
from stkit.errors import InputError
from stkit.metrics.integration import contingency
from stkit.tl._embedded import embedding, records
from stkit.tl._groups import groups_of

METHODS = "consensus", "mixture", "leiden", "louvain"
_PRESENT = 0.1  # of a domain's largest share in any group
_NOT_SPATIAL = (
    "Neighbouring spots are no more alike than spots in random places, so there are no regions to find."
)
_NO_SPLIT = "Repeated clusterings agree on no division of the tissue."

logger = logging.getLogger(__name__)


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
    Domains are named "1", "2", ... from the largest to the smallest. `obs[key_added + "_confidence"]` is the spot's
    silhouette width among the clusterings: 0 if it went with another domain as often, 1 if always with its own.
    """
    _access.lookup(dict.fromkeys(METHODS), method, "The list of methods")
    z, random = embedding(adata, embedding_key, slice_key), np.random.default_rng(rng)
    if n_domains is not None and not (isinstance(n_domains, Integral) and 1 <= n_domains <= len(z)):
        raise InputError(
            f"n_domains is {n_domains!r}. Give a whole number from 1 to the {len(z)} spots, or None."
        )
    if resolution is not None and (method not in ("leiden", "louvain") or n_domains or not resolution > 0):
        raise InputError(
            "`resolution` is a positive number for 'leiden' or 'louvain' without `n_domains`. Drop one."
        )
    xy, slices = None, list(_access.slice_rows(adata, slice_key).values())
    if spatial_key and (spatial_key in adata.obsm or spatial_key != keys.SPATIAL):
        xy = _access.positions(adata, spatial_key, slice_key)

    options = z.shape, [*map(len, slices)], max(LEAVES, n_domains or 0), random.bit_generator.state
    fingerprint = _fingerprint([z, xy, *slices], options)
    made = records(adata, "domains")
    same = (key for key in made if made[key].get("tree", {}).get("fingerprint") == fingerprint)
    if method == "consensus" and (tree := stored_tree(adata, next(same, ""))):
        labels = tree.cut(n_domains)
    else:
        pools = None if xy is None else pool(xy, slices)
        pooled = pools.mean(z) if pools else z
        labels, tree = find_domains(pooled, pools, random, n_domains, method, resolution or 0.3)

    n_found = int(labels.max()) + 1
    reason = _NOT_SPATIAL if not tree.is_spatial else _NO_SPLIT if n_found == 1 and not n_domains else ""
    if reason:
        logger.warning(reason)
    if n_found < (n_domains or 0):
        logger.warning("The embedding supports only %d of %d domains.", n_found, n_domains)
    found = pd.Categorical.from_codes(labels, [str(n + 1) for n in range(n_found)])
    alone = _sharing(found, groups_of(adata, keys.DONOR))
    alone = alone[alone["present"] & (alone["status"] == "specific")]
    parts = vars(tree) | {"pools_key": f"{key_added}_pools", "fingerprint": fingerprint}
    adata.obs[key_added], adata.obs[f"{key_added}_confidence"] = found, tree.confidence(labels)
    adata.obsm[f"{key_added}_pools"] = tree.pools[:, None]
    del parts["pools"]  # obsm follows a subset of the spots
    _access.record(adata).setdefault("domains", {})[key_added] = {
        "method": method,
        "n_domains": n_found,
        "automatic": n_domains is None,
        "embedding_key": embedding_key,
        "reason": reason,
        "single_donor": pd.DataFrame(alone[["domain", "group"]].to_numpy(str), columns=["domain", "donor"]),
        "tree": parts,
    }


def _fingerprint(arrays: list[np.ndarray | None], options: object) -> str:
    checksums = [0 if values is None else zlib.crc32(np.ascontiguousarray(values).data) for values in arrays]
    return f"{checksums[0]:08x}{zlib.crc32(repr((checksums, options)).encode()):08x}"


def stored_tree(adata: AnnData, key: str = keys.DOMAIN) -> Tree | None:
    """The tree of the domains in `obs[key]`, or None if they have none."""
    tree = records(adata, "domains").get(key, {}).get("tree")
    if tree is None or tree["pools_key"] not in adata.obsm:
        return None
    pools = np.asarray(adata.obsm[tree["pools_key"]])[:, 0]
    arrays = tree["leaves"], tree["parents"], tree["profiles"]
    return Tree(pools, *arrays, int(tree["n_automatic"]), bool(tree["is_spatial"]))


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
    return _sharing(groups_of(adata, domain_key), groups_of(adata, by))


def _sharing(domain: pd.Categorical, group: pd.Categorical) -> pd.DataFrame:
    spots = contingency(domain.codes, group.codes)
    fraction = spots / np.maximum(spots.sum(axis=0), 1)
    present = fraction >= _PRESENT * fraction.max(axis=1, keepdims=True)
    status = np.select([present.all(axis=1), present.sum(axis=1) == 1], ["shared", "specific"], "partial")
    rows, columns = np.indices(spots.shape).reshape(2, -1)
    return pd.DataFrame(
        {
            "domain": pd.Categorical.from_codes(rows, dtype=domain.dtype),
            "group": pd.Categorical.from_codes(columns, dtype=group.dtype),
            "spots": spots.ravel(),
            "fraction": fraction.ravel(),
            "present": present.ravel(),
            "status": status[rows],
        }
    )
