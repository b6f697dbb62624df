"""What the live page is told: the last minutes of one or several processes, and a way to wait for the next second."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from streamflow.monitor.view import Json, compare_ranks

FORMAT_VERSION = 1
TICK_S = 1.0
_KEPT_TICKS = 300

_log = logging.getLogger("streamflow")


class Point(NamedTuple):
    tick: int  # in which the board first had it
    at: float  # by `time.monotonic`
    values: Json


class Timeline:
    """One process. Its `state` is live, silent, finished, failed, gone, or absent if it has never answered."""

    def __init__(self, name: str, state: str = "absent") -> None:
        self.summary: Json = {"name": name, "pipelines": []}
        self.state = state
        self.problem = ""
        self.seen_at = time.monotonic()
        self.points: deque[Point] = deque(maxlen=_KEPT_TICKS)
        self.news: deque[tuple[float, Json]] = deque(maxlen=_KEPT_TICKS)  # points that the next tick will number

    def want(self) -> None:
        """Note that somebody is looking."""

    def close(self) -> None:
        """Stop following the process."""


class Board:
    """`read` gives this process's summary and the values to chart. `others` keep themselves up to date."""

    def __init__(
        self, read: Callable[[], tuple[Json, Json]] | None, others: Callable[[], Sequence[Timeline]] = tuple
    ) -> None:
        self._read = read
        self._own = [Timeline("", "live")] if read else []
        self._find_others = others
        self._others: Sequence[Timeline] = ()
        self._run = secrets.token_hex(4)  # tells a process from its successor on the same port
        self._tick = 0
        self._ticked_at = -TICK_S
        self._ticked = threading.Condition()
        self._ended = False

    def tick(self, *, force: bool = False) -> None:
        """Take a reading, if one is due."""
        with self._ticked:
            now = time.monotonic()
            if self._ended or (now - self._ticked_at < TICK_S and not force):
                return
            self._ticked_at = now if force else now - (now - self._ticked_at) % TICK_S
            self._tick += 1
            if self._read:
                self._take_reading(self._own[0], self._read, now)
            for timeline in (*self._own, *self._others):
                while timeline.news:
                    timeline.points.append(Point(self._tick, *timeline.news.popleft()))
            self._ticked.notify_all()

    def _take_reading(self, own: Timeline, read: Callable[[], tuple[Json, Json]], now: float) -> None:
        try:
            own.summary, values = read()
        except Exception:  # which must not end the serving, nor the program
            if not own.problem:
                _log.exception("Could not read the figures for the live page")
            own.problem = "Its figures can't be read. Its log has the error."
        else:
            own.news.append((now, values))
            own.seen_at, own.problem = now, ""

    def end(self, *, finished: bool) -> None:
        """Tell those who are waiting how this process ends."""
        with self._ticked:
            if not self._ended:
                for own in self._own:
                    own.state = "finished" if finished else "failed"
                self.tick(force=True)
                self._ended = True
        for other in self._others:
            other.close()

    def answer(self, query: Mapping[str, str]) -> Json:
        """Return what is new since the `cursor` of an earlier answer, once anything is. With `own`, of no others."""
        run, _, number = query.get("cursor", "").partition("-")
        after = int(number) if run == self._run and number.isdecimal() else 0
        with self._ticked:
            if "own" not in query and not self._ended:
                self._others = self._others or self._find_others()
                for other in self._others:
                    other.want()
            self._ticked.wait_for(lambda: self._tick > after or self._ended, 2 * TICK_S)
            timelines = [*self._own, *(() if "own" in query and self._own else self._others)]
            processes = [_describe(timeline, after) for timeline in timelines]
            cursor = f"{self._run}-{self._tick}"
        processes.sort(key=lambda process: process.get("rank") or 0)
        ranks = compare_ranks(processes)
        return {"version": FORMAT_VERSION, "cursor": cursor, "whole": not after, "processes": processes, **ranks}


def _describe(timeline: Timeline, after: int) -> dict[str, Any]:
    now = time.monotonic()  # ages, since the clocks of two machines need not agree
    points = [[round(now - point.at, 2), point.values] for point in timeline.points if point.tick > after]
    state = {"state": timeline.state, "problem": timeline.problem, "age_s": round(now - timeline.seen_at, 2)}
    return timeline.summary | state | {"points": points}
