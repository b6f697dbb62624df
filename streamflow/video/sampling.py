"""Which frames make a clip. Pure functions of a video's times."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError
from streamflow.items import generator_for

Times = NDArray[np.float64]
Numbers = NDArray[np.intp]
Mode = Literal["sequential", "random", "keyframe", "uniform", "spaced", "segments", "given"]
Chooser = Callable[[Times, dict[str, Any], np.random.Generator], Any]
WhenShort = Literal["pad", "repeat", "loop", "error"]

MAX_FPS = 100_000
MAX_TICKS = 2**22  # of `fps` in one video, unless it has as many frames: each may become a clip

_ROUNDING_S = 1.001e-3  # MKV and FLV round times to a millisecond
_SHORTEST_STILL_S = 0.11
_LONGEST_STEP_S = 1.0  # a frame that stays longer is a still, however evenly they come
_MOST_DRIFT = 0.02  # of the duration


class MissingFrame(LookupError):
    """A time or a number that names no frame. Whoever knows the file reports it."""


class FramePace(NamedTuple):
    """How a video's frames follow each other."""

    steady: bool = True  # so evenly that counting frames and counting seconds come to about the same
    wait_s: float = math.inf  # a frame that is this near stands for a moment. Before that, the one on screen does


def pace_of(times: Times, duration: float) -> FramePace:
    """A phone's video, which drifts a little and drops a frame now and then, counts as steady."""
    mean_s, steps = duration / len(times), np.diff(times, append=duration)
    drift_s = np.abs(times - mean_s * np.arange(len(times))).max()
    if steps.max() <= max(1.5 * mean_s, _SHORTEST_STILL_S) and drift_s <= max(mean_s, _MOST_DRIFT * duration):
        return FramePace(True, min(max(1.5 * mean_s, float(steps.max())), _LONGEST_STEP_S))
    return FramePace(False, min(1.5 * float(np.median(steps)), _SHORTEST_STILL_S))


def time_slack(times: Times) -> float:
    """Return how late a frame may be stamped and still count as on time."""
    return min(_ROUNDING_S, float(times[-1] - times[0]) / len(times) / 8) or 1e-6


def frames_at_rate(times: Times, *, start_s: float, count: int, fps: float) -> Numbers:
    """Return the frame on screen at each of `count` ticks, `1 / fps` seconds apart."""
    return times.searchsorted(start_s + np.arange(count) / fps + time_slack(times), "right") - 1


def ticks_during(start_s: float, end_s: float, fps: float) -> int:
    """Return how often `frames_at_rate`, from 0 on, picks a frame that is on screen from `start_s` to `end_s`."""
    slack = min(_ROUNDING_S, (end_s - start_s) / 8)
    return max(0, math.ceil((end_s - slack) * fps)) - max(0, math.ceil((start_s - slack) * fps))


def nearest_frames(
    times: Times, seconds: Times, *, end_s: float, tolerance_s: float | None, wait_s: float = math.inf
) -> Numbers:
    """Return the frame nearest to each of `seconds`. Raise `MissingFrame` for one that has none near enough.

    With no tolerance, any time will do from half a frame before the first to `end_s`, and a frame that comes more
    than `wait_s` later gives way to the one on screen.
    """
    later = times.searchsorted(seconds).clip(0, len(times) - 1)
    earlier = (later - 1).clip(0)
    waits = times[later] - seconds
    numbers = np.where((seconds - times[earlier] <= waits) | ((waits > wait_s) & (tolerance_s is None)), earlier, later)
    gaps = np.abs(times[numbers] - seconds)
    if tolerance_s is None:
        wrong = (seconds < times[0] - (end_s - times[0]) / len(times) / 2) | (seconds > end_s + _ROUNDING_S)
    else:
        wrong = gaps > tolerance_s + 1e-9
    if wrong.any():
        at = int(wrong.argmax())
        near = f"the nearest is {gaps[at]:.4g} s away, which is past tolerance_s={tolerance_s}"
        far = f"the frames run from {times[0]:.4f} s to {end_s:.4f} s"
        raise MissingFrame(f"there is no frame at {seconds[at]:.4f} s: {far if tolerance_s is None else near}.")
    return numbers


def checked_numbers(values: Any, what: str, *, whole: bool) -> NDArray[Any]:
    """Return a user's list of times, or of `whole` frame numbers, as an array."""
    try:
        numbers = np.atleast_1d(np.asarray(list(values) if isinstance(values, range | map) else values))
    except (TypeError, ValueError):
        numbers = np.empty(0)
    sound = numbers.ndim == 1 and len(numbers) and numbers.dtype.kind in "iuf" and np.isfinite(numbers).all()
    if not sound or (whole and (numbers != np.rint(numbers)).any()):
        kind = "whole numbers" if whole else "seconds"
        raise UsageError(f"{what} must be a list of one or more {kind}, not {repr(values)[:80]}")
    if whole and numbers.dtype.kind == "f":
        numbers = numbers.clip(-(2**62), 2**62)
    return numbers.astype(np.intp if whole else np.float64)


