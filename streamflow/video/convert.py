"""From a decoded picture to uint8 pixels: crop, shrink and convert in one pass over the native planes."""

from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from numpy.typing import NDArray

from streamflow.errors import StreamflowError, UsageError
from streamflow.video.picture import Picture

Pixels = NDArray[np.uint8]
Region = tuple[int, int, int, int]  # top, left, height, width

COLORS = {"rgb": "rgb24", "bgr": "bgr24", "gray": "gray"}
INTERPOLATIONS = {
    "area": int(Interpolation.AREA),
    "bilinear": int(Interpolation.BILINEAR),
    "bicubic": int(Interpolation.BICUBIC),
    "nearest": int(Interpolation.POINT),
}
_UNSCALED = int(Interpolation.BICUBIC)  # what the ffmpeg command brings chroma up with
_FULL_CHROMA = int(Interpolation.FULL_CHR_H_INT)
_KEPT_SCALERS = 8


class _Layout(NamedTuple):
    """How a planar YUV or gray format lies in memory."""

    dtype: type[np.uint8 | np.uint16]
    row_shift: int
    column_shift: int


class Converter:
    """Converts pictures of any video to one colour format. For one thread at a time."""

    def __init__(self, color: str = "rgb") -> None:
        if color not in COLORS:
            raise UsageError(f"color must be one of {', '.join(COLORS)}, not {color!r}.")
        self._format = COLORS[color]
        self._scalers: dict[tuple[object, ...], VideoReformatter] = {}

    def convert(
        self,
        picture: Picture,
        *,
        region: Region | None = None,
        size: tuple[int, int] | None = None,
        interpolation: str = "area",
        out: Pixels | None = None,
    ) -> Pixels:
        """Return `region` of the upright picture at `size` (height, width), as [H, W, C], in `out` if given."""
        flags = _flags(interpolation)
        whole = (0, 0, picture.height, picture.width)
        region = region or whole
        top, left, height, width = region
        if min(top, left, height - 1, width - 1, picture.height - top - height, picture.width - left - width) < 0:
            raise UsageError(f"The region {region} is not within a picture of {picture.width}×{picture.height}.")
        size = size or (height, width)
        nominal = (picture.height, picture.width)
        transpose, flip_rows, flip_columns = picture.orientation
        if flip_rows:
            top = picture.height - top - height
        if flip_columns:
            left = picture.width - left - width
        if transpose:
            pixels = self._stored(picture.frame, nominal[::-1], (left, top, width, height), size[::-1], flags)
            pixels = pixels.transpose(1, 0, 2)
        else:
            pixels = self._stored(picture.frame, nominal, (top, left, height, width), size, flags)
        if flip_rows or flip_columns:
            pixels = pixels[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
        if out is None:
            return pixels
        copy_pixels(pixels, out)
        return out

    def _stored(
        self, frame: av.VideoFrame, nominal: tuple[int, int], region: Region, size: tuple[int, int], flags: int
    ) -> Pixels:
        """Do the work of `convert` in the orientation that the frame is stored in."""
        top, left, height, width = region
        cropped, resized = (height, width) != nominal, (height, width) != size
        planar = _layout(frame.format.name) is not None
        if planar and frame.interlaced_frame:  # swscale would treat each field apart, which no player does
            frame = _crop(frame, (0, 0, frame.height, frame.width))
        if resized and planar and (not cropped or (frame.height, frame.width) == nominal):
            return self._scale(_crop(frame, region) if cropped else frame, size, flags | _FULL_CHROMA)
        pixels = self._scale(frame, nominal, _UNSCALED)[top : top + height, left : left + width]
        if resized:
            return self._scale(_wrap(pixels, self._format), size, flags | _FULL_CHROMA)
        # A frame that needed no conversion is still the decoder's reference, which the caller must not write to.
        return pixels.copy() if frame.format.name == self._format else pixels

    def _scale(self, frame: av.VideoFrame, size: tuple[int, int], flags: int) -> Pixels:
        # A scaler that meets other sizes builds its filters anew, which costs more than scaling.
        key = (frame.height, frame.width, frame.format.name, size, flags)
        scaler = self._scalers.pop(key, None) or VideoReformatter()
        self._scalers[key] = scaler
        if len(self._scalers) > _KEPT_SCALERS:
            del self._scalers[next(iter(self._scalers))]
        height, width = size
        try:
            scaled = scaler.reformat(
                frame, width, height, self._format, interpolation=flags, dst_color_range=ColorRange.JPEG, threads=1
            )
        except av.FFmpegError as error:
            raise StreamflowError(
                f"A {frame.format.name} frame of {frame.width}×{frame.height} can't be converted to "
                f"{self._format} at {width}×{height}: {error.strerror}."
            ) from None
        return _rows(scaled, 0, np.uint8, 1 if self._format == "gray" else 3)


def resize_frames(frames: Pixels, size: tuple[int, int], interpolation: str = "area") -> Pixels:
    """Return uint8 `frames` [T, H, W, C], with 1 or 3 channels, at `size` (height, width)."""
    flags = _flags(interpolation) | _FULL_CHROMA
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] not in (1, 3):
        raise UsageError(f"Only uint8 [T, H, W, 1 or 3] can be resized, not {frames.dtype} {list(frames.shape)}.")
    converter = Converter("gray" if frames.shape[3] == 1 else "rgb")
    resized = np.empty((len(frames), *size, frames.shape[3]), np.uint8)
    for frame, out in zip(frames, resized, strict=True):
        out[...] = converter._scale(_wrap(frame, converter._format), size, flags)
    return resized


