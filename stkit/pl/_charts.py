"""Charts of tables: bars, curves, composition, PAGA and Sankey."""

from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse.csgraph import depth_first_order

from stkit import _access, keys
from stkit.pl._colors import DOMAINS, INK, Colors, Key, colors_of, palette
from stkit.pl._style import finish, grid, labels, shorten, style, ticks

_OTHERS = "#9aa5b1"
_COLUMNS = 4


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
        shades = [DOMAINS[0] if name == "stkit" or "stkit" not in order else _OTHERS for name in means.index]
        boxes = hv.Rectangles((0 * ends, at - 0.36, ends, at + 0.36, shades), vdims="shade")
        figures = [f" {end:,.0f}" if abs(end) >= 100 else f" {end:.3g}" for end in ends]
        layers = style(boxes, color="shade", line_color=None) * labels(ends.clip(0), at, figures, "left")
        axes: dict[str, Any] = {"xaxis": None, "xlim": (min(0, 1.3 * span.min()), 1.3 * max(1, span.max()))}
        axes |= {"yaxis": None if len(panels) % _COLUMNS else "left", "ylim": (len(order) - 0.4, -0.6)}
        size = width, 24 * len(order) + 6
        panels.append(finish(layers, str(title), size, yticks=ticks(order), ylabel="", **axes))
    return grid(panels, _COLUMNS)


def curve(table: pd.DataFrame, x: str, y: str, *, title: str = "") -> hv.Overlay:
    """`y` against `x`, as dots on a line."""
    line = hv.Curve(table, x, y)
    layers = style(line, color=DOMAINS[0]) * style(hv.Scatter(line), color=DOMAINS[0], size=7)
    return finish(layers, title, (420, 240), padding=0.08, xlabel=x, ylabel=y)


def composition(adata: AnnData, color: str = keys.DOMAIN, *, by: str = keys.SLICE) -> hv.Rectangles:
    """The share of each category of `obs[color]` in each group of `obs[by]`."""
    colors, groups = palette(adata, color), _access.lookup(adata.obs, by, "obs")
    shares = pd.crosstab(groups.array, adata.obs[color].array, normalize="index")
    ends, at = shares.cumsum(axis=1).to_numpy().ravel(), np.repeat(np.arange(len(shares)), shares.shape[1])
    share, names = shares.to_numpy().ravel(), np.tile(shares.columns.astype(str), len(shares))
    columns = ends - share, at - 0.42, ends, at + 0.42, names, share, [colors[name] for name in names]
    boxes = hv.Rectangles(columns, vdims=["name", "share", "shade"])
    style(boxes, color="shade", line_color=None, tools=["hover"], hover_tooltips="@name: @share{0.0%}")
    axes: dict[str, Any] = {"xlim": (0, 1), "xlabel": "share of spots"}
    axes |= {"ylim": (len(shares) - 0.5, -0.5), "yticks": ticks(shares.index), "ylabel": ""}
    size = 420, int(np.clip(15 * len(shares), 260, 900))
    return finish(boxes, f"Composition by {by}", size, key=Key(colors, title=color), **axes)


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
    layers = style(lines, line_width="width", color="shade") * style(nodes, color="shade", size=20)
    layers *= labels(*(1.26 * xy).T, shorten(colors, 12))
    axes: dict[str, Any] = {"xaxis": None, "yaxis": None, "xlim": (-1.6, 1.6), "ylim": (-1.6, 1.6)}
    return finish(layers, "PAGA: which groups are alike", (290, 290), **axes)


def sankey(flows: pd.DataFrame, *, colors: Colors | None = None) -> hv.Overlay:
    """The table of `tl.label_flows`: one slice's labels on the left, and their matches' on the right."""
    flows = flows[flows["spots"] >= 0.002 * flows["spots"].sum()].astype({"source": str, "target": str})
    flows = flows.reset_index(drop=True).assign(share=lambda table: table["spots"] / table["spots"].sum())
    shades = {**colors_of(sorted({*flows["source"], *flows["target"]})), **(colors or {})}
    nodes, names, tops = [], [], []
    for x, side, other in ((0, "source", "target"), (1, "target", "source")):
        ordered = flows.sort_values([side, other])
        place, groups = pd.factorize(ordered[side])
        top = ordered["share"].cumsum() - ordered["share"] + 0.5 * (place + 0.5) / len(groups)
        start, size = top.groupby(place).min().to_numpy(), ordered["share"].groupby(place).sum().to_numpy()
        nodes += [
            (x - 0.02, y, x + 0.02, y + h, shades[n]) for y, h, n in zip(start, size, groups, strict=True)
        ]
        beside = np.full(len(groups), 1.08 * x - 0.04)
        names.append(labels(beside, start + size / 2, shorten(groups, 20), "left" if x else "right"))
        tops.append(top.sort_index())
    along = np.linspace(0, 1, 24)
    bend, ribbons = along**2 * (3 - 2 * along), []
    for source, share, left, right in zip(flows["source"], flows["share"], *tops, strict=True):
        edge = left + (right - left) * bend
        outline = {"x": np.r_[along, along[::-1]], "y": np.r_[edge, edge[::-1] + share]}
        ribbons.append(outline | {"shade": shades[source]})
    layers = style(hv.Polygons(ribbons, vdims="shade"), color="shade", line_color=None, alpha=0.55)
    layers *= style(hv.Rectangles(nodes, vdims="shade"), color="shade", line_color=None)
    size = 540, max(300, 36 * max(map(len, names)))
    axes: dict[str, Any] = {"xaxis": None, "yaxis": None, "xlim": (-0.5, 1.5), "ylim": (1.52, -0.02)}
    return finish(layers * names[0] * names[1], "Where each label's spots match", size, **axes)
