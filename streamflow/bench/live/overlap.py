"""What workers and overlapping stages gain where frames are dropped, and what it costs in the frames' age."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import streamflow as sf
from streamflow.engine.pipeline import Pipeline

_STEP_S = 0.1
_RAMP_S = 2.5  # in which the source finds out how many frames may be under way


def _wait(item: Any) -> Any:
    time.sleep(_STEP_S)  # as for a GPU or a server
    return item


def _compute(item: Any) -> Any:
    end = time.thread_time() + _STEP_S
    while time.thread_time() < end:
        pass
    return item


# The stages, and the consumer's time for each frame.
_CASES: dict[str, tuple[Callable[[], Pipeline], float]] = {
    "waits, 1 worker": (lambda: sf.map(_wait), 0.0),
    "waits, 4 workers": (lambda: sf.map(_wait, workers=4), 0.0),
    "waits, then another that waits": (lambda: sf.map(_wait) | sf.map(_wait), 0.0),
    "waits, and so does the consumer": (lambda: sf.map(_wait), _STEP_S),
    "holds the GIL, 4 workers": (lambda: sf.map(_compute, workers=4), 0.0),
}


def compare_overlap(cameras: dict[str, str], seconds: float) -> list[str]:
    lines = [f"{f'A map of {_STEP_S * 1e3:g} ms that':<34}delivered/s  age p50 ms  age p99 ms"]
    for name, (stages, consumer_s) in _CASES.items():
        pipeline = sf.live(cameras, loop=True) | sf.decode() | sf.resize(224, 224) | stages()
        rate, ages = asyncio.run(_measure(pipeline, consumer_s, seconds))
        median, high = 1e3 * np.quantile(ages, [0.5, 0.99])
        lines.append(f"{name:<34}{rate:11.1f}  {median:10.0f}  {high:10.0f}")
    return lines


async def _measure(pipeline: Pipeline, consumer_s: float, seconds: float) -> tuple[float, list[float]]:
    times: list[float] = []
    ages: list[float] = []
    try:
        async with pipeline.open() as clips, asyncio.timeout(seconds + 60):
            await anext(clips)
            start = time.monotonic() + min(_RAMP_S, seconds)
            async for clip in clips:
                if (now := time.monotonic()) > start:
                    times.append(now)
                    ages.append(now - clip.extras["arrival"])
                if len(times) > 1 and now > start + seconds:
                    break
                await asyncio.sleep(consumer_s)
    except TimeoutError:
        raise sf.StreamflowError("the cameras gave no frames for a minute") from None
    return (len(times) - 1) / (times[-1] - times[0]), ages
