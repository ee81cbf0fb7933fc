"""Genes by group: violins and the markers' dot plot."""

from collections.abc import Sequence
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.ndimage import gaussian_filter1d

from stkit import keys, tl
from stkit.errors import InputError
from stkit.pl._colors import INK, NOT_MEASURED, RAMP, SLATE, Key, Paint, paint, palette
from stkit.pl._style import finish, labels, style, ticks
from stkit.pl._values import Expression

_CELL = 20  # pixels for each dot


def violins(
    adata: AnnData, color: Any, *, by: str = keys.DOMAIN, split: str | None = None, title: str = ""
) -> hv.Overlay:
    """The spread and mean of a gene, or other numbers, by `obs[by]` and within that by `obs[split]`."""
    # `hv.Violin` is about as quick, but its outlines exist only in Bokeh, so print would need them written again.
    numbers, colors = paint(adata, color), palette(adata, by)
    parts = paint(adata, split)
    shades = parts.shades
    cells = Paint.of(adata.obs[by], colors).values * len(shades) + parts.values
    edges = np.histogram_bin_edges(numbers.values[np.isfinite(numbers.values)], 48)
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
    layers = style(hv.Polygons(shapes, vdims="shade"), color="shade", line_color=None, framewise=True)
    layers *= style(hv.Scatter(means), color="white", line_color=INK, size=6, framewise=True)
    layers *= labels(lacking, angle=90)
    axes: dict[str, Any] = {"xticks": ticks(colors), "xrotation": 30 * (sum(map(len, colors)) > 100)}
    axes |= {"xlim": (-0.6, len(colors) - 0.4), "ylim": (float(edges[0]), float(edges[-1])), "ylabel": ""}
    key = parts.key if split else None
    return finish(layers, title or numbers.title, (1000, 190), key=key, xlabel=by, **axes)


def dotplot(
    adata: AnnData,
    genes: str | Sequence[str] | pd.DataFrame | None = None,
    *,
    by: str = keys.DOMAIN,
    n_genes: int = 3,
    title: str = "",
) -> hv.Overlay:
    """Genes by group. A dot's area is the share of spots with the gene, and its colour their scaled mean.

    The mean is of log counts per 10,000, scaled from 0 in the gene's lowest group to 1 in its highest. Only
    spots whose slice measured the gene count.

    Parameters
    ----------
    genes
        Names, or the table of `tl.markers` to take each group's `n_genes` best from, among those that are
        raised with an adjusted p under 0.05. By default the markers are computed.
    """
    groups = Paint.of(adata.obs.get(by), palette(adata, by))
    names = list(groups.colors or ())
    if genes is None or isinstance(genes, pd.DataFrame):
        genes = _best(tl.markers(adata, by) if genes is None else genes, names, n_genes)
    genes = [genes] if isinstance(genes, str) else list(dict.fromkeys(genes))
    if not genes:
        raise InputError(
            f"No gene is raised in any {by} with an adjusted p under 0.05. Name the genes to draw."
        )
    values = pd.DataFrame(Expression(adata)(genes))
    means = values.groupby(groups.values).mean()
    shares = (values > 0).groupby(groups.values).sum() / values.groupby(groups.values).count()
    scaled = ((means - means.min()) / (means.max() - means.min())).fillna(0)
    y, x = np.indices(means.shape).reshape(2, -1)
    share, known = shares.to_numpy(float).ravel(), means.notna().to_numpy().ravel()

    columns = x[known], y[known], scaled.to_numpy().ravel()[known], share[known], _diameter(share[known])
    dots = hv.Points(columns, vdims=["mean", "share", "size"])
    style(dots, color="mean", cmap=RAMP, clim=(0, 1), size="size", line_color=None, tools=["hover"])
    style(dots, hover_tooltips="in @share{0%} of spots; scaled mean @mean{0.00}")
    # The key to sizes stands in a margin of the same axes.
    steps, margin, rows = np.array([0.25, 0.5, 0.75, 1]), len(genes) + 0.8, max(len(means), 6)
    sizes = hv.Points((np.full(4, margin), np.arange(1, 5), _diameter(steps)), vdims="size")
    words = [(margin - 0.5, 0, "share of spots"), *((margin + 0.7, 4 * s, f"{s:.0%}") for s in steps)]
    words += [(margin - 0.2, 5, f"×  {NOT_MEASURED}")] * (not known.all())
    words += [(column - 0.2, row, "×") for column, row in zip(x[~known], y[~known], strict=True)]
    layers = dots * style(sizes, color=SLATE, size="size", line_color=None) * labels(words, "left")
    axes: dict[str, Any] = {
        "xticks": ticks(genes, 200),
        "xrotation": 90,
        "xlim": (-0.7, margin + 4.7),
        "xlabel": "",
    }
    axes |= {"yticks": ticks([names[int(place)] for place in means.index], 200), "ylim": (rows - 0.3, -0.7)}
    size = round(_CELL * (margin + 5.4)), round(_CELL * (rows + 0.4))
    return finish(layers, title, size, key=Key({}, (0, 1), "scaled mean"), ylabel=by, **axes)


def _diameter(shares: np.ndarray) -> np.ndarray:
    return 0.9 * _CELL * np.sqrt(shares)


def _best(markers: pd.DataFrame, groups: list[str], n_genes: int) -> list[str]:
    raised = markers[(markers["p_adjusted"] < 0.05) & (markers["log2_fold_change"] > 0)].sort_values("rank")
    best = raised.groupby(raised["group"].astype(str)).head(n_genes)
    return [gene for group in groups for gene in best["gene"][best["group"].astype(str) == group]]