def copy_pixels(pixels: Pixels, out: Pixels) -> None:
    if out.shape != pixels.shape:
        raise UsageError(f"out has the shape {list(out.shape)}, not {list(pixels.shape)}.")
    if pixels.strides[1] == out.strides[1] == out.shape[2]:
        out[...] = pixels
    else:  # NumPy would run its inner loop over the three channels
        for channel in range(out.shape[2]):
            out[..., channel] = pixels[..., channel]


def _flags(interpolation: str) -> int:
    if interpolation not in INTERPOLATIONS:
        raise UsageError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {interpolation!r}.")
    return INTERPOLATIONS[interpolation]


@cache
def _layout(name: str) -> _Layout | None:
    if not name.startswith(("yuv4", "yuvj4", "gray")) or name.endswith("be") or "f" in name:
        return None
    components = av.VideoFormat(name, 16, 16).components
    dtype = np.uint8 if components[0].bits <= 8 else np.uint16
    return _Layout(dtype, (16 // components[-1].height).bit_length() - 1, (16 // components[-1].width).bit_length() - 1)


def _rows(frame: av.VideoFrame, number: int, dtype: Any, channels: int) -> NDArray[Any]:
    """Return a view [H, W, C] of one plane."""
    plane = frame.planes[number]
    step, item = plane.line_size, np.dtype(dtype).itemsize
    shape = (plane.height, plane.width, channels)
    return np.ndarray(shape, dtype, plane, max(0, -step * (plane.height - 1)), (step, channels * item, item))


def _crop(frame: av.VideoFrame, region: Region) -> av.VideoFrame:
    """Return a frame that shares `region` of the planes. At an odd offset, chroma starts one luma pixel early."""
    top, left, height, width = region
    layout = _layout(frame.format.name)
    assert layout
    planes = []
    for number in range(len(frame.planes)):
        down, across = (layout.row_shift, layout.column_shift) if number else (0, 0)
        rows = _rows(frame, number, layout.dtype, 1)[top >> down :, left >> across :, 0]
        planes.append(rows[: -(-height >> down), : -(-width >> across)])
    cropped = av.VideoFrame.from_dlpack(tuple(planes), format=frame.format.name)
    cropped.colorspace, cropped.color_range = frame.colorspace, frame.color_range
    return cropped


def _wrap(pixels: Pixels, format: str) -> av.VideoFrame:
    """Return a frame with a copy of `pixels`, padded as swscale's wide reads need."""
    frame = av.VideoFrame(pixels.shape[1], pixels.shape[0], format)
    frame.color_range = ColorRange.JPEG
    copy_pixels(pixels, _rows(frame, 0, np.uint8, pixels.shape[2]))
    return frame
