"""What all views share: controls that a link can set, figures that follow them, and tables."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from html import escape
from io import BytesIO
from typing import Any

import holoviews as hv
import pandas as pd
import panel as pn
from bokeh.models.widgets.tables import ScientificFormatter
from bokeh.themes import Theme

from stkit import pl
from stkit.errors import InputError
from stkit.pl import Results, page

_WRAP = """
.bk-input-group { flex-wrap: wrap; gap: 2px 14px; max-height: 64px; overflow-y: auto; }
label { margin: 0 !important; }
"""
_THEME = Theme(json={"attrs": {"Toolbar": {"logo": None}}})


class View(pn.viewable.Viewer):
    """One page on one dataset. Each visitor gets a new one, so no widget is shared.

    `link` holds the controls' first values as text, the way `state` gives them.
    """

    def __init__(self, results: Results, link: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.results, self.adata, self.link = results, results.adata, link or {}
        self.controls: dict[str, Any] = {}
        self.layout = pn.Column(*attempt(self.build, lambda note: [note]), sizing_mode="stretch_width")

    def __panel__(self) -> pn.Column:
        return self.layout

    def build(self) -> list[Any]:
        """The rows of the page."""
        raise NotImplementedError

    @property
    def state(self) -> dict[str, str]:
        """Each control's value as text."""
        values = {key: widget.value for key, widget in self.controls.items()}
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}

    def control(self, key: str, widget: Any, valid: Callable[[Any], bool]) -> Any:
        """Register a widget, and give it the link's value if that is valid."""
        with suppress(KeyError, ValueError, TypeError):
            value = self.link[key] if isinstance(widget.value, str) else json.loads(self.link[key])
            widget.value = value if valid(value) else widget.value
        self.controls[key] = widget
        return widget

    def select(
        self, key: str, label: str, options: Sequence[str], first: str | None = None, width: int = 170
    ) -> Any:
        widget = pn.widgets.Select(label=label, options=list(options), value=first or options[0], width=width)
        return self.control(key, widget, options.__contains__)

    def slider(self, key: str, label: str, first: float, most: float = 1) -> Any:
        widget = pn.widgets.FloatSlider(label=label, value=first, end=most, step=0.05, width=170, align="end")
        return self.control(key, widget, lambda value: 0 <= value <= most)

    def checkbox(self, key: str, label: str, first: bool) -> Any:
        widget = pn.widgets.Checkbox(label=label, value=first, align="end", margin=12)
        return self.control(key, widget, lambda value: isinstance(value, bool))

    def slices(self, most: int) -> Any:
        """A toggle for each slice. The first `most` are on."""
        names = list(self.results.slices)
        widget = pn.widgets.CheckBoxGroup(options=names, value=names[:most], inline=True, stylesheets=[_WRAP])
        widget.param.update(align="end", margin=12, sizing_mode="stretch_width")
        return self.control(
            "slices", widget, lambda chosen: isinstance(chosen, list) and set(chosen) <= set(names)
        )

    def gene(self) -> Any:
        """A search box that starts on the best marker."""
        genes = sorted(self.results.genes, key=str.casefold)  # so that an exact name is the first suggestion
        first, spelled = (self.results.top_genes(1) or genes)[0], {gene.casefold(): gene for gene in genes}
        widget = pn.widgets.AutocompleteInput(
            label="Gene", options=genes, value=first, width=170, restrict=False
        )
        widget.param.update(case_sensitive=False, min_characters=1 + (len(genes) > 5000))

        def settle(event: Any) -> None:
            """Mend the case of a name. For one that was not measured, go back to the last."""
            if event.new not in self.results.genes:
                widget.value = spelled.get((event.new or "").strip().casefold(), event.old)

        widget.param.watch(settle, "value")
        return self.control("gene", widget, self.results.genes.__contains__)


def words(content: Any, kind: str = "caption") -> pn.pane.HTML:
    """Text, which stays text whatever it holds."""
    return pn.pane.HTML(page.text(content, kind), stylesheets=[page.CSS], margin=(0, 10))


def attempt(draw: Callable[[], Any], wrap: Callable[[Any], Any] = lambda note: note) -> Any:
    """What `draw` makes, or a note on what is missing."""
    try:
        return draw()
    except InputError as missing:
        return wrap(words(missing, "note"))


def figure(plot: Any) -> pn.pane.HoloViews:
    """A HoloViews figure that zooms on its own."""
    # Beside a bare plot, Bokeh 3.9 never lays out the grids in nested rows and columns. So all are grids.
    panels = plot if isinstance(plot, hv.Layout) else pl.grid([plot], 1)
    return pn.pane.HoloViews(panels, backend="bokeh", linked_axes=False, theme=_THEME)


def following(draw: Callable[..., Any], *widgets: Any) -> Any:
    """Draw again whenever a widget changes. Sliders count once they are let go."""
    sources = [
        widget.param["value_throttled" if "value_throttled" in widget.param else "value"]
        for widget in widgets
    ]
    redraw = pn.bind(lambda *_: attempt(lambda: draw(*(widget.value for widget in widgets))), *sources)
    return pn.param.ParamFunction(redraw, loading_indicator=True)


def table(frame: pd.DataFrame, name: str, on_row: Callable[[pd.Series], Any] | None = None) -> pn.Column:
    """A sortable table and its download button."""
    frame = frame.reset_index(drop=True)
    shown = frame.astype({title: str for title, column in frame.items() if column.dtype == "category"})
    numbers = ScientificFormatter(precision=3, nan_format="–")
    formats = {
        title: numbers if column.dtype.kind == "f" else {"type": "plaintext"}
        for title, column in frame.items()
    }
    grid = pn.widgets.Tabulator(
        shown,
        titles={title: escape(str(title).replace("_", " ")) for title in frame},  # headings run HTML
        formatters=formats,
        show_index=False,
        disabled=True,
        selectable=1 if on_row else False,
        pagination="remote" if len(frame) > 12 else None,
        page_size=12,
        layout="fit_data_table",
        stylesheets=[".tabulator { font-size: 13px; }"],
    )
    if on_row:
        grid.on_click(lambda event: on_row(frame.iloc[event.row]))
    download = pn.widgets.FileDownload(
        callback=lambda: BytesIO(page.csv_bytes(frame)), filename=f"{name}.csv", label="Download CSV"
    )
    return pn.Column(grid, download)
