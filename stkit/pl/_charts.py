"""Charts of tables: bars, curves, violins, composition, PAGA and Sankey."""

from typing import Any

import holoviews as hv
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.ndimage import gaussian_filter1d

from stkit import _access, keys
from stkit.pl._dots import Paint, paint
from stkit.pl._style import INK, SAFE, Colors, colors_of, finish, grid, palette, sample, shorten, style

_OTHERS = "#9aa5b1"


def _ticks(names: Any) -> list[tuple[int, str]]:
    return [(place, shorten(name, 24)) for place, name in enumerate(names)]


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
    order, columns, panels = list(table[names].unique()), 4, list[hv.Overlay]()
    groups = table.groupby(by, sort=False, observed=True) if by else [(values.replace("_", " "), table)]
    for title, own in groups:
        span = (table if shared else own)[values]
        limits = (min(0, 1.25 * span.min()), 1.25 * max(1, span.max()))
        means = own.groupby(names, sort=False)[values].mean()
        at, ends = np.array([order.index(name) for name in means.index]), means.to_numpy(float)
        shades = [SAFE[0] if name == "stkit" or "stkit" not in order else _OTHERS for name in means.index]
        boxes = hv.Rectangles((0 * ends, at - 0.36, ends, at + 0.36, shades), vdims="shade")
        text = [f" {end:,.0f}" if abs(end) >= 100 else f" {end:.3g}" for end in ends]
        labels = hv.Labels((ends.clip(0), at, text), ["x0", "y0"], "text")
        layers = style(boxes, color="shade", line_color=None) * style(
            labels, text_align="left", text_font_size="11px", text_color=INK
        )
        axes = {
            "xaxis": None,
            "yaxis": None if len(panels) % columns else "left",
            "ylabel": "",
            "yticks": _ticks(order),
        }
        panels.append(
            finish(
                layers,
                str(title),
                (width, 24 * len(order) + 6),
                xlim=limits,
                ylim=(len(order) - 0.4, -0.6),
                **axes,
            )
        )
    return grid(panels, columns)


def curves(
    table: pd.DataFrame, x: str, y: str, *, by: str | None = None, title: str = "", **options: Any
) -> hv.Overlay:
    """`y` against `x`, as one line for each value of `by`. `options` are HoloViews plot options."""
    groups = {str(name): own for name, own in table.groupby(by, sort=False)} if by else {y: table}
    colors, layers = colors_of(groups), []
    for name, own in groups.items():
        line = hv.Curve((own[x], own[y]), x, y)
        layers += [style(line, color=colors[name]), style(hv.Scatter(line), color=colors[name], size=7)]
    return finish(
        hv.Overlay(layers), title, (420, 240), legend=colors if by else None, padding=0.08, **options
    )


def violins(
    adata: AnnData,
    color: Any,
    *,
    by: str = keys.DOMAIN,
    split: str | None = None,
    title: str = "",
    width: int = 760,
) -> hv.Overlay:
    """The spread and mean of a gene or of other numbers in each group of `obs[by]`, and within it of `obs[split]`."""
    rows = sample(adata.n_obs, 60_000)
    values, groups = paint(adata, color).values[rows], paint(adata, by)[rows]
    parts = paint(adata, split)[rows] if split else Paint.plain(len(rows), "", "")
    names, shades = list(groups.colors or {}), list((parts.colors or {}).values())
    known = np.isfinite(values) & (groups.values >= 0) & (parts.values >= 0)
    cell, values = (groups.values * len(shades) + parts.values)[known], values[known]
    edges = np.histogram_bin_edges(values, 48)
    counts = np.histogram2d(cell, values, [np.arange(len(names) * len(shades) + 1), edges])[0]
    widths, heights = gaussian_filter1d(counts, 1.2, axis=1), np.linspace(edges[0], edges[-1], 48)
    shapes, means, step = [], [], 0.86 / len(shades)
    for number in np.unique(cell):
        group, part = divmod(number, len(shades))
        middle, half = group - 0.43 + (part + 0.5) * step, 0.48 * step * widths[number] / widths[number].max()
        outline = {"x": np.r_[middle - half, (middle + half)[::-1]], "y": np.r_[heights, heights[::-1]]}
        shapes.append(outline | {"shade": shades[part] if split else (groups.colors or {})[names[group]]})
        means.append((middle, values[cell == number].mean()))
    layers = style(hv.Polygons(shapes, vdims="shade"), color="shade", line_color=None, framewise=True)
    layers *= style(hv.Scatter(means), color="white", line_color=INK, size=6, framewise=True)
    axes = {
        "xticks": _ticks(names),
        "xlabel": by,
        "ylabel": "expression",
        "xrotation": 35 * (max(map(len, names)) > 5),
    }
    limits = {"xlim": (-0.6, len(names) - 0.4), "ylim": (float(edges[0]), float(edges[-1]))}
    title = title or (color if isinstance(color, str) else "")
    return finish(layers, title, (width, 190), legend=parts.colors if split else None, **axes, **limits)


