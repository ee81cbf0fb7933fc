"""Compare conditions in expression and in composition, with donors as the replicates."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import _access, keys, pp
from stkit.errors import InputError
from stkit.metrics.differential import adjust
from stkit.metrics.replicates import count_test, share_test
from stkit.tl._groups import groups_of, label_sums, members, one_group
from stkit.tl._testable import refuse_fitted

_LEAST_SPOTS = 10  # of a group in a donor, for that donor to count
_LEAST_COUNTS = 10  # of a gene in a comparison
_TOO_FEW = (
    "Too few donors for a test: each condition needs two. Specimens, slices and spots are not replicates."
)
_PAIRED = "Paired within donors."
_ABSENT = "Not compared: a condition has too few spots or counts in this group."
_RESULTS = ["log2_fold_change", "p_value", "p_adjusted", "n_condition", "n_reference", "note"]


def compare_conditions(
    adata: AnnData,
    groupby: str | None = keys.DOMAIN,
    *,
    condition_key: str = keys.CONDITION,
    reference: str | None = None,
    layer: str | None = None,
    slice_key: str = keys.SLICE,
) -> pd.DataFrame:
    """Test each gene for a change from `reference` in each other condition, within each group of spots.

    Counts are summed for each donor, and fitted by negative binomial regression with their depths as
    offsets. Donors that hold both conditions are tested in pairs. With under two donors on a side there
    are fold changes but no p-values, and `note` says so.

    Parameters
    ----------
    groupby
        A column of `obs`, or None for the whole tissue, as the group "all".
    reference
        By default the first slice's condition, or the first category if they were put in an order.

    Returns
    -------
    One row for each `group`, `condition` and `gene`, strongest first: `reference`, `log2_fold_change`,
    `p_value`, `p_adjusted`, the donors on each side (`n_condition`, `n_reference`) and `note`. A group
    that one side lacks has one row, with an empty `gene`.
    """
    reference, others = _conditions(adata, condition_key, reference, slice_key)
    spots = _spots(adata, groupby, condition_key)
    counts = pp.counts(adata, layer=layer, slice_key=slice_key)
    refuse_fitted(adata, counts)
    panels, spots["panel"] = _access.panels(adata)
    alike = spots.groupby(list(spots), observed=True, dropna=False)
    sums = label_sums(counts, np.arange(adata.n_obs), alike.ngroup().to_numpy())
    parts = alike.size().reset_index(name="spots")

    tables = []
    for group in spots["group"].cat.categories:
        for condition in others:
            parts["treated"] = parts["condition"] == condition
            chosen = (parts["group"] == group) & parts["condition"].isin([condition, reference])
            table = _compare_genes(sums[chosen], parts[chosen], panels, adata.var_names)
            tables.append(table.assign(group=group, condition=condition, reference=reference))
    return _joined(tables, ["group", "condition", "reference", "gene"])


def _compare_genes(
    sums: np.ndarray, parts: pd.DataFrame, panels: np.ndarray, genes: pd.Index
) -> pd.DataFrame:
    """One comparison, from the `sums` of counts in `parts` of samples that each have one panel."""
    sample = [parts["treated"].to_numpy(), parts["donor"].to_numpy()]
    counts = pd.DataFrame(sums, dtype=float).groupby(sample).sum()
    counts = counts[(parts["spots"].groupby(sample).sum() >= _LEAST_SPOTS) & counts.any(axis=1)]
    samples, treated, note = _design(counts.index)

    common = panels.all(axis=0)
    depths = sums[:, common if common.any() else slice(None)].sum(axis=1, dtype=float) + 1e-9
    covered = pd.DataFrame(panels[parts["panel"]] * depths[:, None]).groupby(sample).sum().loc[samples]
    measured = covered.to_numpy() / covered.max(axis=1).to_numpy()[:, None]
    counts, present = counts.loc[samples].to_numpy(), measured > 0
    if note == _PAIRED:
        present = np.tile(present[treated] & present[~treated], (2, 1))
    sides = pd.DataFrame(
        {"n_condition": present[treated].sum(axis=0), "n_reference": present[~treated].sum(axis=0)}
    )
    kept = (counts.sum(axis=0) >= _LEAST_COUNTS) & (sides.min(axis=1) > 0).to_numpy()
    if not kept.any():
        row = {"gene": "", "n_condition": treated.sum(), "n_reference": (~treated).sum(), "note": _ABSENT}
        return pd.DataFrame([dict.fromkeys(_RESULTS, np.nan) | row])
    changes, p_values = count_test(counts[:, kept], measured[:, kept], treated, note == _PAIRED)
    table = _results(sides[kept].assign(gene=genes[kept], note=note), changes, p_values)
    return table.iloc[np.lexsort([-np.abs(changes), table["p_value"]])]


def composition(
    adata: AnnData, groupby: str = keys.DOMAIN, *, condition_key: str = keys.CONDITION
) -> pd.DataFrame:
    """Each group's share of each donor's labelled spots.

    Returns
    -------
    One row for each `donor`, `condition` and `group`, with its number of `spots` and their `share`.
    """
    spots = _spots(adata, groupby, condition_key).dropna()
    table = spots.groupby(["condition", "donor", "group"], observed=True).size().unstack(fill_value=0)
    table = table.stack(future_stack=True).reset_index(name="spots")
    totals = table.groupby(["condition", "donor"], observed=True)["spots"].transform("sum")
    return table[["donor", "condition", "group", "spots"]].assign(share=table["spots"] / totals)


def compare_composition(
    adata: AnnData,
    groupby: str = keys.DOMAIN,
    *,
    condition_key: str = keys.CONDITION,
    reference: str | None = None,
    slice_key: str = keys.SLICE,
) -> pd.DataFrame:
    """Test each group's share of the spots for a change from `reference` in each other condition.

    A t-test of the donors' logit shares. Donors, pairs and `reference` are as in `compare_conditions`.
    Shares add up to one, so a group that grows makes the others shrink.

    Returns
    -------
    One row for each `group` and `condition`: `reference`, the `log2_fold_change` of the mean share,
    `p_value`, `p_adjusted`, the donors on each side (`n_condition`, `n_reference`) and `note`.
    """
    reference, others = _conditions(adata, condition_key, reference, slice_key)
    shares = composition(adata, groupby, condition_key=condition_key)
    spots = shares.pivot_table("spots", ["condition", "donor"], "group", aggfunc="sum", observed=True)
    spots.columns, labelled = spots.columns.astype(str), set(shares["condition"])
    tables = []
    for condition in others:
        if not {condition, reference} <= labelled:
            raise InputError(f"obs[{groupby!r}] must label spots of both {condition!r} and {reference!r}.")
        both = pd.concat({True: spots.loc[condition], False: spots.loc[reference]})
        samples, treated, note = _design(both.index)
        table = pd.DataFrame({"group": spots.columns, "condition": condition, "reference": reference})
        table = table.assign(n_condition=treated.sum(), n_reference=(~treated).sum(), note=note)
        tables.append(_results(table, *share_test(both.loc[samples].to_numpy(), treated, note == _PAIRED)))
    return _joined(tables, ["group", "condition", "reference"])


def _conditions(adata: AnnData, key: str, reference: str | None, slice_key: str) -> tuple[str, list[str]]:
    """The reference and the other conditions."""
    _access.lookup(adata.obs, key, "obs")
    if adata.obs[key].nunique() < 2:
        raise InputError(f"obs[{key!r}] names fewer than two conditions. Give each slice its condition.")
    conditions = groups_of(adata, key)
    names = [str(name) for name in conditions.categories]
    if reference is not None:
        first = members(conditions, str(reference), key)[0]
    elif conditions.ordered or names != sorted(names) or conditions.categories.dtype.kind in "biuf":
        first = 0
    else:  # an alphabetical order is nobody's choice
        codes = conditions.codes[np.concatenate(list(_access.slice_rows(adata, slice_key).values()))]
        first = codes[codes >= 0][0]
    return names.pop(first), names


def _spots(adata: AnnData, groupby: str | None, condition_key: str) -> pd.DataFrame:
    """Each spot's group, condition and donor, as categories of text."""
    group = one_group(adata, "all") if groupby is None else groups_of(adata, groupby)
    columns = {
        "group": group,
        "condition": groups_of(adata, condition_key),
        "donor": groups_of(adata, keys.DONOR),
    }
    return pd.DataFrame({name: column.rename_categories(str) for name, column in columns.items()})


