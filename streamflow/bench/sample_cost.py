"""Clips with sound, and samples of three cameras, against TorchCodec: `python -m streamflow.bench.sample_cost`."""

import argparse
import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import streamflow as sf
from streamflow.bench.machine import describe_machine
from streamflow.bench.ratios import ratio_of
from streamflow.system import usable_cores

_RATE = 30
_SOUND_RATE, _WANTED_RATE = 44100, 16000
_FRAMES, _STRIDE, _BATCH = 16, 2, 8
_CAMERAS = ("top", "left", "right")
_MOST_LEVELS, _MOST_SOUND_ERROR = 2.0, 0.02  # mean differences between the two sides

Row = dict[str, Any]


def write_video(path: Path, size: tuple[int, int], seconds: int, gop: int, *, sound: bool) -> str:
    """Write H.264 of a pan over blurred noise, with stereo AAC of a rising tone."""
    height, width = size
    noise = np.random.default_rng(0).integers(0, 256, (height // 6, width // 3, 3), np.uint8)
    scene = av.VideoFrame.from_ndarray(noise).reformat(2 * width, height, interpolation="BICUBIC").to_ndarray()
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=_RATE, options={"preset": "veryfast", "g": str(gop)})
        video.height, video.width = size
        if sound:
            stream = container.add_stream("aac", rate=_SOUND_RATE, layout="stereo")
            times = np.arange(seconds * _SOUND_RATE) / _SOUND_RATE
            tone = 0.3 * np.sin(2 * np.pi * (200 + 10 * times) * times)
            samples = av.AudioFrame.from_ndarray(np.array([tone, tone], np.float32), "fltp", "stereo")
            samples.sample_rate, samples.pts, samples.time_base = _SOUND_RATE, 0, Fraction(1, _SOUND_RATE)
            container.mux([*stream.encode(samples), *stream.encode(None)])
        for number in range(seconds * _RATE):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, number % width :][:, :width], np.uint8))
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    return str(path)


class TorchCodecRows(Dataset[Any]):
    def __init__(self, rows: list[Row], read: Callable[[Row], Any]) -> None:
        self._rows, self._read = rows, read

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Any:
        return self._read(self._rows[number])


def _decoder(path: str) -> Any:
    from torchcodec.decoders import VideoDecoder  # type: ignore[attr-defined]

    return VideoDecoder(path, seek_mode="approximate", dimension_order="NHWC")


_kept_decoder = functools.cache(_decoder)  # as LeRobot does: a robot's dataset has a few long files


def _clip_with_sound(row: Row) -> Any:
    from torchcodec.decoders import AudioDecoder  # type: ignore[attr-defined]

    first, span = row["start_frame"], _FRAMES * _STRIDE
    frames = _decoder(row["path"]).get_frames_in_range(first, first + span, _STRIDE).data
    decoder = AudioDecoder(row["path"], sample_rate=_WANTED_RATE, num_channels=1)
    sound = decoder.get_samples_played_in_range(first / _RATE, (first + span) / _RATE).data
    return frames, torch.nn.functional.pad(sound, (0, round(span / _RATE * _WANTED_RATE) - sound.shape[1]))


def _three_cameras(row: Row) -> Any:
    return [
        _kept_decoder(camera["path"]).get_frames_at([round((camera["start"] + at) * _RATE) for at in row["times"]]).data
        for camera in row["cameras"].values()
    ]


