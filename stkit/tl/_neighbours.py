"""What neighbours in the embedding show: a UMAP, PAGA's links and flows between labels."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse.csgraph import minimum_spanning_tree

from stkit import _access, keys
from stkit._core.neighbours import most_alike
from stkit._core.sampling import sample
from stkit.embedding import layout
from stkit.errors import InputError
from stkit.metrics.integration import paga_connectivity
from stkit.tl._embedded import embedding, records
from stkit.tl._groups import groups_of

_SPOTS = 10_000


def umap(
    adata: AnnData,
    *,
    embedding_key: str = keys.EMBEDDING,
    key_added: str = keys.UMAP,
    rng: int | np.random.Generator = 0,
) -> None:
    """Lay the embedding out in two dimensions, in `obsm[key_added]`.

    Up to 5,000 spots are laid out by UMAP. The others are placed among their nearest of those.
    """
    adata.obsm[key_added] = layout.umap(embedding(adata, embedding_key), np.random.default_rng(rng))
    records(adata, "embeddings").get(embedding_key, {})["umap_key"] = key_added


def _labelled(labels: pd.Categorical, rows: np.ndarray, place: str, rng: np.random.Generator) -> np.ndarray:
    """A bounded sample of those `rows` that have a label."""
    rows = rows[labels.codes[rows] >= 0]
    if not len(rows):
        raise InputError(f"No spot has a value in {place}. Fill it in, or name another column.")
    return rows[sample(len(rows), _SPOTS, rng)]


def paga(
    adata: AnnData,
    groups: str = keys.DOMAIN,
    *,
    embedding_key: str = keys.EMBEDDING,
    rng: int | np.random.Generator = 0,
) -> pd.DataFrame:
    """How strongly the groups in `obs[groups]` touch in the 15-neighbour graph (Wolf et al. 2019).

    Over 10,000 spots are sampled.

    Returns
    -------
    One row for each pair of groups: `source`, `target`, `connectivity` from 0 to 1, and `in_tree`, which
    marks the strongest links that join all groups without a cycle.
    """
    labels, z = groups_of(adata, groups), embedding(adata, embedding_key)
    rows = _labelled(labels, np.arange(len(z)), f"obs[{groups!r}]", np.random.default_rng(rng))
    labels = labels[rows].remove_unused_categories()
    connectivity = paga_connectivity(most_alike(z[rows], 14)[1], labels.codes.astype(int))
    tree = minimum_spanning_tree(-np.triu(connectivity)).toarray() < 0
    a, b = np.triu_indices(len(connectivity), 1)
    names = labels.categories.astype(str)
    table = pd.DataFrame({"source": names[a], "target": names[b], "connectivity": connectivity[a, b]})
    return table.assign(in_tree=(tree | tree.T)[a, b])


def label_flows(
    adata: AnnData,
    label_key: str = keys.LABEL,
    *,
    source: str,
    target: str,
    embedding_key: str = keys.EMBEDDING,
    slice_key: str = keys.SLICE,
    rng: int | np.random.Generator = 0,
) -> pd.DataFrame:
    """The table of a Sankey diagram: match each labelled spot of slice `source` to its nearest in `target`.

    Returns
    -------
    One row for each pair of labels that is matched: `source`, `target`, `spots`, and their `fraction` of the
    source label. Slices of over 10,000 labelled spots are sampled.
    """
    labels, z = groups_of(adata, label_key), embedding(adata, embedding_key, slice_key)
    slices, random = _access.slice_rows(adata, slice_key), np.random.default_rng(rng)
    ends = [(name, _access.lookup(slices, str(name), "The list of slices")) for name in (source, target)]
    a, b = (_labelled(labels, rows, f"{label_key!r} of slice {name!r}", random) for name, rows in ends)
    matches = pd.DataFrame({"source": labels[a], "target": labels[b[most_alike(z[b], 1, z[a])[1][:, 0]]]})
    flows = matches.groupby(["source", "target"], observed=True).size().reset_index(name="spots")
    flows["fraction"] = flows["spots"] / flows.groupby("source", observed=True)["spots"].transform("sum")
    return flows.astype({"source": str, "target": str})
