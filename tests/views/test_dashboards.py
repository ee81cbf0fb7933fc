"""Every view, operated in a browser as a visitor would."""

from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pandas as pd
import panel as pn
import pytest

from stkit import InputError, serve

VIEWS = ["domains", "stack", "alignment", "markers", "benchmarks"]


@pytest.fixture(scope="module")
def server(runs, start_server):
    with start_server(runs.values()) as started:
        yield started


def visit(tab, server, **link):
    page = tab.open(f"{server.url}?{urlencode(link)}")
    assert all(room for _, room in tab.plots())
    return page


def choose(tab, label, option):
    with tab.redrawing():
        tab.page.get_by_label(label, exact=True).select_option(label=option)


def nudge(tab, slider=0):
    with tab.redrawing():
        tab.page.locator(".noUi-base:visible").nth(slider).click(position={"x": 40, "y": 3})


def search(tab, gene):
    with tab.redrawing():
        tab.page.get_by_label("Gene", exact=True).fill(gene)
        tab.page.keyboard.press("Enter")


def titles(tab):
    return [title for title, _ in tab.plots()]


def test_it_opens_on_a_drawn_view_at_both_names_and_switches(server, tab):
    page = tab.open(server.url.replace("localhost", "127.0.0.1"))
    assert {"007", "shuffled", "Composition by condition"} < set(titles(tab))
    with tab.redrawing():
        page.locator("select").first.select_option("aligned")
    assert "shuffled" not in titles(tab)
    with tab.redrawing():
        page.get_by_role("button", name="Alignment").click()
    assert "Unmatched spots" in titles(tab)
    assert all(room for _, room in tab.plots())


def test_domains(server, new_tab):
    page = visit(tab := new_tab(), server, view="domains")
    choose(tab, "Colour by", "Label")
    for box in (page.get_by_label("shuffled"), page.get_by_role("checkbox").first):  # a slice, and the image
        with tab.redrawing():
            box.uncheck()
    nudge(tab)

    plots = "[...Bokeh.index.all_views()].filter(view => view.model.type == 'Figure')"
    ends, corner = (
        f"{plots}.slice(0, 3).map(view => view.model.x_range.end)",
        "view.el.getBoundingClientRect()",
    )
    wide = page.evaluate(ends)
    first = page.evaluate(f"(view => {corner})({plots}[0])")
    page.mouse.move(first["x"] + 150, first["y"] + 150)
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"{ends}.every(end => end < {wide[0]})")

    umap = page.evaluate(
        f"(view => {corner})({plots}.find(view => view.model.title.text.startsWith('UMAP')))"
    )
    with tab.redrawing():
        page.mouse.move(umap["x"] + 20, umap["y"] + 40)
        page.mouse.down()
        for x, y in [(160, 40), (160, 300), (20, 300)]:
            page.mouse.move(umap["x"] + x, umap["y"] + y, steps=4)
        page.mouse.up()
    said = page.get_by_text("are in the lasso").inner_text()
    assert 50 < int(said.split()[0]) < 1000

    colleague = new_tab()
    assert colleague.open(page.url).get_by_text("are in the lasso").inner_text() == said
    assert titles(colleague) == titles(tab)
    with tab.redrawing():
        page.get_by_role("button", name="Clear the lasso").click()
    assert colleague.page.get_by_text(said).is_visible()  # visitors share no widget
    with page.expect_download() as download:
        page.once("dialog", lambda dialog: dialog.accept("figure.png"))
        page.locator(".bk-tool-icon-save").first.click()
    assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_stack(server, tab):
    page = visit(tab, server, view="stack")
    page.wait_for_selector(".legendtoggle")
    for option in ("Label", "Confidence", "Gene"):
        choose(tab, "Colour by", option)
    search(tab, "gene12")
    choose(tab, "Positions", "Before alignment")
    nudge(tab)
    with tab.redrawing():
        page.get_by_label("007").uncheck()


def test_alignment(server, tab, results):
    page = visit(tab, server, view="alignment")
    nudge(tab)
    choose(tab, "Positions", "As mounted")
    choose(tab, "Colour by", "Label")
    failed = results["full"].pairs.query("verdict == 'no match'").iloc[0]
    choose(tab, "Pair", f"{failed.b} onto {failed.a} (no match)")
    assert page.get_by_text("It was not used").is_visible()
    with tab.redrawing():
        page.locator(".tabulator-cell:visible").first.click()


