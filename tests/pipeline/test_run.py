"""Runs: what they write, what they reuse, and what survives a fault."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import anndata
import numpy as np
import pandas as pd
import pytest

from stkit import InputError, io, report, tl
from stkit.pipeline import Options, _analysis, _workers, rebuild_report, run, run_cohort
from stkit.pipeline._workspace import Workspace
from tests.results import assert_same_data, assert_same_run

EVERYTHING = Options(template=None, n_domains=6)
QUICK = Options(template=None, steps=["center"], n_domains=6)


@pytest.fixture(scope="module")
def finished(slice_files, tmp_path_factory):
    return run(io.sources(slice_files), tmp_path_factory.mktemp("run") / "out", EVERYTHING)


@pytest.fixture(scope="module")
def quick(slice_files, tmp_path_factory):
    return run(io.sources(slice_files), tmp_path_factory.mktemp("quick") / "out", QUICK)


@pytest.fixture
def computed(monkeypatch):
    """The kinds of result that get computed rather than reused."""
    kinds = []
    for module in (_analysis, _workers):
        monkeypatch.setattr(
            module,
            "keep",
            lambda path, result, keep=module.keep: (
                kinds.append(path.name.split(".")[0]) or keep(path, result)
            ),
        )
    return kinds


def test_a_run_equals_the_verbs_and_opens_in_plain_anndata(finished, slice_files):
    results, centre = (anndata.read_h5ad(finished / name) for name in ("results.h5ad", "center.h5ad"))
    direct = io.read_slices(slice_files)
    tl.stack(direct)
    assert (results.X != direct.X).nnz == 0
    np.testing.assert_allclose(results.obsm["spatial_3d"], direct.obsm["spatial_3d"])
    assert results.obs["domain"].nunique() == 6
    assert list(centre.obs["label"]) == list(results.obs["label"][centre.obs_names])
    assert list(results.uns["stkit"]["inputs"]["sha256"]) == [
        source.digest() for source in io.sources(slice_files)
    ]
    scores = (
        pd.read_csv(finished / "metrics.csv").query("method == 'stkit'").groupby("metric")["value"].mean()
    )
    assert scores["plan_accuracy"] == pytest.approx(tl.alignment_scores(direct)["plan_accuracy"].mean())
    assert set(pd.read_csv(finished / "markers.csv")["grouping"]) == {"domain", "center_cluster"}


@pytest.mark.slow
def test_a_run_and_a_notebook_agree_on_every_result_where_genes_differ(slice_files, tmp_path):
    files = [tmp_path / path.name for path in slice_files[:3]]
    for number, (path, copy) in enumerate(zip(slice_files, files, strict=False)):
        io.save(io.load(path)[:, np.arange(40) // 4 != number].copy(), copy)
    options = replace(EVERYTHING, steps=["center", "markers", "domains", "denoise"], alpha=0.3, overlap=0.9)
    out = run(io.sources(files), tmp_path / "out", options)
    (out / "metrics.csv").unlink()  # so that the results are put together again from the saved steps
    results = io.load(run(io.sources(files), out, options) / "results.h5ad")

    direct = io.read_slices(files)
    tl.align(direct, alpha=0.3, overlap=0.9)
    tl.stack(direct)
    centre = tl.center(direct, alpha=0.3, overlap=0.9)
    tl.center_clusters(direct, centre, n_clusters=6)
    for verb in (tl.embed, tl.umap, tl.fit_decoder):
        verb(direct)
    tl.domains(direct, n_domains=6)
    io.save(direct, tmp_path / "direct.h5ad")
    assert_same_data(results, direct := io.load(tmp_path / "direct.h5ad"))
    assert set(direct.uns["stkit"]) <= set(results.uns["stkit"])
    assert (io.load(out / "center.h5ad").X != centre.X).nnz == 0


def test_landmarks_from_a_file_are_kept_for_later_runs_and_replaced_by_a_new_file(slice_files, tmp_path):
    a, b = (io.load(path).obsm["spatial"][:3] for path in slice_files[:2])
    table = pd.DataFrame(np.c_[a, b], columns=["x_a", "y_a", "x_b", "y_b"]).assign(a="s1", b="s2")

    def stored(marks):
        if marks is not None:
            marks.to_csv(tmp_path / "marks.csv", index=False)
        options = Options(
            steps="align", template=None, landmarks=None if marks is None else tmp_path / "marks.csv"
        )
        out = run(io.sources(slice_files[:2]), tmp_path / "out", options)
        return io.load(out / "results.h5ad").uns["stkit"]["alignment"]["landmarks"]["x_b"]

    for marks, expected in ((table, b), (table, b), (None, b), (table[1:], b[1:])):
        np.testing.assert_allclose(stored(marks), expected[:, 0])
    with pytest.raises(InputError, match="consecutive"):
        stored(table.assign(b="s9"))


@pytest.mark.slow
def test_a_rerun_on_other_inputs_leaves_no_page_about_the_first(slice_files, tmp_path, monkeypatch):
    options = Options(steps="align", template=None)
    out = run(io.sources(slice_files[:2], names=["first1", "first2"]), tmp_path / "out", options)
    report.build(out, template="benchmarks")

    kernels = {}

    def quick_build(folder, *, name, parameters, kernel, **_):
        kernels[name] = kernel
        for suffix in ("html", "ipynb"):
            with io.atomic(folder / f"{name}.{suffix}") as page:
                page.write_text(f"{set(io.load(folder / 'results.h5ad').obs['slice'])} {parameters}")

    monkeypatch.setattr(report, "build", quick_build)
    rebuild_report(out, parameters={"max_pairs": 77})
    rebuild_report(out, template="alignment")
    (out / "report_notes.html").write_text("mine")
    run(io.sources(slice_files[2:], names=["second1", "second2"]), out, replace(options, template="dataset"))
    pages = {path.name: path.read_text(encoding="utf-8") for path in out.glob("*.html")}
    assert pages.pop("report_notes.html") == "mine"
    assert set(pages) == {"report.html", "report_alignment.html", "outdated_report_benchmarks.html"}
    for name in ("report.html", "report_alignment.html"):
        assert ("second1" in pages[name], "first1" in pages[name]) == (True, False)
    assert "'max_pairs': 77" in pages["report.html"]
    assert kernels["report"] is not None  # the one that the run started early


@pytest.mark.slow
def test_a_withdrawn_or_failed_dataset_loses_its_results_but_not_the_users_files(slice_files, tmp_path):
    options, two = Options(steps="align", template=None), io.sources(slice_files[:2])
    assert run_cohort(dict.fromkeys(["kept", "withdrawn", "failed"], two), tmp_path, options) == {}
    run(two, tmp_path / "unrelated", options)
    (tmp_path / "withdrawn/markers.csv").write_text("mine")
    gone = [replace(two[0], path=tmp_path / "gone.h5ad")]
    assert list(run_cohort({"kept": two, "failed": gone}, tmp_path, options)) == ["failed"]
    assert {path.parent.name for path in tmp_path.glob("*/*.h5ad")} == {"kept", "unrelated"}
    assert [path.read_text() for path in tmp_path.glob("withdrawn/[!.]*")] == ["mine"]
    run(two, tmp_path, options)
    assert {path.parent.name for path in tmp_path.glob("*/*.h5ad")} == {"unrelated"}
    assert not (tmp_path / "index.html").exists()


def test_an_alignment_run_never_joins_the_counts_in_memory(slice_files, tmp_path, monkeypatch):
    seen, align = [], tl.align
    monkeypatch.setattr(tl, "align", lambda adata, **options: (seen.append(adata.X), align(adata, **options)))
    run(io.sources(slice_files), tmp_path, replace(QUICK, steps=["align"]))
    assert [isinstance(counts, anndata.abc.CSRDataset) for counts in seen] == [True]
    assert (anndata.read_h5ad(tmp_path / "results.h5ad").X != io.read_slices(slice_files).X).nnz == 0
    assert not (tmp_path / "center.h5ad").exists()


@pytest.mark.slow
def test_a_rerun_recomputes_exactly_what_changed(finished, slice_files, tmp_path, computed):
    out, files = (
        shutil.copytree(finished, tmp_path / "out"),
        [shutil.copy(path, tmp_path) for path in slice_files],
    )

    def rerun(options=EVERYTHING, **reading):
        computed.clear()
        run(io.sources(files, **reading), out, options)
        return sorted(computed)

    assert rerun() == []
    assert rerun(z=[0, 7, 8, 9]) == ["stack"]
    assert io.load(out / "results.h5ad").obsm["spatial_3d"][:, 2].max() == 9

    last = io.load(files[-1])
    last.obs["label"] = last.obs["label"].to_numpy()[::-1]
    io.save(last, files[-1])
    assert rerun(z=[0, 7, 8, 9]) == [
        "alignment_benchmark",
        "alignment_scores",
        "domain_scores",
        "flows",
        "integration_benchmark",
    ]
    assert rerun(replace(EVERYTHING, n_domains=4), z=[0, 7, 8, 9]) == [
        *(
            "center",
            "conditions",
            "domain_scores",
            "domains",
            "edited_markers",
            "edits",
            "integration_benchmark",
            "markers",
            "sharing",
        )
    ]
    last.X.data[0] += 1
    io.save(last, files[-1])
    again = rerun(QUICK)
    assert {"align", "center", "pair"} <= set(again)
    assert again.count("pair") == 2  # its own pair, and the one across s3


@pytest.mark.slow
def test_new_code_reuses_nothing(quick, slice_files, tmp_path, computed, monkeypatch):
    monkeypatch.setattr("stkit.pipeline._cache.source_hashes", lambda: ["another version"])
    run(io.sources(slice_files), shutil.copytree(quick, tmp_path / "out"), QUICK)
    assert sorted(computed) == [
        *sorted(path.name.split(".")[0] for path in quick.glob(".stkit/steps/[!s]*")),
        "stack",
    ]


KILLED_RUN = """
import os, pathlib, signal, sys
from stkit import io, pipeline

