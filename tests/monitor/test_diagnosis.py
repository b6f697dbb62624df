"""The diagnosis is a function of counters, so it is given them, and no verdict depends on how busy this machine is.

The last tests show that real runs count what the verdicts rest on.
"""

import dataclasses
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import streamflow as sf
from streamflow.engine.stats.diagnosis import Cause, find_cause
from tests.monitor.watching import DELAY_S, compute_without_the_gil, keep_the_gil, same, sleep, wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")

SECONDS, CORES = 10.0, 4


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("streamflow.") and hasattr(module, "usable_cores"):
            monkeypatch.setattr(module, "usable_cores", lambda: CORES)


def spent(busy=0.01, *, workers=1, cores=0.0, working=None, items=100, drops=0, **tallies):
    """Return the counters of a stage whose workers were `busy` for that share of the time, and used so many `cores`."""
    working_s = SECONDS * (busy if working is None else working)
    times = {"busy_s": SECONDS * busy * workers, "cpu_s": SECONDS * cores, "worker_s": SECONDS * workers}
    waits = {"working_s": working_s, "starved_s": SECONDS - working_s, "blocked_s": 0.0}
    return times | waits | {"workers": workers, "items": items, "frames": items, "drops": drops, "tallies": tallies}


def counted(pipeline, *, waited=0.95, startup_s=0.0, **stages):
    """Return the stats of `pipeline` with these counters. The stages that aren't named were nearly idle."""
    if not pipeline.stats().stages:
        with pipeline:
            next(iter(pipeline))
    real = pipeline.stats()
    assert stages.keys() <= {stage.name for stage in real.stages}
    given = tuple(dataclasses.replace(stage, **stages.get(stage.name, spent())) for stage in real.stages)
    times = {"elapsed_s": SECONDS, "consumer_wait_s": SECONDS * waited, "startup_s": startup_s}
    return dataclasses.replace(real, stages=given, **times)


def verdict(stats):
    return stats.bottleneck, find_cause(stats)


def around(stage):
    return sf.source(range(4)) | sf.map(same, name="before") | stage | sf.map(same, name="after") | sf.batch(2)


def decoding(video):
    return sf.clips(video, 2, sampling="random") | sf.decode() | sf.resize(32, 32) | sf.batch(1) | sf.map(same)


def test_a_slow_source_is_told_to_give_only_names():
    stats = counted(sf.source(iter(range(4))) | sf.map(same) | sf.batch(2), source=spent(0.98))
    assert verdict(stats) == ("source", Cause.SOURCE)
    assert "load them in map(workers=" in stats.diagnosis


@pytest.mark.parametrize(
    ("counters", "cause", "advice"),
    [
        (spent(0.9, cores=0.9, frames_decoded=100), Cause.DECODING, "more workers than its 1: there are 4 cores"),
        (spent(0.9, cores=0.9, frames_decoded=1500), Cause.DECODING, "decodes 15 frames for each one delivered"),
        (spent(0.9, workers=4, cores=3.6, frames_decoded=100), Cause.DECODING, "More workers will not help"),
        (spent(1, cores=0.05, read_seconds=9.4, open_cpu_seconds=0.1), Cause.STORAGE, "Storage is slow"),
        (spent(1, workers=8, cores=0.4, read_seconds=75, open_cpu_seconds=1), Cause.STORAGE, "Storage is slow"),
        # Opening many small local files counts as reading too, but takes CPU time, on free cores or on crowded ones.
        (spent(1, cores=0.95, read_seconds=7, open_cpu_seconds=6.6), Cause.DECODING, "more workers than its 1"),
        (spent(1, workers=6, cores=1, read_seconds=42, open_cpu_seconds=7), Cause.DECODING, "streamflow prepare"),
    ],
)
def test_slow_decoding_is_told_from_slow_storage(video, counters, cause, advice):
    stats = counted(decoding(video), decode=counters)
    assert verdict(stats) == ("decode", cause)
    assert advice in stats.diagnosis


