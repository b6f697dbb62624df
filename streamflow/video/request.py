"""What a source hands to `decode`: a small request for a clip, or pictures that are decoded already."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import VideoError
from streamflow.items import IGNORED_LABEL, Clip, blank_like
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.inputs import VideoInput, describe
from streamflow.video.limits import check_clip_size
from streamflow.video.pixels.picture import Picture
from streamflow.video.sampling import Numbers, Sampler, Span, time_slack

VIEW = "view"  # the key in `extras` for which of several crops a clip is


class VideoSegment(NamedTuple):
    """A part of a video, by time or by frame. Ends are exclusive."""

    start_s: float | None = None
    end_s: float | None = None
    start_frame: int | None = None
    end_frame: int | None = None
    skip_frames: int = 0

    def span(self, index: VideoIndex, name: str) -> Span:
        times, count = index.times, len(index)
        first, end = self.start_frame or 0, count if self.end_frame is None else min(count, self.end_frame)
        if self.start_s:
            first = int(times.searchsorted(self.start_s - time_slack(times)))
        if self.end_s is not None:
            end = int(times.searchsorted(self.end_s - time_slack(times)))
        first += self.skip_frames
        if first >= end:
            bounds = ", ".join(f"{key}={value:g}" for key, value in self._asdict().items() if value)
            raise VideoError(name, f"no frame lies within {bounds}: it has {count} frames in {index.duration:.2f} s.")
        return Span(times, first, end, float(times[end]) if end < count else index.duration)


class ClipPlace(NamedTuple):
    """Where a clip that is read in order lies, in the sampler's positions."""

    start: int
    stop: int  # of the whole visit
    length: int  # of the span when the source planned the epoch, or 0 if it could not read the file


@lru_cache(maxsize=16)
def _all_valid(count: int) -> NDArray[np.bool_]:
    return np.ones(count, bool)  # which takes five times as long as a copy


@dataclass(slots=True, eq=False, repr=False)
class ClipRequest:
    """All that a worker needs to make one clip. With no sampler it stands for every frame."""

    video: VideoInput
    sampler: Sampler | None = None
    segment: VideoSegment = VideoSegment()  # noqa: RUF009  (a tuple)
    video_id: int = -1
    label: Any = None
    first: bool = True
    number: int = 0  # among the clips of its video
    place: ClipPlace | None = None
    view: int | None = None
    reader_key: Hashable = None  # a hint: clips with one key follow each other in the file
    last: bool = True  # of those with its key

    @property
    def path(self) -> str:
        video = self.video
        return video if type(video) is str and "://" not in video else describe(video)

    @property
    def nbytes(self) -> int:
        return len(self.video) if isinstance(self.video, bytes) else 0

    def resolve(self, index: VideoIndex, seed: str) -> tuple[Numbers, int]:
        """Return the frame for each row, -1 for a blank one, and how many rows come before the padding."""
        sampler, span = self.sampler, self.segment.span(index, self.path)
        if sampler is None:
            return np.arange(span.first, span.end), span.end - span.first
        if self.place is None:
            numbers = sampler.by_rule(span, index.keyframes, self.number, seed)
        elif sampler.length(span) == self.place.length:
            numbers = sampler.in_order(span, self.place.start, self.place.stop)
        else:
            raise VideoError(self.path, "the file has changed, or could not be read, since this epoch was planned.")
        if len(numbers) == sampler.frames:
            return numbers, len(numbers)
        if sampler.when_short == "error" and (self.place is None or self.number == 0):
            raise VideoError(
                self.path, f"it is too short: it gives {len(numbers)} of a clip's {sampler.frames} frames."
            )
        return sampler.fill(numbers), len(numbers)

    def clip(self, index: VideoIndex, numbers: Numbers, real: int) -> Clip:
        """Return the clip, all but its frames."""
        times = index.times[numbers]
        if real == len(numbers):
            valid = _all_valid(real).copy()
        else:
            times[numbers < 0], valid = -1, np.arange(len(numbers)) < real
        return Clip(None, times, numbers, valid, self.path, self.video_id, self.label, self.first, self._extras())

    def padding(self, shape: tuple[int | None, ...] | None) -> Clip:
        """Return the blank clip that keeps this request's place."""
        count, *sizes = shape or (None, None, None, 3)
        count = count or (self.sampler.frames if self.sampler else 1)
        check_clip_size(self.path, full := (count, *(size or 1 for size in sizes)))
        frames = np.broadcast_to(np.uint8(0), full)
        label = IGNORED_LABEL if type(self.label) is int else blank_like(self.label)
        blanks = np.full(count, -1.0), np.full(count, -1), np.zeros(count, bool)
        return Clip(frames, *blanks, self.path, self.video_id, label, self.first, self._extras())

    def _extras(self) -> dict[str, Any]:
        return {} if self.view is None else {VIEW: self.view}

    def __repr__(self) -> str:
        return f"clip {self.number} of {self.path}"


@dataclass(slots=True, eq=False, repr=False)
class DecodedClip:
    """Pictures of one size from a live source, which `decode` only converts."""

    pictures: list[Picture]
    times: list[float]
    indices: list[int]
    path: str
    video_id: int = -1
    first: bool = False
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(picture.height * picture.width * 3 // 2 for picture in self.pictures)

    def clip(self) -> Clip:
        """Return the clip, all but its frames."""
        arrays = np.array(self.times, np.float64), np.array(self.indices), np.ones(len(self.times), bool)
        return Clip(None, *arrays, self.path, self.video_id, None, self.first, dict(self.extras))

    def __repr__(self) -> str:
        return f"frame {self.indices[-1]} of {self.path}"
