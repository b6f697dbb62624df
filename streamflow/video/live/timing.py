"""Decisions about time in a live stream. None of them reads a clock."""

import math
import random

from streamflow.video.sampling import ticks_during

_JUMP_BACK_S, _JUMP_AHEAD_S = 1.0, 10.0  # beyond these, timestamps have started anew
_DRIFT = 0.01
_CLOCK_AHEAD_S, _CLOCK_BEHIND_S = 1.0, 60.0
_FIRST_BACKOFF_S = 0.25


class RisingTimes:
    """Turns timestamps, which may be missing, jump or wrap, into seconds that start at 0 and only rise."""

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s  # assumed where timestamps tell nothing
        self._last_s: float | None = None
        self._offset_s: float | None = None

    def place(self, stamp_s: float | None, skipped: int = 0) -> float:
        """`skipped` frames came before this one, and were not placed."""
        last, skipped_s = self._last_s, skipped * self.interval_s
        placed = skipped_s if last is None else last + self.interval_s + skipped_s
        if stamp_s is not None:
            if last is None or self._offset_s is None:
                self._offset_s = placed - stamp_s
            elif 0 < (gap := stamp_s + self._offset_s - last) <= _JUMP_AHEAD_S * (1 + skipped):
                placed = last + gap
            elif -_JUMP_BACK_S <= gap <= 0:
                placed = last + 1e-3  # a whole interval could keep us ahead of the timestamps for ever
            else:
                self._offset_s = placed - stamp_s
        self._last_s = placed
        return placed


class Thinner:
    """Keeps the frames that are on screen at `fps` ticks a second, as `clips` does. It never repeats one."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self._zero_s: float | None = None
        self._last_s = self._last_gap_s = 0.0
        self._served = 0  # ticks

    def keeps(self, time_s: float, next_s: float | None) -> bool:
        """`next_s` is the time of the next frame. A camera's has not come yet, and is expected at the usual pace."""
        if self._zero_s is None:
            self._zero_s = self._last_s = time_s
        gap_s, self._last_s = time_s - self._last_s, time_s
        interval_s, self._last_gap_s = min(gap_s, self._last_gap_s or gap_s), gap_s  # one pause sets no new pace
        start_s = time_s - self._zero_s
        if next_s is not None:
            return not start_s or ticks_during(start_s, next_s - self._zero_s, self._fps) > 0
        if self._served and ticks_during(0, start_s + interval_s, self._fps) <= self._served:
            return False
        # A frame that comes late serves the tick that it has missed, but ticks in a pause are not made up for.
        self._served = max(self._served + 1, ticks_during(0, start_s, self._fps))
        return True


class Pacer:
    """Plays frames in real time. After a hold-up it catches up, but not in a burst, most of which would be dropped."""

    def __init__(self, fastest: float) -> None:
        self._fastest = fastest  # times real time
        self._began: float | None = None
        self._earliest = -math.inf  # `_began`, were the rest played at the fastest from the last frame on

    def due(self, time_s: float, now: float) -> float:
        """Return when a camera would have taken this frame."""
        if self._began is None:
            self._began = now - time_s
        return self._began + time_s

    def wait_s(self, time_s: float, now: float) -> float:
        return max(0.0, self.due(time_s, now) - now, self._earliest + time_s / self._fastest - now)

    def played(self, time_s: float, now: float) -> None:
        self._earliest = now - time_s / self._fastest

    def after(self, length_s: float) -> "Pacer":
        """Return the pacer of the next play. Its times begin at 0 again, and whatever delay there is stays."""
        following = Pacer(self._fastest)
        if self._began is not None:
            following._began, following._earliest = self._began + length_s, self._earliest + length_s / self._fastest
        return following


class CaptureClock:
    """Estimates when frames were taken, on our own clock: the one that came soonest after its timestamp came at once.

    It works on the timestamps as they are, since those that jump ahead tell of frames that a slow reader has missed.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._offset_s = math.inf
        self._last: float | None = None
        self._last_stamp_s = -math.inf

    def place(self, stamp_s: float | None, now: float, *, awaited: bool) -> float:
        """`awaited` says that the frame did not lie ready in a buffer."""
        following = now if self._last is None else self._last + self._interval_s
        if stamp_s is None:
            self._last = now if awaited else min(now, following)
            return self._last
        if (gap_s := stamp_s - self._last_stamp_s) < -_JUMP_BACK_S:
            self._offset_s = following - stamp_s
        elif awaited:  # or a camera whose clock is slow would seem to fall behind for ever
            self._offset_s += _DRIFT * min(max(gap_s, 0.0), _JUMP_AHEAD_S)
        self._offset_s, self._last_stamp_s = min(self._offset_s, now - stamp_s), stamp_s
        self._last = stamp_s + self._offset_s
        return self._last


def is_plausible(sender_time: float, estimate: float) -> bool:
    """Return whether the sender's clock is set. Both times are of one frame, and the estimate is never too early."""
    return -_CLOCK_AHEAD_S <= estimate - sender_time <= _CLOCK_BEHIND_S


def backoff_s(failures: int, most_s: float) -> float:
    """Return the pause after `failures` in a row. It varies, so that a recorder's cameras don't all knock at once."""
    return min(most_s, _FIRST_BACKOFF_S * 2.0 ** min(failures - 1, 32)) * random.SystemRandom().uniform(0.75, 1)
