"""Recording eight 720p cameras over RTSP, against one `ffmpeg -c copy` for each."""

import contextlib
import itertools
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import streamflow as sf
from benchmarks.keyframes import RATE, camera, inputs
from benchmarks.kit import Bench

__all__ = ["inputs", "run"]

_SEGMENT_S, _TICK_S = 4, 0.2


def run(bench: Bench) -> None:
    bench.need(shutil.which("ffmpeg"), "ffmpeg is not on the PATH")
    count = bench.pick(8, 1)
    with camera(bench) as url:
        sides = {
            "record()": partial(_streamflow, url, count, bench.scratch / "streamflow"),
            "ffmpeg -c copy": partial(_ffmpeg, url, count, bench.scratch / "ffmpeg"),
        }
        each, skip = round(count * RATE * _TICK_S), bench.pick(10, 0)
        bench.race("Recording", sides, unit="frames", each=each, together=True, target=1 / 1.5, skip=skip, seconds=16)


def _streamflow(url: str, count: int, folder: Path) -> Iterator[None]:
    cameras = sf.live(dict.fromkeys(map(str, range(count)), url))
    with cameras.record(folder / "{camera}/{time}.mp4", segment_s=_SEGMENT_S):
        yield from _ticks(lambda: all(each.recorded_frames for each in cameras.status().values()))


def _ffmpeg(url: str, count: int, folder: Path) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    reading = ["ffmpeg", "-nostdin", "-v", "error", "-rtsp_transport", "tcp", "-i", url, "-c", "copy"]
    with contextlib.ExitStack() as stack:
        for number in range(count):
            command = [*reading, "-f", "segment", "-segment_time", str(_SEGMENT_S), f"{folder}/{number}-%d.mp4"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield from _ticks(lambda: len(list(folder.glob("*-0.mp4"))) == count)


def _ticks(all_record: Callable[[], bool]) -> Iterator[None]:
    """Both sides get the same frames in the same time, so time stands for them."""
    while not all_record():
        time.sleep(_TICK_S)
    start = time.monotonic()
    for tick in itertools.count(1):
        time.sleep(max(0.0, start + tick * _TICK_S - time.monotonic()))
        yield
