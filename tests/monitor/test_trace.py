import itertools
import json
import os
import tracemalloc
from collections import defaultdict

import anyio
import pytest

import streamflow as sf
from tests.monitor.watching import DELAY_S, same, sleep


def slices(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def names(path, kind):
    return [event["args"]["name"] for event in json.loads(path.read_text()) if event["name"] == kind]


async def look_up(item):
    await anyio.sleep(0.01)
    return item


@pytest.mark.slow
def test_every_item_passes_every_stage_in_order_and_no_row_overlaps(video, tmp_path):
    stages = sf.decode() | sf.resize(32, 32) | sf.map(look_up, 4, name="look up") | sf.map(sleep, 2, "process")
    with (sf.clips(video, 4) | stages | sf.batch(5)).named("train") as pipeline:
        with sf.trace(pipeline, tmp_path / "trace.json"):
            list(pipeline)
        list(pipeline)
    by_item, by_row = defaultdict(list), defaultdict(list)
    for event in sorted(slices(tmp_path / "trace.json"), key=lambda event: event["ts"]):
        by_item[event["args"]["item"]].append(event["name"])
        by_row[event["tid"]].append(event)
        assert event["name"] != "map" or event["dur"] >= DELAY_S * 1e6
    way = ["decode", "resize", "look up", "map"]  # the source plans a video's clips at once
    assert by_item == {item: ["clips"] * (item == 0) + way + ["batch"] * (item % 5 == 0) for item in range(10)}
    for row in by_row.values():
        assert all(one["ts"] + one["dur"] <= later["ts"] + 1e-4 for one, later in itertools.pairwise(row))
    assert len(names(tmp_path / "trace.json", "thread_name")) == len(by_row)
    assert names(tmp_path / "trace.json", "process_name") == ["train"]


def test_small_items_are_traced_one_by_one_even_from_the_middle_of_an_epoch(tmp_path):
    pipeline = sf.source(range(2000)) | sf.map(same, executor="inline", name='odd"\nname')
    items = iter(pipeline)
    assert len(list(itertools.islice(items, 500))) == 500
    with sf.trace(pipeline, tmp_path / "trace.json"):
        list(items)
    traced = [event["args"]["item"] for event in slices(tmp_path / "trace.json") if event["name"] == 'odd"\nname']
    assert traced[-1200:] == list(range(800, 2000))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_trace(tmp_path):
    pipeline = sf.source(range(6000)) | sf.map(same, executor="inline")
    with sf.trace(pipeline, tmp_path / "trace.json"):
        next(iter(pipeline))
        tracemalloc.start()
        try:
            assert sum(1 for _ in pipeline) == 6000
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < (tmp_path / "trace.json").stat().st_size / 2


def test_a_trace_that_reaches_its_limit_says_so(tmp_path):
    pipeline = sf.source(range(50)) | sf.map(same)
    with pytest.warns(RuntimeWarning, match="first 30 of 100"), sf.trace(pipeline, tmp_path / "t.json", max_events=30):
        list(pipeline)
    assert len(slices(tmp_path / "t.json")) == 30


def test_an_error_leaves_a_whole_file(tmp_path):
    pipeline = sf.source([1, 0]) | sf.map(lambda item: 1 / item)
    with pytest.raises(ZeroDivisionError), sf.trace(pipeline, tmp_path / "trace.json"):
        list(pipeline)
    assert [event["args"]["item"] for event in slices(tmp_path / "trace.json") if event["name"] == "map"] == [0, 1]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_reported_at_the_end_and_costs_no_item():
    pipeline = sf.source(range(2000)) | sf.map(same)
    with pytest.raises(sf.StreamflowError, match="cut short: No space"), sf.trace(pipeline, "/dev/full"):
        items = list(pipeline)
    assert len(items) == 2000


def test_misuse_is_refused_before_anything_runs(tmp_path):
    pipeline = sf.source([1])
    with (
        pytest.raises(sf.StreamflowError, match=r"absent.*can't be written"),
        sf.trace(pipeline, tmp_path / "absent/t"),
    ):
        pass
    with pytest.raises(sf.UsageError, match="a pipeline first"), sf.trace("trace.json", pipeline):
        pass
    with sf.trace(pipeline, tmp_path / "a"), pytest.raises(sf.UsageError, match="already"):
        sf.trace(pipeline, tmp_path / "b").__enter__()
