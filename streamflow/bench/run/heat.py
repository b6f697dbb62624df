"""One run of every loader of a case. All are alive together, and take turns while the others are stopped.

A shared machine's speed moves by tens of percent within seconds. Turns much shorter than that put the same good and
bad moments on every loader.
"""

import contextlib
import itertools
import math
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from streamflow.bench.inside.delivery_log import FINISH
from streamflow.bench.inside.family import end_families
from streamflow.bench.inside.spec import RunResult, RunSpec
from streamflow.bench.results import Reading, Row, TimedRun
from streamflow.bench.run.process.gil import find_sampler, sample_gil_share
from streamflow.bench.run.process.launcher import Launchers
from streamflow.bench.run.process.loader_process import LoaderProcess, RunEndedError
from streamflow.bench.run.stopwatch import Stopwatch

_UNBROKEN_TURN_S = 1.0
_LEAD_IN_S = 0.25
_SHORTEST_TELLING_S = 0.2  # some systems count CPU time in hundredths of a second
_MOSTLY_WAITING_CORES = 0.75
_GAIN = 1.10
_MOST_STRETCH = 2.5  # of a turn, either way, to keep loaders in step
_CATCH_UP_S = 0.4  # the time in which a loader's turns would make up its distance from the others
_CLEAN_UP_S = 3.0


@dataclass(frozen=True)
class Timing:
    seconds: float
    warmup_s: float
    turn_s: float  # 0 for unbroken turns
    gil_s: int
    timeout_s: float
    peers_gil: bool = True

    @property
    def opening_s(self) -> float:
        """The length of the undisturbed window after the warm-up, which gives the waits."""
        return min(self.seconds / 4, 0.5 + self.seconds / 20)

    @property
    def most_seconds(self) -> float:
        """About the longest that one loader runs, for the length of its list of clips."""
        return self.warmup_s + 2 * self.seconds + 1.5 * self.gil_s


OnReading = Callable[[Row, Path, Reading, bool], None]  # the last says whether the loader is running


def turn_lengths(turn_s: float, paces: Sequence[float], places: Sequence[int]) -> list[float]:
    """Return turns that keep the loaders at the same place in the list, so that cheap and dear clips fall alike."""
    middle = statistics.median(places)
    batches = turn_s / statistics.median(1 / pace for pace in paces)
    catch_up = min(0.5, turn_s / _CATCH_UP_S)
    wanted = [(batches + catch_up * (middle - place)) / pace for pace, place in zip(paces, places, strict=True)]
    lengths = [min(max(length, turn_s / _MOST_STRETCH), turn_s * _MOST_STRETCH) for length in wanted]
    return [length * turn_s / statistics.fmean(lengths) for length in lengths]


