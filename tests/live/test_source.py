"""`live` with files as its cameras."""

import asyncio
import gc
import logging
import signal
import time
from collections import Counter

import av
import numpy as np
import pytest

import streamflow as sf
from tests.footage import frame_numbers, make_video
from tests.live.watching import number_of, read, read_until, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


def test_a_file_plays_in_real_time_with_its_exact_frames(short):
    start = time.monotonic()
    pipeline = sf.live({"door": short}, when_full="block") | sf.decode()
    clips = list(pipeline)
    assert time.monotonic() - start >= 0.4
    with sf.Video(short) as video:
        assert np.array_equal(np.concatenate([clip.frames for clip in clips]), video.read(range(40)))
    assert [clip.times[0] for clip in clips] == pytest.approx(np.arange(40) / 100)
    assert [(clip.path, clip.indices[0], clip.first) for clip in clips] == [("door", n, n == 0) for n in range(40)]
    arrivals = [start, *(clip.extras["arrival"] for clip in clips), time.monotonic()]
    assert arrivals == sorted(arrivals)
    status = pipeline.status()["door"]
    assert (status.state, status.frames, status.delivered, status.drops) == ("ended", 40, 40, 0)


def test_fps_thins_frames_before_they_are_converted(short):
    pipeline = sf.live(short, fps=20, when_full="block") | sf.decode()
    assert [number_of(clip) for clip in pipeline] == list(range(0, 40, 5))
    assert pipeline.stats()["decode"].frames == 8


def test_a_rotated_file_comes_upright(tmp_path):
    path = make_video(tmp_path / "turned.mp4", 3, rate=100, configure=lambda stream: stream.set_display_rotation(90))
    assert [clip.frames.shape for clip in sf.live(path, when_full="block") | sf.decode()] == [(1, 96, 64, 3)] * 3


async def test_a_looped_file_begins_anew_without_a_reconnection(short):
    pipeline = sf.live({"a": short}, loop=True, when_full="block") | sf.decode()
    async with pipeline.open() as clips:
        seen = await read(clips, 42)
    assert [(number_of(clip), clip.first) for clip in seen[39:]] == [(39, False), (0, True), (1, False)]
    assert (pipeline.status()["a"].state, pipeline.status()["a"].reconnections) == ("stopped", 0)


def decoded(pipeline):
    return min(status.frames for status in pipeline.status().values())


@pytest.mark.parametrize(
    ("options", "rest"), [({}, [39]), ({"when_full": "drop_oldest", "buffer": 3}, [37, 38, 39])], ids=["latest", "drop"]
)
async def test_a_consumer_that_was_away_gets_only_the_newest_frames(short, options, rest):
    pipeline = sf.live({"a": short}, under_way=1, **options) | sf.decode() | sf.map(number_of) | sf.map(int)
    async with pipeline.open() as numbers:
        await read(numbers, 1)
        await until(lambda: pipeline.status()["a"].state == "ended")
        assert [number async for number in numbers] == rest
    status, stats = pipeline.status()["a"], pipeline.stats()
    assert status.delivered == stats["decode"].items == 1 + len(rest)
    assert status.drops == stats["live"].drops == 40 - status.delivered


async def test_block_holds_the_camera_back_and_loses_nothing(short):
    pipeline = (sf.live({"a": short}, when_full="block", buffer=2) | sf.decode(workers=1)).configure(prefetch=1)
    async with pipeline.open() as clips:
        await until(lambda: decoded(pipeline))
        await asyncio.sleep(0.6)
        assert decoded(pipeline) < 15
        assert [number_of(clip) async for clip in clips] == list(range(40))


def test_frames_that_nobody_takes_are_freed_at_once(short):
    gc.disable()
    try:
        before = sum(type(each) is av.VideoFrame for each in gc.get_objects())
        pipeline = sf.live(short) | sf.decode()
        for _ in pipeline:
            while decoded(pipeline) < 40:
                time.sleep(0.01)
            assert sum(type(each) is av.VideoFrame for each in gc.get_objects()) - before < 8
    finally:
        gc.enable()


