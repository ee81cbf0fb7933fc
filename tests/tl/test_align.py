"""Series of slices: frames, stacks, labels and scores."""

import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

import stkit
from stkit import InputError, tl
from tests import cases
from tests.benchmarks import hard_pairs
from tests.cases import PASTE, moved


def combined(slices):
    return stkit.io.combine({f"s{number + 1}": side for number, side in enumerate(slices)})


def errors(adata, key="spatial_aligned"):
    """Mean distance from the truth for each slice, in spacings."""
    gaps = np.linalg.norm(adata.obsm[key][:, :2] - adata.obsm["spatial_true"], axis=1) / 100
    return pd.Series(gaps).groupby(adata.obs["slice"].cat.codes.to_numpy()).mean().to_numpy()


def ruin(side):
    side.X = side.X[np.random.default_rng(0).permutation(side.n_obs)]


def record(adata, table):
    return adata.uns["stkit"]["alignment"][table]


@pytest.fixture(scope="module")
def aligned():
    adata = stkit.datasets.layered_tissue(n_slices=3, n_spots=700, n_genes=80, bend=0.05)
    tl.align(adata)
    return adata


@pytest.mark.slow
@pytest.mark.parametrize(("options", "names"), [({}, ["s1", "s2", "s10"]), (PASTE, ["151673", "007", "a/b"])])
def test_every_barcode_lands_at_its_true_position(options, names):
    random, tissue = np.random.default_rng(0), cases.simulated(n_spots=330)[0]
    sizes = [300, 280, 310] if names[0] == "s1" else [310, 300, 280]
    parts = [tissue[random.permutation(tissue.n_obs)[:size]] for size in sizes]
    adata = stkit.io.combine(
        {
            name: moved(part, k)[0] if k else part
            for k, (name, part) in enumerate(zip(names, parts, strict=True))
        }
    )
    adata = adata[random.permutation(adata.n_obs)].copy()
    before = adata.copy()
    tl.align(adata, **options)
    assert errors(adata).max() < (0.3 if options else 0.02)
    assert list(record(adata, "slices")["slice"]) == names
    assert (adata.X != before.X).nnz == 0
    np.testing.assert_array_equal(adata.obsm["spatial"], before.obsm["spatial"])


def test_transforms_and_plans_survive_saving_and_subsetting(aligned, tmp_path):
    stkit.io.save(aligned, tmp_path / "a.h5ad")
    later = stkit.io.load(tmp_path / "a.h5ad")[aligned.obs["slice"] != "s1"]
    second, third = (later[later.obs["slice"] == name] for name in ("s2", "s3"))
    transform = tl.transforms(later)["s3"]
    assert transform.warps
    np.testing.assert_allclose(transform.apply(third.obsm["spatial"]), third.obsm["spatial_aligned"])
    np.testing.assert_allclose(transform.rigid.apply(third.obsm["spatial"]), third.obsm["spatial_rigid"])
    block = later.obsp["alignment"][: second.n_obs, second.n_obs :]
    assert abs(block - tl.align_pair(second, third).plan).sum() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["dense", "csc", "backed"])
def test_storage_does_not_matter(aligned, storage, tmp_path):
    adata = aligned.copy()
    if storage == "backed":
        stkit.io.save(adata, tmp_path / "a.h5ad")
        adata = anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")
    else:
        adata.X = adata.X.toarray() if storage == "dense" else adata.X.tocsc()
    tl.align(adata, key_added="again")
    np.testing.assert_allclose(adata.obsm["again_spatial_aligned"], aligned.obsm["spatial_aligned"])


@pytest.mark.parametrize("place", ["X", "spatial", "rep"])
def test_a_nan_names_its_slice_and_spot_before_any_solve(aligned, place, monkeypatch):
    adata = aligned.copy()
    adata.X, adata.obsm["rep"] = adata.X.toarray(), adata.X[:, :5].toarray()
    (adata.X if place == "X" else adata.obsm[place])[-2, 1] = np.nan
    monkeypatch.delattr("stkit.registration.pair.align")
    with pytest.raises(InputError, match=f"{adata.obs_names[-2]}.*'s3'"):
        tl.align(adata, use_rep="rep" if place == "rep" else None)


