"""Colours, and the look that every figure shares."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any

import colorcet
import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
import pandas as pd
from anndata import AnnData
from bokeh.core.properties import value
from bokeh.models.annotations.legends import Legend, LegendItem
from bokeh.palettes import Viridis256

from stkit import _access

INK, GREY = "#1f2933", "#d5d9de"
RAMP = list(Viridis256)
# Okabe and Ito's colours, then Paul Tol's: both sets were made for colour-blind readers.
SAFE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#332288"]
SAFE += ["#882255", "#999933", "#44AA99", "#000000", "#AA4499", "#DDCC77", "#117733", "#661100"]

Colors = Mapping[str, str]


def colors_of(names: Iterable[Any]) -> dict[str, str]:
    """Numbered groups keep their number's colour whichever others are there. Named ones go in order."""
    names = [str(name) for name in names]
    numbered = all(name.isdecimal() and name == str(int(name)) and 0 < int(name) < 256 for name in names)
    places = [int(name) - 1 for name in names] if numbered else range(len(names))
    wheel = list(islice(cycle(SAFE + colorcet.b_glasbey_category10[10:]), max(places, default=0) + 1))
    return {name: wheel[place] for name, place in zip(names, places, strict=True)}


def palette(adata: AnnData, key: str) -> dict[str, str]:
    """The colour of each category of `obs[key]`. As in scanpy, `uns[key + "_colors"]` overrides it."""
    names = pd.Categorical(_access.lookup(adata.obs, key, "obs")).categories.astype(str)
    own = adata.uns.get(f"{key}_colors", ())
    return dict(zip(names, own, strict=True)) if len(own) == len(names) else colors_of(names)


def sample(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` row numbers, shuffled the same way every time."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def shorten(text: Any, most: int = 26) -> str:
    """Text that fits in a title or legend. The end stays, since that is where names tend to differ."""
    text = str(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def style(element: Any, **options: Any) -> Any:
    """Set Bokeh options, whichever HoloViews backend is the current one."""
    tools = {"default_tools": ["save"]} if isinstance(element, hv.Element) else {}
    return element.opts(backend="bokeh", **tools | options)


def finish(
    figure: Any, title: str, size: tuple[int, int], *, legend: Colors | None = None, **options: Any
) -> Any:
    """Give one panel its title, frame size, legend and the common look."""
    hooks = [partial(_polish, legend=legend, rows=max(size[1] // 19, 1)), *options.pop("hooks", [])]
    title = shorten(title, size[0] // 7).replace("{", "{{").replace("}", "}}")  # HoloViews formats titles
    defaults = {"active_tools": [], "show_legend": False, "shared_axes": False}
    return style(
        figure, title=title, frame_width=size[0], frame_height=size[1], hooks=hooks, **defaults | options
    )


def grid(panels: Sequence[Any], columns: int, *, linked: bool = False) -> hv.Layout:
    """Panels in rows, under one toolbar."""
    return style(hv.Layout(list(panels)), shared_axes=linked, toolbar="right", title="").cols(columns)


def _polish(plot: Any, _element: Any, *, legend: Colors | None, rows: int) -> None:
    figure = plot.state
    figure.sizing_mode = None  # HoloViews says "fixed", which Bokeh warns of when only the frame has a size
    if "stkit" in figure.tags:  # hooks run again on every update
        return
    figure.update(tags=["stkit"], output_backend="canvas", outline_line_color="#e4e7eb")
    figure.toolbar.logo = None
    figure.title.update(text_font_size="12px", text_color=INK)
    for axis in (axis for axis in figure.axis if axis.visible):
        axis.update(axis_line_color=GREY, major_tick_line_color=GREY, minor_tick_line_color=None)
        axis.update(axis_label_text_font_style="normal", axis_label_text_font_size="12px")
    if legend:
        shown = list(legend.items())[: (3 if max(map(len, legend)) < 7 else 2) * rows]
        nowhere = [np.nan] * len(shown)
        keys = figure.scatter(nowhere, nowhere, size=11, color=[color for _, color in shown])
        names = [shorten(name, 26 if len(shown) <= rows else 18) for name, _ in shown]
        items = [LegendItem(label=value(name), renderers=[keys], index=n) for n, name in enumerate(names)]
        box = Legend(items=items, location="top", nrows=min(rows, len(items)), border_line_color=None)
        box.update(
            label_text_font_size="11px", label_height=16, glyph_height=16, spacing=2, padding=0, margin=4
        )
        box.title = f"{len(shown)} of {len(legend)}" if len(shown) < len(legend) else None
        figure.add_layout(box, "right")
