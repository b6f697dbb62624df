"""Random clips from tar shards, against the same videos as plain files, and against webdataset with TorchCodec."""

import importlib.util
import io
import random
import statistics
import tarfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import av
import numpy as np

import streamflow as sf
from streamflow.bench.ratios import paired_ratio
from streamflow.bench.workloads.sample import camera_bit_rate, scene
from streamflow.system import usable_cores
from streamflow.video import load_opencv

_SIZE, _RATE, _GOP, _LENGTH = (454, 256), 30, 30, 150
_FRAMES, _STRIDE, _BATCH, _SIDE = 16, 2, 4, 224
_LEAST_TURNS = 2


def race(folder: Path, count: int, seconds: float) -> None:
    workers = usable_cores()
    load_opencv().setNumThreads(1)  # before the DataLoader forks, so that its workers inherit no thread pool
    shards = _write(folder, count, workers)
    loaders: dict[str, Any] = {
        name: sf.clips(videos, _FRAMES, _STRIDE, sampling="random", shuffle=True)
        | sf.decode(workers=workers)
        | sf.resize(_SIDE, _SIDE)
        | sf.batch(_BATCH)
        for name, videos in (("plain files", folder / "videos"), ("tar shards", shards))
    }
    with loaders["plain files"] as plain, loaders["tar shards"] as ours:
        others = {"plain files": (plain, seconds * 0.75)}
        if all(map(importlib.util.find_spec, ("webdataset", "torchcodec"))):
            # It goes first, so that its workers are forked before any decoding thread has started.
            others = {"webdataset with TorchCodec": (_peer(shards, workers), seconds * 0.25), **others}
        for name, (other, share_s) in others.items():
            theirs, own = _take_turns(other, ours, share_s)
            rates = f"{statistics.fmean(own):.0f} clips/s against {statistics.fmean(theirs):.0f}, in {len(own)} turns"
            print(f"Tar shards to {name}: {paired_ratio(own, theirs)}; {rates}", flush=True)


def _take_turns(first: Iterable[Any], second: Iterable[Any], seconds: float) -> tuple[list[float], list[float]]:
    """Return each loader's clips a second in each turn, which is one epoch. The very first only warms up."""
    rates: tuple[list[float], list[float]] = [], []
    sides, end = list(zip((first, second), rates, strict=True)), time.perf_counter() + seconds
    while len(rates[0]) <= _LEAST_TURNS or time.perf_counter() < end:
        for loader, own in sides:
            began = time.perf_counter()
            own.append(sum(map(len, loader)) / (time.perf_counter() - began))
        sides.reverse()
    return rates[0][1:], rates[1][1:]


def _write(folder: Path, count: int, shards: int) -> list[str]:
    with av.open(encoded := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=_RATE, options={"preset": "veryfast", "g": str(_GOP)})
        stream.width, stream.height, stream.bit_rate = *_SIZE, camera_bit_rate(_SIZE, _RATE)
        for picture in scene(0, _LENGTH, _SIZE):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
        container.mux(stream.encode(None))
    (folder / "videos").mkdir(exist_ok=True)
    names = [str(folder / f"{shard}.tar") for shard in range(shards)]
    for shard, name in enumerate(names):
        with tarfile.open(name, "w") as tar:
            for number in range(shard, count, shards):
                (path := folder / "videos" / f"{number}.mp4").write_bytes(encoded.getvalue())
                tar.add(path, path.name)
    return names


def _peer(shards: list[str], workers: int) -> Any:
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(16).map(_peer_clip)
    return DataLoader(samples, _BATCH, num_workers=workers, persistent_workers=True)


def _peer_clip(sample: dict[str, Any]) -> Any:
    cv2, decoders = load_opencv(), importlib.import_module("torchcodec.decoders")
    options = {"seek_mode": "approximate", "num_ffmpeg_threads": 1, "dimension_order": "NHWC"}
    decoder = decoders.VideoDecoder(sample["mp4"], **options)
    start = random.randrange(len(decoder) - (_FRAMES - 1) * _STRIDE)
    frames = decoder.get_frames_in_range(start, start + (_FRAMES - 1) * _STRIDE + 1, _STRIDE).data.numpy()
    return np.stack([cv2.resize(frame, (_SIDE, _SIDE), interpolation=cv2.INTER_LINEAR) for frame in frames])
