"""What the server agrees to serve, and to whom."""

import shutil
import socket

import pytest

from stkit import InputError, io, serve
from stkit.serve._catalog import Catalog


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    for name in ("STKIT_PASSWORD", "STKIT_USERS", "STKIT_COOKIE_SECRET"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def options(monkeypatch):
    """What `serve` would start Panel's server with. Nothing listens."""

    def given(*arguments, **keywords):
        seen = {}
        monkeypatch.setattr(serve.pn, "serve", lambda *_, **chosen: seen.update(chosen) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            serve.serve(*arguments, **keywords)
        return seen

    return given


@pytest.mark.parametrize("place", [{"address": "0.0.0.0"}, {"address": ""}, {"origins": ["lab.example.org"]}])
def test_other_addresses_need_a_login(place, runs, options):
    with pytest.raises(InputError, match="needs a login"):
        options(runs["lone"], **place)


@pytest.mark.parametrize("origin", ["lab.example.org", "Lab.Example.org:443", "https://lab.example.org/"])
def test_an_origin_matches_however_it_is_typed(origin, runs, options, monkeypatch):
    from bokeh.server.util import check_allowlist, create_hosts_allowlist

    monkeypatch.setenv("STKIT_PASSWORD", "a long password")
    allowed = create_hosts_allowlist(options(runs["lone"], origins=[origin])["websocket_origin"], 5006)
    assert check_allowlist("lab.example.org", allowed)
    assert not check_allowlist("lab.example.org:8443", allowed)


@pytest.mark.parametrize("origin", ["", "*", "*.example.org", "lab.example.org:https"])
def test_a_bad_origin_is_refused(origin, runs, options):
    with pytest.raises(InputError, match="must be a host"):
        options(runs["lone"], origins=[origin])


@pytest.mark.parametrize("content", ["", "{}", "[]", '{"ada": ""}', '{"ada": 1}'])
def test_a_bad_users_file_is_refused(content, runs, options, tmp_path):
    (tmp_path / "users.json").write_text(content)
    with pytest.raises(InputError, match="users' file"):
        options(runs["lone"], users=tmp_path / "users.json")


def test_wrong_folders_and_a_busy_port_are_named(runs, tmp_path):
    with pytest.raises(InputError, match=r"holds no results\.h5ad"):
        serve.serve(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="Choose another"):
        serve.serve(runs["lone"], port=busy.getsockname()[1])


def test_a_cohort_folder_stands_for_its_runs_and_equal_names_stay_apart(runs, tmp_path):
    shutil.copytree(runs["lone"], tmp_path / "lone")
    scores = Catalog([runs["lone"].parent, tmp_path]).scores()
    assert set(scores["dataset"]) == {"aligned", "full", "lone", "lone (4)"}


def test_the_catalog_follows_reruns_withdrawals_and_new_runs(runs, tmp_path):
    shutil.copytree(runs["lone"], tmp_path / "a")
    catalog = Catalog(tmp_path)
    assert catalog.load("a")[0] is catalog.load("a")[0]
    io.save(io.load(runs["aligned"] / "results.h5ad"), tmp_path / "a/results.h5ad")
    assert len(catalog.load("a")[0].slices) == 2
    (tmp_path / "a/results.h5ad").unlink()
    shutil.copytree(runs["lone"], tmp_path / "b")
    assert set(catalog.folders()) == set(catalog.scores()["dataset"]) == {"b"}
    with pytest.raises(InputError, match="no results any more"):
        catalog.load("a")
