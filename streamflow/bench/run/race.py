"""The race: every loader of a case runs in turn, and then again, so that a slow minute falls on all alike."""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from streamflow.bench.results import Row
from streamflow.bench.run.check import Reference, first_wrong_frame
from streamflow.bench.run.launcher import Launcher
from streamflow.bench.run.loaders import Loader
from streamflow.bench.run.runner import Reading, supervise
from streamflow.bench.run.trial import LONGEST_STRETCH, RunResult, RunSpec
from streamflow.bench.workloads.builder import WorkloadBuilder
from streamflow.errors import redact

log = logging.getLogger("streamflow.bench")

_FEWEST_BATCHES = 24
_MOST_CLIPS = 400_000
_ATTEMPTS = 5
_OUTPUT_KEPT = 20_000


@dataclass
class Contestant:
    """A loader, its work, and the row that takes its results."""

    loader: Loader
    builder: WorkloadBuilder
    row: Row
    batches: int = 0


def enter(loader: Loader, builder: WorkloadBuilder, *, note: str = "") -> Contestant:
    case = builder.case
    row = Row(loader.name, loader.role, loader.ours, case.workload, case.contest, case.setting, case.numbers, note=note)
    return Contestant(loader, builder, row)


@dataclass
class Race:
    launcher: Launcher
    scratch: Path
    reference: Reference
    seconds: float
    warmup_s: float
    repeats: int
    timeout_s: float
    model: str | None
    after_run: Callable[[], None]
    on_reading: Callable[[Row, Path, Reading], None] | None = None

    def run(self, heats: Sequence[Sequence[Contestant]], *, show_progress: bool = True) -> None:
        """Run each heat's entries in turns, until each has its samples or has failed."""
        turns = [
            (turn, entry, heat)
            for heat in heats
            for turn in range(self.repeats)
            for entry in (reversed(heat) if turn % 2 else heat)  # there and back, so that a steady drift cancels
        ]
        with tqdm(turns, unit="run", leave=False, disable=not show_progress) as bar:
            for turn, entry, heat in bar:
                if entry.row.status == "ok" and len(entry.row.samples) <= turn:
                    bar.set_description(f"{entry.row.contest}: {entry.row.loader}")
                    self._take_sample(entry, heat)
                    self.after_run()

    def _take_sample(self, entry: Contestant, heat: Sequence[Contestant]) -> None:
        row = entry.row
        stretch = LONGEST_STRETCH if row.workload == "sequences" else 1
        duration = self.warmup_s + self.seconds * (stretch + bool(self.model))
        pace = next((other.row.rate for other in heat if other.row.role == "limit" and other.row.samples), 1000.0)
        spare = _FEWEST_BATCHES + 4 * entry.builder.period()
        entry.batches = entry.batches or spare + math.ceil(2 * pace * duration / entry.builder.batch_units)
        most = math.inf if row.workload == "items" else _MOST_CLIPS // row.numbers["batch_size"]
        for _ in range(_ATTEMPTS):
            outcome = self._run_once(entry)
            if outcome.status != "ok" or outcome.ran_out_after_s is None or outcome.sample is None:
                break
            # A loader that does all its work before its first batch never has enough, so the total time is bounded.
            steady_s = max(outcome.ran_out_after_s - outcome.sample.first_batch_s, 1e-3)
            growth = min(3 * duration / steady_s, (4 * duration + 5) / outcome.ran_out_after_s, 100)
            if growth < 1.25 or entry.batches >= most:
                break
            entry.batches = int(min(most, entry.batches * growth))
        row.status, row.problem, row.note = outcome.status, outcome.problem, row.note or outcome.note
        if outcome.sample:
            row.samples.append(outcome.sample)
        if row.status == "ok" and outcome.ran_out_after_s is not None:
            row.problem = "it ran out of clips before the timing ended, so a run is timed whole, start-up included"

    def _run_once(self, entry: Contestant) -> RunResult:
        row, builder, on_reading = entry.row, entry.builder, self.on_reading
        job = RunSpec(
            entry.loader,
            builder.workload(entry.batches, len(row.samples)),
            entry.batches,
            builder.batch_units,
            self.seconds,
            self.warmup_s,
            step_s=row.numbers["step"] if row.role != "limit" else 0.0,
            model=self.model if row.role != "limit" else None,
            export=on_reading is not None and not entry.loader.unexported,
            period=builder.period(),
        )
        folder = Path(tempfile.mkdtemp(dir=self.scratch, prefix=""))
        try:
            tell = (lambda reading: on_reading(row, folder, reading)) if on_reading else None
            outcome = supervise(self.launcher, job, folder, self.timeout_s, tell)
            if outcome.status == "ok" and (fault := first_wrong_frame(folder / "evidence", self.reference)):
                outcome.status, outcome.problem = "wrong frames", fault
            printed = _tail(folder / "output")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if outcome.status == "crashed" and outcome.problem.startswith("its process") and printed:
            outcome.problem += f", after printing: {printed.splitlines()[-1][:200]}"
        rate = f"{outcome.sample.rate:.1f} {row.unit}/s" if outcome.sample else ""
        again = " (ran out of clips)" if outcome.ran_out_after_s else ""
        log.info(
            "%s %s %s: %s %s%s", row.contest, row.setting, row.loader, outcome.status, outcome.problem or rate, again
        )
        if printed:
            log.info("%s printed:\n%s", row.loader, printed)
        return outcome


def _tail(output: Path) -> str:
    if not output.exists():
        return ""
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _OUTPUT_KEPT))
        return redact(file.read().decode(errors="replace")).strip()
