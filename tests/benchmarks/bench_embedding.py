"""Quality, ablation and speed of the embedding."""

import anndata
import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.utils.extmath import randomized_svd

from stkit import datasets, io, pp, tl
from stkit._core.points import averager
from tests import cases
from tests.benchmarks.measure import DATA, fresh, paste_on_dlpfc, peak_gb, seconds

SEEDS = range(5)
PAIR, BARISTA = "dlpfc/15167[45].h5ad", "visual_cortex/baristaseq_?.h5ad"
STARMAP_LAYERS = {"L1": "I", "L2/3": "II/III", "L4": "IV", "L5": "V", "L6": "VI", "cc": "wm"}
ABLATIONS = {
    "Defaults": {},
    "No couplings": {"use_alignment": False},
    "Uniform views": {"communities": "none"},
    "No spatial term": {"spatial_weight": 0},
    "No triplets": {"triplet_weight": 0},
    "No reconstruction": {"reconstruction_weight": 0},
    "No training": {"steps": 0},
}


def aligned(adata):
    tl.align(adata)
    return adata


def summary(runs):
    """The mean of each figure over seeds, with the lowest in brackets."""
    return {
        name: f"{v.mean():.3f}" + f" ({v.min():.3f})" * (len(v) > 1) for name, v in pd.DataFrame(runs).items()
    }


def fit(adata, extra=lambda adata: {}, max_spots=12_000, seeds=SEEDS, **settings):
    runs = []
    for seed in seeds:
        tl.embed(adata, rng=seed, **settings)
        tl.domains(adata, n_domains=adata.obs["label"].nunique(), rng=seed)
        runs.append(dict(tl.integration_scores(adata, max_spots=max_spots).to_numpy()) | extra(adata))
    return summary(runs)


def with_baselines(name, adata, **options):
    yield {"Data": name, "method": "stkit"} | fit(adata, **options)
    yield from tl.benchmark(adata, max_spots=12_000).query("method != 'stkit'").to_dict("records")


def layers_in_order(adata):
    tree = tl.paga(adata, "label").query("in_tree")
    return {"PAGA in order": float(list(tree["target"]) == [*tree["source"][1:], "WM"])}


def transfer(adata):
    """The share of the last slice's spots whose domain, in the other slices, is mostly their own layer."""
    obs = adata.obs.astype({"label": object, "domain": object})
    last = obs["slice"] == obs["slice"].cat.categories[-1]
    layer = obs[~last].groupby("domain")["label"].agg(lambda labels: labels.mode()[0])
    scores = {"same layer": (obs["domain"][last].map(layer) == obs["label"][last]).mean()}
    if (hpc := obs["label"] == "HPC").any():
        own = obs["domain"] == obs["domain"][hpc].mode()[0]
        scores |= {"HPC in its domain": own[hpc].mean(), "its share HPC": hpc[own].mean()}
        scores["its share STARmap"] = last[own].mean()
    return scores


def binned(adata, width):
    xy = adata.obsm["spatial"]
    square = np.unique(np.floor(xy / width), axis=0, return_inverse=True)[1].ravel()
    mean = averager(square)
    spots = anndata.AnnData(mean.sign() @ adata.X, var=adata.var, obsm={"spatial": mean @ xy})
    spots.obs["label"] = adata.obs["label"].groupby(square).agg(lambda labels: labels.mode()[0]).to_numpy()
    return spots


def dlpfc(_):
    adata = aligned(cases.sections(DATA, "dlpfc/*.h5ad"))
    for use in (True, False):
        yield {"Aligned": use} | fit(adata, layers_in_order, 3000, use_alignment=use)


def pair(_):
    adata = aligned(cases.sections(DATA, PAIR))
    for use in (True, False):
        yield {"Aligned": use} | fit(adata, plain_mixture, use_alignment=use)


def plain_mixture(adata):
    """ARI as the peers' figures were taken: scikit-learn's tied mixture, over five of its seeds."""
    known, z = adata.obs["label"].notna().to_numpy(), adata.obsm["X_tacos"].astype(float)
    found = (GaussianMixture(7, covariance_type="tied", random_state=n).fit_predict(z) for n in range(5))
    scores = [adjusted_rand_score(adata.obs["label"][known], labels[known]) for labels in found]
    return {"ARI, plain mixture": np.mean(scores)}


def paper(_):
    adata = cases.sections(DATA, PAIR)
    yield {"Batch": 128} | fit(adata, plain_mixture, seeds=[0], preset="paper")


