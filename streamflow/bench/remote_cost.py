"""Random clips from a slow server, against local files and TorchCodec: `python -m streamflow.bench.remote_cost`."""

import argparse
import contextlib
import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import streamflow as sf
from streamflow.bench.machine import describe_machine
from streamflow.bench.ratios import paired_ratio
from streamflow.bench.slow_server import Served, serve_slowly
from streamflow.bench.workloads.videos import BenchVideo, Encoding, gather
from streamflow.errors import StreamflowError
from streamflow.system import usable_cores

_MOST_DIFFERENCE = 8  # levels, in the mean: resizers differ by less

Drawn = list[tuple[int, list[int]]]  # the video and the frames of each clip


class Round(NamedTuple):
    clips_per_s: float
    requests: float  # a clip
    kilobytes: float


def _pipeline(names: Sequence[str], options: Any) -> sf.Pipeline:
    source = sf.clips(names, options.frames, options.stride, sampling="random", shuffle=True)
    return source | sf.decode() | sf.resize(options.size, options.size) | sf.batch(8)


def _read_epoch(pipeline: sf.Pipeline, epoch: int, drawn: Drawn) -> Any:
    """Note the clips in `drawn`, and return the last one's frames."""
    pipeline.set_epoch(epoch)
    drawn.clear()
    for batch in pipeline:
        drawn += [(clip.video_id, clip.indices[clip.valid].tolist()) for clip in batch.clips()]
    return batch.frames[-1][batch.valid[-1]]


def _read_with_torchcodec(names: list[str], videos: list[BenchVideo], drawn: Drawn, size: int, threads: int) -> Any:
    import cv2

    decoders = importlib.import_module("torchcodec.decoders")
    cv2.setNumThreads(1)

    def read(number: int, indices: list[int]) -> Any:
        # "approximate" saves a scan of the whole file, but numbers frames rightly only at a constant rate.
        mode = "approximate" if videos[number].has_constant_rate else "exact"
        decoder = decoders.VideoDecoder(names[number], seek_mode=mode, dimension_order="NHWC", num_ffmpeg_threads=1)
        return np.stack([cv2.resize(decoder.get_frame_at(index).data.numpy(), (size, size)) for index in indices])

    with ThreadPoolExecutor(threads) as pool:
        for frames in pool.map(read, *zip(*drawn, strict=True)):
            last = frames
    return last


def _measure(read: Callable[[], Any], served: Served, clips: int) -> tuple[Round, Any]:
    before, start = served.counts(), time.perf_counter()
    frames = read()
    seconds = time.perf_counter() - start
    requests, sent = (now - then for now, then in zip(served.counts(), before, strict=True))
    return Round(clips / seconds, requests / clips, sent / clips / 1e3), frames


def _has_torchcodec() -> bool:
    try:
        importlib.import_module("torchcodec.decoders")
    except (ImportError, RuntimeError, OSError):
        print("TorchCodec is left out: it is not installed, or finds no FFmpeg.")
        return False
    return True


def _race(videos: list[BenchVideo], served: Served, options: Any) -> dict[str, list[Round]]:
    paths, drawn = [video.path for video in videos], Drawn()
    with_peer = bool(options.peer_threads) and _has_torchcodec()
    rounds: dict[str, list[Round]] = {}
    with _pipeline(paths, options) as local, _pipeline(served.urls, options) as remote:
        for epoch in range(1 + options.rounds):
            readers = {
                "streamflow, local files": partial(_read_epoch, local, epoch, drawn),
                "streamflow, URLs": partial(_read_epoch, remote, epoch, drawn),
            }
            if with_peer:
                peer = partial(_read_with_torchcodec, videos=videos, drawn=drawn if epoch else [(0, [0])])
                settings = [("local files", paths, usable_cores())]
                for place, names, threads in settings + [("URLs", served.urls, n) for n in options.peer_threads]:
                    label = f"TorchCodec, {place}, {threads} threads"
                    readers[label] = partial(peer, names, size=options.size, threads=threads)
            right = None
            for label, read in readers.items():
                result, frames = _measure(read, served, len(videos))
                rounds.setdefault(label, []).append(result)
                right = frames.astype(int) if right is None else right
                if epoch and np.abs(frames - right).mean() > _MOST_DIFFERENCE * label.startswith("TorchCodec"):
                    raise StreamflowError(f"{label} gave other frames")
    return rounds


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m streamflow.bench.remote_cost", description=__doc__)
    parser.add_argument("videos", nargs="*", help="files or folders (default: a 454×256 sample)")
    parser.add_argument("--delay-ms", type=float, default=50, help="what the server adds to each request")
    parser.add_argument("--files", type=int, default=192, help="each gives one clip a round; copies make up the number")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--stride", type=int, default=4)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-threads", type=int, nargs="*", default=[8, 32], help="TorchCodec's, for URLs")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        encoding = Encoding() if options.videos else Encoding(scale=(454, 256))
        videos, facts = gather(options.videos, encoding, options.files, Path(scratch))
        stack.enter_context(mock.patch.dict(os.environ, STREAMFLOW_CACHE_DIR=scratch, no_proxy="127.0.0.1"))
        served = stack.enter_context(serve_slowly([video.path for video in videos], options.delay_ms / 1000))
        rounds = _race(videos, served, options)
    print(", ".join(f"{key}: {value}" for key, value in describe_machine([]).items() if key != "GPU"))
    print(f"{facts['origin']}; {len(videos)} files; {options.delay_ms:g} ms a request\n")
    print(f"{'':44}{'clips/s':>9}{'requests':>10}{'kB asked':>10}   against streamflow on local files")
    local = rounds["streamflow, local files"]
    rows = [(label, results[1:], local[1:]) for label, results in rounds.items()]
    rows.append(("streamflow, URLs, the epoch that indexes", rounds["streamflow, URLs"][:1], local[:1]))
    for label, results, against in rows:
        speed, requests, kilobytes = (statistics.fmean(column) for column in zip(*results, strict=True))
        ratio = paired_ratio(*([result.clips_per_s for result in side] for side in (results, against)))
        print(f"{label:44}{speed:9.1f}{requests:10.2f}{kilobytes:10.0f}   {'' if results == against else ratio}")


if __name__ == "__main__":
    main()
