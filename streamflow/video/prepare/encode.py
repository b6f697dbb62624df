"""Re-encoding one video so that it is cheap to read at random, with the same frames at the same times."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from streamflow.errors import StreamflowError, UsageError, VideoError
from streamflow.forks import ForkGuard
from streamflow.video.decode.reader import Reader
from streamflow.video.index.model import VideoIndex
from streamflow.video.pixels.convert import Converter
from streamflow.video.pixels.deep import ToneCurve, is_deep_gray
from streamflow.video.pixels.picture import Picture
from streamflow.video.sound.reading import SoundFormat

_FINEST_CLOCK = 1_000_000
_QUALITY_FRAMES = 12
_BT709 = 1
_AAC_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)
_SOUND_AT_ONCE_S = 8  # the muxer waits no longer than 10 s for a stream
_TO_YUV = int(Interpolation.AREA) | int(Interpolation.ACCURATE_RND) | int(Interpolation.FULL_CHR_H_INP)
# Without CABAC, the loop filter or B-frames, a frame costs little and needs none that comes after it.
_X264 = {"preset": "veryfast", "tune": "fastdecode"}
_X264_PARAMS = "scenecut=0:bframes=0:ref=1:psy=0"


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    """`size` (height, width) stretches every video to that. Otherwise larger ones shrink to `short_side`."""

    short_side: int = 256
    size: tuple[int, int] | None = None
    keyframe_every: int = 4
    crf: int = 22
    audio: bool = field(default=False, repr=False)  # keep the sound, as AAC

    def __str__(self) -> str:
        return repr(self) + " with sound" * self.audio  # stored with each copy, so without sound it must stay as it is

    def __post_init__(self) -> None:
        if self.short_side < 2 or self.short_side % 2:
            raise UsageError(f"the short side must be an even number of pixels, not {self.short_side}")
        if self.size and any(not 2 <= side <= 8192 or side % 2 for side in self.size):
            raise UsageError(f"height and width must be even, and from 2 to 8192, not {self.size}")
        if self.keyframe_every < 1:
            raise UsageError(f"keyframes must be 1 or more frames apart, not {self.keyframe_every}")
        if not 1 <= self.crf <= 51:
            raise UsageError(f"the CRF must be from 1 (best) to 51 (smallest), not {self.crf}")

    def size_for(self, index: VideoIndex) -> tuple[int, int]:
        """Return the height and width of the copy, whose pixels are square."""
        if self.size:
            return self.size
        height, width = index.height, index.width * index.pixel_aspect
        scale = min(1.0, self.short_side / min(height, width))
        return max(2, 2 * round(height * scale / 2)), max(2, 2 * round(width * scale / 2))


@dataclass(frozen=True)
class Encoded:
    """`squared_error` is the mean over sampled frames of the copy against the resized original, in RGB."""

    frames: int
    source_bytes: int
    output_bytes: int
    squared_error: float
    warnings: tuple[str, ...]


class Stopped(Exception):
    """The caller asked for the work to end."""


def encode_video(
    source: str, output: str, settings: PrepareSettings, *, threads: int = 1, stop: threading.Event | None = None
) -> Encoded:
    """Write the copy of `source` to `output`, whole or not at all, and check its frame count and times."""
    folder, name = os.path.split(output)
    draft = os.path.join(folder, f".{name}.part")
    with Reader(source, threads=threads) as reader:
        try:
            os.makedirs(folder or ".", exist_ok=True)
            with open(draft, "wb"):  # FFmpeg would report a folder that can't be written only at the first packet
                pass
            samples, losses = _encode(reader, os.path.abspath(draft), settings, threads, stop)
            with open(draft, "rb") as file:
                os.fsync(file.fileno())
            os.replace(draft, output)
        except OSError as error:
            raise StreamflowError(f"{output}: can't be written: {error.strerror}") from None
        except av.FFmpegError as error:
            raise VideoError(source, f"it can't be encoded as H.264 ({error.strerror}).") from None
        finally:
            with suppress(OSError):
                os.unlink(draft)
        index, warnings = reader.index, (*reader.take_warnings(), *(f"{reader.name}: {loss}." for loss in losses))

    try:
        squared_error = _compare(source, index, output, samples)
    except VideoError:
        os.unlink(output)
        raise
    source_bytes = os.path.getsize(source) if os.path.isfile(source) else int(index.packets.sizes.sum())
    return Encoded(len(index), source_bytes, os.path.getsize(output), squared_error, warnings)


def clock_for(times: NDArray[np.float64]) -> int:
    """Return ticks a second that put each of `times` on a tick, or else within half a microsecond of one."""
    clock = 1
    for step in np.unique(np.diff(times).round(12)):
        clock = math.lcm(clock, Fraction(step).limit_denominator(_FINEST_CLOCK).denominator)
        if clock > _FINEST_CLOCK:
            return _FINEST_CLOCK
    if np.abs(np.rint(times * clock) / clock - times).max() > 1e-8:
        return _FINEST_CLOCK
    return clock * math.ceil(10_000 / clock)


def _encode(
    reader: Reader, draft: str, settings: PrepareSettings, threads: int, stop: threading.Event | None
) -> tuple[dict[int, NDArray[np.uint8]], list[str]]:
    """Encode every frame. Return a few as they went in, and what is lost."""
    index = reader.index
    size = settings.size_for(index)
    edges = np.append(index.times, index.duration)
    clock = clock_for(edges)
    order = np.arange(len(edges))
    ticks = (np.maximum.accumulate(np.rint(edges * clock).astype(np.int64) - order) + order).tolist()  # no two alike
    lengths = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))
    sampled = set(np.random.default_rng(0).permutation(len(index))[:_QUALITY_FRAMES].tolist())
    samples, losses = {}, []
    converter, to_yuv = Converter(), VideoReformatter()

    muxing = {"movflags": "+faststart", "video_track_timescale": str(clock), "movie_timescale": str(clock)}
    with av.open(f"file:{draft}", "w", format="mp4", container_options=muxing) as container:
        options = {**_X264, "crf": str(settings.crf), "x264-params": f"keyint={settings.keyframe_every}:{_X264_PARAMS}"}
        stream = container.add_stream("libx264", rate=Fraction(index.rate).limit_denominator(1001), options=options)
        encoder = stream.codec_context
        _guard = ForkGuard(encoder)
        encoder.height, encoder.width = size
        encoder.pix_fmt, encoder.color_range = "yuv420p", ColorRange.MPEG
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
        encoder.time_base = stream.time_base = Fraction(1, clock)
        encoder.thread_count, encoder.thread_type = threads, "FRAME"  # slices would be slower to decode

        sound = _write_sound(reader, container) if settings.audio and reader.clock.sound else iter(())
        sound_s = next(sound, math.inf)

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = lengths[packet.pts]
                container.mux(packet)

        for number, picture in enumerate(reader.pictures(range(len(index)), final=True)):
            if stop and stop.is_set():
                raise Stopped
            if not number:
                losses = _losses(picture)
            pixels = converter.convert(picture, size=size)
            if number in sampled:
                samples[number] = pixels
            frame = to_yuv.reformat(
                av.VideoFrame.from_ndarray(pixels, format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_TO_YUV,
                threads=1,
            )
            frame.pts, frame.time_base, frame.pict_type = ticks[number], encoder.time_base, PictureType.NONE
            write(frame)
            while sound_s < index.times[number]:
                sound_s = next(sound, math.inf)
        write(None)
        deque(sound, maxlen=0)
    return samples, losses


def _write_sound(reader: Reader, container: av.container.OutputContainer) -> Iterator[float]:
    """Add a sound stream, and yield how many seconds are done, from 0 on.

    It starts and ends where the original's does, so that `audio_valid` doesn't take added silence for sound.
    """
    rate, channels = reader.clock.sound or (0, 0)
    format = SoundFormat(rate if rate in _AAC_RATES else _AAC_RATES[-1], 1 if channels == 1 else 2)
    layout, total = "mono" if format.channels == 1 else "stereo", round(reader.index.duration * format.rate)
    stream = container.add_stream("aac", rate=format.rate, layout=layout)
    stream.bit_rate = min(64_000, 3 * format.rate) * format.channels

    def write(samples: NDArray[np.float32], at: int) -> None:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), format="fltp", layout=layout)
        frame.sample_rate, frame.pts, frame.time_base = format.rate, at, Fraction(1, format.rate)
        container.mux(stream.encode(frame))

    written = None  # up to which sample
    for first in range(0, total, count := _SOUND_AT_ONCE_S * format.rate):
        yield first / format.rate
        samples, valid, _ = reader.sound(first / format.rate, min(count, total - first), format)
        if not len(heard := first + np.flatnonzero(valid)):
            continue
        start, end = int(heard[0]) if written is None else written, int(heard[-1]) + 1
        for gap in range(start, first, count):
            write(np.zeros((format.channels, min(count, first - gap)), np.float32), gap)
        write(samples[:, max(0, start - first) : end - first], max(start, first))
        written = end
    container.mux(stream.encode(None))


def _losses(picture: Picture) -> list[str]:
    """Say what the copy of a video that starts with `picture` can no longer give."""
    if is_deep_gray(picture.frame.format.name):
        return ["its gray values have more than 8 bits, and the copy's have 8. Read depth from the original"]
    if ToneCurve.of(picture):
        return ['it is HDR, and its copy is not tone-mapped, nor can decode(hdr="tonemap") do that later']
    return []


def _compare(source: str, index: VideoIndex, output: str, samples: dict[int, NDArray[np.uint8]]) -> float:
    with Reader(output) as copy:
        if len(copy.index) != len(index):
            raise VideoError(source, f"its copy came out with {len(copy.index)} frames in place of {len(index)}.")
        if (drift := np.abs(copy.index.times - index.times).max()) > 1e-4:
            raise VideoError(source, f"the frames of its copy came out up to {drift:.4f} s off their times.")
        converter = Converter()
        pictures = copy.pictures(list(samples), final=True)
        errors = [
            np.square(converter.convert(picture).astype(np.float32) - wanted).mean()
            for picture, wanted in zip(pictures, samples.values(), strict=True)
        ]
    return float(np.mean(errors))
