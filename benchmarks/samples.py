"""Clips with sound, and samples of three cameras at two given times, against TorchCodec in a DataLoader."""

import functools
import random
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

import streamflow as sf
from benchmarks.kit import Bench
from benchmarks.kit.sides import BATCH, look_alike
from streamflow.system import usable_cores

_RATE, _SOUND_RATE, _WANTED_RATE = 30, 44100, 16000
_FRAMES, _STRIDE, _SECONDS, _SAMPLES = 16, 2, 4, 4000
_CAMERAS = ("top", "left", "right")
_MOST_SOUND_ERROR = 0.02

Row = dict[str, Any]


def inputs(bench: Bench) -> tuple[str, list[str]]:
    silent, camera = bench.long_video((454, 256), _SECONDS, 60), Path(bench.long_video((640, 480), _SECONDS, 2))
    cameras = [bench.made(f"{name}.mp4", lambda path: path.write_bytes(camera.read_bytes())) for name in _CAMERAS]
    return str(bench.made("talk.mp4", partial(_add_sound, silent))), list(map(str, cameras))


def run(bench: Bench) -> None:
    (talk, files), chance, span = inputs(bench), random.Random(0), _FRAMES * _STRIDE
    starts = [chance.randrange(_SECONDS * _RATE - span) for _ in range(_SAMPLES)]
    clips = [{"path": talk, "start_frame": start, "end_frame": start + span} for start in starts]
    cameras = {
        name: {"path": path, "start": at / 3} for at, (name, path) in enumerate(zip(_CAMERAS, files, strict=True))
    }
    moments = [{"cameras": cameras, "times": [start / _RATE, (start + 3) / _RATE]} for start in starts]
    for title, rows, ours, theirs in (
        ("Random clips of 454×256, with sound", clips, _with_sound, _peer_with_sound),
        ("Three cameras of 640×480", moments, _three_cameras, _peer_three_cameras),
    ):
        sides = {"streamflow": partial(ours, rows), "TorchCodec": bench.peer(partial(_data_loader, rows, theirs))}
        bench.race(title, sides, unit="samples", each=BATCH, same=_same)


def _same(ours: list[Any], theirs: list[Any]) -> bool:
    def alike(own: Any, other: Any) -> bool:
        if own.dtype == np.uint8:
            return look_alike(own, other)
        return bool(np.abs(own - other / 2**0.5).mean() <= _MOST_SOUND_ERROR)  # it adds two channels at -3 dB each

    return all(map(alike, ours, theirs))


def _with_sound(rows: list[Row]) -> Iterator[Any]:
    # Each row is read by itself, as if it were another file, so no two clips share a pass or an open file.
    clips = sf.source(rows) | sf.clips(frames=_FRAMES, stride=_STRIDE, sampling="spaced")
    return ([batch.frames, batch.extras["audio"]] for batch in clips | sf.decode(audio=_WANTED_RATE) | sf.batch(BATCH))


def _three_cameras(rows: list[Row]) -> Iterator[Any]:
    samples = sf.source(rows) | sf.clips(sampling="given", tolerance_s=1e-4) | sf.decode() | sf.batch(BATCH)
    return ([batch.extras[name] for name in _CAMERAS] for batch in samples)


def _data_loader(rows: Any, read: Callable[[Row], Any]) -> Iterator[Any]:
    import torchcodec  # noqa: F401  # here, where its absence shows as such
    from torch.utils.data import DataLoader, default_collate

    def collate(batch: list[Row]) -> Any:
        return default_collate(list(map(read, batch)))

    loader = DataLoader(rows, BATCH, num_workers=usable_cores(), collate_fn=collate)
    return ([part.numpy() for part in batch] for batch in loader)


def _decoder(path: str) -> Any:
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path, seek_mode="approximate", dimension_order="NHWC")


_kept_decoder = functools.cache(_decoder)  # as LeRobot does: a robot's dataset has a few long files


def _peer_with_sound(row: Row) -> Any:
    import torch
    from torchcodec.decoders import AudioDecoder

    first, end = row["start_frame"], row["end_frame"]
    frames = _decoder(row["path"]).get_frames_in_range(first, end, _STRIDE).data
    decoder = AudioDecoder(row["path"], sample_rate=_WANTED_RATE, num_channels=1)
    sound = decoder.get_samples_played_in_range(first / _RATE, end / _RATE).data
    return frames, torch.nn.functional.pad(sound, (0, round((end - first) / _RATE * _WANTED_RATE) - sound.shape[1]))


def _peer_three_cameras(row: Row) -> Any:
    return [
        _kept_decoder(camera["path"]).get_frames_at([round((camera["start"] + at) * _RATE) for at in row["times"]]).data
        for camera in row["cameras"].values()
    ]


def _add_sound(silent: str, path: Path) -> None:
    """Copy a video, with stereo AAC of a rising tone."""
    times = np.arange(_SECONDS * _SOUND_RATE) / _SOUND_RATE
    tone = 0.3 * np.sin(2 * np.pi * (200 + 10 * times) * times)
    samples = av.AudioFrame.from_ndarray(np.array([tone, tone], np.float32), "fltp", "stereo")
    samples.sample_rate, samples.pts, samples.time_base = _SOUND_RATE, 0, Fraction(1, _SOUND_RATE)
    with av.open(silent) as source, av.open(str(path), "w") as file:
        video = file.add_stream_from_template(source.streams.video[0])
        sound = file.add_stream("aac", rate=_SOUND_RATE, layout="stereo")
        file.mux([*sound.encode(samples), *sound.encode(None)])
        for packet in (each for each in source.demux(video=0) if each.size):
            packet.stream = video
            file.mux(packet)
