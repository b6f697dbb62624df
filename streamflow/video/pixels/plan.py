"""The steps that were drawn for one clip, and how they are carried out on its frames."""

from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from streamflow.video.pixels.convert import Converter, resize_frames
from streamflow.video.pixels.geometry import Canvas, Cut, Mirror, Pad, Scale, Step, Transform, after
from streamflow.video.pixels.picture import Picture
from streamflow.video.pixels.planes import Pixels, Region

SCALE, OFFSET = "scale", "offset"  # keys in `extras`

Seconds = defaultdict[str, float]  # by stage


class PixelStage(NamedTuple):
    name: str
    transform: Transform
    salt: int  # keeps the draws of two random stages apart


class Recipe:
    """What `stages` do to pictures like `canvas`."""

    def __init__(self, stages: Sequence[PixelStage], canvas: Canvas, seed: str) -> None:
        self.steps: list[tuple[str, Step]] = []
        self.source = canvas
        for name, transform, salt in stages:
            for step in transform.steps(canvas, f"{seed}/{transform.kind}/{salt}"):
                self.steps.append((name, step))
                canvas = after(canvas, step)
        self.result = canvas
        self._fold()

    def convert(self, picture: Picture, converter: Converter, seconds: Seconds) -> Pixels:
        """Return the finished frame of a decoded picture, often as a view. Adds to each stage's `seconds`."""
        if self._scale is None:
            pixels = converter.convert(picture, region=self._region)
        else:
            start, (name, (size, interpolation)) = perf_counter(), self._scale
            pixels = converter.convert(picture, region=self._region, size=size, interpolation=interpolation)
            seconds[name] += perf_counter() - start
        return _carry_out(self._rest, pixels[:, ::-1] if self._mirrored else pixels, seconds)

    def apply(self, pixels: Pixels, seconds: Seconds) -> Pixels:
        """The same for a frame that is converted already."""
        return _carry_out(self.steps, pixels, seconds)

    def placement(self, extras: dict[str, Any]) -> dict[str, Any]:
        """Return the scale and offset, each (x, y), that take a point of the source to the result."""
        scale = np.array(extras.get(SCALE, (1, 1)), np.float64)
        offset = np.array(extras.get(OFFSET, (0, 0)), np.float64)
        canvas = self.source
        for _, step in self.steps:
            if isinstance(step, Cut):
                offset -= step.region[1], step.region[0]
            elif isinstance(step, Pad):
                offset += step.left, step.top
            elif isinstance(step, Scale):
                factor = step.size[1] / canvas.width, step.size[0] / canvas.height
                scale, offset = scale * factor, offset * factor
            else:
                scale[0], offset[0] = -scale[0], canvas.width - offset[0]
            canvas = after(canvas, step)
        return {SCALE: scale.astype(np.float32), OFFSET: offset.astype(np.float32)}

    def _fold(self) -> None:
        """Turn the steps up to the first scaling into one operation on the decoder's planes."""
        self._region: Region = (0, 0, self.source.height, self.source.width)
        self._scale: tuple[str, Scale] | None = None
        self._mirrored = False
        self._rest = list(self.steps)
        while self._rest and self._scale is None:
            name, step = self._rest.pop(0)
            if isinstance(step, Scale):
                self._scale = name, step
            elif isinstance(step, Cut):
                top, left, height, width = step.region
                if self._mirrored:
                    left = self._region[3] - left - width
                self._region = self._region[0] + top, self._region[1] + left, height, width
            else:  # padding only ever follows a scaling
                self._mirrored = not self._mirrored


def _carry_out(steps: list[tuple[str, Step]], pixels: Pixels, seconds: Seconds) -> Pixels:
    for name, step in steps:
        start = perf_counter()
        if isinstance(step, Cut):
            top, left, height, width = step.region
            pixels = pixels[top : top + height, left : left + width]
        elif isinstance(step, Mirror):
            pixels = pixels[:, ::-1]
        elif isinstance(step, Pad):
            padded = np.zeros((*step.size, pixels.shape[2]), pixels.dtype)
            padded[step.top : step.top + pixels.shape[0], step.left : step.left + pixels.shape[1]] = pixels
            pixels = padded
        elif step.size != pixels.shape[:2]:
            pixels = resize_frames(pixels[None], step.size, step.interpolation)[0]
        seconds[name] += perf_counter() - start
    return pixels
