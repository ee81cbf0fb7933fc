"""What the figures draw, against known truth."""

import holoviews as hv
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from bokeh.models import Legend, ScaleBar
from scipy import sparse
from scipy.spatial import KDTree

import stkit
from stkit import InputError, pl


def tiny(xy, **obs):
    counts = sparse.csr_matrix(np.c_[np.arange(len(xy)) % 5, np.ones(len(xy))], dtype=np.float32)
    table = pd.DataFrame(obs, index=np.arange(len(xy)).astype(str))
    return AnnData(
        counts, obs=table, var=pd.DataFrame(index=["A", "B"]), obsm={"spatial": np.asarray(xy, float)}
    )


def points(figure):
    return figure.traverse(lambda element: element, [hv.Points])


def legend(figure):
    (box,) = hv.render(figure, backend="bokeh").select({"type": Legend})
    shades = box.items[0].renderers[0].data_source.data["fill_color"]
    return {item.label.value: shades[item.index] for item in box.items}


def test_tissue_keeps_its_shape_and_image_orientation_in_micrometres():
    figure = pl.spatial(tiny([[0, 0], [100, 0], [0, 20]], um_per_unit=2.0))
    xy = points(figure)[0].array(["x", "y"])
    np.testing.assert_allclose(xy - xy[0], [[0, 0], [200, 0], [0, -40]])
    plot = hv.render(figure, backend="bokeh").children[0][0]
    assert plot.frame_width == plot.frame_height
    assert plot.x_range.end - plot.x_range.start == plot.y_range.end - plot.y_range.start > 200
    assert plot.select_one({"type": ScaleBar}).unit == "µm"


def test_no_scale_bar_without_units():
    assert not list(
        hv.render(pl.spatial(tiny([[0, 0], [9, 0], [0, 2]])), backend="bokeh").select({"type": ScaleBar})
    )


def test_slices_of_like_size_zoom_together_and_a_small_one_fills_its_own_panel():
    square = np.array([[0, 0], [1, 0], [0, 1]])
    adata = tiny(
        np.vstack([square * 100, square * 80, square]), slice=np.repeat(list("abc"), 3), um_per_unit=1.0
    )
    a, b, c = (cell[0].x_range for cell in hv.render(pl.spatial(adata), backend="bokeh").children)
    assert a is b
    assert c.end < 1 < 50 < a.end


def test_a_gene_is_drawn_in_log_counts_per_10000():
    adata = tiny(np.random.default_rng(0).random((10, 2)))
    counts = adata.X.toarray()
    expected = np.log1p(1e4 * counts[:, 0] / counts.sum(axis=1))
    np.testing.assert_allclose(points(pl.spatial(adata, "A"))[0]["value"], expected, rtol=1e-5)


def test_a_mistyped_name_gets_a_suggestion(results):
    with pytest.raises(InputError, match="Did you mean 'domain'"):
        pl.spatial(results["full"].adata, "domian")


def test_a_label_has_one_colour_everywhere(results, names):
    adata = results["full"].adata
    colors = pl.palette(adata, "domain")
    assert len(set(colors.values())) == 4
    figures = pl.spatial(adata, "domain"), pl.umap(adata), pl.composition(adata)
    assert all(legend(figure) == colors for figure in figures)
    assert legend(pl.Pair(adata, *names.slices[:2]).overlay(color="domain")).items() <= colors.items()
    assert {trace.name: trace.marker.color for trace in pl.stack(adata, "domain").data} == colors
    assert pl.palette(adata[adata.obs["domain"] == "3"], "domain") == {"3": colors["3"]}


def test_large_slices_are_rasterised_the_right_way_up():
    xy = np.random.default_rng(0).random((30_000, 2))
    adata = tiny(xy, side=pd.Categorical(np.where(xy[:, 1] < 0.5, "top", "under")))
    for color in ("side", xy[:, 1]):
        (image,) = pl.spatial(adata, color)
        assert isinstance(image, hv.Image)
        assert image.data.size < 20_000
        assert np.nanmean(image.data[:20]) < 0.2 < 0.8 < np.nanmean(image.data[-20:])


