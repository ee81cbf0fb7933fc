"""The look that every figure shares, and the legend, colour bar and scale bar of one panel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
from bokeh.core.properties import value
from bokeh.models import ColumnDataSource, LinearColorMapper, Scatter
from bokeh.models.annotations.legends import ColorBar, Legend, LegendItem, ScaleBar
from holoviews.plotting.util import process_cmap

from stkit import _access
from stkit.errors import InputError
from stkit.pl._colors import GREY, INK, RAMP, Colors, Key


def sample(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` row numbers, shuffled the same way every time."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


def chosen_slices(rows: dict[str, np.ndarray], names: Any) -> dict[str, np.ndarray]:
    """The rows of the named slices, or of all."""
    if not (names := list(rows) if names is None else np.atleast_1d(names).astype(str).tolist()):
        raise InputError("No slice is selected. Choose at least one.")
    return {name: _access.lookup(rows, name, "The list of slices") for name in names}


def shorten(names: Iterable[Any], most: int = 26) -> list[str]:
    """Names cut to fit a legend or an axis, as far as they stay distinct."""

    def cut(text: str) -> str:
        return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"

    whole = [str(name) for name in names]
    shared = next((n for n, letters in enumerate(zip(*whole, strict=False)) if len(set(letters)) > 1), 0)
    for short in ([cut(name) for name in whole], [cut("…" + name[shared:]) for name in whole]):
        if len(set(short)) == len(set(whole)):
            return short
    return whole


def named_axis(axis: str, names: Any, label: str = "", *, room: int = 1000) -> dict[str, Any]:
    """Options for names at 0, 1, 2 and so on along x or down y. They slant if they need over `room` pixels."""
    short, ends = shorten(names, 28), (-0.6, len(names) - 0.4)
    options: dict[str, Any] = {"ticks": list(enumerate(short))[:: 1 + len(short) // 200], "label": label}
    slant = 45 * (7 * len(short) * max(map(len, short)) > room)
    options |= {"lim": ends, "rotation": slant} if axis == "x" else {"lim": ends[::-1]}
    return {axis + name: option for name, option in options.items()}


def round_length(most: float) -> tuple[float, str]:
    """The longest scale bar of 1, 2 or 5 × 10ⁿ micrometres that is no longer than `most`, and its label."""
    power = 10.0 ** np.floor(np.log10(most))
    length = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most)
    return length, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"


def style(element: Any, **options: Any) -> Any:
    """Set Bokeh options, whichever HoloViews backend is the current one."""
    tools = {"default_tools": ["save"]} if isinstance(element, hv.Element) else {}
    return element.opts(backend="bokeh", **tools | options)


def labels(words: Iterable[tuple[Any, Any, Any]], align: str = "center", angle: int = 0) -> hv.Labels:
    """Words on a chart, each given as x, y and text."""
    x, y, texts = np.array(list(words), object).reshape(-1, 3).T
    layer = hv.Labels((x.astype(float), y.astype(float), texts.astype(str)), vdims="text")
    return style(layer, text_align=align, angle=angle, text_font_size="11px", text_color=INK)


def options_of(figure: Any) -> dict[str, Any]:
    """The Bokeh options that were set on a panel or a layer."""
    return figure.opts.get(backend="bokeh", defaults=False).kwargs


def finish(
    figure: Any,
    title: str,
    size: tuple[int, int],
    *,
    key: Key | None = None,
    scale_bar: bool = False,
    **options: Any,
) -> Any:
    """Give one panel its title, frame size, key and the common look."""
    hooks = [*options_of(figure).get("hooks", []), Guides(key or Key({}), scale_bar)]
    title = fill(title, size[0] // 7).replace("{", "{{").replace("}", "}}")  # HoloViews formats titles
    look = {"active_tools": [], "show_legend": False, "shared_axes": False, "toolbar": "left"} | options
    return style(figure, title=title, frame_width=size[0], frame_height=size[1], hooks=hooks, **look)


def grid(panels: Sequence[Any], columns: int, *, linked: bool = False) -> hv.Layout:
    """Panels in rows, under one toolbar."""
    return style(hv.Layout(list(panels)), shared_axes=linked, toolbar="left", title="").cols(columns)


def color_scale(layer: Any) -> tuple[list[str], tuple[float, float]] | None:
    """The colours and limits of a layer that maps numbers to colours, as its options now stand."""
    look = options_of(layer)
    return (process_cmap(look["cmap"]), look["clim"]) if "clim" in look else None


@dataclass(frozen=True)
class Guides:
    """A panel's key and scale bar. As a HoloViews hook it draws them in Bokeh, again on every update."""

    key: Key
    scale_bar: bool

    def ramp(self, panel: Any) -> tuple[list[str], Any]:
        """The colour bar's colours and limits, which follow a user's `cmap` and `clim`."""
        return next(filter(None, panel.traverse(color_scale, [hv.Points])), (RAMP, self.key.limits))

    def __call__(self, plot: Any, panel: Any) -> None:
        figure, parts = plot.state, plot.handles
        figure.sizing_mode = None  # Bokeh warns of HoloViews's "fixed" when only the frame has a size
        if not figure.tags:
            _set_look(figure, self.scale_bar)
        if self.key.limits:
            bar = parts["key_bar"] = parts.get("key_bar") or _add_color_bar(figure)
            shades, (low, high) = self.ramp(panel)
            bar.color_mapper.update(palette=shades, low=low, high=high)
            bar.title = self.key.title or None
        if self.key.entries:
            if "key_legend" not in parts:
                parts["key_legend"], parts["swatches"] = _add_legend(figure)
            _fill_legend(
                parts["key_legend"], parts["swatches"], self.key.entries, max(figure.frame_height // 19, 1)
            )
        for name, wanted in (("key_bar", self.key.limits), ("key_legend", self.key.entries)):
            if name in parts:
                parts[name].visible = bool(wanted)


def _set_look(figure: Any, scale_bar: bool) -> None:
    figure.update(tags=["stkit"], output_backend="canvas", outline_line_color="#e4e7eb")
    figure.toolbar.logo = None
    figure.title.update(text_font_size="12px", text_color=INK)
    for axis in (axis for axis in figure.axis if axis.visible):
        axis.update(axis_line_color=GREY, major_tick_line_color=GREY, minor_tick_line_color=None)
        axis.update(axis_label_text_font_style="normal", axis_label_text_font_size="12px")
    if scale_bar:
        bar = ScaleBar(range=figure.x_range, unit="µm", location="bottom_left", bar_length=0.2, margin=2)
        bar.update(label_text_font_size="10px", border_line_color=None, background_fill_alpha=0.6, padding=2)
        figure.add_layout(bar)


def _add_color_bar(figure: Any) -> ColorBar:
    bar = ColorBar(color_mapper=LinearColorMapper(), width=9, padding=4, major_label_text_font_size="10px")
    bar.update(title_text_font_size="10px", title_text_font_style="normal")
    figure.add_layout(bar, "right")
    return bar


def _add_legend(figure: Any) -> tuple[Legend, Any]:
    """A legend whose swatches are those of dots that lie nowhere."""
    glyph = Scatter(x="x", y="x", size=11, fill_color="shade", line_color=None)
    swatches = figure.add_glyph(ColumnDataSource({"x": [], "shade": []}), glyph)
    box = Legend(location="top", border_line_color=None, label_text_font_size="11px")
    box.update(label_height=16, glyph_height=16, spacing=2, padding=0, margin=4)
    figure.add_layout(box, "right")
    return box, swatches


def _fill_legend(box: Any, swatches: Any, entries: Colors, rows: int) -> None:
    shown = list(entries)[: (3 if max(map(len, entries)) < 7 else 2) * rows]
    # Always as many swatches: Bokeh may paint a longer legend before its swatches arrive, and then stops.
    shades = [entries[name] for name in shown] + [GREY] * (3 * rows - len(shown))
    swatches.data_source.data = {"x": np.full(len(shades), np.nan), "shade": shades}
    box.items = [
        LegendItem(label=value(name), renderers=[swatches], index=place)
        for place, name in enumerate(shorten(shown, 26 if len(shown) <= rows else 18))
    ]
    box.nrows = min(rows, len(shown))
    box.title = f"{len(shown)} of {len(entries)}" if len(shown) < len(entries) else None
