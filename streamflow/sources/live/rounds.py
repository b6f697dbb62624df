"""When a source that drops frames sends its next round: a frame, or the frames of a batch. Nothing here reads a clock.

A frame may wait in its mailbox, where a newer one replaces it, but in no queue. So a round is timed to reach the
slowest step, which may be the consumer, just as that falls free. Steps that share the GIL, the cores or a GPU slow each
other down, which no such plan shows. So rounds start one at a time, and more overlap while that makes none much slower.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from streamflow.engine.runtime.steps import StepLoad

_LEAST_ROUNDS, _LEAST_S = 3, 0.2  # to judge by
_LEAST_GAIN = 0.1  # the share of a round's time that overlapping must save
_QUICK_S = 0.002  # for which a round is not worth timing
_SLOWER, _NOISE_S = 1.4, 0.005  # than alone
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0  # before more overlap is tried again
_LATE_S = 0.05


@dataclass
class _Round:
    opened: float
    closed: float | None = None  # it has all its frames
    reached: float | None = None  # the consumer
    consumer_s: float = 0.0
    stale: bool = False  # it was under way while the consumer stayed away for longer than usual


class _Timetable(NamedTuple):
    consumer_s: float = 0.0  # for each round
    interval_s: float = 0.0  # between rounds, at the slowest step
    lead_s: float = 0.0  # from opening a round to the consumer
    most_ahead: int = 0  # rounds on their way to the consumer
    steps: tuple[tuple[float, float], ...] = ()  # of each: the rounds that it works on at once, and their interval


class Rounds:
    def __init__(self, read_loads: Callable[[], list[StepLoad]]) -> None:
        self.lanes = 1
        self.consumer_waits = False
        self.limit = 1  # of the rounds under way, with the one that the consumer works on
        self._read_loads = read_loads
        self._under_way: deque[_Round] = deque()
        self._timetable = _Timetable()
        self._left = self._reached = -math.inf  # when the consumer last took an item, and the first of a round
        self._to_skip = 1  # the first round warms the stages up
        self._finished: list[_Round] = []  # since the last judgement
        self._loads: list[StepLoad] = []  # at that time
        self._judged = 0.0
        self._peak = 0
        self._alone_s: deque[float] = deque(maxlen=16)
        self._too_many = 0
        self._pause_s, self._paused_until = _FIRST_PAUSE_S, -math.inf

    def opens_at(self, now: float) -> float | None:
        """Return when the next round may open, or None if that is up to the consumer."""
        under_way, table = self._under_way, self._timetable
        if not under_way:
            return now if self.consumer_waits else None
        ahead = len(under_way) - (under_way[0].reached is not None)
        if len(under_way) >= self.limit or ahead >= table.most_ahead:
            return None
        if not self.consumer_waits and (table.consumer_s < _LEAST_GAIN * table.interval_s or self._is_late(now)):
            return None
        spacing_s = max([table.consumer_s, *(interval_s for room, interval_s in table.steps if ahead + 1 > room)])
        in_time = self._reached + (ahead + 1) * table.interval_s - table.lead_s
        return max(in_time, under_way[-1].opened + 0.95 * spacing_s)

    def open(self, now: float) -> None:
        self._under_way.append(_Round(now))
        self._peak = max(self._peak, len(self._under_way))

    def close(self, now: float) -> None:
        self._under_way[-1].closed = now

    @property
    def stale(self) -> bool:
        """Whether the round that reaches the consumer now has grown old on its way."""
        return bool(self._under_way) and self._under_way[0].stale

    def ask(self, now: float) -> None:
        """The consumer is back for its next item."""
        self.consumer_waits = True
        if self._under_way:
            if self._is_late(now):
                for each in self._under_way:
                    each.stale |= each.reached is None
            self._under_way[0].consumer_s += now - self._left

    def take(self, now: float) -> None:
        """The consumer leaves with an item."""
        self.consumer_waits, self._left = False, now
        if self._under_way and self._under_way[0].reached is None:
            self._under_way[0].reached = self._reached = now

    def finish(self, now: float) -> None:
        """The consumer has come to the end of the oldest round."""
        done = self._under_way.popleft()
        if done.reached is None:
            done.reached = self._reached = now
        if self._to_skip:
            self._to_skip -= 1
            self._begin_measuring(now)
            return
        self._finished.append(done)
        if len(self._finished) >= max(_LEAST_ROUNDS, 2 * self._peak) and now - self._judged >= _LEAST_S:
            self._choose_limit(now)
            self._timetable = self._plan()
            self._begin_measuring(now)

    def _is_late(self, now: float) -> bool:
        table = self._timetable
        away_s = self._under_way[0].consumer_s + now - self._left
        return away_s > table.consumer_s + max(_LATE_S, table.lead_s / 2)

    def _begin_measuring(self, now: float) -> None:
        self._finished, self._loads, self._judged, self._peak = [], self._read_loads(), now, len(self._under_way)

    def _choose_limit(self, now: float) -> None:
        times = [
            max(0.0, each.reached - each.closed)
            for each in self._finished
            if each.reached is not None and each.closed is not None and not each.stale
        ]
        if self._peak <= 1:
            self._alone_s.extend(times)
        if not times or not self._alone_s:
            return
        if self._peak > 1 and statistics.fmean(times) > _SLOWER * statistics.fmean(self._alone_s) + _NOISE_S:
            self._too_many, self.limit, self._to_skip = self._peak, self._peak // 2, len(self._under_way)
            self._paused_until, self._pause_s = now + self._pause_s, min(2 * self._pause_s, _LONGEST_PAUSE_S)
            if self.limit == 1:
                self._alone_s.clear()  # it may be the work that has grown
            return
        if self._peak >= self._too_many:
            self._pause_s = _FIRST_PAUSE_S
        if self._peak >= self.limit and now >= self._paused_until:
            self.limit *= 2

    def _plan(self) -> _Timetable:
        rounds, steps, through_s = self._finished, [], 0.0
        for load, before in zip(self._read_loads(), self._loads, strict=True):
            passed = load.rounds - before.rounds or len(rounds)  # the event loop doesn't count them
            work_s, jobs = (load.busy_s - before.busy_s) / passed, max(1, round((load.jobs - before.jobs) / passed))
            workers = min(load.workers, self.lanes) if load.by_lane else load.workers
            through_s += work_s / jobs * math.ceil(jobs / workers)
            steps.append((workers / jobs, work_s / workers))
        # A high estimate, since a round that is late costs less than one that is early. One long pause doesn't count.
        consumer_s = sorted(each.consumer_s for each in rounds)[int(0.8 * (len(rounds) - 1))]
        filling_s = statistics.median((each.closed or each.opened) - each.opened for each in rounds)
        if through_s + filling_s < _QUICK_S:
            return _Timetable(consumer_s)
        interval_s = max([1e-4, consumer_s, *(each for _, each in steps)])
        lead_s = filling_s + min(through_s, statistics.fmean(self._alone_s or [through_s]))
        most_ahead = math.ceil((filling_s + through_s) / interval_s - _LEAST_GAIN)
        return _Timetable(consumer_s, interval_s, lead_s, most_ahead, tuple(steps))
