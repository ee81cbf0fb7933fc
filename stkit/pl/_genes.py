"""Genes by group or along a distance: violins, the markers' dot plot and curves."""

from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.ndimage import gaussian_filter1d

from stkit import keys, tl
from stkit.errors import InputError
from stkit.pl._colors import DOMAINS, INK, NOT_MEASURED, RAMP, SLATE, Expression, Key, Paint, paint, palette
from stkit.pl._style import finish, grid, labels, named_axis, style

_CELL, _DOT = 20, 18  # pixels across a cell of the dot plot, and across its largest dot


def violins(
    adata: AnnData, color: Any, *, by: str = keys.DOMAIN, split: str | None = None, title: str = ""
) -> hv.Overlay:
    """The spread and mean of a gene, or other numbers, by `obs[by]` and within that by `obs[split]`."""
    # `hv.Violin` is about as quick, but its outlines exist only in Bokeh, so print would need them written again.
    numbers, colors = paint(adata, color), palette(adata, by)
    parts = paint(adata, split)
    shades = parts.shades
    cells = Paint.of(adata.obs[by], colors).values * len(shades) + parts.values
    edges = np.histogram_bin_edges(numbers.values[np.isfinite(numbers.values)].astype(float), 48)
    heights, step = np.linspace(edges[0], edges[-1], 48), 0.86 / len(shades)
    shapes, means, lacking = [], [], []
    for cell, values in pd.Series(numbers.values).groupby(cells):
        group, part = divmod(int(cell), len(shades))
        middle, own = group - 0.43 + (part + 0.5) * step, values[np.isfinite(values)]
        if own.empty:
            lacking.append((middle, edges.mean(), numbers.missing))
            continue
        widths = gaussian_filter1d(np.histogram(own, edges)[0].astype(float), 1.2)
        half = 0.48 * step * widths / widths.max()
        outline = {"x": np.r_[middle - half, (middle + half)[::-1]], "y": np.r_[heights, heights[::-1]]}
        shapes.append(outline | {"shade": shades[part] if split else list(colors.values())[group]})
        means.append((middle, own.mean()))
    layers = style(hv.Polygons(shapes, vdims="shade"), color="shade", line_color=None)
    layers *= style(hv.Scatter(means), color="white", line_color=INK, size=6)
    layers *= labels(lacking, angle=90)
    axes: dict[str, Any] = named_axis("x", colors, by)
    axes |= {"ylim": (float(edges[0]), float(edges[-1])), "ylabel": ""}
    return finish(layers, title or numbers.title, (1000, 190), key=parts.key if split else None, **axes)


def dotplot(adata: AnnData, genes: Any = None, *, by: str = keys.DOMAIN, n_genes: int = 3) -> hv.Overlay:
    """Genes by group. A dot's area is the share of spots with the gene, and its colour their scaled mean.

    The mean of log counts per 10,000 is scaled from 0 in the gene's lowest group to 1 in its highest. `genes`
    are names, or a table of `tl.markers` (computed by default) to take each group's best `n_genes` from.
    """
    names = list(colors := palette(adata, by))
    if genes is None or isinstance(genes, pd.DataFrame):
        markers = (tl.markers(adata, by) if genes is None else genes).astype({"group": str})
        raised = markers.query("p_adjusted < 0.05 and log2_fold_change > 0").sort_values("rank")
        genes = [gene for name in names for gene in raised["gene"][raised["group"] == name].head(n_genes)]
    if not (genes := list(dict.fromkeys(np.atleast_1d(genes).tolist()))):
        raise InputError(f"No gene is raised in any {by} with an adjusted p under 0.05. Name some to draw.")
    values, groups = pd.DataFrame(Expression(adata)(genes)), Paint.of(adata.obs[by], colors).values
    means = values.groupby(groups).mean()
    shares = ((values > 0).groupby(groups).sum() / values.groupby(groups).count()).to_numpy(float).ravel()
    scaled = ((means - means.min()) / (means.max() - means.min())).fillna(0).to_numpy().ravel()
    (y, x), known = np.indices(means.shape).reshape(2, -1), np.isfinite(shares)
    dots = hv.Points(np.c_[x, y, scaled, shares, _DOT * shares**0.5][known], vdims=["mean", "share", "size"])
    style(dots, color="mean", cmap=RAMP, clim=(0, 1), size="size", line_color=None)

    # The key to sizes stands in a margin of the same axes.
    steps, margin, rows = np.arange(1, 5), len(genes) + 0.8, max(len(means), 6)
    sizes = hv.Points((np.full(4, margin), steps, _DOT * (steps / 4) ** 0.5), vdims="size")
    words = [
        (margin - 0.5, 0, "share of spots"),
        *((margin + 0.7, step, f"{step / 4:.0%}") for step in steps),
    ]
    words += [(margin - 0.2, 5, f"×  {NOT_MEASURED}")] * (not known.all())
    words += [(column - 0.2, row, "×") for column, row in zip(x[~known], y[~known], strict=True)]
    layers = dots * style(sizes, color=SLATE, size="size", line_color=None) * labels(words, "left")
    axes = named_axis("x", genes) | named_axis("y", [names[int(place)] for place in means.index], by)
    axes |= {"xrotation": 90, "xlim": (-0.7, margin + 4.7), "ylim": (rows - 0.3, -0.7)}
    size = round(_CELL * (margin + 5.4)), round(_CELL * (rows + 0.4))
    return finish(layers, "", size, key=Key({}, (0, 1), "scaled mean"), **axes)


def trends(adata: AnnData, genes: Any, *, key: str = "distance", by: str | None = None) -> hv.Layout:
    """Each gene's curve along `obs[key]`, from `tl.trend_curves`, with a line for each group of `obs[by]`.

    `genes` are names, or the table of `tl.trends` to take the first eight from.
    """
    genes = list(genes["gene"][:8]) if isinstance(genes, pd.DataFrame) else genes
    curves, panels = tl.trend_curves(adata, key, genes=genes, by=by), list[Any]()
    colors, groups = palette(adata, by) if by else {}, curves[by] if by else np.zeros(len(curves))
    for number, (gene, own) in enumerate(curves.groupby("gene", sort=False, observed=True), 1):
        lines = [
            style(
                hv.Curve(part[[key, "expression"]].to_numpy(float)),
                color=colors.get(str(name), DOMAINS[0]),
                line_width=2,
            )
            for name, part in own.groupby(pd.Series(groups), observed=True)
        ]
        axes: dict[str, Any] = {"xlabel": "distance (µm)" if key == "distance" else key}
        axes |= {"ylim": (0, 1.08 * own["expression"].max() or 1), "ylabel": "counts per 10,000"}
        legend = Key(colors, title=by) if by and number == min(4, curves["gene"].nunique()) else None
        panels.append(finish(hv.Overlay(lines), str(gene), (200, 150), key=legend, **axes))
    return grid(panels, 4)
