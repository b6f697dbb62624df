"""The race: runs of each case, each with new processes and other clips, until the ratios are known well enough."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from streamflow.bench.inside.spec import Loader, RunSpec
from streamflow.bench.report.verdict import is_settled
from streamflow.bench.results import Row, TimedRun
from streamflow.bench.run.check import Reference, first_wrong_frame
from streamflow.bench.run.heat import Heat, OnReading, Timing
from streamflow.bench.run.loaders import helper_files
from streamflow.bench.run.process.launcher import Launchers
from streamflow.bench.run.stopwatch import Stopwatch
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.system import usable_cores

log = logging.getLogger("streamflow.bench")

FEWEST_RUNS = 2
_SPARE_BATCHES = 48
_MOST_CLIPS = 400_000
_PIXELS_A_SECOND = 5e8  # a first guess at what one core decodes
_BATCHES_A_SECOND = 1_000_000  # more than any loop takes, for rows that need no list of clips
_ATTEMPTS = 5
_UPLOAD_STRETCH = 2


@dataclass
class Contestant:
    """A loader, its work, and the row that takes its results."""

    loader: Loader
    builder: WorkloadBuilder
    row: Row
    batches: int = 0  # the length of its list


def enter(loader: Loader, builder: WorkloadBuilder, *, note: str = "") -> Contestant:
    case = builder.case
    row = Row(loader.name, loader.role, loader.ours, case.workload, case.contest, case.setting, case.numbers, note=note)
    return Contestant(loader, builder, row)


@dataclass
class Race:
    launchers: Launchers
    scratch: Path
    timing: Timing
    repeats: int | None  # None goes on until the ratios are settled, or the time is up
    time_limit_s: float  # for each case
    model: str | None
    warm_indexes: bool
    after_run: Callable[[], None]
    on_reading: OnReading | None = None
    references: dict[bool, Reference] = field(default_factory=lambda: {crop: Reference(crop) for crop in (False, True)})

    def run(self, cases: Sequence[Sequence[Contestant]], *, show_progress: bool = True) -> None:
        total = len(cases) * (self.repeats or FEWEST_RUNS)
        with tqdm(total=total, unit="run", leave=False, disable=None if show_progress else True) as bar:
            for contestants in cases:
                bar.set_description(contestants[0].row.contest)
                self._run_case(contestants, bar)

    def _run_case(self, contestants: Sequence[Contestant], bar: Any) -> None:
        rows, began_at, last_s, unbroken = [each.row for each in contestants], time.monotonic(), 0.0, False
        while racing := [each for each in contestants if each.row.status == "ok"]:
            done = min(len(each.row.samples) for each in racing)
            if done >= (self.repeats or FEWEST_RUNS):
                out_of_time = time.monotonic() - began_at + last_s > self.time_limit_s
                if self.repeats or out_of_time or is_settled(rows, usable_cores()):
                    break
                bar.total += 1
            start = time.monotonic()
            for attempt in range(1, _ATTEMPTS + 1):
                outcome = self._run_heat(racing, done, unbroken=unbroken, last_try=attempt == _ATTEMPTS)
                unbroken |= outcome == "gained by stops"
                if outcome == "done":
                    break
                log.info("%s: the run is made again, since a loader %s", rows[0].contest, outcome)
            last_s = time.monotonic() - start
            bar.update()
            self.after_run()

    def _run_heat(self, contestants: Sequence[Contestant], number: int, *, unbroken: bool, last_try: bool) -> str:
        timing = self.timing if number == 0 else replace(self.timing, gil_s=0)
        if contestants[0].row.workload == "upload":  # one batch may take seconds
            timing = replace(timing, seconds=timing.seconds * _UPLOAD_STRETCH)
        with Heat(self.launchers, self.scratch, timing, self.on_reading) as heat:
            watches: list[Stopwatch] = []
            for contestant in contestants:
                pace = watches[0].pace if watches and contestants[0].loader.role == "limit" else 0.0
                watches.append(self._enter(heat, contestant, number, pace))
            lasted = [watch.process.result is None for watch in watches]
            if not heat.take_turns(unbroken=unbroken or last_try or not heat.can_be_stopped()):
                return "gained by stops"
            heat.sample_gil()
            heat.finish()
            short = [
                contestant
                for contestant, watch, opened in zip(contestants, watches, lasted, strict=True)
                if opened and watch.process.result and watch.process.result.ran_out
            ]
            if not last_try and any([self._lengthen(contestant, 3) for contestant in short]):  # noqa: C419
                return "ran out of clips"
            for contestant, watch in zip(contestants, watches, strict=True):
                self._record(contestant.row, watch, heat.samples.get(watch), number)
        return "done"

    def _enter(self, heat: Heat, contestant: Contestant, number: int, limit_pace: float) -> Stopwatch:
        """Start a loader, and start it again while its list of clips turns out too short."""
        builder, seconds = contestant.builder, self.timing.most_seconds
        spare = _SPARE_BATCHES + 8 * builder.period()
        if not contestant.batches:
            pace = limit_pace or _guess_pace(builder)
            endless = contestant.loader.role == "model" or builder.case.workload == "items"
            contestant.batches = spare + math.ceil((_BATCHES_A_SECOND if endless else 1.5 * pace) * seconds)
        for attempt in range(1, _ATTEMPTS + 1):
            watch = heat.enter(self._spec(contestant, number), contestant.row)
            if (result := watch.process.result) is None:
                enough = watch.log.count + watch.pace * (seconds - self.timing.warmup_s) + spare / 2
                growth = 1.5 * enough / contestant.batches if enough > contestant.batches else 1
            elif result.ran_out:
                # A loader that does all its work before its first batch never has enough, so the time is bounded.
                whole = watch.whole_sample()
                steady_s = max(whole.seconds - whole.first_batch_s, 1e-3)
                growth = min(3 * max(seconds, steady_s) / steady_s, (4 * seconds + 5) / whole.seconds, 100)
            else:
                break
            if attempt == _ATTEMPTS or not self._lengthen(contestant, growth):
                break
            log.info("%s: started again with a longer list of clips", contestant.row.loader)
            heat.withdraw(watch)
        return watch

    def _lengthen(self, contestant: Contestant, growth: float) -> bool:
        most = _MOST_CLIPS // contestant.row.numbers["batch_size"]
        if growth < 1.25 or contestant.batches >= most:
            return False
        contestant.batches = int(min(most, contestant.batches * growth))
        return True

    def _spec(self, contestant: Contestant, number: int) -> RunSpec:
        loader, builder, role = contestant.loader, contestant.builder, contestant.loader.role
        # Another Python may have another release of streamflow, which gets indexes of its own.
        cache = self.scratch / (f"cache of {loader.name}" if loader.python else "cache")
        return RunSpec(
            loader,
            builder.workload(1 if role == "model" else contestant.batches, number),
            contestant.batches,
            builder.batch_units,
            step_s=builder.case.numbers["step"] if role != "limit" else 0.0,
            model=self.model if role != "limit" else None,
            inference_s=self.timing.seconds / 2 if role == "model" else 0.0,
            export=self.on_reading is not None and not loader.unexported and not loader.python,
            period=builder.period(),
            warm_cache=str(cache) if self.warm_indexes and (role == "limit" or not builder.case.never_seen) else None,
            device=builder.device if builder.case.workload != "items" else "cpu",
            one_at_a_time=builder.case.workload == "upload",
            helpers=helper_files(),
        )

    def _record(self, row: Row, watch: Stopwatch, sample: TimedRun | None, number: int) -> None:
        process, result = watch.process, watch.process.result
        assert result
        status, problem = process.outcome()
        if status == "ok" and (result.ran_out or result.made_ahead):
            sample = watch.whole_sample()
            problem = "it ran out of clips before the timing ended, so a run is timed whole, start-up included"
        reference = self.references[watch.spec.loader.crops]
        if status == "ok" and (fault := first_wrong_frame(process.folder / "evidence", reference)):
            status, problem = "wrong frames", fault
        row.status, row.problem, row.note = status, problem or row.problem, row.note or result.note
        if sample:
            row.samples[number:] = [sample]
        rate = f"{sample.rate:.1f} {row.unit}/s" if sample else ""
        log.info("%s %s %s: %s %s", row.contest, row.setting, row.loader, status, problem or rate)
        if printed := process.printed():
            log.info("%s printed:\n%s", row.loader, printed)


def _guess_pace(builder: WorkloadBuilder) -> float:
    """Return the batches a second that bare decoding might reach."""
    pixels = [video.width * video.height for video in builder.sources] or [1]
    decoded_for_each = 1 if builder.case.workload in ("streams", "sequences") else 4
    frames = usable_cores() * _PIXELS_A_SECOND / max(sum(pixels) / len(pixels), 25_000) / decoded_for_each
    return frames / builder.batch_units
