"""What a `stateful` object is told, where it runs, and when it is closed."""

import asyncio
import functools
import os
import threading
import time
from pathlib import Path

import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video
from tests.live.watching import read_until, until

pytestmark = pytest.mark.usefixtures("no_leaks")

EXECUTORS = ["thread", "inline", "process"]


class Counter:
    """Counts its items, and says in a file when it is closed."""

    def __init__(self, log, name):
        self.log, self.name, self.count = log, Path(name).name, 0

    def __call__(self, item):
        self.count += 1
        return self.name, self.count, os.getpid()

    def close(self):
        with open(self.log, "a") as log:
            print(self.name, self.count, file=log)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "closed").touch()
    return path


def closed(log):
    return log.read_text().splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("executor", EXECUTORS)
def test_each_video_has_its_own_object_which_is_closed_before_the_epoch_ends(videos, log, executor):
    counting = sf.stateful(functools.partial(Counter, log), workers=2, executor=executor)
    with sf.streams(videos, 2, 4) | sf.decode() | sf.map(lambda clip: clip.valid) | counting as pipeline:
        for _ in range(2):
            results = list(pipeline)
            for name, clips in {"0.mp4": 2, "1.mp4": 3, "2.mp4": 4}.items():
                assert [count for own, count, _ in results if own == name] == list(range(1, clips + 1))
        assert sorted(closed(log)) == sorted(["0.mp4 2", "1.mp4 3", "2.mp4 4"] * 2)
        assert len({process for *_, process in results} - {os.getpid()}) == 2 * (executor == "process")
        assert pipeline.stats()["stateful"].items == 18


def test_an_object_is_closed_before_the_next_video_begins(videos):
    events = []

    class Noting:
        def __init__(self, path):
            events.append(("open", path))
            self.close = lambda: events.append(("close", path))

        def __call__(self, clip):
            return clip

    assert len(list(sf.clips(videos, 4) | sf.decode() | sf.window(2) | sf.stateful(Noting))) == 33
    assert events == [(event, path) for path in videos for event in ("open", "close")]


@pytest.mark.slow
@pytest.mark.parametrize("executor", EXECUTORS)
def test_leaving_the_loop_closes_what_is_open(videos, log, executor):
    cameras = sf.live({"door": videos[2], "yard": videos[2]}, fps=5, loop=True)
    seen = set()
    for name, *_ in cameras | sf.decode() | sf.stateful(functools.partial(Counter, log), executor=executor):
        seen.add(name)
        if len(seen) == 2:
            break
    assert {line.split()[0] for line in closed(log)} == {"door", "yard"}


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("when_full", ["latest", "block"])
async def test_a_removed_camera_is_closed_while_the_others_go_on(tmp_path, log, when_full):
    long = make_video(tmp_path / "long.mp4", 150, size=(32, 32), rate=2)
    cameras = sf.live({"door": long, "yard": long}, when_full=when_full)
    pipeline = cameras | sf.decode() | sf.batch(2, timeout_s=0.01) | sf.stateful(functools.partial(Counter, log))
    async with pipeline.open() as results:
        await read_until(results, lambda result: result[0] == "door")
        cameras.remove("door")
        await read_until(results, lambda result: closed(log))
        assert [line.split()[0] for line in closed(log)] == ["door"]
    assert [line.split()[0] for line in closed(log)] == ["door", "yard"]


def test_only_a_factory_that_requires_an_argument_gets_the_name(videos):
    def told(factory):
        return next(iter(sf.live({"door": videos[0]}) | sf.decode() | sf.stateful(factory)))

    def two(first, second):
        return lambda clip: (first, second)

    assert told(lambda threshold=0.5: lambda clip: threshold) == 0.5
    assert told(lambda *more, **named: lambda clip: (more, named)) == ((), {})
    assert told(lambda name, threshold=0.5: lambda clip: (name, threshold)) == ("door", 0.5)
    assert told(functools.partial(two, first=1)) == (1, "door")
    with pytest.raises(sf.UsageError, match="may require one argument"):
        told(two)


class Unclosable:
    def __call__(self, item):
        return item

    def close(self):
        raise OSError("the disk is full")


def test_a_failure_to_close_is_raised_or_logged_and_never_lost(caplog):
    with pytest.raises(OSError, match="disk is full") as raised:
        list(sf.source(range(3)) | sf.stateful(Unclosable))
    assert "closing" in raised.value.__notes__[0] and not caplog.messages
    assert list(sf.source(range(3)) | sf.stateful(Unclosable, on_error="skip")) == [0, 1, 2]
    next(iter(sf.source(range(10**6)) | sf.stateful(Unclosable)))
    assert len(caplog.messages) == 2 and all(
        "failed to close" in text and "is full" in text for text in caplog.messages
    )


