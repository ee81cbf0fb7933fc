"""What maps and their colours show, against known truth."""

import holoviews as hv
import numpy as np
import pandas as pd
import pytest
from bokeh.models import ColorBar, Legend, ScaleBar
from matplotlib.colors import to_hex
from scipy.spatial import KDTree

import stkit
from stkit import InputError, pl


def points(figure):
    return figure.traverse(lambda element: element, [hv.Points])


def plots(figure):
    return [cell[0] for cell in hv.render(figure, backend="bokeh").children]


def legend(figure):
    (box,) = hv.render(figure, backend="bokeh").select({"type": Legend})
    shades = box.items[0].renderers[0].data_source.data["shade"]
    return {item.label.value: shades[item.index] for item in box.items}


def pixels_at(image, xy):
    return image.data[image.sheet2matrixidx(*np.transpose(xy))]


def test_tissue_keeps_its_shape_and_image_orientation_in_micrometres(tiny):
    figure = pl.spatial(tiny([[0, 0], [100, 0], [0, 20]], um_per_unit=2.0))
    xy = points(figure)[0].array(["x", "y"])
    np.testing.assert_allclose(xy - xy[0], [[0, 0], [200, 0], [0, -40]])
    (plot,) = plots(figure)
    assert plot.frame_width == plot.frame_height
    assert plot.x_range.end - plot.x_range.start == plot.y_range.end - plot.y_range.start > 200
    assert plot.select_one({"type": ScaleBar}).unit == "µm"


def test_no_scale_bar_without_units_or_on_other_coordinates(tiny, block):
    for figure in pl.spatial(tiny([[0, 0], [9, 0], [0, 2]])), pl.spatial(block, slices=["a"], basis="X_umap"):
        assert plots(figure)[0].select_one({"type": ScaleBar}) is None


def test_slices_of_like_size_zoom_together_and_a_small_one_fills_its_own_panel(tiny):
    corners = np.array([[0, 0], [1, 0], [0, 1]])
    adata = tiny(
        np.vstack([corners * 100, corners * 80, corners]), part=np.repeat(list("abc"), 3), um_per_unit=1.0
    )
    a, b, c = (plot.x_range for plot in plots(pl.spatial(adata, slice_key="part")))
    assert a is b
    assert c.end < 1 < 50 < a.end


def test_default_maps_keep_sizes(block):
    block.obsm["spatial_rigid"], block.obsm["spatial_aligned"] = (
        block.obsm["spatial"],
        0.7 * block.obsm["spatial"],
    )
    assert np.ptp(points(pl.spatial(block))[1]["x"]) == np.ptp(pl.Results(block).place("b")[0][:, 0]) == 190


def test_several_genes_get_a_row_each_in_log_counts_per_10000(block):
    figure, counts = pl.spatial(block, ["A", "B"], slices=["a", "b"]), block.X[:400].toarray()
    expected = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    assert figure.shape == (2, 2)
    np.testing.assert_allclose([panel["value"] for panel in points(figure)[::2]], expected.T, rtol=1e-5)
    assert [plot.title.text for plot in plots(figure)] == ["A, a", "A, b", "B, a", "B, b"]


def test_a_gene_that_was_not_measured_is_never_zero(block):
    figure = pl.spatial(block, "A", slices=["c", "d"])
    measured, lacking = points(figure)
    assert np.isfinite(measured["value"]).all()
    assert np.isnan(lacking["value"]).all()
    assert list(legend(figure)) == ["not measured"]
    assert np.isnan(pl.Results(block).expression("A")).sum() == 400
    assert {trace.name: len(trace.x) for trace in pl.stack(block, "A").data}["not measured"] == 400


@pytest.mark.parametrize("draw", [pl.spatial, pl.stack, pl.umap, pl.violins, pl.dotplot])
def test_an_unknown_gene_is_an_error(block, draw):
    with pytest.raises(InputError, match="'Pcp4'"):
        draw(block, "Pcp4")


def test_values_or_a_highlight_that_do_not_fit_the_spots_are_refused(block):
    with pytest.raises(InputError, match="1600 spots"):
        pl.maps(block.obsm["spatial"], {"one slice's": np.arange(400)})
    with pytest.raises(InputError, match="1600 spots"):
        pl.spatial(block, "domain", highlight=np.arange(5))


