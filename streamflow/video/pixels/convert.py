"""From a picture of any format to uint8 pixels, by swscale: crop and shrink its planes, and convert colour last."""

import threading

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from streamflow.errors import StreamflowError, UsageError
from streamflow.video.pixels import kernels
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.planes import (
    Pixels,
    PlanarLayout,
    Region,
    copy_pixels,
    crop_planes,
    frame_of,
    frame_over,
    planar_layout,
    view,
)
from streamflow.video.pixels.swscale import scaled

COLORS = {"rgb": "rgb24", "bgr": "bgr24", "gray": "gray"}
INTERPOLATIONS = {
    "area": int(Interpolation.AREA),
    "bilinear": int(Interpolation.BILINEAR),
    "fast_bilinear": int(Interpolation.FAST_BILINEAR),  # doesn't filter against aliasing
    "bicubic": int(Interpolation.BICUBIC),
    "nearest": int(Interpolation.POINT),
}
_AS_FFMPEG = int(Interpolation.BICUBIC)  # what the ffmpeg command converts with
_HALF_CHROMA_WIDTH = 128  # narrower results keep chroma for each pixel: there it shows most and costs least
_BT601 = (2, 5, 6)  # unspecified, and its two names
_KEPT_SCALERS = 12

_per_thread = threading.local()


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
        actual = (frame.height, frame.width)
        cropped, resized = (height, width) != nominal, (height, width) != size
        layout = planar_layout(frame.format.name)
        native = actual == nominal or not cropped  # the region is known in the frame's own pixels
        gray = self._format == "gray"
        if layout and native and (resized or (gray and not layout.depth)):  # dither depends on the place
            shrink = self._shrink_to_gray if gray else self._shrink_to_color
            return shrink(frame, layout, region if cropped else (0, 0, *actual), size, flags if resized else _AS_FFMPEG)
        if layout and gray:
            pixels = self._shrink_to_gray(frame, layout, (0, 0, *actual), nominal, _AS_FFMPEG)
        else:
            if layout and layout.fits(*actual):
                frame = frame_over(crop_planes(frame, layout, (0, 0, *actual)), frame.format.name, frame)
            pixels = self._to_format(frame, nominal)
        pixels = pixels[top : top + height, left : left + width]
        if resized:
            return self._resize(pixels, size, flags)
        # A frame that needed no conversion is still the decoder's reference, which the caller must not write to.
        return pixels.copy() if frame.format.name == self._format else pixels

    def _shrink_to_gray(
        self, frame: av.VideoFrame, layout: PlanarLayout, region: Region, size: tuple[int, int], flags: int
    ) -> Pixels:
        name = frame.format.name
        # From any other matrix swscale would go through RGB to make BT.601 luma, at several times the cost.
        if frame.interlaced_frame or frame.colorspace not in _BT601 or region[2:] != (frame.height, frame.width):
            # Labelled as gray, luma would keep its limited range. The two stand-ins for chroma are never read.
            luma = crop_planes(frame, layout, region)[0]
            planes, format = ([luma], name) if name.startswith("gray") else ([luma] * 3, f"yuv444p{layout.depth}")
            frame = frame_over(planes, format, frame)
            frame.colorspace = _BT601[0]
        pixels = view(self._scale(frame, size, "gray", flags).planes[0])
        return pixels.copy() if name == "gray" else pixels  # it may be the decoder's own frame

    def _shrink_to_color(
        self, frame: av.VideoFrame, layout: PlanarLayout, region: Region, size: tuple[int, int], flags: int
    ) -> Pixels:
        # swscale scales fast only into planes, and makes RGB fastest from planes with one chroma sample for two
        # pixels. Asking for both at once gives the quality of these two steps in twice the time.
        height, width = size
        half_chroma = layout.column_shift and not layout.depth and flags != INTERPOLATIONS["nearest"]
        half_chroma = half_chroma and width >= _HALF_CHROMA_WIDTH and not (height | width) & 1
        planes = crop_planes(frame, layout, region)
        if layout.fits(*region[2:]):
            frame = frame_over(planes, frame.format.name, frame)
        else:
            gray, chroma_size = f"gray{layout.depth}", (height, width // 2) if half_chroma else size
            planes = [
                self._scale(frame_over([plane], gray), chroma_size if number else size, gray, flags).planes[0]
                for number, plane in enumerate(planes)
            ]
            frame = frame_over(planes, "yuv422p" if half_chroma else f"yuv444p{layout.depth}", frame)
        return self._to_format(self._scale(frame, size, "yuv422p" if half_chroma else "gbrp", flags), size)

    def _resize(self, pixels: Pixels, size: tuple[int, int], flags: int) -> Pixels:
        """Resize each channel by itself: swscale would take RGB through YUV, and round it on the way."""
        resized = np.empty((*size, pixels.shape[2]), np.uint8)
        for channel in range(pixels.shape[2]):
            plane = frame_of(pixels[..., channel : channel + 1], "gray")
            resized[..., channel] = view(self._scale(plane, size, "gray", flags).planes[0])[..., 0]
        return resized

    def _to_format(self, frame: av.VideoFrame, size: tuple[int, int]) -> Pixels:
        if self._format == "bgr24" and frame.format.name != "bgr24":  # swscale rounds BGR differently from RGB
            frame = self._scale(frame, size, "rgb24", _AS_FFMPEG)
        frame = self._scale(frame, size, self._format, _AS_FFMPEG)
        return view(frame.planes[0], 1 if self._format == "gray" else 3)

    def _scale(self, frame: av.VideoFrame, size: tuple[int, int], format: str, flags: int) -> av.VideoFrame:
        # A scaler that meets other sizes builds its filters anew, which costs more than scaling.
        key = (frame.height, frame.width, frame.format.name, size, format, flags)
        scaler = self._scalers.pop(key, None) or VideoReformatter()
        self._scalers[key] = scaler
        if len(self._scalers) > _KEPT_SCALERS:
            del self._scalers[next(iter(self._scalers))]
        height, width = size
        try:
            return scaled(scaler, frame, size, format, flags)
        except av.FFmpegError as error:
            raise StreamflowError(
                f"A {frame.format.name} frame of {frame.width}×{frame.height} can't be converted to "
                f"{format} at {width}×{height}: {error.strerror}."
            ) from None


def thread_converter(color: str = "rgb") -> Converter:
    """Return this thread's own converter, whose scalers are set up already."""
    converters: dict[str, Converter] = vars(_per_thread)
    if color not in converters:
        converters[color] = Converter(color)
    return converters[color]


def resize_frames(frames: Pixels, size: tuple[int, int], interpolation: str = "area") -> Pixels:
    """Return uint8 `frames` [T, H, W, C] at `size` (height, width)."""
    flags = _flags(interpolation)
    if frames.dtype != np.uint8 or frames.ndim != 4:
        raise UsageError(f"Only uint8 [T, H, W, C] can be resized, not {frames.dtype} {list(frames.shape)}.")
    resized = np.empty((len(frames), *size, frames.shape[3]), np.uint8)
    if frames.size and frames.shape[3] <= 4 and kernels.can_scale(frames.shape[1:3], size, interpolation):
        kernels.resize(frames, resized, interpolation)
        return resized
    converter = thread_converter()
    for frame, out in zip(frames, resized, strict=True):
        out[...] = converter._resize(frame, size, flags)
    return resized


def _flags(interpolation: str) -> int:
    if interpolation not in INTERPOLATIONS:
        raise UsageError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {interpolation!r}.")
    return INTERPOLATIONS[interpolation]
