"""Who can reach the server, and what they get."""

import json
import shutil
import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from bokeh.client import pull_session

from stkit import InputError, serve

fetch = build_opener(ProxyHandler({})).open


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    for name in ("STKIT_PASSWORD", "STKIT_USERS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def protected(runs, start_server, tmp_path_factory):
    users = tmp_path_factory.mktemp("secrets") / "users.json"
    users.write_text(json.dumps({"ada": "correct horse"}))
    with start_server([runs["aligned"]], STKIT_USERS=str(users)) as started:
        yield started


def test_it_listens_on_loopback_only(protected):
    sockets = psutil.Process(protected.pid).net_connections()
    assert {own.laddr for own in sockets if own.status == "LISTEN"} == {("127.0.0.1", protected.port)}


def test_without_a_login_nothing_is_served(protected):
    for path in ("", "?view=markers", "autoload.js?bokeh-autoload-element=1"):
        try:
            with fetch(protected.url + path) as reply:
                assert "/login" in reply.url
                assert b"aligned" not in reply.read()
        except HTTPError as refusal:
            assert refusal.code in (401, 403)
    with pytest.raises(HTTPError, match="404"):
        fetch(protected.url + "results.h5ad")
    with pytest.raises(OSError, match="403"):
        pull_session(url=protected.url)


def test_only_the_right_name_and_password_let_one_in(protected, tab):
    page = tab.page
    page.goto(protected.url)
    for name, password in [("ada", "wrong"), ("bob", "correct horse"), ("ada", "correct horse")]:
        assert "/login" in page.url
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(password)
        with page.expect_navigation():
            page.get_by_role("button").click()
    page.wait_for_function(tab.IDLE)
    assert "007" in dict(tab.plots())


@pytest.mark.parametrize(
    "options", [{"address": "0.0.0.0"}, {"address": ""}, {"origins": ["lab.example.org"]}]
)
def test_other_addresses_need_a_login(options, runs, monkeypatch):
    monkeypatch.setattr(serve.pn, "serve", lambda *_, **__: pytest.fail("It began to listen."))
    with pytest.raises(InputError, match="needs a login"):
        serve.serve(runs["lone"], **options)


@pytest.mark.parametrize("content", ["", "{}", "[]", '{"ada": ""}', '{"ada": 1}'])
def test_a_bad_users_file_is_refused(content, runs, tmp_path):
    (tmp_path / "users.json").write_text(content)
    with pytest.raises(InputError, match="users' file"):
        serve.serve(runs["lone"], users=tmp_path / "users.json")


def test_wrong_folders_and_a_busy_port_are_named(runs, tmp_path):
    with pytest.raises(InputError, match=r"holds no results\.h5ad"):
        serve.serve(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(InputError, match="Choose another"):
        serve.serve(runs["lone"], port=busy.getsockname()[1])


def test_a_cohort_folder_stands_for_its_runs_and_equal_names_stay_apart(runs, tmp_path):
    shutil.copytree(runs["lone"], tmp_path / "lone")
    scores = serve.view("benchmarks", [runs["lone"].parent, tmp_path]).scores
    assert set(scores["dataset"]) == {"aligned", "full", "lone", "lone (4)"}
