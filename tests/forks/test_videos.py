import gc
import gzip
import io
import os
import random
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

import streamflow as sf
from streamflow.video.io.remote import file
from tests.footage import frame_numbers, make_video
from tests.forks.children import LIMIT_S, Child, in_child, needs_fork
from tests.video.http_server import serving

pytestmark = needs_fork


def reads_rightly(video, seed):
    numbers = random.Random(seed).choices(range(len(video)), k=60)
    return [frame_numbers(video.read([number]))[0] for number in numbers] == numbers


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["path", "threads", "demuxed", "file object", "bytes", "BytesIO", "URL", "no ranges"])
def test_parent_and_children_read_one_video_at_once(kind, videos, tmp_path, monkeypatch):
    monkeypatch.setattr(file, "BLOCK_BYTES", 256)
    monkeypatch.setattr(file, "_KEPT_BYTES", 0)
    monkeypatch.setenv("no_proxy", "*")
    source = videos[0]
    with ExitStack() as stack:
        if kind in ("URL", "no ranges"):
            server = stack.enter_context(serving(source.read_bytes()))
            source, server.ranges = server.url, kind == "URL"
        elif kind == "demuxed":
            source = make_video(tmp_path / "a.ts", 48)
        elif kind == "file object":
            source = stack.enter_context(source.open("rb"))
        elif kind in ("bytes", "BytesIO"):
            source = source.read_bytes() if kind == "bytes" else io.BytesIO(source.read_bytes())
        video = stack.enter_context(sf.Video(source, threads=2 if kind in ("threads", "demuxed") else 1))
        video.read([3])
        children = [Child(reads_rightly, video, seed) for seed in (1, 2)]
        assert reads_rightly(video, 0)
        assert [child.result() for child in children] == [True, True]
        in_child(video.close)
        assert frame_numbers(video.read([4, 30])) == [4, 30]


def test_a_child_refuses_a_file_object_whose_position_it_might_share(videos, tmp_path):
    (packed := tmp_path / "a.mp4.gz").write_bytes(gzip.compress(videos[0].read_bytes()))
    with gzip.open(packed) as unpacked, sf.Video(unpacked) as video:
        with pytest.raises(sf.UsageError, match="before this process was forked"):
            in_child(video.read, [30])
        assert frame_numbers(video.read([30])) == [30]


def test_a_fork_while_another_thread_is_reading(videos):
    done = threading.Event()

    def read_on():
        while not done.is_set():
            video.read([0, 47])

    with sf.Video(videos[0], threads=2) as video:
        thread = threading.Thread(target=read_on)
        thread.start()
        try:
            results = [in_child(lambda: frame_numbers(video.read([20, 5]))) for _ in range(4)]
        finally:
            done.set()
            thread.join()
    assert results == [[20, 5]] * 4


@pytest.mark.filterwarnings("ignore::streamflow.errors.VideoWarning")
def test_a_child_can_collect_what_a_failed_read_left_behind(tmp_path):
    path = make_video(tmp_path / "a.ts", 300)
    gc.disable()
    try:
        with (sf.streams(path, 1, 4) | sf.decode(workers=2, on_error="skip")).configure(max_bytes=100_000) as loader:
            for step, _ in enumerate(loader):
                if step == 3:
                    os.truncate(path, 9000)
        assert loader.stats().skipped
        del loader
        in_child(gc.collect)
    finally:
        gc.enable()


_EXITS_NORMALLY = """
import os, signal, sys, streamflow as sf
video = sf.Video(sys.argv[1], threads=2)
video.read([0])
pipeline = sf.clips([sys.argv[1]] * 9, 4) | sf.decode(workers=2, executor="process") | sf.resize(8, 8) | sf.batch(2)
batches = iter(pipeline)
next(batches)
if not os.fork():
    signal.alarm(int(sys.argv[2]))
    sys.exit()
print(os.wait()[1], 1 + sum(1 for _ in batches), len(video.read([30])))
"""


@pytest.mark.slow
def test_a_child_that_exits_the_ordinary_way_takes_nothing_of_its_parent_along(videos):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", _EXITS_NORMALLY, videos[0], str(LIMIT_S)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=2 * LIMIT_S)
    assert (result.stdout, result.stderr) == ("0 54 1\n", "")
