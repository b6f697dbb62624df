"""Timing one run, from the log of its deliveries.

Batches come in bursts, and some were made ahead of time. So timing starts and ends at a *lull*: a moment at which a
batch has just come, and the next isn't ready. Between lulls, the work is taken to be done at an even pace.
"""

import math
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamflow.bench.inside.delivery import CHECKED_BATCHES
from streamflow.bench.inside.delivery_log import BUILD_AT, STEPPING
from streamflow.bench.results import TimedRun
from streamflow.bench.run.process.loader_process import LoaderProcess

FEWEST_TIMED_BATCHES = 4
_SHORTEST_LULL = 0.25  # of the mean time between batches
_MOST_WAITS = 1000


def lulls(came_at: NDArray[np.float64], now: float, shortest_s: float, *, first: int, period: int) -> NDArray[np.intp]:
    """Return the counts of batches after which none came for `shortest_s`. `came_at[0]` made the count `first`."""
    counts = first + np.flatnonzero(np.diff(came_at, append=now) >= shortest_s)
    return np.compress(counts % period == 0, counts)


@dataclass(frozen=True)
class UnbrokenWindow:
    """From one lull to another, with no stop between them."""

    start: int  # batches delivered
    end: int
    seconds: float
    busy_cores: float

    @property
    def pace(self) -> float:
        """Batches a second."""
        return (self.end - self.start) / self.seconds


