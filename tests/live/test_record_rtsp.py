"""`record` behind a real RTSP server, on cores that another process keeps busy."""

import asyncio
import contextlib
import signal
import subprocess
import sys

import pytest

import streamflow as sf
from benchmarks.kit.cameras import Publisher, RtspServer
from streamflow.system import usable_cores
from tests.conftest import need_program
from tests.footage import make_video
from tests.live.sounding import make_sounding, numbers_in, tone_in
from tests.live.watching import PATIENCE_S, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks"), pytest.mark.slow]

FRAMES, RATE = 150, 50
LIKE_A_CAMERA = {"rate": RATE, "gop": 10, "options": {"bf": "0", "x264-params": "repeat-headers=1"}}
HOG = """if True:
    import hashlib, sys, threading
    def burn():
        while True:
            hashlib.sha256(bytes(2**22))
    for _ in range(int(sys.argv[1])):
        threading.Thread(target=burn, daemon=True).start()
    sys.stdin.read()"""
RECORDER = """if True:
    import sys, streamflow as sf
    cameras = sf.live({"a": sys.argv[1]}, max_backoff_s=0.3)
    cameras.record(sys.argv[2], segment_s=2)
    for clip in cameras | sf.decode():
        print(cameras.status()["a"].received, flush=True)"""


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return make_video(tmp_path_factory.mktemp("camera") / "a.mp4", FRAMES, size=(240, 320), **LIKE_A_CAMERA)


@pytest.fixture
def server(tmp_path):
    with RtspServer(need_program("mediamtx"), tmp_path) as running:
        yield running


@pytest.fixture
def busy_cores():
    with subprocess.Popen([sys.executable, "-c", HOG, str(2 * usable_cores())], stdin=subprocess.PIPE) as hog:
        yield
        hog.kill()


def is_unbroken(numbers):
    return numbers == [(numbers[0] + count) % FRAMES for count in range(len(numbers))]


@pytest.mark.parametrize("ending", ["stop", "remove"])
async def test_every_frame_is_there_once_beside_busy_cores_and_a_stuck_pipeline(
    server, video, tmp_path, busy_cores, ending
):
    cameras = sf.live({"a": server.url("a")}, when_full="block", max_backoff_s=0.3)
    with Publisher(server.url("a"), video, rate=RATE):
        async with cameras.record(tmp_path / "{camera}/{time}.mp4", segment_s=0.6) as recording:
            async with (cameras | sf.decode()).open():
                await until(lambda: cameras.status()["a"].received > 200)
                status = cameras.status()["a"]
            if ending == "remove":
                cameras.remove("a")
                assert await asyncio.to_thread(recording.wait, PATIENCE_S)
    numbers = numbers_in(*recording.files)
    assert is_unbroken(numbers) and len(numbers) >= status.received and len(recording.files) > 5
    assert status.frames < status.received and not status.lost_frames


@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGKILL])
def test_sigterm_loses_nothing_and_after_sigkill_every_file_plays(server, video, tmp_path, busy_cores, kill):
    command = [sys.executable, "-c", RECORDER, server.url("a"), tmp_path / "{camera}/{time}.mp4"]
    with Publisher(server.url("a"), video, rate=RATE), subprocess.Popen(command, stdout=subprocess.PIPE) as recorder:
        try:
            received = next(count for count in map(int, recorder.stdout) if count > 180 and any(tmp_path.glob("a/2*")))
            recorder.send_signal(kill)
            recorder.communicate(timeout=PATIENCE_S)
        finally:
            recorder.kill()
    files = sorted(tmp_path.glob("a/*.mp4"))
    assert recorder.returncode == -kill and all(map(numbers_in, files))
    if kill == signal.SIGTERM:
        assert is_unbroken(numbers := numbers_in(*files)) and len(numbers) >= received
    else:
        assert all(is_unbroken(numbers_in(file)) for file in files)
        assert all(len(sf.Video(file)) for file in files)


async def test_an_outage_ends_the_file_and_the_cameras_return_begins_another(server, video, tmp_path):
    cameras = sf.live({"a": server.url("a")}, max_backoff_s=0.3)
    async with cameras.record(tmp_path / "{camera}/{time}.mp4") as recording:
        for visit in (1, 2):
            with Publisher(server.url("a"), video, rate=RATE):
                enough = cameras.status()["a"].received + 20
                await until(lambda enough=enough: cameras.status()["a"].received > enough)
            await until(lambda visit=visit: len(recording.files) == visit)
    assert all(is_unbroken(numbers_in(file)) for file in recording.files)
    assert len(numbers_in(*recording.files)) == cameras.status()["a"].received


@pytest.mark.parametrize("sound", ["aac", "pcm_mulaw"])
async def test_a_cameras_sound_is_recorded(server, tmp_path, sound):
    source = make_sounding(tmp_path / "a.mov", FRAMES, sound=sound, **LIKE_A_CAMERA)
    sending = ["-v", "error", "-nostdin", "-re", "-stream_loop", "-1", "-i", source, "-c", "copy"]
    command = [need_program("ffmpeg"), *sending, "-f", "rtsp", "-rtsp_transport", "tcp", server.url("a")]
    cameras = sf.live({"a": server.url("a")}, max_backoff_s=0.3)
    with contextlib.ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        async with cameras.record(tmp_path / "{camera}/{time}.mp4") as recording:
            await until(lambda: cameras.status()["a"].received > 100)
    [file] = recording.files
    pitch, seconds = tone_in(file)
    assert pitch == pytest.approx(440, abs=5) and seconds == pytest.approx(len(numbers_in(file)) / RATE, abs=0.7)
