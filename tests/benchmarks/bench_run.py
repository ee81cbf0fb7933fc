"""Whole commands, in fresh processes."""

import pandas as pd

import stkit
from tests import cases
from tests.benchmarks.fine_bins import fine_bins
from tests.benchmarks.measure import DATA, command, paste_on_dlpfc, saved


def everyday(folder):
    sections = sorted(DATA.glob("dlpfc/*.h5ad"))
    run = ["run", *sections, "--label-key", "label", "--z", 0, 10, 310, 320, "--out", folder / "dlpfc"]
    for name, arguments in {
        "--help": ["--help"],
        "demo": ["demo", "--out", folder / "demo"],
        "run, DLPFC": run,
        "the same again": run,
        "report": ["report", folder / "dlpfc"],
        "export": ["export", folder / "dlpfc", "--out", folder / "tables"],
    }.items():
        found = command(*arguments)
        yield (
            {"Command": name}
            | found
            | {"Of paste-bio's first pair": found["Seconds"] / paste_on_dlpfc(1)["seconds"]}
        )


def long_series(folder):
    files = saved(folder, cases.simulated(n_slices=100, n_spots=1000, n_genes=1000, depth=2000))
    for count in (25, 100):
        options = ["--steps", "align", "--no-report", "--out", folder / f"out{count}"]
        counts_gb = sum(path.stat().st_size for path in files[:count]) / 2**30
        yield {"Sections": count, "Input GB": counts_gb} | command("run", *files[:count], *options)


def whole_run(folder, slices):
    size = sum(side.n_obs for side in slices), slices[0].n_vars, sum(side.X.nnz for side in slices)
    files = saved(folder, slices)
    slices.clear()
    found = command("run", *files, "--z", 0, 10, "--out", folder / "out")
    found["Estimate, GB"] = stkit.io.estimate_memory(*size) / 2**30
    found["Of paste-bio's first pair"] = found["Seconds"] / paste_on_dlpfc(1)["seconds"]
    found["Report MB"] = (folder / "out/report.html").stat().st_size / 1e6
    scores = pd.read_csv(folder / "out/metrics.csv").query("method == 'stkit'").groupby("metric")["value"]
    return {"Spots": size[0]} | found | dict(scores.first()[["neighbour_agreement", "ARI"]])


def million_bins(folder):
    yield whole_run(folder, [fine_bins(section) for section in cases.dlpfc(DATA)[:2]])


def million_cells(folder):
    yield whole_run(folder, cases.simulated(n_spots=500_000, n_genes=300, cells=True, bend=0.02))


PARTS = [everyday, long_series, million_bins, million_cells]
