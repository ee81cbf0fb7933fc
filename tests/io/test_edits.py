"""Edits stay on their tissue, and none is lost."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from scipy import sparse

from stkit import InputError, io


def tissue(n_slices=2, files="abc", numbers=("1", "2", "3"), border=10):
    """Slices of 30 × 30 spots, with three domains in stripes across x."""
    xy = np.tile(np.mgrid[:30, :30].reshape(2, -1).T, (n_slices, 1)).astype(float)
    names = [f"s{number}" for number in range(n_slices)]
    domain = np.array(numbers)[np.digitize(xy[:, 0], [border, 20])]
    obs = pd.DataFrame({"slice": np.repeat(names, 900), "domain": domain}, dtype="category")
    counts = [np.random.default_rng(ord(file)).poisson(1, (900, 5)) for file in files[:n_slices]]
    inputs = pd.DataFrame({"slice": names, "sha256": list(files[:n_slices])})
    parts = {"obsm": {"spatial": xy}, "uns": {"stkit": {"inputs": inputs}}}
    return AnnData(sparse.csr_matrix(np.vstack(counts)), obs.set_axis(obs.index.astype(str)), **parts)


def paint(edits, chosen, name, kind="name", who="ada"):
    edits.label(kind, pd.Categorical.from_codes(np.where(chosen, 0, -1), [name]), who=who, what=name)


def edited(adata, folder):
    io.apply_edits(adata, folder)
    return adata.obs["domain_edited"].to_numpy(object)


def x(adata):
    return adata.obsm["spatial"][:, 0]


@pytest.mark.parametrize("seed", range(3))
def test_any_labels_of_any_cells_come_back_exactly_in_any_order(seed, tmp_path):
    rng, adata = np.random.default_rng(seed), tissue()
    cells = 1e6 + 50 * adata.obsm["spatial"] + rng.uniform(0, 48, (adata.n_obs, 2))
    adata.obsm["spatial"] = cells.astype(["f4", "f8", "i8"][seed])
    labels = pd.Categorical.from_codes(rng.integers(300, size=adata.n_obs), [f"é {n}" for n in range(300)])
    io.Edits(adata, tmp_path).label("spread", labels, who="ada", what="")
    order = rng.permutation(adata.n_obs)
    assert (edited(adata[order].copy(), tmp_path) == labels[order]).all()


def test_a_name_follows_its_tissue_through_new_numbers_borders_spots_and_slices(tmp_path):
    first = tissue()[::2].copy()
    paint(io.Edits(first, tmp_path), first.obs["domain"] == "1", "WM")
    again = tissue(3, numbers=("3", "1", "2"), border=11)
    assert (edited(again, tmp_path) == np.where(x(again) < 11, "WM", again.obs["domain"].astype(str))).all()


def test_a_name_does_not_take_over_a_much_larger_domain(tmp_path):
    paint(io.Edits(first := tissue(), tmp_path), first.obs["domain"] == "1", "WM")
    again = tissue(numbers=("1", "1", "2"))
    assert ((edited(again, tmp_path) == "WM") == (x(again) < 10)).all()


def test_a_lasso_stays_as_drawn_and_names_stay_over_a_later_cut(tmp_path):
    edits = io.Edits(adata := tissue(), tmp_path)
    paint(edits, drawn := x(adata) < 9, "tumour", "lasso")
    cut = np.where(x(adata) < 15, "1", "2")
    edits.label("cut", pd.Categorical(cut), who="ada", what="2 domains")
    assert (edited(adata, tmp_path) == np.where(drawn, "tumour", cut)).all()
    assert set(adata.obs["domain"]) == {"1", "2", "3"}


def test_edits_of_other_inputs_are_kept_but_not_current(tmp_path):
    edits = io.Edits(adata := tissue(), tmp_path)
    paint(edits, x(adata) < 10, "WM")
    for place in (0, 5):
        edits.add_landmark({"s0": (place, 1), "s1": (place, 2)}, who="ada")
    other = tissue(files="xy")  # the same names and positions
    io.apply_edits(other, tmp_path)
    assert "domain_edited" not in other.obs
    assert set(other.uns["stkit"]["edits"]["status"]) == {"other inputs"}
    assert not io.read_landmarks(other, tmp_path)

    adata.uns["stkit"]["inputs"]["sha256"] = ["saved", "again"]
    adata.obs["slice"] = adata.obs["slice"].cat.rename_categories(["A", "B"])
    assert (edited(adata, tmp_path) == "WM").sum() == 600
    assert list(io.read_landmarks(adata, tmp_path)) == [("A", "B")]


def test_undo_takes_back_only_ones_own_and_leaves_it_in_the_file(tmp_path):
    edits = io.Edits(adata := tissue(), tmp_path)
    paint(edits, x(adata) < 10, "WM")
    paint(edits, x(adata) >= 20, "L1", who="bob")
    edits.undo(who="ada")
    assert set(edited(adata, tmp_path)) == {"1", "2", "L1"}
    with pytest.raises(InputError, match="nothing to undo"):
        edits.undo(who="ada")
    edits.undo(who="bob")
    io.apply_edits(adata, tmp_path)
    assert "domain_edited" not in adata.obs
    assert list(adata.uns["stkit"]["edits"]["status"]) == ["undone"] * 2


def test_editors_at_once_lose_nothing_and_do_not_overwrite_each_other(tmp_path):
    adata = tissue()
    late, *editors = (io.Edits(adata, tmp_path) for _ in range(9))
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda n: paint(editors[n], x(adata) == n, f"row {n}", "lasso", f"editor {n}"), range(8))
        )
    with pytest.raises(InputError, match="just edited"):
        paint(late, x(adata) < 10, "WM")
    assert (edited(adata, tmp_path)[x(adata) < 8] == [f"row {n:.0f}" for n in x(adata) if n < 8]).all()
    paint(late, x(adata) < 10, "WM")  # now that it has been seen


@pytest.mark.parametrize(
    "content", ["", "[]", '{"format_version": 2, "edits": []}', '{"format_version": 1, "edits": [{}]}']
)
def test_a_file_that_cannot_be_read_is_named_and_never_written_over(content, tmp_path):
    edits = io.Edits(adata := tissue(), tmp_path)
    edits.path.write_text(content)
    with pytest.raises(InputError, match=r"edits\.json"):
        paint(edits, x(adata) < 10, "WM")
    assert edits.path.read_text() == content


def test_the_first_format_still_means_the_same(tmp_path):
    """Never regenerate the sample."""
    shutil.copy(Path(__file__).parent / "stored/edits_1.json", tmp_path / "edits.json")
    adata = tissue()
    expected = np.select([x(adata) < 10, x(adata) < 25], ["white matter", "2"], "1").astype(object)
    expected[(adata.obs["slice"] == "s1") & (np.hypot(*(adata.obsm["spatial"] - 15).T) < 4)] = "=Läsion <b>"
    adata.uns["stkit"]["inputs"]["sha256"] = ""  # so the hash of the spots is pinned too
    assert (edited(adata, tmp_path) == expected).all()
    in_first, in_second = io.read_landmarks(adata, tmp_path)["s0", "s1"]
    assert (in_first.tolist(), in_second.tolist()) == ([[1, 2], [20, 2]], [[3, 4], [22, 4]])
    io.save(adata, tmp_path / "results.h5ad")
    stored = io.load(tmp_path / "results.h5ad").uns["stkit"]["edits"]
    assert list(stored["who"]) == [
        entry["who"] for entry in json.loads((tmp_path / "edits.json").read_bytes())["edits"]
    ]