class Stopwatch:
    """Takes a run through its warm-up and its turns. It leaves the process stopped after each call."""

    def __init__(self, process: LoaderProcess) -> None:
        self.process, self.log, self.spec = process, process.log, process.spec
        self.pace = 0.0  # batches a second, lately
        self.memory_bytes = 0
        self.alone_rate: float | None = None
        self._opening = UnbrokenWindow(0, 0, 0.0, 0.0)
        self._windows: list[UnbrokenWindow] = []  # the turns, if they are unbroken
        self._turn_ends: list[float] = []  # on its own clock, if they are short
        self._stop = 0  # the batch that ends the last short turn
        self._first_short_turn = 0.0, 0.0  # its own clock and CPU time then

    @property
    def unbroken_cores(self) -> float:
        """The cores that it kept busy when it ran undisturbed."""
        return self._opening.busy_cores

    @property
    def can_end_soon(self) -> bool:
        return not self.spec.one_at_a_time or self.log.count - self._opening.end >= FEWEST_TIMED_BATCHES - 2

    def open(self, warmup_s: float, seconds: float, mark: int) -> None:
        """Without a stop: the first batch, the warm-up, and a window that goes on a while if `mark` isn't reached."""
        process = self.process
        # With no step in the warm-up, whatever was prefetched is used up before the clock starts.
        self.log.values[STEPPING] = self.spec.loader.role == "model"
        process.wait_until(lambda: self.log.count)
        if self.spec.one_at_a_time and not self.spec.model:  # nothing is made ahead, so the first batch is enough
            process.family.look_for_members()
            self.log.values[STEPPING] = True
            self._opening = UnbrokenWindow(0, self.log.count, process.now(), math.inf)
        else:
            self._warm_up_and_open(warmup_s, seconds, mark)
        self.pace = self._opening.pace
        process.pause()
        self.read_memory()

    def _warm_up_and_open(self, warmup_s: float, seconds: float, mark: int) -> None:
        process = self.process
        process.sleep(warmup_s)
        process.wait_until(lambda: self.log.count >= CHECKED_BATCHES - 1)
        process.family.look_for_members()
        if self.spec.model and self.spec.loader.role != "model":
            self.alone_rate = self._window(seconds).pace * self.spec.batch_units
        self.log.values[STEPPING] = True
        self._opening = self._window(seconds, mark)

    def short_turn(self, seconds: float, *, last: bool) -> None:
        process, start = self.process, self._opening.end
        if not self._turn_ends:
            self._first_short_turn = process.now(), process.family.cpu_seconds()
        process.resume()
        process.on_check()
        process.sleep(seconds)
        if last:
            self._stop = self._next_lull(start + FEWEST_TIMED_BATCHES - self.spec.one_at_a_time)
        process.pause()
        process.check()
        self._turn_ends.append(process.now())
        opening = self._opening
        self.pace = (self.log.count - opening.start) / (opening.seconds + process.now() - self._first_short_turn[0])

    def unbroken_turn(self, lead_in_s: float, seconds: float) -> None:
        self._windows.append(self._window_after_stop(lead_in_s, seconds))
        self.pace = self._windows[-1].pace

    def gained_by_stops(self, lead_in_s: float, tolerance: float) -> bool:
        """Whether it kept more cores busy in short turns than undisturbed: then its waits ended while it was stopped.

        Busy cores are compared, and not speeds, since they don't move with the machine's speed.
        """
        if (busy_cores := self._cores_in_short_turns()) <= tolerance * self.unbroken_cores:
            return False
        again = self._window_after_stop(lead_in_s, 2 * self._opening.seconds)
        return busy_cores > tolerance * again.busy_cores

    def read_memory(self) -> None:
        self.memory_bytes = max(self.memory_bytes, self.process.family.memory_bytes())

    def sample(self) -> TimedRun | None:
        """Return what is timed so far."""
        if self._windows:
            spans = [(window.start, window.end) for window in self._windows]
            cpu_s = sum(window.busy_cores * window.seconds for window in self._windows)
            sample = self._totals(spans, cpu_s / sum(window.seconds for window in self._windows))
            turns = [(float(window.end - window.start), window.seconds) for window in self._windows]
            waited = [(self._opening.start, self._opening.end), *spans]
        elif self._turn_ends and (end := self._stop or self.log.count) > self._opening.end:
            sample = self._totals([(self._opening.end, end)], self._cores_in_short_turns())
            turns, waited = self._short_turns(end), [(self._opening.start, self._opening.end)]
        else:
            return None
        sample.turns = [[round(batches * self.spec.batch_units, 3), round(seconds, 6)] for batches, seconds in turns]
        sample.waits_s, sample.unbroken, sample.alone_rate = self._waits(waited), bool(self._windows), self.alone_rate
        return sample

    def whole_sample(self) -> TimedRun:
        """Return the whole run as a sample, from `build` on, for a loader that always runs out of clips."""
        count, seconds = self.log.count, self.first_batch_s + self._own_time(self.log.count) - self._own_time(1)
        cpu_s, waits = self.process.family.cpu_seconds(), self._waits([(0, count)])
        units = count * self.spec.batch_units
        return TimedRun(units, count, seconds, seconds, 0.0, cpu_s, waits, self.first_batch_s, self.memory_bytes, count)

    @property
    def first_batch_s(self) -> float:
        return float(self.log.came_at[0] - self.log.values[BUILD_AT])

    def _cores_in_short_turns(self) -> float:
        began_at, cpu_s = self._first_short_turn
        return max(0.0, self.process.family.cpu_seconds() - cpu_s) / (self.process.now() - began_at)

    def _window_after_stop(self, lead_in_s: float, seconds: float) -> UnbrokenWindow:
        self.process.resume()
        self.process.sleep(lead_in_s)  # what finished while it was stopped comes now, off the clock
        window = self._window(seconds)
        self.process.pause()
        return window

    def _window(self, seconds: float, mark: int = 0) -> UnbrokenWindow:
        process = self.process
        start = self._next_lull()
        began_at, cpu_s = time.monotonic(), process.family.cpu_seconds()
        process.sleep(seconds)
        process.wait_until(lambda: self.log.count >= mark or time.monotonic() - began_at > 2 * seconds)
        end = self._next_lull(start + FEWEST_TIMED_BATCHES)
        busy_cores = max(0.0, process.family.cpu_seconds() - cpu_s) / (time.monotonic() - began_at)
        return UnbrokenWindow(start, end, self._own_time(end) - self._own_time(start), busy_cores)

    def _next_lull(self, least: int = 0) -> int:
        """Wait for a lull after a batch that is yet to come, and return the count of batches then."""
        first, found = max(least, self.log.count + 1), list[int]()

        def look() -> list[int]:
            now = time.monotonic()  # before the log is read, or a batch could seem later than it is
            if len(came_at := self.log.came_at[first - 1 :]):
                found.extend(lulls(came_at, now, self._shortest_lull_s(), first=first, period=self.spec.period)[:1])
            return found

        self.process.wait_until(look)
        return int(found[0])

    def _shortest_lull_s(self) -> float:
        count = self.log.count
        return _SHORTEST_LULL * (self._own_time(count) - self._own_time(1)) / max(1, count - 1)

    def _own_time(self, count: int) -> float:
        return float(self.process.on_own_clock(self.log.came_at[count - 1]))

    def _short_turns(self, end: int) -> list[tuple[float, float]]:
        """Return the batches and the seconds of each turn."""
        start = self._opening.end
        times = self.process.on_own_clock(self.log.came_at[start - 1 : end])
        found = lulls(times, np.inf, self._shortest_lull_s(), first=start, period=self.spec.period)
        counts = np.union1d(found, [start, end])
        borders = np.array([times[0], *self._turn_ends[:-1], times[-1]]).clip(max=times[-1])
        done = np.interp(borders, times[counts - start], counts)
        return list(zip(np.diff(done).tolist(), np.diff(borders).tolist(), strict=True))

    def _totals(self, spans: list[tuple[int, int]], busy_cores: float) -> TimedRun:
        clock, log = self.process.on_own_clock, self.log
        count = sum(end - start for start, end in spans)
        seconds = sum(self._own_time(end) - self._own_time(start) for start, end in spans)
        wait_s = sum(float((clock(log.came_at[a:b]) - clock(log.asked_at[a:b])).sum()) for a, b in spans)
        step_s = seconds - wait_s if self.spec.step_s or self.spec.model else 0.0
        times = seconds, wait_s, step_s, busy_cores * seconds
        return TimedRun(
            count * self.spec.batch_units, count, *times, [], self.first_batch_s, self.memory_bytes, log.count
        )

    def _waits(self, spans: list[tuple[int, int]]) -> list[float]:
        """Return the waits, or evenly spaced quantiles of them when there are too many to store."""
        waits = np.concatenate([self.log.came_at[start:end] - self.log.asked_at[start:end] for start, end in spans])
        kept = waits if len(waits) <= _MOST_WAITS else np.quantile(waits, np.linspace(0, 1, _MOST_WAITS))
        return [round(float(wait), 8) for wait in kept]
