"""Reports: their content, their failures, and the page in a browser."""

import json
import re
import shutil
import subprocess
import sys
from html import escape
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import psutil
import pytest

import stkit
from stkit import InputError, pl, report

SECTIONS = {name: part for name, part in vars(report.sections).items() if hasattr(part, "__wrapped__")}


@pytest.fixture
def folder(runs, tmp_path):
    return Path(shutil.copytree(runs["aligned"], tmp_path / "a {run}"))


def template(path, *cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.cells[0].metadata["tags"] = ["parameters"]
    nbformat.write(notebook, path)
    return path


def notes(results):
    """What each section says is missing."""
    texts = {
        name: [item for item in part(results) if isinstance(item, str)] for name, part in SECTIONS.items()
    }
    return {name: " ".join(item for item in items if "stkit-note" in item) for name, items in texts.items()}


@pytest.mark.parametrize("name", ["dataset", "alignment", "integration", "benchmarks"])
def test_every_report_draws_offline(name, runs, results, names, tab):
    path = report.build(runs["full"], template=name)
    source = path.read_text(encoding="utf-8") + path.with_suffix(".ipynb").read_text(encoding="utf-8")
    assert not any(
        str(place) in source for place in (runs["full"].parent, Path(stkit.__file__).parents[1], sys.prefix)
    )
    page = tab.open(path.as_uri())
    assert len(tab.plots()) > 10
    assert all(room for _, room in tab.plots())
    text = page.inner_text("main")
    assert text.index("What was found") < text.index("What needs a look") < text.index("Provenance")
    assert all(
        part in text
        for part in [
            *names.slices,
            "doi:",
            results["full"].record["inputs"]["sha256"][0],
        ]
    )
    if name == "dataset":
        stack = "document.querySelector('.js-plotly-plot')._fullData.filter(t => t.visible === true).length"
        assert page.evaluate(stack) == 4
        page.locator(".legendtoggle").first.click()
        page.wait_for_function(f"{stack} == 3")
        with page.expect_download() as download:
            page.get_by_text("Download CSV").first.click()
        assert pd.read_csv(download.value.path(), dtype=str)["slice"].tolist() == names.slices


def test_the_summary_flags_a_slice_that_matches_nothing(results):
    found, concerns = (item for item in pl.sections.summary(results["full"]) if "stkit-box" in item)
    pairs = results["full"].pairs
    assert f"{(pairs['verdict'] == 'good').sum()} of {len(pairs)} pairs" in found
    assert "and shuffled: no match" in concerns


def test_sections_say_what_is_missing_and_draw_the_rest(results):
    lone, aligned = notes(results["lone"]), notes(results["aligned"])
    assert all("only one slice" in lone[name] for name in ("pairs", "stack", "center"))
    assert all("labels in two slices" in said["alignment_scores"] for said in (lone, aligned))
    assert all(
        "not asked for" in aligned[name]
        for name in ("center", "domains", "embedding", "markers", "denoising")
    )
    assert not any([lone["domains"], lone["markers"], aligned["pairs"], aligned["stack"]])
    for name in ("lone", "aligned"):
        page = "".join(pl.page.to_html(item) for part in SECTIONS.values() for item in part(results[name]))
        assert page.count("stkit-plot") > 2


def test_a_long_series_draws_a_few_slices_and_lists_all():
    adata = stkit.datasets.layered_tissue(n_slices=100, n_spots=30, n_genes=10)
    adata.uns["stkit"]["tables"] = {"quality": stkit.pp.quality(adata)}
    maps, said, _, table = pl.sections.quality(pl.Results(adata))
    assert len(maps) == 10
    assert said.startswith("10 of 100 slices")
    assert ">s100<" in table


def test_a_template_runs_with_plain_papermill(folder, tmp_path):
    command = [sys.executable, "-m", "papermill", report.templates()["alignment"], tmp_path / "out.ipynb"]
    subprocess.run(
        [*command, "-p", "folder", folder, "-p", "max_pairs", "0"], check=True, capture_output=True
    )
    assert "0 of 1 pairs are drawn" in (tmp_path / "out.ipynb").read_text(encoding="utf-8")


def test_own_template_gets_its_parameters_in_this_interpreter(folder, tmp_path, monkeypatch):
    foreign = tmp_path / "kernels" / "python3"
    foreign.mkdir(parents=True)
    (foreign / "kernel.json").write_text(
        json.dumps({"argv": ["false"], "language": "python", "display_name": "x"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    show = "import os, sys\nprint([word, count, sizes, sys.executable, os.path.exists('results.h5ad')])"
    own = template(
        tmp_path / "{mine}.ipynb",
        'word = ""\ncount = 1\nsizes = []',
        show,
        "print('hidden', file=sys.stderr)",
    )
    path = report.build(
        folder, template=own, parameters={"word": "007", "count": "12", "sizes": (np.int64(1), 2)}
    )
    assert path.name == "report_{mine}.html"
    assert str(["007", 12, [1, 2], sys.executable, True]) in path.read_text(encoding="utf-8")
    assert "hidden" not in re.sub("<style>.*</style>", "", path.read_text(encoding="utf-8"), flags=re.S)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("1 / 0", "ZeroDivisionError: division by zero"), ("import os\nos._exit(1)", "kernel died")],
)
def test_a_failing_template_names_the_cause_and_leaves_all_as_it_was(cell, cause, folder, tmp_path):
    (folder / "report.html").write_text("the last good report")
    before = (
        {path: path.read_bytes() for path in folder.iterdir() if path.is_file()},
        psutil.Process().children(),
    )
    with pytest.raises(InputError, match=cause):
        report.build(folder, template=template(tmp_path / "bad.ipynb", "x = 1", cell), name="report")
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before[0]
    assert set(psutil.Process().children()) <= set(before[1])


def test_wrong_requests_are_refused(folder, tmp_path):
    (tmp_path / "text.ipynb").write_text("not a notebook")
    for options, message in [
        ({"parameters": {"max_piars": 1}}, "Did you mean 'max_pairs'"),
        ({"template": "alignmnet"}, "Did you mean 'alignment'"),
        ({"template": tmp_path / "none.ipynb"}, "There is no template"),
        ({"template": tmp_path / "text.ipynb"}, "Cannot read the template"),
    ]:
        with pytest.raises(InputError, match=message):
            report.build(folder, **options)
    with pytest.raises(InputError, match=r"holds no results\.h5ad"):
        report.build(tmp_path)


def test_the_cohort_index_links_reports_and_names_failures(folder, runs, names, tab):
    (folder / "report.html").write_text("<h1>Its report</h1>")
    path = report.index(
        folder.parent, {"007": folder, "full": runs["full"], names.script: f"No file {names.script}"}
    )
    assert escape(f"No file {names.script}") in path.read_text(encoding="utf-8")
    tab.page.goto(path.as_uri())
    scores = pd.read_csv(runs["full"] / "metrics.csv").query("step == 'integration' and metric == 'ARI'")
    assert all(f"{value:.3f}" in tab.page.inner_text("main") for value in scores["value"])
    assert len(scores) == 4
    tab.page.get_by_text("Open the report").first.click()
    assert tab.page.inner_text("h1") == "Its report"


def test_notebooks_are_committed_without_outputs():
    paths = [*report.templates().values(), *Path(__file__).parents[2].glob("notebooks/*.ipynb")]
    assert len(paths) > 10
    assert not any(cell.get("outputs") for path in paths for cell in nbformat.read(path, 4).cells)


def test_labels_that_no_two_slices_share_are_flagged_and_not_scored(results):
    adata = results["full"].adata.copy()
    adata.obs["label"] = adata.obs["label"].astype(str) + adata.obs["slice"].astype(str)
    assert stkit.tl.alignment_scores(adata).empty
    adata.uns["stkit"]["tables"] = {}
    summary, scores = (
        str(part(pl.Results(adata))) for part in (pl.sections.summary, pl.sections.alignment_scores)
    )
    assert "occur in no other slice" in summary and "no aligned pair has a label in common" in scores
