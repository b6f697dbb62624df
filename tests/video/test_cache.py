import errno
import fcntl
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from subprocess import PIPE, STDOUT

import numpy as np
import psutil
import pytest

from streamflow.errors import UsageError
from streamflow.video.cache import budget as cache_budget
from streamflow.video.cache import frames as cache_module
from streamflow.video.cache.frames import MOST_OPEN_FILES, FrameCache

SHAPE = (31, 33, 3)
FRAME_BYTES = 31 * 33 * 3
PLENTY = 10**9


def frame(video, number):
    return np.random.default_rng([video, number]).integers(0, 256, SHAPE, np.uint8)


def visit(cache, video, count=10, **options):
    """Read a video as the decode stage does, and return how many frames hit."""
    entry, hits = cache.entry(f"video {video}", count, SHAPE, **options), 0
    for number in range(count):
        if (found := entry.get(number)) is None:
            entry.put(number, frame(video, number))
        else:
            assert np.array_equal(found, frame(video, number))
            hits += 1
    return hits


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def age(folder, seconds):
    for file in folder.rglob("*"):
        os.utime(file, (time.time() - seconds,) * 2)


@contextmanager
def job(code, *arguments):
    """Run `code` in a process that ends with the block, or by itself after a minute, and holds none of our pipes."""
    prelude = "import os, signal, sys\nsignal.alarm(60)\nfrom tests.video.test_cache import *\n"
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    with subprocess.Popen(command, cwd=root, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_frame_comes_back_exactly_and_read_only_in_any_copy_of_the_cache(tmp_path):
    cache = FrameCache(tmp_path / "new" / "folder", PLENTY)
    entry = cache.entry("a", 2000, SHAPE)
    assert entry.get(1500) is None and entry.has_room()
    assert entry.put(1500, frame(0, 0)[::-1]) and entry.put(np.int64(3), frame(0, 3))
    other = pickle.loads(pickle.dumps(cache)).entry("a", 2000, SHAPE)
    assert other.missing([1500, 4, 3, 2000]) == [4, 2000]
    for _ in range(100):  # long enough to be mapped
        found = other.get(1500)
        assert np.array_equal(found, frame(0, 0)[::-1]) and not found.flags.writeable
    entry.put(4, frame(0, 4))
    assert other.missing([4]) == [] and np.array_equal(other.get(4), frame(0, 4))


def test_another_key_count_or_shape_never_hits(tmp_path):
    cache = FrameCache(tmp_path, PLENTY)
    for path in ("", "a.mp4"):
        for other in (("b", 10, SHAPE), ("a", 11, SHAPE), ("a", 10, (33, 31, 3))):
            cache.entry("a", 10, SHAPE, path=path).put(0, frame(0, 0))
            assert cache.entry(*other, path=path).get(0) is None


def overwrite(file, offset, data):
    with open(file, "r+b") as opened:
        opened.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        opened.write(data)


DAMAGE = {
    "pixels": lambda file: overwrite(file, -500, b"damage"),
    "header": lambda file: overwrite(file, 0, b"damage"),
    "table": lambda file: overwrite(file, 16, b"\xff" * 64),
    "rows swapped": lambda file: overwrite(file, 16, file.read_bytes()[32:48]),
    "cut in the frames": lambda file: os.truncate(file, 9000),
    "cut in the table": lambda file: os.truncate(file, 40),
    "emptied": lambda file: os.truncate(file, 0),
    "deleted": lambda file: file.unlink(),
    "folder deleted": lambda file: shutil.rmtree(file.parents[2]),
    "ledger": lambda file: overwrite(file.parents[1] / "ledger", 0, b"damage"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("mapped", [False, True])
def test_damage_costs_a_decode_and_is_mended_even_in_a_full_cache(tmp_path, damage, mapped):
    folder, budget = tmp_path / "cache", 11 * FRAME_BYTES
    cache = FrameCache(folder, budget)
    for _ in range(8):
        visit(cache, 0)
    assert not cache.entry("another", 10, SHAPE).put(0, frame(1, 0))
    if not mapped:
        cache.close()
    DAMAGE[damage](next(folder.rglob("*.frames")))
    visit(cache, 0)
    cache = cache if mapped else FrameCache(folder, budget)
    visit(cache, 0)
    assert visit(cache, 0) == 10
    assert bytes_in(folder) <= budget


def test_a_frame_in_hand_outlives_its_file_and_its_cache(tmp_path):
    cache = FrameCache(tmp_path / "cache", PLENTY)
    for _ in range(8):
        visit(cache, 0)
    held = cache.entry("video 0", 10, SHAPE).get(5)
    cache.close()
    shutil.rmtree(tmp_path / "cache")
    assert np.array_equal(held, frame(0, 5))


@pytest.mark.slow
@pytest.mark.parametrize("writes", [3, 4, 5, 7])
def test_a_kill_in_mid_write_leaves_no_wrong_frame_and_no_lock(tmp_path, writes):
    code = """
left, pwrite = int(sys.argv[2]), os.pwrite
def dying(descriptor, data, offset):
    global left
    if not (left := left - 1):
        pwrite(descriptor, data[: len(data) * 3 // 4], offset)
        os.kill(os.getpid(), signal.SIGKILL)
    return pwrite(descriptor, data, offset)
os.pwrite = dying
visit(FrameCache(sys.argv[1], PLENTY), 0)
"""
    with job(code, tmp_path, writes) as process:
        assert process.wait() == -signal.SIGKILL
    cache = FrameCache(tmp_path, PLENTY)
    assert visit(cache, 0) <= 1
    assert visit(cache, 0) == 10


def test_a_full_disk_is_reported_once_and_costs_none_of_the_budget(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache_module, "RETRY_S", 0)
    cache, pwrite = FrameCache(tmp_path, 11 * FRAME_BYTES), os.pwrite

    def full(descriptor, data, offset):
        if len(data) > 1000:
            return pwrite(descriptor, data[:-500], offset)
        if len(data) == 500:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        assert [visit(cache, 0) for _ in range(3)] == [0, 0, 0]
    assert caplog.text.count("No space left") == 1
    assert [visit(cache, 0) for _ in range(2)] == [0, 10]


def test_a_suspended_job_that_holds_the_lock_stops_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_budget, "LOCK_TIMEOUT_S", 0.01)
    cache = FrameCache(tmp_path, PLENTY)
    visit(cache, 0)
    with open(next(tmp_path.rglob("ledger"))) as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert [visit(cache, video) for video in (1, 1, 0)] == [0, 0, 10]


@pytest.mark.slow
def test_the_budget_holds_across_processes_and_threads(tmp_path):
    budget = 300 * FRAME_BYTES
    code = f"""
cache = FrameCache(sys.argv[1], {budget})
print("ready", flush=True)
sys.stdin.read()
with ThreadPoolExecutor(3) as pool:
    list(pool.map(lambda video: visit(cache, video), np.random.default_rng(int(sys.argv[2])).integers(0, 60, 120)))
"""
    with ExitStack() as stack:
        jobs = [stack.enter_context(job(code, tmp_path, seed)) for seed in range(3)]
        assert [each.stdout.readline() for each in jobs] == ["ready\n"] * 3
        for each in jobs:
            each.stdin.close()
        assert [(each.stdout.read(), each.wait()) for each in jobs] == [("", 0)] * 3
    assert budget - 2 * FRAME_BYTES < bytes_in(tmp_path) <= budget


def test_threads_read_right_frames_while_files_are_opened_and_closed(tmp_path):
    cache = FrameCache(tmp_path, PLENTY)
    videos = np.random.default_rng(0).integers(0, 2 * MOST_OPEN_FILES, 800)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda video: visit(cache, video, 2), videos)) > 1200


