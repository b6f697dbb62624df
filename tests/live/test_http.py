"""`live` against HTTP servers, good and bad."""

import asyncio
import contextlib
import http.server
import threading
import time
from pathlib import Path

import av
import av.container.core
import numpy as np
import pytest

import streamflow as sf
from tests.footage import make_video
from tests.live.watching import PATIENCE_S, number_of, read, read_all, seconds_to_stop, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(time.monotonic())
        with contextlib.suppress(ConnectionError):
            if self.path == "/mute":
                self.server.closing.wait()
            elif self.path == "/mjpeg":
                self.send_pictures()
            elif self.path == "/growing.m3u8":
                self.send_playlist()
            else:
                time.sleep(self.server.delay_s)
                super().do_GET()

    def send_playlist(self):
        """It has one more segment each time, and is closed after the last."""
        self.server.listed += 1
        names = sorted(path.name for path in Path(self.directory).glob("*.ts"))
        lines = [
            "#EXTM3U",
            "#EXT-X-TARGETDURATION:1",
            *(f"#EXTINF:0.2,\n{name}" for name in names[: self.server.listed]),
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write("\n".join([*lines, "#EXT-X-ENDLIST\n" * (self.server.listed > len(names))]).encode())

    def send_pictures(self):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=cut")
        self.end_headers()
        with av.open(f"{self.directory}/pictures.avi") as file:
            for packet in (each for each in file.demux() if each.size):
                self.wfile.write(b"--cut\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % packet.size)
                self.wfile.write(bytes(packet) + b"\r\n")
                time.sleep(0.01)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=tmp_path)) as server:
        server.requests, server.closing, server.delay_s, server.listed = [], threading.Event(), 0, 1
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.slow
async def test_an_mjpeg_camera_is_read_and_connected_to_again(web, tmp_path):
    make_video(tmp_path / "pictures.avi", 30, codec="mjpeg")
    pipeline = sf.live({"a": f"{web.url}/mjpeg"}, when_full="block") | sf.decode()
    async with pipeline.open() as clips:
        seen = await read(clips, 31)
    assert [(number_of(clip), clip.first) for clip in seen] == [(n % 30, n % 30 == 0) for n in range(31)]
    arrivals = [clip.extras["arrival"] for clip in seen]  # a frame's time is when it came, between two of these
    assert arrivals[28] - arrivals[0] <= seen[29].times[0] <= arrivals[29] - web.requests[0]
    assert pipeline.status()["a"].reconnections == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.m3u8", {"hls_time": "0.1", "hls_list_size": "0"})]
)
def test_a_recording_on_the_web_plays_in_real_time_to_its_end(web, tmp_path, name, options):
    make_video(tmp_path / name, 40, rate=100, container_options=options)
    start = time.monotonic()
    assert [number_of(clip) for clip in sf.live(f"{web.url}/{name}", when_full="block") | sf.decode()] == [*range(40)]
    assert time.monotonic() - start >= 0.39


@pytest.mark.slow
async def test_a_growing_playlist_gives_each_frame_once_and_no_burst_after_a_late_segment(web, tmp_path):
    make_video(tmp_path / "a.m3u8", 60, rate=50, gop=10, container_options={"hls_time": "0.2", "hls_list_size": "0"})
    web.delay_s = 0.06  # three frames
    pipeline = sf.live({"a": f"{web.url}/growing.m3u8"}, when_full="block") | sf.decode()
    async with pipeline.open() as clips:
        seen = await read_all(clips)
    assert list(map(number_of, seen)) == list(range(60)) and pipeline.status()["a"].state == "ended"
    assert np.diff([clip.extras["arrival"] for clip in seen]).min() > 0.75 / 50


@pytest.mark.slow
async def test_attempts_back_off_and_are_logged_once(web, caplog):
    cameras = sf.live({"a": f"{web.url}/gone"})
    async with cameras.open() as clips:
        waiting = asyncio.ensure_future(anext(clips))
        await until(lambda: len(web.requests) >= 3)
        waiting.cancel()
        assert "404" in cameras.status()["a"].error and "No frames come from 'a'" in cameras.stats().diagnosis
    first, second, third = web.requests[:3]
    assert second - first > 0.18 and third - second > 0.37
    assert caplog.text.count("Camera 'a' is down") == 1


async def test_a_server_that_never_answers_times_out_and_holds_up_no_other(web, short):
    pipeline = sf.live({"mute": f"{web.url}/mute", "good": short}, loop=True, connect_timeout_s=0.3) | sf.decode()
    async with pipeline.open() as clips:
        assert {clip.path for clip in await read(clips, 5)} == {"good"}
        await until(lambda: pipeline.status()["mute"].error == "no answer within 0.3 s.")


async def test_stopping_or_removing_in_mid_connect_ends_the_thread(web):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("streamflow-camera")]

    cameras = sf.live({"a": f"{web.url}/mute"}, connect_timeout_s=100)
    assert await seconds_to_stop(cameras, lambda: web.requests) < PATIENCE_S
    await until(lambda: not threads())
    async with cameras.open():
        await until(lambda: len(web.requests) == 2)
        cameras.remove("a")
        await until(lambda: not threads())
    assert av.container.core.time is time


@pytest.mark.slow
async def test_stopping_a_camera_leaves_the_hosts_own_time_outs_alone(web):
    cameras = sf.live(f"{web.url}/mute")
    start = time.monotonic()
    own = asyncio.create_task(asyncio.to_thread(av.open, f"{web.url}/mute", timeout=1))
    await seconds_to_stop(cameras, lambda: len(web.requests) == 2)
    with pytest.raises(av.ExitError):
        await own
    assert time.monotonic() - start >= 1


@pytest.mark.slow
def test_a_local_playlist_opens_no_connection(web, tmp_path):
    (playlist := tmp_path / "a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{web.url}/a.ts\n")
    with pytest.raises(sf.VideoError, match="playlist"):
        list(sf.live(playlist))
    assert not web.requests


async def test_a_playlist_on_the_web_opens_no_local_file(web, tmp_path):
    private = make_video(tmp_path / "private.ts")
    (tmp_path / "a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile:{private}\n#EXT-X-ENDLIST\n")
    cameras = sf.live({"a": f"{web.url}/a.m3u8"})
    async with cameras.open():
        await until(lambda: cameras.status()["a"].error or cameras.status()["a"].frames)
        assert (cameras.status()["a"].state, cameras.status()["a"].frames) == ("connecting", 0)


async def test_an_absent_device_is_waited_for():
    cameras = sf.live({"usb": "/dev/video-absent"})
    async with cameras.open():
        await until(lambda: cameras.status()["usb"].error)
        assert cameras.status()["usb"].state == "connecting" and not cameras.stats().sources["usb"]["has_connected"]
        assert "No such file" in cameras.status()["usb"].error
