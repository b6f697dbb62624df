"""What the exporter says of a pipeline that crashed, and of a program that ends."""

import asyncio
import contextlib
import gc
import http.client
import threading
import time

import pytest
from prometheus_client import generate_latest

import streamflow as sf
from streamflow.monitor import farewell
from tests.monitor.watching import ENDLESS, Scrape, scrape, wait_until

pytestmark = pytest.mark.usefixtures("no_leaks")


def crashes(name, *pipelines):
    return Scrape(generate_latest(sf.metrics_collector(*pipelines)).decode()).labels(
        "crash_age_seconds", "error", pipeline=name
    )


def scrape_as_prometheus(server, timeout_s="60"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request("GET", "/metrics", headers={"X-Prometheus-Scrape-Timeout-Seconds": timeout_s})
        response = connection.getresponse()
        page = Scrape(response.read().decode())
    wait_until(lambda: not any(thread.name == "streamflow-scrape" for thread in threading.enumerate()))
    return page


@contextlib.contextmanager
def ending(server, error=None):
    """End the server's `with` block on another thread, and yield that thread once it is waiting."""

    def leave():
        with contextlib.suppress(BaseException), server:
            if error:
                raise error

    waits, wait = threading.Event(), server._server.farewell._scraped.wait
    server._server.farewell._scraped.wait = lambda seconds: waits.set() or wait(seconds)
    thread = threading.Thread(target=leave, daemon=True)
    thread.start()
    assert waits.wait(30)
    yield thread
    thread.join(30)
    assert not thread.is_alive()


def test_a_crash_is_reported_after_its_pipeline_has_gone_and_names_no_file():
    def read(item):
        raise OSError("/secret/holiday.mp4")

    with pytest.raises(OSError, match="secret"):
        list((sf.source([1]) | sf.map(read)).named("rtsp://me:hunter2@host/crashed"))
    gc.collect()
    assert crashes("rtsp://***@host/crashed") == ["OSError"]
    assert crashes("rtsp://***@host/crashed", sf.source([1]).named("another")) == []


def test_neither_an_early_end_nor_a_failed_request_is_a_crash():
    pipeline = sf.source(ENDLESS).named("left early")
    for _ in pipeline:
        break
    reader = iter(pipeline)
    next(reader)
    pipeline.close()
    with pytest.raises(sf.StreamflowError, match="closed"):
        list(reader)

    async def ask():
        async with sf.map(lambda item: 1 / item).named("asked").serve() as infer:
            with pytest.raises(ZeroDivisionError):
                await infer(0)

    asyncio.run(ask())
    assert crashes("left early") == crashes("asked") == []


@pytest.mark.parametrize(
    ("error", "finished"),
    [(None, 1), (SystemExit(0), 1), (KeyboardInterrupt(), 1), (SystemExit(2), 0), (MemoryError(), 0)],
)
def test_closing_waits_to_tell_prometheus_how_the_program_ended(error, finished):
    server = sf.serve_metrics(port=0, linger_s=100)
    assert scrape_as_prometheus(server).value("process_finished") == 0
    with ending(server, error):
        assert scrape_as_prometheus(server).value("process_finished") == finished


def test_only_an_answer_that_prometheus_got_in_time_ends_the_wait(monkeypatch):
    monkeypatch.setattr(farewell, "_GRACE_S", 100)
    server = sf.serve_metrics(port=0, linger_s=100)
    scrape_as_prometheus(server)
    with ending(server) as thread:
        scrape(server)
        scrape_as_prometheus(server, timeout_s="1e-9")
        thread.join(0.3)
        assert thread.is_alive()
        scrape_as_prometheus(server)


@pytest.mark.parametrize(
    ("linger_s", "ago_s", "wait_s"),
    [
        (30, [], None),
        (0, [2, 1], None),
        (30, [70, 10], None),  # not due for 50 s
        (30, [100, 40], 32),
        (30, [20, 5], 32),
        (30, [1, 0], 5),
        (30, [0], 32),  # its interval is unknown
        (30, [61, 60], -55),  # it has gone
    ],
)
def test_the_wait_is_bounded_and_only_for_a_prometheus_that_is_due(monkeypatch, linger_s, ago_s, wait_s):
    monkeypatch.setattr(farewell, "time", type("Clock", (), {"monotonic": lambda: 1000.0, "time": time.time}))
    last, waits = farewell.Farewell(linger_s), []
    monkeypatch.setattr(last._scraped, "wait", waits.append)
    for ago in ago_s:
        last.note_scrape("127.0.0.1", 1000.0 - ago, in_time=True)
    last.say(None)
    assert waits == ([] if wait_s is None else [wait_s])


def test_a_scrape_is_answered_where_no_thread_can_start_as_at_exit(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    with sf.serve_metrics(port=0) as server, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert scrape(server).value("process_finished") == 0
