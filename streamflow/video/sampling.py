"""Which frames make a clip. Pure functions of a video's times."""

import math
import random
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.float64]
Numbers = NDArray[np.intp]
Mode = Literal["sequential", "random", "keyframe", "uniform", "spaced"]
WhenShort = Literal["pad", "repeat", "loop", "error"]

_ROUNDING_S = 1.001e-3  # MKV and FLV round times to a millisecond


def time_slack(times: Times) -> float:
    """Return how late a frame may be stamped and still count as on time."""
    return min(_ROUNDING_S, float(times[-1] - times[0]) / len(times) / 8) or 1e-6


def frames_at_rate(times: Times, *, start_s: float, count: int, fps: float) -> Numbers:
    """Return the frame on screen at each of `count` ticks, `1 / fps` seconds apart."""
    return times.searchsorted(start_s + np.arange(count) / fps + time_slack(times), "right") - 1


class Span(NamedTuple):
    """Frames `first` up to `end` of a video with these `times`. The last is on screen until `end_s`."""

    times: Times
    first: int
    end: int
    end_s: float


@dataclass(frozen=True)
class Sampler:
    """The shape of a clip in time. A position is a frame of the span, or with `fps` a tick."""

    frames: int
    mode: Mode = "sequential"
    stride: int = 1
    fps: float | None = None
    clips_per_video: int = 1
    when_short: WhenShort = "pad"

    @property
    def reach(self) -> int:
        """The positions from a clip's first frame to its last."""
        return (self.frames - 1) * self.stride + 1

    def length(self, span: Span) -> int:
        """Return the number of positions in `span`."""
        if self.fps is None:
            return span.end - span.first
        return max(1, math.ceil((span.end_s - span.times[span.first] - time_slack(span.times)) * self.fps))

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
        return frames_at_rate(span.times, start_s=span.times[span.first] + start / self.fps, count=count, fps=self.fps)

    def first_frames(self, span: Span, starts: Numbers) -> Numbers:
        """Return the first frame of the clips at each of these positions."""
        if self.fps is None:
            return np.asarray(span.first + starts)
        return span.times.searchsorted(span.times[span.first] + starts / self.fps + time_slack(span.times), "right") - 1

    def by_rule(self, span: Span, keyframes: NDArray[np.int64], number: int, seed: str) -> Numbers:
        """Return the frames of clip `number`: fewer than `frames` if the span is too short."""
        if self.mode == "uniform":
            length = span.end - span.first
            if length < self.frames:
                return span.first + np.arange(length)
            shares = (np.arange(self.frames) + (number + 0.5) / self.clips_per_video) / self.frames
            return span.first + (shares * length).astype(np.intp)
        rest = span._replace(first=self._start(span, keyframes, number, seed))
        return self.in_order(rest, 0, self.length(rest))

    def fill(self, numbers: Numbers) -> Numbers:
        """Return `numbers` made up to a whole clip, with -1 for a blank frame."""
        if self.when_short == "loop":
            return np.resize(numbers, self.frames)
        filler = numbers[-1] if self.when_short == "repeat" else -1
        return np.concatenate([numbers, np.full(self.frames - len(numbers), filler)])

    def _start(self, span: Span, keyframes: NDArray[np.int64], number: int, seed: str) -> int:
        if self.fps is None:
            latest = span.end - self.reach
        else:
            latest_s = span.end_s - (self.frames - 1) / self.fps - time_slack(span.times)
            latest = min(span.end, int(span.times.searchsorted(latest_s))) - 1
        if latest <= span.first:
            return span.first
        if self.mode == "spaced":
            share = number / (self.clips_per_video - 1) if self.clips_per_video > 1 else 0.5
            return span.first + int(share * (latest - span.first))
        draw = random.Random(seed).random()  # the one draw that Python keeps the same in every version
        if self.mode == "random":
            return span.first + int(draw * (latest - span.first + 1))
        starts = keyframes[keyframes.searchsorted(span.first) : keyframes.searchsorted(latest, "right")]
        return int(starts[int(draw * len(starts))]) if len(starts) else span.first
