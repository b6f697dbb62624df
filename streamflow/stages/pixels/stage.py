"""`resize`, `crop` and `flip`, which fuse into the decoder's call or into each other's."""

import math
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Literal, get_args

from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Plan, Stage
from streamflow.engine.runtime.worker_step import Call
from streamflow.errors import UsageError, check_choice, check_count
from streamflow.stages.cache import Cache
from streamflow.stages.decode.work import DecodeWork
from streamflow.stages.pixels.work import PixelWork
from streamflow.video.decode.clip_reader import Look
from streamflow.video.limits import MAX_FRAME_PIXELS
from streamflow.video.pixels.convert import INTERPOLATIONS
from streamflow.video.pixels.geometry import Crop, CropMode, Flip, Resize, Size, Transform
from streamflow.video.pixels.plan import PixelStage

Interpolation = Literal["area", "bilinear", "fast_bilinear", "bicubic", "nearest"]


def resize(
    height: int | None = None,
    width: int | None = None,
    interpolation: Interpolation = "area",
    fit: Literal["stretch", "pad"] = "stretch",
    *,
    short_side: int | None = None,
    keep_original: bool = False,
    name: str | None = None,
) -> Pipeline:
    """Scale frames to `height` × `width`, or keep their shape and scale them to `short_side`.

    `fit="pad"` keeps the shape between black bars. It, and `keep_original`, record `scale` and `offset` in `extras`:
    a point (x, y) of the result lies at `(point - offset) / scale` in the original.
    """
    check_choice("interpolation", interpolation, tuple(INTERPOLATIONS))
    check_choice("fit", fit, ("stretch", "pad"))
    if short_side is None:
        return Pipeline(Pixels(Resize(_size(height, width), None, interpolation, fit, keep_original), name))
    if height is not None or width is not None or fit == "pad":
        raise UsageError("give resize() either short_side, or a height and a width")
    side = check_count("short_side", short_side)
    return Pipeline(Pixels(Resize(None, side, interpolation, fit, keep_original), name))


def crop(
    height: int,
    width: int,
    mode: CropMode = "center",
    *,
    area: tuple[float, float] = (0.08, 1.0),
    aspect: tuple[float, float] = (3 / 4, 4 / 3),
    interpolation: Interpolation = "area",
    name: str | None = None,
) -> Pipeline:
    """Cut the same part of `height` × `width` out of every frame of a clip.

    "random_resized" draws a part with that share of the `area` and that `aspect`, and scales it. "three" gives each
    clip three times: from the start, the middle and the end of the longer side.
    """
    check_choice("mode", mode, get_args(CropMode))
    check_choice("interpolation", interpolation, tuple(INTERPOLATIONS))
    bounds = _bounds("area", area, most=1), _bounds("aspect", aspect, most=math.inf)
    return Pipeline(Pixels(Crop(_size(height, width), mode, *bounds, interpolation), name))


def flip(probability: float = 0.5, *, name: str | None = None) -> Pipeline:
    """Mirror whole clips from left to right."""
    if not 0 <= probability <= 1:
        raise UsageError(f"probability must be from 0 to 1, not {probability!r}")
    return Pipeline(Pixels(Flip(float(probability)), name))


@dataclass(eq=False)
class Pixels(Stage):
    transform: Transform
    name: str | None

    def __post_init__(self) -> None:
        self.kind = self.transform.kind
        self.views = 3 if isinstance(self.transform, Crop) and self.transform.mode == "three" else 1

    def compile(self, plan: Plan) -> None:
        plan.need_decoded()
        if plan.batched:
            raise plan.refuse("it works on clips, so it goes before batch()")
        if self.views > 1 and not plan.notes.pop("views", False):
            raise plan.refuse('mode="three" works once in a pipeline, and only on clips() of a dataset')
        transform, work = self.transform, self._join_or_start_call(plan)
        salt = plan.notes[f"{self.kind} draws"] = plan.notes.get(f"{self.kind} draws", 0) + transform.random
        work.look.stages.append(PixelStage(plan.counters.name, transform, salt))
        self._arrange_extras(work.look, plan)
        frames, height, width, channels = plan.shape or (None,) * 4
        plan.shape = frames, *(size := transform.output_size((height, width))), channels
        if isinstance(work, DecodeWork):
            work.frame_bytes = size[0] * size[1] * work.look.channels if size[0] and size[1] else None
        plan.identify(**asdict(transform))  # type: ignore[call-overload]

    def _join_or_start_call(self, plan: Plan) -> DecodeWork | PixelWork:
        call = plan.steps[-1]
        work = call.work if isinstance(call, Call) else None
        if isinstance(call, Call) and isinstance(work, DecodeWork | PixelWork) and self._fuses(work.look, plan):
            call.fuse(plan)
            return work
        plan.add(Call(plan, work := PixelWork(), workers="auto"))
        return work

    def _fuses(self, look: Look, plan: Plan) -> bool:
        """With fusion off, what leads up to the first scaling or to a cache is still one operation."""
        run = self._rest_of_run(plan)
        if plan.settings.fuse or any(isinstance(stage, Cache) for stage in run):
            return True
        will_scale = any(isinstance(stage, Pixels) and stage.transform.scales for stage in run)
        return will_scale and not any(earlier.transform.scales for earlier in look.stages)

    def _arrange_extras(self, look: Look, plan: Plan) -> None:
        """The original, and the mapping to it, are of the frames that enter a run of pixel stages, fused or not."""
        transforms = [stage.transform for stage in self._rest_of_run(plan) if isinstance(stage, Pixels)]
        resizes = [transform for transform in transforms if isinstance(transform, Resize)]
        if any(resize.fit == "pad" or resize.keep_original for resize in resizes):
            plan.notes["placement"] = True
        if any(resize.keep_original for resize in resizes) and "original" not in plan.notes:
            plan.notes["original"] = look.keeps_original = True
        if look.keeps_original and look.cache is not None:
            raise plan.refuse("the cache before it doesn't store the originals that keep_original=True asks for")
        look.records_placement = "placement" in plan.notes

    def _rest_of_run(self, plan: Plan) -> list[Stage]:
        return [self, *takewhile(lambda later: isinstance(later, Pixels | Cache), plan.upcoming)]


def _size(height: int | None, width: int | None) -> Size:
    size = check_count("height", height), check_count("width", width)
    if size[0] * size[1] > MAX_FRAME_PIXELS:
        raise UsageError(f"a frame of {width}×{height} is past the limit of {MAX_FRAME_PIXELS:,} pixels")
    return size


def _bounds(name: str, bounds: tuple[float, float], *, most: float) -> tuple[float, float]:
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] <= most:
        raise UsageError(f"{name} must be (least, most), above 0 and up to {most:g}, not {bounds!r}")
    return float(bounds[0]), float(bounds[1])
