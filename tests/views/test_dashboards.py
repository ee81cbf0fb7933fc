"""Every view, operated in a browser as a visitor would."""

import shutil
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pandas as pd
import pytest

from stkit import io
from stkit.pipeline import Options, run


@pytest.fixture(scope="module")
def server(runs, start_server, tmp_path_factory):
    """It serves the three runs, and a cohort of its own that tests may change."""
    cohort = tmp_path_factory.mktemp("cohort")
    shutil.copytree(runs["lone"], cohort / "changing")
    with start_server([*runs.values(), cohort]) as started:
        started.cohort = cohort
        yield started


def visit(tab, server, **link):
    page = tab.open(f"{server.url}?{urlencode(link)}")
    assert all(room for _, room in tab.plots())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


def shown(tab):
    """The view whose tab is chosen. Others may have been drawn out of sight."""
    return tab.page.locator("section:not([inert])")


def choose(tab, label, option):
    with tab.redrawing():
        shown(tab).get_by_label(label, exact=True).select_option(label=option)


def press(tab, button):
    with tab.redrawing():
        tab.page.get_by_role("button", name=button, exact=True).click()


def enter(tab, label, text):
    shown(tab).get_by_label(label, exact=True).fill(text)
    tab.page.keyboard.press("Enter")


def titles(tab):
    return [title for title, _ in tab.plots()]


def download(tab, button):
    with tab.page.expect_download() as saved:
        shown(tab).get_by_role("button", name=button).first.click()
    return saved.value.path()


def test_domains_keep_their_zoom_and_a_link_holds_the_lasso(server, new_tab):
    page = visit(tab := new_tab(), server)
    assert not page.get_by_role("button", name="Annotate").count()
    ends = f"{tab.PLOTS}.slice(0, 3).map(view => view.model.x_range.end)"
    wide = page.evaluate(ends)
    page.mouse.move(*tab.point("007", 0.5, 0.5))
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"{ends}.every(end => end < {wide[0]})")
    zoomed = page.evaluate(ends)
    choose(tab, "Colour by", "Gene")
    with tab.redrawing():
        tab.lasso("UMAP", 0.02, 0.5)
    assert page.evaluate(ends) == pytest.approx(zoomed)
    said = page.get_by_text("are in the lasso").inner_text()
    assert 50 < int(said.split()[0]) < 1000
    assert download(tab, "PDF").read_bytes().startswith(b"%PDF")

    colleague = new_tab()
    assert colleague.open(page.url).get_by_text("are in the lasso").inner_text() == said
    press(tab, "Clear the lasso")
    assert colleague.page.get_by_text(said).is_visible()  # visitors share no widget


def test_the_gene_goes_along_to_the_stack_and_back_returns(server, tab, results):
    page = visit(tab, server, view="markers", gene="gene12")
    press(tab, "3D stack")
    choose(tab, "Colour by", "Gene")
    assert shown(tab).get_by_label("Gene", exact=True).input_value() == "gene12"
    page.evaluate("history.go(-2)")
    page.wait_for_function(f"{tab.PLOTS}.some(view => view.model.title.text == 'gene12, measured')")
    page.go_forward()
    shown(tab).locator(".legendtoggle").first.wait_for()

    choose(tab, "Surface of", "1")
    lines = [line.split() for line in download(tab, "as a mesh").read_text().splitlines()]
    vertices, faces = (np.array([own[1:] for own in lines if own[0] == kind], float) for kind in "vf")
    assert (faces.min(), faces.max()) == (1, len(vertices))
    adata = results["full"].adata
    spots = adata.obsm["spatial_3d"][(adata.obs["domain"] == "1") & (adata.obs["stack"] == "007"), :2]
    assert np.ptp(vertices[:, :2], axis=0) == pytest.approx(np.ptp(spots, axis=0), rel=0.3)


def test_alignment(server, tab, results):
    page = visit(tab, server, view="alignment")
    choose(tab, "Positions", "As mounted")
    choose(tab, "Colour by", "Label")
    failed = results["full"].pairs.query("verdict == 'no match'").iloc[0]
    choose(tab, "Pair", f"{failed.b} onto {failed.a} (no match)")
    assert page.get_by_text("It was not used").is_visible()
    assert not page.get_by_text("Place landmarks").count()
    with tab.redrawing():
        shown(tab).locator(".tabulator-cell[tabulator-field=verdict]").first.click()