async def test_cameras_take_turns_however_fast_they_are(short, tmp_path):
    slow = make_video(tmp_path / "slow.mp4", 10, rate=25)
    pipeline = sf.live({"a": short, "b": short, "c": slow}, loop=True) | sf.decode() | sf.batch(2, timeout_s=0.01)
    served = Counter()
    async with pipeline.open() as batches:
        for _ in range(6):
            before = {name: status.frames for name, status in pipeline.status().items()}
            await until(lambda: all(pipeline.status()[name].frames > n + 1 for name, n in before.items()))  # noqa: B023
            served.update((await anext(batches)).paths)
    assert served == {"a": 4, "b": 4, "c": 4}


async def test_a_batch_goes_on_at_its_time_out_and_without_one_it_is_full(tmp_path, short):
    rare = make_video(tmp_path / "rare.mp4", 2, rate=1, ticks=[0, 9])
    async with (sf.live([rare]) | sf.decode() | sf.batch(8, timeout_s=0.05)).open() as batches:
        assert len(await asyncio.wait_for(anext(batches), 8)) == 1
    async with (sf.live([short], loop=True) | sf.decode() | sf.batch(3)).open() as batches:
        assert [len(batch) for batch in await read(batches, 4)] == [3] * 4


async def test_cameras_come_and_go_while_it_runs(short, small):
    cameras = sf.live(loop=True)
    pipeline = cameras | sf.decode()
    async with pipeline.open() as clips:
        waiting = asyncio.ensure_future(anext(clips))
        await asyncio.sleep(0.05)
        cameras.add("a", short)
        assert (await waiting).path == "a"
        await asyncio.to_thread(pipeline.add, "b", small)
        joined = (await read_until(clips, lambda clip: clip.path == "b"))[-1]
        assert joined.first and joined.video_id == 1
        pipeline.remove("a")
        assert {clip.path for clip in await read(clips, 5)} == set(pipeline.status()) == {"b"}
        with pytest.raises(sf.UsageError, match="named 'b' already"):
            pipeline.add("b", short)
        with pytest.raises(sf.UsageError, match="no camera named 'a'"):
            pipeline.remove("a")


def test_counts_go_on_from_run_to_run(short):
    pipeline = sf.live({"a": short}, when_full="block") | sf.decode() | sf.batch(4) | sf.map(len)
    assert sum(pipeline) + sum(pipeline) == 80
    figures = pipeline.stats().sources["a"]
    assert 0 < figures.pop("frame_age_s") == figures.pop("lag_s") < 30 and figures.pop("since_last_frame_s") > 0
    assert figures.pop("held_s") >= 0 and figures.pop("connection")
    assert figures.pop("up_s") > 0.3
    counts = {"received": 80, "frames": 80, "offered": 80, "delivered": 80, "ended": 1, "has_connected": 1}
    assert {key: value for key, value in figures.items() if value} == counts | {"state": "ended"}


def test_waiting_for_cameras_is_called_normal(short):
    pipeline = sf.live(short, fps=10) | sf.decode()
    assert list(pipeline)
    assert pipeline.stats().bottleneck == "live" and "set the pace" in pipeline.stats().diagnosis


def test_a_broken_file_spares_the_others_and_is_raised_at_their_end(short, tmp_path, caplog):
    (broken := tmp_path / "page.mp4").write_text("<html>Not found</html>")
    pipeline = sf.live({"good": short, "bad": broken}, when_full="block") | sf.decode()
    numbers = []
    with pytest.raises(sf.VideoError, match=r"page\.mp4: it is a web page"):
        for clip in pipeline:
            numbers += frame_numbers(clip.frames)
    assert numbers == list(range(40))
    assert pipeline.status()["bad"].state == "failed" and "Camera 'bad' has failed" in caplog.text


def test_a_file_that_was_cut_short_plays_and_then_says_so(tmp_path):
    path = make_video(tmp_path / "cut.mp4", 40, rate=200, container_options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-1500])
    pipeline = sf.live({"a": path}) | sf.decode()
    with pytest.raises(sf.VideoError, match="cut short"):
        list(pipeline)
    assert 0 < pipeline.status()["a"].frames < 40