def test_the_tissue_image_moves_with_its_spots():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=300, n_genes=60)
    second = (adata.obs["slice"] == "s2").to_numpy()
    xy, marked = adata.obsm["spatial"][second], (adata.obs["label"][second] == "WM").to_numpy()
    xy -= (corner := xy.min(axis=0) - 200)
    adata.obsm["spatial"][second] -= corner
    row, column = np.indices((150, 150)).reshape(2, -1)
    photo = 255 * marked[KDTree(xy).query(np.c_[column, row] / 0.05)[1]].reshape(150, 150, 1).repeat(3, 2)
    adata.uns["spatial"] = {"s2": {"images": {"hires": photo}, "scalefactors": {"tissue_hires_scalef": 0.05}}}
    stkit.tl.align(adata)
    for basis in ("spatial", "spatial_aligned"):
        ((image, spots),) = pl.spatial(adata, slices=["s2"], basis=basis)
        under = image.data[(*image.sheet2matrixidx(spots["x"], spots["y"]), 0)]
        assert np.mean((under > 127) == marked) > 0.97


def test_a_pair_lies_closer_after_than_before_and_marks_unmatched_spots(results, names):
    adata, (a, b) = results["full"].adata, names.slices[:2]
    pair = pl.Pair(adata, a, b)

    def agreement(stage):
        under, over = points(pair.overlay(stage, "label"))
        return np.mean(under["value"] == over["value"][KDTree(over.array("xy")).query(under.array("xy"))[1]])

    assert agreement("after") > 0.7 > 0.5 > agreement("before")
    plan = adata.obsp["alignment"][results["full"].slices[a]][:, results["full"].slices[b]].toarray()
    assert np.sum(pair.left_out()["value"] == f"only in {a}") == np.sum(plan.sum(axis=1) == 0) > 0


def test_the_stack_says_when_it_is_sampled_or_not_to_scale(results):
    adata = results["full"].adata
    sampled, true = pl.stack(adata, max_spots=200), pl.stack(adata, spacing=0)
    drawn = sum(len(trace.x) for trace in sampled.data)
    assert f"A sample of {drawn} of {adata.n_obs:,}" in sampled.layout.title.text
    assert "not to scale" in sampled.layout.title.text
    assert true.layout.title.text == f"All {adata.n_obs:,} spots. Heights are to scale."
    first, second = true.data[:2]
    width = np.ptp(adata.obsm["spatial_3d"][results["full"].slices["007"], 0])
    assert (second.z[0] - first.z[0]) / np.ptp(first.x) == pytest.approx(10 / width, rel=1e-3)
    assert "not to scale" in pl.stack(results["aligned"].adata, spacing=0).layout.title.text


def test_the_lasso_finds_the_spots_drawn_inside_it(results):
    adata = results["full"].adata
    drawn = pl.umap(adata, np.arange(adata.n_obs))
    inside = drawn["value"][(drawn["x"] > 0) & (drawn["y"] > 0)]
    found = pl.lassoed(adata, [(0, 0), (2, 0), (2, 2), (0, 2)])
    assert np.flatnonzero(found).tolist() == sorted(inside) != []


def test_charts_draw_the_numbers_in_their_tables(results):
    adata = results["full"].adata
    table = pd.DataFrame({"method": ["a", "a", "b"], "score": [0.2, 0.4, 0.9]})
    ((boxes, _),) = pl.bars(table, "method", "score")
    np.testing.assert_allclose(boxes["x1"], [0.3, 0.9])
    values = np.random.default_rng(0).random(adata.n_obs)
    _, means = pl.violins(adata, values, split="condition")
    expected = pd.Series(values, adata.obs_names).groupby(
        [adata.obs["domain"], adata.obs["condition"]], observed=True
    )
    np.testing.assert_allclose(means["y"], expected.mean(), rtol=1e-5)
    shares = pl.composition(adata, by="condition")
    assert shares["share"].sum() == pytest.approx(2)
    first = adata.obs["condition"] == pd.Categorical(adata.obs["condition"]).categories[0]
    assert shares["share"][0] == pytest.approx(np.mean(adata.obs["domain"][first] == "1"))


def test_tables_keep_text_as_text():
    table = pd.DataFrame({"<i>gene": ["=1+1", "<b>x</b>"], "p_value": [1e-30, np.nan]})
    page = pl.table(table, name='a"b')
    assert "<b>" not in page
    assert "<i>" not in page
    assert "1e-30" in page
    assert pl.page.csv_bytes(table).splitlines()[1] == b"'=1+1,1e-30"
