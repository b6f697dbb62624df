"""Videos in a real S3-compatible server, SeaweedFS, and on a slow, failing HTTP server."""

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

import streamflow as sf
from streamflow.video.io.inputs import identity
from streamflow.video.io.remote import buckets, file, retries
from tests.conftest import need_module, need_program
from tests.footage import frame_numbers, make_video
from tests.forks.children import in_child
from tests.soak.pipelines import rows_of
from tests.video.http_server import serving
from tests.video.kinds import PADDED

need_module("s3fs")
need_program("weed")
fsspec = need_module("fsspec")
PORT = urlsplit(os.environ["AWS_ENDPOINT_URL"]).port


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "reader", "credentials": [{"accessKey": "reader", "secretKey": "s3cret"}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = "-ip=127.0.0.1 -master.telemetry=false -master.peers=none -volume.max=20 -volume.minFreeSpace=0"
    s3_options = f"-s3 -s3.port={PORT} -s3.config=users.json -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    with subprocess.Popen(["weed", "server", "-dir=.", *options.split(), *s3_options.split()], cwd=folder) as process:
        try:
            request.getfixturevalue("cluster")  # both take seconds to start
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def bucket(server, videos):
    while server.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
            break
        time.sleep(0.05)
    s3 = fsspec.filesystem("s3")
    s3.mkdir("videos")
    for path in videos.iterdir():
        s3.pipe(f"videos/{path.name}", path.read_bytes())
    return s3


def read(source, **options):
    with source | sf.decode(**options) | sf.resize(48, 64) | sf.batch(2) as pipeline:
        return [rows_of(batch) for batch in pipeline]


def test_an_object_is_read_by_ranges_and_a_change_is_noticed(bucket, tmp_path, monkeypatch):
    content = make_video(tmp_path / "long.mp4", 400, options=PADDED).read_bytes()
    bucket.pipe("videos/long.mp4", content)
    fetched, fetch = [], buckets.FsspecOrigin.fetch
    monkeypatch.setattr(file, "BLOCK_BYTES", 2**13)
    monkeypatch.setattr(buckets.FsspecOrigin, "fetch", lambda *call: fetched.append(call[2] - call[1]) or fetch(*call))
    with sf.Video("s3://videos/long.mp4") as video:
        assert frame_numbers(video.read([300, 2])) == [300, 2]
        assert 0 < sum(fetched) < len(content) / 2
        bucket.pipe("videos/long.mp4", content[::-1])
        with pytest.raises(sf.VideoError, match="changed"):
            video.read([150])


@pytest.mark.parametrize("executor", ["thread", "process", "ray"])
def test_a_pipeline_gives_the_same_batches_from_a_bucket(executor, bucket, videos):
    files = sorted(videos.iterdir())
    urls = [f"s3://videos/{path.name}" for path in files]
    assert read(sf.streams(urls, 2, 4), executor=executor) == read(sf.streams(files, 2, 4))


def test_a_forked_child_reads_from_the_bucket_and_refuses_ray(bucket, cluster):
    with sf.Video("s3://videos/2.mp4") as video:
        source = sf.clips(["s3://videos/2.mp4"], 4, sampling="random", clips_per_video=2)
        right = read(source, executor="ray")
        assert in_child(lambda: (frame_numbers(video.read([60])), read(source))) == ([260], right)
        with pytest.raises(sf.UsageError, match="forked from one that had joined a Ray cluster"):
            in_child(lambda: read(source, executor="ray"))
        assert read(source, executor="ray") == read(source) == right


def test_a_listing_gives_the_identities_that_opening_does(bucket):
    assert buckets.identities_in("s3://videos/")["s3://videos/2.mp4"] == identity("s3://videos/2.mp4")


def test_a_missing_object_and_a_wrong_key_are_named(bucket, monkeypatch):
    with pytest.raises(sf.VideoError, match=r"s3://videos/none\.mp4: there is no such file"):
        read(sf.clips(["s3://videos/none.mp4"], sampling="random"), executor="ray")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "reader", "secret": "wr0ng"})
    with pytest.raises(sf.VideoError, match=r"s3://videos/0\.mp4: it can't be read: Forbidden"):
        sf.Video("s3://videos/0.mp4")


def test_ray_workers_get_past_a_slow_failing_http_server(cluster, videos):
    path = videos / "2.mp4"
    with serving(path.read_bytes()) as http:
        http.faults = [503, "slow", "hang up", "slow", None, 500, "slow"]
        url, sampling = http.url.replace("a b.mp4", path.name), {"sampling": "random", "clips_per_video": 6}
        assert read(sf.clips([url], 4, **sampling), executor="ray") == read(sf.clips(path, 4, **sampling))
        assert len(http.faults) < 5


def test_a_server_that_dies_in_mid_epoch_ends_it_with_an_error(server, bucket, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setattr(retries, "TIMEOUT_S", 0.3)
    pipeline = sf.clips(["s3://videos/0.mp4"] * 200, 2, sampling="random") | sf.decode()
    with pytest.raises(sf.VideoError, match=r"s3://videos/0\.mp4: reading failed 4 times"):
        for _ in pipeline.configure(max_bytes=1):  # or the clips would all share the bytes that were fetched ahead
            server.kill()
