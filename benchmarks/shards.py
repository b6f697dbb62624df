"""Random clips from tar shards, against the same videos as plain files, and against webdataset with TorchCodec."""

import random
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, random_clips, torchcodec_frames
from streamflow.system import usable_cores

_FRAMES, _STRIDE = 16, 2


def inputs(bench: Bench) -> tuple[list[str], list[str]]:
    paths = bench.videos(bench.pick((454, 256), (320, 180)), files=bench.pick(160, 4 * BATCH))
    folder = bench.made(f"{usable_cores()} shards", partial(_write_shards, paths))
    return paths, sorted(map(str, folder.glob("*.tar")))


def run(bench: Bench) -> None:
    paths, shards = inputs(bench)
    sides = {
        "streamflow, tar shards": partial(random_clips, shards, _FRAMES, _STRIDE),
        "streamflow, plain files": partial(random_clips, paths, _FRAMES, _STRIDE),
        "webdataset with TorchCodec": bench.peer(partial(_webdataset, shards)),
    }
    for _ in sides["streamflow, tar shards"]():  # which indexes them
        pass
    bench.race("Clips of 16 frames at stride 2", sides, unit="clips", each=BATCH)


def _write_shards(paths: list[str], folder: Path) -> None:
    folder.mkdir()
    for shard in range(usable_cores()):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for number in range(shard, len(paths), usable_cores()):
                tar.add(paths[number], f"{number}-{len(sf.Video(paths[number]))}.mp4")


def _webdataset(shards: list[str]) -> Any:
    import webdataset
    from torch.utils.data import DataLoader

    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(16).map(_peer_clip)
    return DataLoader(samples, BATCH, num_workers=len(shards), persistent_workers=True, drop_last=True)


def _peer_clip(sample: dict[str, Any]) -> Any:
    span = (_FRAMES - 1) * _STRIDE + 1
    start = random.randint(0, int(sample["__key__"].partition("-")[2]) - span)
    return torchcodec_frames(sample["mp4"], range(start, start + span, _STRIDE))
