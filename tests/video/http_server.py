"""An HTTP server on loopback that is as slow and as faulty as a test asks."""

import base64
import re
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """Serves `server.content`, with one of `server.faults` for each request while they last."""

    def do_GET(self):
        server, content = self.server, self.server.content
        fault = server.faults.pop(0) if server.faults else None
        server.requests += 1
        if server.login and self.headers["Authorization"] != f"Basic {base64.b64encode(server.login).decode()}":
            fault = 401
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "stall":
            return server.closing.wait(5)
        if fault == "slow":
            server.closing.wait(0.1)
        start, last = map(int, re.findall(r"\d+", self.headers["Range"])) if server.ranges else (0, len(content))
        body = content[start : last + 1]
        self.send_response(206 if server.ranges else 200)
        if server.ranges:
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{zlib.crc32(content)}"')
        self.end_headers()
        with suppress(OSError):
            while fault == "drip" and not server.closing.wait(0.02):
                self.wfile.write(b"\0")
            server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "hang up" else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(content):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        vars(server).update(content=content, faults=[], ranges=True, login=None, requests=0, sent=0)
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/a b.mp4"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