def given_times(meta: Mapping[str, Any]) -> Times | None:
    """Return a row's times, or None if it has frame numbers in their place."""
    times, indices = (
        None if isinstance(cell, str) and not cell else cell for cell in map(meta.get, ("times", "indices"))
    )
    if (times is None) == (indices is None):
        found = "both" if times is not None else f"only {list(meta)[:10]}"
        raise UsageError(f'sampling="given" needs "times" or "indices" in each row, but this one has {found}')
    return None if times is None else checked_numbers(times, "a row's times", whole=False)


class Span(NamedTuple):
    """Frames `first` up to `end` of a video with these `times`. It ends at `end_s`, with the last on screen."""

    times: Times
    first: int
    end: int
    end_s: float
    held_s: float = 0.0  # how long the first frame has been on screen when the span starts
    pace: FramePace = FramePace()

    @property
    def start_s(self) -> float:
        return self.times.item(self.first) + self.held_s

    @property
    def seconds(self) -> float:
        """The time in which a tick may fall."""
        return self.end_s - self.start_s - time_slack(self.times)

    def from_frame(self, number: int) -> "Span":
        return self if number == self.first else Span(self.times, number, self.end, self.end_s, 0.0, self.pace)

    def from_time(self, start_s: float) -> "Span":
        first = min(int(self.times.searchsorted(start_s + time_slack(self.times), "right")), self.end) - 1
        return self._replace(first=first, held_s=start_s - self.times.item(first))


