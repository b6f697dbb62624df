"""`captured_at`, and the ages that come from it."""

import asyncio
import pickle
import time

import numpy as np
import pytest

import streamflow as sf
from tests.conftest import need_module
from tests.footage import make_video
from tests.live.watching import read, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


def own_clip(clip):
    return sf.Clip(clip.frames, indices=clip.indices)


def own_batch(batch):
    fields = ("frames", "times", "indices", "valid", "paths", "video_ids", "labels", "first")
    return sf.Batch(*(getattr(batch, field) for field in fields))


@pytest.mark.slow
def test_the_capture_time_outlives_users_functions_windows_and_batches(short):
    need_module("torch")
    stages = sf.map(own_clip) | sf.window(2) | sf.map(own_clip) | sf.flat_map(lambda clip: [own_clip(clip)])
    stages |= sf.batch(4) | sf.map(own_batch) | sf.to_device("cpu")
    start = time.time()
    batches = list(sf.live(short, when_full="block") | sf.decode() | stages)
    assert all(type(batch.captured_at) is np.ndarray for batch in batches)
    times = np.concatenate([batch.captured_at for batch in batches])
    assert start < times[0] < times[-1] < time.time()
    assert np.median(np.abs(times - times[0] - np.arange(39) / 100)) < 0.005
    assert [clip.captured_at for clip in pickle.loads(pickle.dumps(batches[0])).clips()] == list(times[:4])


@pytest.mark.parametrize("stages", [sf.map(own_clip), sf.batch(2) | sf.map(own_batch) | sf.stateful(lambda: own_clip)])
def test_it_does_so_too_where_the_cameras_thread_converts(short, stages):
    pipeline = sf.live(short, when_full="drop_oldest", buffer=40) | sf.decode() | stages
    assert "live + decode" in pipeline.explain()
    times = [clip.captured_at for clip in pipeline]
    assert np.median(np.diff(times)) == pytest.approx(0.01, abs=1e-3) and len(times) == 40


def test_files_have_no_capture_time(short):
    batch = next(iter(sf.clips(short, 2) | sf.decode() | sf.batch(2)))
    assert batch.captured_at is None and next(batch.clips()).captured_at is None


@pytest.mark.slow
async def test_a_consumer_that_blocks_is_reported_as_far_behind_as_it_is(tmp_path):
    path = make_video(tmp_path / "a.mp4", 4, rate=100)
    pipeline = (sf.live({"a": path}, loop=True, when_full="block", buffer=1) | sf.decode()).configure(prefetch=1)
    async with pipeline.open() as clips:
        [first] = await read(clips, 1)
        await until(lambda: pipeline.status()["a"].lag_s > 0.8)  # though nothing is delivered
        async with asyncio.timeout(30):
            for count in range(1, 31):  # past all that was decoded before the pause, and through several plays
                before, clip, after = time.time(), await anext(clips), time.time()
                assert clip.captured_at - first.captured_at == pytest.approx(count / 100, abs=0.1)
        status = pipeline.status()["a"]
    assert before - 0.01 <= clip.captured_at + status.frame_age_s <= after + 0.01
    assert status.lag_s >= status.frame_age_s > 0.4 and pipeline.stats().latency.quantile(0.5) > 0.4