def composition(
    adata: AnnData, color: str = keys.DOMAIN, *, by: str = keys.SLICE, width: int = 380
) -> hv.Rectangles:
    """The share of each category of `obs[color]` in each group of `obs[by]`."""
    colors = palette(adata, color)
    shares = pd.crosstab(
        _access.lookup(adata.obs, by, "obs").array, adata.obs[color].array, normalize="index"
    )
    ends, at = shares.cumsum(axis=1).to_numpy().ravel(), np.repeat(np.arange(len(shares)), shares.shape[1])
    share, names = shares.to_numpy().ravel(), np.tile(shares.columns.astype(str), len(shares))
    boxes = hv.Rectangles((ends - share, at - 0.42, ends, at + 0.42, names, share), vdims=["name", "share"])
    style(
        boxes,
        color="name",
        cmap=colors,
        line_color=None,
        tools=["hover"],
        hover_tooltips="@name: @share{0.0%}",
    )
    axes = {
        "yticks": _ticks(shares.index)[:: 1 + len(shares) // 20],
        "ylabel": "",
        "xlabel": "share of spots",
    }
    limits = {"xlim": (0, 1), "ylim": (len(shares) - 0.5, -0.5)}
    return finish(boxes, f"Composition by {by}", (width, 260), legend=colors, **axes, **limits)


def paga(adata: AnnData, table: pd.DataFrame, *, groups: str = keys.DOMAIN, size: int = 300) -> hv.Overlay:
    """The links of `tl.paga` between groups on a ring, in the order of the tree. Tree links are dark."""
    from scipy.sparse.csgraph import depth_first_order

    colors = palette(adata, groups)
    names, table = pd.Index(list(colors)), table[(table["connectivity"] > 0.02) | table["in_tree"]]
    a, b = (names.get_indexer(table[side].astype(str)) for side in ("source", "target"))
    tree, in_tree = np.zeros((len(names), len(names))), table["in_tree"].to_numpy(bool)
    tree[a[in_tree], b[in_tree]] = tree[b[in_tree], a[in_tree]] = 1
    walk = depth_first_order(tree, depth_first_order(tree, 0)[0][-1])[0]  # from a leaf
    angle = np.argsort(np.r_[walk, np.setdiff1d(np.arange(len(names)), walk)]) * 2 * np.pi / len(names)
    xy = np.c_[np.sin(angle), np.cos(angle)]
    links = hv.Segments(
        (*xy[a].T, *xy[b].T, 1 + 7 * table["connectivity"].to_numpy(), np.where(in_tree, INK, "#c3cad2")),
        ["x", "y", "x1", "y1"],
        ["width", "shade"],
    )
    nodes = hv.Points((*xy.T, list(colors.values())), vdims="shade")
    labels = hv.Labels((*(1.24 * xy).T, [shorten(name, 12) for name in names]), vdims="text")
    layers = style(links, line_width="width", color="shade") * style(
        nodes, color="shade", size=22, line_color="white"
    )
    layers *= style(labels, text_font_size="12px", text_color=INK)
    return finish(
        layers,
        "PAGA: which groups touch",
        (size, size),
        xaxis=None,
        yaxis=None,
        xlim=(-1.5, 1.5),
        ylim=(-1.5, 1.5),
    )


def sankey(
    flows: pd.DataFrame, *, colors: Colors | None = None, title: str = "", width: int = 520
) -> hv.Sankey:
    """The table of `tl.label_flows`: labels of one slice on the left, flowing to their matches' on the right."""
    flows = flows[flows["spots"] >= 0.002 * flows["spots"].sum()].astype({"source": str, "target": str})
    (starts, left), (ends, right) = (pd.factorize(flows[side], sort=True) for side in ("source", "target"))
    names = [*left, *right]
    colors = {**colors_of(sorted(set(names))), **(colors or {})}
    nodes = hv.Dataset(
        (range(len(names)), [shorten(name, 20) for name in names], [colors[name] for name in names]),
        "index",
        ["name", "shade"],
    )
    edges = (starts, ends + len(left), flows["spots"].to_numpy(), flows["source"].map(colors).to_numpy())
    figure = hv.Sankey(
        (hv.Dataset(edges, ["from", "to"], ["spots", "tint"]), nodes), ["from", "to"], ["spots", "tint"]
    )
    look = {
        "labels": "name",
        "node_color": "shade",
        "edge_color": "tint",
        "node_line_color": None,
        "edge_line_width": 0,
    }
    style(
        figure,
        show_values=False,
        label_position="outer",
        label_text_font_size="11px",
        node_sort=False,
        node_size=0,
        invert_yaxis=True,
        **look,
    )
    return finish(
        figure,
        title or "Where each label's spots match",
        (width, max(300, 15 * max(len(left), len(right)))),
        tools=[],
        width=None,
        height=None,
    )
