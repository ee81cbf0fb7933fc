"""Charts of tables: bars, curves, violins, composition, PAGA and Sankey."""

from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.ndimage import gaussian_filter1d
from scipy.sparse.csgraph import depth_first_order

from stkit import _access, keys
from stkit.pl._dots import Paint, paint
from stkit.pl._style import INK, SAFE, Colors, colors_of, finish, grid, palette, sample, shorten, style

_OTHERS = "#9aa5b1"
_COLUMNS = 4


def _ticks(names: Any, most: int = 40) -> list[tuple[int, str]]:
    return [(place, shorten(name, 24)) for place, name in enumerate(names)][:: 1 + len(names) // most]


def bars(
    table: pd.DataFrame,
    names: str,
    values: str,
    *,
    by: str | None = None,
    shared: bool = False,
    width: int = 200,
) -> hv.Layout:
    """The mean of `values` for each of `names`, in one panel for each value of `by`.

    Panels reach to 1, or to their largest value, or with `shared` to the table's. stkit's own bar stands out.
    """
    table = table.dropna(subset=values).astype({names: str})
    order, panels = list(table[names].unique()), list[hv.Overlay]()
    for title, own in table.groupby(by, sort=False, observed=True) if by else [(values, table)]:
        means, span = own.groupby(names, sort=False)[values].mean(), (table if shared else own)[values]
        at, ends = np.array([order.index(name) for name in means.index]), means.to_numpy(float)
        shades = [SAFE[0] if name == "stkit" or "stkit" not in order else _OTHERS for name in means.index]
        boxes = hv.Rectangles((0 * ends, at - 0.36, ends, at + 0.36, shades), vdims="shade")
        figures = [f" {end:,.0f}" if abs(end) >= 100 else f" {end:.3g}" for end in ends]
        labels = hv.Labels((ends.clip(0), at, figures), ["x0", "y0"], "text")
        style(labels, text_align="left", text_font_size="11px", text_color=INK)
        axes: dict[str, Any] = {
            "xaxis": None,
            "yaxis": None if len(panels) % _COLUMNS else "left",
            "ylabel": "",
        }
        axes |= {
            "xlim": (min(0, 1.3 * span.min()), 1.3 * max(1, span.max())),
            "ylim": (len(order) - 0.4, -0.6),
        }
        layers = style(boxes, color="shade", line_color=None) * labels
        panels.append(finish(layers, str(title), (width, 24 * len(order) + 6), yticks=_ticks(order), **axes))
    return grid(panels, _COLUMNS)


def curve(table: pd.DataFrame, x: str, y: str, *, title: str = "") -> hv.Overlay:
    """`y` against `x`, as dots on a line."""
    line = hv.Curve(table, x, y)
    layers = style(line, color=SAFE[0]) * style(hv.Scatter(line), color=SAFE[0], size=7)
    return finish(layers, title, (420, 240), padding=0.08)


def violins(
    adata: AnnData, color: Any, *, by: str = keys.DOMAIN, split: str | None = None, title: str = ""
) -> hv.Overlay:
    """The spread and mean of a gene, or other numbers, by `obs[by]` and within that by `obs[split]`."""
    rows = sample(adata.n_obs, 60_000)
    values, colors = paint(adata, color).values[rows], palette(adata, by)
    groups = Paint.of(adata.obs[by].array[rows], colors)
    parts = paint(adata, split)[rows] if split else Paint.plain(len(rows), "", "")
    shades, known = list((parts.colors or {}).values()), (groups.values >= 0) & (parts.values >= 0)
    known &= np.isfinite(values)
    cells, values = (groups.values * len(shades) + parts.values)[known], values[known]
    edges, step = np.histogram_bin_edges(values, 48), 0.86 / len(shades)
    heights, shapes, means = np.linspace(edges[0], edges[-1], 48), [], []
    for cell, own in pd.Series(values).groupby(cells):
        group, part = divmod(cell, len(shades))
        widths = gaussian_filter1d(np.histogram(own, edges)[0].astype(float), 1.2)
        middle, half = group - 0.43 + (part + 0.5) * step, 0.48 * step * widths / widths.max()
        outline = {"x": np.r_[middle - half, (middle + half)[::-1]], "y": np.r_[heights, heights[::-1]]}
        shapes.append(outline | {"shade": shades[part] or list(colors.values())[group]})
        means.append((middle, own.mean()))
    layers = style(hv.Polygons(shapes, vdims="shade"), color="shade", line_color=None, framewise=True)
    layers *= style(hv.Scatter(means), color="white", line_color=INK, size=6, framewise=True)
    axes: dict[str, Any] = {"xticks": _ticks(colors), "xrotation": 30 * (sum(map(len, colors)) > 100)}
    axes |= {"xlim": (-0.6, len(colors) - 0.4), "ylim": (float(edges[0]), float(edges[-1])), "ylabel": ""}
    return finish(layers, title, (1000, 190), legend=parts.colors if split else None, xlabel=by, **axes)


def composition(adata: AnnData, color: str = keys.DOMAIN, *, by: str = keys.SLICE) -> hv.Rectangles:
    """The share of each category of `obs[color]` in each group of `obs[by]`."""
    colors, groups = palette(adata, color), _access.lookup(adata.obs, by, "obs")
    shares = pd.crosstab(groups.array, adata.obs[color].array, normalize="index")
    ends, at = shares.cumsum(axis=1).to_numpy().ravel(), np.repeat(np.arange(len(shares)), shares.shape[1])
    share, names = shares.to_numpy().ravel(), np.tile(shares.columns.astype(str), len(shares))
    boxes = hv.Rectangles((ends - share, at - 0.42, ends, at + 0.42, names, share), vdims=["name", "share"])
    hover = {"tools": ["hover"], "hover_tooltips": "@name: @share{0.0%}"}
    style(
        boxes,
        color="name",
        cmap=colors,
        line_color=None,
        xlim=(0, 1),
        ylim=(len(shares) - 0.5, -0.5),
        **hover,
    )
    axes: dict[str, Any] = {"yticks": _ticks(shares.index, 20), "ylabel": "", "xlabel": "share of spots"}
    return finish(boxes, f"Composition by {by}", (420, 260), legend=colors, **axes)


def paga(adata: AnnData, table: pd.DataFrame, *, groups: str = keys.DOMAIN) -> hv.Overlay:
    """The links of `tl.paga` between groups on a ring, in the order of its tree, whose links are dark."""
    colors = palette(adata, groups)
    table = table[(table["connectivity"] > 0.05) | table["in_tree"]].sort_values("in_tree")
    a, b = (pd.Index(list(colors)).get_indexer(table[side].astype(str)) for side in ("source", "target"))
    tree, in_tree = np.zeros((len(colors), len(colors))), table["in_tree"].to_numpy(bool)
    tree[a[in_tree], b[in_tree]] = tree[b[in_tree], a[in_tree]] = 1
    walk = depth_first_order(tree, depth_first_order(tree, 0)[0][-1])[0]  # from a leaf
    angle = np.argsort(np.r_[walk, np.setdiff1d(np.arange(len(tree)), walk)]) * 2 * np.pi / len(tree)
    xy = np.c_[np.sin(angle), np.cos(angle)]
    links = (*xy[a].T, *xy[b].T, 1 + 6 * table["connectivity"].to_numpy(), np.where(in_tree, INK, "#cbd2d9"))
    lines = hv.Segments(links, ["x", "y", "x1", "y1"], ["width", "shade"])
    nodes = hv.Points((*xy.T, list(colors.values())), vdims="shade")
    labels = hv.Labels((*(1.24 * xy).T, [shorten(name, 12) for name in colors]), vdims="text")
    layers = style(lines, line_width="width", color="shade") * style(nodes, color="shade", size=20)
    layers *= style(labels, text_font_size="12px", text_color=INK)
    axes: dict[str, Any] = {"xaxis": None, "yaxis": None, "xlim": (-1.5, 1.5), "ylim": (-1.5, 1.5)}
    return finish(layers, "PAGA: which groups are alike", (290, 290), **axes)


def sankey(flows: pd.DataFrame, *, colors: Colors | None = None) -> hv.Sankey:
    """The table of `tl.label_flows`: one slice's labels on the left, and their matches' on the right."""
    flows = flows[flows["spots"] >= 0.002 * flows["spots"].sum()].astype({"source": str, "target": str})
    (starts, left), (ends, right) = (pd.factorize(flows[side], sort=True) for side in ("source", "target"))
    names = [*left, *right]
    shades = np.array(list(map({**colors_of(sorted(set(names))), **(colors or {})}.get, names)))
    nodes = hv.Dataset(
        (range(len(names)), [shorten(n, 20) for n in names], shades), "index", ["name", "shade"]
    )
    edges = starts, ends + len(left), flows["spots"].to_numpy(), shades[starts]
    figure = hv.Sankey((edges, nodes), ["from", "to"], ["spots", "tint"])
    style(figure, labels="name", show_values=False, label_position="outer", label_text_font_size="11px")
    style(figure, node_color="shade", node_line_color=None, node_sort=False, node_size=0, invert_yaxis=True)
    style(figure, edge_color="tint", edge_line_width=0, xlim=(-420, 1420), tools=[], width=None, height=None)
    return finish(figure, "Where each label's spots match", (540, max(300, 15 * max(len(left), len(right)))))
