"""One timed run of one loader, in a process of its own."""

import contextlib
import mmap
import os
import pickle
import time
import traceback
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from streamflow.bench.results import Sample
from streamflow.bench.run.delivery import CHECKED_BATCHES, FrameReceiver, ItemReceiver, Receiver, WrongBatchError
from streamflow.bench.run.loaders import Loader, import_place
from streamflow.bench.workloads.workload import ItemWorkload, Workload
from streamflow.errors import redact
from streamflow.system import usable_cores

FEWEST_TIMED_BATCHES = 4
LONGEST_STRETCH = 4  # times --seconds
_ROUNDS = 10
_MOST_WAITS = 1000
# The places in the file through which a run shows its progress.
DELIVERED, TIMED_UNITS, WAIT_S, MEASURED_S, CPU_AT_START, PLACES = range(6)


@dataclass(frozen=True)
class RunSpec:
    loader: Loader
    workload: Workload | ItemWorkload
    batches: int
    batch_units: int
    seconds: float
    warmup_s: float
    step_s: float = 0.0
    model: str | None = None
    export: bool = False
    period: int = 1  # a loader may deliver this many batches in one burst, so timing starts and ends between them

    def batches_in_a_round(self) -> float:
        """Return the batches that one job on every core makes. In `sequences` a job is hundreds of frames."""
        if isinstance(self.workload, ItemWorkload):
            return 0
        return min(self.workload.workers, usable_cores()) * self.batches / len(self.workload.runs)


@dataclass
class RunResult:
    status: str = "ok"
    problem: str = ""
    note: str = ""
    sample: Sample | None = None
    ran_out_after_s: float | None = None  # the list of clips was too short, and `sample` spans the whole run


class _RanOutError(Exception):
    pass


class Feed:
    """A loader's batches, timed."""

    def __init__(self, job: RunSpec, batches: Iterator[Any], receiver: Receiver, progress: "memoryview[float]") -> None:
        self.job, self.batches, self.receiver, self.progress = job, batches, receiver, progress
        self.count = self.next_to_inspect = 0
        self.frames: Any = None
        self.waits = array("d")

    def take(self) -> float:
        """Take one batch, and return the wait for it."""
        if self.count == self.job.batches:
            raise _RanOutError
        self.frames = None
        start = time.perf_counter()
        try:
            self.frames = self.receiver.receive(next(self.batches))
        except StopIteration:
            raise WrongBatchError(
                f"it stopped after {self.count} of the workload's {self.job.batches} batches"
            ) from None
        wait = time.perf_counter() - start
        self.waits.append(wait)
        if self.count == self.next_to_inspect:
            self.next_to_inspect = self.receiver.inspect(self.count)
        self.progress[DELIVERED] = self.count = self.count + 1
        return wait

    def window(self, seconds: float, fewest: int, step: Callable[[Any], None] | None, *, timed: bool) -> Sample:
        """Take batches for `seconds`, and on to one that wasn't ready yet, so that the queue ends as it began."""
        progress, units, step_s, wait_s, count = self.progress, self.job.batch_units, 0.0, 0.0, 0
        # What the workers have half done differs between the two ends, so it must be a small part of the whole.
        enough = _ROUNDS * self.job.batches_in_a_round() if timed else 0
        cpu_at_start = tree_cpu_seconds(psutil.Process())
        if timed:
            progress[CPU_AT_START] = cpu_at_start
        _synchronize(self.job.workload.device)
        start = time.perf_counter()
        while True:
            wait = self.take()
            count, wait_s, now = count + 1, wait_s + wait, time.perf_counter()
            if step is not None:
                step(self.frames)
                now, before = time.perf_counter(), now
                step_s += now - before
            if timed:
                progress[TIMED_UNITS], progress[WAIT_S], progress[MEASURED_S] = count * units, wait_s, now - start
            if now - start >= seconds * (1 if count >= enough else LONGEST_STRETCH) and count >= fewest:
                if self.job.period > 1:
                    if self.count % self.job.period == 0:
                        break
                elif step is not None or wait >= wait_s / count / 2:
                    break
        _synchronize(self.job.workload.device)
        elapsed = time.perf_counter() - start
        cpu_s = tree_cpu_seconds(psutil.Process()) - cpu_at_start
        return Sample(count * units, count, elapsed, wait_s, step_s, cpu_s, _thinned(self.waits[-count:]))


