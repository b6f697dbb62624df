"""A source that drops has a fixed number of frames under way, and fills a free place with the newest."""

import asyncio
import itertools
import threading

import psutil
import pytest

import streamflow as sf
from tests.engine.functions import own_pid
from tests.live.watching import PATIENCE_S, number_of, read, read_all, read_until, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


class Gate:
    """A stage that holds its items until it is opened."""

    def __init__(self):
        self.open, self.entered = threading.Event(), []

    def __call__(self, item):
        self.entered.append(item)
        self.open.wait(PATIENCE_S)
        return item


@pytest.mark.parametrize(
    ("options", "stages", "frames"),
    [
        ({}, sf.map, 1),
        ({}, lambda gate: sf.map(gate, workers=3) | sf.map(id), 3),
        ({}, lambda gate: sf.batch(4) | sf.map(gate, workers=2), 8),
        ({}, lambda gate: sf.map(lambda clip: clip, workers=4) | sf.batch(4) | sf.map(gate), 4),
        ({"under_way": 2}, sf.map, 2),
        ({"when_full": "drop_oldest", "buffer": 2}, lambda gate: sf.map(gate, workers=2), 8),
    ],
)
async def test_as_many_frames_leave_the_cameras_as_there_are_places(short, options, stages, frames):
    gate = Gate()
    pipeline = sf.live({"a": short}, loop=True, **options) | sf.decode() | stages(gate)
    async with pipeline.open() as items:
        first = asyncio.ensure_future(anext(items))
        await until(lambda: pipeline.stats()["live"].items >= frames)
        dropped = pipeline.status()["a"].drops
        await until(lambda: pipeline.status()["a"].drops > dropped + 10)
        assert pipeline.stats()["live"].items == frames and pipeline.status()["a"].lag_s > 0.04
        gate.open.set()
        await first


async def test_a_place_that_frees_goes_to_the_newest_frame(short):
    gate = Gate()
    pipeline = sf.live({"a": short}) | sf.decode() | sf.map(gate) | sf.map(number_of)
    async with pipeline.open() as numbers:
        reading = asyncio.ensure_future(read_all(numbers))
        await until(lambda: gate.entered and pipeline.status()["a"].state == "ended")
        gate.open.set()
        assert await reading == sorted({number_of(gate.entered[0]), 39})


@pytest.mark.parametrize("when_full", ["latest", "drop_oldest"])
async def test_all_workers_are_used_and_frames_stay_in_order(short, when_full):
    cameras, gate = sf.live(dict.fromkeys("abc", short), loop=True, when_full=when_full), Gate()
    async with (cameras | sf.decode() | sf.map(gate, workers=3)).open() as clips:
        reading = asyncio.ensure_future(read(clips, 20))
        await until(lambda: len(gate.entered) == 3)
        gate.open.set()
        seen = await reading
    for name in "abc":
        times = [clip.captured_at for clip in seen if clip.path == name]
        assert times == sorted(set(times)) and len(times) == cameras.status()[name].delivered


async def test_with_drop_oldest_one_slow_call_leaves_no_other_worker_idle(short):
    gate, calls = Gate(), itertools.count()
    uneven = sf.map(lambda clip: clip if next(calls) else gate(clip), workers=4)
    pipeline = sf.live({"a": short}, when_full="drop_oldest", buffer=40) | sf.decode() | uneven
    async with pipeline.open() as clips:
        reading = asyncio.ensure_future(read_all(clips))
        await until(lambda: pipeline.stats()["map"].items >= 12)
        gate.open.set()
        assert list(map(number_of, await reading)) == list(range(40))


@pytest.mark.slow
@pytest.mark.parametrize("when_full", ["latest", "drop_oldest", "block"])
async def test_a_camera_whose_tracker_hangs_keeps_its_frames_and_shows_its_lag(short, when_full):
    gate, cameras = Gate(), sf.live({"hung": short, "well": short}, loop=True, when_full=when_full)
    tracker = sf.stateful(lambda camera: gate if camera == "hung" else lambda clip: clip)
    async with (cameras | sf.decode() | sf.batch(2, timeout_s=0.01) | tracker).open() as clips:
        await read_until(clips, lambda _: gate.entered and cameras.status()["hung"].lag_s > 0.5)
        assert {clip.path for clip in await read(clips, 100)} == {"well"}
        gate.open.set()
        await read_until(clips, lambda _: len(gate.entered) > 10)


@pytest.mark.slow
def test_worker_processes_start_together_and_not_one_stall_after_another(short):
    before = set(psutil.Process().children())
    with sf.live(short, loop=True) | sf.decode() | sf.map(own_pid, 2, "process") as pipeline:
        pid = next(clips := iter(pipeline))
        started = {child.pid for child in set(psutil.Process().children()) - before}
        clips.close()
    assert len(started) == 2 and pid in started