def test_a_slow_stage_is_named_even_when_it_is_fused_into_decoding(video):
    stats = counted(decoding(video), decode=spent(0.3, cores=1, working=1), resize=spent(0.7, working=1))
    assert verdict(stats) == ("resize", Cause.DECODING)


@pytest.mark.parametrize(
    ("counters", "cause", "advice"),
    [
        (spent(1, cores=1, gil_samples=50, gil_taken=48), Cause.GIL, 'executor="process"'),
        (spent(1, workers=3, cores=0.4, gil_samples=50, gil_taken=48), Cause.GIL, 'executor="process"'),
        (spent(1, cores=1, gil_samples=50, gil_taken=3), Cause.WORKERS, "more workers than its 1."),
        (spent(1, workers=4, cores=3.8, gil_samples=50, gil_taken=3), Cause.CORES, "Every core is busy"),
        # It sleeps, while something else holds the GIL.
        (spent(1, workers=3, cores=0.01, gil_samples=50, gil_taken=48), Cause.WORKERS, "more workers than its 3."),
        # Where the GIL can't be sampled, CPU time must tell.
        (spent(1, workers=4, cores=0.1), Cause.WORKERS, "more workers than its 4."),
        (spent(1, workers=4, cores=1), Cause.GIL, 'executor="process"'),
        (spent(1, workers=4, cores=2), Cause.WORKERS, "more workers than its 4."),
        (spent(1, workers=4, cores=3.8), Cause.CORES, "Every core is busy"),
        (spent(1, workers=4, cores=1) | {"executor": "process"}, Cause.WORKERS, "more workers than its 4."),
        (spent(0, working=1, items=0), Cause.STUCK, "finished no item"),
    ],
)
def test_a_slow_function_is_told_what_holds_it_back(counters, cause, advice):
    stats = counted(around(sf.map(same)), map=counters)
    assert verdict(stats) == ("map", cause)
    assert advice in stats.diagnosis


def test_a_function_that_waits_gets_more_workers_even_when_others_fill_the_cores():
    stats = counted(around(sf.map(same)), before=spent(0.5, workers=8, cores=3.8), map=spent(1, cores=0.02))
    assert verdict(stats) == ("map", Cause.WORKERS)


def test_the_start_of_worker_processes_is_not_held_against_their_stage():
    starting = spent(0.05, working=0.7, items=0) | {"executor": "process", "busy_s": 0.0}
    stats = counted(around(sf.map(same)), startup_s=6.5, before=starting, map=spent(0.35))
    assert verdict(stats) == ("map", Cause.WORKERS)


def test_a_slow_inline_function_is_not_taken_for_the_stages_that_it_holds_up():
    held_up = {name: spent(working=1) for name in ("before", "after")}
    stats = counted(around(sf.map(same, executor="inline")), map=spent(0.97), **held_up)
    assert verdict(stats) == ("map", Cause.EVENT_LOOP)


def test_a_slow_model_is_told_that_it_is_the_ceiling(video):
    assert verdict(counted(decoding(video) | sf.model(same), model=spent(1, cores=4))) == ("model", Cause.MODEL)


def test_a_consumer_that_hardly_waits_is_told_that_the_loader_is_fast_enough(video):
    stats = counted(decoding(video), waited=0.09, decode=spent(0.9, cores=0.9))
    assert verdict(stats) == ("consumer", Cause.CONSUMER)
    assert " ".join(str(stats).split()).endswith("the consumer is the bottleneck; the loader is fast enough.")
    assert verdict(counted(decoding(video), waited=0.11, decode=spent(0.9, cores=0.9))) == ("decode", Cause.DECODING)


