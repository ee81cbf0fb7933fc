"""Figures of measurements: genes along a distance, and composition by donor."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData

from stkit import keys, tl
from stkit.pl._colors import DOMAINS, INK, Key, palette
from stkit.pl._style import finish, grid, labels, style, ticks


def trends(
    adata: AnnData,
    genes: str | Sequence[str] | pd.DataFrame,
    *,
    key: str = "distance",
    by: str | None = None,
    n_genes: int = 8,
    columns: int = 4,
) -> hv.Layout:
    """Each gene's curve along `obs[key]`, from `tl.trend_curves`, with a line for each group of `obs[by]`.

    `genes` are names, or the table of `tl.trends` to take the first `n_genes` from.
    """
    genes = (
        list(genes["gene"][:n_genes]) if isinstance(genes, pd.DataFrame) else np.atleast_1d(genes).tolist()
    )
    curves, panels = tl.trend_curves(adata, key, genes=genes, by=by), list[Any]()
    colors = palette(adata, by) if by else {"": DOMAINS[0]}
    groups = curves[by].astype(str) if by else pd.Series("", curves.index)
    legend = Key({name: colors[name] for name in groups.unique()}, title=by) if by else None
    for number, (gene, own) in enumerate(curves.groupby("gene", sort=False, observed=True), 1):
        lines = [
            style(hv.Curve(part[[key, "expression"]].to_numpy(float)), color=colors[str(name)], line_width=2)
            for name, part in own.groupby(groups, sort=False)
        ]
        axes: dict[str, Any] = {
            "xlabel": "distance (µm)" if key == "distance" else key,
            "ylim": (0, 1.08 * own["expression"].max() or 1),
        }
        axes["ylabel"] = "" if len(panels) % columns else "counts per 10,000"
        keyed = number == min(columns, curves["gene"].nunique())
        panels.append(finish(hv.Overlay(lines), str(gene), (200, 150), key=legend if keyed else None, **axes))
    return grid(panels, columns)


def compare_composition(
    adata: AnnData, groupby: str = keys.DOMAIN, *, tests: pd.DataFrame | None = None
) -> hv.Overlay:
    """Each group's share of every donor's spots as a dot, by condition, with a line at their mean.

    Above are the adjusted p-values of `tests`, which is by default `tl.compare_composition(adata, groupby)`.
    """
    tests = tl.compare_composition(adata, groupby) if tests is None else tests
    shares = tl.composition(adata, groupby).astype({"donor": str, "condition": str, "group": str})
    groups = pd.Index([name for name in palette(adata, groupby) if name in set(shares["group"])])
    colors = {
        name: shade
        for name, shade in palette(adata, keys.CONDITION).items()
        if name in set(shares["condition"])
    }
    step = 0.8 / len(colors)

    def place(table: pd.DataFrame) -> np.ndarray:
        side = pd.Index(list(colors)).get_indexer(table["condition"].astype(str))
        return groups.get_indexer(table["group"].astype(str)) - 0.4 + (side + 0.5) * step

    shares["x"] = place(shares)
    donors = shares.groupby("x")["share"]
    apart = 0.6 * step * ((donors.cumcount() + 0.5) / donors.transform("size") - 0.5)
    columns = shares["x"] + apart, shares["share"], shares["donor"], shares["condition"].map(colors)
    dots = hv.Points(columns, ["x", "share"], ["donor", "shade"])
    style(dots, color="shade", line_color=INK, size=8, tools=["hover"], hover_tooltips="@donor: @share{0.0%}")
    means, top = donors.mean(), float(shares["share"].max())
    lines = hv.Segments((means.index - 0.42 * step, means, means.index + 0.42 * step, means))
    words = [f"{p:.2g}" if np.isfinite(p) else "no test" for p in tests["p_adjusted"]]
    layers = (
        dots * style(lines, color=INK, line_width=2) * labels(zip(place(tests), repeat(1.1 * top), words))
    )
    title = f"A dot for each donor. Adjusted p against {', '.join(map(str, tests['reference'].unique()))}"
    width = max(380, len(groups) * max(64, 48 * len(colors) * (len(colors) > 2)))
    axes: dict[str, Any] = {
        "xticks": ticks(groups),
        "xrotation": 30 * (8 * groups.str.len().max() > width / len(groups)),
    }
    axes |= {"xlim": (-0.6, len(groups) - 0.4), "xlabel": groupby, "ylim": (-0.03 * top, 1.16 * top)}
    return finish(
        layers, title, (width, 240), key=Key(colors, title="condition"), ylabel="share of spots", **axes
    )
