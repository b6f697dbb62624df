"""A row of a LeRobot dataset as one clip: every camera at its own moments, and the cells of the table."""

import io
import threading
from collections import defaultdict
from contextlib import closing, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamflow.engine.workers.work import Outcome, Task
from streamflow.errors import UsageError, VideoError
from streamflow.items import Clip
from streamflow.sources.lerobot.features import Feature, millimetres_of_codes
from streamflow.sources.lerobot.request import CameraRequest, RowRequest
from streamflow.stages.decode.cameras import Read
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.io.inputs import open_storage
from streamflow.video.io.table import cell_name
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.plan import PixelPlan


def read_row(request: RowRequest, task: Task, settings: FrameSettings, read: Read) -> Outcome:
    """All cameras have one seed, and so the same random crop and flip."""
    if settings.audio or settings.stream:
        raise UsageError(f"a LeRobot dataset has no use for {'audio' if settings.audio else 'stream'}= of decode()")
    cells, clip = request.cells(), None
    warnings: list[tuple[str, Warning]] = []
    pictures: dict[str, Any] = {}
    for feature in request.cameras:
        camera, key = request.camera(feature), feature.key
        # Each worker keeps its own decoder for a file, since making one costs about as much as a small frame.
        camera.reader_key, camera.last = threading.get_ident(), False
        if feature.depth and camera.recording is None:
            pictures |= _depth_images(request, feature, camera, task.seed, settings)
            continue
        if clip is None and not feature.depth:
            outcome = read(camera, task, settings)
            clip, made = outcome.value, {key: outcome.value.frames}
        else:
            own = settings.for_camera("gray16" if feature.depth else None, None)
            other = (outcome := read(camera, task._replace(out=None), own)).value
            made = {key: other.frames} | {f"{view}/{key}": other.extras[view] for view in settings.of_views}
        if feature.depth:
            made = {name: millimetres_of_codes(feature.depth).take(codes, mode="clip") for name, codes in made.items()}
        pictures |= made
        warnings += outcome.warnings or ()
    clip = clip or _without_colour(request, task, settings)
    clip.extras |= cells | pictures
    clip.pathways = (*pictures, *clip.pathways)
    clip.stills = tuple(feature.key for feature in request.cameras if feature.is_still)
    clip.depths = tuple(feature.key for feature in request.cameras if feature.depth)
    outcome = Outcome(clip)
    outcome.warnings = warnings
    return outcome


def _without_colour(request: RowRequest, task: Task, settings: FrameSettings) -> Clip:
    frames = np.empty((1, 1, 1, settings.channels), settings.dtype) if task.out is None else task.out
    frames[...] = 0
    known = {"path": request.path, "video_id": request.video_id, "first": request.first, "last": request.ends_video}
    return Clip(frames, _draws=task.seed, **known)  # type: ignore[arg-type]


def _depth_images(
    request: RowRequest, feature: Feature, camera: CameraRequest, seed: str, settings: FrameSettings
) -> dict[str, NDArray[np.float32]]:
    """These are 16 bits or floats, and mostly not compressed, so they go round the decoders and the cache."""
    names = [cell_name(request.episode.table, feature.key, row) for row in camera.places.tolist()]
    images = np.stack([_depth_image(name) for name in names])[..., None]
    # Only pixels are picked, so each float can pass for two 16-bit channels.
    halves: Any = (images * np.float32(1000 if feature.in_metres else 1)).view(np.uint16)
    made = {}
    views = {f"{view}/{feature.key}": own for view, own in settings.of_views.items()}
    for name, own in ({feature.key: next(iter(views.values()), settings)} | views).items():
        plan = PixelPlan(own.stages_for_depth(beside_color=True), Canvas(images.shape[1], images.shape[2]), seed)
        plan.apply(halves, result := np.empty((len(images), *plan.result[:2], 2), halves.dtype), defaultdict(float))
        made[name] = result.view(np.float32)
    return made


def _depth_image(name: str) -> NDArray[np.float32]:
    try:
        from PIL import Image  # FFmpeg reads no TIFF of floats
    except ImportError:
        raise UsageError("depth that is stored as images needs Pillow: pip install pillow") from None
    with closing(open_storage(name)) as storage:
        data = storage.read(0, storage.size)
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        if (image := np.asarray(Image.open(io.BytesIO(data), formats=("PNG", "TIFF")), np.float32)).ndim == 2:
            return image
    raise VideoError(name, "it is not a depth image: a PNG or TIFF with one channel.")
