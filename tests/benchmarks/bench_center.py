"""Quality and speed of the centre slice."""

import numpy as np
import pandas as pd
from scipy import sparse, special
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from stkit import datasets, io, metrics, pp, tl
from stkit._core import points
from stkit.registration.pair import expression_cost
from tests import cases
from tests.benchmarks.measure import DATA, fresh, paste, paste_on_dlpfc, peak_gb, seconds

DLPFC = "dlpfc/*.h5ad"
ANNOTATED = {"A": "A1", "G": "G2"}


def her2(patient):
    paths = sorted(DATA.glob(f"her2/{patient}?.tsv.gz"))
    labels = DATA / f"her2/{ANNOTATED[patient]}_labeled_coordinates.tsv"
    return io.read_slices(
        paths, labels=[labels if path.name[:2] == labels.name[:2] else None for path in paths]
    )


def each_slice(adata):
    return dict(zip(adata.obs["slice"].cat.categories, cases.split(adata), strict=True))


def layers(_):
    def ari(centre, seed):
        factors, known = centre.obsm["X_nmf"], centre.obs["label"].notna().to_numpy()
        found = KMeans(7, n_init=50, random_state=seed).fit_predict(factors / factors.sum(axis=1)[:, None])
        return adjusted_rand_score(centre.obs["label"][known], found[known])

    adata = cases.sections(DATA, DLPFC)
    for name, options in {
        "Defaults": {},
        "Equal weights, no smoothing": {"slice_weights": [1] * 4, "smoothing": 0},
    }.items():
        scores = [ari(tl.center(adata, rng=seed, **options), seed) for seed in range(5)]
        yield ({"Centre": name, "Mean ARI": np.mean(scores), "Lowest": min(scores), "Highest": max(scores)})


def markers(_):
    adata = cases.sections(DATA, DLPFC)
    known = pd.read_csv(DATA / "dlpfc_published/known_markers.csv")
    known["gene"] = known["ensembl"].map(dict(zip(adata.var["gene_ids"], adata.var_names, strict=True)))
    known = known.dropna(subset="gene")
    sets = known["layers"].str.replace("Layer", "L").str.split("+")
    known = known.assign(group=sets.str.join(" + "))
    for name, data in ({"Centre": tl.center(adata)} | each_slice(adata)).items():
        found = known.merge(tl.markers(data, "label", groups=list(map(list, set(map(tuple, sets))))))
        recovered = ((found["p_adjusted"] < 0.01) & (found["log2_fold_change"] > 0)).sum()
        yield ({"Data": name, f"Recovered of {len(found)}": recovered, "Median rank": found["rank"].median()})


def divergence(source, guess):
    u, v = ((side + 0.01) / (side + 0.01).sum(axis=1, keepdims=True) for side in (source, guess))
    return special.rel_entr(u, v).sum(axis=1).mean()


def simulate(source, pseudocount, seed):
    """Mean accuracy, where a copy left out scores 0, and KL from the source to WH and to the inputs."""
    copies = {
        f"{angle}°": datasets.replicate(source, angle=angle, pseudocount=pseudocount, rng=seed + angle)
        for angle in (30, 60, 120)
    }
    adata = io.combine({"source": source} | copies)
    centre = tl.center(adata, template="source", slice_weights=[0, 1, 1, 1])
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
        "WH": np.max(gains, axis=0)[0],
        "input": np.min(gains, axis=0)[1],
    }


def simulation(_, repeats=2):
    published = pd.read_csv(DATA / "stahl_breast/published_simulation_accuracy.csv").query("mode == 'centre'")
    sources = {f"slice{number}": side for number, side in enumerate(cases.stahl(DATA), 1)}
    for pseudocount, own in published.groupby("pseudocount"):
        runs = pd.DataFrame(
            {"slice": name} | simulate(sources[name], pseudocount, seed)
            for name in own["slice"]
            for seed in range(repeats)
        )
        means = runs.groupby("slice")["accuracy"].mean()
        yield (
            {"Pseudocount": pseudocount}
            | {row.slice: f"{means[row.slice]:.3f} ({row.accuracy:.3f})" for row in own.itertuples()}
            | {"Mean": means.mean(), "Copies merged, of 3": runs["merged"].mean()}
            | {"KL to WH": runs["WH"].mean(), "KL to best input": runs["input"].mean()}
            | {"WH closer, of 8": (runs["WH"] < runs["input"]).sum()}
        )


def published_clusters(adata):
    return {
        name: pd.read_table(DATA / f"her2/{name}-cluster-annotation.tsv.gz") for name in each_slice(adata)
    }


def clustered(patient, **options):
    """The centre on the annotated section, in as many clusters as the study published."""
    adata = her2(patient)
    centre = tl.center(adata, template=ANNOTATED[patient], **options)
    tl.center_clusters(adata, centre, n_clusters=pd.concat(published_clusters(adata))["label"].nunique())
    return centre


def tumours(_):
    for patient, template in ANNOTATED.items():
        published = {
            name: metrics.spatial_coherence(table[["x", "y"]], table["label"])
            for name, table in published_clusters(her2(patient)).items()
        }
        row = {"Patient": patient, "Published, template": published[template]}
        row["Published, best section"] = max(published.values())
        for name, options in (("Centre, no smoothing", {"smoothing": 0}), ("Centre", {})):
            row[name] = tl.coherence(clustered(patient, **options), "center_cluster")["coherence"].item()
        yield row


def in_situ(_):
    obs = clustered("G").obs
    return pd.crosstab(obs["center_cluster"], obs["label"]).reset_index().to_dict("records")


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


def held_out(_):
    def score(guess):
        genes = np.argsort(-np.ravel(hidden.sum(axis=0)))[:200]
        x, y = (pp.log_normalize(sparse.csr_matrix(side))[:, genes].toarray().T for side in (guess, hidden))
        return np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(x, y, strict=True)])

    for name, adata in {
        "DLPFC": cases.sections(DATA, DLPFC),
        "HER2 A": her2("A"),
        "HER2 G": her2("G"),
    }.items():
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
        yield row


def timed(adata):
    first, *later = (seconds(lambda: tl.center(adata.copy())) for _ in range(4))
    return {"Seconds": np.median(later), "First call": first}


def speed(_):
    breast = cases.stahl(DATA)
    for name, adata, peer in (
        ("Ståhl, against center_align", cases.joined(breast), paste("center", breast)),
        ("DLPFC, against its first pair", cases.sections(DATA, DLPFC), paste_on_dlpfc(1)),
    ):
        found = fresh(timed, adata)
        yield (
            {"Slices": name}
            | found
            | {"paste-bio, s": peer["seconds"], "Ratio": peer["seconds"] / found["Seconds"]}
        )


def on_cells():
    adata = datasets.layered_tissue(n_spots=100_000, n_genes=500, cells=True, depth=200)
    row = {
        "Cells": adata.n_obs,
        "tl.align, s": seconds(tl.align, adata),
        "tl.center, s": seconds(tl.center, adata),
    }
    return row | {"Peak GB": peak_gb()}


def scale(_):
    yield fresh(on_cells)


PARTS = [layers, markers, simulation, tumours, in_situ, held_out, speed, scale]
