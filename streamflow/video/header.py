"""What a file's header says of it. That may be missing or wrong, so nothing that is exact depends on it."""

from contextlib import closing
from fractions import Fraction
from typing import Any, NamedTuple

import av

from streamflow.video.io.container import Container, pixel_format_of
from streamflow.video.io.inputs import VideoInput, open_storage
from streamflow.video.io.storage import Storage

# FFmpeg's names, by number. PyAV gives only the numbers.
_SPACES = (
    "gbr bt709 - - fcc bt470bg smpte170m smpte240m ycgco bt2020nc bt2020c smpte2085 chroma-derived-nc "
    "chroma-derived-c ictcp"
)
_PRIMARIES = "- bt709 - - bt470m bt470bg smpte170m smpte240m film bt2020 smpte428 smpte431 smpte432"
_TRANSFERS = (
    "- bt709 - - bt470m bt470bg smpte170m smpte240m linear log100 log316 iec61966-2-4 bt1361e iec61966-2-1 "
    "bt2020-10 bt2020-12 smpte2084 smpte428 arib-std-b67"
)


class StreamHeader(NamedTuple):
    """One stream as the header describes it. A field is None where the header is silent.

    Attributes:
        index: Its place among all the file's streams.
        kind: "video", "audio", "subtitle", "data" or "attachment".
        number: What `stream=` of `Video` or `Sound` takes. None for cover art and other kinds.
        codec: FFmpeg's name for the codec.
        bit_rate: Bits a second.
        time_base: The seconds in one tick of its clock.
        start_time: Seconds on the container's clock.
        duration: Seconds.
        frames: The count of frames, or of packets of sound.
        rate: The mean of frames a second, or samples a second.
        base_rate: The lowest rate on which all frames' times fall, as FFmpeg guesses it.
        width: In stored pixels, before any rotation.
        height: In stored pixels, before any rotation.
        pixel_aspect: A pixel's width over its height.
        pixel_format: Such as "yuv420p".
        color_space: The colour matrix, such as "bt709".
        color_primaries: Such as "bt2020".
        color_transfer: Such as "smpte2084".
        channels: The count of sound channels.
        sample_format: Such as "fltp".
    """

    index: int  # type: ignore[assignment]
    kind: str
    number: int | None
    codec: str | None
    bit_rate: int | None
    time_base: Fraction | None
    start_time: float | None
    duration: float | None
    frames: int | None
    rate: Fraction | None = None
    base_rate: Fraction | None = None
    width: int | None = None
    height: int | None = None
    pixel_aspect: Fraction | None = None
    pixel_format: str | None = None
    color_space: str | None = None
    color_primaries: str | None = None
    color_transfer: str | None = None
    channels: int | None = None
    sample_format: str | None = None


class FileHeader(NamedTuple):
    """A whole file as its header describes it.

    Attributes:
        duration: Seconds, or None.
        bit_rate: Bits a second, or None.
        best_video: The `index` of the video stream that a player would choose, or None.
        best_sound: The same for sound.
        streams: All its streams, by `index`.
    """

    duration: float | None
    bit_rate: int | None
    best_video: int | None
    best_sound: int | None
    streams: tuple[StreamHeader, ...]


def read_header(source: VideoInput) -> FileHeader:
    """Return what the header of a video or sound file says, without indexing the file.

    Args:
        source: A path, a URL, bytes or a binary file.
    """
    with closing(open_storage(source)) as storage:
        return header_of(storage)


def header_of(storage: Storage) -> FileHeader:
    with closing(Container(storage)) as opened:
        file = opened.container
        numbers = {each.index: at for kind in (opened.videos, file.streams.audio) for at, each in enumerate(kind)}
        video, sound = (best.index if (best := file.streams.best(kind)) else None for kind in ("video", "audio"))
        if video not in numbers:
            video = next((each.index for each in opened.videos), None)
        streams = tuple(_describe(stream, numbers.get(stream.index)) for stream in file.streams)
        return FileHeader((file.duration or 0) / av.time_base or None, file.bit_rate or None, video, sound, streams)


def _describe(stream: Any, number: int | None) -> StreamHeader:
    context, time_base = stream.codec_context, _fraction(stream.time_base)
    start, duration = (
        None if ticks is None or time_base is None else float(ticks * time_base)
        for ticks in (stream.start_time, stream.duration or None)
    )
    codec, bit_rate = (context.codec.canonical_name, context.bit_rate or None) if context else (None, None)
    header = StreamHeader(
        stream.index, stream.type, number, codec, bit_rate, time_base, start, duration, stream.frames or None
    )
    if context and stream.type == "audio":
        format = context.format.name if context.format else None
        rate = _fraction(context.sample_rate)
        return header._replace(rate=rate, channels=context.channels or None, sample_format=format)
    if context and stream.type == "video":
        return header._replace(
            rate=_fraction(stream.average_rate),
            base_rate=_fraction(stream.base_rate),
            width=context.width or None,
            height=context.height or None,
            pixel_aspect=_fraction(stream.sample_aspect_ratio),
            pixel_format=pixel_format_of(context),
            color_space=_name(_SPACES, context.colorspace),
            color_primaries=_name(_PRIMARIES, context.color_primaries),
            color_transfer=_name(_TRANSFERS, context.color_trc),
        )
    return header


def _fraction(ratio: Any) -> Fraction | None:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def _name(names: str, number: int) -> str | None:
    return next((name for name in names.split()[number : number + 1] if name != "-"), None)
