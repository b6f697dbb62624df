import gc
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry, Counter, generate_latest

import streamflow as sf
from streamflow.engine.stats.counters import PipelineCounters
from streamflow.monitor.ranks import local_rank
from streamflow.monitor.server import MetricsServer
from tests.conftest import need_module
from tests.monitor.watching import DELAY_S, Scrape, get, same, scrape, sleep

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(autouse=True)
def no_rank(monkeypatch):
    for name in [name for name in os.environ if "RANK" in name or name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def counting(count, name=None):
    pipeline = sf.source(range(count)) | sf.map(same)
    return pipeline.named(name) if name else pipeline


def collected(collector):
    return Scrape(generate_latest(collector).decode())


def test_the_series_match_what_was_delivered_and_carry_on_across_epochs(video):
    pipeline = (sf.clips(video, 4) | sf.decode() | sf.resize(32, 48) | sf.map(sleep, 2) | sf.batch(5)).named("train")
    with sf.serve_metrics(pipeline, port=0) as server:
        assert scrape(server).value("delivered_frames_total", pipeline="train") == 0
        for epoch in (1, 2):
            list(pipeline)
            page = scrape(server)
            assert (
                page.value("delivered_frames_total") == page.value("stage_frames_total", stage="resize") == 40 * epoch
            )
            assert page.value("end_to_end_latency_seconds_count") == page.value("delivered_items_total") == 2 * epoch
            assert page.value("stage_bytes_total", stage="batch") == 40 * epoch * 32 * 48 * 3
    assert page.value("stage_workers", stage="map") == 2
    assert page.value("stage_busy_seconds_total", stage="map") >= 20 * DELAY_S
    assert [page.value("stage_latency_seconds_bucket", stage="map", le=le) for le in ("0.015", "+Inf")] == [0, 20]
    assert page.value("running") == 0


def test_with_none_named_every_pipeline_is_served_and_unnamed_ones_differ():
    with sf.serve_metrics(port=0) as server:
        pipelines = [counting(1001), counting(1002), counting(1003, "twin"), counting(1003, "twin")]
        readers = [iter(pipeline) for pipeline in pipelines]
        for reader in readers:
            next(reader)
        scrape(server)
        for reader in readers:
            list(reader)
        page = scrape(server)
    first, second, twins = (page.labels("delivered_items_total", "pipeline", value=n) for n in (1001, 1002, 1003))
    assert (first, second) == ([pipelines[0].stats().name], [pipelines[1].stats().name])
    assert first != second
    assert twins == ["twin", "twin (2)"]


def test_a_loader_that_is_rebuilt_each_epoch_keeps_one_series_and_is_not_kept_alive():
    collector, kept = sf.metrics_collector(), []
    for count in (2001, 2002, 2003):
        kept.append(counting(count, "rebuilt"))
        list(kept[-1])
        series = [s for s in collected(collector).select("delivered_items_total") if "rebuilt" in s.labels["pipeline"]]
        assert [(sample.labels["pipeline"], sample.value) for sample in series] == [("rebuilt", count)]
    kept.clear()
    gc.collect()
    assert "rebuilt" not in collected(collector).text


def test_the_collector_joins_an_apps_own_registry():
    registry, pipeline = CollectorRegistry(), counting(3, "mine")
    Counter("uploads", "Uploads.", registry=registry).inc()
    registry.register(sf.metrics_collector(pipeline))
    list(pipeline)
    assert registry.get_sample_value("uploads_total") == 1
    assert registry.get_sample_value("streamflow_delivered_items_total", {"pipeline": "mine"}) == 3
    with pytest.raises(ValueError, match="Duplicated"):
        registry.register(sf.metrics_collector())


def test_the_bottleneck_follows_the_last_seconds_and_outlasts_the_epoch(monkeypatch):
    list(pipeline := sf.source(range(3)) | sf.map(same, name="first") | sf.map(same, name="second"))
    real, collector = pipeline.stats(), sf.metrics_collector(pipeline)

    def blamed_after(**seconds):
        """Each stage has been the only one at work for so many seconds."""
        elapsed_s = sum(seconds.values())
        times = {name: dict.fromkeys(("busy_s", "working_s"), seconds.get(name, 0)) for name in ("source", *seconds)}
        stages = tuple(replace(it, worker_s=elapsed_s, items=elapsed_s, **times[it.name]) for it in real.stages)
        total = replace(real, stages=stages, elapsed_s=elapsed_s, consumer_wait_s=elapsed_s, items=elapsed_s)
        monkeypatch.setattr(PipelineCounters, "read", lambda _: total)
        return total.bottleneck, collected(collector).labels("bottleneck", "stage", value=1)

    assert blamed_after(first=60, second=0) == ("first", ["first"])
    assert blamed_after(first=60, second=6) == blamed_after(first=60, second=6) == ("first", ["second"])


def test_errors_and_skips_are_counted_but_no_file_is_named(video, tmp_path):
    (broken := tmp_path / "broken.mp4").write_bytes(b"no video")
    clips = sf.clips([video, broken], 4, sampling="random") | sf.decode(on_error="skip")
    failing = sf.source([1, 0]) | sf.map(lambda item: 1 / item)
    with sf.serve_metrics(clips, failing, port=0) as server:
        list(clips)
        with pytest.raises(ZeroDivisionError):
            list(failing)
        page, (_, tables) = scrape(server), get(server.url.replace("/metrics", "/stats"))
    assert page.value("stage_skips_total", stage="decode") == page.value("stage_errors_total", stage="map") == 1
    assert "decode: 1 skipped" in tables
    assert "broken.mp4" in str(clips.stats())
    assert ".mp4" not in page.text + tables


def test_a_camera_with_no_name_shows_neither_its_file_nor_its_url(video):
    cameras = {"door": video, video: video, "rtsp://admin:hunter2@cam7.example/streamkey": video}
    pipeline = sf.live(cameras, loop=True) | sf.decode()
    assert len(list(itertools.islice(pipeline, 10))) == 10
    stats = pipeline.stats()
    page = collected(sf.metrics_collector(pipeline))
    assert [name.rpartition("-")[0] or name for name in page.labels("source_up", "source")] == [
        "door",
        "file",
        "cam7.example",
    ]
    assert not [secret for secret in ("holiday", "admin", "hunter2", "streamkey") if secret in page.text]
    assert sum(sample.value for sample in page.select("source_delivered_frames_total")) == stats.frames


def test_a_pipeline_with_a_model_is_a_job_whose_consumer_may_wait():
    need_module("torch")
    pipelines = [counting(2), sf.source([1.0]) | sf.batch(1) | sf.model(same)]
    for pipeline in pipelines:
        list(pipeline)
    assert collected(sf.metrics_collector(*pipelines)).labels("info", "kind") == ["loader", "job"]


def test_a_camera_passes_to_the_next_branch_when_the_first_stops(video):
    cameras = sf.live({"door": video}, loop=True)
    pipelines = [cameras.named("first"), cameras.branch().named("second"), sf.live({"door": video}).named("other")]
    collector, readers = sf.metrics_collector(*pipelines), [iter(pipeline) for pipeline in pipelines]
    for reader in readers:
        next(reader)
    page = collected(collector)
    assert page.labels("source_frames_total", "pipeline") == ["first", "other"]
    assert page.labels("source_drops_total", "pipeline") == ["first", "second", "other"]
    readers[0].close()
    assert sorted(collected(collector).labels("source_frames_total", "pipeline")) == ["other", "second"]
    for reader in readers:
        reader.close()


def test_names_stay_text_and_stay_apart():
    names = ['a"} 1\nevil{b="', "back\\slash", "back\nslash", "bad\udc80", "rtsp://me:hunter2@host/a", "日本語"]
    pipeline = sf.source([1]).named(names[0])
    for name in names:
        pipeline |= sf.map(same, name=name)
    list(pipeline)
    with sf.serve_metrics(pipeline, port=0) as server:
        page = scrape(server)
        assert get(server.url.replace("/metrics", "/stats"))[0] == 200
    shown = ['a"} 1_evil{b="', "back_slash", "back_slash (2)", "bad_", "rtsp://***@host/a", "日本語"]
    assert page.labels("stage_items_total", "stage", pipeline=shown[0]) == ["source", *shown]
    assert page.labels("bottleneck", "stage") == ["source", *shown, "consumer"]


def test_it_listens_on_loopback_and_a_port_in_use_is_a_clear_error():
    with sf.serve_metrics(port=0) as server:
        assert server.url == f"http://127.0.0.1:{server.port}/metrics"
        assert server._server.socket.getsockname()[0] == "127.0.0.1"
        with pytest.raises(sf.StreamflowError, match=f"port {server.port}: the port is in use"):
            sf.serve_metrics(port=server.port)
        assert get(server.url.replace("metrics", "other")) == (404, "This server has /, /metrics, /stats, /up.\n")


def test_closing_frees_the_port_and_hangs_up_on_a_silent_client():
    server = sf.serve_metrics(port=0)
    with socket.create_connection(("127.0.0.1", server.port), timeout=5) as silent:
        assert get(server.url)[0] == 200
        server.close()
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("streamflow-scrape")]
        assert silent.recv(1) == b""
    server.close()
    with sf.serve_metrics(port=server.port) as again:
        assert get(again.url)[0] == 200


