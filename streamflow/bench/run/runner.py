"""Watching over one run from outside: its memory, its progress, and its end, however that comes."""

import contextlib
import os
import pickle
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from streamflow.bench.results import Sample
from streamflow.bench.run import trial
from streamflow.bench.run.launcher import Launcher, stop_group
from streamflow.bench.run.trial import RunResult, RunSpec

_READING_EVERY_S = 1.0  # a reading of memory costs milliseconds of the cores under test
_CLEAN_UP_S = 3.0


class Reading(NamedTuple):
    """The timed part of a run, so far."""

    units: float
    wait_s: float
    cpu_s: float
    measured_s: float
    memory_bytes: int


def supervise(
    launcher: Launcher, job: RunSpec, folder: Path, timeout_s: float, on_reading: Callable[[Reading], None] | None
) -> RunResult:
    """Run `job` in the empty `folder`, and leave no process of it behind."""
    (folder / "job").write_bytes(pickle.dumps(job))
    (folder / "progress").write_bytes(bytes(8 * trial.PLACES))
    progress = trial.open_progress(folder)
    leader, code = launcher.start(folder), None
    seen: set[psutil.Process] = set()
    peak, delivered, moved_at, read_at = 0, 0.0, time.monotonic(), time.monotonic()

    def read(sample: Sample | None = None) -> int:
        # The launcher counts too: it holds half of the pages that the run shares with it.
        tree = trial.process_tree(psutil.Process(launcher.pid))
        seen.update(tree[1:])
        memory = sum(map(_memory_bytes, tree))
        if on_reading and tree[1:]:
            units, wait_s, measured_s, cpu_at_start = progress[trial.TIMED_UNITS :].tolist()
            cpu_s = trial.tree_cpu_seconds(tree[1]) - cpu_at_start if units else 0.0
            on_reading(Reading(units, wait_s, sample.cpu_s if sample else cpu_s, measured_s, memory))
        return memory

    try:
        while not (folder / "outcome").exists():
            if (code := launcher.exit_code(0.05)) is not None:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                return RunResult("crashed", f"its process {how}")
            now = time.monotonic()
            if progress[trial.DELIVERED] != delivered:
                delivered, moved_at = progress[trial.DELIVERED], now
            if now - moved_at > timeout_s + job.step_s:
                os.kill(leader, signal.SIGUSR1)
                time.sleep(0.1)
                return RunResult(
                    "hung", f"no batch came for {timeout_s:g} s, after {delivered:.0f} had (see --timeout)"
                )
            if now - read_at >= _READING_EVERY_S:
                peak, read_at = max(peak, read()), now
        outcome: RunResult = pickle.loads((folder / "outcome").read_bytes())
        peak = max(peak, read(outcome.sample))
        if outcome.sample:
            outcome.sample.memory_bytes = peak
        launcher.release()
        code = launcher.exit_code(_CLEAN_UP_S)
        return outcome
    finally:
        seen.update(trial.process_tree(psutil.Process(launcher.pid))[1:])
        _stop(leader, seen)
        if code is None:
            launcher.exit_code(None)


def _stop(leader: int, processes: set[psutil.Process]) -> None:
    # SIGTERM comes first because multiprocessing's tracker ignores it, and lives on to unlink shared memory.
    for how in (signal.SIGTERM, signal.SIGKILL):
        stop_group(leader, how)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(how)
        deadline = time.monotonic() + 1
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _memory_bytes(process: psutil.Process) -> int:
    """Return the proportional set size, which counts a page that processes share once."""
    try:
        memory = process.memory_full_info() if psutil.LINUX else process.memory_info()
    except psutil.Error:
        return 0
    return int(getattr(memory, "pss", memory.rss))