def test_markers(server, tab, results, names):
    page = visit(tab, server, view="markers", slice="007", gene="gene12")
    with tab.redrawing():
        enter(tab, "Gene", "{GENE}")
    assert titles(tab)[:3] == [f"{{gene}}, {kind}" for kind in ("measured", "denoised", "centre")]
    first = f"{tab.PLOTS}[0].model.renderers[0]"
    adata = results["full"].adata
    counts = adata[adata.obs["slice"] == "007"].X.toarray()
    expected = np.log1p(1e4 * counts[:, adata.var_names.get_loc("{gene}")] / counts.sum(axis=1))
    np.testing.assert_allclose(page.evaluate(f"[...{first}.data_source.data.color]"), expected, rtol=1e-4)
    enter(tab, "Gene", "gene12x")
    page.get_by_text("Did you mean gene12? This is still {gene}").wait_for()

    assert "'=1+1" in set(pd.read_csv(download(tab, "Download CSV"))["gene"])
    column = "section:not([inert]) .tabulator-cell[tabulator-field={}]".format
    shown(tab).locator(".tabulator-col[tabulator-field=group]").click()
    page.locator(column("rank")).nth(1).filter(has_text="2").wait_for()
    assert page.locator(column("rank")).all_inner_texts() == [str(rank) for rank in range(1, 13)]
    enter(tab, "Gene name contains", "<IMG")
    page.wait_for_function(
        "cells => cells.every(cell => !cell.isConnected)",
        arg=page.locator(column("gene")).element_handles()[-1:],
    )
    with tab.redrawing():
        page.locator(column("gene")).first.filter(has_text=names.script).click()
    assert dict(parse_qsl(urlsplit(page.url).query))["gene"] == names.script


def test_benchmarks_and_a_pause_draws_other_views_out_of_sight(server, tab):
    visit(tab, server, view="benchmarks", step="alignment")
    choose(tab, "Score across datasets", "overlap")
    assert all(f'"{words}"' in tab.drawn() for words in ("plan accuracy", "full", "aligned"))
    tab.page.locator("section[inert]").get_by_text("Clear the lasso").wait_for(state="attached")
    assert len(tab.plots()) == 2


def test_the_page_says_what_a_link_lacks_and_follows_the_files(server, tab, runs):
    page = visit(tab, server, dataset="changing", view="markers", gene="Pcp4")
    assert page.get_by_text("changing has no gene 'Pcp4'").is_visible()
    file = server.cohort / "changing/results.h5ad"
    io.save(io.load(runs["aligned"] / "results.h5ad"), file)
    page.get_by_text("results have changed").wait_for()
    assert shown(tab).get_by_label("Slice", exact=True).locator("option").count() == 2
    file.write_text("cut short")
    shown(tab).get_by_text("results.h5ad").wait_for()
    assert not page.get_by_text("Traceback").count()
    file.unlink()
    page.get_by_text("No dataset named 'changing'").wait_for()
    assert not titles(tab)


def test_edits_survive_a_second_editor_a_killed_server_and_a_rerun(
    runs, names, start_server, new_tab, tmp_path
):
    folder = shutil.copytree(runs["full"], tmp_path / "run")
    before = io.load(folder / "results.h5ad").obs
    with start_server([folder], "--edit") as server:
        ada, bob = new_tab(), new_tab()
        for tab, who, view in ((ada, "ada", "annotate"), (bob, "bob", "annotate")):
            visit(tab, server, view=view).get_by_placeholder("Your name").fill(who)
        with bob.redrawing():
            bob.lasso("007", 0.02, 0.5)
        bob.page.get_by_text("Genes that are raised").wait_for()
        with ada.redrawing():
            shown(ada).get_by_label("2", exact=True).check()
        enter(ada, "Name", names.script)
        press(ada, "Name or merge")
        shown(bob).get_by_label(names.script, exact=True).nth(1).wait_for()  # the first is a slice
        enter(bob, "Name", "lesion")
        press(bob, "Name or merge")

        press(ada, "Alignment")
        with ada.redrawing():
            shown(ada).get_by_role("checkbox").check()
        for count, place in enumerate([(0.3, 0.3), (0.7, 0.6)], 1):
            with ada.redrawing():
                ada.page.mouse.click(*ada.point("007", *place))
            ada.page.get_by_text("Now click the same place").wait_for()
            ada.page.mouse.click(*ada.point("<img", *place))
            ada.page.get_by_text(f"Saved landmarks: {count}").wait_for()
        server.process.kill()
        bob.page.get_by_role("dialog").get_by_text("connection was lost").wait_for()
        ada.page.goto("about:blank")
        for tab in (ada, bob):
            tab.faults[:] = [fault for fault in tab.faults if "not connected" not in fault]

    sources = io.sources(sorted(runs["full"].parent.glob("full?.h5ad")), names=names.slices)
    run(sources, folder, Options(template=None, n_domains=6, steps=["embed", "domains"]))
    after = io.load(folder / "results.h5ad")
    io.apply_edits(after, folder)
    edited = after.obs["domain_edited"]
    lesion = edited == "lesion"
    assert 0.3 < lesion[before["slice"] == "007"].mean() < 0.7
    assert (edited[(before["domain"] == "2") & ~lesion] == names.script).all()
    assert list(after.uns["stkit"]["edits"]["who"]) == ["ada", "bob", "ada", "ada"]
    in_first, _ = io.read_landmarks(after, folder)["007", names.script]
    assert (in_first[1] > in_first[0]).all()  # to the right and down, as clicked

    with start_server([folder], "--edit", port=server.port):
        with bob.page.expect_navigation():
            bob.page.get_by_role("link", name="Load the page again").click()
        bob.page.get_by_label("lesion").wait_for()
        bob.page.get_by_placeholder("Your name").fill("bob")
        bob.page.wait_for_function(bob.IDLE)
        press(bob, "Undo")
        assert not bob.page.get_by_label("lesion").count()
        assert shown(bob).get_by_label(names.script, exact=True).count() == 2
