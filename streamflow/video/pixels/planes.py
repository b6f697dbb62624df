"""NumPy views of frames, and frames over NumPy views."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from streamflow.errors import UsageError
from streamflow.video.pixels.swscale import FRAMES_SHARE_PLANES

Pixels = NDArray[np.uint8]
Region = tuple[int, int, int, int]  # top, left, height, width


class PlanarLayout(NamedTuple):
    """How a planar YUV or gray format lies in memory. Chroma is smaller than luma by the two shifts."""

    depth: str  # how FFmpeg's format names end: "" for 8 bits, else such as "10le"
    row_shift: int
    column_shift: int

    def fits(self, height: int, width: int) -> bool:
        """Return whether PyAV can make a frame of this size over existing planes."""
        return not (self.row_shift and height & 1) and not (self.column_shift and width & 1)


@cache
def planar_layout(name: str) -> PlanarLayout | None:
    if not (planar := re.fullmatch(r"(?:yuvj?4\d\dp|gray)((?:\d+le)?)", name)):
        return None
    chroma = av.VideoFormat(name, 16, 16).components[-1]
    return PlanarLayout(planar[1], *((16 // length).bit_length() - 1 for length in (chroma.height, chroma.width)))


def view(plane: av.video.plane.VideoPlane, channels: int = 1, dtype: Any = np.uint8) -> NDArray[Any]:
    """Return `plane` as [H, W, C], without a copy."""
    step, item = plane.line_size, np.dtype(dtype).itemsize
    first_row = max(0, -step * (plane.height - 1))  # bottom-up pictures have a negative step
    shape, strides = (plane.height, plane.width, channels), (step, channels * item, item)
    return np.ndarray(shape, dtype, plane, first_row, strides)  # type: ignore[arg-type]


def crop_planes(frame: av.VideoFrame, layout: PlanarLayout, region: Region) -> Sequence[Any]:
    """Return views of `region` in each plane. At an odd offset, chroma starts one luma pixel early."""
    top, left, height, width = region
    planes = frame.planes
    if (height, width) == (frame.height, frame.width) and planes[0].line_size > 0:
        return planes
    views = []
    for number, plane in enumerate(planes):
        down, across = (layout.row_shift, layout.column_shift) if number else (0, 0)
        rows = view(plane, 1, np.uint16 if layout.depth else np.uint8)[top >> down :, left >> across :, 0]
        rows = rows[: -(-height >> down), : -(-width >> across)]
        views.append(rows if plane.line_size > 0 else rows.copy())
    return views


def frame_over(planes: Sequence[Any], format: str, colors_of: av.VideoFrame | None = None) -> av.VideoFrame:
    """Return a frame that shares `planes`, if PyAV can. It has no tags but colour matrix and range.

    Given a frame's other tags, swscale would take fields apart and move chroma, unlike the ffmpeg command.
    """
    if FRAMES_SHARE_PLANES:
        frame = av.VideoFrame.from_dlpack(tuple(planes), format=format)
    else:
        dtype = np.uint16 if format.endswith("le") else np.uint8
        arrays = [plane if isinstance(plane, np.ndarray) else view(plane, 1, dtype)[..., 0] for plane in planes]
        frame = av.VideoFrame(arrays[0].shape[1], arrays[0].shape[0], format)
        for plane, array in zip(frame.planes, arrays, strict=True):
            view(plane, 1, dtype)[..., 0] = array
    if colors_of is not None:
        frame.colorspace, frame.color_range = colors_of.colorspace, colors_of.color_range
    return frame


def frame_of(pixels: Pixels, format: str) -> av.VideoFrame:
    """Return a frame with a copy of `pixels`, padded as swscale's wide reads need."""
    frame = av.VideoFrame(pixels.shape[1], pixels.shape[0], format)
    frame.color_range = ColorRange.JPEG
    copy_pixels(pixels, view(frame.planes[0], pixels.shape[2]))
    return frame


def copy_pixels(pixels: Pixels, out: Pixels) -> None:
    if out.shape != pixels.shape:
        raise UsageError(f"out has the shape {list(out.shape)}, not {list(pixels.shape)}.")
    if pixels.strides[-2:] == out.strides[-2:] == (out.shape[-1], 1):
        out[...] = pixels
    else:  # NumPy would run its inner loop over the three channels
        for channel in range(out.shape[-1]):
            out[..., channel] = pixels[..., channel]
