"""What the native kernels can do, and a viewport in their terms."""

from functools import cache, lru_cache

import av
import numpy as np

from streamflow.video.native import core, support
from streamflow.video.pixels.geometry import Size
from streamflow.video.pixels.hdr import ToneCurve
from streamflow.video.pixels.picture import Orientation, Picture
from streamflow.video.pixels.planes import Pixels, view
from streamflow.video.pixels.swscale import ONE_THREAD
from streamflow.video.pixels.viewport import Viewport

Axis = tuple[int, int, int, int, int]  # the frame's length; the region's start and length; scaled; the window's start
Geometry = tuple[Axis, Axis, bool, bytes]  # rows, columns, whether it is bilinear, and any tone curve

_MOST_SHRINKING = 32  # past this, the rounding of so many 16-bit terms would add up to a level
_LONGEST_SIDE = 2**20
_SMALLEST_SIDE = 16  # FFmpeg 9 rounds the colours of narrower frames in another way


def can_scale(before: Size, after: Size, interpolation: str) -> bool:
    return support().kernels is not None and within_limits(before, after, interpolation)


def within_limits(before: Size, after: Size, interpolation: str) -> bool:
    return (
        interpolation in ("area", "bilinear")
        and all(old <= _MOST_SHRINKING * new for old, new in zip(before, after, strict=True))
        and max(*before, *after) <= _LONGEST_SIDE
    )


@lru_cache(256)
def geometry_of(
    viewport: Viewport, orientation: Orientation, color: str, curve: ToneCurve | None = None
) -> Geometry | None:
    """Return the viewport along the axes of the stored frame, or None if it is not for the kernels."""
    source, region, size, interpolation, window, *_ = viewport
    if not can_scale(region[2:], size, interpolation) or 0 in window[2:] or max(source) > _LONGEST_SIDE:
        return None
    if color not in ("rgb", "bgr", "gray"):
        return None
    if curve is not None:
        return along_stored_axes(viewport, orientation, curve.table())
    if not viewport.resizes and color != "gray" and (min(source) < _SMALLEST_SIDE or not _colors_as_swscale()):
        return None
    return along_stored_axes(viewport, orientation)


def along_stored_axes(viewport: Viewport, orientation: Orientation, curve: bytes = b"") -> Geometry:
    source, region, size, interpolation, window, *_ = viewport

    def along(axis: int, flipped: bool) -> Axis:
        start, length, shown = region[axis], region[axis + 2], window[axis]
        if flipped:
            start, shown = source[axis] - start - length, size[axis] - shown - window[axis + 2]
        return source[axis], start, length, size[axis], shown

    rows, columns = along(0, orientation.flip_rows), along(1, orientation.flip_columns)
    if orientation.transpose:
        rows, columns = columns, rows
    return rows, columns, interpolation == "bilinear", curve


def as_stored(rows: Pixels, orientation: Orientation, color: str) -> Pixels:
    """Return the view of upright `rows` [T, H, W, C] that takes RGB in the stored frame's orientation."""
    transpose, flip_rows, flip_columns = orientation
    if flip_rows or flip_columns or color == "bgr":
        rows = rows[:, :: -1 if flip_rows else 1, :: -1 if flip_columns else 1, :: -1 if color == "bgr" else 1]
    return rows.swapaxes(1, 2) if transpose else rows


def convert(picture: Picture, viewport: Viewport, color: str, rows: Pixels, curve: ToneCurve | None = None) -> bool:
    """Write the viewport's window into the one row of `rows`. Return False if the kernels don't take this picture."""
    frame, geometry = picture.frame, geometry_of(viewport, picture.orientation, color, curve)
    if geometry is None or (frame.height, frame.width) != (geometry[0][0], geometry[1][0]):
        return False
    return _convert(frame, geometry, as_stored(rows, picture.orientation, color)[0])


def resize(frames: Pixels, out: Pixels, interpolation: str) -> None:
    """Resize uint8 `frames` [T, H, W, C] into the contiguous `out`, where `can_scale` allows it."""
    packed = frames.strides[2:] == (frames.shape[3], 1)
    core.resize(frames if packed else np.ascontiguousarray(frames), out, interpolation == "bilinear")


def _convert(frame: av.VideoFrame, geometry: Geometry, out: Pixels) -> bool:
    name = frame.format.name
    if not core.converts(name, geometry, out.shape[2]):
        return False
    luma, blue, red = planes = frame.planes
    strides = luma.line_size, blue.line_size, red.line_size
    if min(strides) < 0:
        return False
    core.convert(name, planes, strides, frame.colorspace, frame.color_range, geometry, out)
    return True


@cache
def _colors_as_swscale() -> bool:
    """The kernels round as swscale does on x86. Where it rounds otherwise, unresized frames are left to it."""
    frame = av.VideoFrame.from_ndarray((np.arange(6 * 64).reshape(6, 64) * 37).astype(np.uint8), "yuv420p")
    ours = np.empty((4, 64, 3), np.uint8)
    _convert(frame, ((4, 0, 4, 4, 0), (64, 0, 64, 64, 0), False, b""), ours)
    return np.array_equal(
        ours, view(frame.reformat(format="rgb24", interpolation="BICUBIC", **ONE_THREAD).planes[0], 3)
    )
