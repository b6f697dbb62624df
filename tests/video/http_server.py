"""An HTTP server on loopback that is as slow and as faulty as a test asks."""

import base64
import re
import socket
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Serves `server.content`, with one of `server.faults` for each request while they last.

    A fault is a word, a status, or a status with its headers.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections.append(self.connection)

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        server, content = self.server, self.server.content
        with server.changed:
            fault = server.faults.pop(0) if server.faults else server.usual_fault
            server.requests += 1
            server.seen.append((self.path, self.headers))
            server.changed.notify_all()
        if server.login and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
            fault = 401
        if isinstance(fault, int | tuple):
            status, headers = fault if isinstance(fault, tuple) else (fault, {})
            return self._head(status, headers | {"Content-Length": 0})
        self.close_connection |= fault in ("stall", "hang up", "drip")
        if fault == "stall":
            return server.closing.wait(20)
        if fault == "slow":
            server.closing.wait(0.1)
        if callable(fault):
            fault()
        ranged = server.ranges and fault != "whole"
        start, last = map(int, re.findall(r"\d+", self.headers["Range"])) if ranged else (0, len(content))
        start -= start % 1000 if fault == "aligned" else 0
        body = content[start : min(last + 1, start + 3000) if fault == "short" else last + 1]
        headers = {"Content-Length": len(body)} | ({"ETag": f'"{zlib.crc32(content)}"'} if server.tags else {})
        if ranged:
            headers["Content-Range"] = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
        with server.changed:
            server.sent += len(body)
        self._head(206 if ranged else 200, headers)
        while fault == "drip" and not server.closing.wait(0.02):
            self.wfile.write(b"\0")
        self.wfile.write(body[: len(body) // 2] if fault == "hang up" else body)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    daemon_threads = False
    request_queue_size = 128

    def __init__(self, content, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/a b.mp4"
        self.content, self.faults, self.usual_fault, self.login = content, [], None, None
        self.ranges = self.tags = True
        self.requests, self.sent, self.seen, self.connections = 0, 0, [], []
        self.closing, self.changed = threading.Event(), threading.Condition()

    def wait_for_requests(self, count):
        with self.changed:
            assert self.changed.wait_for(lambda: self.requests >= count, 20)

    def hang_up(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def serving(content, tls=None):
    with Server(content, tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
            server.hang_up()
