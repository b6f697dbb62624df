"""`live` against a real RTSP server."""

import asyncio
import logging
import signal
import subprocess
import threading
import traceback

import av
import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest

import streamflow as sf
from benchmarks.kit.cameras import Publisher, RtspServer, free_port
from tests.conftest import need_program
from tests.footage import frame_numbers, make_video
from tests.live.relay import ReportingRelay
from tests.live.watching import PATIENCE_S, number_of, read, read_until, seconds_to_stop, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]

RATE = 50
QUICK = {"max_backoff_s": 0.3, "connect_timeout_s": 10}
LIKE_A_CAMERA = {"bf": "0", "x264-params": "repeat-headers=1"}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cameras")
    return [
        make_video(folder / f"{start}.mp4", 50, size=size, rate=RATE, gop=10, start=start, options=LIKE_A_CAMERA)
        for start, size in {0: (64, 96), 1000: (96, 128)}.items()
    ]


@pytest.fixture
def server(tmp_path):
    with RtspServer(need_program("mediamtx"), tmp_path) as running:
        yield running


def is_unbroken(numbers):
    return [(number - numbers[0]) % 50 for number in numbers] == list(range(len(numbers)))


def count_from_one():
    seen = []
    return lambda clip: (seen.append(None), clip.replace(label=len(seen)))[1]


@pytest.mark.slow
async def test_it_comes_back_after_the_server_is_killed_and_begins_anew(server, videos):
    cameras = sf.live({"door": server.url("door")}, **QUICK)
    pipeline = cameras | sf.decode() | sf.window(6) | sf.stateful(count_from_one)
    with Publisher(server.url("door"), videos[0], rate=RATE):
        async with pipeline.open() as clips:
            before = await read(clips, 5)
            assert cameras.status()["door"].state == "live"
            server.kill()
            await until(lambda: "refused" in (cameras.status()["door"].error or ""))
            assert cameras.status()["door"].state == "reconnecting" and not pipeline.stats().sources["door"]["up"]
            await asyncio.to_thread(server.start)
            after = await read_until(clips, lambda clip: clip.first)
            status = cameras.status()["door"]
    assert [clip.label for clip in before] == [1, 2, 3, 4, 5] and after[-1].label == 1
    assert all(is_unbroken(frame_numbers(clip.frames)) for clip in before + after)
    assert (status.state, status.error, status.reconnections) == ("live", None, 1)


@pytest.mark.slow
async def test_a_silent_camera_times_out_and_holds_up_no_other(server, videos):
    cameras = sf.live({name: server.url(name) for name in "ab"}, read_timeout_s=1.5, **QUICK)
    pipeline = cameras | sf.decode() | sf.batch(2, timeout_s=0.01) | sf.unbatch()
    with Publisher(server.url("a"), videos[0], rate=RATE), Publisher(server.url("b"), videos[0], rate=RATE) as b:
        async with pipeline.open() as clips:
            await read_until(clips, lambda clip: all(each.delivered for each in cameras.status().values()))
            b.silent = True
            await read_until(clips, lambda clip: cameras.status()["b"].state == "reconnecting")
            assert "no video for 1.5 s" in cameras.status()["b"].error
            assert sum(clip.path == "a" for clip in await read(clips, 20)) > 15
            b.silent = False
            await read_until(clips, lambda clip: clip.path == "b" and clip.first)
    assert cameras.status()["b"].reconnections == 1


