"""The guide's own service, against a real server, while cameras and that server are killed."""

import asyncio
import contextlib
import re
from pathlib import Path

import numpy as np
import pytest

import streamflow as sf
from benchmarks.kit.cameras import Publisher, RtspServer
from streamflow.video.write import streams
from tests.conftest import need_module, need_program
from tests.footage import draw_frame, make_video
from tests.live.watching import read_until, until
from tests.write.playing import play

torch = need_module("torch")
pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("no_leaks")]

GUIDE = (Path(__file__).parents[2] / "docs/guides/cameras.md").read_text()
CODE = re.search(r"## A whole service\n.*?```python\n(.*?)```", GUIDE, re.DOTALL)[1]
FRAMES = 40


def draw_scene(number, size):
    """A red thing crosses the bottom of the picture in most of each round."""
    picture = draw_frame(number, size)
    picture[68:] = 90
    if number % 100 >= 10:
        picture[72:84, 3 * (number % 100) : 3 * (number % 100) + 16] = 255, 0, 0
    return picture


class RedDetector(torch.nn.Module):
    calls = 0

    def forward(self, frames):
        self.calls += 1
        if self.calls in (3, 4):  # a batch, and then its first row alone
            raise ValueError("a bad frame")
        red = (frames[:, 0, ..., 0] > 200) & (frames[:, 0, ..., 1] < 60)
        places = [each.nonzero().flip(1) for each in red]
        return torch.stack([torch.cat([at.amin(0), at.amax(0)]) if len(at) else torch.zeros(4) for at in places])


def is_annotated(frames):
    return bool(((frames[..., 1] > 180) & (frames[..., 0] < 110) & (frames[..., 2] < 110)).any())


async def watch(server, camera):
    """Wait until a viewer of the camera's annotated stream sees the tracker's marks."""
    async with (sf.live(server.url(f"annotated/{camera}"), max_backoff_s=0.2) | sf.decode()).open() as clips:
        await read_until(clips, lambda clip: is_annotated(clip.frames))


def test_the_code_fits_one_screen():
    assert len(CODE.splitlines()) <= 45


@pytest.mark.slow
async def test_every_output_plays_after_a_camera_and_the_server_were_killed(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(streams, "_MAX_BACKOFF_S", 0.2)
    exec(CODE, guide := {})
    starts = {"door": 0, "yard": 100}
    options = {
        "size": (90, 160),
        "gop": 5,
        "draw": draw_scene,
        "options": {"bf": "0", "x264-params": "repeat-headers=1"},
    }
    videos = {name: make_video(f"in/{name}.mp4", FRAMES, start=start, **options) for name, start in starts.items()}

    def files(pattern):
        return sorted(tmp_path.glob(f"{pattern}/*.mp4"))

    def have_files(count, *cameras):
        return lambda: all(
            len(files(f"{kind}/{name}")) >= count for kind in ("annotated", "recorded") for name in cameras
        )

    with contextlib.ExitStack() as stack:
        server, camera_server = (stack.enter_context(RtspServer(need_program("mediamtx"), tmp_path)) for _ in range(2))
        urls = {name: camera_server.url(name) for name in starts}
        stack.enter_context(Publisher(urls["yard"], videos["yard"], rate=25))
        service = asyncio.ensure_future(guide["serve_cameras"](urls, RedDetector(), server.url("").rstrip("/")))
        try:
            with Publisher(urls["door"], videos["door"], rate=25):
                await asyncio.gather(watch(server, "door"), watch(server, "yard"))
                await until(have_files(1, "door", "yard"))
            await watch(server, "yard")  # while the door's camera is dead
            stack.enter_context(Publisher(urls["door"], videos["door"], rate=25))
            await until(have_files(2, "door"))

            server.kill()  # before the cameras' own, since only a frame that is sent shows that it is gone
            await until(lambda: all(f"annotated/{name} are lost" in caplog.text for name in starts))
            camera_server.kill()
            await until(lambda: "Camera 'yard' is down" in caplog.text)
            events = len(files("events"))
            await asyncio.gather(asyncio.to_thread(server.start), asyncio.to_thread(camera_server.start))
            await asyncio.gather(watch(server, "door"), watch(server, "yard"))
            await until(lambda: have_files(3, "door")() and have_files(2, "yard")() and len(files("events")) > events)
            assert not service.done()
        finally:
            service.cancel()
            await asyncio.wait([service], timeout=60)
        assert service.cancelled()

    assert "'model' skipped item" in caplog.text
    for name, start in starts.items():
        for file in files(f"recorded/{name}"):
            numbers, _ = play(file)
            assert set(np.diff(numbers) % FRAMES) <= {1} and start <= numbers[0] < start + FRAMES
        for file in files(f"annotated/{name}"):
            numbers, times = play(file)
            assert all(start <= number < start + FRAMES for number in numbers)
            # A connection's first frame may come with no timestamp.
            assert np.array_equal(np.rint(np.diff(times[1:]) * 25) % FRAMES, np.diff(numbers[1:]) % FRAMES)
        assert any(is_annotated(clip.frames) for clip in sf.clips(files(f"annotated/{name}"), 8) | sf.decode())
    assert {play(file)[0][0] // 100 for file in files("events")} == {0, 1}
