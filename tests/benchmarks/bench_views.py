"""How long each dashboard action takes in a browser, and the memory of ten visitors.

It runs on DLPFC and on a million simulated cells, or on copies of the finished runs that STKIT_RUNS lists.
"""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright

from stkit import io
from stkit.pipeline import Options, run
from tests import cases
from tests.benchmarks.measure import DATA, saved
from tests.conftest import Tab

# Notes when the visitor last did something, and when the server's last message had been painted.
CLOCK = """
for (const kind of ["pointerup", "keydown", "input", "wheel"])
    addEventListener(kind, () => window.asked = performance.now(), true)
window.WebSocket = class extends WebSocket {
    constructor(...given) {
        super(...given)
        const paint = () => requestAnimationFrame(() => window.answered = performance.now())
        this.addEventListener("message", () => requestAnimationFrame(paint))
    }
}
"""


def finished_runs(work):
    for folder in map(Path, filter(None, os.environ.get("STKIT_RUNS", "").split(os.pathsep))):
        yield shutil.copytree(
            folder, work / folder.name, ignore=shutil.ignore_patterns(".stkit", "edits.json")
        )
    if not os.environ.get("STKIT_RUNS"):
        yield run(io.sources(sorted(DATA.glob("dlpfc/*.h5ad"))), work / "dlpfc", Options(template=None))
        files = saved(work, cases.simulated(n_spots=500_000, n_genes=300, cells=True, bend=0.02))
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
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            yield server, f"http://localhost:{port}/", browser
    finally:
        server.terminate()


def actions(tab):
    """Does one thing after another, and yields the name of each."""
    page = tab.page

    def choose(label, index):
        page.get_by_label(label, exact=True).select_option(index=index)

    def press(name):
        page.get_by_role("button", name=name, exact=True).click()

    def enter(label, text):
        page.get_by_label(label, exact=True).fill(text)
        page.keyboard.press("Enter")

    yield "Domains: recolour", choose("Colour by", 1)
    yield "Domains: lasso", tab.lasso("UMAP", 0.1, 0.5)
    yield "Open Markers", press("Markers")
    for row in (1, 2):
        yield "Markers: gene", page.locator(".tabulator-cell[tabulator-field=gene]").nth(row).click()
    yield "Markers: filter", choose("Group", 1)
    yield "Markers: slice", choose("Slice", 0)
    yield "Open Alignment", press("Alignment")
    yield "Alignment: positions", choose("Positions", 0)
    yield "Open 3D stack", press("3D stack")
    yield "3D stack: recolour", choose("Colour by", 1)
    yield "Open Benchmarks", press("Benchmarks")
    yield "Open Domains", press("Domains")
    page.get_by_placeholder("Your name").fill("benchmark")
    yield "Open Annotate", press("Annotate")
    page.get_by_label("Number of domains").fill("5")
    yield "Annotate: cut", press("Use this number")
    yield "Annotate: tick, with markers", page.get_by_label("1", exact=True).check()
    yield "Annotate: split", press("Split")
    for name, span in {"left": (0.2, 0.4), "right": (0.6, 0.8)}.items():
        yield "Annotate: lasso, with markers", tab.lasso("", *span)
        enter("Name", name)
        yield "Annotate: name", press("Name or merge")
    yield "Annotate: spread", press("Spread marks to all slices")
    yield "Annotate: undo", press("Undo")


def timed(server, tab):
    """Seconds from each action to the last paint that it causes, and the server's processor time."""
    used = sum(server.cpu_times()[:2])
    for name, _ in actions(tab):
        tab.page.wait_for_function("window.answered > window.asked")
        while server.cpu_percent(1.5) > 3:
            pass
        for _ in range(3):  # the browser may still be drawing
            tab.page.evaluate("new Promise(requestAnimationFrame)")
        seconds = tab.page.evaluate("(window.answered - window.asked) / 1000")
        yield {
            "Action": name,
            "Seconds": seconds,
            "Server CPU, s": -used + (used := sum(server.cpu_times()[:2])),
        }


def dashboards(work):
    for folder in finished_runs(work):
        with serving(folder) as (server, url, browser):
            (tab := Tab(browser)).page.add_init_script(CLOCK)
            tab.open(url)
            for row in timed(server, tab):
                yield {"Result": folder.name} | row
            alone = server.memory_info().rss
            for _ in range(9):
                Tab(browser).open(url)
            yield {
                "Result": folder.name,
                "Action": "Nine more visitors",
                "MB": (server.memory_info().rss - alone) / 1e6,
            }


PARTS = [dashboards]
