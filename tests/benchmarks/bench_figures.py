"""Processor seconds to draw, recolour and save maps."""

import time

import holoviews as hv
import numpy as np
from anndata import AnnData

from stkit import io, pl
from tests import cases
from tests.benchmarks.measure import DATA


def cost(work, *arguments):
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def measure(adata, work):
    gene, draw = pl.Results(adata).expression, hv.renderer("bokeh").get_plot
    gene("MOBP"), pl.to_bytes(pl.spatial(adata[:99]))  # the first calls import, and sum the counts
    maps = pl.SliceMaps(adata)
    live = draw(maps.figure)
    row = {"Spots": adata.n_obs, "Draw": cost(lambda: draw(pl.spatial(adata, "label")))}
    row["Recolour by label"] = cost(maps.update, "label")
    row["Recolour by gene"] = cost(lambda: maps.update(gene("PCP4")))
    live.cleanup()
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


PARTS = [maps]
