"""The steps that were drawn for one clip, and how they are carried out on its frames."""

from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from streamflow.geometry import AxisMap, ClipGeometry
from streamflow.video.pixels.convert import resize_frames
from streamflow.video.pixels.deep import resize_deep
from streamflow.video.pixels.geometry import Canvas, Cut, Mirror, Pad, Scale, Step, Transform, after
from streamflow.video.pixels.planes import Pixels, copy_pixels
from streamflow.video.pixels.viewport import Viewport

SCALE, OFFSET = "scale", "offset"  # keys in `extras`
_WORKING_BYTES = 2**21

Seconds = defaultdict[str, float]  # by stage


class PixelStage(NamedTuple):
    name: str
    transform: Transform
    salt: int  # keeps the draws of two random stages apart
    view: str = ""  # and those of two views, as "/name"


class PixelPlan:
    """What `stages` do to pictures like `canvas`.

    On decoded pictures, all steps before a second scaling are one operation, `first_pass`. `second_pass` has the rest.
    """

    def __init__(self, stages: Sequence[PixelStage], canvas: Canvas, seed: str) -> None:
        self.source = canvas
        self.steps: list[tuple[str, Step]] = []
        self.first_pass = Viewport.whole(canvas.height, canvas.width)
        self.scaling_stage: str | None = None  # the stage that the time of the first pass is counted for
        self.second_pass: list[tuple[str, Step]] = []
        for name, transform, salt, view in stages:
            for step in transform.steps(canvas, f"{seed}{view}/{transform.kind}/{salt}"):
                self._add(name, step)
                canvas = after(canvas, step)
        self.result = canvas
        self._geometry: ClipGeometry | None = None

    def _add(self, name: str, step: Step) -> None:
        self.steps.append((name, step))
        # A first scaling that changes nothing still ends the work on the planes, as it does with fusion off.
        second_scaling = isinstance(step, Scale) and self.scaling_stage and step.size != self.first_pass.result
        if self.second_pass or second_scaling or (joined := self.first_pass.then(step)) is None:
            self.second_pass.append((name, step))
            return
        self.first_pass = joined
        if isinstance(step, Scale):
            self.scaling_stage = self.scaling_stage or name

    def apply(self, frames: Pixels, out: Pixels, seconds: Seconds) -> None:
        """Take all steps on frames [T, H, W, C] that are converted already. Adds to each stage's `seconds`."""
        _carry_out(self.steps, frames, out, seconds)

    def finish(self, frames: Pixels, out: Pixels, seconds: Seconds) -> None:
        """The same for frames that have had the first pass."""
        _carry_out(self.second_pass, frames, out, seconds)

    @property
    def geometry(self) -> ClipGeometry:
        if self._geometry is None:
            canvas = self.source
            x, y = (AxisMap(length, length, 1.0, 0.0, 0.0, length) for length in (canvas.width, canvas.height))
            for _, step in self.steps:
                result = after(canvas, step)
                (across, down), (left, top) = _movement(step, canvas)
                x = x.then(AxisMap(canvas.width, result.width, across, left, 0.0, result.width))
                y = y.then(AxisMap(canvas.height, result.height, down, top, 0.0, result.height))
                canvas = result
            self._geometry = ClipGeometry(x, y, canvas.pixel_aspect)
        return self._geometry

    def placement(self, extras: dict[str, Any]) -> dict[str, Any]:
        """Return the scale and offset, each (x, y), that take a point of the source to the result."""
        scale = np.asarray(extras.get(SCALE, (1, 1))).astype(np.float64)
        offset = np.asarray(extras.get(OFFSET, (0, 0))).astype(np.float64)
        canvas = self.source
        for _, step in self.steps:
            factor, shift = _movement(step, canvas)
            scale, offset, canvas = scale * factor, offset * factor + shift, after(canvas, step)
        return {SCALE: scale.astype(np.float32), OFFSET: offset.astype(np.float32)}


def _movement(step: Step, canvas: Canvas) -> tuple[tuple[float, float], tuple[float, float]]:
    """Return what `step` multiplies a point (x, y) by, and what it then adds."""
    if isinstance(step, Cut):
        return (1, 1), (-step.region[1], -step.region[0])
    if isinstance(step, Pad):
        return (1, 1), (step.left, step.top)
    if isinstance(step, Scale):
        return (step.size[1] / canvas.width, step.size[0] / canvas.height), (0, 0)
    return (-1, 1), (canvas.width, 0)


def _carry_out(steps: list[tuple[str, Step]], frames: Pixels, out: Pixels, seconds: Seconds) -> None:
    # A few frames at a time, so that what lies between two steps is small, and still in the CPU's cache.
    count = max(1, _WORKING_BYTES // max(1, frames[:1].nbytes, out[:1].nbytes))
    for first in range(0, len(frames), count):
        part = frames[first : first + count]
        for name, step in steps:
            start = perf_counter()
            part = _take(step, part)
            seconds[name] += perf_counter() - start
        copy_pixels(part, out[first : first + count])


def _take(step: Step, frames: Pixels) -> Pixels:
    if isinstance(step, Cut):
        top, left, height, width = step.region
        return frames[:, top : top + height, left : left + width]
    if isinstance(step, Mirror):
        return frames[:, :, ::-1]
    if isinstance(step, Pad):
        padded = np.zeros((len(frames), *step.size, frames.shape[3]), frames.dtype)
        padded[:, step.top : step.top + frames.shape[1], step.left : step.left + frames.shape[2]] = frames
        return padded
    resize = resize_deep if frames.dtype == np.uint16 else resize_frames
    return frames if step.size == frames.shape[1:3] else resize(frames, step.size, step.interpolation)
