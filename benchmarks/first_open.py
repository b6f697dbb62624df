"""Opening a file that was never seen, with an exact index, against TorchCodec's exact mode."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import streamflow as sf
from benchmarks.kit import Bench


def ours(path: str, folder: Path) -> Iterator[int]:
    for number in itertools.count():
        os.symlink(path, unseen := folder / f"{os.getpid()}-{number}.mp4")  # an index is kept under its file's path
        with sf.Video(unseen) as video:
            yield len(video)
        unseen.unlink()


def torchcodec(path: str) -> Iterator[int]:
    from torchcodec.decoders import VideoDecoder

    while True:
        yield len(VideoDecoder(path))


def inputs(bench: Bench) -> dict[str, str]:
    return {
        "a short file": os.path.abspath(bench.videos(size=(454, 256), files=1)[0]),
        "a long file": os.path.abspath(bench.long_video(size=(454, 256), seconds=bench.pick(300, quick=20))),
    }


def run(bench: Bench) -> None:
    for name, path in inputs(bench).items():
        sides = {"streamflow": partial(ours, path, bench.scratch), "TorchCodec": bench.peer(partial(torchcodec, path))}
        bench.race(f"First open of {name}", sides, unit="files", by="cpu", seconds=bench.pick(4, quick=1))
