"""Real pipelines with one slow part each. The verdicts must hold on a busy machine too."""

import asyncio
import dataclasses
import re
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import streamflow as sf
from streamflow.engine.stats import diagnosis
from streamflow.engine.stats.diagnosis import Cause, find_cause
from tests.footage import make_video
from tests.monitor.watching import ENDLESS, compute_without_the_gil, keep_the_gil, read_for, same, sleep, wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")


def verdict(stats):
    return stats.bottleneck, find_cause(stats)


def around(stage):
    return sf.source(ENDLESS) | sf.map(same, name="before") | stage | sf.map(same, name="after") | sf.batch(2)


def test_a_slow_source_is_told_to_give_only_names():
    stats = read_for(sf.source(sleep(item) for item in ENDLESS) | sf.map(same) | sf.batch(2), 0.3)
    assert verdict(stats) == ("source", Cause.SOURCE)
    assert "load them in map(workers=" in stats.diagnosis


def test_a_slow_decoder_is_told_to_decode_less(tmp_path):
    heavy = str(make_video(tmp_path / "heavy.mp4", 30, size=(240, 320), gop=30))
    clips = sf.clips([heavy] * 2000, 1, sampling="random", group_size=1)
    pipeline = clips | sf.decode(workers=1) | sf.resize(32, 32) | sf.batch(4) | sf.map(same)
    stats = read_for(pipeline, 0.5)
    assert verdict(stats) == ("decode", Cause.DECODING)
    assert "streamflow prepare" in stats.diagnosis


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


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_slow_storage_is_not_taken_for_slow_decoding(slow_storage, workers):
    urls = [f"{slow_storage}/{number}.mp4" for number in range(4 * workers)]
    stats = read_for(sf.clips(urls, 4, sampling="random") | sf.decode(workers=workers) | sf.resize(32, 32), 60)
    assert verdict(stats) == ("decode", Cause.STORAGE)
    assert "Storage is slow" in stats.diagnosis


@pytest.mark.parametrize("workers", [1, 6])
def test_opening_many_small_local_files_is_not_taken_for_slow_storage(video, tmp_path, workers):
    for number in range(300):
        shutil.copy(video, tmp_path / f"{number}.mp4")
    stats = read_for(sf.clips(tmp_path, 2, sampling="keyframe") | sf.decode(workers=workers) | sf.batch(4), 0.5)
    assert verdict(stats) == ("decode", Cause.DECODING)


@pytest.mark.skipif(sys.platform != "linux", reason="the GIL is sampled on Linux only")
@pytest.mark.parametrize("workers", [1, 3])
def test_a_function_that_holds_the_gil_is_sent_to_processes(workers):
    stats = read_for(around(sf.map(keep_the_gil, workers)), 1.0)
    assert verdict(stats) == ("map", Cause.GIL)
    assert 'executor="process"' in stats.diagnosis


@pytest.mark.parametrize("workers", [1, 3])
def test_a_function_that_computes_without_the_gil_is_not(workers):
    stats = read_for(around(sf.map(compute_without_the_gil, workers)), 0.8)
    assert verdict(stats) in (("map", Cause.WORKERS), ("map", Cause.CORES))


@pytest.mark.parametrize(("workers", "executor"), [(1, "thread"), (3, "thread"), (1, "process")])
def test_a_function_that_sleeps_gets_more_workers(workers, executor):
    stats = read_for(around(sf.map(sleep, workers, executor)), 0.4)
    assert verdict(stats) == ("map", Cause.WORKERS)
    assert stats.diagnosis.endswith(f"more workers than its {workers}.")


def test_a_slow_inline_function_is_not_taken_for_the_stages_that_it_holds_up():
    assert verdict(read_for(around(sf.map(sleep, executor="inline")), 0.3)) == ("map", Cause.EVENT_LOOP)


def test_a_slow_consumer_is_told_that_the_loader_is_fast_enough(video):
    stats = read_for(sf.clips([video] * 100, 4) | sf.decode() | sf.batch(2), 0.5, step_s=0.08)
    assert verdict(stats) == ("consumer", Cause.CONSUMER)
    assert " ".join(str(stats).split()).endswith("the consumer is the bottleneck; the loader is fast enough.")


def test_a_stage_that_never_returns_is_named_while_it_hangs():
    release = threading.Event()
    pipeline = sf.source(range(4)) | sf.map(same) | sf.map(lambda _: release.wait(60), name="hangs") | sf.map(same)
    reader = threading.Thread(target=list, args=(pipeline,))
    reader.start()
    try:
        wait_until(lambda: (stats := pipeline.stats()).stages and stats.stages[-2].working_s > 0.5)
        assert verdict(pipeline.stats()) == ("hangs", Cause.STUCK)
    finally:
        release.set()
        reader.join()


def test_full_cores_and_a_gil_that_was_not_sampled_are_told_from_the_cpu_time(monkeypatch):
    monkeypatch.setattr(diagnosis, "usable_cores", lambda: 4)
    stats = read_for(sf.source(range(5)) | sf.map(sleep), 60)

    def using(cores):
        stage = dataclasses.replace(stats["map"], cpu_s=cores * stats.elapsed_s, busy_s=4 * stats.elapsed_s, tallies={})
        return find_cause(dataclasses.replace(stats, stages=(stats["source"], stage)))

    assert [using(0.1), using(1.0), using(2.0), using(3.8)] == [Cause.WORKERS, Cause.GIL, Cause.WORKERS, Cause.CORES]


@pytest.mark.parametrize(
    ("fps", "delays_s", "step_s", "expected"),
    [
        (5, [0.0], 0, ("live", Cause.ARRIVALS)),
        (25, [0.03, 0.09, 0.03], 0, ("map_2", Cause.WORKERS)),
        (25, [0.02], 0.12, ("consumer", Cause.CONSUMER)),
    ],
)
def test_a_live_pipeline_keeps_up_only_if_it_drops_nothing(video, fps, delays_s, step_s, expected):
    pipeline = sf.live({"door": video}, loop=True, fps=fps) | sf.decode()
    for delay_s in delays_s:
        pipeline |= sf.map(lambda clip, delay_s=delay_s: time.sleep(delay_s) or clip)
    assert verdict(read_for(pipeline, 0.5, step_s=step_s, fewest=4)) == expected


@pytest.mark.anyio
async def test_served_stages_are_blamed_only_while_requests_queue():
    stages = sf.map(sleep) | sf.batch(2)
    async with stages.serve() as infer:
        await asyncio.gather(*map(infer, range(30)))
        crowded = stages.stats()
        await asyncio.sleep(0.2)
        assert verdict(stages.stats().since(crowded)) == ("requests", Cause.ARRIVALS)
    assert verdict(crowded) == ("map", Cause.WORKERS)


def test_a_pipeline_that_has_not_run_says_so():
    stats = (sf.source([1]) | sf.map(same)).stats()
    assert verdict(stats) == (None, None)
    assert str(stats) == "The pipeline has not run yet."
