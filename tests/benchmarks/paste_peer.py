"""Time paste-bio on h5ad slices, and print one line of JSON. Runs in paste-bio's own environment.

Usage: python paste_peer.py pair|center SLICE.h5ad...
"""

import json
import re
import sys
import time
from pathlib import Path

import anndata
import numpy as np
import paste

mode, *paths = sys.argv[1:]
slices = [anndata.read_h5ad(path) for path in paths]
start = time.perf_counter()
if mode == "pair":
    a, b = slices
    guess = paste.match_spots_using_spatial_heuristic(a.obsm["spatial"], b.obsm["spatial"], use_ot=True)
    paste.pairwise_align(a, b, alpha=0.1, G_init=guess, norm=True)
else:
    paste.center_align(
        slices[0].copy(), slices, np.full(len(slices), 1 / len(slices)), random_seed=0, norm=True
    )
seconds = time.perf_counter() - start
peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20
print(json.dumps({"seconds": seconds, "gb": peak}))