def test_a_mistyped_name_gets_a_suggestion(block):
    with pytest.raises(InputError, match="Did you mean 'domain'"):
        pl.spatial(block, ["A", "domian"])


def test_confidence_is_drawn_from_0_to_1(block):
    block.obs["domain_confidence"] = np.linspace(0.8, 0.9, block.n_obs)
    bar = plots(pl.spatial(block, "domain_confidence", slices=["a"]))[0].select_one({"type": ColorBar})
    assert (bar.color_mapper.low, bar.color_mapper.high, bar.title) == (0, 1, "domain confidence")


def test_a_users_confidence_on_another_scale_is_not_clipped(block):
    block.obs["call_confidence"] = np.linspace(0, 100, block.n_obs)
    bar = plots(pl.spatial(block, "call_confidence", slices=["a"]))[0].select_one({"type": ColorBar})
    assert bar.color_mapper.high > 99


def test_a_domain_has_one_colour_everywhere_and_in_scanpys_place(block):
    figures = pl.spatial(block, "domain", slices=["a"]), pl.umap(block), pl.composition(block)
    colors = dict(zip(["1", "2"], block.uns["domain_colors"], strict=True))
    assert all(legend(figure) == colors for figure in figures)
    assert {trace.name: trace.marker.color for trace in pl.stack(block, "domain").data[:2]} == colors
    assert pl.palette(block[block.obs["domain"] == "2"], "domain") == {"2": colors["2"]}
    block.uns["domain_colors"] = ["red", "#00ff0080", "tab:blue"]
    assert pl.palette(block, "domain") == {"1": "#ff0000", "2": "#00ff00"}


@pytest.mark.slow
def test_squidpy_draws_the_stored_colours(block):
    squidpy = pytest.importorskip("squidpy", exc_type=ImportError)
    pl.store_colors(block)
    colors, part = pl.palette(block, "domain"), block[:400].copy()
    axes = squidpy.pl.spatial_scatter(part, color="domain", shape=None, return_ax=True)
    drawn = [to_hex(shade) for shade in axes.collections[0].get_facecolors()]
    assert drawn == [colors[name].lower() for name in part.obs["domain"]]


@pytest.mark.parametrize("count", [3, 40])
def test_domains_labels_and_slices_share_no_colour(tiny, count):
    numbers = pd.Categorical(np.arange(1, count + 1).astype(str))
    adata = tiny(np.zeros((count, 2)), domain=numbers, label=numbers, slice=numbers)
    assert len({shade for key in adata.obs for shade in pl.palette(adata, key).values()}) == 3 * count


def test_long_names_stay_distinct(tiny):
    names = [f"Experiment_2024_patient_{n}_section_of_the_left_hemisphere_rescanned" for n in (1, 2)]
    adata = tiny(np.arange(8).reshape(4, 2), slice=np.repeat(names, 2))
    figure = pl.spatial(adata, "slice")
    assert [plot.title.text.replace("\n", "") for plot in plots(figure)] == names
    assert len(legend(figure)) == 2


def test_dots_keep_their_size_in_a_small_selection(block):
    chosen = np.isin(np.arange(block.n_obs), [0, 210, 399])
    (layer,) = points(pl.spatial(block, "domain", slices=["a"], highlight=chosen))
    assert layer.opts.get(backend="bokeh").kwargs["radius"] == pytest.approx(5, rel=0.1)
    assert (
        np.isfinite(layer["value"]).sum() == np.isfinite(pl.umap(block, highlight=chosen)["value"]).sum() == 3
    )


def test_large_slices_are_rasterised_the_right_way_up_and_sharpen_to_true_dots(tiny):
    xy = 10.0 * np.indices((160, 160)).reshape(2, -1).T
    frame, upper = pl.Frame.around(xy, 1), xy[:, 1] < 800
    spots = pl.Spots(frame(xy), frame, 200)
    for colours in pl.Paint.of(np.where(upper, "top", "under")), pl.Paint.of(1 - upper):
        image = spots.draw(colours, "")
        expected = [[*bytes.fromhex(shade[1:]), 255] for shade in (colours.shades[0], colours.shades[-1])]
        np.testing.assert_array_equal(pixels_at(image, [(0, 400), (0, -400)]), expected)
        assert pixels_at(image, np.random.default_rng(0).uniform(-790, 790, (999, 2)))[:, 3].all()  # no holes
    live = pl.Live(spots.draw(upper, ""))
    ((plot, *_),) = live.model.children
    for axis in (plot.x_range, plot.y_range):
        axis.update(start=0, end=40)
    live.update(live.figure)
    assert np.mean(plot.renderers[0].data_source.data["image"][0] > 0) == pytest.approx(
        np.pi * 0.52**2, abs=0.04
    )