@pytest.mark.slow
async def test_a_refused_password_is_reported_but_never_shown(server, videos, caplog, capfd):
    def restart(password):
        publisher = {"user": "any", "permissions": [{"action": "publish"}]}
        server.kill()
        server.start(
            authInternalUsers=[publisher, {"user": "me", "pass": password, "permissions": [{"action": "read"}]}]
        )

    caplog.set_level(logging.DEBUG)
    restart("other")
    pipeline = sf.live(server.url("door").replace("//", "//me:hunter2@"), max_backoff_s=0.3) | sf.decode()
    failing = pipeline | sf.map(lambda clip: 1 / 0)
    registry = CollectorRegistry()
    registry.register(sf.metrics_collector(pipeline))
    with Publisher(server.url("door"), videos[0], rate=RATE):
        async with pipeline.open() as clips:
            await until(lambda: "password was refused" in (pipeline.status()[server.url("door")].error or ""))
            shown = [pipeline.status(), pipeline.stats(), pipeline.explain(), pipeline, generate_latest(registry)]
            await asyncio.to_thread(restart, "hunter2")
            shown += await read(clips, 3)
        with pytest.raises(ZeroDivisionError) as caught:
            async with failing.open() as clips:
                await read(clips, 1)
    shown += [caplog.text, capfd.readouterr(), traceback.format_exception(caught.value)]
    assert "password was refused" in caplog.text and server.url("door") in repr(shown)
    assert "hunter2" not in repr(shown)


@pytest.mark.slow
async def test_a_new_resolution_starts_new_windows_in_the_same_batches(server, videos):
    stages = sf.decode() | sf.resize(64, 64, keep_original=True) | sf.window(4) | sf.batch(2) | sf.unbatch()
    pipeline = sf.live({"a": server.url("a")}, when_full="block", **QUICK) | stages
    with Publisher(server.url("a"), *videos, rate=RATE):
        async with pipeline.open() as clips:
            seen = await read_until(clips, lambda clip: number_of(clip) < 1000)
            seen += await read_until(clips, lambda clip: number_of(clip) >= 1000)
    assert seen[-1].first and frame_numbers(seen[-1].frames) == [1000, 1001, 1002, 1003]
    for clip in seen:
        assert clip.extras["original"].shape[1:3] == ((64, 96) if number_of(clip) < 1000 else (96, 128))
    assert pipeline.status()["a"].reconnections == 0


async def test_stopping_is_quick_and_leaves_no_thread_when_the_server_freezes(server, videos):
    reading, connecting = (sf.live({"a": server.url("a")}, read_timeout_s=60, connect_timeout_s=60) for _ in range(2))

    def frozen():
        status = reading.status()["a"]
        if status.state == "live":
            server.process.send_signal(signal.SIGSTOP)
        return status.state == "live" and status.since_last_frame_s > 0.3

    with Publisher(server.url("a"), videos[0], rate=RATE):
        assert await seconds_to_stop(reading, frozen) < PATIENCE_S
        assert await seconds_to_stop(connecting, lambda: connecting.status()["a"].since_last_frame_s > 0.3) < PATIENCE_S
        await until(lambda: not any(each.name.startswith("streamflow-camera") for each in threading.enumerate()))
        server.kill()