@pytest.mark.slow
def test_twenty_sections_do_not_drift_and_a_ruined_one_is_bridged():
    slices = cases.simulated(n_slices=20, n_spots=500)
    ruin(slices[10])
    adata = combined(slices)
    tl.stack(adata)
    found, ruined = errors(adata, "spatial_3d"), (adata.obs["slice"] == "s11").to_numpy()
    assert found[19] < 2 * found[1]
    assert np.delete(found, 10).max() < 0.5
    assert adata.obsm["spatial_3d"][ruined, 0].min() > adata.obsm["spatial_3d"][~ruined, 0].max()
    assert not adata.obs["alignment_confidence"][ruined].any()
    assert adata.obsp["alignment"][ruined].nnz == adata.obsp["alignment"][:, ruined].nnz == 0
    assert "set aside" in record(adata, "slices")["note"][10]


@pytest.mark.slow
def test_a_flipped_section_is_flagged():
    slices = cases.simulated(n_slices=4, posed=False)
    adata = combined(
        [moved(side, 0, mirror=True)[0] if number == 2 else side for number, side in enumerate(slices)]
    )
    tl.align(adata)
    assert ["flipped" in note for note in record(adata, "slices")["note"]] == [False, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "flagged"), [([0, 1, 2, 3, 4, 5], []), ([0, 1, 3, 2, 4, 5], [2, 3]), ([0, 5, 1, 2, 3, 4], [1])]
)
def test_a_section_out_of_order_is_flagged(order, flagged):
    """The tissue's pattern changes steadily from one section to the next."""
    random = np.random.default_rng(0)
    xy = np.indices((26, 26)).reshape(2, -1).T.astype(float)
    vectors, phases, programmes = (
        random.normal(0, 0.3, (3, 80)),
        random.uniform(0, 7, 80),
        random.normal(0, 0.2, (10, 80)),
    )
    slices = []
    for height in order:
        waves = np.cos(np.column_stack([xy, np.full(len(xy), 0.7 * height)]) @ vectors + phases)
        rates = 8 * np.exp(waves.reshape(len(xy), 10, 8).sum(axis=2) / 2 @ programmes)
        slices.append(anndata.AnnData(random.poisson(rates).astype(np.float32), obsm={"spatial": xy}))
    adata = combined(slices)
    tl.align(adata)
    assert [k for k, note in enumerate(record(adata, "slices")["note"]) if "out of order" in note] == flagged


def test_specimens_are_never_aligned_with_each_other():
    adata = combined(cases.simulated(n_slices=4))
    adata.obs["specimen"] = adata.obs["slice"].map({"s1": "x", "s2": "y", "s3": "x", "s4": "y"})
    tl.stack(adata)
    assert record(adata, "pairs")[["a", "b"]].to_numpy().tolist() == [["s1", "s3"], ["s2", "s4"]]
    spans = [adata.obsm["spatial_3d"][adata.obs["specimen"] == name, 0] for name in "xy"]
    assert spans[0].max() < spans[1].min() or spans[1].max() < spans[0].min()


def test_one_slice_aligns_and_saves(tmp_path):
    adata = stkit.datasets.layered_tissue(n_slices=1, n_spots=50)
    tl.stack(adata)
    stkit.io.save(adata, tmp_path / "one.h5ad")
    np.testing.assert_array_equal(
        stkit.io.load(tmp_path / "one.h5ad").obsm["spatial_3d"][:, :2], adata.obsm["spatial"]
    )


