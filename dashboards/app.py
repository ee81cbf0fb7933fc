"""All views behind a dataset picker, with the state of the page in its address."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlencode

import numpy as np
import panel as pn
from bokeh.models import CustomJS

from stkit import datasets, keys, pl, tl
from stkit.errors import InputError
from stkit.metrics.regions import surface
from stkit.pl import page

from .alignment import Alignment
from .annotate import Annotate
from .benchmarks import Benchmarks
from .domains import Domains
from .markers import Markers
from .parts import Text
from .stack import Stack
from .view import View

# Other tabs' views stay at their full size, so that showing one needs no new layout.
_PAGE = """{% extends base %}{% block contents %}
<style>section[inert] { opacity: 0; position: fixed; top: 0; visibility: hidden; width: 100%; }</style>
{{ embed(roots.header) }}
{% for name in names %}
<section {{ "inert" if name != first }}>{{ embed(roots[name]) }}</section>
{% endfor %}{% endblock %}"""
_SHOW = "document.querySelectorAll('section').forEach((view, place) => view.inert = place != cb_obj.active)"
_TABS = """
.bk-btn { background: none !important; border: 0 !important; border-radius: 6px !important; }
.bk-btn { color: #c9dcea !important; font-size: 14px; padding: 7px 16px; }
.bk-btn.bk-active { background: white !important; box-shadow: none !important; color: #12344d !important; }
"""
# Panel's Location ignores Back in 1.9, and its `sync` would turn a slice named 007 into the number 7.
_PUSH = "if (cb_obj.value != location.search) history.pushState(null, '', location.pathname + cb_obj.value)"
_READY = """
const address = [...Bokeh.documents[0].all_models].find(model => model.css_classes?.includes("address"))
addEventListener("popstate", () => address.value = location.search)
Plotly.setPlotConfig({plotGlPixelRatio: devicePixelRatio})  // or it would draw four pixels for each of the screen's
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


class App:
    """One visitor's page. It follows the address, and the files of the dataset that it shows.

    Each view of that dataset keeps a layout of its own on `page`, out of sight until its tab is chosen. Those
    that have not been visited are drawn while the visitor pauses.
    """

    def __init__(self, catalog: Any, edit: bool, user: str | None) -> None:
        session: Any = pn.state
        self.catalog, self.kinds = catalog, views(edit)
        self.views: dict[str, View | None] = {}  # None for one that could not be opened
        self.bodies = {name: pn.Column(sizing_mode="stretch_width", margin=(8, 14)) for name in self.kinds}
        self.place, self.version, self.busy = ("", ""), (None, None), True
        self.search: str | None = None  # the address that the page shows
        self.carried: dict[str, str] = {}  # the gene that the visitor chose
        self.left: dict[tuple[str, str], dict[str, str]] = {}  # the controls at each place, as they last were

        self.address = pn.widgets.TextInput(
            value=session.location.search, visible=False, css_classes=["address"]
        )
        self.dataset = pn.widgets.Select(width=220, align="center")
        tabs = {"3D stack" if name == "stack" else name.title(): name for name in self.kinds}
        self.tab = pn.widgets.RadioButtonGroup(options=tabs, align="center", stylesheets=[_TABS])
        header = pn.Row(_light("<big><b>stkit</b></big>"), self.dataset, self.tab, self.address, pn.HSpacer())
        header.param.update(styles={"background": "#12344d"}, sizing_mode="stretch_width", height=54)
        typed = pn.widgets.TextInput(placeholder="Your name, for edits", align="center", width=170)
        if user:
            header.append(_light(f'{page.text(user, "name", "span")} · <a href="logout">Log out</a>'))
        elif edit:
            header.append(typed)
        self.who = (lambda: user or str(typed.value)) if edit else None
        self.follow_address(session.location.search)
        self.page = pn.Template(_PAGE, items={"header": header, **self.bodies})
        self.page.add_variable("names", list(self.kinds))
        self.page.add_variable("first", self.place[1])

        pn.bind(self.follow_address, self.address, watch=True)
        pn.bind(lambda dataset: self.switch(dataset, self.place[1]), self.dataset, watch=True)
        pn.bind(lambda name: self.switch(self.place[0], name), self.tab, watch=True)
        self.address.jscallback(value=_PUSH)
        self.tab.jscallback(active=_SHOW)
        session.curdoc.js_on_event("document_ready", CustomJS(code=_READY))
        session.curdoc.js_on_event("connection_lost", CustomJS(code=_LOST))
        session.curdoc.on_change(lambda _: setattr(self, "busy", True))
        session.onload(lambda: session.add_periodic_callback(self.tick, 1000))

    def follow_address(self, search: str) -> None:
        if search != self.search:
            self.search, link = search, dict(parse_qsl(search.lstrip("?")))
            self.carried = {"gene": link["gene"]} if "gene" in link else {}
            first = next(iter(self.catalog.folders()), "")
            self.show(link.pop("dataset", first), link.pop("view", "domains"), link)

    def switch(self, dataset: str, name: str) -> None:
        if (dataset, name) != self.place:
            self.show(dataset, name, self.link(dataset, name))
            self.record()

    def link(self, dataset: str, name: str) -> dict[str, str]:
        """A view as it was left, with the gene taken along."""
        return self.left.get((dataset, name), {}) | self.carried

    def show(self, dataset: str, name: str, link: Mapping[str, str], notice: str = "") -> None:
        if name not in self.kinds:
            name, notice = "domains", f"This server has no view {name!r}. This is Domains."
        version = self.catalog.version(dataset)
        if (dataset, version[0]) != (self.place[0], self.version[0]):
            self.views.clear()
            for body in self.bodies.values():
                body.objects = [Text("Loading…")]
        self.place, self.version = (dataset, name), version
        self.list_places()
        if view := self.open(name, link, notice):
            self.left[self.place] = view.state

    def open(self, name: str, link: Mapping[str, str], notice: str = "") -> View | None:
        """Bring a view to what `link` says, building it if need be."""
        body, kept = self.bodies[name], self.views.setdefault(name, None)
        try:
            self.catalog.load(self.place[0])  # for the newest edits
            view = kept or self.kinds[name](self.catalog, self.place[0], self.who)
        except InputError as error:
            self.views[name], body.objects = None, [Text(error, "box stkit-bad")]
            return None
        refused = view.open(link)
        view.notice.say(f"{notice} {refused}".strip())
        if not kept:
            self.views[name], body.objects, view.after_action = view, [view], self.record
        return view

    def list_places(self) -> None:
        (dataset, view), names = self.place, {name: name for name in self.catalog.folders()}
        options = names if dataset in names else {"Choose a dataset": dataset} | names
        self.dataset.param.update(options=options, value=dataset)
        self.tab.value = view

    def record(self) -> None:
        """Put the state of the page in its address."""
        dataset, name = self.place
        before = self.left.get(self.place, {})
        self.left[self.place] = state = view.state if (view := self.views[name]) else {}
        if "gene" in state and state["gene"] != before.get("gene"):
            self.carried = {"gene": state["gene"]}
        given = {key: value for key, value in state.items() if value}
        self.search = "?" + urlencode({"dataset": dataset, "view": name} | given)
        self.address.value = self.search

    def tick(self) -> None:
        """Take in a rerun, a withdrawal or someone's edit. Failing those, use a pause to prepare."""
        self.list_places()
        dataset, name = self.place
        view, version, busy = self.views[name], self.catalog.version(dataset), self.busy
        waiting, self.busy = [own for own in self.kinds if own not in self.views], False
        if version[0] != self.version[0] or (version != self.version and not view):
            notice = "The results have changed on disk. These are the new ones."
            self.show(dataset, name, self.link(dataset, name), notice)
        elif version != self.version and view:
            self.version = version
            view.update(lambda: self.catalog.load(dataset))
        elif waiting and view and not busy:
            self.open(waiting[0], self.link(dataset, waiting[0]))
        elif view and not busy:
            _rehearse()


@cache
def _rehearse() -> None:
    """Load, on a toy tissue, the libraries and compiled code that a first test, surface or PDF would wait for."""
    toy = datasets.layered_tissue(n_slices=2, n_spots=40, n_genes=8, posed=False)
    tl.markers(toy, keys.LABEL)
    surface(np.c_[toy.obsm[keys.SPATIAL], toy.obs[keys.SLICE_Z]], np.ones(toy.n_obs, bool))
    pl.to_bytes(pl.spatial(toy, keys.LABEL))


def _light(markup: str) -> pn.pane.HTML:
    """Markup for the dark header."""
    return pn.pane.HTML(
        markup, align="center", margin=(0, 14, 0, 24), stylesheets=[":host, a { color: white; }"]
    )
