"""A run's files in each released format version, from simulated slices. Never regenerate them."""

import tarfile
from pathlib import Path

import anndata
import numpy as np
import pytest

from stkit import io, metrics, pp, report, tl


@pytest.fixture(params=range(1, io.FORMAT_VERSION + 1))
def folder(request, tmp_path):
    with tarfile.open(Path(__file__).parent / f"stored/format_{request.param}.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    return tmp_path


@pytest.mark.slow
def test_every_result_still_means_the_same(folder):
    results, centre = io.load(folder / "results.h5ad"), io.load(folder / "center.h5ad")
    first, second = (results[results.obs["slice"] == name] for name in ("s1", "s2"))
    transform, tables = tl.transforms(results)["s2"], results.uns["stkit"]["tables"]
    assert transform.warps
    np.testing.assert_allclose(transform.apply(second.obsm["spatial"]), second.obsm["spatial_aligned"])

    plan = results.obsp["alignment"][: first.n_obs, first.n_obs :]
    accuracy = metrics.plan_accuracy(plan, first.obs["label"], second.obs["label"])
    assert accuracy == pytest.approx(tables["alignment_scores"]["plan_accuracy"][0])

    measured = pp.log_normalize(results.X)[:, 0].toarray().ravel()
    assert np.abs(tl.decode(results, "gene1").ravel() - measured).mean() < 0.5 * measured.std()
    assert (
        np.corrcoef((centre.obsm["X_nmf"] @ centre.varm["nmf"].T).ravel(), centre.X.toarray().ravel())[0, 1]
        > 0.95
    )
    assert set(tl.center_transforms(centre)) == {"s1", "s2"}


def test_counts_can_be_sliced_whichever_reader_opened_them(folder):
    ours, plain = io.load(folder / "results.h5ad"), anndata.read_h5ad(folder / "results.h5ad")
    io.save(plain, folder / "again.h5ad")
    for counts in (ours.X, pp.counts(plain), anndata.read_h5ad(folder / "again.h5ad").X):
        np.testing.assert_array_equal(counts[::3].toarray(), plain.X.toarray()[::3])


@pytest.mark.slow
def test_a_report_can_be_made_from_it(folder):
    assert "Methods" in report.build(folder).read_text(encoding="utf-8")
