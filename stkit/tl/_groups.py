"""Groups of spots, as the testing and measuring verbs name them."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from stkit import _access
from stkit.errors import InputError

_MOST_GROUPS = 1000


def groups_of(adata: AnnData, groupby: str) -> pd.Categorical:
    """`obs[groupby]` with only the categories in use."""
    labels = pd.Categorical(_access.lookup(adata.obs, groupby, "obs")).remove_unused_categories()
    if not 1 <= len(labels.categories) <= _MOST_GROUPS:
        raise InputError(
            f"obs[{groupby!r}] has {len(labels.categories)} different values. "
            f"Name a column of domains or labels, with up to {_MOST_GROUPS:,} groups."
        )
    return labels


def as_list(names: Any) -> list[Any]:
    """One name or several, as a list."""
    return list(names) if np.iterable(names) and not isinstance(names, str) else [names]


def members(labels: pd.Categorical, names: Any, groupby: str) -> list[int]:
    """The codes of one group or of several. Names are compared as text."""
    codes = {str(name): code for code, name in enumerate(labels.categories)}
    return [_access.lookup(codes, str(name), f"obs[{groupby!r}]") for name in as_list(names)]


def pool(counts: sparse.csr_matrix, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The sums of those `rows` that have each label, with no copy of the counts."""
    shape = labels.max() + 1, counts.shape[0]
    return (sparse.csr_matrix((np.ones(len(rows), np.float32), (labels, rows)), shape) @ counts).toarray()
