"""What Windows lacks is taken away, since the tests run on Linux."""

import os
import threading

import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video

_NOT_ON_WINDOWS = (
    "pread pwrite O_NONBLOCK sysconf sched_getaffinity posix_fallocate memfd_create killpg fork register_at_fork"
)


@pytest.fixture(autouse=True)
def like_windows(monkeypatch):
    for name in _NOT_ON_WINDOWS.split():
        monkeypatch.delattr(os, name, raising=False)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts"])
def test_local_files_are_read_without_the_calls_of_posix(name, tmp_path):
    path = make_video(tmp_path / name, 40)
    with sf.Video(path) as video:
        assert frame_numbers(video.read([30, 2])) == [30, 2]
    with sf.clips(path, 4) | sf.decode(workers=2) | sf.batch(2) as loader:
        assert [n for batch in loader for clip in batch.frames for n in frame_numbers(clip)] == list(range(40))


def test_threads_share_a_file_object_without_pread(tmp_path):
    results = []

    def read(first):
        with sf.Video(file) as video:
            results.append(all(frame_numbers(video.read([n])) == [n] for n in range(first, -1, -1)))

    with make_video(tmp_path / "a.mp4", 40).open("rb") as file:
        threads = [threading.Thread(target=read, args=(first,)) for first in (39, 30)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [True, True]


def test_the_process_executor_says_what_it_needs():
    with pytest.raises(sf.UsageError, match=r'Linux or macOS.*"thread"'):
        list(sf.source([1]) | sf.map(abs, executor="process"))
