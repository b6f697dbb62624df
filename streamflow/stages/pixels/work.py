"""Pixel stages on frames that are converted already, as after a stage of the user's."""

from collections import defaultdict
from typing import Any

import numpy as np

from streamflow.engine.workers.work import Outcome, Outcomes, Task, Work
from streamflow.errors import UsageError
from streamflow.items import ORIGINAL, Clip, is_array
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.plan import PixelPlan, Seconds
from streamflow.video.request import VIEW


class PixelWork(Work):
    label = "a pixel stage"
    random = True

    def __init__(self, settings: FrameSettings) -> None:
        self._settings = settings

    def run_many(self, tasks: list[Task]) -> Outcomes:
        seconds: Seconds = defaultdict(float)
        result = transform_item(tasks[0].value, self._settings, tasks[0], seconds)
        seconds.pop(self._settings.stages[0].name, None)  # the first stage of a call gets the rest of its time
        return [Outcome(result, shares=seconds), *[None] * (len(tasks) - 1)]


def transform_item(item: Any, settings: FrameSettings, task: Task, seconds: Seconds) -> Any:
    """Return a clip, or an array of one frame or several, as the same kind. Only a clip can hold extras."""
    frames = item.frames if isinstance(item, Clip) else item
    if not is_array(frames) or frames.ndim not in (3, 4) or not 1 <= frames.shape[-1] <= 4 or 0 in frames.shape:
        found = f"an array of {list(frames.shape)}" if is_array(frames) else f"a {type(frames).__name__}"
        raise UsageError(f"pixel stages take a Clip, or an array [T, H, W, C] or [H, W, C], not {found}")
    single = frames.ndim == 3
    frames = np.asarray(frames[None] if single else frames)
    clip = item if isinstance(item, Clip) else Clip(frames, extras=dict(task.facts or {}))
    view = clip.extras.get(VIEW, 0)
    plan = PixelPlan(settings.stages, Canvas(frames.shape[1], frames.shape[2], view=view), task.seed)
    check_clip_size(clip.path, shape := (len(frames), *plan.result[:2], frames.shape[3]))
    result = np.empty(shape, frames.dtype)
    plan.apply(frames, result, seconds)
    extras = plan.placement(clip.extras) if settings.records_placement else {}
    if settings.keeps_original:
        extras[ORIGINAL] = frames
    if clip is item or extras:
        return clip.replace(frames=result, extras=clip.extras | extras)
    return result[0] if single else result
