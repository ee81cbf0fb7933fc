"""Compare conditions within each domain, with specimens as the replicates."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit._core import points
from stkit.errors import InputError
from stkit.metrics.differential import adjust, moderated_t
from stkit.tl._markers import refuse_fitted

_LEAST_SPOTS = 10  # of a domain in a specimen, for that specimen to count
_LEAST_COUNTS = 10  # of a gene in a comparison
_TOO_FEW = "Too few specimens for a test: each condition needs two. Slices and spots are not replicates."
_COLUMNS = [
    "group",
    "condition",
    "reference",
    "gene",
    "log2_fold_change",
    "p_value",
    "p_adjusted",
    "n_condition",
    "n_reference",
    "note",
]


def compare_conditions(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    condition_key: str = keys.CONDITION,
    reference: str | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
) -> pd.DataFrame:
    """Compare each condition with `reference` (by default the first) within each group of `obs[groupby]`.

    Counts are summed over each specimen, so more slices or spots are no more replicates. With under two
    specimens on a side there are fold changes but no p-values, and `note` says so.

    Returns
    -------
    One row for each `group`, `condition` and `gene`, strongest first: `reference`, `log2_fold_change`,
    `p_value`, `p_adjusted`, the specimens on each side (`n_condition`, `n_reference`) and `note`. A group
    that one side lacks has one row, with an empty `gene`.
    """
    labels, conditions = (
        pd.Categorical(_access.lookup(adata.obs, key, "obs")).remove_unused_categories()
        for key in (groupby, condition_key)
    )
    places = {str(name): place for place, name in enumerate(conditions.categories)}
    if len(places) < 2:
        raise InputError(
            f"obs[{condition_key!r}] names fewer than two conditions. Give each slice its condition."
        )
    reference = next(iter(places)) if reference is None else str(reference)
    _access.lookup(places, reference, f"obs[{condition_key!r}]")
    counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    refuse_fitted(adata, counts)
    specimens, rows = np.empty(adata.n_obs, int), _access.slice_rows(adata, slice_key)
    for number, names in enumerate(_access.specimens(adata, slice_key).values()):
        specimens[np.concatenate([rows[name] for name in names])] = number
    units = pd.DataFrame(
        {"group": labels.codes, "condition": conditions.codes, "specimen": specimens}
    ).groupby(["group", "condition", "specimen"])
    sums = pd.DataFrame(
        (points.averager(units.ngroup().to_numpy()).sign() @ counts).toarray(),
        units.size().index,
        adata.var_names,
    )
    sums = sums[(units.size() >= _LEAST_SPOTS) & sums.any(axis=1)]

    def side(group: int, condition: str) -> pd.DataFrame:
        chosen = (sums.index.get_level_values(0) == group) & (
            sums.index.get_level_values(1) == places[condition]
        )
        return sums[chosen].droplevel([0, 1])

    tables = [
        _compare(side(number, name), side(number, reference)).assign(
            group=str(group), condition=name, reference=reference
        )
        for number, group in enumerate(labels.categories)
        for name in places
        if name != reference
    ]
    if not tables:
        raise InputError(f"No spot has a value in obs[{groupby!r}]. Name a column of domains or labels.")
    for note in {table["note"].iloc[0] for table in tables if table["p_value"].isna().all()}:
        logging.getLogger(__name__).warning(note)
    return pd.concat(tables, ignore_index=True)[_COLUMNS]


def _compare(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """One comparison, from summed counts with a row for each specimen."""
    both = first.index.intersection(second.index)
    apart = first.drop(both), second.drop(both)
    can_unpair = min(map(len, apart)) >= 2
    paired = len(both) >= 2 and (not can_unpair or len(both) > sum(map(len, apart)) - 2)
    if paired:
        first, second = first.loc[both], second.loc[both]
    elif can_unpair:
        first, second = apart
    n, m = len(first), len(second)
    sums = np.vstack([first, second])
    expressed = sums.sum(axis=0) >= _LEAST_COUNTS
    about = {"p_value": np.nan, "p_adjusted": np.nan, "n_condition": n, "n_reference": m}
    if not (n and m and expressed.any()):
        note = "Not compared: a condition has too few spots or counts in this group."
        return pd.DataFrame([{"gene": "", "log2_fold_change": np.nan, **about, "note": note}])
    logs = _log_normalize(sums)[:, expressed]
    effects = logs[:n].mean(axis=0) - logs[n:].mean(axis=0)
    table = pd.DataFrame({"gene": first.columns[expressed], "log2_fold_change": effects, **about})
    if paired:
        df, variances = n - 1, (logs[:n] - logs[n:]).var(axis=0, ddof=1) / n
    elif can_unpair:
        df = n + m - 2
        variances = (n * logs[:n].var(axis=0) + m * logs[n:].var(axis=0)) / df * (1 / n + 1 / m)
    else:
        table["note"] = _TOO_FEW
        return table.iloc[np.argsort(-np.abs(effects), kind="stable")]
    p_values = moderated_t(effects, variances, df, logs.mean(axis=0))
    note = "Paired within specimens." if paired else ""
    return table.assign(p_value=p_values, p_adjusted=adjust(p_values), note=note).sort_values(
        "p_value", kind="stable"
    )


def _log_normalize(sums: np.ndarray) -> np.ndarray:
    """log2 counts at one depth. Depth is the median ratio, which a few strong changes do not shift."""
    depths = sums.sum(axis=1, keepdims=True)
    common = np.log(sums[:, (sums >= 5).all(axis=0)])
    if common.shape[1] >= 5:
        depths = np.exp(np.median(common - common.mean(axis=0), axis=1, keepdims=True))
    return np.log2(sums * (depths.min() / depths) + 1)
