"""FFmpeg's scaler, alike under PyAV 15 to 19."""

from typing import Any

import av
from av.video.reformatter import ColorRange, VideoReformatter

# Flags of swscale's, which PyAV names only from release 18 on.
FULL_CHROMA_OUT, FULL_CHROMA_IN, ACCURATE_ROUNDING = 0x2000, 0x4000, 0x40000

_MAJOR = int(av.__version__.partition(".")[0])
FRAMES_HAVE_TAGS = _MAJOR >= 17  # their transfer and primaries can be read and set, and the scaler follows their tags
FRAMES_SHARE_PLANES = _MAJOR >= 18
ONE_THREAD: dict[str, Any] = {"threads": 1} if _MAJOR >= 17 else {}  # for `reformat`, which had no threads before

_BT601, _BT601_AGAIN = 5, 6


def scaled(
    scaler: VideoReformatter, frame: av.VideoFrame, size: tuple[int, int], format: str, flags: int
) -> av.VideoFrame:
    """Return `frame` at `size` (height, width) in `format`, by its own matrix and range. Gray has the full range."""
    (height, width), gray = size, format.startswith("gray")
    if FRAMES_HAVE_TAGS:
        color_range = ColorRange.JPEG if gray else None
        return scaler.reformat(
            frame, width, height, format, interpolation=flags, dst_color_range=color_range, threads=1
        )
    # Older releases must be told the tags, and pass them on only if the two matrices have different numbers.
    name, to_yuv = frame.format.name, format.startswith("yuv")
    full = frame.color_range == ColorRange.JPEG or name.startswith(("yuvj", "gray", "ya")) or frame.format.is_rgb
    source = ColorRange.JPEG if full else ColorRange.MPEG
    target = source if to_yuv else ColorRange.JPEG
    matrix = _BT601_AGAIN if to_yuv or gray or frame.colorspace in (0, 2, _BT601) else frame.colorspace
    result = scaler.reformat(frame, width, height, format, matrix, _BT601, flags, source, target)
    result.colorspace, result.color_range = frame.colorspace, target
    return result
