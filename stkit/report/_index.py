"""The front page of a cohort."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

import nbformat
import pandas as pd

from stkit import io
from stkit.report._build import page_exporter


def index(out: str | Path, datasets: Mapping[str, Path | str]) -> Path:
    """Write `index.html` for a cohort: each dataset's outcome, a link to its report, and scores across them.

    Parameters
    ----------
    datasets
        For each name, its folder as a `Path`, or as a `str` the error that stopped it.
    """
    from stkit.pl import explain, page, read_scores

    out, rows = Path(out), []
    for name, folder in datasets.items():
        if isinstance(folder, str):
            rows.append((name, "failed", folder))
        elif (folder / "report.html").is_file():
            target = quote(Path(os.path.relpath(folder / "report.html", out)).as_posix())
            rows.append((name, "finished", page.Html(f'<a href="./{target}">Open the report</a>')))
        else:
            rows.append((name, "finished", "It has no report."))
    outcomes = pd.DataFrame(rows, columns=["dataset", "outcome", "details"])
    items = [page.text("Cohort", "dataset", "h1"), page.tiles(outcomes["outcome"].value_counts().to_dict())]
    items += [page.text("Datasets", "name", "h2"), page.table(outcomes, most=len(outcomes))]
    scores = read_scores({name: folder for name, folder in datasets.items() if not isinstance(folder, str)})
    for step, own in scores.groupby("step", sort=False):
        means = own.pivot_table("value", ["dataset", "method"], "metric", sort=False).reset_index()
        means = means.drop(columns="method") if set(means["method"]) == {"stkit"} else means
        items += [
            page.text(str(step).replace("center", "centre").title(), "name", "h2"),
            page.table(means, name=f"scores_{step}"),
        ]
        items.append(page.text(f"Means over each dataset's slices or pairs. {explain(means.columns)}"))
    output = nbformat.v4.new_output(
        "display_data", {"text/html": f"<style>{page.CSS}</style>{''.join(items)}"}
    )
    with io.atomic(out / "index.html") as temporary:
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])])
        temporary.write_text(page_exporter().from_notebook_node(notebook)[0], encoding="utf-8")
    return out / "index.html"
