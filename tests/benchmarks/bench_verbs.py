"""Every verb, first call included, on cortex sections filled up to 18,000 genes, and on ten times as much."""

import pandas as pd

import stkit
from tests import cases
from tests.benchmarks.fine_bins import fine_bins
from tests.benchmarks.measure import DATA, fresh, seconds

# Sections, the side of a bin in µm, and its counts.
TISSUES = {"2 sections": (2, 93, 3000), "20 sections": (20, 93, 3000), "2 with 10 × the bins": (2, 29, 300)}


def sections(number, um, depth):
    real = cases.dlpfc(DATA)
    made = {f"s{n + 1}": fine_bins(real[n % len(real)], um=um, depth=depth, rng=n) for n in range(number)}
    for n, section in enumerate(made.values()):
        section.obs["slice_z"] = 10.0 * n
    return stkit.io.combine(made)


def timed(folder, tissue):
    io, pp, tl, made = stkit.io, stkit.pp, stkit.tl, {}
    adata = sections(*tissue)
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
        "tl.decode": lambda: tl.decode(adata, "MOBP"),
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
