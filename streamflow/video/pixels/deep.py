"""Pictures as 16-bit pixels, and HDR pictures as SDR."""

import re
import struct
import threading
from functools import cache
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation
from numpy.typing import NDArray

from streamflow.video.pixels.convert import INTERPOLATIONS, Converter
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.planes import Region, crop_planes, frame_over, planar_layout, view
from streamflow.video.pixels.viewport import Viewport

DEEP_COLORS = {"rgb16": "rgb48le", "gray16": "gray16le"}
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # of red, green and blue, by BT.601

_EXACT = int(Interpolation.ACCURATE_RND) | int(Interpolation.FULL_CHR_H_INT)
_PQ, _HLG = 16, 18
_WHITE_NITS = 100
_USUAL_PEAK = 10.0  # times white, for a file that doesn't state its own
_TO_BT709 = {  # from the linear light of BT.2020 and Display P3
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}

_per_thread = threading.local()


def is_deep_gray(format: str | None) -> bool:
    return re.fullmatch(r"gray(9|1\d)[lb]e", format or "") is not None


def is_gray16(frames: Any, channel_axis: int = -1) -> bool:
    return str(frames.dtype).endswith("uint16") and frames.shape[channel_axis] == 1


def is_depth(camera: Any, first: Any, channel_axis: int = -1) -> bool:
    """Return whether a camera's frames are "gray16", and those of the sample's first camera are not."""
    return is_gray16(camera, channel_axis) and not is_gray16(first, channel_axis)


class ToneCurve(NamedTuple):
    """How one HDR video becomes SDR: by Hable's curve on the brightest channel, in linear BT.709 light."""

    transfer: int
    primaries: int
    peak: float

    @classmethod
    def of(cls, picture: Picture) -> "ToneCurve | None":
        """Return the curve for the video that starts with `picture`, or None if it is not HDR."""
        if picture.transfer not in (_PQ, _HLG):
            return None
        nits, side_data = 0.0, picture.frame.side_data
        if (level := side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
            nits = struct.unpack_from("I", bytes(level))[0]
        if not nits and (display := side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
            most, per, _, stated = struct.unpack_from("4i", bytes(display), 72)
            nits = most / per if stated and per > 0 else 0
        return cls(picture.transfer, picture.primaries, nits / _WHITE_NITS if nits > 0 else _USUAL_PEAK)

    def apply(self, pixels: NDArray[np.uint16]) -> NDArray[np.float32]:
        """Return RGB from 0 to 1."""
        light = _linear_light(self.transfer)[pixels]
        if self.primaries != 1:
            matrix = np.array(_TO_BT709.get(self.primaries, _TO_BT709[9]), np.float32)
            light = np.einsum("hwc,dc->hwd", light, matrix)  # a matrix product would start BLAS's threads
        brightest = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], 1e-4))
        light *= (_hable(brightest) / brightest / _hable(self.peak))[..., None]
        return np.asarray(light.clip(0, 1) ** np.float32(1 / 2.4))


def _hable(light: Any) -> Any:
    return (light * (light * 0.15 + 0.05) + 0.004) / (light * (light * 0.15 + 0.5) + 0.06) - 0.02 / 0.3


@cache
def _linear_light(transfer: int) -> NDArray[np.float32]:
    """Return the light that each 16-bit value stands for, by BT.2100, with SDR's white at 1."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    return np.asarray(nits / _WHITE_NITS, np.float32)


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