def test_the_stack_is_in_micrometres_or_says_that_it_is_not():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=400)
    units = np.where(adata.obs["slice"] == "s1", 4.0, 0.5)
    adata.obsm["spatial"] /= units[:, None]
    adata.obs["um_per_unit"] = units
    tl.stack(adata, z={"s2": 25, "s1": 5})
    assert adata.uns["stkit"]["stack"]["to_scale"]
    assert errors(adata, "spatial_3d").max() < 0.4
    np.testing.assert_array_equal(adata.obsm["spatial_3d"][:, 2], np.where(units == 4, 5, 25))
    del adata.obs["um_per_unit"]
    tl.stack(adata)
    assert not adata.uns["stkit"]["stack"]["to_scale"]
    with pytest.raises(InputError, match="each of the 2 slices"):
        tl.stack(adata, z=[0, 1, 2])


def test_transferred_labels_are_right_and_confidence_knows_when(aligned):
    adata = aligned.copy()
    truth, others = adata.obs["label"].copy(), (adata.obs["slice"] != "s3").to_numpy()
    adata.obs.loc[others, "label"] = np.nan
    tl.transfer_labels(adata, "label", source="s3")
    right = (adata.obs["label_transferred"].astype(str) == truth.astype(str)).to_numpy()
    confidence = adata.obs["label_transferred_confidence"].to_numpy()[others]
    assert right[~others].all()
    assert right[others].mean() > 0.85
    assert right[others][confidence > np.median(confidence)].mean() > right[others].mean() + 0.03
    with pytest.raises(InputError, match="no labels"):
        tl.transfer_labels(adata, "label", source="s1")


@pytest.mark.slow
def test_the_benchmark_ranks_methods_on_bent_turned_slices(aligned):
    table = tl.alignment_benchmark(aligned, max_pairs=1).set_index("method")
    assert list(table.index) == ["as given", "α = 0", "α = 1", "PASTE", "stkit"]
    assert table["plan_accuracy"]["as given"] < table["plan_accuracy"]["PASTE"] <= table["ceiling"]["PASTE"]
    assert table["neighbour_agreement"].idxmax() == "stkit"
    sampled = tl.alignment_benchmark(aligned, max_spots=200)
    assert (sampled["spots"] == 400).all()
    assert (sampled.groupby("a")["ceiling"].nunique() == 1).all()


@pytest.mark.slow
def test_a_stack_follows_new_positions_and_keeps_corrections_to_the_aligned_ones(aligned):
    adata = aligned.copy()
    adata.obsm["spatial_aligned"] += 7
    tl.stack(adata)
    np.testing.assert_allclose(adata.obsm["spatial_aligned"], aligned.obsm["spatial_aligned"] + 7)
    adata.obsm["spatial"] = adata.obsm["spatial"] + 1000
    tl.stack(adata)
    assert np.abs(adata.obsm["spatial_aligned"] - 1000 - aligned.obsm["spatial_aligned"]).max() < 1


def test_a_mistyped_option_gets_a_hint_and_verbs_pickle(aligned):
    with pytest.raises(TypeError, match="Did you mean 'alpha'"):
        tl.align(aligned, alpah=0.2)
    assert pickle.loads(pickle.dumps(tl.align)) is tl.align


def test_a_runner_gets_picklable_tasks_on_the_genes_that_both_slices_measured():
    adata, widths = stkit.datasets.layered_tissue(n_slices=3, n_spots=200, n_genes=80), []
    adata.obs["panel"] = (adata.obs["slice"] == "s3").astype(int)
    adata.varm["measured"] = np.column_stack([np.ones(80, bool), np.arange(80) < 50])

    def runner(tasks):
        for task in tasks:
            widths.append({side.values.shape[1] for side in task.args[:2]})
            yield pickle.loads(pickle.dumps(task))()

    tl.align(adata, runner=runner)
    assert widths[:2] == [{80}, {50}]


