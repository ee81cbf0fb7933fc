"""Figures in a browser, served on loopback."""

import socket

import holoviews as hv
import numpy as np
import pandas as pd
import panel as pn
import pytest

from stkit import pl

PLOT = "[...Bokeh.index.all_views()].find(view => view.model.type == 'Figure')"
KEY = f"""{PLOT}?.model.right.filter(part => part.visible).flatMap(part =>
    part.type == 'Legend' ? part.items.map(item => item.label.value) : part.type == 'ColorBar' ? [part.title] : [])"""
IMAGES = f"{PLOT}.model.renderers.map(layer => layer.data_source.data.dw?.[0]).filter(Boolean)"
RANGE = f"[{PLOT}.model.x_range.start, {PLOT}.model.x_range.end]"


@pytest.fixture
def show(tab):
    """Open the page that `build` makes from a choice among `options`."""
    servers = []

    def open_page(build, options=("",)):
        def page():
            choice = pn.widgets.Select(options=list(options))
            return pn.Column(build(choice), choice)

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        servers.append(pn.serve(page, port, "127.0.0.1", f"127.0.0.1:{port}", show=False, threaded=True))
        while socket_refuses(port) and servers[-1].is_alive():
            tab.page.wait_for_timeout(50)
        return tab.open(f"http://127.0.0.1:{port}/")

    yield open_page
    tab.page.goto("about:blank")
    for server in servers:
        server.stop()


def socket_refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port))


def choose(page, option, key):
    page.locator("select").select_option(option)
    page.wait_for_function(f"key => JSON.stringify({KEY}) == JSON.stringify(key)", arg=key)


