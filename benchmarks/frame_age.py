"""How many frames get through slow stages behind four cameras that drop, and how old they are by then.

It needs only public names, so it also measures another commit: `PYTHONPATH=checkout python -P benchmarks/frame_age.py`.
"""

import asyncio
import inspect
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av
import numpy as np

import streamflow as sf

if TYPE_CHECKING:
    from benchmarks.kit import Bench

_STEP_S, _RATE, _CAMERAS = 0.1, 15, 4
_HEADER = ["A map of 100 ms that", "frames/s", "age in ms, median", "99th percentile"]


def run(bench: "Bench") -> None:
    rows = _measure_all(bench.scratch, bench.pick(8.0, 0.5))
    bench.table(f"Slow stages behind cameras that offer {_RATE * _CAMERAS} frames a second", _HEADER, rows)


def _waiting(workers: int = 1, seconds: tuple[float, ...] = (_STEP_S,)) -> sf.Pipeline:
    turns = itertools.cycle(seconds)

    def wait(clip: sf.Clip) -> sf.Clip:
        time.sleep(next(turns))  # as for a GPU or a server
        return clip

    return sf.map(wait, workers)


def _uneven() -> sf.Pipeline:
    return _waiting(12, (0.42, 0.02, 0.02, 0.02, 0.02))


def _measure_all(folder: Path, seconds: float) -> list[list[str]]:
    # The stages, the consumer's time for each frame, and the source's options.
    cases: dict[str, tuple[Callable[[], sf.Pipeline], float, dict[str, Any]]] = {
        "has one worker": (_waiting, 0, {}),
        "has four workers": (lambda: _waiting(4), 0, {}),
        "is followed by a quick one": (lambda: _waiting() | sf.map(lambda clip: clip), 0, {}),
        "is followed by one as slow": (lambda: _waiting() | _waiting(), 0, {}),
        "the same, under_way=2": (lambda: _waiting() | _waiting(), 0, {"under_way": 2}),
        "has a consumer as slow": (_waiting, _STEP_S, {}),
        "the same, with under_way=2": (_waiting, _STEP_S, {"under_way": 2}),
        'takes 20 or 420 ms, on 12 workers, "drop_oldest"': (_uneven, 0, {"when_full": "drop_oldest", "buffer": 100}),
    }
    known = inspect.signature(sf.live).parameters.keys()
    cases = {name: case for name, case in cases.items() if case[2].keys() <= known}
    cameras = dict.fromkeys(map(str, range(_CAMERAS)), _film(folder / "camera.mp4"))

    async def side_by_side() -> list[list[str]]:  # they sleep, and so take next to no CPU from each other
        return await asyncio.gather(
            *(
                _measure(name, sf.live(cameras, loop=True, **options) | sf.decode() | stages(), consumer_s, seconds)
                for name, (stages, consumer_s, options) in cases.items()
            )
        )

    return asyncio.run(side_by_side())


async def _measure(name: str, pipeline: sf.Pipeline, consumer_s: float, seconds: float) -> list[str]:
    ages: list[float] = []
    async with pipeline.open() as clips:
        await anext(clips)
        start = time.monotonic() + seconds / 2
        async for clip in clips:
            if (now := time.monotonic()) > start:
                ages.append(now - clip.extras["arrival"])
            if now > start + seconds:
                break
            await asyncio.sleep(consumer_s)
    return [name, f"{len(ages) / (now - start):.1f}", *(f"{1e3 * age:.0f}" for age in np.quantile(ages, [0.5, 0.99]))]


def _film(path: Path) -> Path:
    with av.open(f"file:{path}", "w") as file:
        stream: Any = file.add_stream("libx264", _RATE, {"bf": "0"}, width=64, height=48)
        for number in range(20 * _RATE):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), number % 256, np.uint8), "rgb24")))
        file.mux(stream.encode(None))
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for first, *others in [_HEADER, *_measure_all(Path(scratch), 8.0)]:
            print(f"{first:52}", *(f"{cell:>18}" for cell in others))
