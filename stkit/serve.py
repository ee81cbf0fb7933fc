"""The dashboards, as a Panel server or inside a notebook."""

import errno
import json
import os
import secrets
import socket
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from ipaddress import ip_address
from pathlib import Path
from types import ModuleType
from typing import Any

import panel as pn
import psutil

from stkit import _access, io, pl
from stkit._shipped import DASHBOARDS
from stkit.errors import InputError

Folders = str | Path | Sequence[str | Path]
_EXTENSIONS = ("plotly", "tabulator")


def view(name: str, folders: Folders, **controls: Any) -> Any:
    """One view of the first of `folders`, for a notebook after `pn.extension("plotly", "tabulator")`.

    `name` is "domains", "stack", "alignment", "markers" or "benchmarks". `controls` are those of its link.
    """
    found = _datasets(folders)
    build = _access.lookup(_app().views(pl.read_scores(found)), name, "The list of views")
    link = {key: value if isinstance(value, str) else json.dumps(value) for key, value in controls.items()}
    built = build(_load(*next(iter(found.items()))), link)
    for key in controls if built.controls else ():
        _access.lookup(built.controls, key, f"The {name} view")
    return built


def serve(
    folders: Folders,
    *,
    port: int = 5006,
    address: str = "127.0.0.1",
    users: str | Path | None = None,
    origins: Sequence[str] = (),
    show: bool = False,
) -> None:
    """Serve the dashboards of runs or cohorts until interrupted.

    Parameters
    ----------
    address
        Anything but loopback needs a login: `users`, or STKIT_USERS or STKIT_PASSWORD in the environment.
    users
        A JSON file of names and passwords.
    origins
        More "host:port" under which visitors reach the server, through a proxy or a tunnel. Any host but
        localhost needs a login too.
    show
        Open a browser.
    """
    found, logins = _datasets(folders), _logins(users)
    if not 0 < port < 65536:
        raise InputError(f"The port is {port}. It must be from 1 to 65535.")
    public = [
        host
        for host in (address, *(origin.partition(":")[0] for origin in origins))
        if not _is_loopback(host)
    ]
    if public and not logins:
        raise InputError(
            f"Serving at {public[0] or 'every address'} lets other machines in, so it needs a login. "
            "Set STKIT_PASSWORD, or give --users a JSON file of names and passwords."
        )
    hosts = {"localhost", "127.0.0.1", address}
    if not _is_loopback(address):
        own = (
            entry.address
            for entries in psutil.net_if_addrs().values()
            for entry in entries
            if entry.family == socket.AF_INET
        )
        hosts |= {socket.gethostname().lower(), *own}
    allowed = [f"{host}:{port}" for host in hosts if host and ":" not in host]
    for origin in origins:
        host, _, number = origin.partition(":")
        if not host or "*" in host or not (number.isdecimal() or origin == host):
            raise InputError(f"The origin {origin!r} must be a host or host:port, such as lab.example.org.")
        allowed.append(origin)

    datasets = {name: cache(partial(_load, name, folder)) for name, folder in found.items()}
    app, scores = _app(), pl.read_scores(found)

    def visit() -> Any:
        pn.extension(*_EXTENSIONS)
        return app.App(datasets, scores)

    guard = {
        "basic_auth": logins,
        "cookie_secret": os.environ.get("STKIT_COOKIE_SECRET") or secrets.token_urlsafe(32),
        "login_template": str(DASHBOARDS / "login.html"),
    }
    next(iter(datasets.values()))()  # a broken file fails now, and the first visitor does not wait
    try:
        server = pn.serve(
            visit,
            port=port,
            address=address,
            websocket_origin=allowed,
            title="stkit",
            start=False,
            show=show,
            verbose=False,
            use_xheaders=bool(origins),  # behind a TLS proxy, cookies are then marked secure
            sign_sessions=True,  # nobody can pick, and so share, a session by its name
            secret_key=secrets.token_bytes(32),
            **guard if logins else {},
        )
    except OSError as error:
        remedy = (
            "Choose another with --port."
            if error.errno == errno.EADDRINUSE
            else "Check --address and --port."
        )
        raise InputError(f"Cannot listen on port {port} of {address}: {error.strerror}. {remedy}") from error
    host = (
        "localhost"
        if _is_loopback(address)
        else socket.gethostname()
        if address in ("", "0.0.0.0", "::")
        else address
    )
    print(f"Serving at http://{host}:{port}/ until you press Ctrl+C", flush=True)
    server.start()
    server.io_loop.start()  # until Ctrl+C, which Panel handles
    server.stop()


def _datasets(folders: Folders) -> dict[str, Path]:
    """Each run's folder under its own name. A cohort's folder stands for the runs in it."""
    found: dict[str, Path] = {}
    for given in [folders] if isinstance(folders, str | Path) else folders:
        inside = [] if Path(given, "results.h5ad").is_file() else sorted(Path(given).glob("*/results.h5ad"))
        for folder in (path.resolve().parent for path in inside or [io.results_file(given)]):
            if folder not in found.values():
                found[f"{folder.name} ({len(found) + 1})" if folder.name in found else folder.name] = folder
    if not found:
        raise InputError("There is nothing to serve. Name a folder that `stkit run` or `stkit demo` wrote.")
    return found


def _load(name: str, folder: Path) -> pl.Results:
    results = pl.Results.load(folder)
    results.name = name
    return results


def _app() -> ModuleType:
    """Import the dashboards from where they are, under a name that no folder of the user's can shadow."""
    if (name := "stkit._dashboards") not in sys.modules:
        sys.modules[name] = module_from_spec(spec_from_file_location(name, DASHBOARDS / "__init__.py"))  # type: ignore[arg-type]
    return import_module(f"{name}.app")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _logins(users: str | Path | None) -> dict[str, str]:
    """Names and passwords, from a file or the environment."""
    if not (users := users or os.environ.get("STKIT_USERS")):
        password = os.environ.get("STKIT_PASSWORD")
        return {os.environ.get("STKIT_USER") or "stkit": password} if password else {}
    advice = 'It must hold JSON such as {"ada": "a long password"}, with no empty name or password.'
    try:
        logins = json.loads(Path(users).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the users' file {users}. {advice}") from error
    if not (
        isinstance(logins, dict)
        and logins
        and all(name and isinstance(word, str) and word for name, word in logins.items())
    ):
        raise InputError(f"The users' file {users} names no valid login. {advice}")
    return logins
