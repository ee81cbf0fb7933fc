"""Error rates and power of the tests on DLPFC's counts and positions, and the measuring verbs' results."""

import numpy as np
import pandas as pd

from stkit import io, tl
from stkit._core import points
from tests import designs
from tests.benchmarks.measure import DATA, seconds


def dlpfc():
    adata = io.read_slices(sorted(DATA.glob("dlpfc/*.h5ad")))
    first = adata[adata.obs["slice"] == "151673"]
    adata.obs["um_per_unit"] = 100 / points.spacing(first.obsm["spatial"].astype(float))
    return adata


def findings(table):
    return {
        "% of p under 0.05": 100 * (table["p_value"] < 0.05).mean(),
        "At FDR 5%": (table["p_adjusted"] < 0.05).sum(),
    }


def conditions(_):
    pool, rng = dlpfc(), np.random.default_rng(0)
    raised = np.argsort(-np.ravel(pool.X.sum(axis=0)))[:1000:10]
    for name, design in designs.NULL_DESIGNS.items():
        for spread in (0, 0.25):
            null = tl.compare_conditions(designs.study(pool, design, rng, spread=spread), None)
            planted = tl.compare_conditions(
                designs.study(pool, design, rng, spread=spread, raised=raised), None
            )
            change = planted["log2_fold_change"][planted["gene"].isin(pool.var_names[raised])].median()
            yield {"Design": name, "Spread of donors": spread} | findings(null) | {"Planted 2 reads": change}


def depth(_):
    adata = dlpfc()
    for name in adata.obs["slice"].cat.categories:
        table = tl.markers(
            designs.thinned(adata[adata.obs["slice"] == name], 0.25, 1 / 3), "thin", groups=[True]
        )
        yield {"Section": name} | findings(table)


def composition(_):
    rng, fired = np.random.default_rng(0), {1: [], 2: []}
    for fold, found in fired.items():
        for _ in range(300):
            found.append(
                tl.compare_composition(designs.cohort(designs.domain_sizes(rng, fold)))["p_value"] < 0.05
            )
    yield {"% false positives": 100 * np.mean(fired[1]), "% power": 100 * np.mean(fired[2], axis=0)[0]}


def trends(_):
    adata, rng = dlpfc(), np.random.default_rng(0)
    tl.distance(adata, "label", to="WM")
    for length in (100, 300, 1000, 3000):
        for spots in (adata[adata.obs["slice"] == "151673"], adata):
            options = {"length": length / adata.obs["um_per_unit"].iloc[0], "shared": True}
            tables = [
                tl.trends(designs.smooth_genes(spots, rng, strength=strength, level=level, **options))
                for strength, level in ((0.3, 0.2), (0.5, 3), (1, 10))
            ]
            yield {"Pattern, µm": length, "Sections": spots.obs["slice"].nunique()} | findings(
                pd.concat(tables)
            )


def speed(_):
    adata = dlpfc()
    tl.markers(adata, "label")  # compiles
    adata.obs["lasso"] = np.arange(adata.n_obs) < 200
    calls = {
        "markers": lambda: tl.markers(adata, "label"),
        "markers of a lasso": lambda: tl.markers(adata, "lasso", groups=[True]),
        "coherence": lambda: tl.coherence(adata, "label"),
        "sizes": lambda: tl.sizes(adata, "label"),
        "distance": lambda: tl.distance(adata, "label", to="WM"),
        "trends": lambda: tl.trends(adata),
    }
    return [{"Verb": name, "Seconds": seconds(call)} for name, call in calls.items()]


PARTS = [conditions, depth, composition, trends, speed]
