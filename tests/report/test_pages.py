"""Reports and the cohort's index in a browser, on screen and in print."""

import shutil
import sys
from io import BytesIO
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import stkit
from stkit import pl, report


@pytest.fixture(scope="module")
def folder(runs, tmp_path_factory):
    return Path(shutil.copytree(runs["full"], tmp_path_factory.mktemp("pages") / "full {run}"))


@pytest.fixture(scope="module")
def dataset(folder):
    return report.build(folder)


def test_the_report_draws_offline(dataset, runs, results, names, tab):
    source = dataset.read_text(encoding="utf-8") + dataset.with_suffix(".ipynb").read_text(encoding="utf-8")
    private = runs["full"].parent, dataset.parent, Path(stkit.__file__).parents[1], sys.prefix
    assert not any(str(place) in source for place in private)
    page = tab.open(dataset.as_uri())
    assert len(tab.plots()) > 10
    assert all(room for _, room in tab.plots())
    text = page.inner_text("main")
    assert text.index("What was found") < text.index("What needs a look") < text.index("Provenance")
    assert all(
        part in text for part in [*names.slices, "doi:", results["full"].record["inputs"]["sha256"][0]]
    )
    page.set_viewport_size({"width": 1280, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280

    traces = "document.querySelector('.js-plotly-plot')._fullData.filter(t => t.visible === true).length"
    drawn = page.evaluate(traces)
    page.locator(".legendtoggle").first.click()
    page.wait_for_function(f"{traces} == {drawn - 1}")
    with page.expect_download() as download:
        page.get_by_text("Download CSV").first.click()
    assert pd.read_csv(download.value.path(), dtype=str)["slice"].tolist() == names.slices

    picture = page.get_by_alt_text("The 3D stack")
    assert not picture.is_visible()
    page.emulate_media(media="print")
    assert not page.locator(".js-plotly-plot").is_visible()
    pixels = np.asarray(Image.open(BytesIO(picture.screenshot())).convert("RGB"))
    assert np.mean(np.ptp(pixels, axis=2) > 50) > 0.02  # coloured spots, not a blank


@pytest.mark.parametrize("name", ["alignment", "integration", "benchmarks"])
def test_every_template_draws_and_shows_every_concern(name, folder, results, tab):
    tab.page.goto(report.build(folder, template=name).as_uri())
    tab.page.wait_for_function("Bokeh.documents.length == document.querySelectorAll('.stkit-plot').length")
    shown = tab.page.locator(".stkit-box.stkit-warn li").all_inner_texts()
    assert shown == report.sections.concerns(results["full"])
    assert any("shuffled" in concern for concern in shown)
    assert not tab.page.locator(".stkit-box.stkit-good").count()


def test_a_long_table_prints_whole_with_its_row_names(folder, tmp_path, tab):
    code = """import pandas as pd
from stkit import pl
pl.start()
pl.show(pd.DataFrame({"value": range(60)}, index=[f"row {n}" for n in range(60)]))"""
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), tmp_path / "long.ipynb")
    tab.page.goto(report.build(folder, template=tmp_path / "long.ipynb").as_uri())
    hidden = "box => box.scrollHeight - box.clientHeight"
    assert tab.page.locator(".stkit-table").evaluate(hidden) > 500
    tab.page.emulate_media(media="print")
    assert tab.page.locator(".stkit-table").evaluate(hidden) == 0
    assert "row 59" in tab.page.inner_text("main")
    assert "Scroll" not in tab.page.inner_text("main")


def test_the_index_links_reports_and_names_failures_and_concerns(
    dataset, runs, results, names, tmp_path, tab
):
    datasets = {"007": dataset.parent, "pair": runs["aligned"], names.script: f"No file {names.script}"}
    tab.page.goto(report.index(tmp_path, datasets).as_uri())
    outcomes = tab.page.locator(".stkit-table").first
    assert outcomes.locator(".stkit-badge").all_inner_texts() == ["needs a look", "finished", "failed"]
    assert all(part in outcomes.inner_text() for part in report.sections.concerns(results["full"]))
    assert f"No file {names.script}" in outcomes.inner_text()
    scores = pl.read_scores({"": runs["full"]}).query("step == 'integration' and metric == 'ARI'")["value"]
    assert len(scores) > 1
    assert all(f"{value:.3f}" in tab.page.inner_text("main") for value in scores)
    tab.page.get_by_text("Open the report").click()
    assert tab.page.inner_text("h1") == results["full"].name
