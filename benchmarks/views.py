"""Two random crops of each clip with `views`, against one."""

from functools import partial

import streamflow as sf
from benchmarks.kit import Bench

BATCH = 4


def crops(videos: list[str], count: int) -> sf.Pipeline:
    view = sf.crop(224, 224, "random_resized") | sf.flip()
    pixels = view if count == 1 else sf.views(**{f"view{number}": view for number in range(count)})
    return sf.clips(videos, 8, 8, sampling="random", shuffle=True) | sf.decode() | pixels | sf.batch(BATCH)


def inputs(bench: Bench) -> list[str]:
    return bench.videos(size=(454, 256), files=bench.pick(64, quick=4))


def run(bench: Bench) -> None:
    videos = inputs(bench)
    sides = {"two views": partial(crops, videos, 2), "one crop": partial(crops, videos, 1)}
    bench.race("Views, by CPU time", sides, unit="clips", each=BATCH, by="cpu", target=1 / 1.2, seconds=10)
