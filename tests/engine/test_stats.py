import time

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.runtime.tuner import Load, choose_workers
from tests.engine import functions
from tests.monitor.watching import wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")


def clip(_):
    time.sleep(0.01)
    return sf.Clip(np.zeros((3, 4, 4, 1), np.uint8))


def test_each_stage_counts_items_frames_bytes_and_time_over_all_epochs():
    pipeline = sf.source(range(10)) | sf.map(clip, name="slow") | sf.map(lambda c: c) | sf.batch(4)
    assert len([*pipeline, *pipeline]) == 6
    stats = pipeline.stats()
    assert [(stage.name, stage.items, stage.frames) for stage in stats.stages] == [
        ("source", 20, 0),
        ("slow", 20, 60),
        ("map", 20, 60),
        ("batch", 6, 60),
    ]
    assert (stats["slow"].bytes, stats.items, stats.frames) == (20 * 48, 6, 60)
    assert stats["slow"].busy_s >= 0.2
    assert stats["slow"].latency.quantile(0.5) >= 0.01
    assert stats["map"].starved_s > 0


def test_a_slow_consumer_shows_as_blocked_time():
    pipeline = (sf.source(range(10_000)) | sf.map(functions.double)).configure(prefetch=1)
    for _ in pipeline:
        before = pipeline.stats()
        wait_until(lambda: pipeline.stats().since(before)["map"].blocked_s > 0.1)  # noqa: B023
        break


def test_explain_shows_segments_and_starts_nothing():
    stages = sf.source(range(3)) | sf.map(abs, executor="inline") | sf.map(abs, 3, "process", name="heavy")
    assert "1. source [inline] -> map [inline]" in stages.explain()
    assert "2. heavy [process x3" in stages.explain()
    assert "3. heavy" in stages.configure(fuse=False).explain()


@pytest.mark.parametrize(
    ("load", "workers"),
    [
        (Load(workers=2, busy_workers=2, busy_cores=2, blocked_share=0, wait_share=0.5), 4),
        (Load(workers=8, busy_workers=8, busy_cores=8, blocked_share=0, wait_share=0.5), 8),
        (Load(workers=8, busy_workers=8, busy_cores=0.5, blocked_share=0, wait_share=0.5), 16),
        (Load(workers=8, busy_workers=8, busy_cores=0.5, blocked_share=0, wait_share=0.5, may_wait=False), 8),
        (Load(workers=8, busy_workers=1, busy_cores=1, blocked_share=0.8, wait_share=0), 4),
        (Load(workers=4, busy_workers=2, busy_cores=2, blocked_share=0.5, wait_share=0), 3),
        (Load(workers=2, busy_workers=0.1, busy_cores=0.1, blocked_share=0, wait_share=0.5), 2),
    ],
)
def test_the_tuner_aims_at_the_consumers_pace_with_the_fewest_workers(load, workers):
    assert choose_workers(load, cores=8) == workers


def test_auto_workers_shrink_behind_a_slow_consumer_and_results_stay_the_same(monkeypatch):
    monkeypatch.setattr("streamflow.engine.workers.backends.usable_cores", lambda: 4)
    pipeline = sf.source(range(1000)) | sf.map(functions.double, workers="auto")
    for number, item in enumerate(pipeline):
        assert item == 2 * number
        # The stage's own figure sets the pace, so that the consumer is the slower one however busy the machine is.
        enough_s = pipeline.stats()["map"].blocked_s + 0.1
        wait_until(lambda enough_s=enough_s: pipeline.stats()["map"].blocked_s > enough_s)
        if pipeline.stats()["map"].workers == 1:
            break
    assert 0 < number < 500
