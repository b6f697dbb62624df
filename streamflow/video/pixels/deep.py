"""Pictures as 16-bit pixels, which is also the way to SDR for the HDR pictures that the kernels don't take."""

import re
import threading
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange

from streamflow.video.pixels.convert import INTERPOLATIONS, Converter
from streamflow.video.pixels.hdr import ToneCurve
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.planes import Region, crop_planes, frame_over, planar_layout, view
from streamflow.video.pixels.swscale import ACCURATE_ROUNDING, FULL_CHROMA_OUT
from streamflow.video.pixels.viewport import Viewport

DEEP_COLORS = {"rgb16": "rgb48le", "gray16": "gray16le"}
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue, by BT.601

_EXACT = ACCURATE_ROUNDING | FULL_CHROMA_OUT

_per_thread = threading.local()


def is_deep_gray(format: str | None) -> bool:
    return re.fullmatch(r"gray(9|1\d)[lb]e", format or "") is not None


def is_gray16(frames: Any, channel_axis: int = -1) -> bool:
    return str(frames.dtype).endswith("uint16") and frames.shape[channel_axis] == 1


def is_depth(camera: Any, first: Any, channel_axis: int = -1) -> bool:
    """Return whether a camera's frames are "gray16", and those of the sample's first camera are not."""
    return is_gray16(camera, channel_axis) and not is_gray16(first, channel_axis)


class _DeepConverter(Converter):
    def __init__(self, color: str) -> None:
        super().__init__()
        self._format = DEEP_COLORS[color]

    def _stored(
        self, frame: av.VideoFrame, nominal: tuple[int, int], region: Region, size: tuple[int, int], flags: int
    ) -> Any:
        name, gray, whole = frame.format.name, self._format == "gray16le", (frame.height, frame.width)
        layout, (top, left, height, width) = planar_layout(name), region
        if gray and is_deep_gray(name):  # measurements, which must be neither stretched to 16 bits nor blended
            pixels = view(frame.planes[0], 1, "<u2" if name.endswith("le") else ">u2")
            pixels = self.resized(pixels, nominal, INTERPOLATIONS["nearest"])
        # swscale gives wrong 16-bit colours when it changes the width alone.
        elif layout and whole == nominal and size[0] != height and layout.fits(height, width):
            return self._converted(frame_over(crop_planes(frame, layout, region), name, frame), size, flags)
        else:
            if layout and layout.fits(*whole):
                frame = frame_over(crop_planes(frame, layout, (0, 0, *whole)), name, frame)
            pixels = self._converted(frame, nominal, INTERPOLATIONS["bicubic"])
        return self.resized(pixels[top : top + height, left : left + width], size, flags)

    def _converted(self, frame: av.VideoFrame, size: tuple[int, int], flags: int) -> Any:
        plane = self._scale(frame, size, self._format, flags | _EXACT).planes[0]
        return view(plane, 1 if self._format == "gray16le" else 3, np.uint16)

    def resized(self, pixels: Any, size: tuple[int, int], flags: int) -> Any:
        if size == pixels.shape[:2]:
            return pixels
        if flags == INTERPOLATIONS["nearest"]:
            rows, columns = (
                (2 * np.arange(new) + 1) * old // (2 * new) for new, old in zip(size, pixels.shape[:2], strict=True)
            )
            return pixels[rows][:, columns]
        resized = np.empty((*size, pixels.shape[2]), np.uint16)
        for channel in range(pixels.shape[2]):
            frame = av.VideoFrame(pixels.shape[1], pixels.shape[0], "gray16le")
            frame.color_range = ColorRange.JPEG
            view(frame.planes[0], 1, np.uint16)[..., 0] = pixels[..., channel]
            scaled = self._scale(frame, size, "gray16le", flags | _EXACT)
            resized[..., channel] = view(scaled.planes[0], 1, np.uint16)[..., 0]
        return resized


def _converter(color: str) -> _DeepConverter:
    converters: dict[str, _DeepConverter] = vars(_per_thread)
    if color not in converters:
        converters[color] = _DeepConverter(color)
    return converters[color]


def draw_deep(picture: Picture, viewport: Viewport, color: str, out: Any, curve: ToneCurve | None) -> None:
    """Write the viewport's window into `out` [H, W, C]. It is scaled before it is tone-mapped, which costs far less."""
    converter, (top, left, height, width) = _converter("rgb16" if curve else color), viewport.window
    pixels: Any = converter.convert(
        picture, region=viewport.region, size=viewport.size, interpolation=viewport.interpolation
    )
    pixels = pixels[top : top + height, left : left + width]
    if curve is not None:
        pixels = curve.apply(pixels)
        pixels = (pixels * LUMA).sum(-1, keepdims=True) if color.startswith("gray") else pixels
        pixels = np.rint(pixels[..., :: -1 if color == "bgr" else 1].clip(0, 1) * np.iinfo(out.dtype).max)
    out[...] = pixels


def resize_deep(frames: Any, size: tuple[int, int], interpolation: str) -> Any:
    """Return uint16 `frames` [T, H, W, C] at `size` (height, width)."""
    return np.array([_converter("gray16").resized(frame, size, INTERPOLATIONS[interpolation]) for frame in frames])
