"""Who gets data, and who no longer does."""

import asyncio
import json
import re
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress
from http.cookiejar import CookieJar
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

import psutil
import pytest
from bokeh.client import pull_session
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

fetch = build_opener(ProxyHandler({})).open
USERS = {"ada": "correct horse", "Zoë/ <b>": "pässword "}


class Relay(BaseRequestHandler):
    """Ends TLS and passes everything on, as the proxy in the docs does."""

    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as inner:
            outer = self.server.tls.wrap_socket(self.request, server_side=True)
            while data := (source := select([outer, inner], [], [])[0][0]).recv(2**16):
                if source is outer and data.startswith((b"GET /", b"POST /")):
                    data = data.replace(b"\r\n", b"\r\nX-Forwarded-Proto: https\r\n", 1)
                (inner if source is outer else outer).sendall(data)


@pytest.fixture(scope="module")
def server(runs, start_server, tmp_path_factory):
    """A server with a login, and in `proxy` a TLS proxy on loopback that is not yet started."""
    folder = tmp_path_factory.mktemp("secrets")
    (users := folder / "users.json").write_text(json.dumps(USERS))
    environment = {"STKIT_USERS": str(users), "STKIT_COOKIE_SECRET": "kept", "XDG_STATE_HOME": str(folder)}
    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        origin = f"LocalHost:{proxy.server_address[1]}"
        with start_server([runs["aligned"]], "--origin", origin, **environment) as started:
            proxy.daemon_threads, proxy.target = True, started.port
            started.users, started.environment, started.proxy = users, environment, proxy
            yield started


def log_in(server, name):
    """The secret of a new login's cookie."""
    jar, form = CookieJar(), urlencode({"username": name, "password": USERS[name]}).encode()
    build_opener(ProxyHandler({}), HTTPCookieProcessor(jar)).open(server.url + "login?next=?view=stack", form)
    return next(iter(jar)).value


def get(server, cookie, path="?view=benchmarks"):
    with fetch(Request(server.url + path, headers={"Cookie": f"stkit-{server.port}={cookie}"})) as reply:
        return reply.url, reply.read().decode()


def admitted(server, cookie):
    return "/login" not in get(server, cookie)[0]


async def gives_data(tab):
    """Whether a tab that asks for its document gets it."""
    with suppress(Exception):
        for part in ({"msgid": "1", "msgtype": "PULL-DOC-REQ"}, {}, {}):
            tab.write_message(json.dumps(part))
    while (message := await asyncio.wait_for(tab.read_message(), 90)) is not None:
        if "PULL-DOC-REPLY" in str(message):
            return True
    return False


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {own.laddr for own in sockets if own.status == "LISTEN"} == {("127.0.0.1", server.port)}


def test_without_a_login_nothing_is_served(server):
    for path in ("", "?view=markers", "autoload.js?bokeh-autoload-element=1"):
        try:
            url, text = get(server, "ada/made-up", path)
            assert "/login" in url
            assert "aligned" not in text
        except HTTPError as refusal:
            assert refusal.code in (401, 403)
    with pytest.raises(HTTPError, match="404"):
        fetch(server.url + "results.h5ad")
    with pytest.raises(OSError, match="403"):
        pull_session(url=server.url)


@pytest.mark.parametrize("end", ["logout", "removal", "new password"])
def test_when_a_login_ends_neither_its_open_tab_nor_its_cookie_gets_data(end, server):
    name = list(USERS)[1]
    cookie, colleague = log_in(server, name), log_in(server, "ada")
    token = re.search(r'"token":\s*"([^"]+)"', get(server, cookie)[1])[1]

    async def visit():
        headers = {"Cookie": f"stkit-{server.port}={cookie}", "Origin": server.url[:-1]}
        request = HTTPRequest(server.url.replace("http", "ws") + "ws", headers=headers)
        tab = await websocket_connect(request, subprotocols=["bokeh", token])
        assert "ACK" in await tab.read_message()
        assert await gives_data(tab)
        if end == "logout":
            get(server, cookie, "logout")
        else:
            server.users.write_text(
                json.dumps({"ada": USERS["ada"]} | ({} if end == "removal" else {name: "new"}))
            )
        assert not await gives_data(tab)

    try:
        asyncio.run(visit())
        assert not admitted(server, cookie)
        assert admitted(server, colleague)
    finally:
        server.users.write_text(json.dumps(USERS))


def test_a_kept_secret_keeps_logins_across_a_restart_but_not_ended_ones(server, runs, start_server, tmp_path):
    stays, leaves, removed = (log_in(server, name) for name in ["ada", *USERS])
    get(server, leaves, "logout")
    (tmp_path / "users.json").write_text(json.dumps({"ada": USERS["ada"]}))
    environment = server.environment | {"STKIT_USERS": str(tmp_path / "users.json")}
    with start_server([runs["lone"]], **environment) as again:
        assert [admitted(again, cookie) for cookie in (stays, leaves, removed)] == [True, False, False]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_login_a_shared_link_and_logout_through_a_tls_proxy(server, tab, tmp_path):
    proxy, files = server.proxy, [tmp_path / "certificate.pem", tmp_path / "key.pem"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*make, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    proxy.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    proxy.tls.load_cert_chain(*files)
    Thread(target=proxy.serve_forever, daemon=True).start()

    page, link = tab.page, f"https://localhost:{proxy.server_address[1]}/?view=markers&gene=gene12"
    page.goto(link)
    for name, password in [("ada", "wrong"), ("bob", "correct horse"), ("ada", "correct horse")]:
        assert "/login" in page.url
        page.get_by_label("Name").fill(name)
        page.get_by_label("Password").fill(password)
        with page.expect_navigation():
            page.get_by_role("button").click()
    page.wait_for_function(tab.IDLE)
    assert page.url == link
    assert "gene12, measured" in dict(tab.plots())
    (cookie,) = page.context.cookies()
    assert cookie["secure"]
    assert cookie["httpOnly"]
    assert admitted(server, cookie["value"])

    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Log out").click(modifiers=["ControlOrMeta"])
    opened.value.get_by_text("You have logged out").wait_for()
    page.get_by_role("dialog").get_by_text("logged out").wait_for()
    assert not admitted(server, cookie["value"])
    proxy.shutdown()
