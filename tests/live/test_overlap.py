"""A source that drops keeps workers busy and frames fresh. Rates and ages are judged on a simulated clock."""

import asyncio
import statistics
import threading
import time
from collections import deque

import psutil
import pytest

import streamflow as sf
from streamflow.engine.runtime.steps import StepLoad
from streamflow.sources.live.rounds import Rounds
from tests.engine.functions import own_pid
from tests.live.watching import PATIENCE_S, read, read_until, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


def simulate(steps, consumer_ms, *, cores=100, seconds=20):
    """Return frames a second and their ages in ms, in the second half. A step is (ms or ms(seconds), workers)."""
    loads = [StepLoad(workers=workers) for _, workers in steps]
    rounds, lines = Rounds(lambda: list(loads)), [deque() for _ in range(len(steps) + 1)]
    back_at, holds, ages = 0, False, []
    for ms in range(seconds * 1000):
        now = ms / 1000
        if ms >= back_at and not rounds.consumer_waits:
            rounds.ask(now)
            if holds:
                rounds.finish(now)
        if rounds.consumer_waits and lines[-1]:
            rounds.take(now)
            back_at, holds, born = ms + consumer_ms, True, lines[-1].popleft()["born"]
            ages += [ms - born] * (now >= seconds / 2)
        if (opens_at := rounds.opens_at(now)) is not None and opens_at <= now + 1e-9:
            rounds.open(now)
            rounds.close(now)
            lines[0].append({"born": ms, "done": 0, "spent": 0})
        at_work = [job for line, (_, workers) in zip(lines, steps, strict=False) for job in list(line)[:workers]]
        for job in at_work:
            job["done"] += min(1, cores / len(at_work))
            job["spent"] += 0.001
        for at, (cost, _) in enumerate(steps):
            while lines[at] and lines[at][0]["done"] >= (cost(now) if callable(cost) else cost):
                job, (passed, jobs, busy_s, workers, _) = lines[at].popleft(), loads[at]
                loads[at] = StepLoad(passed + 1, jobs + 1, busy_s + job["spent"], workers)
                lines[at + 1].append(job | {"done": 0, "spent": 0})
    return len(ages) / (seconds / 2), ages


@pytest.mark.parametrize(
    ("steps", "consumer_ms", "fps"),
    [
        ([(100, 1)], 0, 10),
        ([(100, 4)], 0, 40),
        ([(50, 1), (50, 1)], 0, 20),
        ([(20, 1), (200, 4), (30, 1)], 10, 20),
        ([(50, 1)], 50, 20),
        ([(100, 4)], 200, 5),
        ([(100, 4)], 50, 20),
    ],
)
def test_the_slowest_step_sets_the_rate_and_no_frame_waits(steps, consumer_ms, fps):
    rate, ages = simulate(steps, consumer_ms)
    assert rate == pytest.approx(fps, rel=0.07)
    assert max(ages) <= 1.1 * sum(ms for ms, _ in steps)


@pytest.mark.parametrize("cores", [1, 2])
def test_workers_that_only_slow_each_other_down_are_left_idle(cores):
    rate, ages = simulate([(40, 8)], 0, cores=cores, seconds=60)
    assert rate == pytest.approx(25 * cores, rel=0.07)
    assert statistics.quantiles(ages, n=20)[-1] <= 44


@pytest.mark.parametrize("later_ms", [30, 300])
def test_the_timing_follows_a_change_of_the_work(later_ms):
    rate, ages = simulate([(lambda now: 100 if now < 5 else later_ms, 4)], 0, seconds=30)
    assert rate == pytest.approx(4000 / later_ms, rel=0.1) and max(ages) <= 1.1 * later_ms


class Crowd:
    """Takes 20 ms, and notes the most calls at once."""

    def __init__(self):
        self.inside, self.most = set(), 0

    def __call__(self, item):
        self.inside.add(threading.get_ident())
        self.most = max(self.most, len(self.inside))
        time.sleep(0.02)
        self.inside.remove(threading.get_ident())
        return item


@pytest.fixture
def undeterred(monkeypatch):
    """A busy machine makes overlap look harmful, and it is then put off."""
    monkeypatch.setattr("streamflow.sources.live.rounds._SLOWER", 1000)


@pytest.mark.parametrize("when_full", ["latest", "drop_oldest"])
async def test_all_workers_are_used_and_frames_stay_in_order(short, when_full, undeterred):
    cameras, crowd = sf.live(dict.fromkeys("abc", short), loop=True, when_full=when_full), Crowd()
    async with (cameras | sf.decode() | sf.map(crowd, workers=3)).open() as clips:
        seen = await read_until(clips, lambda _: crowd.most == 3)
        seen += await read(clips, 10)
    for name in "abc":
        times = [clip.captured_at for clip in seen if clip.path == name]
        assert times == sorted(set(times)) and len(times) == cameras.status()[name].delivered


async def test_stages_overlap_with_each_other_and_with_the_consumer(short, undeterred):
    crowd = Crowd()
    pipeline = sf.live({"a": short}, loop=True) | sf.decode() | sf.map(crowd) | sf.map(crowd)
    async with pipeline.open() as clips, asyncio.timeout(PATIENCE_S):
        while crowd.most < 3:
            await asyncio.to_thread(crowd, await anext(clips))


def test_worker_processes_start_together_and_not_one_stall_after_another(short):
    before = set(psutil.Process().children())
    with sf.live(short, loop=True) | sf.decode() | sf.map(own_pid, 2, "process") as pipeline:
        pid = next(clips := iter(pipeline))
        started = {child.pid for child in set(psutil.Process().children()) - before}
        clips.close()
    assert len(started) == 2 and pid in started


@pytest.mark.parametrize("has_events", [False, True])
async def test_results_that_grew_old_during_a_pause_are_dropped_unless_they_may_be_events(
    short, has_events, undeterred
):
    crowd, made = Crowd(), []
    pipeline = sf.live({"a": short}, loop=True) | sf.decode() | sf.map(crowd, workers=3)
    pipeline |= sf.map(lambda clip: made.append((clip.captured_at, clip.first)) or clip, executor="inline")
    if has_events:
        pipeline |= sf.filter(bool, executor="inline")
    async with pipeline.open() as clips, asyncio.timeout(PATIENCE_S):
        seen, waiting = [], []
        while not waiting:
            seen += await read_until(clips, lambda _: len(crowd.inside) > 1)
            await asyncio.sleep(0.3)
            await until(lambda: not crowd.inside)
            waiting = [taken for taken, first in made if taken > seen[-1].captured_at and not first]
        frames = pipeline.status()["a"].frames
        await until(lambda: pipeline.status()["a"].frames > frames + 1)
        seen += await read(clips, 6)
    assert [taken in [clip.captured_at for clip in seen] for taken in waiting] == [has_events] * len(waiting)
    status = pipeline.status()["a"]
    assert status.delivered == len(seen) and 0 <= status.offered - status.delivered - status.drops <= 6