def test_a_dataset_larger_than_the_budget_gains_in_proportion_in_every_epoch_and_job(tmp_path):
    order = np.random.default_rng(0)
    hits = []
    for _ in range(2):
        cache = FrameCache(tmp_path, 102 * FRAME_BYTES)
        hits += [sum(visit(cache, video) for video in order.permutation(40)) for _ in range(2)]
        age(tmp_path, 600)
    assert hits == [0, 101, 101, 101]


def test_frames_of_old_settings_give_way_but_not_while_another_job_uses_them(tmp_path):
    budget = 21 * FRAME_BYTES
    second = FrameCache(tmp_path, budget)
    time.sleep(0.05)  # files are stamped by a coarse clock
    first = FrameCache(tmp_path, budget)
    for video in (0, 1):
        visit(first, video, settings="224")
    assert [visit(second, 0, settings="256") for _ in range(2)] == [0, 0]

    age(tmp_path, 5)
    later = FrameCache(tmp_path, budget)
    assert [visit(later, 0, settings="256") for _ in range(2)] == [0, 10]
    assert len(list(tmp_path.rglob("*.frames"))) == 2  # only as many went as had to


def test_frames_of_a_changed_file_are_replaced_at_once(tmp_path):
    cache = FrameCache(tmp_path, 11 * FRAME_BYTES)
    assert [visit(cache, version, path="a.mp4") for version in (0, 0, 1, 1)] == [0, 10, 0, 10]


def test_frames_unused_for_a_day_give_way_unless_this_job_has_used_them(tmp_path):
    for video in (0, 1):
        visit(FrameCache(tmp_path, PLENTY), video)
    age(tmp_path, cache_budget.IDLE_S + 60)
    cache = FrameCache(tmp_path, 21 * FRAME_BYTES)
    assert [visit(cache, video) for video in (0, 2, 3, 0, 2, 3, 1)] == [10, 0, 0, 10, 10, 0, 0]


def test_few_files_are_open_however_many_videos_and_none_after_close(tmp_path):
    def held():
        return [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    cache = FrameCache(tmp_path, PLENTY)
    for video in range(3 * MOST_OPEN_FILES):
        entry = cache.entry(str(video), 1, SHAPE)
        entry.put(0, frame(0, 0))
        assert all(entry.get(0) is not None for _ in range(60))
    assert 0 < len(held()) <= 2 * MOST_OPEN_FILES
    cache.close()
    assert held() == []


def test_what_cannot_work_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="can't be used as a cache folder"):
        FrameCache(tmp_path / "file", PLENTY)
    for max_bytes in (0, -1, "1 GB", None, float("nan")):
        with pytest.raises(UsageError, match="max_bytes"):
            FrameCache(tmp_path, max_bytes)
    with pytest.raises(ValueError, match="is not one of"):
        FrameCache(tmp_path, PLENTY).entry("a", 1, SHAPE).put(0, frame(0, 0).transpose(1, 0, 2))
