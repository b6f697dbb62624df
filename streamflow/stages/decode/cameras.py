"""A sample of several cameras: the first chooses the moments, and the others show the same ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streamflow.engine.workers.work import Outcome, Task
from streamflow.errors import UsageError
from streamflow.items import AUDIO, AUDIO_VALID, ORIGINAL
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.pixels.plan import OFFSET, SCALE
from streamflow.video.request import VIEW, CameraFile, ClipRequest
from streamflow.video.sampling import Sampler, given_times

_TAKEN = (AUDIO, AUDIO_VALID, ORIGINAL, SCALE, OFFSET, VIEW)

Read = Callable[[ClipRequest, Task, FrameSettings], Outcome]


def read_cameras(
    request: ClipRequest, cameras: list[CameraFile], task: Task, settings: FrameSettings, read: Read
) -> Outcome:
    """All cameras have one seed, and so the same random crop and flip."""
    first, *others = cameras
    if taken := [camera.name for camera in cameras if camera.name in _TAKEN]:
        raise UsageError(f"a camera can't be named {taken[0]!r}, which is a key of its own in extras")
    if first.color not in (None, settings.color) or first.stream not in (None, settings.stream):
        raise UsageError(f"camera {first.name!r} is the first, so it has the color and the stream that decode() has")
    outcome = read(replace(request, video=first.video, segment=request.segment.shifted(first.start_s)), task, settings)
    clip, sampler = outcome.value, request.sampler
    shown = clip.indices >= 0
    moments, tolerance_s = clip.times[shown] - first.start_s, sampler.tolerance_s if sampler else None
    if sampler and sampler.mode == "given" and (asked := given_times(clip.meta)) is not None:
        moments = asked + (request.segment.start_s or 0)
    clip.extras[first.name], clip.pathways = clip.frames, tuple(camera.name for camera in cameras)
    at_moments = Sampler(1, "given", tolerance_s=tolerance_s)
    for camera in others:
        own = ClipRequest(camera.video, at_moments, view=request.view, meta={"times": moments + camera.start_s})
        other = read(own, task._replace(out=None), settings.for_camera(camera.color, camera.stream))
        frames = other.value.frames
        if not shown.all():
            frames = np.concatenate([frames, np.zeros((len(shown) - len(frames), *frames.shape[1:]), frames.dtype)])
        clip.extras[camera.name] = frames
        outcome.warnings = [*(outcome.warnings or ()), *(other.warnings or ())]
    return outcome