def test_a_map_sharpens_on_zoom_and_keeps_it_when_recoloured(tiny, show):
    xy = 10.0 * np.indices((150, 150)).reshape(2, -1).T
    adata = tiny(xy, side=pd.Categorical(np.where(xy[:, 0] < 700, "left", "right")), um_per_unit=1.0)
    adata.obs["band"] = pd.Categorical((xy[:, 1] // 300).astype(int).astype(str))
    photo = np.random.default_rng(0).integers(0, 255, (1500, 1500, 3), np.uint8)
    adata.uns["spatial"] = {
        "only": {"images": {"hires": photo}, "scalefactors": {"tissue_hires_scalef": 1.0}}
    }

    def build(choice):
        maps = pl.SliceMaps(adata)
        live = pl.Live(maps.draw("side"), scroll=True)
        pn.bind(lambda color: live.update(maps.draw(color)), choice, watch=True)
        return live

    page = show(build, ["side", "A", "band"])
    assert page.evaluate(IMAGES) == pytest.approx([1609] * 2, abs=1)
    page.mouse.move(160, 140)
    page.mouse.wheel(0, -400)
    page.wait_for_function(f"{IMAGES}.every(width => width < 1000)")
    zoomed = page.evaluate(RANGE)
    choose(page, "A", ["A, log counts per 10,000"])
    choose(page, "side", ["left", "right"])
    choose(page, "band", list("01234"))
    assert page.evaluate(RANGE) == zoomed
    assert page.evaluate(IMAGES) == pytest.approx([np.ptp(zoomed)] * 2, rel=0.01)


def test_a_map_of_another_size_is_shown_whole_in_the_same_plot(tiny, show, tab):
    xy = np.indices((20, 20)).reshape(2, -1).T
    figures = {
        name: pl.spatial(tiny(xy * 1.0, um_per_unit=unit), "A") for name, unit in (("1", 1.0), ("5", 5.0))
    }

    def build(choice):
        live = pl.Live(figures["1"], scroll=True)
        pn.bind(lambda name: live.update(figures[name]), choice, watch=True)
        return live

    page = show(build, figures)
    whole, plot = page.evaluate(RANGE), page.evaluate(f"{PLOT}.model.id")
    page.mouse.move(160, 140)
    page.mouse.wheel(0, -400)
    page.wait_for_function(f"{RANGE}[1] - {RANGE}[0] < {0.9 * np.ptp(whole)}")
    page.locator("select").select_option("5")
    page.wait_for_function(f"{RANGE}[1] > {whole[1]}")
    assert page.evaluate(RANGE) == pytest.approx(5 * np.array(whole))
    assert page.evaluate(f"{PLOT}.model.id") == plot


def test_a_live_figure_may_gain_images_panels_and_keys(block, show, tab):
    photo = {"images": {"hires": np.ones((200, 200, 3))}, "scalefactors": {"tissue_hires_scalef": 1}}
    block.uns["spatial"] = {"a": photo}
    figures = {
        "plain": pl.spatial(block, slices=["a"], image=False),
        "image": pl.spatial(block, "domain", slices=["a"]),
        "more": pl.spatial(block, "A", slices=["a", "d"]),
        "labels": pl.spatial(block, "label", slices=["a", "d"]),
        "violins": pl.violins(block, "A", split="slice"),
    }

    def build(choice):
        live = pl.Live(figures["plain"], scroll=True)
        pn.bind(lambda name: live.update(figures[name]), choice, watch=True)
        return live

    page = show(build, figures)
    page.mouse.move(*tab.point("a", 0.5, 0.5))
    page.mouse.wheel(0, -400)
    page.wait_for_function(f"{RANGE}[1] < 90")
    zoomed = page.evaluate(RANGE)
    for name, titles in {"image": "a", "more": "ad", "labels": "ad"}.items():
        with tab.redrawing():
            page.locator("select").select_option(name)
        assert tab.plots() == [[title, True] for title in titles]
        assert page.evaluate(RANGE) == zoomed
        assert page.evaluate(IMAGES) == pytest.approx([np.ptp(zoomed)], rel=0.01)
    assert page.get_by_text("_deep").is_visible()
    choose(page, "violins", list("abcd"))


def test_a_legend_stays_when_holoviews_updates_its_figure(series, show, tab):
    pair = pl.Pair(series, "s1", "s2")

    def build(choice):
        return pn.pane.HoloViews(pl.grid([hv.DynamicMap(pn.bind(pair.overlay, choice))], 1), backend="bokeh")

    page = show(build, pair.STAGES)
    before = page.evaluate(KEY)
    with tab.redrawing():
        page.locator("select").select_option("after")
    assert page.evaluate(KEY) == before
    assert page.get_by_text("s1", exact=True).is_visible()


def test_many_labels_leave_the_toolbar_free_and_hover_names_them_as_text(tiny, names, show):
    xy = np.indices((9, 9)).reshape(2, -1).T
    labels = [names.script if number == 40 else f"a long name of cell type {number}" for number in range(81)]
    page = show(lambda _: pl.Live(pl.spatial(tiny(xy, label=labels), "label")))
    page.locator(".bk-tool-icon-reset").click(timeout=20_000)  # fails if something lies over it
    x, y = page.evaluate(
        f"(view => [view.el.getBoundingClientRect().x + view.frame.bbox.hcenter,"
        f" view.el.getBoundingClientRect().y + view.frame.bbox.vcenter])({PLOT})"
    )
    page.mouse.move(x, y, steps=3)
    page.locator(".bk-tooltip-row-value", has_text=names.script).wait_for()


def test_a_lasso_and_a_tap_report_their_panel_and_place(block, show, tab):
    maps, heard = pl.SliceMaps(block, slices=["a", "b"]), []

    def build(_):
        def lassoed(panel, corners):
            heard.append((panel, maps.inside("b", corners)))
            live.update(maps.draw("domain", highlight=heard[-1][1]))

        def tapped(*place):
            heard.append(place)
            live.update(maps.draw("label"))

        return (live := pl.Live(maps.draw("domain"), on_lasso=lassoed, on_tap=tapped))

    page = show(build)
    with tab.redrawing():
        tab.lasso("b", 0.01, 0.5)
    with tab.redrawing():
        page.mouse.click(*tab.point("a", 0.5, 0.25))
    (panel, chosen), place = heard
    assert panel == 1
    np.testing.assert_array_equal(chosen, (block.obs["slice"] == "b") & (block.obsm["spatial"][:, 0] < 95))
    assert place == pytest.approx((0, 0, 51), abs=2)


def test_the_stack_names_its_slices_and_offers_no_upload(block, tab, tmp_path):
    pl.stack(block, "domain", surface="2").write_html(tmp_path / "stack.html")
    tab.page.goto((tmp_path / "stack.html").as_uri())
    tab.page.locator(".annotation-text", has_text="d").wait_for()
    buttons = tab.page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title)")
    assert "Zoom" in buttons
    assert not [title for title in buttons if "Share" in title]
