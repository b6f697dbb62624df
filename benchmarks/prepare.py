"""Random clips from the copies that `prepare` makes, against plain short runs between keyframes."""

import hashlib
import inspect
import json
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, random_clips
from streamflow.video.prepare import encode
from streamflow.video.prepare.dataset import prepare_videos

NEW, OLD = "prepare", "a keyframe every 4, CRF 22"
_OLD_OPTIONS = {"preset": "veryfast", "tune": "fastdecode", "crf": "22"}
_OLD_OPTIONS["x264-params"] = "keyint=4:scenecut=0:bframes=0:ref=1:psy=0"
_TO_YUV = int(Interpolation.AREA) | int(Interpolation.ACCURATE_RND) | int(Interpolation.FULL_CHR_H_INP)
_EVERY = 7  # of the frames goes into the PSNR: a prime, so that every place between keyframes has its share
_CLIPS_OF_EACH = 50


def inputs(bench: Bench) -> dict[str, Any]:
    originals = bench.videos(bench.pick((1280, 720), (320, 180)))
    encoder = hashlib.sha256(inspect.getsource(encode).encode()).hexdigest()[:12]
    folder = bench.made(f"prepared by {encoder}", partial(_make_copies, originals))
    return json.loads((folder / "copies.json").read_text())  # type: ignore[no-any-return]


def run(bench: Bench) -> None:
    copies = inputs(bench)
    for title, frames, stride, target in (("8 frames at stride 8", 8, 8, 1.3), ("16 frames in a row", 16, 1, None)):
        sides = {name: partial(_clips, copies[name]["paths"], frames, stride) for name in (NEW, OLD)}
        bench.race(f"Clips of {title}", sides, unit="frames", each=BATCH * frames, target=target)
    cells = [
        [name, f"{each['psnr']:.2f}", f"{each['bytes'] / copies[OLD]['bytes']:.2f}×"] for name, each in copies.items()
    ]
    bench.table("Copies of 720p", ["", "PSNR, dB", "Bytes"], cells)


def _clips(paths: list[str], frames: int, stride: int) -> sf.Pipeline:
    return random_clips(paths * _CLIPS_OF_EACH, frames, stride)


def _make_copies(originals: list[str], folder: Path) -> None:
    outputs = prepare_videos(originals, folder / "new").outputs
    paths = {NEW: [outputs[path] for path in originals], OLD: [str(folder / f"{n}.mp4") for n in range(len(originals))]}
    errors: dict[str, list[float]] = {NEW: [], OLD: []}
    for original, new, old in zip(originals, paths[NEW], paths[OLD], strict=True):
        with sf.Video(original) as video, sf.Video(new) as copy:
            true = video.read(range(len(video)), size=(copy.height, copy.width))
            _encode_as_before(true, video.rate, old)
        for name, path in ((NEW, new), (OLD, old)):
            with sf.Video(path) as copy:
                errors[name] += np.square(copy[::_EVERY] - true[::_EVERY].astype(np.float32)).mean((1, 2, 3)).tolist()
    facts = {
        name: {
            "paths": paths[name],
            "psnr": 10 * np.log10(255**2 / np.mean(errors[name])),
            "bytes": sum(Path(path).stat().st_size for path in paths[name]),
        }
        for name in paths
    }
    (folder / "copies.json").write_text(json.dumps(facts))


def _encode_as_before(pictures: Any, rate: float, path: str) -> None:
    with av.open(path, "w") as file:
        stream: Any = file.add_stream("libx264", Fraction(rate).limit_denominator(1001), _OLD_OPTIONS)
        stream.height, stream.width = pictures.shape[1:3]
        stream.codec_context.colorspace, stream.thread_type, to_yuv = 1, "FRAME", VideoReformatter()
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            colours: Any = {"dst_colorspace": "ITU709", "dst_color_range": "MPEG", "interpolation": _TO_YUV}
            file.mux(stream.encode(to_yuv.reformat(frame, format="yuv420p", **colours)))
        file.mux(stream.encode(None))
