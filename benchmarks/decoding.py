"""What tone mapping costs, and what splitting one read at keyframes gains."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import av

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import SIDE

_HDR_FRAMES = 24
_HLG, _BT2020 = 18, 9


def inputs(bench: Bench) -> tuple[str, Path]:
    long = bench.long_video(seconds=25)
    size = bench.pick((1920, 1080), quick=(320, 180))
    return long, bench.made("hlg.mp4", partial(_write_hdr, long, size))


def run(bench: Bench) -> None:
    long, hdr = inputs(bench)
    for title, size in {"as it is": None, f"to {SIDE}×{SIDE}": (SIDE, SIDE)}.items():
        sides = {f'hdr="{choice}"': partial(_whole, hdr, choice, size) for choice in ("auto", "keep")}
        bench.race(f"10-bit HLG in HEVC, {title}", sides, unit="frames", each=_HDR_FRAMES, target=0.67)
    sides = {f"workers={workers!r}": partial(_one_slot, long, workers) for workers in ("auto", 1)}
    bench.race("One slot of streams", sides, unit="frames", each=16, seconds=bench.pick(4.0, quick=None))


def _whole(path: Path, hdr: Any, size: tuple[int, int] | None) -> Iterator[Any]:
    with sf.Video(path, threads=1, hdr=hdr) as video:
        yield video.read(range(_HDR_FRAMES), size=size)


def _one_slot(path: str, workers: Any) -> sf.Pipeline:
    return sf.streams([path] * 20, 1, 16) | sf.decode(workers=workers) | sf.resize(SIDE, SIDE)


def _write_hdr(source: str, size: tuple[int, int], target: Path) -> None:
    """The footage is only tagged as HDR, which costs the same."""
    with av.open(source) as reading, av.open(str(target), "w") as writing:
        options = {"preset": "veryfast", "crf": "20", "x265-params": "log-level=none"}
        stream: Any = writing.add_stream("libx265", rate=30, options=options)
        tags = stream.codec_context
        (tags.width, tags.height), tags.pix_fmt = size, "yuv420p10le"
        tags.color_trc, tags.color_primaries, tags.colorspace = _HLG, _BT2020, _BT2020
        for number, frame in enumerate(islice(reading.decode(video=0), _HDR_FRAMES)):
            frame = frame.reformat(*size, tags.pix_fmt)
            frame.pts, frame.time_base = number, 1 / stream.average_rate
            writing.mux(stream.encode(frame))
        writing.mux(stream.encode(None))
