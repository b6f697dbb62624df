"""64 frames of five minutes of 720p through each host library, after `streamflow.compat.enable()` and without it."""

import importlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.kit import Bench
from benchmarks.kit.sides import look_alike

_FRAMES, _SIDE = 64, 224


def inputs(bench: Bench) -> str:
    return bench.long_video((1280, 720), 300)


def run(bench: Bench) -> None:
    path = inputs(bench)
    for host, make in {"transformers": _transformers, "qwen-vl-utils": _qwen, "datasets": _datasets}.items():
        sides = {
            "streamflow": bench.peer(partial(_calls, make, path, with_streamflow=True)),
            "its own reader, TorchCodec": bench.peer(partial(_calls, make, path, with_streamflow=False)),
        }
        bench.race(host, sides, unit="frames", each=_FRAMES, target=1.5, same=look_alike, slow_calls=True)


def _calls(make: Callable[[], Callable[[str], Any]], path: str, *, with_streamflow: bool) -> Iterator[Any]:
    """Each call has a copy of its own, so the video is as new to both readers as a dataset's next one."""
    importlib.import_module("torchvision")  # without which no host is as people use it
    if with_streamflow:
        importlib.import_module("streamflow.compat").enable()
    read = make()
    for number in range(10**6):
        copy = shutil.copy(path, f"{tempfile.gettempdir()}/{number}.mp4")
        frames = np.asarray(read(copy))
        os.remove(copy)
        yield frames


def _transformers() -> Callable[[str], Any]:
    from transformers import LlavaOnevisionVideoProcessor

    processor = LlavaOnevisionVideoProcessor(
        size={"height": _SIDE, "width": _SIDE}, do_rescale=False, do_normalize=False
    )
    return lambda path: processor(path, do_sample_frames=True, num_frames=_FRAMES)["pixel_values_videos"][0]


def _qwen() -> Callable[[str], Any]:
    from qwen_vl_utils import process_vision_info

    def read(path: str) -> Any:
        video = {"type": "video", "video": path, "nframes": _FRAMES, "resized_height": _SIDE, "resized_width": _SIDE}
        return process_vision_info([{"role": "user", "content": [video]}])[1][0]

    return read


def _datasets() -> Callable[[str], Any]:
    import datasets

    def read(path: str) -> Any:
        decoder = datasets.Dataset.from_dict({"video": [path]}).cast_column("video", datasets.Video())[0]["video"]
        frames = decoder.get_frames_at(np.linspace(0, len(decoder) - 1, _FRAMES).round().astype(int).tolist())
        return frames.data[:, :, ::4, ::4]  # a view, and all that the check needs

    return read
