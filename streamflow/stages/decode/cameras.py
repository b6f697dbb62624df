"""A sample of several cameras: the first chooses the moments, and the others show the same ones."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from streamflow.engine.workers.work import Outcome, Task
from streamflow.errors import UsageError
from streamflow.items import AUDIO, AUDIO_VALID, ORIGINAL, Clip
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.index.store import load_index
from streamflow.video.pixels.plan import OFFSET, SCALE
from streamflow.video.request import VIEW, CameraFile, ClipRequest, VideoSegment
from streamflow.video.sampling import Sampler, Times, given_times

_TAKEN = (AUDIO, AUDIO_VALID, ORIGINAL, SCALE, OFFSET, VIEW)

Read = Callable[[ClipRequest, Task, FrameSettings], Outcome]


def read_cameras(
    request: ClipRequest, cameras: list[CameraFile], task: Task, settings: FrameSettings, read: Read
) -> Outcome:
    """All cameras have one seed, and so the same random crop and flip."""
    first, *others = cameras
    if taken := [camera.name for camera in cameras if camera.name in (*_TAKEN, *settings.of_views)]:
        raise UsageError(f"a camera can't be named {taken[0]!r}, which is a key of its own in extras")
    if first.color not in (None, settings.color) or first.stream not in (None, settings.stream):
        raise UsageError(f"camera {first.name!r} is the first, so it has the color and the stream that decode() has")
    own = replace(request, video=first.video, segment=request.segment.shifted(first.start_s))
    outcome = read(own, task, settings)
    clip, sampler = outcome.value, request.sampler
    shown = clip.indices >= 0
    moments, end_s = _moments(own, clip, task.seed, settings.stream)
    clip.extras[first.name], clip.pathways = clip.frames, (*(camera.name for camera in cameras), *clip.pathways)
    at_moments = Sampler(1, "given", tolerance_s=sampler.tolerance_s if sampler else None)
    for camera in others:
        shift_s = camera.start_s - first.start_s
        own = ClipRequest(
            camera.video,
            at_moments,
            VideoSegment(end_s=None if end_s is None else end_s + shift_s),
            view=request.view,
            reader_key=None if request.reader_key is None else (request.reader_key, camera.name),
            last=request.last,
            meta={"times": moments + shift_s},
        )
        other = read(own, task._replace(out=None), settings.for_camera(camera.color, camera.stream))
        views = {f"{view}/{camera.name}": other.value.extras[view] for view in settings.of_views}
        clip.pathways += tuple(views)
        for key, frames in ({camera.name: other.value.frames} | views).items():
            if not shown.all():
                blank = np.zeros((len(shown) - len(frames), *frames.shape[1:]), frames.dtype)
                frames = np.concatenate([frames, blank])
            clip.extras[key] = frames
        outcome.warnings = [*(outcome.warnings or ()), *(other.warnings or ())]
    return outcome


def _moments(request: ClipRequest, clip: Clip, seed: str, stream: int) -> tuple[Times, float | None]:
    """Return the times that the first camera's frames stand for, and the end of the segment if they may pass it."""
    index, numbers = load_index(request.video, stream), clip.indices[clip.indices >= 0]
    if request.sampler and request.sampler.mode == "given" and (asked := given_times(clip.meta or {})) is not None:
        span = request.segment.span(index, request.path)
        return request.segment.origin_s(span) + asked, span.end_s if span.end < len(index) else None
    real = int(clip.valid.sum())
    moments = request.moments(index, numbers[:real], seed)
    if request.sampler and real < len(numbers):
        moments = moments[request.sampler.fill(np.arange(real), len(numbers))]
    return moments, None