@dataclass(frozen=True)
class Sampler:
    """The shape of a clip in time. A position is a frame of the span, or with `fps` a tick."""

    frames: int  # the most, with `least_frames`. Nothing, where a row or a function chooses them
    mode: Mode | Literal["function"] = "sequential"
    stride: int = 1
    fps: float | None = None
    clips_per_video: int = 1
    when_short: WhenShort = "repeat"
    least_frames: int | None = None
    tolerance_s: float | None = None
    choose: Chooser | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not 1 / MAX_FPS <= self.fps <= MAX_FPS:
            raise UsageError(f"fps must be from {1 / MAX_FPS:g} to {MAX_FPS:,}, not {self.fps:g}")
        for name in ("stride", "clips_per_video"):
            if getattr(self, name) > MAX_TICKS:
                raise UsageError(f"{name} must be at most {MAX_TICKS:,}, not {getattr(self, name):,}")
        if self.frames >= 2**40:  # below that, the limits of a clip name the file
            raise UsageError(f"no clip can hold {self.frames:,} frames")

    @property
    def count(self) -> int | None:
        """The frames of every clip, or None if that differs."""
        return None if self.least_frames or self.mode in ("given", "function") else self.frames

    def identity(self) -> dict[str, Any]:
        """Return what a saved state must agree with. A function's name may change, so that is left out."""
        return {
            key: value for key, value in vars(self).items() if key != "choose" and (key == "fps" or value is not None)
        }

    @property
    def reach(self) -> int:
        """The positions from a clip's first frame to its last."""
        return (self.frames - 1) * self.stride + 1

    def length(self, span: Span) -> int:
        """Return the number of positions in `span`, or 0 if they are too many to read in order."""
        if self.fps is None:
            return span.end - span.first
        ticks = self._ticks(span)
        return ticks if ticks <= max(MAX_TICKS, span.end - span.first) else 0

    def _ticks(self, span: Span) -> int:
        return span.end - span.first if self.fps is None else max(1, math.ceil(span.seconds * self.fps))

    def count_in_order(self, length: int, *, step: int, keep_tail: bool) -> int:
        """Return how many clips `step` apart cover `length` positions. A video that is too short gives one."""
        beyond_first = max(0, length - self.reach)
        if not keep_tail:
            return beyond_first // step + 1
        return min(-(-beyond_first // step) + 1, -(-length // step))

    def in_order(self, span: Span, start: int, stop: int) -> Numbers:
        """Return the frames of the clip at position `start`, or those of them that lie before `stop`."""
        count = min(self.frames, -(-(stop - start) // self.stride))
        if self.fps is None:
            return np.arange(span.first + start, span.first + start + self.stride * count, self.stride)
        return frames_at_rate(span.times, start_s=span.start_s + start / self.fps, count=count, fps=self.fps)

    def first_frames(self, span: Span, starts: Numbers) -> Numbers:
        """Return the first frame of the clips at each of these positions."""
        if self.fps is None:
            return np.asarray(span.first + starts)
        ticks_s = span.start_s + starts / self.fps + time_slack(span.times)
        return np.asarray(span.times.searchsorted(ticks_s, "right") - 1)

    def by_rule(self, span: Span, keyframes: NDArray[np.int64], number: int, seed: str) -> Numbers:
        """Return the frames of clip `number`: fewer than `frames` if the span is too short."""
        if self.mode == "uniform" and self._follows_time(span):
            return np.asarray(span.times.searchsorted(self._spread(span, number), "right") - 1)
        if self.mode in ("uniform", "segments"):
            length, count = span.end - span.first, self.rows(span)
            if length < count:
                return span.first + np.arange(length)
            if self.mode == "segments":
                chance, edges = random.Random(seed), np.arange(count + 1) * length // count
                draws = np.array([chance.random() for _ in range(count)])
                return np.asarray(span.first + edges[:-1] + (draws * np.diff(edges)).astype(np.intp))
            shares = (np.arange(count) + (number + 0.5) / self.clips_per_video) / count
            return span.first + (shares * length).astype(np.intp)
        rest = self._from_start(span, keyframes, number, seed)
        return self.in_order(rest, 0, self._ticks(rest))

    def moments(self, span: Span, keyframes: NDArray[np.int64], number: int, seed: str, place: int | None) -> Times:
        """Return the times that the frames of a clip at a rate stand for. `place` is its position, if read in order."""
        assert self.fps is not None
        if self.mode == "uniform":
            return self._spread(span, number)
        start_s = (span if place is not None else self._from_start(span, keyframes, number, seed)).start_s
        return start_s + ((place or 0) + np.arange(self.frames)) / self.fps

    def _follows_time(self, span: Span) -> bool:
        """Return whether choosing among frames would favour the moments at which they come fastest."""
        return self.fps is not None and not span.pace.steady

    def _spread(self, span: Span, number: int) -> Times:
        count = self.rows(span)
        return span.start_s + (np.arange(count) + (number + 0.5) / self.clips_per_video) / count * span.seconds

    def rows(self, span: Span) -> int:
        """Return the frames that a clip of `span` has, padding included."""
        if self.least_frames is None:
            return self.frames
        length = span.end - span.first
        at_rate = length if self.fps is None else round((span.end_s - span.start_s) * self.fps)
        return max(self.least_frames, min(at_rate, self.frames, at_rate if self._follows_time(span) else length))

    def chosen(self, span: Span, meta: Mapping[str, Any], seed: str, start_s: float) -> Numbers:
        """Return the frames that a row, or the user's function, names. Raise `MissingFrame` if one isn't there.

        A row's times count from `start_s`, and frame numbers from the span's first.
        """
        times = span.times[span.first : span.end]
        if self.choose is not None:
            chosen = self.choose(times, dict(meta), generator_for(f"{seed}/frames"))
            numbers = checked_numbers(chosen, "what the sampling function returns", whole=True)
        elif (seconds := given_times(meta)) is not None:
            first = max(0, span.first - int(start_s < times[0] - time_slack(span.times)))  # on screen at the start
            limits = {"end_s": span.end_s, "wait_s": span.pace.wait_s}
            times = span.times[first : span.end]
            return first + nearest_frames(times, start_s + seconds, tolerance_s=self.tolerance_s, **limits)
        else:
            numbers = checked_numbers(meta["indices"], "a row's indices", whole=True)
        if (wrong := (numbers < -len(times)) | (numbers >= len(times))).any():
            part = "it has" if len(times) == len(span.times) else "its segment has"
            raise MissingFrame(f"there is no frame {numbers[wrong][0]}: {part} {len(times)} frames.")
        return np.asarray(span.first + numbers % len(times))

    def fill(self, numbers: Numbers, count: int | None = None) -> Numbers:
        """Return `numbers` made up to a whole clip, with -1 for a blank frame."""
        count = count or self.frames
        if self.when_short == "loop":
            return np.resize(numbers, count)
        filler = numbers[-1] if self.when_short == "repeat" else -1
        return np.concatenate([numbers, np.full(count - len(numbers), filler)])

    def _from_start(self, span: Span, keyframes: NDArray[np.int64], number: int, seed: str) -> Span:
        """Return what is left of `span` where clip `number` starts."""
        if self.fps is None:
            latest = span.end - self.reach
        else:
            latest_s = span.end_s - (self.frames - 1) / self.fps - time_slack(span.times)
            latest = min(span.end, int(span.times.searchsorted(latest_s))) - 1
        if self.mode == "spaced":
            share = number / (self.clips_per_video - 1) if self.clips_per_video > 1 else 0.5
        else:
            share = random.Random(seed).random()  # the one draw that Python keeps the same in every version
        if self.fps and self.mode != "keyframe" and self._follows_time(span):
            spare_s = span.end_s - span.start_s - self.frames / self.fps
            return span.from_time(span.start_s + share * max(0.0, spare_s))
        if latest <= span.first:
            return span
        if self.mode != "keyframe":
            return span.from_frame(span.first + int(share * (latest - span.first + (self.mode == "random"))))
        starts = keyframes[keyframes.searchsorted(span.first) : keyframes.searchsorted(latest, "right")]
        return span.from_frame(int(starts[int(share * len(starts))])) if len(starts) else span
