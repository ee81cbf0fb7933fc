"""Marker genes of groups of spots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys
from stkit.errors import InputError
from stkit.metrics.differential import Sums, adjust, mean_test, rank_sum_test, summarize
from stkit.tl._groups import as_list, groups_of, members
from stkit.tl._testable import testable


def markers(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    groups: str | Sequence[Any] | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
) -> pd.DataFrame:
    """Rank and test the genes of each group of `obs[groupby]` against all other labelled spots.

    Genes are ranked by Wilcoxon's rank-sum test of counts per 10,000, as in PASTE. Depth alone moves ranks,
    so the p-value is of a quasi-Poisson test of their means, and the fold change gives its direction. A gene is
    tested over the spots that measured it. Logs of any base are undone; denoised values are refused.

    Parameters
    ----------
    groups
        Which to test; all by default. An inner list is tested as one set: `["L1", ["L2", "L3"]]`.

    Returns
    -------
    One row for each `group` and `gene`, best first: its `rank`, the z `score`, `auc`, `log2_fold_change`,
    the share of spots with the gene (`fraction_in`, `fraction_out`), `p_value` and `p_adjusted`.
    """
    labels = groups_of(adata, groupby)
    if len(labels.categories) < 2:
        raise InputError(f"obs[{groupby!r}] has only one value. Markers need 2 to 1,000 groups.")
    sets = [as_list(entry) for entry in as_list(labels.categories if groups is None else groups)]
    masks = [np.isin(range(len(labels.categories)), members(labels, names, groupby)) for names in sets]
    if not sets or any(mask.all() or not mask.any() for mask in masks):
        raise InputError("Each set in `groups` must take in some groups and leave out others.")

    sums, ties = summarize(*testable(adata, layer, slice_key), labels.codes, *_access.panels(adata))
    tables = [
        _table(" + ".join(map(str, names)), adata.var_names, sums.over(mask), sums.over(~mask), ties)
        for names, mask in zip(sets, masks, strict=True)
    ]
    return pd.concat(tables, ignore_index=True)


@np.errstate(divide="ignore", invalid="ignore")
def _table(group: str, genes: pd.Index, inside: Sums, outside: Sums, ties: np.ndarray) -> pd.DataFrame:
    """One group's rows, without the genes that one side did not measure."""
    scores, auc = rank_sum_test(inside, outside, ties)
    mean_in, mean_out = inside.v / inside.spots, outside.v / outside.spots
    table = pd.DataFrame(
        {
            "group": group,
            "gene": genes,
            "score": scores,
            "auc": auc,
            "log2_fold_change": np.log2((mean_in + 0.01) / (mean_out + 0.01)),
            "fraction_in": inside.detected / inside.spots,
            "fraction_out": outside.detected / outside.spots,
            "p_value": mean_test(inside, outside),
        }
    )
    table = table[inside.spots * outside.spots > 0].sort_values("score", ascending=False, kind="stable")
    table.insert(2, "rank", np.arange(len(table)) + 1)
    return table.assign(p_adjusted=adjust(table["p_value"].to_numpy()))