def _check_same(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    for own, other in zip(ours, (part.numpy() for part in theirs), strict=True):
        if own.dtype == np.uint8:
            same = np.abs(own[:, -1].astype(np.int16) - other[:, -1]).mean() <= _MOST_LEVELS
        else:  # TorchCodec adds two channels at -3 dB each, where streamflow takes their mean
            same = np.abs(own - other / 2**0.5).mean() <= _MOST_SOUND_ERROR
        if not same:
            raise SystemExit(f"The two sides give different arrays of {list(own.shape)}, so they are not raced.")


def _race(title: str, rows: list[Row], ours: sf.Pipeline, parts: Any, read: Callable[[Row], Any], options: Any) -> None:
    def speed(loader: Iterable[Any]) -> float:
        start = time.perf_counter()
        for _ in loader:
            pass
        return len(rows) / (time.perf_counter() - start)

    theirs = DataLoader(TorchCodecRows(rows, read), _BATCH, num_workers=options.workers, persistent_workers=True)
    with ours:
        speed(theirs)  # which forks its workers before ours have started
        speed(ours)
        _check_same(parts(next(iter(ours))), next(iter(theirs)))
        speed(theirs), speed(ours)
        own, other = zip(*((speed(ours), speed(theirs)) for _ in range(options.rounds)), strict=True)
    print(f"{title}: {statistics.fmean(own):.1f} and {statistics.fmean(other):.1f} samples a second")
    print(f"  streamflow / TorchCodec: {ratio_of(own, other)}", flush=True)


def _race_sound(folder: Path, options: Any) -> None:
    size = options.height, options.height * 16 // 9 // 2 * 2
    path, chance = write_video(folder / "talk.mp4", size, options.seconds, 60, sound=True), random.Random(0)
    starts = [chance.randrange(options.seconds * _RATE - _FRAMES * _STRIDE) for _ in range(options.samples)]
    rows = [{"path": path, "start_frame": start, "end_frame": start + _FRAMES * _STRIDE} for start in starts]
    # Each row is read by itself, as if it were another file, so no two clips share a pass or an open file.
    clips = sf.source(rows) | sf.clips(frames=_FRAMES, stride=_STRIDE, sampling="spaced")
    ours = clips | sf.decode(audio=_WANTED_RATE, workers=options.workers) | sf.batch(_BATCH)
    title = f"Random clips with sound, {size[1]}×{size[0]}"
    _race(title, rows, ours, lambda batch: (batch.frames, batch.extras["audio"]), _clip_with_sound, options)


def _race_cameras(folder: Path, options: Any) -> None:
    size, chance = (options.camera_height, options.camera_height * 2 // 3 * 2), random.Random(0)
    video = Path(write_video(folder / "camera.mp4", size, options.seconds, 2, sound=False)).read_bytes()
    cameras = {name: {"path": str(folder / f"{name}.mp4"), "start": at / 3} for at, name in enumerate(_CAMERAS)}
    for name in _CAMERAS:
        (folder / f"{name}.mp4").write_bytes(video)
    steps = [chance.randrange((options.seconds - 1) * _RATE) for _ in range(options.samples)]
    rows = [{"cameras": cameras, "times": [step / _RATE, (step + 3) / _RATE]} for step in steps]
    samples = sf.source(rows) | sf.clips(sampling="given", tolerance_s=1e-4)
    ours = samples | sf.decode(workers=options.workers) | sf.batch(_BATCH)
    title = f"Three cameras at two given times, {size[1]}×{size[0]}"
    _race(title, rows, ours, lambda batch: [batch.extras[name] for name in _CAMERAS], _three_cameras, options)


_RACES = {"sound": _race_sound, "cameras": _race_cameras}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m streamflow.bench.sample_cost", description=__doc__)
    parser.add_argument("--workers", type=int, default=usable_cores(), help="threads of ours, processes of theirs")
    parser.add_argument("--samples", type=int, default=64, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=10, help="of each video, from 2 up")
    parser.add_argument("--height", type=int, default=256, help="of the video with sound")
    parser.add_argument("--camera-height", type=int, default=480)
    parser.add_argument("--only", choices=_RACES)
    options = parser.parse_args(arguments)
    print(", ".join(f"{key}: {value}" for key, value in describe_machine([]).items() if key != "GPU"))
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.only] if options.only else _RACES:
            _RACES[name](Path(scratch), options)


if __name__ == "__main__":
    main()
