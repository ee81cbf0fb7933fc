"""Groups of spots, as the verbs name them."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access, keys
from stkit._core.sums import weighted_sums
from stkit.errors import InputError

_MOST_GROUPS = 1000


def groups_of(adata: AnnData, key: str) -> pd.Categorical:
    """`obs[key]` with only the categories in use. Spots have a donor and a slice even without those columns."""
    if key == keys.DONOR:
        return pd.Categorical(_access.donors(adata))
    if key == keys.SLICE and key not in adata.obs:
        return one_group(adata, "slice")
    labels = pd.Categorical(_access.lookup(adata.obs, key, "obs")).remove_unused_categories()
    if not 1 <= len(labels.categories) <= _MOST_GROUPS:
        raise InputError(
            f"obs[{key!r}] has {len(labels.categories)} different values. "
            f"Name a column of domains or labels, with up to {_MOST_GROUPS:,} groups."
        )
    return labels


def one_group(adata: AnnData, name: str) -> pd.Categorical:
    """All spots as the group `name`."""
    return pd.Categorical.from_codes(np.zeros(adata.n_obs, int), [name])


def as_list(names: Any) -> list[Any]:
    """One name or several, as a list."""
    return list(names) if np.iterable(names) and not isinstance(names, str) else [names]


def members(labels: pd.Categorical, names: Any, groupby: str) -> list[int]:
    """The codes of one group or of several. Names are compared as text."""
    codes = {str(name): code for code, name in enumerate(labels.categories)}
    return [_access.lookup(codes, str(name), f"obs[{groupby!r}]") for name in as_list(names)]


def gene_columns(names: pd.Index, genes: Any) -> np.ndarray:
    """The places of one gene or of several among `names`; the first, where a name repeats."""
    places = {name: place for place, name in reversed(list(enumerate(names)))}
    return np.array(
        [_access.lookup(places, gene, "The list of measured genes") for gene in as_list(genes)], int
    )


def label_sums(counts: sparse.csr_matrix, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The sums of those `rows` that have each label, with no copy of the counts."""
    shape = labels.max() + 1, counts.shape[0]
    return weighted_sums(sparse.csr_matrix((np.ones(len(rows)), (labels, rows)), shape), counts)
