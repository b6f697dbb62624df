"""OpenCV has locks of its own, which a fork must not copy while they are held."""

import threading

import pytest

import streamflow as sf
from tests.footage import make_video
from tests.forks.children import in_child, needs_fork

pytestmark = needs_fork


@pytest.mark.slow
def test_a_fork_while_another_thread_opens_files_with_opencv(tmp_path):
    paths, stop = [make_video(tmp_path / f"{n}.mp4", 4) for n in range(20)], threading.Event()

    def count_clips(paths):
        with sf.clips(paths, 2) | sf.decode(backend="opencv", workers=1) as loader:
            return len(list(loader))

    def read_until_stopped():
        while not stop.is_set():
            count_clips(paths)

    count_clips(paths)
    (thread := threading.Thread(target=read_until_stopped)).start()
    try:
        assert [in_child(count_clips, paths[:1]) for _ in range(30)] == [2] * 30
    finally:
        stop.set()
        thread.join(60)
