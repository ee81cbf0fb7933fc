"""Quality and speed of the network, label transfer, projection and denoising."""

import numpy as np
import pandas as pd
import torch
from scipy.spatial import KDTree
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.mixture import GaussianMixture
from sklearn.utils.extmath import randomized_svd

from stkit import io, pp, tl
from tests import cases
from tests.benchmarks.measure import DATA, seconds

SEEDS = range(3)
SERIES = {"DLPFC": "dlpfc/*.h5ad", "Hypothalamus": "hypothalamus_series/*.h5ad"}
BARISTA = "visual_cortex/baristaseq_?.h5ad"
STARMAP_LAYERS = {"L1": "I", "L2/3": "II/III", "L4": "IV", "L5": "V", "L6": "VI", "cc": "wm"}
ABLATIONS = {
    "No training (default)": {},
    "Trained": {"steps": 150},
    "No contrastive term": {"contrastive_weight": 0},
    "With the spatial term": {"spatial_weight": 5},
    "No triplets": {"triplet_weight": 0},
    "No reconstruction": {"reconstruction_weight": 0},
}


def starmap():
    adata = io.read_slice(DATA / "visual_cortex/starmap.h5ad")
    layers = {name: f"VISp_{layer}" for name, layer in STARMAP_LAYERS.items()}
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(layers)
    return adata


def predicted(adata):
    """Accuracy of LDA from the other slices' labels, over the spots whose label they have; the mean of slices."""
    z, labels, scores = adata.obsm["X_tacos"], adata.obs["label"].cat.codes.to_numpy(), []
    for name in adata.obs["slice"].cat.categories:
        own = (adata.obs["slice"] == name).to_numpy()
        train = ~own & (labels >= 0)
        test = own & np.isin(labels, labels[train])
        scores.append(LinearDiscriminantAnalysis().fit(z[train], labels[train]).score(z[test], labels[test]))
    return np.mean(scores)


def ablation(_, seeds=SEEDS):
    pairs = {
        "151673, 151510": io.read_slices(
            [DATA / "dlpfc/151673.h5ad", DATA / "dlpfc_other_donor/151510.h5ad"]
        ),
        "BaristaSeq 2, STARmap": io.combine({"barista": cases.baristaseq(DATA)[1], "starmap": starmap()}),
    }
    for name, adata in pairs.items():
        for change, options in ABLATIONS.items():
            runs = []
            for seed in seeds:
                tl.embed(adata, rng=seed, **options)
                tl.domains(adata, n_domains=7, rng=seed)
                scores = dict(tl.integration_scores(adata, max_spots=3000).to_numpy())
                runs.append(
                    {"Labels predicted": predicted(adata), "ARI": scores["ARI"], "bLISI": scores["bLISI"]}
                )
            yield {"Data": name, "Network": change} | dict(pd.DataFrame(runs).mean())


def paper(_):
    """ARI by scikit-learn's tied mixture, as the authors' figure was taken, and by one started at the layers."""
    adata = cases.sections(DATA, "dlpfc/15167[45].h5ad")
    labels = adata.obs["label"].cat.codes.to_numpy()
    known = labels >= 0
    for seed in SEEDS:
        tl.embed(adata, preset="paper", rng=seed)
        z = adata.obsm["X_tacos"].astype(float)
        means = np.array([z[labels == layer].mean(axis=0) for layer in range(7)])
        precision = np.linalg.inv(np.cov((z - means[labels])[known].T))
        starts = [{"random_state": number} for number in range(5)]
        starts.append({"means_init": means, "precisions_init": precision, "random_state": 0})
        mixtures = [GaussianMixture(7, covariance_type="tied", **start).fit(z) for start in starts]
        *plain, layered = (adjusted_rand_score(labels[known], each.predict(z)[known]) for each in mixtures)
        row = {"Seed": seed, "ARI": np.mean(plain), "Lowest": min(plain), "Highest": max(plain)}
        gap = mixtures[-1].lower_bound_ - max(each.lower_bound_ for each in mixtures[:-1])
        yield row | {"ARI from the layers": layered, "Its log likelihood, less the best": gap}


def accuracy(obs, key):
    known = obs.dropna(subset="label")
    return (known[key].astype(str) == known["label"].astype(str)).mean()


