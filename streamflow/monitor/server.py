"""A small HTTP server for the metrics and the live page, which leaves nothing behind when it is closed."""

import atexit
import contextlib
import errno
import json
import logging
import socket
import socketserver
import sys
import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Any, Self
from urllib.parse import parse_qsl

from streamflow.errors import StreamflowError
from streamflow.forks import ProcessBound
from streamflow.monitor.board import Board
from streamflow.monitor.farewell import Farewell, is_failure, uncaught_error

Pages = Mapping[str, Callable[[], bytes]]

_POLL_S = 0.2
_PROMETHEUS_TEXT = "text/plain; version=0.0.4"
_FILES = {
    "/": ("index.html", "text/html"),
    **{f"/{name}": (name, "text/css") for name in ("page.css", "uPlot.min.css")},
    **{f"/{name}": (name, "text/javascript") for name in ("page.js", "charts.js", "uPlot.iife.min.js")},
}
_SCRAPE_TIMEOUT = "X-Prometheus-Scrape-Timeout-Seconds"  # tells Prometheus and its like from curl and browsers

_log = logging.getLogger("streamflow")


class MetricsServer(ProcessBound):
    """Serves from its making until `close`, or the end of its `with` block.

    Attributes:
        port: The port that it listens on.
        url: Where Prometheus finds the metrics.
        page_url: Where a browser finds the live page.
    """

    def __init__(
        self, pages: Pages, host: str, port: int, farewell: Farewell | None = None, *, board: Board | None = None
    ) -> None:
        try:
            self._server = _Server(pages, host, port, farewell or Farewell(0), board)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                problem = (
                    "the port is in use. Stop the program that has it, or choose another port (0 takes a free one)"
                )
            else:
                problem = getattr(error, "strerror", None) or str(error)
            raise StreamflowError(f"can't serve metrics on {host} port {port}: {problem}") from error
        self.port: int = self._server.socket.getsockname()[1]
        self.page_url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"
        self.url = f"{self.page_url}metrics"
        self._thread = threading.Thread(
            target=self._server.serve_forever, args=(_POLL_S,), name="streamflow-metrics", daemon=True
        )
        self._thread.start()
        atexit.register(self._at_exit)

    def after_fork(self) -> None:
        super().after_fork()
        if server := getattr(self, "_server", None):
            server.socket.close()  # only this process's copy, which would keep the port from being freed

    def close(self) -> None:
        """Stop serving and free the port. If a Prometheus is scraping, first let it see how the program ends."""
        atexit.unregister(self._at_exit)
        if not self.inherited and self._thread.is_alive():
            try:
                self._server.say_farewell(sys.exception())
            finally:
                self._server.shutdown()
                self._thread.join()
                self._server.hang_up()
                self._server.server_close()
        else:
            self._server.server_close()

    def _at_exit(self) -> None:
        if not self.inherited:
            with contextlib.suppress(KeyboardInterrupt):
                self._server.say_farewell(uncaught_error())
                self._server.hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MetricsServer {self.page_url}>"


class _Server(socketserver.TCPServer):
    """Not `http.server`'s, which looks its own name up in DNS and can't end the connections that it has open."""

    allow_reuse_address = sys.platform != "win32"  # there it would let two servers have one port
    request_queue_size = 64

    def __init__(self, pages: Pages, host: str, port: int, farewell: Farewell, board: Board | None) -> None:
        self.pages = pages
        self.board = board
        self.farewell = farewell
        self._connections: dict[threading.Thread, socket.socket] = {}
        choices = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self.address_family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def service_actions(self) -> None:
        if self.board:
            self.board.tick()

    def say_farewell(self, error: BaseException | None) -> None:
        if self.board:
            self.board.end(finished=not is_failure(error))
        self.farewell.say(error)

    def process_request(self, request: Any, client_address: Any) -> None:
        thread = threading.Thread(
            target=self._answer, args=(request, client_address), name="streamflow-scrape", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no thread at exit, which is when the last scrape comes
            self._answer(request, client_address)
            return
        self._connections = {each: it for each, it in self._connections.items() if each.is_alive()} | {thread: request}

    def hang_up(self) -> None:
        for thread, connection in self._connections.items():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)  # an answer that is under way still goes out
            thread.join(1.0)

    def _answer(self, request: socket.socket, client_address: Any) -> None:
        try:
            self.finish_request(request, client_address)
        except OSError:  # the client has gone
            pass
        finally:
            self.shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        began = time.monotonic()
        path, _, query = self.path.partition("?")
        try:
            status, kind, body = self._find(path, query)
        except Exception:
            _log.exception("Could not answer a request for %s", path)
            status, kind, body = HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain", b"The program's log has the error.\n"
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        with contextlib.suppress(ValueError):
            in_time = time.monotonic() - began < 0.8 * float(self.headers.get(_SCRAPE_TIMEOUT, ""))
            if path == "/metrics":
                self.server.farewell.note_scrape(self.client_address[0], began, in_time=in_time)

    def _find(self, path: str, query: str) -> tuple[HTTPStatus, str, bytes]:
        pages, board = self.server.pages, self.server.board
        if path in pages:
            return HTTPStatus.OK, _PROMETHEUS_TEXT, pages[path]()
        if board and path == "/live.json":
            return HTTPStatus.OK, "application/json", json.dumps(board.answer(dict(parse_qsl(query)))).encode()
        if board and path in _FILES:
            name, kind = _FILES[path]
            return HTTPStatus.OK, kind, (resources.files(__package__) / "page" / name).read_bytes()
        return (
            HTTPStatus.NOT_FOUND,
            "text/plain",
            f"This server has {', '.join(['/'] * bool(board) + [*pages])}.\n".encode(),
        )

    def log_message(self, format: str, *args: Any) -> None:
        """Keep scrapes out of the user's terminal."""
