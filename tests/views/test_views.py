"""What each view says and does, without a browser."""

import shutil

import numpy as np
import pandas as pd
import panel as pn
import pytest

from stkit import InputError, io, serve, tl


def models(view):
    return pn.panel(view).get_root().references()


def says(view, words):
    return any(words in str(getattr(model, "text", "")) for model in models(view))


@pytest.mark.parametrize(
    ("dataset", "name", "said", "draws"),
    [
        ("lone", "domains", "needs labels in two slices", True),
        ("lone", "stack", "only one slice", False),
        ("lone", "alignment", "only one slice", False),
        ("lone", "markers", "only one slice", True),
        ("aligned", "domains", "No embedding", True),
        ("aligned", "markers", "No marker genes", True),
        ("aligned", "benchmarks", "overlap", True),
        ("aligned", "annotate", "lasso", True),
    ],
)
def test_each_view_works_outside_a_server_or_says_what_is_missing(dataset, name, said, draws, runs):
    found = models(serve.view(name, runs[dataset], edit=True))
    assert any(said in str(getattr(model, "text", "")) for model in found)
    assert any(type(model).__name__ in ("figure", "PlotlyPlot") for model in found) == draws


def test_a_view_takes_its_controls_by_name_and_refuses_what_is_not_there(runs):
    assert serve.view("markers", runs["full"], gene="gene12", slice="007").state["gene"] == "gene12"
    for name, controls, said in [
        ("markers", {"gen": "gene12"}, "Did you mean 'gene'"),
        ("markers", {"gene": "Pcp4"}, "has no gene 'Pcp4'"),
        ("alignment", {"pair": "b onto a"}, "has no pair 'b onto a'"),
        ("annotate", {}, "has no 'annotate'"),
    ]:
        with pytest.raises(InputError, match=said):
            serve.view(name, runs["full"], **controls)


def test_the_stack_follows_its_controls(runs, results):
    view = serve.view("stack", runs["full"], color="Gene", gene="gene12", slices=["007"])
    expected = results["full"].expression("gene12")[results["full"].slices["007"]]
    spots = view.figures["3D stack"].data[0]
    np.testing.assert_allclose(np.sort(spots.marker.color), np.sort(expected), rtol=1e-5)
    view.set(color="Label")
    assert {trace.name for trace in view.figures["3D stack"].data} >= {"L1", "L2"}
    view.set(slices=[])
    assert view.figures["3D stack"] is None
    assert says(view, "No slice")


def test_benchmarks_average_only_the_pairs_that_every_method_has(runs, tmp_path):
    folder = shutil.copytree(runs["aligned"], tmp_path / "run")
    rows = [("a / b", "stkit", 0.4), ("a / b", "PASTE", 0.5), ("b / c", "stkit", 1.0)]
    scores = pd.DataFrame(rows, columns=["subject", "method", "value"])
    scores.assign(step="alignment", metric="plan_accuracy").to_csv(folder / "metrics.csv", index=False)
    found = models(view := serve.view("benchmarks", folder))
    labels = view.figures["Scores"].traverse(lambda labels: labels["text"], "Labels")[0]
    assert {label.strip() for label in labels} == {"plan accuracy", "0.4", "0.5"}
    assert any("not the PASTE package" in str(getattr(model, "text", "")) for model in found)


@pytest.fixture
def annotate(runs, tmp_path):
    return serve.view("annotate", shutil.copytree(runs["full"], tmp_path / "run"), edit=True)


def saved(view):
    adata = io.load(view.edits.path.with_name("results.h5ad"))
    io.apply_edits(adata, view.edits.path.parent)
    return adata.obs.get("domain_edited")


def mark(view, spots, name):
    view.set(lasso=("007", np.flatnonzero(spots).tolist()))
    view.text.value = name
    view.act(view.name_chosen)


def test_cut_split_merge_and_undo(annotate):
    view = annotate
    view.number.value = 3
    view.act(view.cut)
    assert (three := saved(view)).nunique() == 3
    view.groups.value = ["1"]
    view.act(view.split)
    assert set(saved(view)[three == "1"]) == {"1a", "1b"}
    view.groups.value = ["1a", "2"]
    view.act(view.name_chosen)
    assert set(saved(view)) == {"1a + 2", "1b", "3"}
    for _ in range(3):
        view.act(view.undo)
    assert saved(view) is None


def test_the_markers_of_a_chosen_group_are_those_of_the_full_test(annotate):
    annotate.groups.value = ["1"]
    full = tl.markers(annotate.adata, "domain", groups=["1"]).query(
        "p_adjusted < 0.05 and log2_fold_change > 0"
    )
    assert len(full)
    assert list(annotate.markers.frame["gene"]) == list(full["gene"])


def test_dabs_spread_to_all_slices(annotate):
    obs = annotate.adata.obs
    for name, rows in obs[obs["slice"] == "007"].groupby("label", observed=True).groups.items():
        mark(annotate, obs.index.isin(rows[::3]), name)
    annotate.spread()
    others = ~obs["slice"].isin(["007", "shuffled"])
    assert (saved(annotate)[others].astype(str) == obs["label"][others].astype(str)).mean() > 0.7


def test_a_lone_mark_is_looked_for_and_the_rest_is_left_alone(annotate):
    obs = annotate.adata.obs
    layer = (obs["label"] == obs["label"].mode()[0]).to_numpy()
    mark(annotate, layer & (obs["slice"] == "007").to_numpy(), "lesion")
    annotate.spread()
    found, others = saved(annotate), ~obs["slice"].isin(["007", "shuffled"])
    assert ((found == "lesion") == layer)[others].mean() > 0.9
    assert (found.astype(str) == obs["domain"].astype(str))[found != "lesion"].all()


@pytest.mark.parametrize(("name", "said"), [(" ", "Type a name"), ("3", "Add a word")])
def test_a_name_must_be_more_than_a_number(name, said, annotate):
    annotate.groups.value, annotate.text.value = ["1"], name
    with pytest.raises(InputError, match=said):
        annotate.name_chosen()
    assert saved(annotate) is None


def test_landmarks_are_drawn_saved_and_undone(runs, tmp_path):
    folder = shutil.copytree(runs["aligned"], tmp_path / "run")
    view = serve.view("alignment", folder, edit=True, landmarks=True)
    texts = [model for model in models(view) if "text" in getattr(model, "data", ())]
    for x in (0.0, 0.2, 0.4):
        view.click(0, x, 0.0)
        view.click(1, x, 0.1)
    view.act(view.undo)
    assert [list(source.data["text"]) for source in texts] == [["1", "2"]] * 2
    ((in_first, in_second),) = io.read_landmarks(view.adata, folder).values()
    assert len(in_first) == len(in_second) == 2
