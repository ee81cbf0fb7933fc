"""Every verb, first call included, on simulated tissues that no default was tuned to."""

import pandas as pd

import stkit
from tests.benchmarks.measure import fresh, seconds

TISSUES = {
    "3 × 900 spots, 8,000 genes": {"n_slices": 3, "n_spots": 900, "n_genes": 8000, "depth": 6000, "rng": 11},
    "3 × 15,000 cells, 450 genes": {
        "n_slices": 3,
        "n_spots": 15_000,
        "n_genes": 450,
        "cells": True,
        "rng": 12,
    },
    "3 × 150,000 cells, 450 genes": {
        "n_slices": 3,
        "n_spots": 150_000,
        "n_genes": 450,
        "cells": True,
        "rng": 13,
    },
}


def timed(folder, tissue):
    io, pp, tl, made = stkit.io, stkit.pp, stkit.tl, {}
    adata = stkit.datasets.layered_tissue(bend=0.02, **tissue)
    groups = {"specimen": adata.obs["slice"], "condition": adata.obs["slice"] == "s1"}
    adata.obs["marks"] = adata.obs["label"].where(adata.obs["slice"] == "s1")
    calls = {
        "pp.counts": lambda: pp.counts(adata),
        "pp.quality": lambda: pp.quality(adata),
        "pp.filter_spots": lambda: pp.filter_spots(adata),
        "pp.filter_genes": lambda: pp.filter_genes(adata),
        "pp.split_pieces": lambda: pp.split_pieces(adata),
        "tl.align": lambda: tl.align(adata),
        "tl.stack": lambda: tl.stack(adata),
        "tl.transfer_labels": lambda: tl.transfer_labels(adata, "label", source="s1"),
        "tl.alignment_scores": lambda: tl.alignment_scores(adata),
        "tl.alignment_benchmark": lambda: tl.alignment_benchmark(adata),
        "tl.center": lambda: made.update(centre=tl.center(adata)),
        "tl.center_clusters": lambda: tl.center_clusters(adata, made["centre"]),
        "tl.check_center": lambda: tl.check_center(adata, made["centre"]),
        "tl.embed": lambda: tl.embed(adata),
        "tl.domains": lambda: tl.domains(adata),
        "tl.domains, Leiden": lambda: tl.domains(adata, method="leiden", key_added="leiden"),
        "tl.umap": lambda: tl.umap(adata),
        "tl.paga": lambda: tl.paga(adata),
        "tl.label_flows": lambda: tl.label_flows(adata, source="s1", target="s2"),
        "tl.domain_sharing": lambda: tl.domain_sharing(adata),
        "tl.coherence": lambda: tl.coherence(adata),
        "tl.markers": lambda: tl.markers(adata, "domain"),
        "tl.transfer_labels, no source": lambda: tl.transfer_labels(adata, "marks"),
        "tl.project": lambda: tl.project(adata[adata.obs["slice"] == "s1"].copy(), adata),
        "tl.sizes": lambda: tl.sizes(adata, "domain"),
        "tl.distance": lambda: tl.distance(adata, "label", to="WM"),
        "tl.trends": lambda: tl.trends(adata, "distance"),
        "io.write_regions": lambda: io.write_regions(adata, "domain", folder / "a.geojson", slice="s1"),
        "io.read_regions": lambda: io.read_regions(adata, folder / "a.geojson", slice="s1"),
        "tl.denoise": lambda: tl.denoise(adata),
        "tl.decode": lambda: tl.decode(adata, "gene1"),
        "tl.check_denoising": lambda: tl.check_denoising(adata),
        "tl.integration_scores": lambda: tl.integration_scores(adata),
        "tl.benchmark": lambda: tl.benchmark(adata),
        "io.save": lambda: io.save(adata, folder / "results.h5ad"),
        "io.load": lambda: io.load(folder / "results.h5ad"),
        "io.read_slices": lambda: io.read_slices([folder / "results.h5ad"]),
        "io.export_csv": lambda: io.export_csv(adata, folder / "tables"),
        "io.to_spatialdata": lambda: io.to_spatialdata(adata, tl.transforms(adata)),
    }
    times = {name: seconds(call) for name, call in calls.items()}
    adata.obs = adata.obs.assign(**groups)
    tests = tl.compare_conditions, tl.compare_composition
    return times | {f"tl.{test.__name__}": seconds(test, adata, "domain") for test in tests}


def verbs(folder):
    table = pd.DataFrame({name: fresh(timed, folder, tissue) for name, tissue in TISSUES.items()})
    return table.reset_index(names="Seconds").to_dict("records")


PARTS = [verbs]
