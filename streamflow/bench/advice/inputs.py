"""The videos that the cases read, each made when it is first asked for."""

import contextlib
import functools
import shutil
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

import av

from streamflow.bench.slow_server import serve_slowly
from streamflow.bench.workloads.sample import camera_bit_rate, scene
from streamflow.video.index.store import load_index

_TICKS = 60_000  # a second


class CaseInputs:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack

    @functools.cached_property
    def small(self) -> str:
        return self._write("small", (160, 120), 120, lambda number: number / 30, keyframes=4)

    @functools.cached_property
    def few_keyframes(self) -> str:
        return self._write("few-keyframes", (456, 256), 120, lambda number: number / 30, keyframes=120)

    @functools.cached_property
    def large(self) -> str:
        return self._write("large", (1280, 720), 32, lambda number: number / 30, keyframes=8)

    @functools.cached_property
    def bursty(self) -> str:
        """Ten frames within 10 ms, three times a second."""
        return self._write("bursty", (160, 120), 120, lambda number: number // 10 / 3 + number % 10 / 1e3, keyframes=10)

    @functools.cached_property
    def too_fast(self) -> str:
        """Stands for a stream that is too large for one core, and is quicker to make."""
        return self._repeat(self.large, "too-fast.mp4", times=150, rate=2000)

    @functools.cached_property
    def broken(self) -> str:
        (path := self._folder / "broken.mp4").write_bytes(bytes(1000))
        return str(path)

    def dataset(self, video: str, count: int) -> list[str]:
        copies = [f"{video}.{number}.mp4" for number in range(count)]
        for copy in copies:
            if not Path(copy).exists():
                load_index(shutil.copy(video, copy))
        return copies

    def output(self, name: str) -> str:
        return str(self._folder / "written" / name)

    def cameras(self, count: int) -> dict[str, str]:
        return {f"camera_{number}": self.small for number in range(count)}

    def on_a_server(self, count: int, delay_s: float) -> list[str]:
        return self._stack.enter_context(serve_slowly([self.small] * count, delay_s)).urls

    def never_indexed(self, count: int) -> list[str]:
        """Return transport streams, which must be read whole to be indexed."""
        first = self._repeat(self.small, "unindexed.ts", times=8, rate=30)
        return [shutil.copy(first, f"{first}.{number}.ts") for number in range(count)]

    def _write(
        self, name: str, size: tuple[int, int], count: int, time_s: Callable[[int], float], keyframes: int
    ) -> str:
        path = str(self._folder / f"{name}.mp4")
        options = {"preset": "veryfast", "g": str(keyframes), "bf": "0", "sc_threshold": "0"}
        with av.open(f"file:{path}", "w") as file:
            stream = file.add_stream("libx264", rate=30, options=options | {"b": str(camera_bit_rate(size, 30))})
            stream.width, stream.height = size
            stream.codec_context.time_base = Fraction(1, _TICKS)
            for number, picture in enumerate(scene(0, count, size)):
                frame = av.VideoFrame.from_ndarray(picture, "rgb24")
                frame.pts, frame.time_base = round(time_s(number) * _TICKS), Fraction(1, _TICKS)
                file.mux(stream.encode(frame))
            file.mux(stream.encode(None))
        load_index(path)
        return path

    def _repeat(self, source: str, name: str, *, times: int, rate: int) -> str:
        path = str(self._folder / name)
        with av.open(f"file:{path}", "w") as file:
            with av.open(f"file:{source}") as original:
                stream = file.add_stream_from_template(original.streams.video[0])
                packets = [(bytes(each), each.is_keyframe) for each in original.demux(video=0) if each.size]
            for number, (data, is_keyframe) in enumerate(packets * times):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, rate), is_keyframe
                packet.pts = packet.dts = number
                packet.duration = 1
                file.mux(packet)
        return path
