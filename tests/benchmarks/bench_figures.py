"""Processor seconds to draw, recolour and save maps, and seconds for a report."""

import time

import numpy as np
from anndata import AnnData

from stkit import io, pl, report
from tests import cases
from tests.benchmarks.measure import DATA, command, seconds


def cost(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def measure(adata, work):
    gene = pl.Results(adata).expression
    gene("MOBP"), pl.to_bytes(pl.spatial(adata[:99]))  # the first calls import, and sum the counts
    maps = pl.SliceMaps(adata)
    live = pl.Live(maps.draw("slice"))
    row = {"Spots": adata.n_obs, "Draw on a page": cost(lambda: pl.page.to_html(pl.spatial(adata, "label")))}
    row["Draw live"] = cost(lambda: pl.Live(pl.spatial(adata, "label")))
    row["Recolour by label"] = cost(lambda: live.update(maps.draw("label")))
    row["Recolour by gene"] = cost(lambda: live.update(maps.draw(gene("PCP4"))))
    row["Save PDF"] = cost(pl.save, pl.spatial(adata, "label"), work / "maps.pdf")
    return row | {"PDF, MB": (work / "maps.pdf").stat().st_size / 1e6}


def scattered(section, copies=140):
    """About 500,000 spots: each of the section's many times over, with a twentieth of its counts."""
    random, counts = np.random.default_rng(0), section.X.copy()
    counts.data = random.binomial(counts.data.astype(int), 0.05).astype(np.float32)
    counts.eliminate_zeros()
    rows = np.arange(section.n_obs).repeat(copies)
    xy = section.obsm["spatial"][rows] + random.normal(
        0, np.ptp(section.obsm["spatial"]) / 200, (len(rows), 2)
    )
    obs = section.obs.iloc[rows].set_axis(np.arange(len(rows)).astype(str))
    return AnnData(counts[rows], obs=obs, var=section.var, obsm={"spatial": xy})


def maps(work):
    sections = cases.dlpfc(DATA)
    for slices in (sections, map(scattered, sections[:2])):
        yield measure(io.combine({f"s{number}": own for number, own in enumerate(slices)}), work)


def reports(work):
    sections = sorted(DATA.glob("dlpfc/*.h5ad"))
    with report.Kernel() as kernel:  # it imports during the run, as the run's own does
        command("run", *sections, "--label-key", "label", "--no-report", "--out", work)
        row = {"At the end of a run": seconds(report.build, work, kernel=kernel)}
    row["stkit report"] = command("report", work)["Seconds"]
    yield row | {"MB": (work / "report.html").stat().st_size / 1e6}


PARTS = [maps, reports]
