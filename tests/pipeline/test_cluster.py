"""Cohorts and Dask, on a real scheduler with two worker processes on loopback."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

from stkit import io
from stkit.cli import main
from stkit.pipeline import Options, run, run_cohort
from tests.results import assert_same_run

distributed = pytest.importorskip("distributed")
OPTIONS = Options(template=None, steps=["center", "domains"], n_domains=5)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_pairs_on_workers_give_the_same_result_though_one_is_killed(client, slice_files, tmp_path):
    sources, pids = io.sources(slice_files), client.run(os.getpid)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(
            run, sources, tmp_path / "cluster", OPTIONS, scheduler=client.scheduler.address
        )
        while not (busy := [worker for worker, tasks in client.processing().items() if tasks]):
            assert not running.done()
            time.sleep(0.01)
        os.kill(pids[busy[0]], signal.SIGKILL)
    assert_same_run(running.result(), run(sources, tmp_path / "alone", OPTIONS))


def test_datasets_on_workers_give_the_same_result(client, slice_files, tmp_path):
    cohort = {"x": io.sources(slice_files[:2]), "y": io.sources(slice_files[2:])}
    assert run_cohort(cohort, tmp_path / "cluster", OPTIONS, scheduler=client.scheduler.address) == {}
    assert run_cohort(cohort, tmp_path / "alone", OPTIONS) == {}
    for name in cohort:
        assert_same_run(tmp_path / "cluster" / name, tmp_path / "alone" / name)


def test_a_broken_dataset_is_named_and_the_others_finish(slice_files, tmp_path, capsys):
    rows = {
        "name": ["a", "b", "a", "b"],
        "path": [*slice_files[:3], "gone.h5ad"],
        "dataset": ["007", "007", "bad", "bad"],
    }
    pd.DataFrame(rows).to_csv(tmp_path / "sheet.csv", index=False)
    out = tmp_path / "out"
    assert (
        main(
            [
                "run",
                "--sheet",
                str(tmp_path / "sheet.csv"),
                "--out",
                str(out),
                "--steps",
                "align",
                "--workers",
                "2",
            ]
        )
        == 1
    )
    assert "bad: " in capsys.readouterr().err
    assert (out / "007/report.html").is_file()
    assert "gone.h5ad" in (out / "index.html").read_text()
    assert set(pd.read_csv(out / "metrics.csv", dtype=str)["dataset"]) == {"007"}
