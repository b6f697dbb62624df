"""Pixel stages on frames that are converted already, as after a stage of the user's."""

from collections import defaultdict
from typing import Any

import numpy as np

from streamflow.engine.workers.work import Outcome, Outcomes, Task, Work
from streamflow.errors import UsageError
from streamflow.geometry import ClipGeometry
from streamflow.items import ORIGINAL, Array, Clip, holds_distances, is_array, lost_geometry
from streamflow.stages.user.attach import clip_of
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.deep import is_gray16
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.plan import PixelPlan, PixelStage, Seconds
from streamflow.video.request import VIEW


class PixelWork(Work):
    label = "a pixel stage"
    random = True

    def __init__(self, settings: FrameSettings) -> None:
        self._settings = settings

    def run_many(self, tasks: list[Task]) -> Outcomes:
        seconds: Seconds = defaultdict(float)
        outcome = transform_item(tasks[0].value, self._settings, tasks[0], seconds)
        seconds.pop(self._settings.stages[0].name, None)  # the first stage of a call gets the rest of its time
        outcome.shares = seconds
        return [outcome, *[None] * (len(tasks) - 1)]


def transform_item(item: Any, settings: FrameSettings, task: Task, seconds: Seconds) -> Outcome:
    """Give a clip, or an array of one frame or several, as the same kind. Only a clip can hold extras."""
    frames = item.frames if isinstance(item, Clip) else item
    if not is_array(frames) or frames.ndim not in (3, 4) or not 1 <= frames.shape[-1] <= 4 or 0 in frames.shape:
        found = f"an array of {list(frames.shape)}" if is_array(frames) else f"a {type(frames).__name__}"
        raise UsageError(f"pixel stages take a Clip, or an array [T, H, W, C] or [H, W, C], not {found}")
    single = frames.ndim == 3
    frames = np.asarray(frames[None] if single else frames)
    clip = item if isinstance(item, Clip) else clip_of(frames, task.row)
    stages = settings.stages_for_depth() if is_gray16(frames) else settings.stages
    way = clip._geometry
    pixel_aspect = way.pixel_aspect if isinstance(way, ClipGeometry) and way.size == frames.shape[1:3] else 1.0
    result, plan = _transform(frames, clip, stages, task.seed, seconds, pixel_aspect)
    extras = plan.placement(clip.extras) if settings.records_placement else {}
    if settings.keeps_original:
        extras[ORIGINAL] = frames
    geometry = _followed(clip._geometry, plan.geometry)
    if clip is not item and not extras:
        return Outcome(result[0] if single else result, row=task.row and task.row.moved(geometry))
    for key in clip.pathways:
        if (pathway := clip.extras.get(key)) is clip.frames:
            extras[key] = result
        elif pathway is not None:
            pathway = np.asarray(pathway)
            own, distances = settings.stages, holds_distances(clip, key)
            if is_gray16(pathway) or distances:
                own = settings.stages_for_depth(beside_color=not is_gray16(frames))
            aspect = pixel_aspect if pathway.shape[1:3] == frames.shape[1:3] else 1.0
            if distances:  # only pixels are picked, so each float can pass for two 16-bit channels
                pathway = np.ascontiguousarray(pathway, np.float32).view(np.uint16)
            pathway = _transform(pathway, clip, own, task.seed, seconds, aspect)[0]
            extras[key] = pathway.view(np.float32) if distances else pathway
    return Outcome(clip.replace(frames=result, extras=clip.extras | extras, _geometry=geometry))


def _transform(
    frames: Array, clip: Clip, stages: tuple[PixelStage, ...], seed: str, seconds: Seconds, pixel_aspect: float
) -> tuple[Array, PixelPlan]:
    plan = PixelPlan(stages, Canvas(frames.shape[1], frames.shape[2], pixel_aspect, clip.extras.get(VIEW, 0)), seed)
    check_clip_size(clip.path, shape := (len(frames), *plan.result[:2], frames.shape[3]))
    plan.apply(frames, result := np.empty(shape, frames.dtype), seconds)
    return result, plan


def _followed(so_far: ClipGeometry | str | None, more: ClipGeometry) -> ClipGeometry | str:
    if not isinstance(so_far, ClipGeometry):
        return so_far or more
    return so_far.then(more) if so_far.size == more.source_size else lost_geometry(so_far, more.source_size)
