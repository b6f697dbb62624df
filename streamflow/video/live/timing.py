"""Decisions about time in a live stream. None of them reads a clock."""

import random

_JUMP_BACK_S, _JUMP_AHEAD_S = 1.0, 10.0  # beyond these, timestamps have started anew
_CATCH_UP_S = 0.5
_FIRST_BACKOFF_S = 0.25


class Timeline:
    """Turns timestamps, which may be missing, jump or wrap, into seconds that start at 0 and only rise."""

    def __init__(self, interval_s: float) -> None:
        self.interval_s = interval_s  # assumed where timestamps tell nothing
        self._last_s: float | None = None
        self._offset_s: float | None = None

    def place(self, stamp_s: float | None) -> float:
        last = self._last_s
        placed = 0.0 if last is None else last + self.interval_s
        if stamp_s is not None:
            if last is None or self._offset_s is None:
                self._offset_s = placed - stamp_s
            elif 0 < (gap := stamp_s + self._offset_s - last) <= _JUMP_AHEAD_S:
                placed = last + gap
            elif -_JUMP_BACK_S <= gap <= 0:
                placed = last + 1e-3  # a whole interval could keep us ahead of the timestamps for ever
            else:
                self._offset_s = placed - stamp_s
        self._last_s = placed
        return placed


class Thinner:
    """Keeps the frame nearest to each of `fps` ticks a second. It never repeats one."""

    def __init__(self, fps: float) -> None:
        self._period_s = 1 / fps
        self._due_s = self._last_s = 0.0

    def keeps(self, time_s: float) -> bool:
        half_gap, self._last_s = (time_s - self._last_s) / 2, time_s
        if time_s + half_gap < self._due_s:
            return False
        self._due_s = max(self._due_s + self._period_s, time_s)  # ticks that a pause missed are not made up for
        return True


class Pacer:
    """Plays a recording in real time. After a long hold-up it goes on from there, and doesn't rush."""

    def __init__(self) -> None:
        self._began: float | None = None

    def wait_s(self, time_s: float, now: float) -> float:
        if self._began is None or now - self._began - time_s > _CATCH_UP_S:
            self._began = now - time_s
        return max(0.0, self._began + time_s - now)


def backoff_s(failures: int, most_s: float) -> float:
    """Return the pause after `failures` in a row. It varies, so that a recorder's cameras don't all knock at once."""
    return min(most_s, _FIRST_BACKOFF_S * 2.0 ** min(failures - 1, 32)) * random.SystemRandom().uniform(0.75, 1)
