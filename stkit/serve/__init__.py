"""The dashboards, as a Panel server or inside a notebook."""

import errno
import secrets
import socket
import sys
from collections.abc import Sequence
from getpass import getuser
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from ipaddress import ip_address
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import panel as pn
import psutil
from tornado.ioloop import PeriodicCallback

from stkit import _access
from stkit._shipped import DASHBOARDS
from stkit.errors import InputError
from stkit.serve._catalog import Catalog, Folders
from stkit.serve._login import USER_HEADER, Login, passwords

__all__ = ["serve", "view"]


def view(name: str, folders: Folders, *, edit: bool = False, **controls: Any) -> Any:
    """One view of the first of `folders`, for a notebook after `pn.extension("plotly", "tabulator")`.

    `name` is "domains", "stack", "alignment", "markers", "benchmarks" or, with `edit`, "annotate". `controls` are
    those of its link.
    """
    app, catalog = _app(), Catalog(folders)
    build = _access.lookup(app.views(edit), name, "The list of views")
    built = build(catalog, next(iter(catalog.folders())), getuser if edit else None)
    for key in controls if built.controls else ():
        _access.lookup(built.controls, key, f"The {name} view")
    if refused := built.open(controls):
        raise InputError(refused)
    return built


def serve(
    folders: Folders,
    *,
    port: int = 5006,
    address: str = "127.0.0.1",
    users: str | Path | None = None,
    origins: Sequence[str] = (),
    edit: bool = False,
    show: bool = False,
) -> None:
    """Serve the dashboards of runs or cohorts until interrupted.

    Parameters
    ----------
    address
        Anything but loopback needs a login: `users`, or STKIT_USERS or STKIT_PASSWORD in the environment.
    users
        A JSON file of names and passwords. Changes to it take effect at once.
    origins
        More "host:port" under which visitors reach the server, through a proxy or a tunnel. Any host but
        localhost needs a login too.
    edit
        Let visitors annotate tissue and place landmarks, which are saved in each run's `edits.json`.
    show
        Open a browser.
    """
    catalog, protected = Catalog(folders), bool(passwords(users))
    if not 0 < port < 65536:
        raise InputError(f"The port is {port}. It must be from 1 to 65535.")
    others = list(map(_origin, origins))
    hosts = [address, *(origin.partition(":")[0] for origin in others)]
    if not protected and (public := [host for host in hosts if not _is_loopback(host)]):
        raise InputError(
            f"Serving at {public[0] or 'every address'} lets other machines in, so it needs a login. "
            "Set STKIT_PASSWORD, or give --users a JSON file of names and passwords."
        )
    app, login = _app(), Login(users, port) if protected else None
    if len(names := list(catalog.folders())) == 1:
        results, _ = catalog.load(names[0])  # a broken file fails now, and the first visitor does not wait
        for gene in list(results.genes)[:1]:
            results.expression(gene)

    def visit() -> Any:
        pn.extension("plotly", "tabulator")
        user = unquote(str(pn.state.headers[USER_HEADER])) if login else None
        return app.App(catalog, edit, user).page

    try:
        server = pn.serve(
            visit,
            port=port,
            address=address,
            websocket_origin=[*(f"{host}:{port}" for host in _own_names(address)), *others],
            title="stkit",
            start=False,
            show=show,
            verbose=False,
            use_xheaders=bool(origins),  # behind a TLS proxy, cookies are then marked secure
            sign_sessions=True,  # nobody can pick, and so share, a session by its name
            secret_key=secrets.token_bytes(32),
            include_cookies=[],  # or Bokeh would write them into the page
            include_headers=[USER_HEADER],
            **{"auth_provider": login} if login else {},
        )
    except OSError as error:
        busy = error.errno == errno.EADDRINUSE
        remedy = "Choose another with --port." if busy else "Check --address and --port."
        raise InputError(f"Cannot listen on port {port} of {address}: {error.strerror}. {remedy}") from error
    host = socket.gethostname() if address in ("", "0.0.0.0", "::") else address
    print(f"Serving at http://{'localhost' if _is_loopback(host) else host}:{port}/ until you press Ctrl+C")
    sys.stdout.flush()
    server.start()
    if login:
        PeriodicCallback(login.close_ended, 1000).start()
    server.io_loop.start()  # until Ctrl+C, which Panel handles
    server.stop()


def _app() -> ModuleType:
    """Import the dashboards from where they are, under a name that no folder of the user's can shadow."""
    if (name := "stkit._dashboards") not in sys.modules:
        sys.modules[name] = module_from_spec(spec_from_file_location(name, DASHBOARDS / "__init__.py"))  # type: ignore[arg-type]
    return import_module(f"{name}.app")


def _origin(given: str) -> str:
    """A host and port as browsers send them: in lower case, and without the usual port."""
    try:
        parts = urlsplit(given if "//" in given else f"//{given}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or {"*", ":"} & set(host):
        raise InputError(f"The origin {given!r} must be a host or host:port, such as lab.example.org.")
    return host if port in (None, 443) else f"{host}:{port}"


def _own_names(address: str) -> set[str]:
    """The hosts under which a server that listens at `address` is reached directly."""
    hosts = {"localhost", "127.0.0.1", address.lower()}
    if not _is_loopback(address):
        hosts.add(socket.gethostname().lower())
        for entries in psutil.net_if_addrs().values():
            hosts |= {entry.address for entry in entries if entry.family == socket.AF_INET}
    return {host for host in hosts if host and ":" not in host}


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
