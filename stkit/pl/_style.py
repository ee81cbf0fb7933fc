"""The look that every figure shares, and the legend, colour bar and scale bar of one panel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import holoviews as hv
import holoviews.plotting.bokeh
import numpy as np
from bokeh import models
from bokeh.core.properties import value

from stkit.pl._colors import GREY, INK, RAMP, Key


def sample(count: int, most: int) -> np.ndarray:
    """At most `most` of `count` row numbers, shuffled the same way every time."""
    return np.random.default_rng(0).choice(count, min(count, most), replace=False)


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


def ticks(names: Iterable[Any], most: int = 60) -> list[tuple[int, str]]:
    """Names at 0, 1, 2 and so on along an axis, thinned if there are more than `most`."""
    places = list(enumerate(shorten(names, 28)))
    return places[:: 1 + len(places) // (most + 1)]


def round_length(most: float) -> tuple[float, str]:
    """The longest scale bar of 1, 2 or 5 × 10ⁿ micrometres that is no longer than `most`, and its label."""
    power = 10.0 ** np.floor(np.log10(most))
    length = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= most)
    return length, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"


def style(element: Any, **options: Any) -> Any:
    """Set Bokeh options, whichever HoloViews backend is the current one."""
    tools = {"default_tools": ["save"]} if isinstance(element, hv.Element) else {}
    return element.opts(backend="bokeh", **tools | options)


def labels(x: Any, y: Any, texts: Any, align: str = "center") -> hv.Labels:
    """Words at points of a chart."""
    words = hv.Labels((np.asarray(x, float), np.asarray(y, float), np.asarray(texts, str)), vdims="text")
    return style(words, text_align=align, text_font_size="11px", text_color=INK)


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


@dataclass(frozen=True)
class Guides:
    """A panel's key and scale bar. As a HoloViews hook it draws them in Bokeh, again on every update."""

    key: Key
    scale_bar: bool

    def __call__(self, plot: Any, _element: Any) -> None:
        figure, drawn = plot.state, plot.handles.setdefault("guides", {})
        figure.sizing_mode = (
            None  # HoloViews says "fixed", which Bokeh warns of when only the frame has a size
        )
        if not drawn:
            drawn["look"] = self._look(figure)
        for name, wanted, build, update in (
            ("bar", self.key.limits, _color_bar, self._update_bar),
            ("legend", self.key.entries, _legend, self._update_legend),
        ):
            if wanted and name not in drawn:
                drawn[name] = build(figure)
                figure.add_layout(drawn[name][0], "right")
            if name in drawn:
                drawn[name][0].visible = bool(wanted)
            if wanted:
                update(figure, *drawn[name])

    def _look(self, figure: Any) -> None:
        figure.update(output_backend="canvas", outline_line_color="#e4e7eb")
        figure.toolbar.logo = None
        figure.title.update(text_font_size="12px", text_color=INK)
        for axis in (axis for axis in figure.axis if axis.visible):
            axis.update(axis_line_color=GREY, major_tick_line_color=GREY, minor_tick_line_color=None)
            axis.update(axis_label_text_font_style="normal", axis_label_text_font_size="12px")
        if self.scale_bar:
            bar = models.ScaleBar(range=figure.x_range, unit="µm", location="bottom_left", bar_length=0.2)
            bar.update(label_text_font_size="10px", border_line_color=None, background_fill_alpha=0.6)
            bar.update(margin=2, padding=2)
            figure.add_layout(bar)

    def _update_bar(self, _figure: Any, bar: Any, mapper: Any) -> None:
        mapper.low, mapper.high = self.key.limits or (0, 1)
        bar.title = self.key.title or None

    def _update_legend(self, figure: Any, box: Any, swatches: Any) -> None:
        entries, rows = self.key.entries, max(figure.frame_height // 19, 1)
        shown = list(entries)[: (3 if max(map(len, entries)) < 7 else 2) * rows]
        swatches.data_source.data = {"x": np.full(len(shown), np.nan), "shade": [entries[n] for n in shown]}
        box.items = [
            models.LegendItem(label=value(name), renderers=[swatches], index=place)
            for place, name in enumerate(shorten(shown, 26 if len(shown) <= rows else 18))
        ]
        box.nrows = min(rows, len(shown))
        box.title = f"{len(shown)} of {len(entries)}" if len(shown) < len(entries) else None


def _color_bar(_figure: Any) -> tuple[Any, Any]:
    mapper = models.LinearColorMapper(palette=RAMP)
    fonts: dict[str, Any] = {"major_label_text_font_size": "10px", "title_text_font_size": "10px"}
    return models.ColorBar(
        color_mapper=mapper, width=9, padding=4, title_text_font_style="normal", **fonts
    ), mapper


def _legend(figure: Any) -> tuple[Any, Any]:
    glyph = models.Scatter(x="x", y="x", size=11, fill_color="shade", line_color=None)
    swatches = figure.add_glyph(models.ColumnDataSource({"x": [], "shade": []}), glyph)
    box = models.Legend(location="top", border_line_color=None, label_text_font_size="11px")
    box.update(label_height=16, glyph_height=16, spacing=2, padding=0, margin=4)
    return box, swatches