def test_closing_lets_an_answer_under_way_go_out():
    asked, answers = threading.Event(), []
    server = MetricsServer({"/metrics": lambda: asked.set() or time.sleep(0.4) or b"last"}, "127.0.0.1", 0)
    client = threading.Thread(target=lambda: answers.append(get(server.url)))
    client.start()
    assert asked.wait(30)
    server.close()
    client.join()
    assert answers == [(200, "last")]


def test_each_rank_adds_its_number_to_the_port(monkeypatch):
    with sf.serve_metrics(port=0) as finder:
        free = finder.port
    monkeypatch.setenv("LOCAL_RANK", "3")
    with sf.serve_metrics(port=free - 3) as server:
        assert server.port == free
    with pytest.raises(sf.UsageError, match="65535"):
        sf.serve_metrics(port=65534)


@pytest.mark.parametrize(
    ("variables", "rank", "expected"),
    [
        ({}, None, 0),
        ({}, 5, 5),
        ({"LOCAL_RANK": "1", "SLURM_LOCALID": "0"}, 5, 1),
        ({"LOCAL_RANK": "-1"}, None, 0),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2"}, None, 2),
        ({"SLURM_LOCALID": "1"}, None, 1),
        ({"SLURM_LOCALID": "1", "SLURM_NTASKS": "8"}, 5, 1),
        ({"SLURM_LOCALID": "0", "SLURM_NTASKS": "2"}, 5, 5),
    ],
)
def test_the_rank_comes_from_whatever_started_the_job(monkeypatch, variables, rank, expected):
    group = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: rank is not None,
        get_rank=lambda: rank,
        get_world_size=lambda: 8,
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert local_rank() == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([9000], {}, "Give a port as port="),
        ([], {"port": "9000"}, "port must be a whole number"),
        ([], {"port": -1}, "port must be a whole number"),
        ([], {"linger_s": -1}, "linger_s must be a number"),
        ([], {"host": ""}, "host must be an address"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.serve_metrics(*arguments, **options)


@pytest.mark.slow
def test_the_client_library_loads_on_demand_and_an_open_server_lets_python_exit():
    script = "import sys, streamflow as sf; assert 'prometheus_client' not in sys.modules; sf.serve_metrics(port=0)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