@pytest.mark.slow
async def test_hls_comes_at_its_own_pace_and_not_in_bursts(server, videos):
    port = free_port()
    server.kill()
    server.start(hls=True, hlsAddress=f"127.0.0.1:{port}", hlsVariant="mpegts", hlsAlwaysRemux=True)
    pipeline = sf.live(f"http://127.0.0.1:{port}/a/index.m3u8", when_full="block", max_backoff_s=0.3) | sf.decode()
    with Publisher(server.url("a"), videos[0], rate=RATE):
        async with pipeline.open() as clips:
            seen = await read(clips, 40)
    assert is_unbroken([number_of(clip) for clip in seen])
    assert seen[-1].extras["arrival"] - seen[0].extras["arrival"] > 0.5 * 39 / RATE


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["rtsps", "https"])
async def test_a_certificate_must_be_trusted(server, videos, tmp_path, scheme):
    key, certificate, port = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem"), free_port()
    request = ["req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=localhost"]
    names = ["-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([need_program("openssl"), *request, *names, "-keyout", key, "-out", certificate], check=True)
    if scheme == "rtsps":
        kind, path, settings = "rtsp", "a", {"rtspEncryption": "optional", "rtspsAddress": f"127.0.0.1:{port}"}
    else:
        kind, path, settings = "hls", "a/index.m3u8", {"hlsEncryption": True, "hlsAddress": f"127.0.0.1:{port}"}
        settings |= {"hls": True, "hlsVariant": "mpegts", "hlsAlwaysRemux": True}
    server.kill()
    server.start(**settings, **{f"{kind}ServerKey": key, f"{kind}ServerCert": certificate})
    camera = {"a": f"{scheme}://localhost:{port}/{path}"}
    with Publisher(server.url("a"), videos[0], rate=RATE):
        async with sf.live(camera, options={"ca_file": certificate}, max_backoff_s=0.3).open() as frames:
            await read(frames, 1)
        async with (wary := sf.live(camera)).open():
            await until(lambda: wary.status()["a"].state == "live" or wary.status()["a"].error)
            assert "certificate" in (wary.status()["a"].error or "")


async def test_branches_share_one_connection(server, videos, tmp_path):
    cameras = sf.live({"a": server.url("a")}, fps=5, **QUICK)
    detector, recorder = cameras | sf.decode(), cameras.branch(when_full="block") | sf.decode()
    with Publisher(server.url("a"), videos[0], rate=RATE):
        async with detector.open(), recorder.open() as clips:  # the detector never asks for a frame
            assert is_unbroken([number_of(clip) for clip in await read(clips, 40)])
    assert (tmp_path / f"mediamtx-{server.port}.log").read_text().count("is reading from path") == 1
    assert detector.status()["a"].drops and not recorder.status()["a"].drops


@pytest.mark.slow
async def test_a_saved_clip_plays_across_reconnections_a_new_size_and_a_death(server, videos, tmp_path):
    cameras = sf.live({"a": server.url("a")}, **QUICK)

    async def send(video):
        frames = cameras.status()["a"].frames
        with Publisher(server.url("a"), video, rate=RATE):
            await until(lambda: cameras.status()["a"].frames > frames + 15)
        await until(lambda: cameras.status()["a"].state == "reconnecting")

    async with cameras.open():
        await until(lambda: cameras.status()["a"].error)
        assert cameras.status()["a"].state == "connecting"
        whole = cameras.save("a", tmp_path / "whole.mp4", after_s=1000)
        for video in (videos[0], videos[0], videos[1]):
            await send(video)
        server.kill()
        dead = await asyncio.wait_for(cameras.save("a", tmp_path / "dead.mp4", before_s=10, after_s=0.1), 30)
    files = await asyncio.wait_for(whole, 30)
    assert [file.name for file in files] == ["whole.mp4", "whole.part2.mp4"]
    (first, times), (second, _) = map(played, files)
    assert len(first) + len(second) == cameras.status()["a"].frames and played(dead[-1])[0] == second
    assert max(first) < 1000 <= min(second) and is_unbroken(second)
    [outage] = np.flatnonzero(np.abs(np.diff(times) - 1 / RATE) > 1e-3) + 1
    assert times[outage] - times[outage - 1] > 0.1 and is_unbroken(first[:outage]) and is_unbroken(first[outage:])


def played(path):
    with av.open(path) as file:
        frames = list(file.decode(video=0))
    return frame_numbers([frame.to_ndarray(format="rgb24") for frame in frames]), [frame.time for frame in frames]


@pytest.mark.parametrize(("behind_s", "believed"), [(29, True), (3600, False)])
async def test_capture_times_come_from_the_senders_clock_if_it_is_set(server, videos, behind_s, believed, caplog):
    with Publisher(server.url("a"), videos[0], rate=RATE), ReportingRelay(server.port, behind_s) as relay:
        pipeline = sf.live({"a": f"rtsp://127.0.0.1:{relay.port}/a"}, when_full="block", **QUICK) | sf.decode()
        async with pipeline.open() as clips:
            before = (await read(clips, 10))[-1]
            age_s = pipeline.status()["a"].frame_age_s
            relay.behind_s += 5  # the camera's clock is corrected
            if believed:
                await read_until(clips, lambda clip: clip.captured_at - clip.times[0] < before.captured_at - 4)
                after = (await read(clips, 1))[0]
                assert after.captured_at - before.captured_at == pytest.approx(
                    after.times[0] - before.times[0] - 5, abs=1e-3
                )
    assert (20 < age_s < 50) if believed else age_s < 20
    assert caplog.text.count("capture times are estimated") == (not believed)