def test_markers(server, tab, results, names):
    from playwright.sync_api import expect

    page = visit(tab, server, view="markers", slice="007")
    assert page.get_by_label("Slice", exact=True).input_value() == "007"
    for gene in ("gene12", "{gene}"):
        search(tab, gene.upper())
        assert titles(tab)[:3] == [f"{gene}, {kind}" for kind in ("measured", "denoised", "centre")]
    page.get_by_label("Gene", exact=True).fill("no such gene")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Gene", exact=True)).to_have_value("{gene}", timeout=60_000)
    first = "[...Bokeh.index.all_views()].find(view => view.model.type == 'GlyphRenderer').model"
    adata = results["full"].adata
    counts = adata[adata.obs["slice"] == "007"].X.toarray()
    expected = np.log1p(1e4 * counts[:, adata.var_names.get_loc("{gene}")] / counts.sum(axis=1))
    np.testing.assert_allclose(page.evaluate(f"[...{first}.data_source.data.value]"), expected, rtol=1e-4)
    assert page.evaluate(f"{first}.glyph.fill_color.transform.high") == pytest.approx(
        np.quantile(expected, 0.995)
    )

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert "'=1+1" in set(pd.read_csv(download.value.path())["gene"])
    page.locator(".tabulator-col[tabulator-field=gene]").click()
    cell = page.locator(".tabulator-cell[tabulator-field=gene]").first
    cell.filter(has_text=names.script).wait_for()  # "<" sorts first
    with tab.redrawing():
        cell.click()
    assert dict(parse_qsl(urlsplit(page.url).query))["gene"] == names.script
    page.get_by_label("Gene", exact=True).fill("")
    page.get_by_label("Gene", exact=True).press_sequentially("<im")
    page.locator(".bk-menu").get_by_text(names.script).wait_for()
    choose(tab, "Violins by", "Slice")
    choose(tab, "Slice", "shuffled")
    assert page.get_by_text("was not merged with any other").is_visible()


def test_benchmarks(server, tab):
    page = visit(tab, server, view="benchmarks", step="alignment")
    assert {"plan accuracy", "full"} < set(titles(tab))
    choose(tab, "Score across datasets", "overlap")
    assert {"full", "aligned"} < set(titles(tab))
    choose(tab, "Step", "integration")
    assert "ARI" in titles(tab)
    page.locator(".tabulator-col[tabulator-field=method]").click()
    page.locator(".tabulator-cell[tabulator-field=method]").first.filter(has_text="Harmony").wait_for()


def test_a_stale_link_opens_the_defaults(server, tab):
    visit(tab, server, dataset="gone", view="domains", color="x", slices="[1", lasso="[[1]]", opacity="9")
    assert "007" in titles(tab)


@pytest.mark.parametrize(
    ("dataset", "name", "said", "draws"),
    [
        ("lone", "domains", "needs labels in two slices", True),
        ("lone", "stack", "only one slice", False),
        ("lone", "alignment", "only one slice", False),
        ("lone", "markers", "only one slice", True),
        ("lone", "benchmarks", "Bars are means", True),
        ("aligned", "domains", "No embedding: it was not asked for", True),
        ("aligned", "stack", "Drag to rotate", True),
        ("aligned", "alignment", "overlaps", True),
        ("aligned", "markers", "No marker genes: it was not asked for", True),
        ("aligned", "benchmarks", "Bars are means", True),
    ],
)
def test_each_view_works_outside_a_server_or_says_what_is_missing(dataset, name, said, draws, runs):
    models = pn.panel(serve.view(name, runs[dataset])).get_root().references()
    assert any(said in str(getattr(model, "text", "")) for model in models)
    assert any(type(model).__name__ in ("figure", "PlotlyPlot") for model in models) == draws


def test_a_view_takes_its_controls_by_name(runs):
    assert serve.view("markers", runs["full"], gene="gene12", slice="007").state["gene"] == "gene12"
    with pytest.raises(InputError, match="Did you mean 'gene'"):
        serve.view("markers", runs["full"], gen="gene12")
