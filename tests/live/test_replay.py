"""`realtime=False`, `keyframes_only`, and the frames that `fps` picks."""

import asyncio
import random
import time

import numpy as np
import pytest

import streamflow as sf
from tests.footage import make_video
from tests.live.watching import number_of, read, read_all, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


@pytest.mark.slow
def test_a_replay_waits_for_no_clock_and_drops_nothing(tmp_path):
    hours = make_video(tmp_path / "a.mp4", 600, rate=0.125, size=(32, 32))
    pipeline = sf.live({"a": hours}, realtime=False) | sf.decode()
    clips = list(pipeline)
    assert [number_of(clip) for clip in clips] == list(range(600)) and not pipeline.status()["a"].drops
    assert clips[-1].captured_at - clips[0].captured_at == pytest.approx(clips[-1].times[0], abs=0.1)


def test_cameras_are_merged_by_time_into_the_same_batches_whatever_the_threads_do(short, small, tmp_path):
    def dawdle(item):
        time.sleep(random.random() / 500)
        return item

    videos = {"a": short, "b": make_video(tmp_path / "b.mp4", 12, rate=25, size=(200, 300)), "c": small}
    stages = sf.decode() | sf.resize(32, 32) | sf.stateful(lambda: dawdle) | sf.batch(7, timeout_s=0.0001)
    times = [(n / 100, name) for n in range(40) for name in "ac"] + [(4 * n / 100, "b") for n in range(12)]
    names = [name for _, name in sorted(times)]
    for _ in range(2):
        batches = [list(batch.paths) for batch in sf.live(videos, realtime=False) | stages]
        assert batches == [names[at : at + 7] for at in range(0, len(names), 7)]


async def test_files_that_loop_stay_in_step(short, tmp_path):
    cameras = sf.live({"a": short, "b": make_video(tmp_path / "b.mp4", 3, rate=100)}, realtime=False, loop=True)
    async with (cameras | sf.decode()).open() as clips:
        seen = [(clip.path, number_of(clip)) for clip in await read(clips, 200)]
    assert seen == [each for n in range(100) for each in (("a", n % 40), ("b", n % 3))]


async def test_branches_with_other_rates_for_each_camera_never_wait_for_each_other(short, small):
    cameras = sf.live(realtime=False, buffer=1)
    one, other = (
        each.configure(prefetch=1) for each in (cameras | sf.decode(), cameras.branch(buffer=1) | sf.decode())
    )
    async with one.open() as ones, other.open() as others:
        await until(lambda: all(each.stats().stages[0].worker_s for each in (one, other)))
        one.add("a", short, fps=3)
        other.add("b", small, fps=3)
        assert list(map(len, await asyncio.gather(read_all(ones), read_all(others)))) == [42, 42]


def test_only_files_can_be_replayed():
    with pytest.raises(sf.UsageError, match="replays files"):
        sf.live("rtsp://127.0.0.1/a", realtime=False)


@pytest.mark.parametrize(
    ("name", "rate", "fps"), [("a.mp4", 25, 4), ("a.mkv", 29.97, 10), ("a.ts", 30, 7), ("b.mp4", 0, 6)]
)
def test_fps_picks_the_frames_that_clips_does(tmp_path, name, rate, fps):
    ticks = None if rate else np.cumsum(np.random.default_rng(0).choice([1, 2, 3, 40], 70)) - 1
    video = make_video(tmp_path / name, 70, rate=rate or 50, ticks=ticks)
    of_clips = [number_of(clip) for clip in sf.clips([video], frames=1, fps=fps) | sf.decode()]
    assert [number_of(clip) for clip in sf.live(video, fps=fps, realtime=False) | sf.decode()] == sorted({*of_clips})


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.ts", "libx264", {"x264-params": "open-gop=1:bframes=0"}),
        ("a.ts", "libx265", {"x265-params": "log-level=none:pools=none:scenecut=0:bframes=0"}),
        ("a.webm", "libvpx-vp9", {}),
        ("a.mkv", "libsvtav1", {}),
    ],
)
def test_keyframes_only_gives_their_exact_pixels_and_decodes_nothing_else(tmp_path, name, codec, options):
    path = make_video(tmp_path / name, 64, codec=codec, gop=16, options=options)
    pipeline = sf.live({"a": path}, keyframes_only=True, realtime=False) | sf.decode()
    clips, numbers = list(pipeline), [0, 16, 32, 48]
    assert [(clip.indices[0], clip.first) for clip in clips] == [(number, not number) for number in numbers]
    assert [clip.times[0] for clip in clips] == pytest.approx(np.array(numbers) / 25)
    with sf.Video(path) as video:
        assert np.array_equal(np.concatenate([clip.frames for clip in clips]), video.read(numbers))
    status = pipeline.status()["a"]
    assert (status.frames, status.received, status.drops) == (4, 64, 0)


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_keyframes_keep_their_numbers_in_open_groups_of_pictures(tmp_path, codec):
    options = {f"{codec[3:]}-params": "open-gop=1" + ":log-level=none:pools=none:scenecut=0" * (codec == "libx265")}
    path = make_video(tmp_path / "a.mp4", 40, codec=codec, gop=10, options=options)
    clips = sf.live(path, keyframes_only=True, realtime=False) | sf.decode()
    assert [(number_of(clip), clip.indices[0]) for clip in clips] == [(number, number) for number in (0, 10, 20, 30)]


def test_keyframes_that_are_far_apart_keep_their_times(tmp_path):
    clips = sf.live(make_video(tmp_path / "a.mp4", 61, rate=1, gop=30), keyframes_only=True, realtime=False)
    assert [clip.times[0] for clip in clips | sf.decode()] == [0, 30, 60]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_frozen_picture_is_noticed(tmp_path, monkeypatch, frozen):
    monkeypatch.setattr("streamflow.video.live.pictures._LOOK_EVERY_S", 0)
    still = {"draw": lambda _, size: np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8)} if frozen else {}
    video = make_video(tmp_path / "a.mp4", 100, gop=5, options={"qp": "20"}, **still)
    cameras = sf.live({"a": video}, realtime=False, buffer=1).configure(prefetch=1)
    assert any([cameras.status()["a"].still_s for _ in cameras]) == frozen  # noqa: C419
