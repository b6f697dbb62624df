"""From pictures and their times to H.264 packets."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.video.pixels.swscale import ONE_THREAD

CLOCK = 90_000  # ticks a second, as in RTP
USUAL_RATE = 25

_BT709 = 1
# No frame waits for later ones, so a stream is not late and a killed process loses little.
_X264 = {"preset": "veryfast", "tune": "zerolatency", "forced-idr": "1"}


@dataclass(frozen=True)
class EncoderSettings:
    color: str
    options: Mapping[str, str]
    keyframe_s: float
    threads: int  # 0 leaves it to x264
    at_once: bool  # give each packet with its own frame. Otherwise it comes one later, and its length is known


class FrameSound(NamedTuple):
    """What is heard from one frame's time on."""

    samples: NDArray[np.float32]  # [channels, count]
    rate: int


class EncodedFrame(NamedTuple):
    data: bytes
    tick: int
    is_keyframe: bool
    size: tuple[int, int]  # height and width
    sound: FrameSound | None


class Encoder(ProcessBound):
    """Takes uint8 pictures `[H, W, C]` of one size. An odd side grows by one pixel, as H.264's usual format needs."""

    def __init__(self, settings: EncoderSettings, height: int, width: int, pixel_aspect: float = 1.0) -> None:
        self._settings = settings
        self._size = height + height % 2, width + width % 2
        self._to_yuv = VideoReformatter()
        self._keyframe_due: int | None = None
        self._sounds: dict[int, FrameSound | None] = {}  # of the frames that x264 still holds, by tick
        codec: Any = av.CodecContext.create("libx264", "w")
        self._codec = codec
        codec.height, codec.width = self._size
        codec.sample_aspect_ratio = Fraction(pixel_aspect).limit_denominator(1000)
        codec.pix_fmt, codec.color_range = "yuv420p", ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.time_base, codec.framerate = Fraction(1, CLOCK), Fraction(USUAL_RATE)
        codec.thread_count, codec.thread_type = settings.threads, "SLICE"
        own = ["force-cfr=0"] * (not settings.at_once)
        parameters = ":".join(filter(None, [*own, settings.options.get("x264-params"), "bframes=0"]))
        codec.options = {**_X264, **settings.options, "x264-params": parameters}
        try:
            codec.open()
        except av.FFmpegError as error:
            given = f" with the options {dict(settings.options)}" if settings.options else ""
            raise UsageError(f"x264 can't encode {width}×{height}{given} ({error.strerror})") from None
        if unknown := codec.options.keys() & settings.options.keys():
            raise UsageError(f"libx264 has no option {min(unknown)!r}")

    def encode(self, picture: NDArray[np.uint8], tick: int, sound: FrameSound | None = None) -> list[EncodedFrame]:
        self._sounds[tick] = sound
        height, width, channels = picture.shape
        picture = np.repeat(picture, 3, 2) if channels == 1 else picture[..., :3]
        if (height, width) != self._size:
            picture = np.pad(picture, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = self._to_yuv.reformat(
            av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(picture), format=f"{self._settings.color}24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            **ONE_THREAD,
        )
        frame.pts, frame.time_base, frame.pict_type = tick, self._codec.time_base, PictureType.NONE
        if self._keyframe_due is None or tick >= self._keyframe_due:
            frame.pict_type, self._keyframe_due = PictureType.I, tick + round(self._settings.keyframe_s * CLOCK)
        return self._packets(frame)

    def flush(self) -> list[EncodedFrame]:
        return self._packets(None)

    def _packets(self, frame: av.VideoFrame | None) -> list[EncodedFrame]:
        return [
            EncodedFrame(bytes(each), each.pts, each.is_keyframe, self._size, self._sounds.pop(each.pts))
            for each in self._codec.encode(frame)
        ]
