import base64
import re
import socket
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from streamflow.errors import VideoError
from streamflow.video import Video, identity, remote
from tests.footage import frame_numbers, make_video
from tests.video.kinds import PADDED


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


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("remote") / "a.mp4"
    return make_video(path, 400, options=PADDED).read_bytes()


@pytest.fixture(autouse=True)
def small_blocks_and_short_waits(monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK_BYTES", 2**13)
    monkeypatch.setattr(remote, "RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server(content):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        vars(server).update(content=content, faults=[], ranges=True, login=None, requests=0, sent=0)
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/a b.mp4"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.closing.set()
        server.shutdown()
        thread.join()


def read(url, indices):
    with Video(url) as video:
        return frame_numbers(video.read(indices))


def test_an_mp4_is_read_by_ranges_and_never_whole(server):
    assert read(server.url, [300, 301]) == [300, 301]
    assert server.sent < len(server.content) / 2
    server.sent = 0
    assert read(server.url, [100]) == [100]
    assert server.sent < len(server.content) / 6


def test_other_containers_work_too(server, file_of_kind):
    for name in ("h264.ts", "vp9.webm", "mpeg4.avi"):
        server.content = file_of_kind(name).read_bytes()
        assert read(server.url, [38, 2]) == [38, 2]


def test_a_server_without_ranges_is_read_once(server):
    server.ranges = False
    assert read(server.url, [300, 5]) == [300, 5]
    assert server.requests == 1


def test_passing_faults_are_retried(server, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_S", 0.5)
    server.faults = [503, None, "hang up", None, "stall", None, 429, "drip"]
    assert read(server.url, [300]) == [300]
    assert server.faults == []


@pytest.mark.parametrize(("fault", "cause"), [(500, "HTTP 500"), ("stall", "timed out"), ("drip", "timed out")])
def test_a_lasting_fault_ends_in_an_error_and_the_video_recovers(fault, cause, server, monkeypatch):
    with Video(server.url) as video:
        server.faults = [fault] * 4
        with monkeypatch.context() as patch, pytest.raises(VideoError, match=f"failed 4 times.*{cause}"):
            patch.setattr(remote, "TIMEOUT_S", 0.15 if fault != 500 else 10)
            video.read([200])
        assert frame_numbers(video.read([200])) == [200]


def test_a_missing_file_is_not_retried(server):
    server.faults = [404]
    with pytest.raises(VideoError, match="HTTP 404"):
        Video(server.url)
    assert server.requests == 1


def test_a_password_is_sent_but_never_shown(server):
    server.login = b"me:s3cr@t"
    assert read(server.url.replace("//", "//me:s3cr%40t@"), [7]) == [7]
    with pytest.raises(VideoError, match="HTTP 401") as caught:
        Video(server.url.replace("//", "//me:wr0ng@"))
    assert "wr0ng" not in str(caught.value)


def test_a_file_that_changes_on_the_server_is_an_error(server):
    before = identity(server.url)
    with Video(server.url) as video:
        server.content = server.content[::-1]
        with pytest.raises(VideoError, match="changed"):
            video.read([200])
    assert identity(server.url) != before


def test_an_unknown_scheme_is_refused():
    with pytest.raises(VideoError, match="fsspec"):
        Video("nonesuch://bucket/a.mp4")


@pytest.fixture(scope="module")
def s3_endpoint():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def use_endpoint(endpoint, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    settings = {
        "key": "test",
        "secret": "test",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", settings)
    return fsspec.filesystem("s3")


def test_object_storage_is_read_by_ranges(s3_endpoint, content, monkeypatch):
    s3 = use_endpoint(s3_endpoint, monkeypatch)
    s3.mkdir("videos")
    s3.pipe("videos/a.mp4", content)
    fetched, fetch = [], remote.FsspecFile._fetch
    monkeypatch.setattr(remote.FsspecFile, "_fetch", lambda *call: fetched.append(call[2] - call[1]) or fetch(*call))
    with Video("s3://videos/a.mp4") as video:
        assert frame_numbers(video.read([300, 2])) == [300, 2]
        assert 0 < sum(fetched) < len(content) / 2
        s3.pipe("videos/a.mp4", content[::-1])
        with pytest.raises(VideoError, match="changed"):
            video.read([150])
    with pytest.raises(VideoError, match=r"s3://videos/b\.mp4: there is no such file"):
        Video("s3://videos/b.mp4")


def test_object_storage_that_never_answers_times_out(monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_endpoint(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        with pytest.raises(VideoError, match="failed 4 times"):
            Video("s3://videos/a.mp4")
