import socket

import pytest

import streamflow as sf
from streamflow.errors import VideoError
from streamflow.video import Video, identity
from streamflow.video.io.remote import file, origin
from tests.conftest import need_module
from tests.footage import frame_numbers, make_video
from tests.video.http_server import serving
from tests.video.kinds import PADDED


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("remote") / "a.mp4"
    return make_video(path, 400, options=PADDED).read_bytes()


@pytest.fixture(autouse=True)
def small_blocks_and_short_waits(monkeypatch):
    monkeypatch.setattr(file, "BLOCK_BYTES", 2**13)
    monkeypatch.setattr(origin, "RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server(content):
    with serving(content) as server:
        yield server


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
    monkeypatch.setattr(origin, "TIMEOUT_S", 0.5)
    server.faults = [503, None, "hang up", None, "stall", None, 429, "drip"]
    assert read(server.url, [300]) == [300]
    assert server.faults == []


@pytest.mark.parametrize(("fault", "cause"), [(500, "HTTP 500"), ("stall", "timed out"), ("drip", "timed out")])
def test_a_lasting_fault_ends_in_an_error_and_the_video_recovers(fault, cause, server, monkeypatch):
    with Video(server.url) as video:
        server.faults = [fault] * 4
        with monkeypatch.context() as patch, pytest.raises(VideoError, match=f"failed 4 times.*{cause}"):
            patch.setattr(origin, "TIMEOUT_S", 0.15 if fault != 500 else 10)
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


@pytest.mark.parametrize("source", [sf.clips, lambda videos, frames: sf.streams(videos, 1, frames)])
def test_a_pipeline_gets_every_frame_past_passing_faults(source, server):
    server.faults = [503, "slow", "hang up", None, None] * 3
    clips = list(source([server.url], 50) | sf.decode(workers=1))
    assert [number for clip in clips for number in frame_numbers(clip.frames)] == list(range(400))
    assert server.faults == []


def test_a_pipeline_names_or_skips_a_url_that_keeps_failing(server):
    server.faults = [500] * 100
    source = sf.clips([server.url], 2, sampling="random")
    with pytest.raises(VideoError, match="failed 4 times: HTTP 500"):
        list(source | sf.decode())
    skipping = source | sf.decode(on_error="skip")
    assert [clip.valid.any() for clip in skipping] == [False]
    assert "HTTP 500" in skipping.stats().skipped[server.url]


# The tests against a real S3 server are in tests/scale.
def test_object_storage_that_never_answers_times_out(monkeypatch):
    need_module("s3fs")
    monkeypatch.setattr(origin, "TIMEOUT_S", 0.2)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = {"key": "a", "secret": "b", "endpoint_url": endpoint, "client_kwargs": {"region_name": "eu-west-1"}}
        monkeypatch.setitem(need_module("fsspec").config.conf, "s3", settings)
        with pytest.raises(VideoError, match="failed 4 times"):
            Video("s3://videos/a.mp4")
