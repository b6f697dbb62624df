import json
import socket
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import streamflow as sf
from streamflow.video.io.remote import file, retries
from tests.conftest import need_module
from tests.footage import make_video
from tests.video.http_server import serving
from tests.video.kinds import PADDED

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("ahead") / "a.mp4", 400, gop=40, options=PADDED)


@pytest.fixture
def server(path, monkeypatch):
    monkeypatch.setattr(file, "BLOCK_BYTES", 2**11)
    monkeypatch.setenv("no_proxy", "*")
    with serving(path.read_bytes()) as server:
        yield server


def indexed_urls(server, count):
    urls = [f"{server.url}?copy={number}" for number in range(count)]
    for url in urls:
        sf.Video(url).close()
    server.requests = server.sent = 0
    return urls


def read(pipeline):
    with pipeline:
        return [(clip.indices.tolist(), zlib.crc32(clip.frames.tobytes())) for clip in pipeline]


SOURCES = {
    "random": lambda videos: sf.clips(videos, 4, 2, sampling="random", shuffle=True),
    "several of a file": lambda videos: sf.clips(videos, 4, sampling="spaced", clips_per_video=5),
    "sequential": lambda videos: sf.clips(videos, 16),
    "shuffled": lambda videos: sf.clips(videos, 16, step=40, shuffle=True),
    "streams": lambda videos: sf.streams(videos, 2, 16),
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_each_file_is_opened_once_and_each_clip_takes_at_most_one_request(source, server, path):
    clips = read(SOURCES[source](indexed_urls(server, 3)) | sf.decode(workers=2))
    assert clips == read(SOURCES[source]([path] * 3) | sf.decode())
    assert sum(headers["Range"] == "bytes=0-0" for _, headers in server.seen[-server.requests :]) == 3
    assert server.requests <= 3 + len(clips)
    assert server.sent < 3 * len(server.content) * (0.15 if source == "random" else 1.3)


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process", "inline", "futures"])
def test_clips_are_fetched_side_by_side_for_a_single_decoder(executor, server, path):
    urls = indexed_urls(server, 6)
    server.usual_fault = threading.Barrier(len(urls), timeout=20).wait  # answers only when all have asked
    with ThreadPoolExecutor(1) as futures:
        decode = sf.decode(workers=1, executor=futures if executor == "futures" else executor)
        assert read(SOURCES["random"](urls) | decode) == read(SOURCES["random"]([path] * 6) | sf.decode())
    assert server.requests == 2 * len(urls)


def test_local_files_and_other_containers_may_lie_among_the_urls(server, path, tmp_path):
    other = make_video(tmp_path / "a.ts", 100)
    with serving(other.read_bytes()) as second:
        mixed = read(SOURCES["several of a file"]([path, server.url, second.url]) | sf.decode())
    assert mixed == read(SOURCES["several of a file"]([path, path, other]) | sf.decode())


@pytest.mark.slow
def test_what_is_fetched_for_an_idle_consumer_is_bounded_in_bytes(server, path):
    most = len(server.content) // 2
    urls = indexed_urls(server, 4) * 500
    pipeline = sf.clips(urls, 40, sampling="random", group_size=1) | sf.decode(workers=1) | sf.resize(8, 8)
    with pipeline.configure(max_bytes=most, prefetch=1):
        next(clips := iter(pipeline))
        sent = None
        while sent != (sent := server.sent):
            time.sleep(0.3)
        decoded = pipeline.stats()["decode"].items
        assert sent < 4 * most + decoded * len(server.content) / 4
        assert decoded < 20
        assert next(clips).indices.size == 40


def test_a_cache_that_has_the_frames_fetches_nothing(server, tmp_path):
    pipeline = SOURCES["random"](indexed_urls(server, 2)) | sf.decode() | sf.cache(tmp_path)
    read(sf.clips(indexed_urls(server, 2), 100) | sf.decode() | sf.cache(tmp_path))
    server.sent = 0
    read(pipeline)
    assert server.sent == 2


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["thread", "process"])
@pytest.mark.parametrize("source", SOURCES)
def test_a_dead_server_is_tried_four_times_in_all(source, executor, server, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_WAITS_S", (0, 0, 0))
    server.usual_fault = 503
    with pytest.raises(sf.VideoError, match="failed 4 times: HTTP 503"):
        list(SOURCES[source]([server.url]) | sf.decode(workers=2, executor=executor))
    assert server.requests == 4


def test_a_file_that_is_replaced_between_epochs_is_read_anew(server, tmp_path):
    other = make_video(tmp_path / "other.mp4", 50, start=1000)
    pipeline = sf.clips([server.url], 2, sampling="spaced") | sf.decode()
    read(pipeline)
    server.content = other.read_bytes()
    assert read(pipeline) == read(sf.clips(other, 2, sampling="spaced") | sf.decode())


@pytest.mark.filterwarnings("error")  # a thread that doesn't end is warned of
@pytest.mark.parametrize("fault", ["stall", "drip", (503, {"Retry-After": 50})], ids=str)
@pytest.mark.parametrize("source", ["random", "sequential", "paths"])
def test_break_ends_requests_and_retries(source, fault, server, path):
    videos = [path, server.url]
    first = sf.source(videos) if source == "paths" else sf.clips(videos, 400, sampling=source)
    server.faults, server.usual_fault = [None], fault
    for _ in first | sf.decode(workers=2):
        server.wait_for_requests(2)
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("streamflow")]
    assert server.requests == 2


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("scheme", ["https", "s3"])
def test_break_ends_a_handshake_and_a_call_of_fsspec(scheme, path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        if scheme == "s3":
            need_module("s3fs")
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            settings = {"key": "a", "secret": "b", "endpoint_url": f"http://{host}"}
            settings["client_kwargs"] = {"region_name": "eu-west-1"}
            monkeypatch.setitem(need_module("fsspec").config.conf, "s3", settings)
        url = "s3://videos/a.mp4" if scheme == "s3" else f"https://{host}/a.mp4"
        for _ in sf.clips([path, url], 2, sampling="random") | sf.decode():
            connection, _ = silent.accept()
            connection.recv(1)
            break
        connection.close()


@pytest.mark.parametrize("name", ["a.mp4", "without-an-extension"])
def test_a_new_signature_is_the_same_video_for_index_cache_and_state(name, server, tmp_path):
    def signed(number):
        url = server.url.replace("a b.mp4", f"{name}?X-Amz-Date={number}&X-Amz-Signature={number}")
        return sf.clips([url], 50) | sf.decode() | sf.cache(tmp_path)

    whole = read(signed(1))
    next(iter(first := signed(1)))
    state = json.loads(json.dumps(first.state_dict()))
    first.close()
    server.sent, second = 0, signed(2)
    second.load_state_dict(state)
    assert read(second) == whole[1:]
    assert server.sent <= 3  # for opening it


_VERSION_1_STATE = """{"version": 1, "epoch": 3, "position": 0, "ranks": 1,
"stages": {"decode": {"color": "rgb"}, "clips": {
"files": 1, "dataset": "bca36c6bf662d8d75995811c2615f8a0", "frames": 4, "mode": "random", "stride": 1, "fps": null,
"clips_per_video": 2, "when_short": "pad", "step": 4, "keep_tail": true, "shuffle": false, "group_size": null,
"seed": 0}}}"""


def test_a_version_1_state_of_a_signed_url_still_loads(server):
    def signed(name):
        url = server.url.replace("a b.mp4", f"{name}?X-Amz-Date=1&X-Amz-Signature=1")
        return sf.clips([url], 4, sampling="random", clips_per_video=2) | sf.decode()

    (pipeline := signed("a")).load_state_dict(json.loads(_VERSION_1_STATE))
    assert pipeline.state_dict()["epoch"] == 3
    with pytest.raises(sf.UsageError, match="another dataset"):
        signed("b").load_state_dict(json.loads(_VERSION_1_STATE))
