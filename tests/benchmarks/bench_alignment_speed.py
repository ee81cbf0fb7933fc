"""Alignment speed beside paste-bio. Usage: python -m tests.benchmarks.bench_alignment_speed [PART...]"""

import json
import logging
import os
import re
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anndata
import pandas as pd

import stkit
from tests import cases
from tests.benchmarks.measure import json_from, paste


def worker(mode, repeats, *paths):
    """In a fresh process: the first call, with imports, and the median of later ones."""
    a, b = map(anndata.read_h5ad, paths)
    seconds = []
    for _ in range(1 + int(repeats)):
        start = time.perf_counter()
        pair = stkit.tl.align_pair(a, b, **cases.PASTE if mode == "paste" else {})
        seconds.append(time.perf_counter() - start)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
    print(
        json.dumps(
            {
                "first": seconds[0],
                "later": median(seconds[1:] or seconds),
                "gb": peak,
                "verdict": pair.verdict,
            }
        )
    )


def ours(folder, a, b, mode, repeats=3):
    return json_from(sys.executable, "-m", __spec__.name, "worker", mode, repeats, *save(folder, a, b))


def save(folder, *slices):
    for number, side in enumerate(slices):
        stkit.io.save(side, folder / f"{number}.h5ad")
    return [folder / f"{number}.h5ad" for number in range(len(slices))]


def side_by_side(folder, name, slices, modes):
    for number, (a, b) in enumerate(pairwise(slices), 1):
        peer = paste("pair", *save(folder, a, b))
        for mode in modes:
            found = ours(folder, a, cases.moved(b, number)[0], mode)
            row = {
                "pair": f"{name} {number}",
                "mode": mode,
                "paste-bio s": peer["seconds"],
                "paste-bio GB": peer["gb"],
            }
            yield (
                row
                | found
                | {"ratio": peer["seconds"] / found["later"], "first ratio": peer["seconds"] / found["first"]}
            )


def dlpfc(folder):
    yield from side_by_side(
        folder, "DLPFC", cases.dlpfc(Path(os.environ["STKIT_DATA"])), ("paste", "default")
    )


def tumours(folder):
    data = Path(os.environ["STKIT_DATA"])
    for name, slices in {
        "Ståhl": cases.stahl(data),
        "A": cases.her2(data, "A"),
        "G": cases.her2(data, "G"),
    }.items():
        yield from side_by_side(folder, name, slices, ("paste",))


def cells(folder):
    for size in (10_000, 100_000, 1_000_000):
        a, b = cases.simulated(n_spots=size, n_genes=300, cells=True, bend=0.02)
        yield {"cells": a.n_obs} | ours(folder, a, b, "default", repeats=int(size < 1_000_000))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    if sys.argv[1:2] == ["worker"]:
        sys.exit(worker(*sys.argv[2:]))
    for part in (dlpfc, tumours, cells):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as scratch:
                print(
                    f"\n### {part.__name__}\n\n{pd.DataFrame(part(Path(scratch))).round(2).to_string(index=False)}",
                    flush=True,
                )
