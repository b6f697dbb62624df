"""A Hugging Face Hub on loopback. It serves a folder as the dataset me/set, through signed redirects."""

import hashlib
import json
import re
import socket
import threading
import zlib
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from tests.conftest import need_module

TOKEN = "hf_test"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path, query = unquote(url.path), parse_qs(url.query)
        kind = "signed" if path.startswith("/signed/") else "api" if path.startswith("/api/") else "resolve"
        hub.calls[kind] += 1
        if (self.headers["Authorization"] == f"Bearer {TOKEN}") == (kind == "signed"):
            return self._answer(401)  # the token must come here, and go nowhere else
        if kind == "api":
            return (
                self._list(path.partition("/tree/main")[2].strip("/"), query)
                if "/tree/" in path
                else self._json({"id": "me/set"})
            )
        name = path.partition("/signed/" if kind == "signed" else "/resolve/main/")[2]
        if not (hub.folder / name).is_file():
            return self._answer(404)
        if kind == "resolve":
            return self._answer(302, Location=f"{hub.storage}/signed/{quote(name)}?Signature={hub.signature}")
        if query["Signature"] != [str(hub.signature)]:
            return self._answer(403)
        data = (hub.folder / name).read_bytes()
        if not self.headers["Range"]:
            return self._answer(200, data)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        span = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self._answer(206, data[first : last + 1], ETag=f'"{zlib.crc32(data)}"', **{"Content-Range": span})

    def _list(self, name, query):
        root = self.server.hub.folder
        self.server.hub.listed.append(name)
        found = (
            (root / name).rglob("*") if query.get("recursive", [""])[0].lower() == "true" else (root / name).glob("*")
        )
        self._json(
            [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": str(path.relative_to(root)),
                    "size": path.stat().st_size,
                    "oid": "" if path.is_dir() else hashlib.sha1(path.read_bytes()).hexdigest(),
                }
                for path in sorted(found)
            ]
        )

    def _json(self, value):
        self._answer(200, json.dumps(value).encode())

    def _answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub:
    url = "hf://datasets/me/set"

    def __init__(self, folder):
        self.folder, self.calls, self.listed, self.signature = folder, Counter(), [], 0


@contextmanager
def _serving(hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.hub, server.request_queue_size = hub, 128
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _on_loopback(look_up, host, *call, **options):
    if host != "127.0.0.1":
        pytest.fail(f"a request was about to go to {host}")
    return look_up(host, *call, **options)


@contextmanager
def serving_hub(folder, monkeypatch):
    need_module("huggingface_hub")
    with _serving(hub := Hub(folder)) as endpoint, _serving(hub) as hub.storage:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setitem(need_module("fsspec").config.conf, "hf", {"endpoint": endpoint, "token": TOKEN})
        monkeypatch.setattr(socket, "getaddrinfo", partial(_on_loopback, socket.getaddrinfo))
        monkeypatch.setattr(need_module("huggingface_hub.constants"), "HF_HUB_DISABLE_TELEMETRY", True)
        yield hub
