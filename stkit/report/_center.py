"""The centre, into which a specimen's slices were merged."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from stkit import keys, pl
from stkit.pl import Results
from stkit.report._markers import best_markers, leading_genes
from stkit.report._parts import Concern, Items, counted, heading, listed, section


def _records(results: Results) -> list[dict[str, Any]]:
    """What `tl.center` recorded, for each centre."""
    results.need(results.center is not None, "centre slice", "center")
    record = results.center.uns[keys.UNS]
    return list(record["centers"].values()) if "centers" in record else [record["center"]]


def findings(results: Results) -> Iterator[str]:
    records = _records(results)
    merged = sum(record["slices"]["merged"].sum() for record in records)
    centres = "a centre" if len(records) == 1 else f"{len(records)} centres"
    yield f"{counted(merged, 'slice')} were merged into {centres}, on the spots of {listed(results.centers)}."
    checks = results.optional("center_check")
    for row in checks.itertuples():
        if len(checks) == 1 or not row.merging_helps:
            sentence = (f"Centre on {row.template}. " if len(records) > 1 else "") + row.statement
            yield sentence if row.merging_helps else Concern(sentence)


def methods(results: Results) -> Iterator[str]:
    records = _records(results)
    left_out = [name for record in records for name in record["slices"].query("~merged")["slice"]]
    but = f", except {listed(left_out)}," if left_out else ""
    yield (
        f"The slices{but} were merged into a centre on the spots of {listed(results.centers)}: a weighted mean of "
        f"the matched counts, fitted together with {results.center.obsm[keys.NMF].shape[1]} non-negative factors, "
        "after Zeira et al. (2022)."
    )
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
        for row in checks.itertuples():
            if row.template == template:
                yield f"{row.statement} Held-out counts are a random half that the merge never saw."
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
        yield (
            f"The {len(varied)} most varied of {shares.shape[1]} factors. "
            "Each is a programme of genes, shown as its share of each spot's counts."
        )
        if genes := leading_genes(results, 4, "center_markers", groups=own.get(keys.CENTER_CLUSTER)):
            own_values, merged_values = (
                results.measured(genes)[results.slices[template]],
                results.merged(genes)[rows],
            )
            alone = {f"{gene}, one slice": values for gene, values in zip(genes, own_values.T, strict=True)}
            merged = {f"{gene}, centre": values for gene, values in zip(genes, merged_values.T, strict=True)}
            yield draw(alone | merged, columns=len(genes))
            yield "Markers of the centre's clusters, in the template alone (above) and in the centre (below)."
    if len(results.centers) > max_centers:
        yield f"{max_centers} of {len(results.centers)} centres are drawn."
    yield best_markers(results, "center_markers", "cluster")
