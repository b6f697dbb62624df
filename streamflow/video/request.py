"""What a source hands to `decode`: a small request for a clip, or pictures that are decoded already."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError, VideoError, check_count, check_positive
from streamflow.items import Clip, is_array
from streamflow.video.index.model import VideoIndex
from streamflow.video.io.inputs import VideoInput, describe, is_video
from streamflow.video.pixels.picture import Picture
from streamflow.video.sampling import MissingFrame, Numbers, Sampler, Span, Times, time_slack

VIEW = "view"  # the key in `extras` for which of several crops a clip is
CAMERAS = "cameras"  # the key in a row

_VIDEO_KEYS = ("bytes", "video", "path")  # of a dict that stands for a video; the first that it has counts
_SEGMENT_KEYS = ("start", "end", "start_frame", "end_frame")


class VideoSegment(NamedTuple):
    """A part of a video, by time or by frame. Ends are exclusive, and negative seconds count from the end."""

    start_s: float | None = None
    end_s: float | None = None
    start_frame: int | None = None
    end_frame: int | None = None
    skip_frames: int = 0

    def span(self, index: VideoIndex, name: str) -> Span:
        """Return the frames that start within it, and one that stays on screen well into it."""
        times, pace = index.times, index.pace
        count = len(times)
        first, end = self.start_frame or 0, count if self.end_frame is None else min(count, self.end_frame)

        def edge(number: int) -> float:
            return times.item(number) if number < count else index.duration

        start_s = held_s = 0.0
        end_s = after_s = edge(end)
        if self.end_s is not None:
            end_s = min(index.duration, self.end_s + index.duration * (self.end_s < 0))
            after_s = edge(end := int(times.searchsorted(end_s - time_slack(times))))
        if self.start_s:
            start_s = self.start_s + index.duration * (self.start_s < 0)
            first = int(times.searchsorted(start_s - time_slack(times)))
            if first and (first >= end or edge(first) - start_s > pace.wait_s):
                first, held_s = first - 1, start_s - edge(first - 1)
        if self.skip_frames:
            first, held_s = first + self.skip_frames, 0.0
        if first >= end or (held_s and start_s >= end_s - time_slack(times)):
            bounds = ", ".join(f"{key}={value:g}" for key, value in self._asdict().items() if value)
            raise VideoError(name, f"no frame lies within {bounds}: it has {count} frames in {index.duration:.2f} s.")
        if pace.steady and after_s - end_s <= pace.wait_s:
            end_s = after_s
        return Span(times, first, end, min(end_s, after_s), held_s, pace)

    def origin_s(self, span: Span) -> float:
        """Return the time from which a row's `times` count."""
        return max(0.0, self.start_s or 0.0) or span.start_s

    def shifted(self, by_s: float) -> "VideoSegment":
        """Return this segment of a recording that starts `by_s` into its file."""
        if not by_s:
            return self
        if self.start_frame or self.end_frame is not None:
            raise UsageError("a camera's start is in seconds, so its row's start and end must be too")
        end_s = None if self.end_s is None else self.end_s + by_s
        return self._replace(start_s=(self.start_s or 0) + by_s, end_s=end_s)

    def for_first_camera(self, meta: Mapping[str, Any] | None) -> "VideoSegment":
        """Return where a row's segment lies in the file of its first camera, if it has cameras."""
        cameras = cameras_of(meta)
        return self.shifted(cameras[0].start_s) if cameras else self


class CameraFile(NamedTuple):
    """One of a sample's cameras. Its recording starts `start_s` into `video`. None leaves a choice to `decode`."""

    name: str
    video: VideoInput
    start_s: float = 0.0
    color: str | None = None
    stream: int | None = None


def cameras_of(meta: Mapping[str, Any] | None) -> list[CameraFile]:
    if meta is None or CAMERAS not in meta or not isinstance(cameras := meta[CAMERAS], Mapping):
        return []
    # A table gives every row the cameras of all rows, with None for those that it lacks.
    return [_camera(name, camera) for name, camera in cameras.items() if camera is not None]


def _camera(name: str, camera: Any) -> CameraFile:
    given = {key: value for key, value in camera.items() if value is not None} if isinstance(camera, Mapping) else {}
    video, start = _video_in(camera), given.get("start", 0)
    try:
        if video is None or given.keys() - {*_VIDEO_KEYS, "start", "color", "stream"}:
            raise UsageError("it must be a path, or a dict with path and any of start, color and stream")
        stream = check_count("stream", given["stream"], least=0) if "stream" in given else None
        return CameraFile(name, video, check_positive("start", start) if start else 0.0, given.get("color"), stream)
    except UsageError as error:
        raise UsageError(f"camera {name!r}: {error}") from None


def _video_in(item: Any) -> Any:
    """Return the video that `item` is, or that it holds as a dict, or None."""
    if isinstance(item, Mapping):
        return next((video for key in _VIDEO_KEYS if (video := _video_in(item.get(key))) is not None), None)
    return item if is_video(item) else bytes_in(item)


def bytes_in(array: Any) -> bytes | None:
    """Return the content of a flat array or tensor of bytes, or None for anything else."""
    if not is_array(array) or array.ndim != 1 or not str(array.dtype).endswith("uint8"):
        return None
    return (array if isinstance(array, np.ndarray) else array.cpu().numpy()).tobytes()


