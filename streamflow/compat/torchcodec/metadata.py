"""A stream's facts under TorchCodec's names."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from streamflow.video.header import StreamHeader
from streamflow.video.video import Video


@dataclass(repr=False)
class StreamMetadata:
    duration_seconds_from_header: float | None
    begin_stream_seconds_from_header: float | None
    bit_rate: float | None
    codec: str | None
    time_base: Fraction | None
    stream_index: int
    media_type: str

    def __repr__(self) -> str:
        return f"{type(self).__name__}:\n" + "".join(f"  {name}: {value}\n" for name, value in vars(self).items())


def on_ticks(video: Video, seconds: Any) -> Any:
    """Return times to the last bit as TorchCodec has them, which is from whole ticks of the stream's clock."""
    return np.rint(seconds / float(video.time_base)) * video.time_base.numerator / video.time_base.denominator


def _common(header: StreamHeader) -> dict[str, Any]:
    return {
        "duration_seconds_from_header": header.duration,
        "begin_stream_seconds_from_header": header.start_time,
        "bit_rate": header.bit_rate or 0,
        "codec": header.codec,
        "time_base": header.time_base,
        "stream_index": header.index,
        "media_type": header.kind,
    }


@dataclass(repr=False)
class VideoStreamMetadata(StreamMetadata):
    """What the header says, and what the frames do. A name with neither ending holds the latter."""

    width: int
    height: int
    num_frames_from_header: int | None
    average_fps_from_header: float | None
    pixel_aspect_ratio: Fraction | None
    rotation: float | None
    color_primaries: str | None
    color_space: str | None
    color_transfer_characteristic: str | None
    pixel_format: str | None
    begin_stream_seconds_from_content: float
    end_stream_seconds_from_content: float
    num_frames_from_content: int
    duration_seconds: float
    begin_stream_seconds: float
    end_stream_seconds: float
    num_frames: int
    average_fps: float

    @classmethod
    def of(cls, video: Video, header: StreamHeader) -> Self:
        begin = float(video.container_times[0])
        end = float(on_ticks(video, video.container_times[-1] + video.durations[-1]))
        return cls(
            **_common(header),
            width=video.width,
            height=video.height,
            num_frames_from_header=header.frames,
            average_fps_from_header=None if header.base_rate is None else float(header.base_rate),
            pixel_aspect_ratio=header.pixel_aspect or Fraction(0),
            rotation=-180.0 if video.rotation == 180 else float(video.rotation) or None,
            color_primaries=header.color_primaries,
            color_space=header.color_space,
            color_transfer_characteristic=header.color_transfer,
            pixel_format=header.pixel_format,
            begin_stream_seconds_from_content=begin,
            end_stream_seconds_from_content=end,
            num_frames_from_content=len(video),
            duration_seconds=end - begin,
            begin_stream_seconds=begin,
            end_stream_seconds=end,
            num_frames=len(video),
            average_fps=len(video) / (end - begin),
        )


@dataclass(repr=False)
class AudioStreamMetadata(StreamMetadata):
    """What the header says of a sound stream."""

    sample_rate: int | None
    num_channels: int | None
    sample_format: str | None
    duration_seconds: float | None
    begin_stream_seconds: float

    @classmethod
    def of(cls, header: StreamHeader, file_duration: float | None) -> Self:
        return cls(
            **_common(header),
            sample_rate=None if header.rate is None else int(header.rate),
            num_channels=header.channels,
            sample_format=header.sample_format,
            duration_seconds=header.duration or file_duration,
            begin_stream_seconds=header.start_time or 0.0,
        )
