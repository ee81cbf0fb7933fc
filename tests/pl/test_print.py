"""Saved figures, read back from their files."""

import re
from io import BytesIO
from xml.etree import ElementTree

import holoviews as hv
import matplotlib
import numpy as np
import pandas as pd
import pytest
from bokeh.models import ColorBar
from PIL import Image, ImageColor
from scipy import ndimage

from stkit import InputError, pl
from tests.pl.figures import FIGURES


def words(figure):
    drawing = ElementTree.fromstring(pl.to_bytes(figure, "svg", dpi=60))
    return {node.text for node in drawing.iter("{http://www.w3.org/2000/svg}text")}


def where(picture, color):
    return np.argwhere((np.asarray(picture.convert("RGB")) == ImageColor.getrgb(color)).all(axis=2))


@pytest.mark.slow
@pytest.mark.parametrize("name", FIGURES)
def test_every_figure_keeps_its_words_as_text(block, name):
    draw, expected = FIGURES[name]
    assert words(draw(block)) >= expected


def test_measurements_are_saved(cohort):
    assert words(pl.compare_composition(cohort)) >= {"healthy", "ill", "share of spots"}
    assert words(pl.trends(cohort, "A", by="condition")) >= {"A", "ill", "distance (µm)"}


@pytest.mark.slow
def test_a_pair_is_saved_over_its_image(series):
    pair = pl.Pair(series, "s1", "s2")
    figure = pl.grid([pair.overlay(), pair.matches(), pair.warp(), pair.left_out(), pair.mounted(0)], 3)
    assert words(figure) >= {"Aligned", "s1", "matched"}
    assert len(where(Image.open(BytesIO(pl.to_bytes(figure, "png", dpi=100))), "#f0c8dc")) > 100


@pytest.mark.parametrize("side", [40, 160])
def test_a_picture_has_the_right_colours_in_the_right_places_and_a_true_scale_bar(tiny, tmp_path, side):
    xy = (np.indices((side, side)).reshape(2, -1).T + 0.5) * 1000 / side
    corner = np.where((xy[:, 0] < 500) & (xy[:, 1] < 250), "top left", "rest")
    adata = tiny(xy, label=pd.Categorical(corner), um_per_unit=1.0)
    pl.save(pl.spatial(adata, "label"), tmp_path / "new" / "map.PNG")
    picture, colors = Image.open(tmp_path / "new" / "map.PNG"), pl.palette(adata, "label")
    rest = where(picture, colors["rest"])
    (top, left), bottom = rest.min(axis=0), rest[:, 0].max()
    micrometres = 1000 / (bottom - top)
    tissue = picture.crop(tuple(map(int, (left, top, left + bottom - top, bottom))))
    np.testing.assert_allclose(
        micrometres * where(tissue, colors["top left"]).max(axis=0), [250, 500], rtol=0.04
    )
    ink = np.asarray(picture.convert("L"))[bottom + 5 :] < 128
    widest = max(columns.stop - columns.start for _, columns in ndimage.find_objects(ndimage.label(ink)[0]))
    assert micrometres * widest == pytest.approx(200, rel=0.03)
    assert "200 µm" in words(pl.spatial(adata, "label"))


@pytest.mark.slow
def test_a_pdf_embeds_its_font_and_rasterises_only_large_slices(tiny, block):
    large = tiny(np.random.default_rng(0).random((50_000, 2)))
    small, coarse, fine = (
        pl.to_bytes(pl.spatial(a), dpi=n) for a, n in [(block, 300), (large, 300), (large, 600)]
    )
    assert b"/FontFile2" in small
    assert b"/Subtype /Image" not in small
    assert [int(re.search(rb"/Width (\d+)", file)[1]) for file in (coarse, fine)] == [575, 1150]


@pytest.mark.slow
def test_a_saved_legend_is_whole(tiny):
    names = [f"a long name of cell type number {n}" for n in range(70)]
    assert words(pl.spatial(tiny(np.arange(140).reshape(70, 2), label=names), "label")) >= set(names)


def test_a_users_colour_map_reaches_the_dots_and_the_colour_bar(block):
    figure = pl.umap(block, "B").opts(cmap="Reds", clim=(0, 500), backend="bokeh")
    bar = hv.render(figure, backend="bokeh").select_one({"type": ColorBar})
    assert (bar.color_mapper.high, bar.color_mapper.palette[0]) == (500, "#fff5f0")
    assert "500" in words(figure)
    picture = np.asarray(Image.open(BytesIO(pl.to_bytes(figure, "png", dpi=60))))
    assert (picture[..., 0] >= picture[..., 1]).all()  # no green of viridis


def test_saving_is_repeatable_and_leaves_matplotlib_alone(block):
    figure, before = pl.umap(block), dict(matplotlib.rcParams.copy())
    assert all(pl.to_bytes(figure, kind) == pl.to_bytes(figure, kind) for kind in ("pdf", "svg"))
    assert matplotlib.rcParams["pdf.fonttype"] == before["pdf.fonttype"] != 42


def test_what_cannot_be_saved_is_refused_and_the_old_file_stays(block, tmp_path):
    (tmp_path / "old.pdf").write_text("kept")
    for figure, name in [(pl.umap(block), "old.jpg"), (block, "old.pdf"), (hv.VLine(1), "old.pdf")]:
        with pytest.raises(InputError, match="Cannot save"):
            pl.save(figure, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
