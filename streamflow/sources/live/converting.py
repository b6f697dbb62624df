"""Clips of a camera's frames: as they were decoded, or converted in the camera's own thread."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from streamflow.items import Clip
from streamflow.sources.live.camera import Camera
from streamflow.video.decode.clip_reader import convert_clip
from streamflow.video.decode.settings import FrameSettings
from streamflow.video.live.pictures import LiveFrame
from streamflow.video.pixels import kernels
from streamflow.video.pixels.geometry import Canvas
from streamflow.video.pixels.hdr import HDR_TRANSFERS
from streamflow.video.request import DecodedClip

ARRIVAL = "arrival"  # the key in `extras`

_ONE_VALID = np.ones(1, bool)


@dataclass(repr=False, eq=False)
class _CapturedClip(DecodedClip):
    captured_at: float | None = None

    def clip(self, seed: str) -> Clip:
        clip = super().clip(seed)
        clip.captured_at = self.captured_at
        return clip


def decoded_clip(camera: Camera, frames: Sequence[LiveFrame]) -> DecodedClip:
    pictures, numbers, times, *_ = map(list, zip(*frames, strict=True))
    extras, captured_at = {ARRIVAL: frames[-1].arrival}, frames[-1].captured_at
    return _CapturedClip(pictures, times, numbers, camera.name, camera.number, False, extras, captured_at)


class LaneConverter:
    """Converts frames of one size, with settings that draw nothing at random.

    Decoding empties the CPU's caches, so each function that runs after it is dear. Where one kernel does all the work,
    a clip is therefore a copy of the first with other pixels.
    """

    def __init__(self, camera: Camera, settings: FrameSettings, stage: str) -> None:
        self._camera, self._settings, self._stage = camera, settings, stage
        self._first: dict[str, object] | None = None  # its attributes

    def convert(self, frame: LiveFrame, seed: str) -> tuple[Clip, dict[str, float]]:
        """Return the clip, and the seconds of each stage."""
        began, picture = perf_counter(), frame.picture
        if self._first is not None and picture.transfer not in HDR_TRANSFERS:
            rows = (np.zeros if self._has_bars else np.empty)(self._shape, np.uint8)
            inside = self._viewport.inside(rows) if self._has_bars else rows
            if kernels.convert(picture, self._viewport, self._settings.color, inside):
                clip = object.__new__(Clip)
                clip.__dict__ = self._first.copy()
                clip.frames, clip.valid, clip.extras = rows, _ONE_VALID.copy(), {ARRIVAL: frame.arrival}
                clip.times, clip.indices = np.array((frame.time_s,), np.float64), np.array((frame.number,))
                clip.captured_at, clip._draws = frame.captured_at, seed
                for key, placement in self._placement:
                    clip.extras[key] = placement.copy()
                return clip, {self._drawing_stage: perf_counter() - began}
        seconds = defaultdict[str, float](float)
        clip = convert_clip(decoded_clip(self._camera, [frame]), self._settings, seed, seconds, None)
        seconds[self._stage] += perf_counter() - began - sum(seconds.values())
        if self._first is None:
            self._learn_from(clip, Canvas(picture.height, picture.width, picture.pixel_aspect))
        return clip, seconds

    def _learn_from(self, clip: Clip, canvas: Canvas) -> None:
        settings = self._settings
        plan = settings.plans(canvas, "")[1]
        if settings.of_views or settings.keeps_original or plan.second_pass or plan.first_pass.filters:
            return
        if clip.frames.dtype == np.uint8:
            self._first, self._shape, self._viewport = vars(clip) | {"frames": None}, clip.frames.shape, plan.first_pass
            self._has_bars = self._viewport.inside(clip.frames).shape != self._shape
            self._placement = [(key, value.copy()) for key, value in clip.extras.items() if key != ARRIVAL]
            self._drawing_stage = plan.scaling_stage or self._stage
