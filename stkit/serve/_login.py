"""The login. Panel's own trusts any cookie that it has signed, so it can neither log out nor remove a user."""

import hmac
import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote
from weakref import WeakSet

from bokeh.server.auth_provider import AuthProvider
from tornado.web import RequestHandler
from tornado.websocket import WebSocketHandler

from stkit.errors import InputError

USER_HEADER = "X-Stkit-User"  # carries the checked name from a request to its session
_DEFAULT_NAME = "stkit"
_LIFETIME = 24 * 3600  # seconds


def passwords(users: str | Path | None) -> dict[str, str]:
    """Each name's password, from a file or the environment."""
    if not (users := users or os.environ.get("STKIT_USERS")):
        password = os.environ.get("STKIT_PASSWORD")
        return {os.environ.get("STKIT_USER") or _DEFAULT_NAME: password} if password else {}
    advice = 'It must hold JSON such as {"ada": "a long password"}, with no empty name or password.'
    try:
        found = json.loads(Path(users).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the users' file {users}. {advice}") from error
    entries = found.items() if isinstance(found, dict) else ()
    if not entries or not all(name and isinstance(word, str) and word for name, word in entries):
        raise InputError(f"The users' file {users} names no valid login. {advice}")
    return found


class Login(AuthProvider):
    """Logins that the server can end.

    Each is an empty file, named by a keyed hash of its cookie and the user's password. Logging out deletes the
    file, and a user who is removed or given a new password no longer leads to it.
    """

    login_url = "/login"

    def __init__(self, users: str | Path | None, port: int) -> None:
        super().__init__()
        self.users, self.cookie = users, f"stkit-{port}"  # browsers share cookies between ports
        self._sockets: WeakSet[WebSocketHandler] = WeakSet()
        self._secret = secrets.token_hex()
        self._temporary = TemporaryDirectory(prefix="stkit-logins-")
        self._folder = Path(self._temporary.name)
        if secret := os.environ.get("STKIT_COOKIE_SECRET"):
            try:
                kept = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "stkit/logins")
                kept.mkdir(0o700, parents=True, exist_ok=True)
                self._secret, self._folder = secret, kept
            except OSError as error:
                logging.getLogger(__name__).warning("Logins will not outlast a restart: %s", error)

    @property
    def endpoints(self) -> list[Any]:
        return [("/login", _LoginPage, {"login": self}), ("/logout", _Logout, {"login": self})]

    @property
    def get_user(self) -> Any:
        return self._admit

    def passwords(self) -> dict[str, str]:
        """Those of this moment. While the users' file cannot be read, nobody gets in."""
        try:
            return passwords(self.users)
        except InputError:
            return {}

    def start(self, name: str, password: str) -> str | None:
        """The cookie of a new login, if the password is right."""
        known = self.passwords().get(name)
        if known is None or not hmac.compare_digest(known.encode(), password.encode()):
            return None
        cookie = f"{quote(name, safe='')}/{secrets.token_urlsafe()}"
        self._file(cookie, known).touch()
        return cookie

    def end(self, handler: RequestHandler) -> None:
        """End the login that a request comes from, in all its tabs."""
        if file := self._find(handler)[1]:
            file.unlink(missing_ok=True)
        self.close_ended()

    def close_ended(self) -> None:
        """Disconnect the tabs whose login has ended."""
        for socket in list(self._sockets):
            if not self._user(socket):
                socket.close()

    def _file(self, cookie: str, password: str) -> Path:
        signed = json.dumps([cookie, password]).encode()
        return self._folder / hmac.new(self._secret.encode(), signed, "sha256").hexdigest()

    def _find(self, handler: RequestHandler) -> tuple[str, Path | None]:
        cookie = handler.get_cookie(self.cookie, "")
        name = unquote(cookie.partition("/")[0])
        password = self.passwords().get(name)
        return name, None if password is None else self._file(cookie, password)

    def _user(self, handler: RequestHandler) -> str | None:
        name, file = self._find(handler)
        return name if file and file.exists() and time.time() - file.stat().st_mtime < _LIFETIME else None

    def _admit(self, handler: Any) -> str | None:
        if name := self._user(handler):
            handler.request.headers[USER_HEADER] = quote(name)
            if isinstance(handler, WebSocketHandler) and handler not in self._sockets:
                self._sockets.add(handler)
                handler.on_message = partial(self._receive, handler, handler.on_message)  # type: ignore[method-assign]
        return name

    def _receive(self, socket: WebSocketHandler, handle: Callable[[Any], Any], message: Any) -> Any:
        """Bokeh checks a tab only when it connects. Check each of its messages."""
        return handle(message) if self._user(socket) else socket.close()


class _LoginPage(RequestHandler):
    def initialize(self, login: Login) -> None:
        self.login = login

    def get(self) -> None:
        logged_out = "out" in self.request.arguments
        self.show("You have logged out." if logged_out else "Log in to see the results.", "")

    def post(self) -> None:
        name, password = self.get_body_argument("username", ""), self.get_body_argument("password", "", False)
        if not (cookie := self.login.start(name, password)):
            return self.show("Wrong name or password.", name)
        secure = self.request.protocol == "https" or self.request.headers.get("Origin", "").startswith(
            "https:"
        )
        self.set_cookie(
            self.login.cookie, cookie, expires_days=1, httponly=True, samesite="Lax", secure=secure
        )
        # There is one page, so only the shared link's query matters, and no link can lead elsewhere.
        query = self.get_query_argument("next", "").partition("?")[2]
        return self.redirect(f"./?{query}" if query else "./")

    def get_template_path(self) -> str:
        return str(Path(__file__).parent)

    def show(self, message: str, name: str) -> None:
        shared = list(self.login.passwords()) == [_DEFAULT_NAME]
        self.render("login.html", message=message, name=_DEFAULT_NAME if shared else name)


class _Logout(RequestHandler):
    def initialize(self, login: Login) -> None:
        self.login = login

    def get(self) -> None:
        self.login.end(self)
        self.clear_cookie(self.login.cookie)
        self.redirect("login?out")
