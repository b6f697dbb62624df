"""What a benchmark found, and its stored form."""

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamflow.errors import UsageError

FORMAT, VERSION = "streamflow-bench", 2
_FADE = 0.15  # of the turns, at each end


@dataclass
class TimedRun:
    """The timed part of one run. Units are frames, or items in the `items` workload."""

    units: int
    batches: int
    seconds: float
    wait_s: float
    step_s: float
    cpu_s: float
    waits_s: list[float]
    first_batch_s: float = 0.0
    memory_bytes: int = 0
    delivered_batches: int = 0  # with those of the warm-up
    alone_rate: float | None = None  # with a model: the loader with no step, or the model's inference with no loader
    # Format 1 has none of these.
    turns: list[list[float]] = field(default_factory=list)  # the units and the seconds of each
    unbroken: bool = False  # the turns were long, and each began after a lead-in
    gil_share: float | None = None  # of its CPU time

    @property
    def weighted_turns(self) -> NDArray[np.float64]:
        """The turns, fading in and out if they are short.

        The work that is done but not yet delivered differs between a run's two ends. Fading averages each end over
        many moments, and weights every loader's turns alike.
        """
        turns = np.array(self.turns, float).reshape(-1, 2)
        # The last turn lasts until a burst has come. If that is much of the run, fading would leave too little.
        if self.unbroken or not len(turns) or turns[-1, 1] > _FADE * turns[:, 1].sum():
            return turns
        place = (np.arange(len(turns)) + 0.5) / len(turns)
        return np.asarray(turns * np.minimum(1, np.minimum(place, 1 - place) / _FADE)[:, None])

    @property
    def rate(self) -> float:
        units, seconds = self.weighted_turns.sum(axis=0).tolist() if self.turns else (self.units, self.seconds)
        return float(units / seconds)


class Reading(NamedTuple):
    """The timed part of a run, so far."""

    units: float
    wait_s: float
    cpu_s: float
    measured_s: float
    memory_bytes: int


@dataclass
class Row:
    """One loader on one case."""

    loader: str
    role: str
    ours: bool
    workload: str
    contest: str
    setting: str
    numbers: dict[str, Any]
    status: str = "ok"  # or "wrong frames", "crashed", "hung", "not installed"
    problem: str = ""
    note: str = ""
    samples: list[TimedRun] = field(default_factory=list)

    @property
    def key(self) -> str:
        return json.dumps([self.loader, self.workload, self.numbers], sort_keys=True)

    @property
    def label(self) -> str:
        return "streamflow " * self.ours + self.loader

    @property
    def gil_share(self) -> float | None:
        shares = [sample.gil_share for sample in self.samples if sample.gil_share is not None]
        return statistics.fmean(shares) if shares else None

    @property
    def counts(self) -> bool:
        """Whether its figures may be compared with others."""
        return self.status == "ok" and bool(self.samples)

    @property
    def races(self) -> bool:
        """Whether it does the very work that the others do."""
        return self.role in ("named", "listed", "baseline")

    @property
    def unit(self) -> str:
        return "items" if self.workload == "items" else "frames"

    @property
    def rates(self) -> list[float]:
        return [sample.rate for sample in self.samples]

    @property
    def rate(self) -> float:
        return statistics.fmean(self.rates)

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.rates) if len(self.samples) > 1 else 0.0

    def mean(self, name: str) -> float:
        return statistics.fmean(getattr(sample, name) or 0.0 for sample in self.samples)

    def per_batch(self, name: str) -> float:
        return self.mean(name) / self.mean("batches")

    def wait_quantile(self, share: float) -> float:
        return float(np.quantile([wait for sample in self.samples for wait in sample.waits_s], share))


@dataclass
class Results:
    command: str
    started: str
    machine: dict[str, str]
    versions: dict[str, str]
    settings: dict[str, Any]
    input: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    complete: bool = False

    def contests(self) -> dict[str, list[Row]]:
        """Return the rows that have run, by contest."""
        grouped: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.samples or row.status != "ok":
                grouped.setdefault(row.contest, []).append(row)
        return grouped

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"


def best_rows(rows: list[Row]) -> list[Row]:
    """Return each loader's row at its fastest setting that worked."""
    best: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: (not row.counts, -row.rate if row.samples else 0)):
        best.setdefault(row.loader, row)
    return list(best.values())


def load_results(path: Path) -> Results:
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("format") != FORMAT:
            raise KeyError("format")
        if (version := stored.pop("version")) not in (1, VERSION):
            raise UsageError(f"{path}: these are in format {version!r}, and this streamflow reads up to {VERSION}")
        rows = [Row(**{**row, "samples": [TimedRun(**one) for one in row["samples"]]}) for row in stored.pop("rows")]
        results = Results(**stored, rows=rows)
        if not _is_whole(results):
            raise KeyError
        return results
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UsageError(f"{path}: this is not a file that the benchmark's --json wrote") from error


def _is_whole(results: Results) -> bool:
    return (
        {"CPU", "cores", "GPU"} <= results.machine.keys()
        and {"model", "device"} <= results.settings.keys()
        and all(results.settings[name] >= 0 for name in ("seconds", "warmup", "repeats"))
        and all(len(turn) == 2 and min(turn) >= 0 for row in results.rows for s in row.samples for turn in s.turns)
        and all(sample.rate > 0 and sample.waits_s for row in results.rows for sample in row.samples)
    )


def load_joined(paths: Sequence[Path]) -> Results:
    """Return the results of several commands as one. Ratios hold only within a run, so no contest may be in two."""
    joined = load_results(paths[0])
    for path in paths[1:]:
        part = load_results(path)
        inputs = joined.input or part.input, part.input or joined.input
        if (joined.machine, joined.versions, inputs[0]) != (part.machine, part.versions, inputs[1]):
            raise UsageError(f"{path}: its machine, versions or videos are not those of the files before it")
        if any(joined.settings[name] != part.settings[name] for name in ("device", "model")):
            raise UsageError(f"{path}: its --device or --model is not that of the files before it")
        if twice := joined.contests().keys() & part.contests().keys():
            raise UsageError(f"{path}: an earlier file holds {min(twice)} too. To set two runs side by side, --compare")
        for name in ("seconds", "warmup", "repeats"):
            joined.settings[name] = min(joined.settings[name], part.settings[name])
        joined.command += f"; {part.command}"
        joined.input, joined.complete = inputs[0], joined.complete and part.complete
        joined.rows += part.rows
        joined.notes += [note for note in part.notes if note not in joined.notes]
    return joined


def write_whole(path: Path, text: str) -> None:
    """Write a file so that an interruption leaves the old one or the new one."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        path.write_text(text, encoding="utf-8", errors="replace")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8", errors="replace")
    os.replace(partial, path)
