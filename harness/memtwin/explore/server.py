"""Serves the page and its answers on loopback. It reads its files when it starts, and none on request."""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from mimetypes import guess_type
from typing import Any

from memtwin.errors import InputError
from memtwin.explore.answers import Explorer

MAX_REQUEST_BYTES = 2**20
_OWN_FILES = ("page.html", "explore.css", "views.js", "main.js")
# With any port, so that the page works through `ssh -L`.
_HOSTS = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Server(ThreadingHTTPServer):
    def __init__(self, explorer: Explorer, port: int) -> None:
        """Port 0 takes a free one."""
        self.explorer = explorer
        paths = [*(files(__package__) / name for name in _OWN_FILES), files("memtwin.report") / "dashboard/style.css"]
        self.files = {f"/{path.name}": (f"{guess_type(path.name)[0]}", path.read_bytes()) for path in paths}
        self.files["/"] = self.files.pop("/page.html")
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"Cannot listen on --port {port}: {error.strerror}. Choose another.") from None

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser may leave at any time."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30
    disable_nagle_algorithm = True

    def parse_request(self) -> bool:
        """Another site can have a browser send requests here, under that site's host name or with its origin."""
        if not super().parse_request():
            return False
        host = self.headers.get("Host", "")
        own = f"http://{host}"
        if host.partition(":")[0] in _HOSTS and self.headers.get("Origin", own) == own:
            return True
        self._refuse(HTTPStatus.FORBIDDEN, f"This server answers only its own page, at {self.server.address}")
        return False

    def do_GET(self) -> None:
        if file := self.server.files.get(self.path.partition("?")[0]):
            self._send(HTTPStatus.OK, *file)
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def do_POST(self) -> None:
        question, length = self.path.removeprefix("/"), self.headers.get("Content-Length", "")
        if question not in self.server.explorer.questions:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such question.")
        elif self.headers.get_content_type() != "application/json":
            self._refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "A request must be application/json.")
        elif not length.isdecimal():
            self._refuse(HTTPStatus.LENGTH_REQUIRED, "A request must give its length.")
        elif float(length) > MAX_REQUEST_BYTES:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "A request is limited to 1 MiB.")
        elif (state := _state(self.rfile.read(int(length)))) is None:
            self._refuse(HTTPStatus.BAD_REQUEST, "A request must be a JSON object of strings.")
        else:
            self._send_json(HTTPStatus.OK, self.server.explorer.answer(question, state))

    def log_message(self, format: str, *args: Any) -> None:
        """Every keystroke is a request."""

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send_json(status, {"refusal": reason, "controls": []})

    def _send_json(self, status: HTTPStatus, content: object) -> None:
        self._send(status, "application/json", json.dumps(content).encode())

    def _send(self, status: HTTPStatus, kind: str, content: bytes) -> None:
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": len(content),
            **_HEADERS,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


def _state(body: bytes) -> dict[str, str] | None:
    try:
        state = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return state if isinstance(state, dict) and all(isinstance(value, str) for value in state.values()) else None
