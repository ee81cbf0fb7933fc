"""Quality and speed of the centre slice, as Markdown tables.

Usage: python bench_center.py [layers] [markers] [simulation] [tumours] [held_out] [speed] [scale]

$STKIT_DATA names the data folder, and $STKIT_PEER_PYTHON an interpreter that has paste-bio.
"""

import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from stkit import datasets, io, metrics, pp, tl
from stkit.transport import points
from stkit.transport.pair import expression_cost

DATA = Path(os.environ.get("STKIT_DATA", "data"))
PATIENTS = {"A": 6, "G": 3}


def show(title, rows):
    table = pd.DataFrame(rows).round(3)
    lines = [table.columns, ["---"] * table.shape[1], *table.astype(str).to_numpy()]
    print(f"\n**{title}**\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def dlpfc():
    return io.read_slices([DATA / f"dlpfc/{number}.h5ad" for number in range(151673, 151677)])


def stahl(number):
    folder = DATA / "stahl_breast"
    return io.read_slice(folder / f"slice{number}.csv", coordinates=folder / f"slice{number}_coor.csv")


def her2(patient):
    slices = {}
    for name in (f"{patient}{number + 1}" for number in range(PATIENTS[patient])):
        labels = DATA / f"her2/{name}_labeled_coordinates.tsv"
        slices[name] = io.read_slice(DATA / f"her2/{name}.tsv.gz", labels=labels if labels.exists() else None)
    return io.combine(slices)


def each_slice(adata):
    return {name: adata[adata.obs["slice"] == name] for name in adata.obs["slice"].cat.categories}


def layers():
    def ari(centre, seed):
        factors, known = centre.obsm["X_nmf"], centre.obs["label"].notna().to_numpy()
        found = KMeans(7, n_init=50, random_state=seed).fit_predict(factors / factors.sum(axis=1)[:, None])
        return adjusted_rand_score(centre.obs["label"][known], found[known])

    adata, rows = dlpfc(), []
    for name, options in {
        "Defaults": {},
        "Equal weights, no smoothing": {"slice_weights": [1] * 4, "smoothing": 0},
    }.items():
        scores = [ari(tl.center(adata, rng=seed, **options), seed) for seed in range(5)]
        rows.append(
            {"Centre": name, "Mean ARI": np.mean(scores), "Lowest": min(scores), "Highest": max(scores)}
        )
    show("DLPFC: k-means on the factors against the template's layers, five seeds", rows)


def markers():
    adata = dlpfc()
    known = pd.read_csv(DATA / "dlpfc_published/known_markers.csv")
    known["gene"] = known["ensembl"].map(dict(zip(adata.var["gene_ids"], adata.var_names, strict=True)))
    known = known.dropna(subset="gene")
    sets = known["layers"].str.replace("Layer", "L").str.split("+")
    known = known.assign(group=sets.str.join(" + "))
    rows = []
    for name, data in ({"Centre": tl.center(adata)} | each_slice(adata)).items():
        found = known.merge(tl.markers(data, "label", groups=list(map(list, set(map(tuple, sets))))))
        recovered = ((found["p_adjusted"] < 0.01) & (found["score"] > 0)).sum()
        rows.append(
            {"Data": name, f"Recovered of {len(found)}": recovered, "Median rank": found["rank"].median()}
        )
    show("DLPFC: known markers, higher in their layers than elsewhere at adjusted p < 0.01", rows)


def divergence(source, guess):
    u, v = ((side + 0.01) / (side + 0.01).sum(axis=1, keepdims=True) for side in (source, guess))
    return special.rel_entr(u, v).sum(axis=1).mean()


def simulate(source, pseudocount, seed, **options):
    """Mean accuracy, where a copy left out scores 0, and KL from the source to WH and to the inputs."""
    copies = {
        f"{angle}°": datasets.replicate(source, angle=angle, pseudocount=pseudocount, rng=seed + angle)
        for angle in (30, 60, 120)
    }
    adata = io.combine({"source": source} | copies)
    centre = tl.center(adata, template="source", slice_weights=[0, 1, 1, 1], **options)
    plans, truth = adata.obsp["center"][: source.n_obs], source.X.toarray()
    fitted, accuracy, gains = centre.obsm["X_nmf"] @ centre.varm["nmf"].T, [], []
    for name, copy in copies.items():
        rows = copy.obs["source_row"].to_numpy()
        accuracy.append(plans[rows, np.flatnonzero(adata.obs["slice"] == name)].sum())
        gains.append((divergence(truth[rows], fitted[rows]), divergence(truth[rows], copy.X.toarray())))
    merged = centre.uns["stkit"]["center"]["slices"]["merged"].sum() - 1
    return {
        "accuracy": np.mean(accuracy),
        "merged": merged,
        "forced": np.mean(accuracy)
        if merged == 3
        else simulate(source, pseudocount, seed, keep_unmatched=True)["accuracy"],
        "WH": np.max(gains, axis=0)[0],
        "input": np.min(gains, axis=0)[1],
    }


def simulation(repeats=2):
    published = pd.read_csv(DATA / "stahl_breast/published_simulation_accuracy.csv").query("mode == 'centre'")
    sources = {f"slice{number}": stahl(number) for number in range(1, 5)}
    runs = pd.DataFrame(
        {"slice": name, "pseudocount": pseudocount, "published": accuracy}
        | simulate(sources[name], pseudocount, seed)
        for name, pseudocount, accuracy in published[["slice", "pseudocount", "accuracy"]].itertuples(
            index=False
        )
        for seed in range(repeats)
    )
    means = runs.groupby(["pseudocount", "slice"]).mean()
    rows = [
        {"Pseudocount": pseudocount}
        | {name: f"{row.accuracy:.3f} ({row.published:.3f})" for (_, name), row in own.iterrows()}
        | {"Mean": own["accuracy"].mean(), "Copies merged, of 3": own["merged"].mean()}
        | {"Mean with keep_unmatched": own["forced"].mean()}
        | {"KL to WH": own["WH"].mean(), "KL to best input": own["input"].mean()}
        for pseudocount, own in means.groupby("pseudocount")
    ]
    show(f"Centre simulation: accuracy (published), mean of {repeats} runs", rows)
    print(f"\nWH is closer than every input in {(runs['WH'] < runs['input']).sum()} of {len(runs)} runs.")


def tumours():
    rows = []
    for patient, template in (("A", "A1"), ("G", "G2")):
        adata, published = her2(patient), {}
        for name in each_slice(adata):
            table = pd.read_table(DATA / f"her2/{name}-cluster-annotation.tsv.gz")
            published[name] = table["label"], metrics.spatial_coherence(table[["x", "y"]], table["label"])
        row = {
            "Patient": patient,
            "Clusters": pd.concat([labels for labels, _ in published.values()]).nunique(),
        }
        row |= {
            "Published, template": published[template][1],
            "Published, best section": max(score for _, score in published.values()),
        }
        for name, smoothing in (("Centre, no smoothing", 0), ("Centre", 0.1)):
            centre = tl.center(adata, template=template, smoothing=smoothing)
            tl.center_clusters(adata, centre, n_clusters=row["Clusters"])
            row[name] = tl.coherence(centre, "center_cluster")["coherence"].item()
        rows.append(row)
    show("HER2: spatial coherence of clusters, on the annotated section's spots", rows)
    show(
        "Patient G: the centre's clusters against the pathologist's labels",
        pd.crosstab(centre.obs["center_cluster"], centre.obs["label"]).reset_index(),
    )


def plain_average(template, others):
    import ot

    unit, total = points.spacing(template.obsm["spatial"]), template.X.toarray()
    for other in others:
        cost = expression_cost(template.X, other.X, "kl").block(
            np.arange(template.n_obs), np.arange(other.n_obs)
        )
        distances = (cdist(side.obsm["spatial"], side.obsm["spatial"]) / unit for side in (template, other))
        total += template.n_obs * ot.gromov.fused_gromov_wasserstein(cost, *distances, alpha=0.1) @ other.X
    return total


def held_out():
    def score(guess):
        genes = np.argsort(-np.ravel(hidden.sum(axis=0)))[:200]
        x, y = (pp.log_normalize(sparse.csr_matrix(side))[:, genes].toarray().T for side in (guess, hidden))
        return np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(x, y, strict=True)])

    rows = []
    for name, adata in {"DLPFC": dlpfc(), "HER2 A": her2("A"), "HER2 G": her2("G")}.items():
        slices = {name: section.copy() for name, section in each_slice(adata).items()}
        template = max(slices, key=lambda name: slices[name].n_obs)
        hidden = slices[template].X.copy()
        slices[template].X.data = np.float32(np.random.default_rng(0).binomial(hidden.data.astype(int), 0.5))
        hidden -= slices[template].X
        row = {"Data": name, "Template": template, "Centre": score(tl.center(io.combine(slices)).X)}
        row["Other half"] = score(slices[template].X)
        row["Plain average, POT"] = (
            "not run"
            if name == "DLPFC"
            else round(score(plain_average(slices.pop(template), slices.values())), 3)
        )
        rows.append(row)
    show("Correlation with the held-out half of the template's counts", rows)


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def speed():
    breast, rows = [stahl(number) for number in range(1, 5)], []
    for name, adata in {
        "Ståhl": io.combine(dict(zip("1234", breast, strict=True))),
        "DLPFC": dlpfc(),
    }.items():
        first, *later = (seconds(tl.center, adata.copy()) for _ in range(4))
        rows.append(
            {
                "Four slices, aligned and merged": name,
                "First call, s": first,
                "Later calls, s": np.median(later),
                "paste-bio, s": "not run",
            }
        )
    if peer := os.environ.get("STKIT_PEER_PYTHON"):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{number}.h5ad") for number in range(4)]
            for section, path in zip(breast, paths, strict=True):
                type(section)(section.X, var=section.var[[]], obsm=dict(section.obsm)).write_h5ad(path)
            printed = subprocess.check_output(
                [peer, Path(__file__).with_name("paste_peer.py"), "center", *paths], text=True
            )
        rows[0]["paste-bio, s"] = round(json.loads(printed.splitlines()[-1])["seconds"], 1)
    show("Speed", rows)


def scale(n_cells=100_000):
    adata = datasets.layered_tissue(n_spots=n_cells, n_genes=500, cells=True, depth=200)
    row, start = {"Cells": adata.n_obs, "tl.align, s": seconds(tl.align, adata)}, time.perf_counter()
    centre = tl.center(adata)
    row["tl.center, s"] = time.perf_counter() - start
    row["Clusters, s"] = seconds(tl.center_clusters, adata, centre)
    row["Check, s"] = seconds(tl.check_center, adata, centre)
    row["Markers, s"] = seconds(tl.markers, adata, "center_cluster")
    row["Coherence, s"] = seconds(tl.coherence, adata, "center_cluster")
    row["Peak GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    show("Four simulated slices, 500 genes", pd.DataFrame([row]).round(1))


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (speed, scale, layers, markers, simulation, tumours, held_out)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
