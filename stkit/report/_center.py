"""The centre, into which a specimen's slices were merged."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from stkit import keys, pl
from stkit.pl import Results
from stkit.report._markers import best_markers, leading_genes
from stkit.report._parts import Concern, Items, heading, listed, section

_HELD_OUT = "Held-out counts are a random half, left out of a second merge for this check."


def _records(results: Results) -> list[dict[str, Any]]:
    record = results.center.uns[keys.UNS]
    return list(record["centers"].values()) if "centers" in record else [record["center"]]


def _merging(results: Results) -> str:
    templates, slices = results.centers, pd.concat(record["slices"] for record in _records(results))
    but = f" (not {listed(slices['slice'][~slices['merged']])})" * (not slices["merged"].all())
    centres = "a centre" if len(templates) == 1 else f"{len(templates)} centres"
    return (
        f"{slices['merged'].sum()} slices{but} were merged into {centres} on the spots of {listed(templates)}"
    )


def findings(results: Results) -> Items:
    yield f"{_merging(results)}."
    for row in (checks := results.optional("center_check")).itertuples():
        if not row.merging_helps:
            yield Concern(f"Centre on {row.template}. {row.statement}")
        elif len(checks) == 1:
            yield f"{row.statement} {_HELD_OUT}"


def methods(results: Results) -> Items:
    yield f"In all, {_merging(results)}, after Zeira et al. (2022): a weighted mean of the matched counts,"
    fitted = min(record.get("genes", results.center.n_vars) for record in _records(results))
    genes = f" on {fitted:,} of the genes" if fitted < results.center.n_vars else ""
    yield f"fitted together with {results.center.obsm[keys.NMF].shape[1]} non-negative factors{genes}."
    if any(record.get("pooled") for record in _records(results)):
        yield "Very large slices were fitted as pools, and matched by position."
    if keys.CENTER_CLUSTER in results.center.obs:
        yield "The factors' weights were clustered by k-means."


@section
def center(results: Results, *, max_centers: int = 2, n_factors: int = 4) -> Items:
    """Each centre's clusters, factors and markers, and whether merging helps."""
    checks = results.optional("center_check")
    for template, rows in list(results.centers.items())[:max_centers]:
        own, (xy, units) = results.center.obs.iloc[rows], results.place(template)
        draw = partial(pl.maps, xy, um_per_unit=units, size=200)
        yield heading(f"Centre on the spots of {template}")
        yield from (f"{row.statement} {_HELD_OUT}" for row in checks.itertuples() if row.template == template)
        groups = {"Clusters of the centre": keys.CENTER_CLUSTER, "Labels": results.label_key}
        groups = {title: key for title, key in groups.items() if key in own and own[key].notna().any()}
        panels = {
            title: pl.Paint.of(own[key], pl.palette(results.adata, key)) for title, key in groups.items()
        }
        yield draw(panels | {"Slices that reached each spot": own["n_slices"]}, size=250)

        factors = results.center.obsm[keys.NMF][rows]
        shares = factors / np.maximum(factors.sum(axis=1, keepdims=True), 1e-12)
        varied = np.argsort(-shares.std(axis=0))[:n_factors]
        yield draw({f"Factor {n + 1}": shares[:, n] for n in varied})
        yield f"The most varied of {shares.shape[1]} factors, or programmes of genes, as shares of each spot's counts."
        if genes := leading_genes(results, "center_markers", own.get(keys.CENTER_CLUSTER, ()))[:4]:
            values = np.hstack(
                [results.measured(genes)[results.slices[template]], results.merged(genes)[rows]]
            )
            titles = [f"{gene}, {kind}" for kind in ("one slice", "centre") for gene in genes]
            yield draw(dict(zip(titles, values.T, strict=True)), columns=len(genes))
            yield "Markers of the centre's clusters, in the template alone (above) and in the centre (below)."
    if len(results.centers) > max_centers:
        yield f"{max_centers} of {len(results.centers)} centres are drawn."
    yield best_markers(results, "center_markers", "cluster")
