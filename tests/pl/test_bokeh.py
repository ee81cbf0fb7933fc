"""stkit's own way into Bokeh, held against HoloViews's, and on a page without a server."""

import holoviews as hv
import numpy as np
import pytest
from bokeh.core.property.vectorization import Field
from bokeh.models import GridPlot, LinearColorMapper

from stkit import InputError, pl
from tests.pl.figures import FIGURES, FLOWS

SAME_PLACES = ["x", "y", "x0", "y0", "x1", "y1", "left", "right", "xs", "ys", "radius", "size", "text"]


def drawn(model):
    """For each plot its title, and for each of its layers the places, sizes and colours."""

    def resolved(renderer, name):
        given = getattr(renderer.glyph, name)
        given = given.field if isinstance(given, Field) else given
        values = renderer.data_source.data.get(given, given) if isinstance(given, str) else given
        # HoloViews nests each outline, and repeats its first corner.
        return [np.unique(outline) for outline in values] if name in ("xs", "ys") else np.asarray(values)

    def layer(renderer):
        names = renderer.glyph.properties()
        color = next(name for name in ("text_color", "fill_color", "line_color") if name in names)
        found = {name: resolved(renderer, name) for name in [*SAME_PLACES, color] if name in names}
        if isinstance(
            mapper := getattr(getattr(renderer.glyph, color), "transform", None), LinearColorMapper
        ):
            found["scale"] = [list(mapper.palette), mapper.low, mapper.high]
        return found

    plots = [cell[0] for cell in model.children] if isinstance(model, GridPlot) else [model]
    return [
        (plot.title.text, [layer(own) for own in plot.renderers if own.name != "swatches"])
        for plot in plots
        if hasattr(plot, "title")
    ]


@pytest.mark.parametrize("name", [name for name in FIGURES if "stack" not in name and name != "row"])
def test_every_figure_is_drawn_as_holoviews_draws_it(block, name):
    figure = FIGURES[name][0](block)
    np.testing.assert_equal(drawn(pl.Live(figure).model), drawn(hv.render(figure, backend="bokeh")))


def test_an_update_sends_only_what_differs(block):
    maps, changed = pl.SliceMaps(block, slices=["a", "b"]), []
    live = pl.Live(maps.draw("domain"))
    for model in (before := live.model.references()):
        for name in model.properties():
            model.on_change(name, lambda attr, old, new: changed.append(attr))
    live.update(maps.draw("domain"))
    assert (changed, live.model.references()) == ([], before)
    live.update(maps.draw("domain", opacity=0.5))
    assert changed == ["fill_alpha"] * 2


def test_a_users_options_and_layers_are_left_to_holoviews(block):
    assert "purple" in pl.page.to_html(pl.umap(block).opts(bgcolor="purple", backend="bokeh"))
    assert "Span" in pl.page.to_html(pl.grid([pl.umap(block) * hv.VLine(0)], 1))
    assert "Quad" in pl.page.to_html(pl.bars(FLOWS, "target", "spots").values()[0].values()[0])
    with pytest.raises(InputError, match=r"panel\.pane\.HoloViews"):
        pl.Live(pl.umap(block) * hv.VLine(0))


@pytest.fixture
def show(tab, tmp_path, monkeypatch):
    """Open a page of what `pl.show` displays."""

    def open_page(*items):
        shown = []
        monkeypatch.setattr("IPython.display.display", lambda output: shown.append(output.data))
        pl.start()
        pl.show(*items)
        (tmp_path / "page.html").write_text(f"<!DOCTYPE html><meta charset=utf-8>{''.join(shown)}", "utf-8")
        return tab.open((tmp_path / "page.html").as_uri())

    return open_page


def test_a_grid_with_a_users_title_is_drawn(block, show):
    page = show(pl.spatial(block, slices=["a"]).opts(title="My title", backend="bokeh"))
    assert page.get_by_text("My title").is_visible()


def test_a_pages_maps_zoom_together_reset_and_name_spots_as_text(block, names, show, tab):
    block.obs["label"] = f"</script>{names.script}"
    page = show(pl.spatial(block, "label", slices=["a", "b"]), 0.25)
    starts = f"{tab.PLOTS}.map(view => view.model.x_range.start)"
    assert page.get_by_text("0.25").is_visible()
    page.mouse.move(*tab.point("b", 0.525, 0.525), steps=3)
    page.locator(".bk-tooltip-row-value", has_text=names.script).wait_for()
    before = page.evaluate(starts)
    page.locator(".bk-tool-icon-wheel-zoom").click()
    page.mouse.move(*tab.point("a", 0.5, 0.5))
    page.mouse.wheel(0, -400)
    page.wait_for_function(f"{starts}.every(start => start > {before[0] / 2})")
    page.locator(".bk-tool-icon-reset").click()
    page.wait_for_function(f"{starts}.every(start => start == {before[0]})")