def test_a_rare_gene_in_shallow_bins_still_shows_where_it_is(tiny):
    xy = np.indices((600, 600)).reshape(2, -1).T
    values = 4.0 * (np.random.default_rng(0).random(len(xy)) < 0.03) * (xy[:, 0] < 300)
    (image,) = pl.spatial(tiny(xy), values, size=50)
    green = image.data[5:-5, :, 1]
    assert green[:, 5:30].mean() > 90 > 5 > green[:, 40:-5].mean()


def test_lassos_find_the_spots_drawn_inside_them(block):
    drawn = pl.umap(block, np.arange(block.n_obs))
    inside = drawn["value"][(drawn["x"] > 0) & (drawn["y"] > 0)]
    assert (
        np.flatnonzero(pl.Umap(block).inside([(0, 0), (2, 0), (2, 2), (0, 2)])).tolist()
        == sorted(inside)
        != []
    )
    maps = pl.SliceMaps(block, slices=["a", "b"])
    top = maps.inside("b", [(-100, 90), (100, 90), (100, 100), (-100, 100)])
    assert np.flatnonzero(top).tolist() == list(range(400, 420))


@pytest.mark.slow
def test_the_tissue_image_moves_with_its_spots():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=300, n_genes=60, bend=0.03)
    second = (adata.obs["slice"] == "s2").to_numpy()
    xy, marked = adata.obsm["spatial"][second], (adata.obs["label"][second] == "WM").to_numpy()
    xy -= (corner := xy.min(axis=0) - 200)
    adata.obsm["spatial"][second] -= corner
    row, column = np.indices((150, 150)).reshape(2, -1)
    photo = 255 * marked[KDTree(xy).query(np.c_[column, row] / 0.05)[1]].reshape(150, 150, 1).repeat(3, 2)
    adata.uns["spatial"] = {"s2": {"images": {"hires": photo}, "scalefactors": {"tissue_hires_scalef": 0.05}}}
    stkit.tl.align(adata)
    for basis in ("spatial", "spatial_rigid", "spatial_aligned"):
        ((image, spots),) = pl.spatial(adata, slices=["s2"], basis=basis)
        assert np.mean((pixels_at(image, spots.array("xy"))[:, 0] > 127) == marked) > 0.97


@pytest.mark.slow
def test_a_pair_lies_closer_after_than_before(series):
    pair = pl.Pair(series, "s1", "s2")

    def agreement(stage):
        under, over = points(pair.overlay(stage, "label"))
        return np.mean(under["value"] == over["value"][KDTree(over.array("xy")).query(under.array("xy"))[1]])

    assert agreement("after") > 0.7 > 0.5 > agreement("before")
    own = series.obsm["spatial"][pair.rows[1][0]]
    (mark,) = points(pair.mounted(1, marks=[own]))[-1].array("xy")
    np.testing.assert_allclose(pair.position(1, *mark), own, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("by_pair", [True, False])
def test_spots_that_this_pair_left_out_have_no_confidence(series, by_pair):
    adata, a, b = series.copy(), "s1", "s2"
    if not by_pair:  # as in format 1
        del adata.obsp["alignment_confidence"]
    rows, pair = pl.Results(adata).slices, pl.Pair(adata, a, b)
    unmatched = adata.obsp["alignment"][rows[a]][:, rows[b]].toarray().sum(axis=0) == 0
    assert np.sum(pair.left_out()["value"] == 1) == unmatched.sum()
    assert adata.obs["alignment_confidence"].iloc[rows[b][unmatched]].max() > 0.2  # from the next slice
    drawn = points(pair.overlay(color="alignment_confidence"))[1]["value"]
    assert drawn[unmatched].max() == 0 < np.median(drawn)