def request_for(item: Any, sampler: Sampler | None = None) -> "ClipRequest | None":
    """Return the request for a video, or for a dict that is a dataset's row, or None if `item` is neither."""
    video = _video_in(item)
    if not isinstance(item, Mapping):
        return None if video is None else ClipRequest(video, sampler)
    if cameras := cameras_of(item):
        video = cameras[0].video
    if video is None:
        raise UsageError(f'a dict needs a video under "path", "video", "bytes" or "cameras", but has {list(item)[:10]}')
    bounds = [item.get(key) for key in _SEGMENT_KEYS]
    for at, (key, bound) in enumerate(zip(_SEGMENT_KEYS, bounds, strict=True)):
        if bound is not None and bound != 0:
            bounds[at] = check_count(key, bound) if key.endswith("frame") else check_positive(key, bound)
    taken = {*_SEGMENT_KEYS, "label", *(key for key in _VIDEO_KEYS if _video_in(item.get(key)) is not None)}
    if isinstance(item.get("path"), str) and video is not item["path"]:
        taken.remove("path")  # beside bytes it is their name
    meta = {key: value for key, value in item.items() if key not in taken}
    return ClipRequest(video, sampler, VideoSegment(*bounds), label=item.get("label"), meta=meta)  # type: ignore[arg-type]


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
    meta: Mapping[str, Any] | None = None  # the rest of its row
    ends_video: bool = True

    @property
    def path(self) -> str:
        video = self.video
        return video if type(video) is str and ":" not in video else describe(video)

    @property
    def nbytes(self) -> int:
        return len(self.video) if isinstance(self.video, bytes) else 0

    def resolve(self, index: VideoIndex, seed: str) -> tuple[Numbers, int]:
        """Return the frame for each row, -1 for a blank one, and how many rows come before the padding."""
        sampler, span = self.sampler, self.segment.span(index, self.path)
        if sampler is None:
            return np.arange(span.first, span.end), span.end - span.first
        if sampler.mode in ("given", "function"):
            try:
                numbers = sampler.chosen(span, self.meta or {}, seed, self.segment.origin_s(span))
            except MissingFrame as error:
                raise VideoError(self.path, str(error)) from None
            return numbers, len(numbers)
        if self.place is None:
            numbers = sampler.by_rule(span, index.keyframes, self.number, seed)
        elif not (length := sampler.length(span)):
            raise VideoError(self.path, f"at fps={sampler.fps:g}, its {span.seconds:,.0f} s give too many frames.")
        elif length >= self.place.length > 0:  # it may still be being written
            numbers = sampler.in_order(span, self.place.start, self.place.stop)
        else:
            raise VideoError(self.path, "the file has changed, or could not be read, since this epoch was planned.")
        if len(numbers) == (count := sampler.rows(span)):
            return numbers, count
        if sampler.when_short == "error" and (self.place is None or self.number == 0):
            raise VideoError(self.path, f"it is too short: it gives {len(numbers)} of a clip's {count} frames.")
        return sampler.fill(numbers, count), len(numbers)

    def moments(self, index: VideoIndex, numbers: Numbers, seed: str) -> Times:
        """Return the time that each of a clip's real frames stands for: its own, unless it was on screen for long."""
        sampler, span, times = self.sampler, self.segment.span(index, self.path), index.times[numbers]
        if sampler and sampler.fps and (span.held_s or not span.pace.steady):
            ticks = sampler.moments(span, index.keyframes, self.number, seed, self.place and self.place.start)
            return ticks[: len(numbers)]
        return np.where(numbers == span.first, span.start_s, times)

    def sound_span(self, index: VideoIndex, numbers: Numbers, seed: str) -> tuple[float, float, float]:
        """Return when the sound of a clip with these real frames starts, how long it is, and when its segment ends."""
        sampler, edges, first = self.sampler, index.times, int(numbers.min())
        start_s, end_s = float(self.moments(index, numbers, seed).min()), self.segment.span(index, self.path).end_s
        steady = sampler is not None and sampler.mode in ("sequential", "random", "keyframe", "spaced")
        if sampler and steady and sampler.fps:
            return start_s, sampler.frames / sampler.fps, end_s
        after = first + sampler.frames * sampler.stride if sampler and steady else int(numbers.max()) + 1
        true_s = (edges[after] if after < len(index) else index.duration + (after - len(index)) / index.rate) - start_s
        if not index.pace.steady:  # the last frame may stay long past the segment
            true_s = min(true_s, end_s - start_s)
        usual_s = (after - first) / index.rate  # which rounded timestamps must not make differ from clip to clip
        return start_s, usual_s if abs(true_s - usual_s) < 0.002 else float(true_s), end_s

    def clip(self, index: VideoIndex, numbers: Numbers, real: int, seed: str) -> Clip:
        """Return the clip, all but its frames."""
        times = index.times[numbers]
        if real == len(numbers):
            valid = _all_valid(real).copy()
        else:
            times[numbers < 0], valid = -1, np.arange(len(numbers)) < real
        meta = self.meta.copy() if type(self.meta) is dict else self.meta
        extras = {} if self.view is None else {VIEW: self.view}
        return Clip(
            *(None, times, numbers, valid, self.path, self.video_id, self.label, self.first, extras),
            meta=meta,
            last=self.ends_video,
            _draws=seed,
        )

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

    def clip(self, seed: str) -> Clip:
        """Return the clip, all but its frames."""
        arrays = np.array(self.times, np.float64), np.array(self.indices), np.ones(len(self.times), bool)
        return Clip(None, *arrays, self.path, self.video_id, None, self.first, dict(self.extras), _draws=seed)

    def __repr__(self) -> str:
        return f"frame {self.indices[-1]} of {self.path}"