@pytest.mark.parametrize(
    ("cameras", "options", "message"),
    [
        ("gone.mp4", {}, "no such file"),
        (0, {}, "/dev/video0"),
        ("ftp://me:hunter2@127.0.0.1/a", {}, "must start with"),
        ("me:hunter2@127.0.0.1/a", {}, "rtsp://"),
        (["rtsp://a:hunter2@127.0.0.1/"] * 2, {}, "a name of its own"),
        ("127.0.0.1/a?pw=hunter2", {}, "rtsp://"),
        ({1: "rtsp://127.0.0.1/"}, {}, "name must be"),
        ([], {"fps": 0}, "fps"),
        ([], {"read_timeout_s": float("inf")}, "read_timeout_s"),
        ([], {"when_full": "oldest"}, "when_full"),
        ([], {"buffer": 4}, "keeps one frame"),
        ([], {"under_way": 0}, "under_way"),
        ([], {"under_way": 2, "when_full": "block"}, "modes that drop"),
    ],
)
def test_what_can_never_work_is_refused_at_once(cameras, options, message):
    with pytest.raises(sf.StreamflowError, match=message) as caught:
        sf.live(cameras, **options)
    assert "hunter2" not in str(caught.value)


def test_a_live_pipeline_has_no_length_and_no_state(short):
    pipeline = sf.live(short) | sf.decode()
    with pytest.raises(TypeError, match="live"):
        len(pipeline)
    with pytest.raises(sf.UsageError, match="live"):
        pipeline.state_dict()


async def test_one_source_is_not_read_twice_at_once(short):
    cameras = sf.live(short, loop=True)
    async with (cameras | sf.decode()).open() as first, (cameras | sf.decode("gray")).open() as second:
        with pytest.raises(sf.UsageError, match="another pipeline"):
            await anext(second)
        assert len(await read(first, 3)) == 3


async def test_pipelines_share_a_loop_and_leave_the_host_as_it_was(short, small):
    def host():
        loop, logger = asyncio.get_running_loop(), logging.getLogger("streamflow")
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        logs = logging.root.level, list(logging.root.handlers), logger.level, list(logger.handlers)
        return handlers, logs, av.logging.get_level(), loop.get_exception_handler(), loop.get_task_factory()

    before, tasks = host(), asyncio.all_tasks()
    one, other = (sf.live(path, loop=True) | sf.decode() for path in (short, small))
    async with one.open() as ones, other.open() as others:
        mine, theirs = await asyncio.gather(read(ones, 5), read(others, 5))
        assert host() == before
    assert max(map(number_of, mine)) < 1000 <= min(map(number_of, theirs))
    assert asyncio.all_tasks() == tasks


@pytest.mark.parametrize(
    "stages",
    [
        sf.resize(30, 40, fit="pad"),
        sf.resize(30, 40, "bicubic", fit="pad"),
        sf.crop(40, 60) | sf.resize(32, 32, "bilinear"),
        sf.resize(40, 40) | sf.resize(20, 20),
        sf.crop(20, 22) | sf.resize(8, 8, keep_original=True),
    ],
)
def test_a_cameras_thread_converts_as_a_worker_does(stages, short):
    fused = sf.live({"a": short}, when_full="drop_oldest", buffer=40) | sf.decode("bgr") | stages
    plain = sf.live({"a": short}, when_full="drop_oldest", buffer=40) | sf.decode("bgr", workers=1) | stages
    assert "live + decode" in fused.explain()
    assert "live + decode" not in plain.explain()
    for one, other in zip(clips := list(fused), list(plain), strict=True):
        assert np.array_equal(one.frames, other.frames)
        assert (one.first, one.indices, one.extras.keys()) == (other.first, other.indices, other.extras.keys())
        assert np.array_equal(one.extras.get("offset"), other.extras.get("offset"))
        assert (one.times, one.valid, one.path, one.geometry) == (other.times, other.valid, other.path, other.geometry)
    changeable = [part for clip in clips for part in (clip.meta, clip.valid, clip.rng, *clip.extras.values())]
    assert len(set(map(id, changeable))) == len(changeable)
    assert fused.stats()["decode"].frames == fused.stats()["resize"].frames == 40
    assert fused.stats()["resize"].busy_s > 0


def test_an_error_in_a_cameras_conversion_reaches_the_consumer(short):
    with pytest.raises(sf.UsageError, match="doesn't fit") as caught:
        list(sf.live({"a": short}) | sf.decode() | sf.crop(500, 500))
    assert "In stage 'decode'" in caught.value.__notes__[0]