def dabs(adata, name, rng):
    """Three dabs of twelve spots for each label of one slice, at random places within it."""
    xy, marked = adata.obsm["spatial"], np.zeros(adata.n_obs, bool)
    own = adata.obs["label"].where(adata.obs["slice"] == name)
    for rows in own.groupby(own, observed=True).indices.values():
        marked[rows[KDTree(xy[rows]).query(xy[rng.choice(rows, 3)], min(12, len(rows)))[1]]] = True
    return own.where(marked)


def transfer(_):
    for data, pattern in SERIES.items():
        adata, rng, runs = cases.sections(DATA, pattern), np.random.default_rng(0), []
        tl.align(adata)
        tl.embed(adata)
        for name in adata.obs["slice"].cat.categories:
            own = adata.obs["slice"] == name
            for _ in range(5):
                adata.obs["marks"] = dabs(adata, name, rng)
                taken = seconds(tl.transfer_labels, adata, "marks", key_added="found")
                runs.append({"From dabs": accuracy(adata.obs[~own], "found"), "Seconds": taken})
            adata.obs["marks"] = adata.obs["label"].where(~own)
            tl.transfer_labels(adata, "marks", key_added="found")
            runs.append({"From the other slices": accuracy(adata.obs[own], "found")})
            reference, new = adata[~own].copy(), adata[own].copy()
            tl.embed(reference, use_alignment=False)
            taken = seconds(tl.project, new, reference, "label", key_added="found")
            runs.append({"Projected": accuracy(new.obs, "found"), "Seconds to project": taken})
        yield {"Data": data} | dict(pd.DataFrame(runs).mean())


def novelty(_):
    reference, new = cases.sections(DATA, BARISTA), starmap()
    tl.embed(reference)
    tl.project(new, reference, "label", key_added="found")
    obs = new.obs.dropna(subset="label")
    hippocampus = obs["label"] == "HPC"
    yield {
        "AUROC": roc_auc_score(hippocampus, obs["novelty"]),
        "Accuracy": accuracy(obs[~hippocampus], "found"),
    }


def held_out_errors(adata, seed):
    """Independent of `tl.check_denoising`: whole slices and every gene."""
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
    return {name: np.nanmean((guess - truth) ** 2, dtype=float) for name, guess in guesses.items()}


def denoising(_):
    for name, pattern in {
        "DLPFC": SERIES["DLPFC"],
        "HER2 G": "her2/G?.tsv.gz",
        "BaristaSeq": BARISTA,
    }.items():
        adata = cases.sections(DATA, pattern)
        yield {"Data": name} | dict(pd.DataFrame([held_out_errors(adata, seed) for seed in SEEDS]).mean())


def speed(_):
    adata = cases.sections(DATA, SERIES["DLPFC"])
    tl.embed(adata)
    tl.domains(adata)
    verbs = "umap", "paga", "fit_decoder", "check_denoising", "benchmark"
    row = {verb: seconds(getattr(tl, verb), adata) for verb in verbs}
    row["label_flows"] = seconds(tl.label_flows, adata, source="151676", target="151673")
    yield row | {"All": sum(row.values())}


def devices(_):
    """Training on simulated sections of Visium's size. Each device's first call is left out."""
    adata = cases.joined(cases.simulated(n_slices=4, n_spots=4000, n_genes=3000, depth=3000))
    for name, options in {"Default network": {"steps": 150}, "Paper's preset": {"preset": "paper"}}.items():
        row = {"Setting": name}
        for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
            tl.embed(adata, steps=2, device=device)
            row[f"{device}, s"] = seconds(tl.embed, adata, device=device, **options)
            row[f"{device}, steps"] = adata.uns["stkit"]["embeddings"]["X_tacos"]["steps"]
            tl.domains(adata, n_domains=adata.obs["label"].nunique())
            row[f"{device}, ARI"] = adjusted_rand_score(adata.obs["label"], adata.obs["domain"])
            first = adata.obsm["X_tacos"]
            tl.embed(adata, device=device, **options)
            row[f"{device}, largest change on repeating"] = np.abs(adata.obsm["X_tacos"] - first).max()
        yield row


PARTS = [ablation, paper, transfer, novelty, denoising, speed, devices]