out, *files = sys.argv[1:]
rename, seen = pathlib.Path.replace, pathlib.Path(out).with_name("seen")

def die_before_each_new_kind_of_file(self, target):
    kind = target.name.split(".")[0] + "\\n"
    if kind.strip() in ("slice", "pair", "center", "results", "markers") and kind not in seen.read_text():
        seen.write_text(seen.read_text() + kind)
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(self, target)

pathlib.Path.replace = die_before_each_new_kind_of_file
pipeline.run(io.sources(files), out, pipeline.Options(template=None, steps=["center"], n_domains=6))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_at_every_step_a_run_resumes_to_the_same_result(quick, slice_files, tmp_path):
    out, kills = tmp_path / "out", 0
    (tmp_path / "seen").touch()
    while status := subprocess.run([sys.executable, "-c", KILLED_RUN, out, *slice_files]).returncode:
        assert status == -signal.SIGKILL
        kills += 1
        for path in out.glob("*.h5ad"):
            io.load(path)
    assert kills == 5
    assert_same_run(out, quick)
    assert not list(out.rglob(".stkit-*"))


CRAMPED_RUN = """
import resource, sys
from stkit import cli

limit, *arguments = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), resource.RLIM_INFINITY))
sys.exit(cli.main(["run", "--steps", "center", "--n-domains", "6", "--no-report", "--out", *arguments]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a cap on file size")
@pytest.mark.parametrize("limit", ["20000", "150000"])
def test_a_full_disk_leaves_no_half_written_file(quick, slice_files, tmp_path, limit):
    command = [sys.executable, "-B", "-c", CRAMPED_RUN, limit, tmp_path / "out", *slice_files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Cannot write" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".stkit"]
    assert_same_run(run(io.sources(slice_files), tmp_path / "out", QUICK), quick)


def test_files_that_a_run_did_not_write_are_safe(quick, slice_files, tmp_path):
    (tmp_path / "markers.csv").write_text("mine")
    edited = shutil.copytree(quick, tmp_path / "edited")
    (edited / "markers.csv").write_text("mine")
    for out, cause in ((tmp_path, "not written by"), (edited, "has changed")):
        with pytest.raises(InputError, match=cause):
            run(io.sources(slice_files), out, QUICK)
        assert (out / "markers.csv").read_text() == "mine"


def test_a_damaged_list_of_files_is_named(slice_files, tmp_path):
    (tmp_path / ".stkit").mkdir()
    (tmp_path / ".stkit/files.json").write_text("{")
    with pytest.raises(InputError, match=r"files\.json is damaged"):
        run(io.sources(slice_files), tmp_path, QUICK)


def test_two_runs_cannot_share_a_folder(slice_files, tmp_path):
    with Workspace.open(tmp_path), pytest.raises(InputError, match="Another run"):
        run(io.sources(slice_files), tmp_path, QUICK)


def test_outputs_of_a_dropped_step_do_not_linger(quick, slice_files, tmp_path):
    out = run(
        io.sources(slice_files), shutil.copytree(quick, tmp_path / "out"), replace(QUICK, steps=["align"])
    )
    assert not (out / "center.h5ad").exists()


def test_an_input_column_named_like_a_result_is_kept_and_scored_against(slice_files, tmp_path):
    adata = io.read_slices(slice_files[:1])
    adata.obs = adata.obs.rename(columns={"label": "domain"})
    io.save(adata, tmp_path / "one.h5ad")
    out = run(io.sources([tmp_path / "one.h5ad"]), tmp_path / "out", replace(EVERYTHING, label_key="domain"))
    results = io.load(out / "results.h5ad")
    assert list(results.obs["domain_input"]) == list(adata.obs["domain"])
    assert 0.3 < results.uns["stkit"]["tables"]["domain_scores"]["ARI"][0] < 1
    assert "only one slice" in results.uns["stkit"]["run"]["skipped"]["reason"][0]


@pytest.mark.slow
def test_a_failing_template_keeps_the_results(quick, slice_files, tmp_path):
    cells = [
        {
            "cell_type": "code",
            "id": "a",
            "source": "1 / 0",
            "metadata": {},
            "outputs": [],
            "execution_count": None,
        }
    ]
    (tmp_path / "bad.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )
    with pytest.raises(InputError, match="ZeroDivisionError"):
        run(io.sources(slice_files), tmp_path / "out", replace(QUICK, template=tmp_path / "bad.ipynb"))
    assert_same_run(tmp_path / "out", quick)
