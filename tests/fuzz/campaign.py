"""Runs a range of cases, and starts a new worker after each failure."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Findings(NamedTuple):
    cases: int
    cpu_s: float
    failures: dict[int, str]


def fuzz(name, first=0, *, cases=10**12, seconds=math.inf):
    deadline, failures, cpu_s, following = time.time() + seconds, {}, 0.0, first
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "STREAMFLOW_CACHE_DIR": f"{folder}/cache", "PYTHONPATH": str(ROOT)}
        progress, log = Path(folder, "case"), Path(folder, "log")
        while following < first + cases and time.time() < deadline:
            progress.unlink(missing_ok=True)
            command = [sys.executable, "-m", "tests.fuzz.worker", name, *map(str, (following, first + cases, deadline))]
            with log.open("w") as output:
                worker = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
            try:
                _, status, usage = os.wait4(worker.pid, 0)  # it limits the time of each case itself
                worker.returncode = status = os.waitstatus_to_exitcode(status)
            finally:
                worker.kill()
            cpu_s += usage.ru_utime + usage.ru_stime
            said = log.read_text(errors="replace")[-2000:]
            if not progress.exists():
                assert not status, said
                break
            following = int(progress.read_text()) + 1
            if status:
                failures[following - 1] = f"{signal.strsignal(-status)}\n{said}" if status < 0 else said
    return Findings(following - first, cpu_s, failures)
