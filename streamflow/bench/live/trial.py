"""One timed run of the live benchmark: a reader of cameras, and a consumer on the host's event loop."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil

import streamflow as sf
from streamflow.video import load_opencv

_START = "from streamflow.bench.live.trial import serve; serve()"
_TICK_S = 0.01
_CONNECT_S = 30
_SETTLE_S = 1.0  # frames that piled up while connecting come in a burst


@dataclass(frozen=True)
class LiveTrial:
    reader: str
    cameras: dict[str, str]
    size: int | None  # of the square RGB frames, or None for the cameras' own
    interpolation: Literal["area", "bilinear"]
    step_s: float  # the consumer's time for each frame
    seconds: float
    probes_lag: bool = True  # the probe's own CPU time would bring two readers' closer together


@dataclass(frozen=True)
class LiveFigures:
    decoded_fps: float
    delivered_fps: float
    age_p50_s: float  # from the decoded frame to the consumer, with its conversion
    age_p99_s: float
    lag_p99_s: float
    cores: float
    grown_bytes: int
    shape: Sequence[int]
    marks: Sequence[Sequence[float]]  # at each delivery: the time, the frames so far, and the CPU time


class CameraFrame(NamedTuple):
    camera: str
    pixels: Any
    arrival: float


class OpenReader(NamedTuple):
    frames: AsyncIterator[CameraFrame]
    count_decoded: Callable[[], int]


@contextlib.asynccontextmanager
async def _streamflow(trial: LiveTrial) -> AsyncIterator[OpenReader]:
    pipeline = sf.live(trial.cameras, loop=True) | sf.decode()
    if trial.size:
        pipeline |= sf.resize(trial.size, trial.size, trial.interpolation)
    async with pipeline.open() as clips:
        frames = (CameraFrame(clip.path, clip.frames[0], clip.extras["arrival"]) async for clip in clips)
        yield OpenReader(frames, lambda: sum(int(each["frames"]) for each in pipeline.stats().sources.values()))


class _OpenCVLoop:
    """A thread for each camera, which keeps only its latest frame. Cameras are served in turn."""

    def __init__(self, trial: LiveTrial) -> None:
        os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "rtsp_transport;tcp|fpsprobesize;0|analyzeduration;100000"
        self._cv2 = load_opencv()
        self._cv2.setNumThreads(1)  # its threads would only add CPU time and delay to frames this small
        self._trial = trial
        self._loop = asyncio.get_running_loop()
        self._latest: dict[str, CameraFrame] = {}
        self._ready = asyncio.Event()
        self.decoded = dict.fromkeys(trial.cameras, 0)
        self.stop = threading.Event()

    def read(self, name: str, location: str) -> None:
        cv2, size = self._cv2, self._trial.size
        interpolation = cv2.INTER_AREA if self._trial.interpolation == "area" else cv2.INTER_LINEAR
        while not self.stop.is_set():
            capture = cv2.VideoCapture(location, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
            interval_s = 0 if "://" in location else 1 / capture.get(cv2.CAP_PROP_FPS)
            due = time.monotonic()
            while not self.stop.is_set() and capture.grab():
                if interval_s:
                    time.sleep(max(0.0, due - time.monotonic()))
                    due += interval_s
                arrival = time.monotonic()
                pixels = capture.retrieve()[1]
                if size:
                    pixels = cv2.resize(pixels, (size, size), interpolation=interpolation)
                pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
                self.decoded[name] += 1
                self._latest[name] = CameraFrame(name, pixels, arrival)
                self._loop.call_soon_threadsafe(self._ready.set)
            capture.release()
            self.stop.wait(max(0.0, due - time.monotonic()) if interval_s else 0.25)

    async def frames(self) -> AsyncIterator[CameraFrame]:
        for name in itertools.cycle(self._trial.cameras):
            while not self._latest:
                await self._ready.wait()
                self._ready.clear()
            if name in self._latest:
                yield self._latest.pop(name)


@contextlib.asynccontextmanager
async def _opencv(trial: LiveTrial) -> AsyncIterator[OpenReader]:
    loop = _OpenCVLoop(trial)
    threads = [threading.Thread(target=loop.read, args=camera, daemon=True) for camera in trial.cameras.items()]
    for thread in threads:
        thread.start()
    try:
        yield OpenReader(loop.frames(), lambda: sum(loop.decoded.values()))
    finally:
        loop.stop.set()
        for thread in threads:
            thread.join(_CONNECT_S)


READERS = {"streamflow": _streamflow, "OpenCV threads": _opencv}


def run_trials(trials: Sequence[LiveTrial]) -> list[LiveFigures]:
    """Measure all at once, each in a new process, whose CPU time is the reader's alone."""

    def run(trial: LiveTrial) -> LiveFigures:
        done = subprocess.run([sys.executable, "-c", _START, json.dumps(asdict(trial))], capture_output=True, text=True)
        if done.returncode:
            raise sf.StreamflowError(f"{trial.reader} has failed:\n{done.stderr[-2000:]}")
        return LiveFigures(**json.loads(done.stdout.splitlines()[-1]))

    with ThreadPoolExecutor(len(trials)) as pool:
        return list(pool.map(run, trials))


async def _measure(trial: LiveTrial) -> LiveFigures:
    lags: list[float] = []
    ages: list[float] = []
    marks: list[tuple[float, float, float]] = []
    process = psutil.Process()
    async with READERS[trial.reader](trial) as (frames, count_decoded):
        await _warm_up(frames, trial)
        ticking = asyncio.create_task(_tick(lags) if trial.probes_lag else asyncio.sleep(0))
        memory, decoded, cpu_s, start = (
            process.memory_info().rss,
            count_decoded(),
            time.process_time(),
            time.monotonic(),
        )
        async with asyncio.timeout(trial.seconds + _CONNECT_S):
            async for frame in frames:
                ages.append((now := time.monotonic()) - frame.arrival)
                marks.append((now, len(ages), time.process_time()))
                if now - start > trial.seconds:
                    break
                if trial.step_s:
                    await asyncio.sleep(trial.step_s)
        seconds, cpu_s, decoded = now - start, time.process_time() - cpu_s, count_decoded() - decoded
        grown = process.memory_info().rss - memory
        ticking.cancel()
    age_p50_s, age_p99_s = np.quantile(ages, [0.5, 0.99]).tolist()
    rates = decoded / seconds, len(ages) / seconds
    lag_p99_s = float(np.quantile(lags or [0], 0.99))
    return LiveFigures(*rates, age_p50_s, age_p99_s, lag_p99_s, cpu_s / seconds, grown, frame.pixels.shape, marks)


async def _warm_up(frames: AsyncIterator[CameraFrame], trial: LiveTrial) -> None:
    unseen, settled = set(trial.cameras), 0.0
    try:
        async with asyncio.timeout(_CONNECT_S):
            async for frame in frames:
                if unseen:
                    unseen.discard(frame.camera)
                    settled = time.monotonic() + min(_SETTLE_S, trial.seconds)
                elif time.monotonic() > settled:
                    return
    except TimeoutError:
        raise sf.StreamflowError(f"{trial.reader} got no frame of {sorted(unseen)} in {_CONNECT_S} s") from None


async def _tick(lags: list[float]) -> None:
    while True:
        due = time.monotonic() + _TICK_S
        await asyncio.sleep(_TICK_S)
        lags.append(time.monotonic() - due)


def serve() -> None:
    print(json.dumps(asdict(asyncio.run(_measure(LiveTrial(**json.loads(sys.argv[1])))))))