@pytest.mark.parametrize(
    ("drops", "busy", "waited", "expected"),
    [
        (0, [0.2, 0.6, 0.15], 0.99, ("live", Cause.ARRIVALS)),
        (70, [0.2, 0.6, 0.15], 0.99, ("map_2", Cause.WORKERS)),
        (70, [0.05, 0.05, 0.05], 0.15, ("consumer", Cause.CONSUMER)),
    ],
)
def test_a_live_pipeline_keeps_up_only_if_it_drops_nothing(video, drops, busy, waited, expected):
    pipeline = sf.live({"door": video}, loop=True) | sf.decode() | sf.map(same) | sf.map(same) | sf.map(same)
    maps = dict(zip(("map", "map_2", "map_3"), map(spent, busy), strict=True))
    assert verdict(counted(pipeline, waited=waited, live=spent(working=1, drops=drops), **maps)) == expected


@pytest.mark.anyio
async def test_served_stages_are_blamed_only_while_requests_queue():
    stages = sf.map(same) | sf.batch(2)
    async with stages.serve() as infer:
        await infer(1)
    assert verdict(counted(stages, requests=spent(working=1), map=spent(0.3))) == ("requests", Cause.ARRIVALS)
    assert verdict(counted(stages, requests=spent(working=1), map=spent(0.95))) == ("map", Cause.WORKERS)


def test_a_pipeline_that_has_not_run_says_so():
    stats = (sf.source([1]) | sf.map(same)).stats()
    assert verdict(stats) == (None, None)
    assert str(stats) == "The pipeline has not run yet."


def test_a_stage_that_never_returns_is_named_while_it_hangs():
    release = threading.Event()
    pipeline = sf.source(range(4)) | sf.map(same) | sf.map(lambda _: release.wait(60), name="hangs") | sf.map(same)
    reader = threading.Thread(target=list, args=(pipeline,))
    reader.start()
    try:
        wait_until(lambda: verdict(pipeline.stats()) == ("hangs", Cause.STUCK), 30)
    finally:
        release.set()
        reader.join()


def after_an_epoch(pipeline):
    with pipeline:
        list(pipeline)
    return pipeline.stats()


@pytest.mark.parametrize("executor", ["thread", "inline", "process"])
def test_sleeping_counts_as_busy_and_computing_as_cpu_time_too(executor):
    stages = sf.map(sleep, executor=executor, name="sleeps") | sf.map(keep_the_gil, name="computes")
    stats = after_an_epoch(sf.source(range(5)) | stages)
    assert min(stats["sleeps"].busy_s, stats["computes"].busy_s, stats["computes"].cpu_s) >= 5 * DELAY_S
    assert stats["sleeps"].cpu_s < 2 * DELAY_S


@pytest.mark.skipif(sys.platform != "linux", reason="the GIL is sampled on Linux only")
@pytest.mark.parametrize(("function", "taken"), [(keep_the_gil, True), (compute_without_the_gil, False)])
def test_the_gil_is_sampled_while_a_function_runs(function, taken):
    with sf.source(range(1500)) | sf.map(function) as pipeline:
        for _ in pipeline:
            if (tallies := pipeline.stats()["map"].tallies).get("gil_samples", 0) >= 8:
                break
    assert (tallies.get("gil_taken", 0) > tallies["gil_samples"] / 2) == taken


@pytest.fixture
def slow_storage(video):
    content = Path(video).read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            time.sleep(0.1)
            start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            body = content[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("workers", [1, 4])
def test_the_wait_for_storage_counts_as_reading_and_not_as_cpu_time(slow_storage, workers):
    urls = [f"{slow_storage}/{number}.mp4" for number in range(4)]
    requests = sf.source(urls) | sf.clips(frames=4, sampling="random")  # for which nothing is fetched ahead
    stage = after_an_epoch(requests | sf.decode(workers=workers))["decode"]
    assert stage.busy_s >= stage.tallies["read_seconds"] >= 4 * 0.1
    assert 0 < stage.tallies["open_cpu_seconds"] <= stage.cpu_s <= stage.busy_s - 4 * 0.1
