import logging
import socket
import ssl
import subprocess
import time
from email.utils import formatdate
from fractions import Fraction

import av
import numpy as np
import pytest

import streamflow as sf
from streamflow.errors import VideoError
from streamflow.video.io.inputs import identity, open_storage
from streamflow.video.io.remote import file, retries
from streamflow.video.io.remote.session import RemoteSession
from streamflow.video.io.remote.urls import unsigned
from streamflow.video.video import Video
from tests.conftest import need_module, need_program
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
    monkeypatch.setattr(retries, "RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def server(content):
    with serving(content) as server:
        yield server


def read(url, indices):
    with Video(url) as video:
        return frame_numbers(video.read(indices))


@pytest.mark.slow
def test_an_mp4_is_read_by_ranges_and_never_whole(server):
    assert read(server.url, [300, 301]) == [300, 301]
    assert server.sent < len(server.content) / 2
    server.sent = 0
    assert read(server.url, [100]) == [100]
    assert server.sent < len(server.content) / 6


def test_reading_every_frame_just_after_indexing_fetches_the_file_once(server):
    with Video(server.url) as video:
        server.sent, before = 0, server.requests
        assert frame_numbers(video.read(range(400))) == list(range(400))
    assert server.sent <= len(server.content)
    assert server.requests - before <= 8


def test_spans_are_joined_where_the_gap_is_small_or_shorter_than_what_follows():
    spans = [(300_000, 50_000), (0, 10), (5000, 10), (100_000, 10), (200_000, 60_000), (990_000, 50_000)]
    assert file.join_spans(spans, 10**6) == [(0, 5010), (100_000, 10), (200_000, 150_000), (990_000, 10_000)]


def test_other_containers_work_too(server, file_of_kind):
    for name in ("h264.ts", "vp9.webm", "mpeg4.avi"):
        server.content = file_of_kind(name).read_bytes()
        assert read(server.url, [38, 2]) == [38, 2]


def test_a_server_without_ranges_is_read_once(server):
    server.ranges = False
    assert read(server.url, [300, 5]) == [300, 5]
    assert server.requests == 1


def test_passing_faults_are_retried(server, monkeypatch):
    monkeypatch.setattr(retries, "TIMEOUT_S", 0.5)
    server.faults = [503, None, "hang up", None, "stall", None, 429, "drip"]
    assert read(server.url, [300]) == [300]
    assert server.faults == []


@pytest.mark.parametrize(("fault", "cause"), [(500, "HTTP 500"), ("stall", "timed out"), ("drip", "timed out")])
def test_a_lasting_fault_ends_in_an_error_and_the_video_recovers(fault, cause, server, monkeypatch):
    read(server.url, [0])  # a reader that has indexed the file would still hold the frame's bytes
    with Video(server.url) as video:
        server.faults = [fault] * 4
        with monkeypatch.context() as patch, pytest.raises(VideoError, match=f"failed 4 times.*{cause}"):
            patch.setattr(retries, "TIMEOUT_S", 0.15 if fault != 500 else 10)
            video.read([200])
        assert frame_numbers(video.read([200])) == [200]


def test_one_connection_serves_many_requests_and_outlives_an_error(server):
    read(server.url, [0])
    server.faults, before = [None, 503], len(server.connections)
    with Video(server.url) as video:
        for number in (390, 10, 200):
            video.read([number])
    assert server.requests > 5
    assert len(server.connections) == before


def test_a_connection_that_the_server_has_closed_is_replaced(server):
    with Video(server.url) as video:
        server.hang_up()
        assert frame_numbers(video.read([200])) == [200]


@pytest.mark.parametrize("fault", ["short", "aligned"])
def test_a_server_may_send_another_part_than_was_asked_for(fault, server, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_WAITS_S", ())
    server.usual_fault = fault
    assert read(server.url, [300, 7]) == [300, 7]


@pytest.mark.parametrize(("times", "requests"), [(1, 3), (9, 2)])
def test_a_server_may_send_the_whole_file_for_a_range(times, requests, server):
    storage = open_storage(server.url)
    server.faults, server.requests = ["whole"] * times, 0
    assert (
        storage.read(50_000, 9) + storage.read(90_000, 9) == server.content[50_000:][:9] + server.content[90_000:][:9]
    )
    assert server.requests == requests
    storage.close()


def test_a_whole_file_of_another_version_is_not_taken_for_a_range(server):
    with Video(server.url) as video:
        server.content, server.ranges = server.content[::-1], False
        with pytest.raises(VideoError, match="changed"):
            video.read([200])


@pytest.mark.parametrize("wait", ["7", "date", "soon"])
def test_retry_after_is_honoured(wait, server, monkeypatch):
    waits = []
    monkeypatch.setattr(RemoteSession, "pause", lambda _, seconds: waits.append(seconds))
    server.faults = [(429, {"Retry-After": formatdate(time.time() + 7, usegmt=True) if wait == "date" else wait})]
    assert read(server.url, [5]) == [5]
    assert max(waits) == 0 if wait == "soon" else 3 < max(waits) <= 7


def test_a_server_that_asks_for_a_long_wait_is_given_up_at_once(server):
    server.faults = [(503, {"Retry-After": 3600})]
    with pytest.raises(VideoError, match=r"HTTP 503.*wait of 3600 s"):
        Video(server.url)
    assert server.requests == 1


def test_a_redirect_is_followed_and_takes_no_password_to_another_server(server, content):
    with serving(b"") as front:
        front.login, front.usual_fault = b"me:pw", (302, {"Location": server.url})
        assert read(front.url.replace("//", "//me:pw@"), [9]) == [9]
        assert not any("Authorization" in headers for _, headers in server.seen)
        front.login = None
        for location, cause in [(front.url, "more than 10 times"), ("file:///a.mp4", "not HTTP")]:
            front.usual_fault = 307, {"Location": location}
            with pytest.raises(VideoError, match=cause):
                Video(front.url)


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", f"http://me:pw@127.0.0.1:{server.server_port}")
    with serving(b"") as behind, RemoteSession().using():
        assert read(behind.url, [9]) == [9]
    path, headers = server.seen[0]
    assert (path, headers["Proxy-Authorization"]) == (behind.url.replace(" ", "%20"), "Basic bWU6cHc=")
    assert behind.requests == 0


def test_https_needs_a_trusted_certificate(content, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = (
        "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    command = [need_program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serving(content, tls) as server:
        with RemoteSession().using(), pytest.raises(VideoError, match="not trusted"):
            Video(server.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with RemoteSession().using():
            assert read(server.url, [300]) == [300]


@pytest.mark.parametrize("url", ["http://me:s3cret@127.0.0.1:port/a.mp4", "http://me:s3cret@[/a.mp4", "http:///a.mp4"])
def test_a_malformed_url_is_named_without_its_password(url):
    with pytest.raises(VideoError, match="not a valid URL") as caught:
        Video(url)
    assert "s3cret" not in str(caught.value)


def test_no_secret_reaches_the_log(server, caplog):
    with caplog.at_level(logging.DEBUG):
        read(server.url.replace("//", "//me:s3cret@") + "?X-Amz-Signature=s3cret", [0])
    assert ".mp4?***" in caplog.text
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("a?X-Amz-Algorithm=A&X-Amz-Credential=c&X-Amz-Date=1&X-Amz-Expires=9&X-Amz-Signature=f", "a"),
        ("a?versionId=3&X-Amz-Security-Token=t&X-Amz-SignedHeaders=host&X-Amz-Signature=f", "a?versionId=3"),
        ("a?AWSAccessKeyId=k&Expires=1&Signature=f", "a"),
        ("a?X-Goog-Date=1&X-Goog-Signature=f&generation=5", "a?generation=5"),
        ("a?sv=2022&sr=b&sp=r&st=1&se=2&skoid=o&spr=https&sig=f&snapshot=1", "a?snapshot=1"),
        ("a?Policy=p&Signature=f&Key-Pair-Id=k", "a"),
        ("a?key=one&date=2020&signature=f", "a?key=one&date=2020"),
        ("a.mp4?alt=media&token=t", "a.mp4?alt=media"),
        ("download?token=t", "download?token=t"),
        ("a?st=1&expires=2", "a?st=1&expires=2"),
        ("a?", "a?"),
    ],
)
def test_only_a_signature_is_left_out_of_a_url(given, kept):
    assert unsigned(f"https://host/{given}") == f"https://host/{kept}"


def test_a_file_with_no_version_is_told_apart_by_its_first_bytes(server):
    server.tags = False
    before = identity(server.url)
    assert read(server.url, [300]) == [300]
    server.content = b"x" + server.content[1:]
    assert identity(server.url) != before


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
    monkeypatch.setattr(retries, "TIMEOUT_S", 0.2)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = {"key": "a", "secret": "b", "endpoint_url": endpoint, "client_kwargs": {"region_name": "eu-west-1"}}
        monkeypatch.setitem(need_module("fsspec").config.conf, "s3", settings)
        with pytest.raises(VideoError, match="failed 4 times"):
            Video("s3://videos/a.mp4")


def test_a_spliced_file_gives_the_pixels_of_the_local_one(server, tmp_path):
    """From its fifth keyframe on, the stream has other parameter sets, which only that keyframe carries."""
    plain = {**PADDED, "bf": "0"}
    first = make_video(tmp_path / "first.mp4", 48, options=plain)
    second = make_video(tmp_path / "second.mp4", 48, start=48, options=plain | {"coder": "cavlc"})
    with av.open(tmp_path / "spliced.mp4", "w") as spliced, av.open(first) as one, av.open(second) as two:
        stream = spliced.add_stream_from_template(one.streams.video[0])
        packets = [bytes(packet) for part in (one, two) for packet in part.demux() if packet.size]
        packets[48] = _parameter_sets(two.streams.video[0].codec_context.extradata) + packets[48]
        for number, data in enumerate(packets):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), number % 12 == 0
            packet.pts = packet.dts = number
            spliced.mux(packet)
    server.content = (tmp_path / "spliced.mp4").read_bytes()
    with Video(server.url) as remote, Video(tmp_path / "spliced.mp4") as local:
        frames = remote.read([90])
        assert frame_numbers(frames) == [90]
        assert np.array_equal(frames, local.read([90]))


def _parameter_sets(extradata):
    sps_end = 8 + int.from_bytes(extradata[6:8])
    pps_size = int.from_bytes(extradata[sps_end + 1 : sps_end + 3])
    return b"".join(
        len(unit).to_bytes(4) + unit for unit in (extradata[8:sps_end], extradata[sps_end + 3 :][:pps_size])
    )
