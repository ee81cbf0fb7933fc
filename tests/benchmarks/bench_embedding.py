"""Quality, ablation and speed of the embedding, as Markdown tables. Data come from $STKIT_DATA.

python tests/benchmarks/bench_embedding.py {dlpfc,pair,paper,cells,platforms,denoising,ablation,speed,scale}
"""

import argparse
import os
import resource
import time
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.utils.extmath import randomized_svd

from stkit import datasets, io, pp, tl
from stkit.transport.points import averager

DATA = Path(os.environ.get("STKIT_DATA", "."))
BARISTA = ["baristaseq_1", "baristaseq_2", "baristaseq_3"]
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


def read(folder, names):
    return io.read_slices([DATA / folder / f"{name}.h5ad" for name in names])


def dlpfc(names=range(151673, 151677), aligned=False):
    adata = read("dlpfc", names)
    if aligned:
        tl.align(adata)
    return adata


def show(title, rows):
    """Print {row name: one dict of figures for each seed} as the mean, with the worst in brackets."""
    columns = list(dict.fromkeys(name for runs in rows.values() for name in runs[0]))
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, runs in rows.items():
        table = pd.DataFrame(runs).reindex(columns=columns)
        cells = [
            f"{v.mean():.3f}" + f" ({v.min():.3f})" * (len(v) > 1) if v.notna().any() else ""
            for _, v in table.items()
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def fit(adata, seeds, extra=lambda adata: {}, max_spots=10_000, **settings):
    runs = []
    for seed in seeds:
        tl.embed(adata, rng=seed, **settings)
        tl.domains(adata, n_domains=adata.obs["label"].nunique(), rng=seed)
        runs.append(dict(tl.integration_scores(adata, max_spots=max_spots).to_numpy()) | extra(adata))
    return runs


def baselines(adata):
    table = tl.benchmark(adata, max_spots=12_000).set_index("method").drop("stkit")
    return {name: [row.to_dict()] for name, row in table.iterrows()}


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


def bench_dlpfc(seeds):
    adata = dlpfc(aligned=True)
    options = {"Aligned": True, "Not aligned": False}
    show(
        "Four sections",
        {n: fit(adata, seeds, layers_in_order, 3000, use_alignment=use) for n, use in options.items()},
    )


def bench_pair(seeds):
    adata = dlpfc([151674, 151675], aligned=True)
    show(
        "151674 with 151675",
        {
            "Aligned": fit(adata, seeds, plain_mixture),
            "Not aligned": fit(adata, seeds, plain_mixture, use_alignment=False),
        },
    )


def plain_mixture(adata):
    """ARI as the peers' figures were taken: scikit-learn's tied mixture, over five of its seeds."""
    known, z = adata.obs["label"].notna().to_numpy(), adata.obsm["X_tacos"].astype(float)
    found = (GaussianMixture(7, covariance_type="tied", random_state=n).fit_predict(z) for n in range(5))
    scores = [adjusted_rand_score(adata.obs["label"][known], labels[known]) for labels in found]
    return {"ARI, plain mixture": np.mean(scores)}


def bench_paper(seeds):
    runs = fit(dlpfc([151674, 151675]), seeds, plain_mixture, preset="paper")
    show("151674 with 151675", {"Paper's preset": runs})


def bench_cells(seeds):
    for title, adata in {
        "BaristaSeq": read("visual_cortex", BARISTA),
        "STARmap": read("visual_cortex", ["starmap"]),
        "seqFISH embryos": read("seqfish_embryo", ["embryo1", "embryo2", "embryo3"]),
    }.items():
        show(title, {"stkit": fit(adata, seeds, max_spots=12_000)} | baselines(adata))


def bench_platforms(seeds):
    slices = {
        name: anndata.read_h5ad(DATA / "visual_cortex" / f"{name}.h5ad") for name in [*BARISTA, "starmap"]
    }
    layers = {name: f"VISp_{layer}" for name, layer in STARMAP_LAYERS.items()}
    slices["starmap"].obs["label"] = slices["starmap"].obs["label"].cat.rename_categories(layers)
    slices["spots"] = binned(slices["baristaseq_2"], 55)
    for title, names in {
        "BaristaSeq 2 with STARmap": ["baristaseq_2", "starmap"],
        "All BaristaSeq with STARmap": [*BARISTA, "starmap"],
        "Cells with 55 µm spots": ["baristaseq_1", "baristaseq_3", "spots"],
    }.items():
        adata = io.combine({name: slices[name] for name in names})
        show(title, {"stkit": fit(adata, seeds, transfer)} | baselines(adata))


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


def bench_denoising(seeds):
    def her2(names):
        places = [DATA / "her2" / f"{name}_selection.tsv" for name in names]
        return io.read_slices([DATA / "her2" / f"{name}.tsv.gz" for name in names], coordinates=places)

    data = {
        "DLPFC": dlpfc(),
        "HER2 A": her2([f"A{n + 1}" for n in range(6)]),
        "HER2 G": her2(["G1", "G2", "G3"]),
    }
    data["BaristaSeq"] = read("visual_cortex", BARISTA)
    show(
        "Mean squared error",
        {name: [held_out_errors(adata, seed) for seed in seeds] for name, adata in data.items()},
    )


def bench_ablation(seeds):
    shallow = datasets.layered_tissue(depth=40)
    tl.align(shallow)
    for title, adata in {"DLPFC": dlpfc(aligned=True), "Simulated, 40 counts a spot": shallow}.items():
        show(title, {name: fit(adata, seeds, max_spots=3000, **change) for name, change in ABLATIONS.items()})


def bench_speed(seeds):
    adata, start = dlpfc([151674, 151675]), time.perf_counter()
    tl.embed(adata)
    show("First call, with imports", {"151674 with 151675": [{"Seconds": time.perf_counter() - start}]})


def bench_scale(seeds):
    rows = {}
    tl.embed(datasets.layered_tissue(n_spots=100), steps=1)  # imports are not part of the ratio
    for n in (100_000, 1_000_000):
        adata = datasets.layered_tissue(n_spots=n // 4, n_genes=300, cells=True)
        start = time.perf_counter()
        tl.embed(adata)
        tl.domains(adata, n_domains=6)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        ari = dict(tl.integration_scores(adata, max_spots=100).to_numpy())["ARI"]
        rows[f"{adata.n_obs:,}"] = [{"Seconds": seconds, "Peak GB": peak, "ARI": ari}]
    show("Cells, 300 genes", rows)


if __name__ == "__main__":
    benches = {
        name.removeprefix("bench_"): run for name, run in globals().items() if name.startswith("bench_")
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", choices=benches)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    benches[arguments.bench](arguments.seeds)