@pytest.mark.slow
def test_a_slow_close_is_waited_for_and_runs_in_the_objects_own_thread():
    threads = []

    class Slow:
        def __call__(self, item):
            threads.append(threading.current_thread())

        def close(self):
            time.sleep(1.3)  # longer than a stopping run waits for other work
            threads.append("closed" if threads[0] is threading.current_thread() else "elsewhere")

    next(iter(sf.source(range(10**6)) | sf.stateful(Slow, workers=1)))
    assert threads[-1] == "closed"


def test_an_object_keeps_its_state_past_a_skipped_item():
    def total():
        seen = []
        return lambda number: (seen.append(6 // number), sum(seen))[1]

    assert list(sf.source([1, 0, 2]) | sf.stateful(total, on_error="skip")) == [6, 9]


@pytest.mark.anyio
@pytest.mark.parametrize("count", [2, 10**6])
async def test_an_async_object_is_closed_on_the_loop(count):
    loops = []

    class Sender:
        async def __call__(self, item):
            await asyncio.sleep(0)
            return item

        async def close(self):
            await asyncio.sleep(0.01)
            loops.append(asyncio.get_running_loop())

    async with (sf.source(range(count)) | sf.stateful(Sender)).open() as items:
        async for item in items:
            if item == 5:
                break
    await until(lambda: loops)
    assert loops == [asyncio.get_running_loop()]


def test_an_executor_that_cannot_keep_an_object_is_refused():
    with pytest.raises(sf.UsageError, match="executor must be one of 'thread', 'process', 'inline'"):
        sf.stateful(Unclosable, executor="ray")


class Hanging:
    """Counts its items, and never returns from the third of the camera "stuck", unless `release` is set."""

    def __init__(self, name, release=None):
        self.name, self.count, self.release = name, 0, release or threading.Event()

    def __call__(self, item):
        self.count += 1
        if self.name in ("stuck", "") and self.count == 3:
            self.release.wait(60)
        return self.name, self.count


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("when_full", ["latest", "block"])
@pytest.mark.parametrize("before", [sf.flip(0), sf.batch(3, timeout_s=0.01)], ids=["clips", "batches"])
async def test_a_call_that_hangs_holds_up_no_other_camera(videos, when_full, before):
    release, counts = threading.Event(), {}
    cameras = sf.live(dict.fromkeys(["stuck", "door", "yard"], videos[2]), loop=True, when_full=when_full)
    pipeline = cameras | sf.decode() | before | sf.stateful(lambda name: Hanging(name, release))

    def has_counted(name, least):
        counts.clear()
        return lambda result: counts.update({result[0]: counts.get(result[0], 0) + 1}) or counts.get(name, 0) >= least

    async with pipeline.open() as results:
        await read_until(results, lambda result: result == ("stuck", 2))
        await read_until(results, has_counted("door", 30))
        assert counts["yard"] and "stuck" not in counts
        release.set()
        await read_until(results, has_counted("stuck", 3))


class HangingLater(Hanging):
    async def __call__(self, item):
        self.count += 1
        await asyncio.sleep(60 * (self.count == 3))
        return self.name, self.count


@pytest.mark.slow
@pytest.mark.parametrize("way", ["thread", "process", "async"])
def test_a_call_that_times_out_is_skipped_and_counted_and_its_object_replaced(way, caplog):
    release = threading.Event()
    factory = {"thread": lambda name: Hanging(name, release), "process": Hanging, "async": HangingLater}[way]
    executor = "process" if way == "process" else "thread"
    with sf.source(range(5)) | sf.stateful(factory, timeout_s=1.5, executor=executor) as pipeline:
        assert [count for _, count in pipeline] == [1, 2, 1, 2]
        stage = pipeline.stats()["stateful"]
    release.set()
    assert (stage.timeouts, stage.skips) == (1, 1) and "gets a new object" in caplog.text


def test_a_time_out_that_nothing_could_enforce_is_refused():
    with pytest.raises(sf.UsageError, match="takes no timeout_s"):
        sf.stateful(Unclosable, executor="inline", timeout_s=1)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_stop_writes_the_frames_that_still_wait_at_the_camera(videos, tmp_path):
    gate = threading.Event()
    camera = sf.live({"door": videos[2]}, when_full="drop_oldest", buffer=100)
    held = sf.map(lambda clip: gate.wait(60) and clip)
    async with (camera | sf.decode() | held | sf.write(tmp_path / "{camera}.mp4")).open():
        await until(lambda: camera.status()["door"].offered == 16)
        gate.set()
    with sf.Video(tmp_path / "door.mp4") as written:
        assert frame_numbers(written[:]) == list(range(200, 216))
