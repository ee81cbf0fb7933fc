"""The front page of a cohort."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anndata
import h5py
import nbformat
import pandas as pd

from stkit import io, pl
from stkit.pl import Results, page
from stkit.report import sections
from stkit.report._build import page_exporter
from stkit.report._parts import table
from stkit.report._scores import alignment_means


def index(out: str | Path, datasets: Mapping[str, Path | str]) -> Path:
    """Write `index.html` for a cohort: each dataset's outcome and concerns, a link to its report, and scores.

    Parameters
    ----------
    datasets
        For each name, its folder as a `Path`, or as a `str` the error that stopped it.
    """
    out, rows, benchmarks = Path(out), list[tuple[Any, ...]](), {}
    for name, folder in datasets.items():
        if isinstance(folder, str):
            rows.append((name, "failed", None, folder))
            continue
        results = Results(_annotations(io.results_file(folder)), _annotations(folder / "center.h5ad"))
        concerns, benchmarks[name] = sections.concerns(results), alignment_means(results)
        details = page.Html("".join(page.text(concern, "item", "div") for concern in concerns))
        rows.append((name, "needs a look" if concerns else "finished", _link(folder, out), details))
    outcomes = pd.DataFrame(rows, columns=["dataset", "outcome", "report", "details"], dtype=object)
    items = [page.text("Cohort", "dataset", "h1"), page.tiles(outcomes["outcome"].value_counts().to_dict())]
    items += [page.text("Datasets", "name", "h2"), page.table(outcomes, most=len(outcomes))]
    items += _scores({name: folder for name, folder in datasets.items() if isinstance(folder, Path)})
    items += _benchmarks(benchmarks)

    markup = f"<style>{page.CSS}</style>{''.join(map(page.to_html, items))}"
    cell = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("display_data", {"text/html": markup})])
    with io.atomic(out / "index.html") as temporary:
        html, _ = page_exporter().from_notebook_node(nbformat.v4.new_notebook(cells=[cell]))
        temporary.write_text(html, encoding="utf-8")
    return out / "index.html"


def _annotations(path: Path) -> Any:
    """A file of results without its matrices, or None if there is no such file."""
    if not path.is_file():
        return None
    with h5py.File(path) as file:
        return anndata.AnnData(
            **{part: anndata.io.read_elem(file[part]) for part in ("obs", "var", "varm", "uns")}
        )


def _link(folder: Path, out: Path) -> str:
    if not (folder / "report.html").is_file():
        return "It has no report."
    target = quote(Path(os.path.relpath(folder / "report.html", out)).as_posix())
    return page.Html(f'<a href="./{target}">Open the report</a>')


def _scores(folders: Mapping[str, Path]) -> Iterator[Any]:
    scores = pl.read_scores(folders)
    # The other aligners are scored on a few pairs only, so they stand apart, beside stkit on the same pairs.
    scores = scores[~scores["step"].str.startswith("alignment") | (scores["method"] == "stkit")]
    for step, own in scores.groupby("step", sort=False):
        means = own.pivot_table("value", ["dataset", "method"], "metric", sort=False).reset_index()
        yield page.text(str(step).replace("center", "centre").capitalize(), "name", "h2")
        yield "Means over each dataset's slices or pairs."
        yield from table(
            means.drop(columns="method") if set(means["method"]) == {"stkit"} else means, f"scores_{step}"
        )


def _benchmarks(means: Mapping[str, pd.DataFrame]) -> Iterator[Any]:
    if scored := {name: own for name, own in means.items() if len(own)}:
        yield page.text("Alignment benchmark", "name", "h2")
        yield "Within a dataset, every method is scored on the same spots of the same pairs."
        yield from table(pd.concat(scored, names=["dataset"]).reset_index("dataset"), "alignment_benchmark")
