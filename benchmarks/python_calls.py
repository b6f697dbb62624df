"""The Python calls between source and consumer for each clip, by the part that makes them."""

import sys
import threading
from collections import Counter
from pathlib import Path
from types import FrameType

import streamflow as sf
from benchmarks.kit import Bench

PUBLISHED = False
PARTS = ("sources", "engine", "stages", "video", "other")

_PACKAGE = Path(sf.__file__).parent


def calls_for_each_clip(source: sf.Pipeline) -> list[float]:
    by_file = Counter[str]()

    def count(frame: FrameType, event: str, _: object) -> None:
        by_file[frame.f_code.co_filename] += event == "call"

    loader = source | sf.decode(workers=2) | sf.resize(224, 224) | sf.batch(8)
    sum(map(len, loader))  # the first epoch indexes the files
    threading.setprofile(count)
    sys.setprofile(count)
    try:
        clips = sum(map(len, loader))
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    by_part = Counter[str]()
    for file, calls in by_file.items():
        by_part[next((part for part in PARTS if Path(file).is_relative_to(_PACKAGE / part)), "other")] += calls
    return [calls / clips for calls in (by_part.total(), *(by_part[part] for part in PARTS))]


def inputs(bench: Bench) -> list[str]:
    return bench.videos(size=(454, 256), files=bench.pick(16, quick=4))


def run(bench: Bench) -> None:
    videos = inputs(bench)
    sources = {
        "in order": sf.clips(videos, 20),
        "streams": sf.streams(videos, 8, 20),
        "random": sf.clips(videos, 8, 8, sampling="random", shuffle=True),
    }
    rows = [[name, *(f"{calls:.0f}" for calls in calls_for_each_clip(source))] for name, source in sources.items()]
    bench.table("Python calls for each clip", ["clips", "all", *PARTS], rows)
