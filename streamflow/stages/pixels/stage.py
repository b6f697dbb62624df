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
    """Scale frames to `height` × `width`, or by one of `short_side`, `max_pixels` and `buckets`.

    Like `crop` and `flip`, it takes a `Clip` or an array `[T, H, W, C]` or `[H, W, C]`, goes before `batch`, and
    applies to every camera of a sample. Wherever it keeps a video's shape, that is the shape in which it is shown, so
    pixels that are not square become so.

    Straight after `decode`, it works on the decoder's planes, and colour is converted last. On camera footage that
    differs from converting first, as after your own `map`, by a mean of under 2.5 levels of 255 in RGB and under 1 in
    gray, and by more at sharp edges between saturated colours. From 8-bit 4:2:0 or 4:2:2 video, an even-sized result
    at least 128 wide then has one chroma sample for two pixels across, as with FFmpeg's default scaler.

    Args:
        height: The height of the result.
        width: Its width.
        interpolation: The default is "area", and for "gray16" frames "nearest", since a blend of two depths is a place
            where nothing is. A depth camera beside a colour one always gets "nearest". "area" averages the pixels that
            a result covers, and is bilinear when it enlarges. "bilinear" and "bicubic" also filter against aliasing,
            like Pillow's and unlike OpenCV's. "fast_bilinear" doesn't, so fine patterns shimmer. "area" and "bilinear"
            are the fastest, since the native core has them.
        fit: What becomes of a video of another shape. "stretch" distorts it, "crop" fills the size and cuts off the
            rest around the middle, and "pad" puts it between black bars. The default is "stretch", and for `buckets`
            "crop". "pad" adds `extras["scale"]` and `extras["offset"]`: a point (x, y) of the result lies at
            `(point - offset) / scale` in the original.
        short_side: Keep the shape, and scale the shorter side to this.
        max_pixels: Keep the shape, and shrink frames that have more pixels than this. Videos of different shapes get
            different sizes, so batch them with `batch(collate=list)`, or use `buckets`.
        multiple_of: Round each side to a multiple of this. It goes alone, or with `short_side` or `max_pixels`.
        buckets: Sizes, each (height, width). A clip gets the one whose aspect is nearest, and `clips` orders the epoch
            so that each batch has one. No crop or resize may come before it, and no `filter`, `flat_map`, `window` or
            `ordered=False` before the batch.
        keep_original: Add the frames as they were to `extras["original"]`, with `scale` and `offset` as for "pad".
        name: The name in stats and errors.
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
    """Cut the same part out of every frame of a clip.

    A random part is drawn once for each clip, and in `streams` once for each video in each epoch. All cameras of a
    sample get the same draws, each scaled to its own size. A crop alone is exact. Before a resize, one at an odd offset
    takes its chroma from one pixel earlier.

    Args:
        height: The height of the result. Frames must be at least so large, unless the mode is "random_resized".
        width: Its width.
        mode: "center" or "random" say where the part lies. "random_resized" draws its size and shape too, and scales
            it. "three" gives each clip three times, with `extras["view"]`: from the start, the middle and the end of
            the longer side. That works once in a pipeline, and only on `clips` of a dataset.
        area: For "random_resized", the least and the most of the frame's area that the part has.
        aspect: For "random_resized", the least and the most of its width over its height.
        interpolation: For "random_resized", as for `resize`.
        name: The name in stats and errors.
    """
    check_choice("mode", mode, get_args(CropMode))
    bounds = _bounds("area", area, most=1), _bounds("aspect", aspect, most=math.inf)
    named = interpolation is not None
    transform = Crop(_size(height, width), mode, *bounds, _method(interpolation), blends_depth=named)
    return Pipeline(PixelTransform(transform, name=name))


def flip(probability: float = 0.5, *, name: str | None = None) -> Pipeline:
    """Mirror whole clips from left to right, with all their cameras.

    Args:
        probability: The chance for each clip, or in `streams` for each video in each epoch.
        name: The name in stats and errors.
    """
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
