"""Cohorts and Dask, on a real scheduler with two worker processes on loopback."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pandas as pd
import pytest

from stkit import InputError, io
from stkit.cli import main
from stkit.pipeline import Options, run, run_cohort
from tests.results import assert_same_run

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow
dask = pytest.importorskip("dask")
ALIGN = Options(template=None, steps="align")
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


class Fatal(io.Source):
    def digest(self):
        os._exit(1)


def test_a_dataset_that_kills_its_workers_is_named_and_the_others_finish(slice_files, tmp_path):
    healthy = io.sources(slice_files[:2])
    cohort = {"x": healthy, "fatal": [Fatal(path=slice_files[0], name="a")], "y": healthy}
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}):
        failures = run_cohort(cohort, tmp_path, ALIGN, workers=2)
    assert list(failures) == ["fatal"]
    assert "killed its workers" in (tmp_path / "index.html").read_text()
    assert {path.parent.name for path in tmp_path.glob("*/results.h5ad")} == {"x", "y"}


def test_a_scheduler_without_workers_is_refused(slice_files, tmp_path):
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as empty,
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        pytest.raises(InputError, match="has no workers"),
    ):
        run(io.sources(slice_files), tmp_path, ALIGN, scheduler=empty.scheduler_address)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("import sys; sys.modules['stkit.pipeline._cache'] = None", "does not have this stkit"),
        ("import stkit.pipeline._cache as c; c.source_hashes().append('')", "does not have this stkit"),
        ("import pathlib; pathlib.Path.exists = lambda self: False", "cannot see the output folder"),
    ],
)
def test_an_unfit_worker_is_named(slice_files, tmp_path, fault, message):
    with (
        distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        (worker,) = client.run(exec, fault, {})
        with pytest.raises(InputError, match=f"{worker} {message}"):
            run(io.sources(slice_files), tmp_path, ALIGN, scheduler=cluster.scheduler_address)


@contextmanager
def started(*arguments):
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_lost_scheduler_ends_in_one_message(slice_files, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "10s")
    local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    found = "--scheduler-file", tmp_path / "scheduler.json"
    with (
        started("dask", "scheduler", "--port", 0, *local, *found) as scheduler,
        started("dask", "worker", "--nthreads", 1, "--no-nanny", *local, *found),
        distributed.Client(scheduler_file=str(found[1]), timeout=120, set_as_default=False) as client,
    ):
        client.wait_for_workers(1)
        command = "run", *slice_files, "--no-report", "--out", tmp_path / "out"
        with started("stkit", *command, "--scheduler", client.scheduler.address) as running:
            while not any(client.processing().values()):
                assert running.poll() is None
                time.sleep(0.01)
            client.close()
            scheduler.kill()
            printed = running.communicate(timeout=120)[1]
    assert (running.returncode, "Traceback" in printed) == (1, False), printed
    assert "was lost" in printed.splitlines()[-1]
