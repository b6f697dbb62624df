"""Eight 360p cameras at 15 frames a second over RTSP, against one OpenCV thread for each camera."""

import contextlib
import os
import queue
import shutil
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.cameras import Publisher, RtspServer
from streamflow.bench.workloads.sample import camera_bit_rate, scene

_SIZE, _RATE, _SIDE = (640, 360), 15, 224
_RESIZES = {"Not resized": None, "To 224×224, bilinear": "bilinear", "To 224×224, by area": "area"}


def inputs(bench: Bench) -> Path:
    return bench.made("camera of 360p.mp4", _film)


def run(bench: Bench) -> None:
    bench.need(program := shutil.which("mediamtx"), "mediamtx, the RTSP server, is not on the PATH")
    count, ages = bench.pick(8, 2), []
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(RtspServer(str(program), bench.scratch))
        cameras = {f"camera-{number}": server.url(f"camera-{number}") for number in range(count)}
        for number, url in enumerate(cameras.values()):
            stack.enter_context(Publisher(url, inputs(bench), rate=_RATE, phase=number / count))
        for title, resize in _RESIZES.items():
            logs = {name: bench.scratch / f"{name}, {resize}" for name in _READERS}
            sides = {
                name: partial(_aged, partial(read, cameras, resize), logs[name]) for name, read in _READERS.items()
            }
            skip = bench.pick(2 * count * _RATE, 0)  # the cameras connect, and their first frames come in a burst
            bench.race(title, sides, unit="frames", together=True, target=1.0, skip=skip, seconds=4)
            ages.append([title, *(_median_and_worst(logs[name], skip) for name in _READERS)])
    bench.table("A decoded frame's age in ms, median and 99th percentile", ["", *_READERS], ages)


def _aged(read: Any, log: Path) -> Iterator[Any]:
    with log.open("wb", buffering=256) as file:
        for pixels, arrival in read():
            file.write(np.float64(time.monotonic() - arrival).tobytes())
            yield pixels


def _median_and_worst(log: Path, skip: int) -> str:
    ages = np.fromfile(log)[skip:] if log.exists() else ()
    return " and ".join(f"{1e3 * age:.1f}" for age in np.quantile(ages, [0.5, 0.99])) if len(ages) else ""


def _streamflow(cameras: dict[str, str], resize: Any) -> Iterator[Any]:
    frames = sf.live(cameras) | sf.decode()
    for clip in frames | sf.resize(_SIDE, _SIDE, resize) if resize else frames:
        yield clip.frames[0], clip.extras["arrival"]


def _opencv(cameras: dict[str, str], resize: str | None) -> Iterator[Any]:
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "rtsp_transport;tcp|fpsprobesize;0|analyzeduration;100000"
    import cv2

    cv2.setNumThreads(1)  # its threads would only add CPU time and delay to frames this small
    frames = queue.SimpleQueue[Any]()

    def read(url: str) -> None:
        while True:
            capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
            while capture.grab():
                arrival, pixels = time.monotonic(), capture.retrieve()[1]
                if resize:
                    scaler = cv2.INTER_AREA if resize == "area" else cv2.INTER_LINEAR
                    pixels = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=scaler)
                frames.put((cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), arrival))
            time.sleep(0.25)

    for url in cameras.values():
        threading.Thread(target=read, args=[url], daemon=True).start()
    return iter(frames.get, None)


_READERS = {"streamflow": _streamflow, "OpenCV threads": _opencv}


def _film(path: Path) -> None:
    """Encode as a camera does: no B-frames, and a steady bit rate."""
    options = {"preset": "veryfast", "bf": "0", "g": str(_RATE), "b": str(camera_bit_rate(_SIZE, _RATE))}
    with av.open(f"file:{path}", "w") as file:
        stream: Any = file.add_stream("libx264", _RATE, options)
        stream.width, stream.height, stream.thread_count = *_SIZE, 1
        for picture in scene(0, 4 * _RATE, _SIZE):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode(None))