def _design(samples: pd.MultiIndex) -> tuple[list[tuple[bool, str]], np.ndarray, str]:
    """The samples to test, of those given as (treated, donor); which of them are treated; and a note.

    If only some donors hold both conditions, they or the others are used: whichever leave more freedom.
    """
    first, second = ({donor for treated, donor in samples if treated == side} for side in (True, False))
    both, note = first & second, _TOO_FEW
    if min(len(first - both), len(second - both)) >= 2 and len(first ^ second) - 2 >= len(both):
        first, second, note = first - both, second - both, ""
    elif len(both) >= 2:
        first, second, note = both, both, _PAIRED
    chosen = [(True, donor) for donor in sorted(first)] + [(False, donor) for donor in sorted(second)]
    return chosen, np.arange(len(chosen)) < len(first), note


def _results(table: pd.DataFrame, changes: np.ndarray, p_values: np.ndarray) -> pd.DataFrame:
    """`table` with a test's results. Rows without replicates get no p-value."""
    too_few = (table["note"] == _TOO_FEW) | (table[["n_condition", "n_reference"]].min(axis=1) < 2)
    p_values = np.where(too_few, np.nan, p_values)
    notes = table["note"].mask(too_few, _TOO_FEW)
    return table.assign(log2_fold_change=changes, p_value=p_values, p_adjusted=adjust(p_values), note=notes)


def _joined(tables: list[pd.DataFrame], names: list[str]) -> pd.DataFrame:
    for note in {table["note"].iloc[0] for table in tables if table["p_value"].isna().all()}:
        logging.getLogger(__name__).warning(note)
    return pd.concat(tables, ignore_index=True)[names + _RESULTS]