def test_realigning_keeps_options_and_landmarks_and_removes_what_it_outdates(tmp_path):
    adata = stkit.datasets.layered_tissue(n_slices=3, n_spots=200, n_genes=80)
    second = adata[adata.obs["slice"] == "s2"][::70]
    marks = np.array(second.obsm["spatial_true"]), np.array(second.obsm["spatial"])
    tl.align(adata, alpha=0.2, warp=False, landmarks={("s1", "s2"): marks})
    tl.stack(adata)
    stkit.io.save(adata, tmp_path / "a.h5ad")
    adata = stkit.io.load(tmp_path / "a.h5ad")
    adata.obs["specimen"] = np.where(adata.obs["slice"] == "s3", "y", "x")
    adata.obsm["spatial"] = adata.obsm["spatial"] + 5000
    tl.stack(adata)
    assert record(adata, "pairs")[["a", "b"]].to_numpy().tolist() == [["s1", "s2"]]
    assert (record(adata, "parameters")["alpha"], record(adata, "parameters")["warp"]) == (0.2, False)
    np.testing.assert_allclose(record(adata, "landmarks")[["x_b", "y_b"]], marks[1] + 5000)
    tl.align(adata, landmarks={})
    assert "spatial_3d" not in adata.obsm
    assert "landmarks" not in adata.uns["stkit"]["alignment"]


def test_the_default_stack_keeps_every_distance_within_a_slice(aligned):
    adata = aligned.copy()
    tl.stack(adata, z=[0, 10, 20])
    last = adata[adata.obs["slice"] == "s3"][::20]
    assert tl.transforms(adata)["s3"].warped
    np.testing.assert_allclose(pdist(last.obsm["spatial_3d"]), pdist(last.obsm["spatial"]))
    tl.stack(adata, z=[0, 10, 20], warp=True)
    assert not adata.uns["stkit"]["stack"]["to_scale"]


def test_given_units_are_those_of_the_first_slice_present_and_spare_other_specimens():
    adata = stkit.datasets.layered_tissue(n_slices=3, n_spots=200, n_genes=80)
    micrometres = adata.obsm["spatial"].copy()
    adata.obs["um_per_unit"] = adata.obs["slice"].map({"s1": 4.0, "s2": 0.5, "s3": 3.0}).astype(float)
    adata.obsm["spatial"] /= adata.obs[["um_per_unit"]].to_numpy()
    adata.obs["specimen"] = np.where(adata.obs["slice"] == "s3", "y", "x")
    tl.align(adata)
    kept = (adata.obs["slice"] != "s1").to_numpy()
    adata, micrometres = adata[kept].copy(), micrometres[kept]
    tl.stack(adata, um_per_unit=0.5)
    for rows in adata.obs.groupby("slice", observed=True).indices.values():
        np.testing.assert_allclose(pdist(adata.obsm["spatial_3d"][rows]), pdist(micrometres[rows]))


def test_an_alignment_under_another_key_can_be_stacked_and_scored():
    adata = stkit.datasets.layered_tissue(n_slices=2, n_spots=200, n_genes=80)
    tl.align(adata, key_added="other")
    tl.stack(adata, key="other")
    assert "alignment" not in adata.obsp
    assert errors(adata, "spatial_3d").max() < 0.5
    assert tl.alignment_scores(adata, key="other")["plan_accuracy"].item() > 0.7


def test_each_pair_keeps_its_own_confidence(aligned):
    first, second, _ = (np.flatnonzero(aligned.obs["slice"] == name) for name in ("s1", "s2", "s3"))
    own = aligned.obsp["alignment_confidence"][second][:, first].sum(axis=1).A1
    np.testing.assert_allclose(own, tl.align_pair(aligned[first], aligned[second]).confidence_b, atol=1e-6)


def test_concatenated_sections_without_a_slice_column_are_refused():
    parts = dict(zip("abc", cases.simulated(n_slices=3, posed=False), strict=True))
    adata = anndata.concat(parts, label="batch", index_unique="-")
    adata.obs = adata.obs[["batch"]]
    with pytest.raises(InputError, match=r"'batch'.*slice_key"):
        tl.align(adata)


def test_another_patients_section_is_set_aside(data_dir):
    first, *rest = hard_pairs.load(data_dir, "her2 A")[:3]
    adata = cases.joined([first, hard_pairs.load(data_dir, "stahl")[2], *rest])
    tl.align(adata)
    assert list(record(adata, "slices")["stack"]) == ["A1", "slice3", "A1", "A1"]
