"""All views behind a dataset picker, with the state of the page in its address."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

import panel as pn
from bokeh.models import CustomJS

from stkit.errors import InputError
from stkit.pl import page

from .alignment import Alignment
from .annotate import Annotate
from .benchmarks import Benchmarks
from .domains import Domains
from .markers import Markers
from .parts import words
from .stack import Stack
from .view import View, Visit

_TABS = """
.bk-btn { background: none !important; border: 0 !important; border-radius: 6px !important; }
.bk-btn { color: #c9dcea !important; font-size: 14px; padding: 7px 16px; }
.bk-btn.bk-active { background: white !important; box-shadow: none !important; color: #12344d !important; }
"""
# Panel's Location ignores Back in 1.9, and its `sync` would turn a slice named 007 into the number 7.
_PUSH = "if (cb_obj.value != location.search) history.pushState(null, '', location.pathname + cb_obj.value)"
_POP = """
const address = [...Bokeh.documents[0].all_models].find(model => model.css_classes?.includes("address"))
addEventListener("popstate", () => address.value = location.search)
"""
_LOST = """
const cover = document.body.appendChild(document.createElement("dialog"))
cover.innerHTML = `<style>dialog::backdrop { background: #f5f7faf0 }</style>
    <p>The connection was lost, or you were logged out. Saved edits are safe.</p><a href="">Load the page again</a>`
cover.style = "border: 1px solid #c3cad2; border-radius: 8px; font: 15px system-ui, sans-serif; padding: 8px 24px 24px"
cover.oncancel = event => event.preventDefault()
cover.showModal()
"""


def views(edit: bool) -> dict[str, type[View]]:
    """Each view by its name in a link."""
    found = {"domains": Domains, "stack": Stack, "alignment": Alignment, "markers": Markers}
    return found | {"benchmarks": Benchmarks} | ({"annotate": Annotate} if edit else {})


class App(pn.viewable.Viewer):
    """One visitor's page. It follows the address, and the files of the dataset that it shows."""

    def __init__(self, catalog: Any, edit: bool, user: str | None) -> None:
        super().__init__()
        self.catalog, self.edit, self.user, self.views = catalog, edit, user, views(edit)
        self.view: View | None = None
        self.search: str | None = None  # the address that the page shows
        self.carried: dict[str, str] = {}  # the gene that the visitor chose
        self.left: dict[tuple[str, str], dict[str, str]] = {}  # the controls of the views that were left
        self.who = pn.widgets.TextInput(
            value=user or "", placeholder="Your name, for edits", align="center", width=170
        )
        self.dataset = pn.widgets.Select(width=220, align="center")
        tabs = {"3D stack" if name == "stack" else name.title(): name for name in self.views}
        self.tab = pn.widgets.RadioButtonGroup(options=tabs, align="center", stylesheets=[_TABS])
        session: Any = pn.state
        self.address = pn.widgets.TextInput(
            value=session.location.search, visible=False, css_classes=["address"]
        )
        self.body = pn.Column(sizing_mode="stretch_width", margin=(8, 14))
        self.follow_address(session.location.search)

        pn.bind(self.follow_address, self.address, watch=True)
        pn.bind(self.switch, self.dataset, self.tab, watch=True)
        self.address.jscallback(value=_PUSH)
        session.curdoc.js_on_event("document_ready", CustomJS(code=_POP))
        session.curdoc.js_on_event("connection_lost", CustomJS(code=_LOST))
        session.add_periodic_callback(self.follow_files, 1000)

    def follow_address(self, search: str) -> None:
        if search != self.search:
            self.search, link = search, dict(parse_qsl(search.lstrip("?")))
            self.carried = {"gene": link["gene"]} if "gene" in link else {}
            first = next(iter(self.catalog.folders()), "")
            self.open(link.pop("dataset", first), link.pop("view", "domains"), link)

    def switch(self, dataset: str, name: str) -> None:
        """Go to another dataset or view, as it was left, and take the gene along."""
        if (dataset, name) != self.place:
            if self.view:
                self.left[self.place] = self.view.state
            self.open(dataset, name, self.left.get((dataset, name), {}) | self.carried)
            self.record()

    def open(self, dataset: str, name: str, link: Mapping[str, str], notice: str = "") -> None:
        if name not in self.views:
            name, notice = "domains", f"This server has no view {name!r}. This is Domains."
        self.place, self.version = (dataset, name), self.catalog.version(dataset)
        self.list_datasets()
        self.tab.value = name
        try:
            self.body.loading = True
            self.view = self.views[name](Visit(self.catalog, dataset, self.edit, self.who), link)
            self.body.objects = [self.view]
        except InputError as error:
            self.view, self.body.objects = None, [words(error, "box stkit-bad")]
            return
        finally:
            self.body.loading = False
        self.view.warn(" ".join([notice, *self.view.refused]).strip())
        for widget in self.view.controls.values():
            widget.param.watch(lambda _: self.record(), "value", precedence=1)
        if gene := self.view.controls.get("gene"):
            gene.param.watch(lambda event: self.carried.update(gene=event.new), "value")

    def list_datasets(self) -> None:
        names, shown = {name: name for name in self.catalog.folders()}, self.place[0]
        self.dataset.param.update(
            options=names if shown in names else {"Choose a dataset": shown} | names, value=shown
        )

    def record(self) -> None:
        """Put the state of the page in its address."""
        state = {"dataset": self.place[0], "view": self.place[1]} | (self.view.state if self.view else {})
        self.search = "?" + urlencode({key: value for key, value in state.items() if value})
        self.address.value = self.search

    def follow_files(self) -> None:
        """Take in a rerun, a withdrawal, or someone's edit."""
        self.list_datasets()
        (run, edits), (new_run, new_edits) = self.version, self.catalog.version(self.place[0])
        if new_run != run or (new_edits != edits and not self.view):
            state = self.view.state if self.view else {}
            self.open(*self.place, state, "The results have changed on disk. These are the new ones.")
        elif new_edits != edits and self.view:
            self.version = new_run, new_edits
            try:
                self.catalog.load(self.place[0])
                self.view.follow_edits()
            except InputError as error:
                self.view.warn(error)

    def __panel__(self) -> pn.Column:
        def light(markup: str, **look: Any) -> pn.pane.HTML:
            style = ":host, a { color: white; }"
            return pn.pane.HTML(markup, align="center", margin=(0, 14, 0, 24), stylesheets=[style], **look)

        header = pn.Row(
            light("<b>stkit</b>", styles={"font-size": "18px"}), self.dataset, self.tab, pn.HSpacer()
        )
        header.param.update(styles={"background": "#12344d"}, sizing_mode="stretch_width", height=54)
        if self.user:
            header.append(light(f'{page.text(self.user, "name", "span")} · <a href="logout">Log out</a>'))
        elif self.edit:
            header.append(self.who)
        return pn.Column(header, self.body, self.address, sizing_mode="stretch_width")
