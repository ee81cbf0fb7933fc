"""The front page of a cohort."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anndata
import h5py
import pandas as pd
from nbformat import v4

from stkit import io, pl
from stkit.pl import page
from stkit.report import _scores, sections
from stkit.report._build import page_exporter
from stkit.report._parts import table


def index(out: str | Path, datasets: Mapping[str, Path | str]) -> Path:
    """Write a cohort's `index.html`, from each dataset's folder (a `Path`) or the error that stopped it (a `str`)."""
    folders = {name: folder for name, folder in datasets.items() if isinstance(folder, Path)}
    rows, benchmarks = {name: ("failed", None, error) for name, error in datasets.items()}, {}
    for name, folder in folders.items():
        results = pl.Results(_annotations(io.results_file(folder)), _annotations(folder / "center.h5ad"))
        concerns = "".join(page.text(concern, "item", "div") for concern in sections.concerns(results))
        target = quote(Path(os.path.relpath(folder / "report.html", out)).as_posix())
        link: Any = page.Html(f'<a href="./{target}">Open the report</a>')
        link = link if (folder / "report.html").is_file() else "It has no report."
        rows[name] = "needs a look" if concerns else "finished", link, page.Html(concerns)
        benchmarks[name] = _scores.alignment_means(results)
    outcomes = pd.DataFrame(rows.values(), list(rows), ["outcome", "report", "details"], object)
    items = [page.text("Cohort", "dataset", "h1"), page.tiles(outcomes["outcome"].value_counts().to_dict())]
    items += [
        page.text("Datasets", "name", "h2"),
        page.table(outcomes.rename_axis("dataset"), most=len(rows)),
    ]

    # Other aligners see a sample of a few pairs, so they stand apart, beside stkit on that same sample.
    scores = pl.read_scores(folders).query("method == 'stkit' or step != 'alignment'")
    means = {
        str(step): own.pivot_table("value", ["dataset", "method"], "metric", sort=False).reset_index()
        for step, own in scores.groupby("step", sort=False)
    }
    if scored := {name: own for name, own in benchmarks.items() if len(own)}:
        means["alignment benchmark"] = pd.concat(scored, names=["dataset"]).reset_index("dataset")
    for step, own in means.items():
        items.append(page.text(step.replace("center", "centre").capitalize(), "name", "h2"))
        items.append(page.text("Means over each dataset's slices or pairs."))
        items += table(
            own.drop(columns="method") if set(own["method"]) == {"stkit"} else own, f"scores_{step}"
        )

    markup = f"<style>{page.CSS}</style>{''.join(map(page.to_html, items))}"
    cell = v4.new_code_cell(outputs=[v4.new_output("display_data", {"text/html": markup})])
    with io.atomic(path := Path(out, "index.html")) as temporary:
        temporary.write_text(page_exporter().from_notebook_node(v4.new_notebook(cells=[cell]))[0], "utf-8")
    return path


def _annotations(path: Path) -> Any:
    """A file of results without its matrices, or None if there is no such file."""
    if not path.is_file():
        return None
    with h5py.File(path) as file:
        parts = {part: anndata.io.read_elem(file[part]) for part in ("obs", "var", "varm", "uns")}
    return anndata.AnnData(**parts)
