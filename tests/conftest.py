"""Real data, small finished runs, a server on loopback, and a browser that can reach nothing else."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from anndata import AnnData

import stkit
from stkit.pipeline import Options, run

SCRIPT = "<img src=x onerror=window.ran=1>"
MARKDOWN = "![i](x.png) {a} a/b"
LOCAL = ("file:", "data:", "blob:", "http://localhost:", "https://localhost:", "http://127.0.0.1:")
# Playwright's own way to refuse requests turns the cache off, which makes every page several times slower.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="session")
def names():
    """Names that would run, fetch, format or become a number if they were not kept as text."""
    slices = ["007", SCRIPT, MARKDOWN, "shuffled"]
    return SimpleNamespace(
        slices=slices, label="</script><b>WM", genes=["=1+1", SCRIPT, "{gene}"], script=SCRIPT
    )


@pytest.fixture(scope="session")
def runs(tmp_path_factory, names):
    """Folders by name.

    "full" has every step, two conditions, a tissue image and a slice that matches nothing. "lone" is one
    slice without labels. "aligned" is two slices without labels, with no other step.
    """
    root = tmp_path_factory.mktemp("runs {braces}")
    tissue = stkit.datasets.layered_tissue(n_spots=300, n_genes=40, crop=0.1, bend=0.03)
    tissue.var_names = [*names.genes, *tissue.var_names[3:]]
    tissue.obs["label"] = tissue.obs["label"].cat.rename_categories({"WM": names.label})
    parts = {}
    for number, name in enumerate(names.slices):
        own = tissue[tissue.obs["slice"] == f"s{number + 1}"]
        obs = own.obs[["label", "um_per_unit", "slice_z"]].assign(condition=["control", SCRIPT][number % 2])
        parts[name] = AnnData(
            own.X.copy(), obs=obs, var=own.var[[]], obsm={"spatial": own.obsm["spatial"].copy()}
        )
    np.random.default_rng(0).shuffle(parts["shuffled"].obsm["spatial"])
    pink = np.full((60, 60, 3), [240, 200, 220], np.uint8)
    entry = {"images": {"hires": pink}, "scalefactors": {"tissue_hires_scalef": 0.01}}
    parts["007"].uns["spatial"] = {"007": entry}

    def finish(folder, slices, **options):
        paths = [root / f"{folder}{number}.h5ad" for number in range(len(slices))]
        for path, name in zip(paths, slices, strict=True):
            part = parts[name].copy()
            part.obs = part.obs if folder == "full" else part.obs[[]]
            stkit.io.save(part, path)
        sources = stkit.io.sources(paths, names=slices)
        return run(sources, root / folder, Options(template=None, n_domains=4, **options))

    return {
        "full": finish("full", names.slices),
        "lone": finish("lone", names.slices[1:2]),
        "aligned": finish("aligned", names.slices[:2], steps=["align"]),
    }


@pytest.fixture(scope="session")
def results(runs):
    return {name: stkit.pl.Results.load(folder) for name, folder in runs.items()}


@pytest.fixture(scope="session")
def start_server():
    @contextmanager
    def start(folders, *options, port=None, **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = port or probe.getsockname()[1]
        command = [sys.executable, "-m", "stkit", "serve", *map(str, folders), "--port", str(port), *options]
        clean = {key: value for key, value in os.environ.items() if not key.startswith("STKIT_")}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=clean | environment) as process:
            try:
                assert f"localhost:{port}" in process.stdout.readline()
                yield SimpleNamespace(url=f"http://localhost:{port}/", port=port, process=process)
            finally:
                process.terminate()

    return start


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="browser tests need Playwright")
    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with api.sync_playwright() as playwright:
        if not found and not os.access(playwright.chromium.executable_path, os.X_OK):
            pytest.skip("Chromium is neither on PATH nor installed by Playwright")
        yield playwright.chromium.launch(executable_path=found, args=OFFLINE)


class Tab:
    """A page at laptop width that records every error, and every attempt to reach outside."""

    SHOWN = """[...Bokeh.index.all_views()].filter(view =>
        (view.plot_view ?? view).el?.checkVisibility?.({visibilityProperty: true}))"""
    # Everything that is drawn: each glyph's data, opacity and colour range, and Plotly's traces.
    DRAWN = """() => {
        const views = SHOWN;
        const glyphs = views.filter(view => view.model.type == "GlyphRenderer").map(({model}) =>
            [model.data_source.data, model.glyph.fill_alpha, model.glyph.fill_color?.transform?.high]);
        const traces = views.filter(view => view.model.type.endsWith("PlotlyPlot")).map(view =>
            view.container?._fullData?.map(trace => [trace.x, trace.z, trace.marker?.color]));
        const digest = array => array.reduce((sum, value, place) => sum + (value || 0) * (place % 7 + 1), 0);
        return JSON.stringify([glyphs, traces], (_, value) => ArrayBuffer.isView(value) ? digest(value) : value);
    }""".replace("SHOWN", SHOWN)
    PLOTS = f"{SHOWN}.filter(view => view.model.type == 'Figure')"
    IDLE = """window.Bokeh?.documents?.length >= Math.max(1, document.querySelectorAll('.stkit-plot').length)
        && Bokeh.documents.every(doc => doc.is_idle)"""

    def __init__(self, browser):
        # The TLS test signs its own certificate.
        context = browser.new_context(viewport={"width": 1280, "height": 900}, ignore_https_errors=True)
        self.page, self.faults = context.new_page(), []
        self.page.set_default_timeout(90_000)
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        self.page.on("request", lambda sent: sent.url.startswith(LOCAL) or self.faults.append(sent.url))

    def open(self, url):
        self.page.goto(url)
        self.page.wait_for_function(self.IDLE)
        assert not self.page.get_by_text("Traceback").count()
        return self.page

    def drawn(self):
        return self.page.evaluate(self.DRAWN)

    def plots(self):
        """Each plot's title, and whether it was given room."""
        return self.page.evaluate(
            f"{self.PLOTS}.map(view => [view.model.title.text, view.frame.bbox.width > 100])"
        )

    def point(self, title, x, y):
        """The place on the screen that lies at these shares of a plot's frame."""
        locate = f"""([title, x, y]) => {{
            const view = {self.PLOTS}.find(view => view.model.title.text.startsWith(title));
            view.el.scrollIntoView({{block: "nearest"}});
            const box = view.el.getBoundingClientRect(), frame = view.frame.bbox;
            return [box.x + frame.x + x * frame.width, box.y + frame.y + y * frame.height];
        }}"""
        return self.page.evaluate(locate, [title, x, y])

    def lasso(self, title, left, right):
        """Drag around a band of a plot, from top to bottom."""
        self.page.mouse.move(*self.point(title, left, 0.02))
        self.page.mouse.down()
        for x, y in [(right, 0.02), (right, 0.98), (left, 0.98)]:
            self.page.mouse.move(*self.point(title, x, y), steps=3)
        self.page.mouse.up()

    @contextmanager
    def redrawing(self):
        """The block must change what is drawn. Waits until it has, and the page has settled."""
        before = self.drawn()
        yield
        self.page.wait_for_function(f"before => ({self.DRAWN})() != before", arg=before, polling=200)
        while before != (before := self.drawn()) or self.page.locator(".pn-loading").count():
            self.page.wait_for_timeout(400)


@pytest.fixture
def new_tab(browser):
    tabs = []
    yield lambda: tabs.append(Tab(browser)) or tabs[-1]
    outcomes = [(tab.faults, tab.page.evaluate("window.ran")) for tab in tabs]
    for tab in tabs:
        tab.page.context.close()
    assert outcomes == [([], None)] * len(tabs)


@pytest.fixture
def tab(new_tab):
    return new_tab()


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("STKIT_DATA"):
        pytest.skip("STKIT_DATA does not name the folder of real data")
    return Path(os.environ["STKIT_DATA"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb" or {"data_dir", "browser", "runs"} & set(
            getattr(item, "fixturenames", ())
        ):
            item.add_marker(pytest.mark.slow)
