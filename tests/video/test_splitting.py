"""One read on several threads."""

import multiprocessing
import random
import threading

import numpy as np
import pytest

import streamflow as sf
from streamflow.video.decode import splitting
from streamflow.video.decode.file_decoder import FileDecoder
from streamflow.video.decode.reader import Reader
from streamflow.video.index.store import load_index
from tests.footage import frame_numbers, make_video
from tests.native.reading import read

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(autouse=True)
def threads_used(monkeypatch):
    """On four cores, with any part worth a thread. Each part's thread is noted."""
    used, plain = [], FileDecoder.read_into
    monkeypatch.setattr(splitting, "LEAST_PIXELS", 1)
    monkeypatch.setattr(splitting, "usable_cores", lambda: 4)
    monkeypatch.setattr(FileDecoder, "read_into", lambda *all: used.append(threading.current_thread()) or plain(*all))
    return used


@pytest.fixture(scope="module")
def ten_runs(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("splitting") / "a.mp4", 120)


@pytest.mark.parametrize("name", ["open_gop.mp4", "hevc.mp4", "av1.mp4", "h264.ts", "mpeg4.avi", "edit_list.mp4"])
def test_a_split_read_gives_the_frames_of_a_plain_one(name, file_of_kind, threads_used):
    chance = random.Random(0)
    with Reader(file_of_kind(name)) as plain, Reader(file_of_kind(name), threads=3) as reader:
        expected = read(plain, range(len(plain.index)))
        for _ in range(10):
            numbers = chance.choices(range(len(expected)), k=chance.choice([2, 6, 40]))
            assert np.array_equal(read(reader, numbers), expected[numbers])
    assert len(threads_used) > 11


def test_the_next_read_goes_on_from_the_last_part(ten_runs):
    with Reader(ten_runs, threads=3) as reader:
        for start in range(0, 120, 40):
            assert frame_numbers(read(reader, range(start, start + 40))) == list(range(start, start + 40))
        assert reader.decoded == 120


def test_long_parts_go_first_and_the_next_read_still_goes_on_from_the_end(ten_runs, monkeypatch):
    monkeypatch.setattr(splitting, "usable_cores", lambda: 2)
    numbers = [0, 12, 24, 36, 48, 60, 72, 84, 96, 117]
    assert splitting.split(load_index(ten_runs), np.array(numbers), "auto")[0][1][-1] == 117
    with Reader(ten_runs, threads="auto") as reader:
        assert frame_numbers(read(reader, numbers)) == numbers
        assert reader.position == 118
        assert frame_numbers(read(reader, [118, 119])) == [118, 119]


def threads_for_a_read(path):
    splitting.readers.busy.add(me := threading.current_thread())
    try:
        return splitting.split(load_index(path), np.arange(120), "auto")[1]
    finally:
        splitting.readers.busy.discard(me)


def test_only_the_cores_that_other_readers_leave_are_taken(ten_runs, monkeypatch):
    for others, threads in [(0, 4), (2, 2), (3, 1), (9, 1)]:
        monkeypatch.setattr(splitting.readers, "busy", set(range(others)))
        assert threads_for_a_read(ten_runs) == threads


def test_a_worker_process_reads_on_one_thread(ten_runs):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(threads_for_a_read, [ten_runs]).get(60) == 1


def test_parts_run_side_by_side_and_the_first_error_is_raised():
    everyone = threading.Barrier(3, timeout=60)

    def fail(thread, part, check_stop):
        everyone.wait()
        if part:
            raise ValueError(part)

    with pytest.raises(ValueError, match="1"):
        splitting.share_out(3, 3, fail, lambda: None, yields=False)


def test_ctrl_c_stops_every_part():
    begun = threading.Event()

    def read_for_ever(thread, part, check_stop):
        if not thread:
            begun.wait(60)
            raise KeyboardInterrupt
        while True:
            begun.set()
            check_stop()

    with pytest.raises(KeyboardInterrupt):
        splitting.share_out(5, 2, read_for_ever, lambda: None, yields=True)


def test_one_slot_of_streams_is_read_in_parts_when_workers_are_spare(ten_runs, threads_used):
    clips = list(sf.streams(ten_runs, 1, 60) | sf.decode(workers=4))
    assert frame_numbers(np.concatenate([clip.frames for clip in clips])) == list(range(120))
    assert len(threads_used) == 10
