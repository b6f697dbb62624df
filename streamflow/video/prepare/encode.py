"""Re-encoding one video so that it is cheap to read at random, with the same frames at the same times."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fractions import Fraction

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from streamflow.errors import StreamflowError, UsageError, VideoError
from streamflow.forks import ForkGuard
from streamflow.video.decode.output import Output
from streamflow.video.decode.reader import Reader
from streamflow.video.header import header_of
from streamflow.video.index.model import VideoIndex
from streamflow.video.pixels.deep import is_deep_gray
from streamflow.video.pixels.geometry import Scale
from streamflow.video.pixels.swscale import ACCURATE_ROUNDING, FULL_CHROMA_IN, ONE_THREAD
from streamflow.video.pixels.viewport import Viewport
from streamflow.video.sound.reading import SoundFormat
from streamflow.video.write.sound import SoundTrack, aac_rate

_FINEST_CLOCK = 1_000_000
_QUALITY_FRAMES = 12
_BT709 = 1
_SOUND_AT_ONCE_S = 8  # the muxer waits no longer than 10 s for a stream
_TO_YUV = int(Interpolation.AREA) | ACCURATE_ROUNDING | FULL_CHROMA_IN
# Without CABAC or the loop filter, a frame costs little.
_X264 = {"preset": "veryfast", "tune": "fastdecode"}
_X264_PARAMS = "scenecut=0:ref=1:psy=0"
# Each B-frame refers to the keyframes on both sides and nothing refers to it, so no unwanted one is decoded.
_BETWEEN_KEYFRAMES = "bframes=15:b-adapt=0:b-pyramid=none:open-gop=1:partitions=i8x8:aq-mode=0:subme=6"
_B_FRAMES_FROM = 8  # frames between keyframes. With fewer, two keyframes cost more than the frames that they save
_FRAMES_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    """`size` (height, width) stretches every video to that. Otherwise larger ones shrink to `short_side`."""

    short_side: int = 256
    size: tuple[int, int] | None = None
    keyframe_every: int = 16
    crf: int = 19
    audio: bool = field(default=True, repr=False)  # keep the sound, as AAC

    def __str__(self) -> str:
        return repr(self) + " with sound" * self.audio  # stored with each copy, so without sound it must stay as it is

    @property
    def has_default_quality(self) -> bool:
        return (self.keyframe_every, self.crf) == (PrepareSettings.keyframe_every, PrepareSettings.crf)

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


@contextmanager
def encode_video(
    source: str, output: str, settings: PrepareSettings, *, threads: int = 1, stop: threading.Event | None = None
) -> Iterator[tuple[str, Encoded]]:
    """Give a draft of the copy of `source`, beside `output`, whose frame count and times have been checked."""
    folder, name = os.path.split(output)
    draft = os.path.abspath(os.path.join(folder, f".{name}.part"))
    try:
        with Reader(source, threads=threads) as reader:
            os.makedirs(folder or ".", exist_ok=True)
            with open(draft, "wb") as file:  # FFmpeg would tell of a folder that can't be written only at a packet
                samples = _encode(reader, draft, settings, threads, stop)
                os.fsync(file.fileno())
            index, warnings = reader.index, reader.take_warnings()
        if is_deep_gray(index.decoder.pix_fmt):
            warnings.append(f"{reader.name}: its gray values have more than 8 bits. Read depth from the original.")
        source_bytes = os.path.getsize(source) if os.path.isfile(source) else int(index.packets.sizes.sum())
        squared_error = _compare(source, index, draft, samples)
        yield draft, Encoded(len(index), source_bytes, os.path.getsize(draft), squared_error, tuple(warnings))
    except OSError as error:
        raise StreamflowError(f"{output}: can't be written: {error.strerror}") from None
    except av.FFmpegError as error:
        raise VideoError(source, f"it can't be encoded as H.264 ({error.strerror}).") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


def read_rgb(reader: Reader, numbers: Sequence[int], size: tuple[int, int], *, final: bool) -> NDArray[np.uint8]:
    """Return the frames that `decode() | resize(*size)` gives."""
    whole = Viewport.whole(reader.index.height, reader.index.width)
    frames = np.empty((len(numbers), *size, 3), np.uint8)
    viewport = whole.then(Scale(size, "area")) or whole
    reader.read_into([Output(np.array(numbers, np.int64), viewport, "rgb", frames)], final=final)
    return frames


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
) -> dict[int, NDArray[np.uint8]]:
    """Encode every frame, and return a few as they went in."""
    index = reader.index
    size = settings.size_for(index)
    edges = np.append(index.times, index.duration)
    clock = clock_for(edges)
    order = np.arange(len(edges))
    ticks = (np.maximum.accumulate(np.rint(edges * clock).astype(np.int64) - order) + order).tolist()  # no two alike
    lengths = dict(zip(ticks, np.diff(ticks).tolist(), strict=False))
    sampled = set(np.random.default_rng(0).permutation(len(index))[:_QUALITY_FRAMES].tolist())
    samples, to_yuv = {}, VideoReformatter()
    runs = (range(len(index))[first : first + _FRAMES_AT_ONCE] for first in range(0, len(index), _FRAMES_AT_ONCE))
    pictures = (pixels for run in runs for pixels in read_rgb(reader, run, size, final=run[-1] == len(index) - 1))
    between = _BETWEEN_KEYFRAMES if settings.keyframe_every >= _B_FRAMES_FROM else "bframes=0"
    parameters = f"keyint={settings.keyframe_every}:{_X264_PARAMS}:{between}"

    muxing = {"movflags": "+faststart", "video_track_timescale": str(clock), "movie_timescale": str(clock)}
    with av.open(f"file:{draft}", "w", format="mp4", container_options=muxing) as container:
        options = {**_X264, "crf": str(settings.crf), "x264-params": parameters}
        stream = container.add_stream("libx264", rate=Fraction(index.rate).limit_denominator(1001), options=options)
        encoder = stream.codec_context
        _guard = ForkGuard(encoder)
        encoder.height, encoder.width = size
        encoder.pix_fmt, encoder.color_range = "yuv420p", ColorRange.MPEG
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
        encoder.time_base = stream.time_base = Fraction(1, clock)
        encoder.thread_count, encoder.thread_type = threads, "FRAME"  # slices would be slower to decode

        sound = _write_sound(reader, container) if settings.audio else iter(())
        sound_s = next(sound, math.inf)

        def write(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = lengths[packet.pts]
                container.mux(packet)

        for number, pixels in enumerate(pictures):
            if stop and stop.is_set():
                raise Stopped
            if number in sampled:
                samples[number] = pixels.copy()
            frame = to_yuv.reformat(
                av.VideoFrame.from_ndarray(pixels, format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_TO_YUV,
                **ONE_THREAD,
            )
            frame.pts, frame.time_base = ticks[number], encoder.time_base
            # An MP4 knows how long its last frame lasts only if that is decoded last too.
            frame.pict_type = PictureType.P if number >= len(index) - 2 else PictureType.NONE
            write(frame)
            while sound_s < index.times[number]:
                sound_s = next(sound, math.inf)
        write(None)
        deque(sound, maxlen=0)
    return samples


def _write_sound(reader: Reader, container: av.container.OutputContainer) -> Iterator[float]:
    """Add a sound stream, and yield how many seconds are done, from 0 on.

    It starts and ends where the original's does, so that `audio_valid` doesn't take added silence for sound.
    """
    original = next((stream for stream in header_of(reader.storage).streams if stream.kind == "audio"), None)
    if original is None:
        return
    format = SoundFormat(aac_rate(int(original.rate or 48_000)), 1 if original.channels == 1 else 2)
    track, total = SoundTrack(container, *format), round(reader.index.duration * format.rate)
    for first in range(0, total, count := _SOUND_AT_ONCE_S * format.rate):
        yield first / format.rate
        samples, valid, _ = reader.sound(first / format.rate, min(count, total - first), format)
        if len(heard := np.flatnonzero(valid)):
            track.add(samples[:, heard[0] : heard[-1] + 1], first + int(heard[0]))
    track.close()


def _compare(source: str, index: VideoIndex, draft: str, samples: dict[int, NDArray[np.uint8]]) -> float:
    with open(draft, "rb") as file, Reader(file) as copy:  # by its name, it would leave a stored index behind
        if len(copy.index) != len(index):
            raise VideoError(source, f"its copy came out with {len(copy.index)} frames in place of {len(index)}.")
        if (drift := np.abs(copy.index.times - index.times).max()) > 1e-4:
            raise VideoError(source, f"the frames of its copy came out up to {drift:.4f} s off their times.")
        wanted = np.stack(list(samples.values()))
        frames = read_rgb(copy, list(samples), wanted.shape[1:3], final=True)
    return float(np.square(frames.astype(np.float32) - wanted).mean())