def paper_in_large_batches(_):
    options = {"preset": "paper", "batch_size": 2048, "patience": 1500}
    yield {"Batch": 2048} | fit(cases.sections(DATA, PAIR), plain_mixture, seeds=[0], **options)


def cells(_):
    patterns = {
        "BaristaSeq": BARISTA,
        "STARmap": "visual_cortex/starmap.h5ad",
        "seqFISH": "seqfish_embryo/*.h5ad",
    }
    for name, pattern in patterns.items():
        yield from with_baselines(name, cases.sections(DATA, pattern))


def platforms(_):
    first, second, third = cases.baristaseq(DATA)
    starmap = io.read_slice(DATA / "visual_cortex/starmap.h5ad")
    layers = {name: f"VISp_{layer}" for name, layer in STARMAP_LAYERS.items()}
    starmap.obs["label"] = starmap.obs["label"].cat.rename_categories(layers)
    for name, slices in {
        "BaristaSeq 2 with STARmap": [second, starmap],
        "All BaristaSeq with STARmap": [first, second, third, starmap],
        "Cells with 55 µm spots": [first, third, binned(second, 55)],
    }.items():
        yield from with_baselines(name, io.combine(dict(enumerate(slices))), extra=transfer)


def held_out_errors(adata, seed):
    """Independent of `tl.check_denoising`: whole slices, a full embedding and every gene."""
    half = adata.copy()
    half.X.data = np.float32(np.random.default_rng(seed).binomial(half.X.data.astype(int), 0.5))
    x, truth = (pp.log_normalize(counts).toarray() for counts in (half.X, adata.X - half.X))
    tl.embed(half, rng=seed)
    u, s, v = randomized_svd(x - x.mean(axis=0), 15, random_state=seed)
    around, xy = np.empty_like(x), adata.obsm["spatial"]
    for rows in adata.obs.groupby("slice", observed=True).indices.values():
        around[rows] = sum(x[rows[near]] for near in KDTree(xy[rows]).query(xy[rows], 15)[1].T) / 15
    guesses = {
        "stkit": tl.denoise(half, genes=half.var_names, rng=seed).X,
        "Rank-15 PCA": u * s @ v + x.mean(axis=0),
        "15-neighbour mean": around,
    }
    errors = {name: ((guess - truth) ** 2).mean(dtype=float) for name, guess in guesses.items()}
    return errors | {"Lead over the better, %": 100 * (1 - errors["stkit"] / min(list(errors.values())[1:]))}


def denoising(_):
    patterns = {
        "DLPFC": "dlpfc/*.h5ad",
        "HER2 A": "her2/A?.tsv.gz",
        "HER2 G": "her2/G?.tsv.gz",
        "BaristaSeq": BARISTA,
    }
    for name, pattern in patterns.items():
        adata = cases.sections(DATA, pattern)
        yield {"Data": name} | summary([held_out_errors(adata, seed) for seed in SEEDS])


def ablation(_):
    for name, adata in {
        "DLPFC": aligned(cases.sections(DATA, "dlpfc/*.h5ad")),
        "Simulated, 40 counts a spot": aligned(datasets.layered_tissue(depth=40)),
    }.items():
        for change, settings in ABLATIONS.items():
            yield {"Data": name, "Change": change} | fit(adata, max_spots=3000, **settings)


def on_the_pair():
    adata = cases.sections(DATA, PAIR)
    return seconds(lambda: tl.embed(adata))


def speed(_):
    found, peer = fresh(on_the_pair), paste_on_dlpfc(1)["seconds"]
    yield {"First call, s": found, "paste-bio's first pair, s": peer, "Share": found / peer}


def on_cells(count):
    tl.embed(datasets.layered_tissue(n_spots=100), steps=1)  # imports are not part of the ratio
    adata = datasets.layered_tissue(n_spots=count // 4, n_genes=300, cells=True)
    row = {
        "Cells": adata.n_obs,
        "Seconds": seconds(tl.embed, adata) + seconds(tl.domains, adata, n_domains=6),
    }
    return row | {"Peak GB": peak_gb(), "ARI": adjusted_rand_score(adata.obs["label"], adata.obs["domain"])}


def scale(_):
    return [fresh(on_cells, count) for count in (100_000, 1_000_000)]


PARTS = [dlpfc, pair, paper, paper_in_large_batches, cells, platforms, denoising, ablation, speed, scale]
