"""Files over HTTP on loopback, with a bucket's delay before each answer. It runs in a process of its own."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def serve_slowly(paths: Sequence[str], delay_s: float) -> Iterator[list[str]]:
    """Give the files' URLs."""
    command = [sys.executable, "-I", __file__, str(delay_s), *paths]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        address = f"http://127.0.0.1:{int(process.stdout.readline())}"
        yield [f"{address}/{at}{Path(path).suffix}" for at, path in enumerate(paths)]


class _SlowServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, paths: Sequence[str], delay_s: float) -> None:
        super().__init__(("127.0.0.1", 0), _RangeHandler)
        self.paths = {f"/{at}{Path(path).suffix}": path for at, path in enumerate(paths)}
        self.delay_s = delay_s

    def handle_error(self, *_: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # FFmpeg hangs up to seek
            super().handle_error(*_)


class _RangeHandler(BaseHTTPRequestHandler):
    server: _SlowServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(self.server.delay_s)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "bytes=0-"))
        if self.path not in self.server.paths or not asked:
            return self.send_error(HTTPStatus.NOT_FOUND)
        with open(self.server.paths[self.path], "rb") as file:
            status = os.fstat(file.fileno())
            first, last = int(asked[1]), min(int(asked[2] or status.st_size), status.st_size - 1)
            if first > last:
                return self.send_error(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            self.send_response(HTTPStatus.PARTIAL_CONTENT)
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Range", f"bytes {first}-{last}/{status.st_size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.send_header("ETag", f'"{status.st_mtime_ns}-{status.st_ino}"')
            self.end_headers()
            self.connection.sendfile(file, first, last + 1 - first)

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    server = _SlowServer(sys.argv[2:], float(sys.argv[1]))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # which ends with the parent
