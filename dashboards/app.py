"""All views behind a dataset picker, with the state of the page in its address."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode

import pandas as pd
import panel as pn

from stkit.pl import Results, page

from .alignment import Alignment
from .benchmarks import Benchmarks
from .domains import Domains
from .markers import Markers
from .stack import Stack
from .view import attempt

_TITLES = {
    "domains": "Domains",
    "stack": "3D stack",
    "alignment": "Alignment",
    "markers": "Markers",
    "benchmarks": "Benchmarks",
}
_TABS = """
.bk-btn { background: none !important; border: 0 !important; border-radius: 6px !important; }
.bk-btn { color: #c9dcea !important; font-size: 14px; padding: 7px 16px; }
.bk-btn.bk-active { background: white !important; box-shadow: none !important; color: #12344d !important; }
"""


def views(scores: pd.DataFrame) -> dict[str, Callable[..., Any]]:
    """Each view by name, to call with `Results`."""
    return {
        "domains": Domains,
        "stack": Stack,
        "alignment": Alignment,
        "markers": Markers,
        "benchmarks": partial(Benchmarks, scores=scores),
    }


class App(pn.viewable.Viewer):
    """One visitor's page. `datasets` maps each name to a function that gives its shared `Results`."""

    def __init__(self, datasets: Mapping[str, Callable[[], Results]], scores: pd.DataFrame) -> None:
        super().__init__()
        self.datasets, self.views, self.location = datasets, views(scores), pn.state.location
        # Location.sync would turn a slice named 007 into the number 7.
        link = dict(parse_qsl(self.location.search.lstrip("?"))) if self.location else {}
        self.dataset = pn.widgets.Select(options=list(datasets), width=260, align="center")
        tabs = {title: name for name, title in _TITLES.items()}
        self.tab = pn.widgets.RadioButtonGroup(options=tabs, align="center", stylesheets=[_TABS])
        for key, widget in (("dataset", self.dataset), ("view", self.tab)):
            widget.value = link[key] if link.get(key) in widget.values else widget.value
            widget.param.watch(lambda _: self.open({}), "value")
        self.body = pn.Column(sizing_mode="stretch_width", margin=(8, 14))
        self.open(link)

    def open(self, link: Mapping[str, str]) -> None:
        with self.body.param.update(loading=True):
            view = attempt(lambda: self.views[self.tab.value](self.datasets[self.dataset.value](), link))
            self.body.objects = [view]

        def record(*_: Any) -> None:
            if self.location:
                state = {"dataset": self.dataset.value, "view": self.tab.value} | getattr(view, "state", {})
                self.location.search = "?" + urlencode({key: value for key, value in state.items() if value})

        for widget in getattr(view, "controls", {}).values():
            widget.param.watch(record, "value")
        record()

    def __panel__(self) -> pn.Column:
        name = pn.pane.HTML(
            page.text("stkit", "title", "b"),
            align="center",
            styles={"color": "white", "font-size": "18px"},
            margin=(0, 14, 0, 24),
        )
        header = pn.Row(
            name,
            self.dataset,
            self.tab,
            styles={"background": "#12344d"},
            sizing_mode="stretch_width",
            height=54,
        )
        return pn.Column(header, self.body, sizing_mode="stretch_width")
