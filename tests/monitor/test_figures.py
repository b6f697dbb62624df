"""The counters that every view reads are true."""

import dataclasses
import time
from types import SimpleNamespace

import anyio
import pytest

import streamflow as sf
from streamflow.engine.stats import cpu
from tests.monitor.watching import DELAY_S, keep_the_gil, same, sleep, wait_until


@pytest.mark.parametrize(("executor", "fuse"), [("thread", True), ("thread", False), ("process", True)])
def test_each_stage_counts_under_its_own_name_over_all_epochs(video, executor, fuse):
    stages = sf.decode(executor=executor, workers=2) | sf.resize(32, 48, name="shrink") | sf.flip() | sf.batch(5)
    began = time.monotonic()
    with (sf.clips(video, 4) | stages).configure(fuse=fuse) as pipeline:
        frames = sum(int(batch.valid.sum()) for _ in range(2) for batch in pipeline)
    stats = pipeline.stats()
    assert (stats.frames, stats.items, sum(stats.latency.counts)) == (frames, 4, 4) == (80, 4, 4)
    assert [stage.name for stage in stats.stages] == ["clips", "decode", "shrink", "flip", "batch"]
    assert [stage.items for stage in stats.stages] == [20, 20, 20, 20, 4]
    for stage in stats.stages[1:]:
        assert stage.frames == 80
        assert sum(stage.latency.counts) == stage.items
        assert stage.working_s + stage.starved_s + stage.blocked_s <= time.monotonic() - began
    assert stats["shrink"].bytes == stats["batch"].bytes == 80 * 32 * 48 * 3
    assert 0 < stats["shrink"].busy_s <= stats["shrink"].worker_s
    assert 0 < stats["decode"].busy_s <= stats["decode"].worker_s


class SlowToStart:
    def __reduce__(self):
        return _start_slowly, ()

    def __call__(self, item):
        return sleep(item)


def _start_slowly():
    time.sleep(1.0)
    return SlowToStart()


@pytest.mark.slow
def test_the_start_of_a_process_is_not_work():
    began = time.monotonic()
    with sf.source(range(8)) | sf.map(SlowToStart(), executor="process") as pipeline:
        assert list(pipeline) == list(range(8))
    stats = pipeline.stats()
    assert stats.startup_s > 1.0
    assert 8 * DELAY_S <= stats["map"].busy_s < time.monotonic() - began - 1.0
    assert "The first item took" in str(dataclasses.replace(stats, elapsed_s=2 * stats.startup_s))


def test_the_time_between_epochs_is_not_counted():
    pipeline = sf.source(range(5)) | sf.map(sleep)
    list(pipeline)
    first = pipeline.stats()
    time.sleep(0.05)
    assert pipeline.stats() == first
    assert not first.running
    began = time.monotonic()
    list(pipeline)
    second = pipeline.stats().since(first)
    assert (second.items, second["map"].items) == (5, 5)
    assert 5 * DELAY_S <= second["map"].busy_s <= second.elapsed_s <= time.monotonic() - began


def test_the_consumer_waits_while_its_item_is_held_up_and_not_during_its_step():
    def held_up(item):
        before = pipeline.stats().consumer_wait_s
        return item or wait_until(lambda: pipeline.stats().consumer_wait_s > before + 0.1)

    pipeline = sf.source(range(8)) | sf.map(held_up)
    for item in pipeline:
        before = pipeline.stats()
        step = sleep(item) and pipeline.stats().since(before)
        assert step.consumer_wait_s == 0 and step.elapsed_s >= DELAY_S
    assert pipeline.stats().consumer_wait_s > 0.1


@pytest.mark.anyio
async def test_a_consumer_that_has_had_the_last_item_is_not_waiting():
    pipeline = sf.source(range(3)) | sf.map(same)
    async with pipeline.open() as items:
        assert [item async for item in items] == [0, 1, 2]
        before = pipeline.stats()
        await anyio.sleep(0.05)
        assert pipeline.stats().consumer_wait_s == before.consumer_wait_s


def test_a_window_that_holds_the_end_of_a_long_start_does_not_blame_the_consumer():
    pipeline = sf.source(range(2)) | sf.map(sleep)
    list(pipeline)
    starting = dataclasses.replace(pipeline.stats(), elapsed_s=18.0, consumer_wait_s=18.0, startup_s=0.0)
    started = dataclasses.replace(starting, elapsed_s=23.0, consumer_wait_s=22.4, startup_s=20.0)
    assert started.since(starting).wait_share == pytest.approx(0.8)
    assert dataclasses.replace(started, elapsed_s=20.01, consumer_wait_s=20.0).wait_share > 0.99


def test_the_consumers_own_cpu_time_is_counted_but_none_between_epochs():
    pipeline = sf.source(range(5))
    for item in pipeline:
        keep_the_gil(item)
    first = pipeline.stats()
    keep_the_gil(None)
    assert pipeline.stats().process_cpu_s == first.process_cpu_s >= 4 * DELAY_S
    assert first.machine_cpu_s > 0


def test_a_window_has_the_cameras_counts_of_its_own_time_and_their_present_state():
    pipeline = sf.source(range(2)) | sf.map(same)
    list(pipeline)

    def reading(frames, lag_s, step_s):
        cameras = {"door": {"frames": frames, "drops": frames // 2, "lag_s": lag_s}}
        return dataclasses.replace(pipeline.stats(), sources=cameras, lag_growth_s=lag_s, consumer_step_s=step_s)

    window = reading(100, 7.0, 5.0).since(reading(40, 3.0, 2.0))
    assert window.sources == {"door": {"frames": 60, "drops": 30, "lag_s": 7.0}}
    assert (window.lag_growth_s, window.consumer_step_s) == (4.0, 5.0)
    assert reading(10, 0.0, 0.0).since(reading(40, 0.0, 0.0)).sources["door"]["frames"] == 10  # it was added anew


def test_frequent_readings_seldom_ask_the_system_and_still_add_up(monkeypatch):
    now, asked = [100.0], []
    monkeypatch.setattr(cpu, "time", SimpleNamespace(monotonic=lambda: now[0], process_time=lambda: now[0] / 2))
    monkeypatch.setattr(cpu, "machine_cpu_s", lambda: asked.append(now[0]) or 1.5 * now[0])
    meter = cpu.CpuMeter()
    meter.switch(running=True)
    for step in range(1, 1001):
        now[0] = 100 + step / 100
        assert meter.read() == pytest.approx((0.5 * step / 100, 1.5 * step / 100))
    assert len(asked) < 40
