"""Charts of tables: bars, curves, composition, PAGA and Sankey."""

from itertools import repeat
from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse.csgraph import depth_first_order

from stkit import _access, keys, tl
from stkit.errors import InputError
from stkit.pl._colors import DOMAINS, INK, Colors, Key, colors_of, palette
from stkit.pl._hooks import shorten
from stkit.pl._style import finish, grid, labels, named_axis, style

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
    # One plot holds all the panels: as plots of `hv.Bars`, eight took 0.8 s to render, against 0.15 s.
    table = table.dropna(subset=values).astype({names: str})
    order = pd.Index(table[names].unique())
    panels = dict(list(table.groupby(by, sort=False, observed=True))) if by else {values: table}
    boxes, words, rows = [], [], dict[float, str]()
    for number, (title, own) in enumerate(zip(shorten(panels, width // 6), panels.values(), strict=True)):
        left, top = number % _COLUMNS, number // _COLUMNS * (len(order) + 1.5)
        span = (table if shared else own)[values]
        low, high = min(0, span.min()), max(1, span.max())
        words.append((left, top - 1, title))
        rows |= {top + place: name for place, name in enumerate(shorten(order, 28))}
        for name, mean in own.groupby(names, sort=False)[values].mean().items():
            y = top + order.get_loc(name)
            start, end = left + 0.74 * (np.array([0, mean]) - low) / (high - low)
            shade = DOMAINS[0] if name == "stkit" or "stkit" not in order else _OTHERS
            boxes.append((start, y - 0.36, end, y + 0.36, shade))
            words.append((max(start, end), y, f" {mean:,.0f}" if abs(mean) >= 100 else f" {mean:.3g}"))
    if not boxes:
        raise InputError(f"The table has no {values!r} to draw.")
    layers = style(hv.Rectangles(boxes, vdims="shade"), color="shade", line_color=None)
    layers *= labels(words, "left")
    across, bottom = min(len(panels), _COLUMNS), top + len(order) - 0.4
    axes: dict[str, Any] = {"xaxis": None, "xlim": (-0.02, across), "ylim": (bottom, -1.6), "ylabel": ""}
    size = width * across, round(24 * (bottom + 1.6))
    return grid([finish(layers, "", size, yticks=list(rows.items()), **axes)], 1)


def curve(table: pd.DataFrame, x: str, y: str, *, title: str = "") -> hv.Overlay:
    """`y` against `x`, as dots on a line."""
    places, values = (_access.lookup(table, name, "The table") for name in (x, y))
    axes = dict[str, Any](xlabel=x, ylabel=y, padding=0.08)
    if places.dtype.kind not in "fiu":
        places, names = pd.factorize(places)
        axes |= named_axis("x", names, x, room=420)
    line = hv.Curve((places, values), x, y)
    layers = style(line, color=DOMAINS[0], line_width=2)
    layers *= style(hv.Scatter(line), color=DOMAINS[0], size=7, line_color=None)
    return finish(layers, title, (420, 240), **axes)


def composition(adata: AnnData, color: str = keys.DOMAIN, *, by: str = keys.SLICE) -> hv.Rectangles:
    """The share of each category of `obs[color]` in each group of `obs[by]`."""
    colors, groups = palette(adata, color), _access.lookup(adata.obs, by, "obs")
    shares = pd.crosstab(groups.array, adata.obs[color].array, normalize="index")
    ends, at = shares.cumsum(axis=1).to_numpy().ravel(), np.repeat(np.arange(len(shares)), shares.shape[1])
    share, names = shares.to_numpy().ravel(), np.tile(shares.columns.astype(str), len(shares))
    columns = ends - share, at - 0.42, ends, at + 0.42, names, share, [colors[name] for name in names]
    boxes = hv.Rectangles(columns, vdims=["name", "share", "shade"])
    style(boxes, color="shade", line_color=None, tools=["hover"], hover_tooltips="@name: @share{0.0%}")
    axes: dict[str, Any] = named_axis("y", shares.index) | {"xlim": (0, 1), "xlabel": "share of spots"}
    size = 420, int(np.clip(15 * len(shares), 260, 3000))
    return finish(boxes, f"Composition by {by}", size, key=Key(colors, title=color), **axes)


def compare_composition(adata: AnnData, groupby: str = keys.DOMAIN, *, tests: Any = None) -> hv.Overlay:
    """Each group's share of every donor's spots as a dot, by condition, with a line at their mean.

    Above are the adjusted p-values of `tests`, which is by default `tl.compare_composition(adata, groupby)`.
    """
    tests = tl.compare_composition(adata, groupby) if tests is None else tests
    shares = tl.composition(adata, groupby).astype({"donor": str, "condition": str})
    groups, colors = pd.Index(list(palette(adata, groupby))), palette(adata, keys.CONDITION)
    step, top = 0.8 / len(colors), float(shares["share"].max())

    def place(table: pd.DataFrame) -> np.ndarray:
        side = pd.Index(list(colors)).get_indexer(table["condition"].astype(str))
        return groups.get_indexer(table["group"].astype(str)) - 0.4 + (side + 0.5) * step

    donors = shares["share"].groupby(place(shares))
    apart = 0.6 * step * ((donors.cumcount() + 0.5) / donors.transform("size") - 0.5)
    columns = place(shares) + apart, shares["share"], shares["donor"], shares["condition"].map(colors)
    dots, means = hv.Points(columns, ["x", "share"], ["donor", "shade"]), donors.mean()
    style(dots, color="shade", line_color=INK, size=8, tools=["hover"], hover_tooltips="@donor: @share{0.0%}")
    lines = hv.Segments((means.index - 0.42 * step, means, means.index + 0.42 * step, means))
    words = [f"p = {p:.2g}" if np.isfinite(p) else "no test" for p in tests["p_adjusted"]]
    layers = dots * style(lines, color=INK, line_width=2)
    layers *= labels(zip(place(tests), repeat(1.1 * top), words))
    title = f"A dot for each donor. Adjusted p against {', '.join(map(str, tests['reference'].unique()))}"
    width = max(380, len(groups) * (70 if len(colors) < 3 else 75 * len(colors)))
    axes = named_axis("x", groups, groupby, room=width)
    axes |= {"ylim": (-0.03 * top, 1.16 * top), "ylabel": "share of spots"}
    return finish(layers, title, (width, 240), key=Key(colors, title="condition"), **axes)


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
    layers = style(lines, line_width="width", color="shade") * style(
        nodes, color="shade", size=20, line_color=None
    )
    layers *= labels(zip(*(1.26 * xy).T, shorten(colors, 12), strict=True))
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
        words = zip(repeat(1.08 * x - 0.04), start + size / 2, shorten(groups, 20))
        names.append(labels(words, "left" if x else "right"))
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
