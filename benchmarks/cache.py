"""Random clips through `sf.cache`, while it fills and once it is full, against the same clips without it."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, SIDE

_CLIPS_OF_EACH = 32


def inputs(bench: Bench) -> list[str]:
    return bench.videos(bench.pick((454, 256), (320, 180)))


def run(bench: Bench) -> None:
    paths = inputs(bench)
    for _ in sf.clips(paths, 16) | sf.decode() | sf.resize(SIDE, SIDE) | sf.cache(bench.scratch):
        pass
    sides = {
        "no cache": partial(_clips, paths, None),
        "a first epoch": partial(_filling, paths),
        "a full cache": partial(_clips, paths, bench.scratch),
    }
    bench.race("Clips of 8 frames at stride 8", dict(reversed(sides.items())), unit="clips", each=BATCH)


def _clips(paths: list[str], cache: Path | str | None, each: int = _CLIPS_OF_EACH) -> sf.Pipeline:
    clips = sf.clips(paths * each, 8, 8, sampling="random", shuffle=True) | sf.decode() | sf.resize(SIDE, SIDE)
    return (clips | sf.cache(cache) if cache else clips) | sf.batch(BATCH, drop_last=True)


def _filling(paths: list[str]) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as empty, _clips(paths, empty, each=1) as loader:
        yield from loader
