"""Alignment speed beside paste-bio."""

import os
from itertools import pairwise
from statistics import median

import anndata

import stkit
from tests import cases
from tests.benchmarks.measure import DATA, fresh, paste, paste_on_dlpfc, peak_gb, saved, seconds

MODES = {"PASTE's": cases.PASTE, "Defaults": {}}


def timed(paths, options, repeats=5, compiled_into=None):
    """The first call, with imports, and the median of later ones."""
    if compiled_into:
        os.environ["NUMBA_CACHE_DIR"] = str(compiled_into)
    a, b = map(anndata.read_h5ad, paths)
    first, *later = (seconds(lambda: stkit.tl.align_pair(a, b, **options)) for _ in range(1 + repeats))
    return {"Seconds": median(later or [first]), "First call": first, "Peak GB": peak_gb()}


def beside(peer, found):
    ratios = {
        "Ratio": peer["seconds"] / found["Seconds"],
        "First ratio": peer["seconds"] / found["First call"],
    }
    return {"paste-bio, s": peer["seconds"], "paste-bio, GB": peer["gb"]} | found | ratios


def dlpfc(folder):
    """The first pair, on which paste-bio is fastest."""
    a, b = cases.dlpfc(DATA)[:2]
    paths = saved(folder, [a, cases.moved(b, 1)[0]])
    for mode, options in MODES.items():
        yield {"Problem": mode} | beside(paste_on_dlpfc(1), fresh(timed, paths, options))


def compiling(folder):
    paths = saved(folder, cases.dlpfc(DATA)[:2])
    yield {"First call after installing, s": fresh(timed, paths, {}, 0, folder)["First call"]}


def tumours(folder):
    for name, slices in cases.tumours(DATA).items():
        for number, (a, b) in enumerate(pairwise(slices), 1):
            peer = sorted((paste("pair", [a, b]) for _ in range(3)), key=lambda run: run["seconds"])[1]
            found = fresh(timed, saved(folder, [a, cases.moved(b, number)[0]]), cases.PASTE)
            yield {"Pair": f"{name} {number}"} | beside(peer, found)


def cells(folder):
    for size in (10_000, 100_000, 1_000_000):
        slices = cases.simulated(n_spots=size, n_genes=300, cells=True, bend=0.02)
        yield {"Cells": slices[0].n_obs} | fresh(timed, saved(folder, slices), {}, int(size < 1_000_000))


PARTS = [dlpfc, compiling, tumours, cells]
