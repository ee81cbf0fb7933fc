"""BANKSY's domains, in its own environment: python banksy_peer.py FOLDER N_DOMAINS cells|spots

It needs pybanksy 1.3.5, harmonypy 0.0.10, scanpy and igraph. FOLDER holds one .npz of `x` and `xy` a slice, and
gets result.npz, with `labels` and the `seconds` taken after imports.
"""

import random
import sys
import time
from pathlib import Path

import anndata
import harmonypy
import igraph
import numpy as np
import pandas as pd
import scanpy
from banksy.embed_banksy import generate_banksy_matrix
from banksy.initialize_banksy import initialize_banksy
from scipy import sparse
from sklearn.decomposition import PCA

folder, wanted = Path(sys.argv[1]), int(sys.argv[2])
n_neighbours, mixing = {"cells": (15, 0.8), "spots": (18, 0.2)}[sys.argv[3]]  # as its authors advise
NO_PLOTS = {f"plt_{name}": False for name in ("edge_hist", "nbr_weights", "theta", "agf_angles")}


def augmented(path):
    with np.load(path) as stored:
        side = anndata.AnnData(stored["x"], obsm={"xy": stored["xy"]})
    side.obs[["x", "y"]] = side.obsm["xy"]
    weights = initialize_banksy(side, ("x", "y", "xy"), n_neighbours, max_m=1, **NO_PLOTS)
    matrix = generate_banksy_matrix(side, weights, [mixing], max_m=1, verbose=False)[1]
    return np.nan_to_num(np.float32(matrix.X))


# scanpy imports and compiles on its first call, which is not timed.
scanpy.pp.neighbors(anndata.AnnData(np.random.default_rng(0).random((99, 3))), transformer="sklearn")
start = time.perf_counter()
matrices = [augmented(path) for path in sorted(folder.glob("slice*.npz"))]
z = PCA(20, random_state=0).fit_transform(np.concatenate(matrices))
if len(matrices) > 1:
    batches = pd.DataFrame({"slice": [str(n) for n, matrix in enumerate(matrices) for _ in matrix]})
    z = harmonypy.run_harmony(z, batches, "slice", verbose=False).Z_corr.T
embedded = anndata.AnnData(z)
scanpy.pp.neighbors(embedded, 50, use_rep="X", transformer="sklearn")
upper = sparse.triu(embedded.obsp["connectivities"], format="coo")
graph = igraph.Graph(len(z), list(zip(upper.row.tolist(), upper.col.tolist(), strict=True)))
bounds, best = np.log([0.005, 3]), None
for _ in range(12):  # bisect the log resolution
    random.seed(0)
    found = graph.community_leiden("modularity", upper.data.tolist(), np.exp(bounds.mean()))
    if best is None or abs(len(found) - wanted) < abs(len(best) - wanted):
        best = found
    if len(found) == wanted:
        break
    bounds[int(len(found) > wanted)] = bounds.mean()
np.savez(folder / "result.npz", labels=best.membership, seconds=time.perf_counter() - start)
