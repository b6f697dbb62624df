"""Each fault is planted in a real pipeline. The page must name it, and its metrics raise its alert and no other."""

import asyncio
import contextlib
import itertools
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import streamflow as sf
from streamflow.engine.stats.cameras import CameraTrends, camera_fault
from streamflow.monitor.view import compare_ranks
from tests.footage import make_video
from tests.monitor.promtool import carried_on, expect, expect_alerts
from tests.monitor.watching import ENDLESS, on_the_page, reading, same, scrape, sleep, wait_until

pytestmark = [pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("streamflow.monitor.board.TICK_S", 0.1)


def shown(server):
    return next(iter(on_the_page(server)["processes"][0]["pipelines"]), None)


def said(pipeline):
    notes = [pipeline["verdict"], *pipeline["notes"]] if pipeline else []
    return " ".join(f"{note['headline']} {note['details']}" for note in notes)


def watch(pipeline, words, counter="running_seconds_total", **labels):
    """Wait until the page has `words`. Return it, and the metrics from then until `counter` has risen."""
    with sf.serve_metrics(pipeline, port=0) as server:
        wait_until(lambda: words in said(shown(server)))
        first = scrape(server)

        def later():
            page, second = shown(server), scrape(server)
            risen = second.value(counter, **labels) > first.value(counter, **labels)
            agree = second.labels("bottleneck_cause", "cause", value=1) == [page["verdict"]["cause"]]
            return risen and agree and words in said(page) and (page, carried_on(first, second))

        return wait_until(later)


def cameras(video, *names, **options):
    """Files that wait for the pipeline, so that a busy machine loses none of their frames."""
    return sf.live(dict.fromkeys(names, video), **{"loop": True, "when_full": "block", "fps": 5} | options)


def test_cameras_that_keep_up_raise_nothing(video, tmp_path):
    with reading(cameras(video, "door", "yard") | sf.decode() | sf.map(same)) as pipeline:
        page, series = watch(pipeline, "The stages keep up", "delivered_items_total")
    assert [(camera["name"], camera["state"]) for camera in page["cameras"]] == [("door", "live"), ("yard", "live")]
    expect_alerts(series, tmp_path)


def test_a_stage_that_raises_on_every_frame(video, tmp_path):
    def broken(clip):
        raise RuntimeError(sleep("CUDA error"))

    with reading(cameras(video, "door") | sf.decode() | sf.map(broken, on_error="skip", name="detector")) as pipeline:
        page, series = watch(
            pipeline, "'detector' is failing. It raised RuntimeError", "stage_skips_total", stage="detector"
        )
    (stage,) = (stage for stage in page["stages"] if stage["blamed"])
    assert stage["name"] == "detector" and stage["values"][1] >= 0.015  # its calls count, though they fail
    expect_alerts(series, tmp_path, "ManyItemsFailing")


def test_another_task_that_blocks_the_event_loop(video, tmp_path):
    pipeline = sf.live({"door": video}, loop=True) | sf.decode()

    async def main():
        async with pipeline.open() as clips:
            reader = asyncio.ensure_future(anext(clip async for clip in clips if clip is None))
            watching = asyncio.ensure_future(asyncio.to_thread(watch, pipeline, "The event loop is blocked."))
            while not watching.done():
                await asyncio.sleep(0.05)
                time.sleep(1)
            reader.cancel()
            return await watching

    expect_alerts(asyncio.run(main())[1], tmp_path, "EventLoopBlocked")


def test_the_consumers_own_step_is_no_blocked_loop():
    pipeline = sf.source(range(3)) | sf.map(same)

    async def main():
        async with pipeline.open() as items:
            async for _ in items:
                time.sleep(0.3)

    asyncio.run(main())
    stats = pipeline.stats()
    assert stats.loop_blocked_s <= stats.consumer_wait_s < stats.elapsed_s - 0.89


def test_one_cameras_tracker_that_hangs(video, tmp_path):
    release = threading.Event()

    def tracker(camera):
        return lambda clip: camera == "yard" and release.wait(100)

    line = cameras(video, "door", "yard") | sf.decode() | sf.stateful(tracker, workers=2)
    with reading(line, release) as pipeline:
        page, series = watch(pipeline, "Stage 'stateful' is stuck on camera 'yard'.", "delivered_items_total")
        wait_until(lambda: pipeline.status()["yard"].lag_s > page["cameras"][1]["lag_s"] + 0.5)
    (door, yard), (stage,) = page["cameras"], (stage for stage in page["stages"] if stage["blamed"])
    assert (door["state"], yard["state"]) == ("live", "stuck")
    assert stage["values"][3] > 0.1
    expect_alerts(series, tmp_path, "CameraStuck")


def test_event_clips_that_fail_to_save(video, tmp_path):
    source = cameras(video, "door")

    def save(clip):
        source.save("door", f"{video}/under a file.mp4", before_s=0.1, after_s=0.1)

    with reading(source | sf.decode() | sf.map(save)) as pipeline:
        page, series = watch(pipeline, "Video of 'door' has not been saved.", "source_failed_saves_total")
    assert "event clips failed to save" in page["cameras"][0]["why"]
    assert "event clips failed to save" in str(pipeline.stats())
    expect_alerts(series, tmp_path, "ClipsNotSaved")


def test_a_camera_that_is_only_recorded_and_is_down(video, tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        source = sf.live({"gate": f"rtsp://127.0.0.1:{refusing.getsockname()[1]}/live"})
        with sf.serve_metrics(source, port=0) as server, source.record(tmp_path / "{camera}/{time}.mp4"):
            wait_until(lambda: "refused" in str(shown(server)))
            assert "'gate' is down." in said(shown(server))
            series = carried_on(scrape(server), scrape(server))
    expect_alerts(series, tmp_path, "CameraDown")


def test_a_camera_that_keeps_losing_its_connection(tmp_path):
    picture = make_video(tmp_path / "frame.mjpeg", 1, codec="mjpeg").read_bytes()

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            head = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n"
            part = b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (len(picture), picture)
            with contextlib.suppress(OSError):
                self.wfile.write(head + 5 * part)

    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        with reading(sf.live({"door": f"http://127.0.0.1:{server.server_port}/"}, max_backoff_s=0.1)) as pipeline:
            page, series = watch(pipeline, "'door' is flapping.", "source_reconnections_total")
        server.shutdown()
    assert "It has reconnected" in page["cameras"][0]["why"]
    expect(series, {'group(ALERTS{alertname="StreamflowCameraFlapping", alertstate="firing"})': {"{}": 1}}, tmp_path)


def test_a_picture_that_freezes(tmp_path, monkeypatch):
    monkeypatch.setattr("streamflow.engine.stats.cameras.FROZEN_S", 0.1)
    still = make_video(tmp_path / "still.mp4", 500, gop=5, draw=lambda _, size: np.full((*size, 3), 90, np.uint8))
    with reading(cameras(str(still), "door") | sf.decode()) as pipeline:
        page, series = watch(pipeline, "The picture of 'door' is frozen.", "delivered_items_total")
    assert page["cameras"][0]["state"] == "frozen"
    expect_alerts(series, tmp_path, "CameraFrozen")


def test_requests_that_time_out(tmp_path):
    async def slow(item):
        await asyncio.sleep(0.2)

    stages = sf.map(slow, workers=1000)

    async def main():
        async with stages.serve(timeout_s=0.05, max_pending=1000) as infer:
            arguments = stages, "of the requests time out", "stage_timeouts_total"
            watching = asyncio.ensure_future(asyncio.to_thread(watch, *arguments, stage="requests"))
            while not watching.done():
                with contextlib.suppress(TimeoutError):
                    await infer(1)
            return await watching

    page, series = asyncio.run(main())
    assert page["unanswered"] > 0.5
    expect_alerts(series, tmp_path, "RequestsTimingOut")


def test_a_loader_that_is_stuck(tmp_path):
    release = threading.Event()
    with reading(sf.source(ENDLESS) | sf.map(lambda _: release.wait(100), name="hangs"), release) as pipeline:
        page, series = watch(pipeline, "Stage 'hangs' is stuck.")
    assert page["stalled"]
    expect_alerts(series, tmp_path, "PipelineStalled")


def readings(rates, **figures):
    """Return a camera's figures after it has sent so many frames in each second."""
    trends = CameraTrends()
    for second, frames in enumerate(itertools.accumulate(rates), 1):
        camera = {"up": 1, "received": frames, "up_s": second, "held_s": 0, "still_s": 0, "reconnections": 0}
        last = trends.add_to({"door": camera | {key: value(second) for key, value in figures.items()}}, second)
    return last["door"]


@pytest.mark.parametrize(
    ("rates", "fault"),
    [
        ([25] * 15 + [2.5] * 3600, "camera_slow"),
        ([25] * 15 + [2.5] * 60 + [25] * 10, None),
        ([25] * 15 + [12.5] * 60, None),
        ([25, 1000] + [25] * 60, None),  # it began with a backlog
        ([1, 0, 0, 0, 0, 0, 0, 0, 0, 0] * 100, None),
    ],
)
def test_a_camera_is_slow_only_against_a_rate_that_it_has_kept_up(rates, fault):
    assert camera_fault(readings(rates)) == fault


def test_a_camera_that_a_full_branch_holds_up_is_not_slow():
    assert camera_fault(readings([25] * 15 + [2.5] * 600, held_s=lambda second: 0.9 * max(0, second - 15))) is None


def test_only_recent_reconnections_are_flaps():
    assert readings([25] * 200, reconnections=lambda second: second // 60)["flaps"] == 3
    assert readings([25] * 900, reconnections=lambda second: min(3, second // 60))["flaps"] == 0


@pytest.mark.parametrize(
    ("figures", "slowest"),
    [
        ([(0.02, 500), (0.6, 500), (0.03, 500)], "1"),
        ([(0.9, 500), (0.9, 510), (0.9, 200)], "2"),
        ([(0.4, 500), (0.5, 480), (0.45, 510)], None),
    ],
)
def test_the_slowest_rank_is_the_one_that_waits_or_else_the_one_that_gets_least(figures, slowest):
    train = {"name": "train", "kind": "loader", "unit": "frames", "running": True, "verdict": {"headline": ""}}
    ranks = [
        {"name": str(rank), "rank": rank, "state": "live", "pipelines": [train | {"wait": wait, "rate": rate}]}
        for rank, (wait, rate) in enumerate(figures)
    ]
    assert compare_ranks(ranks).get("slowest") == slowest
