"""Domains on twelve tissues, beside neighbour-averaged PCA and BANKSY (if STKIT_BANKSY_PYTHON is set).

The peers are told whether the data are spots or cells, and get fine bins summed into squares of 64 µm.
"""

import os
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import stkit
from stkit._core.neighbours import links, spatial_neighbours
from stkit._core.points import averager
from tests.benchmarks.fine_bins import fine_bins
from tests.benchmarks.measure import DATA, fresh, peak_gb, seconds

# The files of each tissue. Several patterns are analysed one by one, and their scores averaged.
TISSUES = {
    "DLPFC": ["dlpfc/*"],
    "DLPFC, other donor": ["dlpfc_other_donor/*"],
    "BaristaSeq": ["visual_cortex/baristaseq_*"],
    "STARmap": ["visual_cortex/starmap"],
    "Hypothalamus": ["hypothalamus_series/*"],
    "Olfactory bulb": ["olfactory_bulb/rep12"],
    "Heart": ["heart/*"],
    "Drosophila": ["drosophila/*"],
    "HER2 tumours": [f"her2_annotated/{name}" for name in ("A1", "B1", "D1", "G2")],
    "Breast, from components": ["breast_visium/*"],
    "Spleen, from cell types": ["spleen_codex/*"],
    "Fine bins": ["dlpfc/151673"],
}
CELLS = {"BaristaSeq", "STARmap", "Hypothalamus", "Spleen, from cell types"}
SEEDS = range(3)


def load(tissue, pattern):
    slices = {path.stem: anndata.read_h5ad(path) for path in sorted(DATA.glob(f"{pattern}.h5ad"))}
    if tissue == "Fine bins":
        slices = {name: fine_bins(section) for name, section in slices.items()}
    adata = anndata.concat(slices, label="slice", index_unique="-")
    if not adata.n_vars and "X_pca" not in adata.obsm:
        adata.obsm["X_pca"] = pd.get_dummies(adata.obs["cell_type"]).to_numpy(np.float32)
    return adata


def ari(adata, found):
    known = adata.obs["label"].notna().to_numpy()
    return adjusted_rand_score(adata.obs["label"][known].astype(str), np.asarray(found)[known])


def ours(adata, rng=0):
    """Domains with the labels' number given, and without."""
    key = "X_tacos" if adata.n_vars else "X_pca"
    if adata.n_vars:
        stkit.tl.embed(adata, rng=rng)
    for name, number in (("given", adata.obs["label"].nunique()), ("automatic", None)):
        stkit.tl.domains(adata, n_domains=number, embedding_key=key, key_added=name, rng=rng)
    return adata.obs["given"], adata.obs["automatic"]


def peer_inputs(tissue, adata):
    """Each slice's normalised counts of up to 2,000 variable genes and its positions, and each spot's row."""
    import scanpy

    x, xy, rows = adata.X, np.asarray(adata.obsm["spatial"], float)[:, :2], np.arange(adata.n_obs)
    numbers = adata.obs["slice"].cat.codes.to_numpy()
    if tissue == "Fine bins":
        rows = np.unique(xy // 64, axis=0, return_inverse=True)[1]
        mean = averager(rows)
        x, xy, numbers = mean.sign() @ x, mean @ (xy // 64), np.zeros(rows.max() + 1)
    if adata.n_vars:
        table = anndata.AnnData(x.astype(np.float32))
        scanpy.pp.normalize_total(table)
        if table.n_vars > 2000:
            scanpy.pp.filter_genes(table, min_cells=10)
            logged = scanpy.pp.log1p(table, copy=True)
            chosen = scanpy.pp.highly_variable_genes(logged, n_top_genes=2000, inplace=False)
            table = table[:, chosen["highly_variable"].to_numpy()]
    x = table.to_df().to_numpy() if adata.n_vars else adata.obsm["X_pca"]
    return [(x[numbers == number], xy[numbers == number]) for number in np.unique(numbers)], rows


def averaged_pca(slices, n_domains, cells, log, seed):
    """Means over 7 spots, or twice over 15 cells; 15 components; and a mixture with one shared covariance."""
    averaged = []
    for x, xy in slices:
        near = np.c_[np.arange(len(x)), spatial_neighbours(xy, [np.arange(len(x))], 14 if cells else 6)]
        step, x = links(near, 1 / near.shape[1], len(x)), np.log1p(x) if log else x
        x = step @ (x - x.mean(axis=0))
        averaged.append(step @ x if cells else x)
    z = PCA(15, random_state=seed).fit_transform(np.concatenate(averaged))
    mixture = GaussianMixture(n_domains, covariance_type="tied", reg_covar=1e-4, n_init=3, random_state=seed)
    return mixture.fit_predict(np.float64(z))


@cache
def banksy(tissue, pattern):
    """ARI, and seconds without imports or the choice of genes."""
    if "STKIT_BANKSY_PYTHON" not in os.environ:
        return np.nan, np.nan
    adata = load(tissue, pattern)
    slices, rows = peer_inputs(tissue, adata)
    with TemporaryDirectory() as folder:
        for number, (x, xy) in enumerate(slices):
            np.savez(Path(folder, f"slice{number:03}"), x=x, xy=xy)
        peer = os.environ["STKIT_BANKSY_PYTHON"], Path(__file__).with_name("banksy_peer.py")
        options = str(adata.obs["label"].nunique()), "cells" if tissue in CELLS else "spots"
        subprocess.check_output([*peer, folder, *options])
        with np.load(Path(folder, "result.npz")) as result:
            return ari(adata, result["labels"][rows]), float(result["seconds"])


def scores(tissue, pattern):
    adata = load(tissue, pattern)
    (slices, rows), n_domains = peer_inputs(tissue, adata), adata.obs["label"].nunique()
    given, automatic = np.mean([[ari(adata, found) for found in ours(adata, seed)] for seed in SEEDS], axis=0)
    baselines = [averaged_pca(slices, n_domains, tissue in CELLS, adata.n_vars > 0, seed) for seed in SEEDS]
    return {
        "stkit": given,
        "stkit, number not given": automatic,
        "Neighbour-averaged PCA": np.mean([ari(adata, found[rows]) for found in baselines]),
        "BANKSY": banksy(tissue, pattern)[0],
    }


def panel(_):
    """Pooled ARI against the published labels: the mean of three seeds, or one run of BANKSY."""
    table = pd.DataFrame(
        {
            tissue: pd.DataFrame([scores(tissue, each) for each in files]).mean()
            for tissue, files in TISSUES.items()
        }
    )
    for tissue, column in table.assign(Mean=table.mean(axis=1)).items():
        yield {"Tissue": tissue, **column}


def timed(tissue):
    adata = load(tissue, TISSUES[tissue][0])
    return seconds(ours, adata)


def million_bins():
    sections = {path.stem: anndata.read_h5ad(path) for path in sorted(DATA.glob("dlpfc/*.h5ad"))[:2]}
    adata = stkit.io.combine({name: fine_bins(section) for name, section in sections.items()})
    return {"Tissue": f"{adata.n_obs:,} bins", "stkit, s": seconds(ours, adata), "Peak GB": peak_gb()}


def speed(_):
    """Embedding and domains, as the first calls of a new process."""
    for tissue in ("DLPFC", "Hypothalamus"):
        own, peer = fresh(timed, tissue), banksy(tissue, TISSUES[tissue][0])[1]
        yield {"Tissue": tissue, "stkit, s": own, "BANKSY, s": peer, "Times faster": peer / own}
    yield fresh(million_bins)


PARTS = [panel, speed]
