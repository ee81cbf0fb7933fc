"""Charts and the stack draw the numbers that they were given."""

import numpy as np
import pandas as pd
import pytest

from stkit import InputError, pl, tl


def test_bars_are_as_long_as_their_means():
    table = pd.DataFrame({"method": list("aabab"), "score": [0.2, 0.4, 0.9, 50, 25], "kind": list("xxxyy")})
    ((boxes, words),) = pl.bars(table, "method", "score", by="kind")
    lengths = boxes["x1"] - boxes["x0"]
    np.testing.assert_allclose(lengths / lengths[2], [0.3, 0.9, 1, 0.5])
    assert [word.strip() for word in words["text"]] == ["x", "0.3", "0.9", "y", "50", "25"]


def test_violins_and_dots_count_only_spots_that_measured_the_gene(block):
    counts, measured = block.X.toarray(), (block.obs["slice"] != "d").to_numpy()
    logged = pd.Series(np.log1p(1e4 * counts[:, 0] / counts.sum(axis=1)), block.obs_names)[measured]
    _, means, words = pl.violins(block, "A", split="slice")
    expected = logged.groupby([block.obs["domain"], block.obs["slice"]], observed=True).mean()
    np.testing.assert_allclose(means["y"], expected, rtol=1e-5)
    assert words["text"].tolist() == ["not measured"] * 2
    dots, *_ = pl.dotplot(block, ["A", "B"])
    np.testing.assert_allclose(dots["share"], [0.8, 1, 0.8, 1])
    np.testing.assert_allclose(dots["size"] ** 2 / dots["share"], dots["size"].max() ** 2)
    dots, _, words = pl.dotplot(block, "A", by="slice")
    assert dots["y"].tolist() == [0, 1, 2]
    assert words["y"][words["text"] == "×"].tolist() == [3]


def test_the_dot_plot_takes_raised_and_significant_markers_in_the_groups_order(block):
    block.X[block.obs["domain"].to_numpy() == "2", 1] = 9
    table = pd.DataFrame({"group": ["2", "1"], "gene": ["B", "A"], "rank": 1, "log2_fold_change": 1.0})
    figure = pl.dotplot(block, table.assign(p_adjusted=0.001))
    assert figure.opts.get(backend="bokeh").kwargs["xticks"] == [(0, "A"), (1, "B")]
    assert figure.values()[0]["mean"].tolist() == [1, 0, 0, 1]
    with pytest.raises(InputError, match="No gene is raised"):
        pl.dotplot(block, table.assign(p_adjusted=0.08))


def test_composition_shows_each_donor(cohort):
    np.testing.assert_allclose(pl.composition(cohort, by="condition")["share"], [0.88, 0.12, 0.56, 0.44])
    dots, means, words = pl.compare_composition(cohort)
    second = dots.dframe().query("x > 0.5").sort_values("x")
    assert second["donor"].tolist() == list("pqrstu")
    np.testing.assert_allclose(second["share"], [0.1, 0.12, 0.14, 0.4, 0.44, 0.48])
    np.testing.assert_allclose(means["y0"], [0.88, 0.56, 0.12, 0.44])
    drawn = [float(word.removeprefix("p = ")) for word in words["text"]]
    np.testing.assert_allclose(drawn, tl.compare_composition(cohort)["p_adjusted"], rtol=0.05)


def test_trends_draw_a_curve_for_each_gene_and_group(cohort):
    first, second = pl.trends(cohort, ["B", "A"], by="condition")
    expected = tl.trend_curves(cohort, genes=["A"], by="condition").query("condition == 'ill'")
    assert len(first) == len(second) == 2
    np.testing.assert_allclose(second.values()[1].array(), expected[["distance", "expression"]])


def test_a_sankeys_ribbons_are_as_wide_as_their_flows_and_fill_their_nodes():
    flows = pd.DataFrame({"source": list("aab"), "target": list("aba"), "spots": [60, 10, 30]})
    ribbons, nodes, *_ = pl.sankey(flows)
    np.testing.assert_allclose(nodes["y1"] - nodes["y0"], [0.7, 0.3, 0.9, 0.1])
    for ribbon, share, ends in zip(ribbons.split(), [0.6, 0.1, 0.3], [(0, 2), (0, 3), (1, 2)], strict=True):
        for x, node in enumerate(ends):
            heights = ribbon["y"][ribbon["x"] == x]
            assert np.ptp(heights) == pytest.approx(share)
            assert nodes["y0"][node] - 1e-9 <= heights.min() < heights.max() <= nodes["y1"][node] + 1e-9


def test_the_stack_says_what_it_shows(block):
    sampled, true = pl.stack(block, "B", max_spots=200), pl.stack(block, spacing=0)
    assert f"A sample of {len(sampled.data[0].x)} of 1,600" in sampled.layout.title.text
    assert "not to scale" in sampled.layout.title.text
    assert sampled.data[0].marker.colorbar.title.text.startswith("B,")
    assert true.layout.title.text == "All 1,600 spots. Heights are to scale."
    assert [note.text for note in true.layout.scene.annotations] == [*"abcd", "50 µm"]
    first, second, *_, bar = true.data
    np.testing.assert_allclose(
        np.array([second.z[0] - first.z[0], np.ptp(bar.x)]) / np.ptp(first.x), 50 / 190, 1e-5
    )
    block.uns["stkit"]["stack"]["to_scale"] = False
    assert "not to scale" in pl.stack(block, spacing=0).layout.title.text


def test_a_surface_encloses_its_domain(block, tmp_path):
    solid, _, pillar, _ = pl.stack(block, "domain", surface="2", spacing=0).data
    assert solid.color == pillar.marker.color
    for axis, margin in zip("xyz", [5, 5, 25], strict=True):
        assert 190 * (pillar[axis].min() - solid[axis].min()) == pytest.approx(margin, abs=3)

    pl.save_mesh(block, "domain", "2", tmp_path / "pillar.obj")
    lines = np.loadtxt(tmp_path / "pillar.obj", "U12")
    vertices, faces = lines[lines[:, 0] == "v", 1:].astype(float), lines[lines[:, 0] == "f", 1:].astype(int)
    assert np.linalg.det(vertices[faces - 1]).sum() / 6 == pytest.approx(100 * 100 * 200, rel=0.05)


def test_a_surface_is_refused_where_it_would_mean_nothing(block, tmp_path):
    with pytest.raises(InputError, match="not by numbers"):
        pl.stack(block, "B", surface="2")
    with pytest.raises(InputError, match="two heights"):
        pl.stack(block, "domain", slices=["a"], surface="2")
    block.uns["stkit"]["stack"]["to_scale"] = False
    with pytest.raises(InputError, match="um_per_unit"):
        pl.save_mesh(block, "domain", "2", tmp_path / "pillar.obj")
    assert not list(tmp_path.iterdir())


def test_tables_keep_text_as_text():
    table = pd.DataFrame({"<i>gene": ["=1+1", "<b>x</b>"], "p_value": [1e-30, np.nan]})
    page = pl.table(table, name='a"b')
    assert "<b>" not in page
    assert "<i>" not in page
    assert "1e-30" in page
    assert pl.page.csv_bytes(table).splitlines()[1] == b"'=1+1,1e-30"
