"""Whole commands, in fresh processes. Usage: python -m tests.benchmarks.bench_run [PART...]"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

import stkit
from tests import cases
from tests.benchmarks.measure import command


def saved(folder, slices):
    for number, side in enumerate(slices):
        stkit.io.save(side, folder / f"s{number:03}.h5ad")
    return sorted(folder.glob("s*.h5ad"))


def everyday(folder):
    sections = sorted(Path(os.environ["STKIT_DATA"]).glob("dlpfc/*.h5ad"))
    run = ["run", *sections, "--label-key", "label", "--z", 0, 10, 310, 320, "--out", folder / "dlpfc"]
    yield {"command": "--help"} | command("--help")
    yield {"command": "demo"} | command("demo", "--out", folder / "demo")
    yield {"command": "run, DLPFC"} | command(*run)
    yield {"command": "the same again"} | command(*run)
    yield {"command": "report"} | command("report", folder / "dlpfc")
    yield {"command": "export"} | command("export", folder / "dlpfc", "--out", folder / "tables")


def long_series(folder):
    files = saved(folder, cases.simulated(n_slices=100, n_spots=1000, n_genes=1000, depth=2000))
    for count in (25, 100):
        options = ["--steps", "align", "--no-report", "--out", folder / f"out{count}"]
        counts_gb = sum(path.stat().st_size for path in files[:count]) / 2**30
        yield {"sections": count, "input GB": counts_gb} | command("run", *files[:count], *options)


def million(folder):
    files = saved(folder, cases.simulated(n_spots=500_000, n_genes=300, cells=True, bend=0.02))
    found = command("run", *files, "--out", folder / "out")
    scores = (
        pd.read_csv(folder / "out/metrics.csv").query("method == 'stkit'").groupby("metric")["value"].first()
    )
    yield (
        found
        | {"report MB": (folder / "out/report.html").stat().st_size / 1e6}
        | dict(scores[["plan_accuracy", "ARI"]])
    )


if __name__ == "__main__":
    for part in (everyday, long_series, million):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with TemporaryDirectory() as scratch:
                table = pd.DataFrame(part(Path(scratch))).round(2).to_string(index=False)
            print(f"\n### {part.__name__}\n\n{table}", flush=True)
