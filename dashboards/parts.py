"""Text, figures and tables that change in place."""

from collections.abc import Callable
from html import escape
from io import BytesIO
from typing import Any

import pandas as pd
import panel as pn
from bokeh.models import Row
from bokeh.models.ui.panes import Pane
from bokeh.models.widgets.tables import ScientificFormatter

from stkit import pl
from stkit.pl import page

_MOST_ROWS = 500
_WRAP = """
.bk-input-group { flex-wrap: wrap; gap: 2px 14px; max-height: 88px; overflow-y: auto; }
label { margin: 0 !important; }
"""


class Text(pn.pane.HTML):
    """Text, which stays text whatever it holds. `kind` is a class of `page.css`."""

    priority = None  # or Panel would choose this class for any string

    def __init__(self, content: Any = "", kind: str = "caption", **look: Any) -> None:
        super().__init__(stylesheets=[page.CSS], margin=(0, 10), **look)
        self.kind = kind
        self.say(content)

    def say(self, content: Any = "") -> None:
        self.object = page.text(content, self.kind) if content else ""


class Figure(pn.viewable.Viewer):
    """The place of a figure, or of a note on why there is none. `options` are those of `pl.Live`."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options, self.note = options, Text(kind="note")
        self.pane: Any = pn.pane.Bokeh()
        self.live: pl.Live | None = None

    def fill(self, figure: Any) -> None:
        if figure is None:
            self.live = self.pane.object = None
        elif self.live:
            self.live.update(figure)
            pn.io.push_notebook(self.pane)
        else:
            self.live = pl.Live(figure, **self.options)
            # Bokeh paints all the plots of a layout again when any part of it changes. A Pane starts a new layout.
            self.pane.object = Row(children=[Pane(elements=[self.live.model])])

    def __panel__(self) -> pn.Column:
        return pn.Column(self.pane, self.note)


class Table(pn.viewable.Viewer):
    """The first rows of a table, to sort and click, and a download of all of it."""

    def __init__(self, name: str, on_row: Callable[[pd.Series], Any] | None = None, rows: int = 12) -> None:
        super().__init__()
        self.frame, self.types, self.footer = pd.DataFrame(), pd.Series(), Text()
        self.grid: Any = pn.widgets.Tabulator(
            show_index=False,
            disabled=True,
            selectable=1 if on_row else False,
            page_size=rows,
            layout="fit_data",
            sizing_mode="stretch_width",
            stylesheets=[".tabulator { font-size: 13px; }"],
        )
        if on_row:
            self.grid.on_click(lambda event: on_row(self.frame.iloc[event.row]))
        self.download = pn.widgets.FileDownload(
            callback=lambda: BytesIO(page.csv_bytes(self.frame)), filename=f"{name}.csv", label="Download CSV"
        )
        self.layout = pn.Column(self.grid, pn.Row(self.download, self.footer), sizing_mode="stretch_width")

    def fill(self, frame: pd.DataFrame) -> None:
        """Show another table."""
        self.frame = frame.reset_index(drop=True)
        shown = self.frame.head(_MOST_ROWS)
        shown = shown.astype(dict.fromkeys(shown.select_dtypes("category"), str))
        changes: dict[str, Any] = {"value": shown, "selection": []}
        changes["pagination"] = "local" if len(shown) > self.grid.page_size else None
        if not shown.dtypes.equals(self.types):  # new columns make the browser start afresh
            self.types = shown.dtypes
            numbers = ScientificFormatter(precision=3, nan_format="–")
            changes["formatters"] = dict.fromkeys(shown.select_dtypes("floating"), numbers)
            changes["formatters"] |= {
                name: {"type": "plaintext"} for name in shown.select_dtypes(exclude="floating")
            }
            changes["titles"] = {name: escape(name.replace("_", " ")) for name in shown}  # headings run HTML
        self.grid.param.update(**changes)
        rest = f"The first {len(shown)} of {len(frame):,} rows. " if len(shown) < len(frame) else ""
        self.footer.say(rest + pl.explain(frame.columns))

    def __panel__(self) -> pn.Column:
        return self.layout


def offer(menu: Any, options: Any) -> list[str]:
    """Give a menu its options, and return their values. It keeps its choice if it can, or takes the first."""
    menu.options = options
    if menu.values and menu.value not in menu.values:
        menu.value = menu.values[0]
    return menu.values


def flow(*parts: Any) -> pn.Row:
    """Parts in as many lines as they need."""
    return pn.Row(*parts, styles={"flex-wrap": "wrap"}, sizing_mode="stretch_width")


def ticks(names: list[str], chosen: list[str]) -> pn.widgets.CheckBoxGroup:
    """Check boxes in as many lines as they need."""
    look = {"align": "end", "margin": 12, "sizing_mode": "stretch_width", "stylesheets": [_WRAP]}
    return pn.widgets.CheckBoxGroup(options=names, value=chosen, inline=True, **look)
