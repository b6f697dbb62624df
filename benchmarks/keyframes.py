"""Fifty 720p cameras over RTSP, with only their keyframes decoded, against decoding every frame."""

import contextlib
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import av

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.cameras import Publisher, RtspServer
from streamflow.bench.workloads.sample import camera_bit_rate, scene

RATE, _GROUP = 15, 30  # a keyframe every two seconds


def inputs(bench: Bench) -> Path:
    size = bench.pick((1280, 720), (320, 180))
    return bench.made(f"camera of {size[1]}p with rare keyframes.mp4", partial(_film, size))


@contextlib.contextmanager
def camera(bench: Bench) -> Iterator[str]:
    """Give a URL. Each connection to it is a camera."""
    bench.need(program := shutil.which("mediamtx"), "mediamtx, the RTSP server, is not on the PATH")
    with RtspServer(str(program), bench.scratch) as server, Publisher(server.url("a"), inputs(bench), rate=RATE):
        yield server.url("a")


def run(bench: Bench) -> None:
    many, few = bench.pick((50, 10), (2, 2))  # few machines can decode all of fifty, and costs are for each camera
    with camera(bench) as url:
        sides = {
            f"keyframes_only, {many} cameras": partial(_groups, url, many, keyframes_only=True),
            f"every frame, {few} cameras": partial(_groups, url, few),
            f"fps=0.5, {few} cameras": partial(_groups, url, few, fps=RATE / _GROUP),
        }
        skip = bench.pick(many, 0)
        bench.race("To 224×224", sides, unit="frames", each=_GROUP, together=True, target=5, skip=skip, seconds=12)


def _groups(url: str, count: int, **options: Any) -> Iterator[None]:
    """Yield once for each group of pictures that a camera has sent."""
    groups: dict[str, int] = {}
    for clip in sf.live(dict.fromkeys(map(str, range(count)), url), **options) | sf.decode() | sf.resize(224, 224):
        if groups.get(clip.path) != (group := clip.indices[0] // _GROUP):
            groups[clip.path] = group
            yield


def _film(size: tuple[int, int], path: Path) -> None:
    options = {"preset": "veryfast", "bf": "0", "g": str(_GROUP), "sc_threshold": "0"}
    with av.open(f"file:{path}", "w") as file:
        stream: Any = file.add_stream("libx264", RATE, options | {"b": str(camera_bit_rate(size, RATE))})
        stream.width, stream.height = size
        for picture in scene(0, 2 * _GROUP, size):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode(None))
