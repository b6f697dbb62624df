"""Pixel stages on frames that are converted already, as after a stage of the user's."""

from collections import defaultdict
from typing import Any

import numpy as np

from streamflow.engine.workers.work import Outcome, Outcomes, Task, Work
from streamflow.errors import UsageError
from streamflow.items import ORIGINAL, Clip, is_array
from streamflow.video.decode.clip_reader import Look
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.plan import Recipe, Seconds
from streamflow.video.pixels.planes import copy_pixels
from streamflow.video.request import VIEW


class PixelWork(Work):
    label = "a pixel stage"
    random = True

    def __init__(self) -> None:
        self.look = Look()

    def run_many(self, tasks: list[Task]) -> Outcomes:
        seconds: Seconds = defaultdict(float)
        result = transform_item(tasks[0].value, self.look, tasks[0].seed, seconds)
        seconds.pop(self.look.stages[0].name, None)  # the first stage of a call gets the rest of its time
        return [Outcome(result, shares=seconds), *[None] * (len(tasks) - 1)]


def transform_item(item: Any, look: Look, seed: str, seconds: Seconds) -> Any:
    """Return a clip, or an array of one frame or several, as the same kind. Only a clip can hold extras."""
    frames = item.frames if isinstance(item, Clip) else item
    if not is_array(frames) or frames.ndim not in (3, 4) or not 1 <= frames.shape[-1] <= 4 or 0 in frames.shape:
        found = f"an array of {list(frames.shape)}" if is_array(frames) else f"a {type(frames).__name__}"
        raise UsageError(f"pixel stages take a Clip, or an array [T, H, W, C] or [H, W, C], not {found}")
    single = frames.ndim == 3
    frames = np.asarray(frames[None] if single else frames)
    clip = item if isinstance(item, Clip) else Clip(frames)
    view = clip.extras.get(VIEW, 0)
    recipe = Recipe(look.stages, Canvas(frames.shape[1], frames.shape[2], view=view), seed)
    check_clip_size(clip.path, shape := (len(frames), *recipe.result[:2], frames.shape[3]))
    result = np.empty(shape, frames.dtype)
    for frame, out in zip(frames, result, strict=True):
        copy_pixels(recipe.apply(frame, seconds), out)
    extras = recipe.placement(clip.extras) if look.records_placement else {}
    if look.keeps_original:
        extras[ORIGINAL] = frames
    if clip is item or extras:
        return clip.replace(frames=result, extras=clip.extras | extras)
    return result[0] if single else result