def run_trial(folder: Path, gate: int) -> None:
    """Run the job in `folder`, and leave its outcome there. The clean-up that follows may hang without harm."""
    job: RunSpec = pickle.loads((folder / "job").read_bytes())
    outcome = RunResult()
    with contextlib.ExitStack() as clean_up:
        try:
            _measure(job, folder, outcome, clean_up)
        except WrongBatchError as error:
            outcome.status, outcome.problem = "wrong frames", str(error)
        except BaseException as error:
            traceback.print_exc()
            absent = isinstance(error, ModuleNotFoundError)
            outcome.status = "not installed" if absent else "crashed"
            lines = redact(str(error)).strip().splitlines()
            relayed = any("Traceback (most recent call last)" in line for line in lines)  # from a worker process
            outcome.problem = (lines[-1] if relayed else ": ".join([type(error).__name__, *lines[:1]]))[:300]
        (folder / "outcome.new").write_bytes(pickle.dumps(outcome))
        os.replace(folder / "outcome.new", folder / "outcome")
        os.read(gate, 1)  # the command first takes its last reading of memory and metrics


def _measure(job: RunSpec, folder: Path, outcome: RunResult, clean_up: contextlib.ExitStack) -> None:
    workload, loader = job.workload, job.loader
    module = import_place(loader.place, folder)
    build = getattr(module, loader.function, None)
    if not callable(build):
        raise TypeError("the file defines no build(workload)")
    if callable(describe := getattr(module, "describe", None)):
        outcome.note = str(describe(workload))
    step, trainer = (lambda _: time.sleep(job.step_s)) if job.step_s else None, None
    if job.model and isinstance(workload, Workload):
        from streamflow.bench.run.model import Trainer

        step = trainer = Trainer(job.model, workload, folder)
    _synchronize(workload.device)  # the CUDA context starts off the clock

    cpu_at_start, start = tree_cpu_seconds(psutil.Process()), time.perf_counter()
    source = build(workload)
    if job.export:
        from streamflow.bench.run.metrics import export_from_run

        source = export_from_run(source, loader.name, folder)
    batches = iter(source)
    for closable in (source, batches):
        clean_up.callback(getattr(closable, "close", lambda: None))
    feed = Feed(job, batches, _receiver(job, folder), open_progress(folder))
    feed.take()
    first_batch_s = time.perf_counter() - start
    try:
        # With no step in the warm-up, whatever was prefetched is used up before the clock starts.
        if loader.role != "model":
            feed.window(job.warmup_s, CHECKED_BATCHES - 1, None, timed=False)
        sample = feed.window(job.seconds, FEWEST_TIMED_BATCHES, step, timed=True)
        if trainer and loader.role == "model":
            sample.alone_rate = trainer.inference_rate(job.seconds / 2) * job.batch_units
        elif trainer:
            feed.window(job.warmup_s, 1, None, timed=False)
            sample.alone_rate = feed.window(job.seconds / 2, FEWEST_TIMED_BATCHES, None, timed=False).rate
    except _RanOutError:
        _synchronize(workload.device)
        elapsed, cpu_s = time.perf_counter() - start, tree_cpu_seconds(psutil.Process()) - cpu_at_start
        sample = Sample(feed.count * job.batch_units, feed.count, elapsed, elapsed, 0.0, cpu_s, _thinned(feed.waits))
        outcome.ran_out_after_s = elapsed
    sample.first_batch_s, sample.delivered_batches = first_batch_s, feed.count
    outcome.sample = sample
    feed.receiver.inspect(feed.count - 1, last=True)


def _receiver(job: RunSpec, folder: Path) -> Receiver:
    if job.loader.role in ("limit", "model"):
        return Receiver()
    if isinstance(job.workload, ItemWorkload):
        return ItemReceiver(job.workload)
    return FrameReceiver(job.workload, folder / "evidence")


def open_progress(folder: Path) -> "memoryview[float]":
    with (folder / "progress").open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def process_tree(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def tree_cpu_seconds(root: psutil.Process) -> float:
    total = 0.0
    for process in process_tree(root):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # its own time, and that of the children it has reaped
    return total


def _synchronize(device: str) -> None:
    if device != "cpu":
        import torch

        torch.cuda.synchronize(device)


def _thinned(waits: "array[float]") -> list[float]:
    """Return the waits, or evenly spaced quantiles of them when there are too many to store."""
    kept = waits if len(waits) <= _MOST_WAITS else np.quantile(waits, np.linspace(0, 1, _MOST_WAITS))
    return [round(float(wait), 8) for wait in kept]
