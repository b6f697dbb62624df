"""What one scan of a file learns: its frames, and how to reach each of them."""

from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.pixels.filters import filtered
from streamflow.video.pixels.picture import UNSPECIFIED, Orientation, Picture
from streamflow.video.sampling import FramePace, pace_of

NO_FRAME = -1
SMALLEST_CROP = 4  # pixels; a chroma sample covers up to so many


class Margins(NamedTuple):
    """The stored pixels that a container says to cut off each side of every frame."""

    top: int
    bottom: int
    left: int
    right: int

    def cut(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Crop with the filter that the ffmpeg command uses, which rounds down to whole chroma samples."""
        height, width = frame.height - self.top - self.bottom, frame.width - self.left - self.right
        if min(height, width) < SMALLEST_CROP:  # the size has changed
            return frame
        return filtered(frame, "crop", f"{width}:{height}:{self.left}:{self.top}")


@dataclass(frozen=True)
class DecoderSetup:
    """All that a decoder needs from the container, so that a known file is decoded without opening that."""

    name: str
    extradata: bytes
    tag: str
    width: int
    height: int
    pix_fmt: str | None
    bits_per_coded_sample: int
    colorspace: int
    color_range: int
    reorder_depth: int
    may_skip: bool = False  # leaving out a non-reference frame changes no other
    stateless: bool = False  # after a flush it is as good as new
    needs_first_packet: bool = False  # that packet holds settings which later keyframes don't repeat

    def create(self) -> av.VideoCodecContext:
        decoder = av.CodecContext.create(self.name, "r")
        assert isinstance(decoder, av.VideoCodecContext)
        decoder.extradata = self.extradata or None
        decoder.codec_tag = self.tag
        decoder.width, decoder.height = self.width, self.height
        if self.pix_fmt:
            decoder.pix_fmt = self.pix_fmt
        decoder.bits_per_coded_sample = self.bits_per_coded_sample
        decoder.colorspace, decoder.color_range = self.colorspace, self.color_range
        decoder.thread_count = 1
        decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS), "has_b_frames": str(self.reorder_depth)}
        return decoder


def held_back(decoder: av.VideoCodecContext) -> int:
    """Return how many frames a decoder holds back to reorder them. Older PyAV tells only whether it holds any."""
    return int(getattr(decoder, "reorder_depth", decoder.has_b_frames))


@dataclass(frozen=True, eq=False)
class PacketTable:
    """The packets of a video in decoding order."""

    offsets: NDArray[np.int64]  # of the data if `direct`, else what the demuxer reports (-1 for nothing)
    sizes: NDArray[np.int64]
    keys: NDArray[np.bool_]
    stamps: NDArray[np.int64]  # what to ask the demuxer for; empty if `direct`
    frames: NDArray[np.int64]  # the first frame that each gives, or NO_FRAME
    direct: bool  # each packet lies whole at its offset


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """The true frames of a video. Sizes are those of the upright picture, in stored pixels."""

    times: NDArray[np.float64] = field(repr=False)
    duration: float
    keyframes: NDArray[np.int64] = field(repr=False)
    width: int
    height: int
    pixel_aspect: float
    rate: float
    codec: str

    orientation: Orientation = field(repr=False)
    decoder: DecoderSetup = field(repr=False)
    packets: PacketTable = field(repr=False)
    frame_packets: NDArray[np.int64] = field(repr=False)  # the packet of each frame
    key_packets: NDArray[np.int64] = field(repr=False)  # where decoding starts for each of `keyframes`
    from_timestamps: bool = field(repr=False)  # each packet is one whole frame, and its timestamp is true
    losses: tuple[str, ...] = field(repr=False)  # damage that the scan met
    crop: Margins | None = field(default=None, repr=False)  # `width` and `height` are what it leaves
    container: str = field(default="", repr=False)  # FFmpeg's name for it
    time_base: Fraction = field(default=Fraction(1, 90000), repr=False)  # the seconds in a tick of the container
    start_tick: int = field(default=0, repr=False)  # the first frame's time on that clock
    transfer: int = field(default=UNSPECIFIED, repr=False)  # FFmpeg's numbers
    primaries: int = field(default=UNSPECIFIED, repr=False)
    has_strays: bool = field(default=False, repr=False)  # timestamps that would put frames in the wrong order

    def __post_init__(self) -> None:
        for array in self.arrays():
            array.flags.writeable = False

    def __len__(self) -> int:
        return len(self.times)

    @property
    def start_s(self) -> float:
        return float(self.start_tick * self.time_base)

    @cached_property
    def pace(self) -> FramePace:
        return pace_of(self.times, self.duration)

    @property
    def revision(self) -> str:
        """What sets these frames apart from those that a release may have cached of the same file. Mostly nothing."""
        return (f" {tuple(self.crop)}" if self.crop else "") + " strays" * self.has_strays

    def keyframe_for(self, number: int) -> int:
        """Return the last keyframe at or before this frame."""
        return int(self.keyframes[self.keyframes.searchsorted(number, "right") - 1])

    def arrays(self) -> list[NDArray[np.generic]]:
        return [
            value for part in (self, self.packets) for value in vars(part).values() if isinstance(value, np.ndarray)
        ]

    def picture(self, frame: av.VideoFrame) -> Picture:
        frame = self.crop.cut(frame) if self.crop else frame
        return Picture(frame, self.orientation, self.height, self.width, self.pixel_aspect)


def frames_of_packets(frame_packets: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Return the first frame that each of `count` packets gives, or NO_FRAME."""
    numbers = np.full(count, NO_FRAME, np.int64)
    numbers[frame_packets] = frames = np.arange(len(frame_packets))
    np.minimum.at(numbers, frame_packets, frames)  # where one packet gives several
    return numbers
