"""`resize`, `crop` and `flip`, whose work the decoder's worker does where it can."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np

from streamflow.engine.context import StageContext
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import Step
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.errors import UsageError, check_choice, check_count
from streamflow.stages.checks import need_decoded
from streamflow.stages.pixels.work import PixelWork
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.pixels.convert import INTERPOLATIONS
from streamflow.video.pixels.geometry import (
    Crop,
    CropMode,
    Fit,
    Flip,
    Resize,
    ResizeToBucket,
    ResizeToBudget,
    Size,
    Transform,
)
from streamflow.video.pixels.plan import OFFSET, SCALE

Interpolation = Literal["area", "bilinear", "fast_bilinear", "bicubic", "nearest"]


def resize(
    height: int | None = None,
    width: int | None = None,
    interpolation: Interpolation | None = None,
    fit: Fit | None = None,
    *,
    short_side: int | None = None,
    max_pixels: int | None = None,
    multiple_of: int = 1,
    buckets: Sequence[tuple[int, int]] | None = None,
    keep_original: bool = False,
    name: str | None = None,
) -> Pipeline:
    """Scale frames to `height` × `width`, or keep their shape and scale them to `short_side`.

    `max_pixels` shrinks larger frames, and `multiple_of` rounds their sides. Of `buckets`, each (height, width), a clip
    gets the one with the nearest aspect, and each batch has one. `fit="crop"` fills the size and cuts off the rest.
    `fit="pad"` keeps the shape between black bars. It, and `keep_original`, record `scale` and `offset` in `extras`:
    a point (x, y) of the result lies at `(point - offset) / scale` in the original.
    """
    fit = fit or ("stretch" if buckets is None else "crop")
    check_choice("fit", fit, get_args(Fit))
    side = None if short_side is None else check_count("short_side", short_side)
    unit, common = check_count("multiple_of", multiple_of), (_method(interpolation), fit, keep_original)
    sized, budgeted = height is not None or width is not None, max_pixels is not None or unit > 1
    if sized + bool(side or budgeted) + (buckets is not None) > 1 or (side and not budgeted and fit != "stretch"):
        raise UsageError("give resize() either short_side, or a height and a width, or max_pixels, or buckets")
    transform: Resize
    if buckets is not None:
        if not isinstance(buckets, Sequence) or not buckets or any(np.shape(size) != (2,) for size in buckets):
            raise UsageError(f"buckets must be a list of (height, width), not {buckets!r}")
        transform = ResizeToBucket(None, None, *common, tuple(_size(*size) for size in buckets))
    elif budgeted:
        budget = None if max_pixels is None else check_count("max_pixels", max_pixels, least=unit**2)
        transform = ResizeToBudget(None, side, *common, budget, unit)
    else:
        transform = Resize(None if side else _size(height, width), side, *common)
    return Pipeline(PixelTransform(replace(transform, blends_depth=interpolation is not None), name=name))


def crop(
    height: int,
    width: int,
    mode: CropMode = "center",
    *,
    area: tuple[float, float] = (0.08, 1.0),
    aspect: tuple[float, float] = (3 / 4, 4 / 3),
    interpolation: Interpolation | None = None,
    name: str | None = None,
) -> Pipeline:
    """Cut the same part of `height` × `width` out of every frame of a clip.

    "random_resized" draws a part with that share of the `area` and that `aspect`, and scales it. "three" gives each
    clip three times: from the start, the middle and the end of the longer side.
    """
    check_choice("mode", mode, get_args(CropMode))
    bounds = _bounds("area", area, most=1), _bounds("aspect", aspect, most=math.inf)
    named = interpolation is not None
    transform = Crop(_size(height, width), mode, *bounds, _method(interpolation), blends_depth=named)
    return Pipeline(PixelTransform(transform, name=name))


def flip(probability: float = 0.5, *, name: str | None = None) -> Pipeline:
    """Mirror whole clips from left to right."""
    if not 0 <= probability <= 1:
        raise UsageError(f"probability must be from 0 to 1, not {probability!r}")
    return Pipeline(PixelTransform(Flip(float(probability)), name=name))


@dataclass(frozen=True, eq=False)
class PixelTransform(Stage):
    transform: Transform
    frames: FrameSettings = field(default_factory=FrameSettings)  # all that its worker does, if it has one

    @property
    def kind(self) -> str:
        return self.transform.kind

    @property
    def views(self) -> int:
        """How many times it needs each clip."""
        return 3 if isinstance(self.transform, Crop) and self.transform.mode == "three" else 1

    @property
    def keeps_original(self) -> bool:
        return isinstance(self.transform, Resize) and self.transform.keep_original

    def describe(self, spec: Spec) -> Spec:
        need_decoded(self, spec)
        if spec.batch:
            raise self.refuse("it works on clips, so it goes before batch()")
        if self.views > 1:
            if not spec.repeatable:
                raise self.refuse('mode="three" works once in a pipeline, and only on clips() of a dataset')
            spec = spec.but(repeatable=False)
        if self.keeps_original or (isinstance(self.transform, Resize) and self.transform.fit == "pad"):
            spec = spec.but(extras=spec.extras | {SCALE, OFFSET})
        frames, height, width, channels = spec.shape or (None,) * 4
        return spec.but(shape=(frames, *self.transform.output_size((height, width)), channels))

    def identity(self, output: Spec) -> dict[str, Any]:
        settings = asdict(self.transform)
        if output.color != "gray16":
            del settings["blends_depth"]
        return settings

    def build(self, context: StageContext) -> list[Step]:
        return [WorkerStep(context, PixelWork(self.frames), workers="auto")]


def _method(interpolation: Interpolation | None) -> str:
    check_choice("interpolation", method := interpolation or "area", tuple(INTERPOLATIONS))
    return method


def _size(height: int | None, width: int | None) -> Size:
    size = check_count("height", height), check_count("width", width)
    if size[0] * size[1] > MAX_FRAME_PIXELS:
        raise UsageError(f"a frame of {width}×{height} is past the limit of {MAX_FRAME_PIXELS:,} pixels")
    return size


def _bounds(name: str, bounds: tuple[float, float], *, most: float) -> tuple[float, float]:
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] <= most:
        raise UsageError(f"{name} must be (least, most), above 0 and up to {most:g}, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
