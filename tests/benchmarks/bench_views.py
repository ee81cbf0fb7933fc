"""How long a visitor waits for each dashboard action in a browser, and the memory of ten visitors.

It runs on DLPFC and on a million bins, or on copies of the finished runs that STKIT_RUNS lists.
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from stkit import io
from stkit.pipeline import Options, run
from tests import cases
from tests.benchmarks.fine_bins import fine_bins
from tests.benchmarks.measure import DATA, saved
from tests.conftest import OFFLINE, Tab

# Notes the visitor's last input, and the frame after the last thing that followed: an answer or a long task.
CLOCK = """
window.asked = 0
const paint = () => requestAnimationFrame(() => requestAnimationFrame(() => window.answered = performance.now()))
for (const kind of ["pointerup", "keydown", "input", "wheel", "popstate"])
    addEventListener(kind, () => { window.asked = performance.now(); paint() }, true)
new PerformanceObserver(paint).observe({type: "longtask"})
window.WebSocket = class extends WebSocket {
    constructor(...given) {
        super(...given)
        this.addEventListener("message", ({data}) => /"(events|doc)"/.test(data) && paint())
    }
}
"""
# A visitor who never pauses, and for whom nothing is drawn ahead
HURRY = "window.hurry = setInterval(() => window.Bokeh?.documents[0]?.set_title(String(Date.now())), 600)"
VIEWS = ["Markers", "Alignment", "Benchmarks", "Annotate", "3D stack"]


def finished_runs(work):
    for folder in map(Path, filter(None, os.environ.get("STKIT_RUNS", "").split(os.pathsep))):
        yield shutil.copytree(
            folder, work / folder.name, ignore=shutil.ignore_patterns(".stkit", "edits.json")
        )
    if not os.environ.get("STKIT_RUNS"):
        yield run(io.sources(sorted(DATA.glob("dlpfc/*.h5ad"))), work / "dlpfc", Options(template=None))
        files = saved(work, [fine_bins(section) for section in cases.dlpfc(DATA)[:2]])
        yield run(io.sources(files), work / "million", Options(template=None))


@contextmanager
def serving(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "stkit", "serve", folder, "--port", str(port), "--edit"]
    server = psutil.Popen(command, stdout=subprocess.PIPE)
    try:
        server.stdout.readline()
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
            yield server, f"http://localhost:{port}/", browser
    finally:
        server.terminate()


def press(tab, name):
    tab.page.get_by_role("button", name=name, exact=True).click()


def arrival(tab, url):
    """Loads the page and goes through its tabs without a pause. Yields the name of each step."""
    yield "Load the page", tab.page.goto(url)
    for view in VIEWS:
        yield f"Open {view}, with no pause before", press(tab, view)


def actions(tab):
    """Does one thing after another on a page whose views have been drawn, and yields the name of each."""
    page, view = tab.page, tab.page.locator("section:not([inert])")

    def control(label):
        return view.get_by_label(label, exact=True)

    def choose(label, index):
        control(label).select_option(index=index % control(label).locator("option").count())

    def enter(label, text):
        control(label).fill(text)
        page.keyboard.press("Enter")

    def zoom(title):
        page.mouse.move(*tab.point(title, 0.5, 0.5))
        page.mouse.wheel(0, -300)

    boxes, genes = view.get_by_role("checkbox"), view.locator(".tabulator-cell[tabulator-field=gene]")
    yield "Domains: recolour", choose("Colour by", 1)
    yield "Domains: colour by gene", choose("Colour by", -1)
    yield "Domains: lasso", tab.lasso("UMAP", 0.1, 0.5)
    yield "Domains: clear the lasso", press(tab, "Clear the lasso")
    yield "Domains: zoom", zoom("")
    yield "Domains: slices", boxes.last.uncheck()
    yield "Back", page.evaluate("history.back()")
    yield "Open Markers", press(tab, "Markers")
    yield "Markers: gene in the table", genes.nth(1).click()
    yield "Markers: typed gene", enter("Gene", genes.nth(2).inner_text())
    yield "Markers: filter", choose("Group", 1)
    yield "Markers: slice", choose("Slice", control("Slice").evaluate("menu => menu.selectedIndex + 1"))
    yield "Markers: violins", choose("Violins by", 1)
    yield "Markers: table", choose("Table of", -1)
    yield "Open Alignment", press(tab, "Alignment")
    yield "Alignment: positions", choose("Positions", 0)
    yield "Alignment: recolour", choose("Colour by", 0)
    if control("Pair").locator("option").count() > 1:
        yield "Alignment: pair", choose("Pair", 1)
    yield "Alignment: show landmarks", boxes.check()
    page.get_by_placeholder("Your name").fill("benchmark")
    for (title, _), step in zip(tab.plots(), ("first", "second"), strict=False):
        yield f"Alignment: landmark, {step} click", page.mouse.click(*tab.point(title, 0.5, 0.5))
    yield "Open 3D stack", press(tab, "3D stack")
    yield "3D stack: recolour", choose("Colour by", 1)
    yield "3D stack: positions", choose("Positions", 1)
    yield "3D stack: surface", choose("Surface of", 1)
    yield "Open Benchmarks", press(tab, "Benchmarks")
    yield "Benchmarks: step", choose("Step", 1)
    yield "Open Annotate", press(tab, "Annotate")
    control("Number of domains").fill("5")
    yield "Annotate: cut", press(tab, "Use this number")
    yield "Annotate: first tick, with markers", control("1").check()
    yield "Annotate: split", press(tab, "Split")
    for name, span in {"left": (0.2, 0.4), "right": (0.6, 0.8)}.items():
        yield "Annotate: lasso, with markers", tab.lasso("", *span)
        enter("Name", name)
        yield "Annotate: name", press(tab, "Name or merge")
    yield "Annotate: spread", press(tab, "Spread marks to all slices")
    yield "Annotate: undo", press(tab, "Undo")
    yield "Open Domains, after edits", press(tab, "Domains")
    yield "Save a figure as PDF", press(tab, "PDF")


def cpu_seconds(server):
    """The processor time so far of the server, and of the browser."""
    browser = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            browser += sum(process.cpu_times()[:2]) * ("chrom" in process.name())
    return sum(server.cpu_times()[:2]), browser


def wait_for_rest(server, tab, seconds=1):
    """Until the server has done nothing, and the page has painted nothing new, for this long."""
    last, painted = None, "new Promise(requestAnimationFrame).then(() => window.answered)"
    while server.cpu_percent(seconds) > 5 or last != (last := tab.page.evaluate(painted)):
        pass


def timed(server, tab, steps):
    """Seconds from each step to the last paint that it causes, and the processor time, Playwright's included."""
    before = cpu_seconds(server)
    for name, _ in steps:
        wait_for_rest(server, tab)
        seconds, after = tab.page.evaluate("(answered - asked) / 1000"), cpu_seconds(server)
        used = {"Server CPU, s": after[0] - before[0], "Browser CPU, s": after[1] - before[1]}
        yield {"Action": name, "Seconds": seconds} | used
        before = after


def visit(server, url, browser):
    (tab := Tab(browser)).page.add_init_script(CLOCK)
    tab.open(url)
    wait_for_rest(server, tab, 3)  # the pause in which the other views are drawn
    yield from timed(server, tab, actions(tab))
    assert not tab.faults
    tab.page.add_init_script(HURRY)
    yield from timed(server, tab, arrival(tab, url))


def dashboards(work):
    for folder in finished_runs(work):
        with serving(folder) as served:
            yield from ({"Result": folder.name} | row for row in visit(*served))


def visitors(work):
    for folder in finished_runs(work):
        with serving(folder) as (server, url, browser):
            memory = []
            for _ in range(10):
                (tab := Tab(browser)).open(url)
                wait_for_rest(server, tab, 3)
                memory.append(server.memory_info().rss / 1e6)
            yield {"Result": folder.name, "MB, one visitor": memory[0], "MB, ten visitors": memory[-1]}


PARTS = [dashboards, visitors]
