"""Size and time of the report, time to switch gene in a browser, and the memory of ten visitors."""

import shutil
import socket
import subprocess
import sys

import anndata
import numpy as np
import psutil
from playwright.sync_api import sync_playwright
from scipy import sparse

from stkit import datasets, io, report
from stkit.pipeline import Options, run
from tests.benchmarks.measure import DATA, saved, seconds

COPIES = 100
FIGURES = "[...Bokeh.index.all_views()].filter(view => view.model.type == 'Figure')"
IDLE = "window.Bokeh?.documents?.length && Bokeh.documents.every(doc => doc.is_idle)"
# From the choice of a gene until all four figures have it and two more frames have been painted
SWITCH = f"""async gene => {{
    const frame = () => new Promise(requestAnimationFrame), start = performance.now();
    [...Bokeh.documents[0].all_models].find(model => model.type.endsWith("AutocompleteInput")).value = gene;
    const figures = {FIGURES};
    while (!figures.every(view => view.model.title.text.startsWith(gene + ","))) await frame();
    await frame(); await frame();
    return (performance.now() - start) / 1000;
}}"""


def enlarged(small):
    random, large = np.random.default_rng(0), anndata.concat([small] * COPIES, merge="same", index_unique="-")
    for key in large.obsm:
        if key.startswith("spatial") or key == "X_umap":
            large.obsm[key][:, :2] += random.normal(0, 0.005 * np.ptp(small.obsm[key][:, 0]), (len(large), 2))
    large.obsp = {key: sparse.block_diag([plan / COPIES] * COPIES, "csr") for key, plan in small.obsp.items()}
    large.uns = small.uns
    return large


def prepared(work):
    """A run on DLPFC, and one on 10,000 simulated cells that is repeated a hundred times with jitter."""
    options = Options(template=None, n_domains=7)
    yield run(io.sources(sorted(DATA.glob("dlpfc/*.h5ad"))), work / "dlpfc", options)
    tissue = datasets.layered_tissue(n_slices=2, n_spots=5050, n_genes=300, cells=True, bend=0.03)
    small = run(io.sources(saved(work, [tissue])), work / "cells", options)
    for name in ("results.h5ad", "center.h5ad"):
        io.save(enlarged(io.load(small / name)), work / "million" / name)
    shutil.copy(small / "metrics.csv", work / "million")
    yield work / "million"


def dashboards(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = psutil.Popen(
        [sys.executable, "-m", "stkit", "serve", folder, "--port", str(port)], stdout=subprocess.PIPE
    )
    try:
        server.stdout.readline()
        with sync_playwright() as playwright:
            browser, memory = playwright.chromium.launch(executable_path=shutil.which("chromium")), []
            for visitor in range(10):
                page = browser.new_page(viewport={"width": 1366, "height": 800})
                page.goto(f"http://localhost:{port}/?view=markers", timeout=120_000)
                page.wait_for_function(IDLE, timeout=120_000)
                if not visitor:
                    names = anndata.read_h5ad(folder / "center.h5ad", backed="r").var_names
                    times = [page.evaluate(SWITCH, gene) for gene in names[10:120:10]]
                memory.append(server.memory_info().rss / 1e6)
    finally:
        server.terminate()
    return {"Switch gene, s": np.median(times), "1 visitor, MB": memory[0], "10 visitors, MB": memory[-1]}


def pages(work):
    for folder in prepared(work):
        row = {"Result": folder.name, "Report, s": seconds(report.build, folder)}
        yield row | {"Report, MB": (folder / "report.html").stat().st_size / 1e6} | dashboards(folder)


PARTS = [pages]