class Heat:
    """Enter each loader, call `take_turns`, and `finish`. Leaving the block ends every process."""

    def __init__(self, launchers: Launchers, scratch: Path, timing: Timing, on_reading: OnReading | None) -> None:
        self._launchers, self._scratch, self._timing, self._on_reading = launchers, scratch, timing, on_reading
        self._watches: dict[Stopwatch, Row] = {}
        self._mark = 0  # where the first loader stood after its opening
        self.samples: dict[Stopwatch, TimedRun | None] = {}

    def __enter__(self) -> "Heat":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        end_families([watch.process.family for watch in self._watches])
        for watch in self._watches:
            if failure is None:  # an interruption may have left the launcher in the middle of an answer
                watch.process.forget()
            shutil.rmtree(watch.process.folder, ignore_errors=True)

    def start(self, spec: RunSpec, row: Row) -> Stopwatch:
        folder = Path(tempfile.mkdtemp(dir=self._scratch, prefix=""))
        watch = Stopwatch(LoaderProcess(self._launchers.of(spec.loader.python), spec, folder, self._timing.timeout_s))
        self._watches[watch] = row
        if self._on_reading:
            watch.process.on_check = self._reporter(watch)
        return watch

    def enter(self, spec: RunSpec, row: Row) -> Stopwatch:
        """Start a loader and let it warm up, alone."""
        watch = self.start(spec, row)
        with self._unless_ended(watch):
            watch.open(self._timing.warmup_s, self._timing.opening_s, self._mark)
            self._mark = self._mark or watch.log.count
        return watch

    def withdraw(self, watch: Stopwatch) -> None:
        end_families([watch.process.family])
        watch.process.forget()
        shutil.rmtree(watch.process.folder, ignore_errors=True)
        del self._watches[watch]

    def can_be_stopped(self) -> bool:
        """Whether all seem to wait for nothing but the CPU. A sleep, a GPU or the network goes on during a stop."""
        timing = self._timing
        if not timing.turn_s or timing.opening_s < _SHORTEST_TELLING_S:
            return False
        return all(
            not watch.spec.step_s and watch.spec.device == "cpu" and watch.unbroken_cores > _MOSTLY_WAITING_CORES
            for watch in self._racing()
        )

    def take_turns(self, *, unbroken: bool) -> bool:
        """Return False if stops turned out to help a loader, which makes these turns worthless."""
        timing, lead_in_s = self._timing, min(_LEAD_IN_S, self._timing.warmup_s)
        rounds = math.ceil(timing.seconds / (_UNBROKEN_TURN_S if unbroken else timing.turn_s))
        for number in itertools.count():
            if not (racing := self._racing()):
                break
            # The last turn lasts until enough batches have come. Where one takes seconds, the turns go on instead.
            last = number >= rounds - 1 and (unbroken or all(watch.can_end_soon for watch in racing))
            paces, places = [watch.pace for watch in racing], [watch.log.count for watch in racing]
            for watch, seconds in zip(racing, turn_lengths(timing.seconds / rounds, paces, places), strict=True):
                with self._unless_ended(watch):
                    if unbroken:
                        watch.unbroken_turn(lead_in_s, seconds)
                    else:
                        watch.short_turn(seconds, last=last)
                    if unbroken or number % math.ceil(1 / timing.turn_s) == 0:
                        watch.read_memory()
            if last:
                break
        for watch in self._racing():
            watch.read_memory()
            self.samples[watch] = watch.sample()
            with self._unless_ended(watch):
                if not unbroken and watch.spec.loader.role != "limit" and watch.gained_by_stops(lead_in_s, _GAIN):
                    return False
        return True

    def sample_gil(self) -> None:
        if self._timing.gil_s and (sampler := find_sampler()):
            for watch in self._racing():
                loader = watch.spec.loader
                wanted = loader.ours or (self._timing.peers_gil and loader.role not in ("limit", "model"))
                if wanted and (sample := self.samples[watch]):
                    share = sample_gil_share(sampler, watch.process, self._timing.gil_s)
                    sample.gil_share = share if watch.log.count < watch.spec.batches else None

    def finish(self) -> None:
        """Let each loader end by itself, and keep the samples of those that end well."""
        for watch in self._racing():
            watch.log.values[FINISH] = True
        for watch in self._racing():
            watch.process.on_check = lambda: None
            with self._unless_ended(watch):
                watch.process.resume()
                watch.process.wait_until(lambda: False)
        for watch, sample in self.samples.items():
            if sample and (result := watch.process.result) and result.status == "ok":
                result.ran_out = False
                sample.alone_rate = result.inference_rate or sample.alone_rate
                self._report(watch, sample)
            else:
                self.samples[watch] = None
        closing = [watch.process for watch in self._watches if (watch.process.result or RunResult()).status != "hung"]
        for process in closing:
            process.resume()
        deadline = time.monotonic() + _CLEAN_UP_S
        while any(process.exit_code() is None for process in closing) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _racing(self) -> list[Stopwatch]:
        return [watch for watch in self._watches if watch.process.result is None]

    @contextlib.contextmanager
    def _unless_ended(self, watch: Stopwatch) -> Iterator[None]:
        try:
            yield
        except RunEndedError:
            watch.process.pause()
            self._report(watch, None)

    def _reporter(self, watch: Stopwatch) -> Callable[[], None]:
        due = 0.0

        def report_each_second() -> None:
            nonlocal due
            if watch.log.count and watch.process.now() >= due:
                due = watch.process.now() + 1
                self._report(watch, watch.sample())

        return report_each_second

    def _report(self, watch: Stopwatch, sample: TimedRun | None) -> None:
        if self._on_reading:
            figures = (sample.units, sample.wait_s, sample.cpu_s, sample.seconds) if sample else (0, 0.0, 0.0, 0.0)
            reading, process = Reading(*figures, watch.memory_bytes), watch.process
            self._on_reading(self._watches[watch], process.folder, reading, process.is_running and not process.result)
