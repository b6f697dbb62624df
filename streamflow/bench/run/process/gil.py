"""The share of a loader's CPU time that holds the GIL, sampled from outside by py-spy if that is installed."""

import logging
import os
import re
import shutil
import subprocess
import sys
import time

from streamflow.bench.run.process.loader_process import LoaderProcess

log = logging.getLogger("streamflow.bench")

_RATE = 400
_START_S = 10


def find_sampler() -> str | None:
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def sample_gil_share(sampler: str, process: LoaderProcess, seconds: int) -> float | None:
    """Let a stopped run go on for `seconds` and return the share, or None if the system allows no sampling."""
    command = [sampler, "record", "--gil", "--idle", "--nonblocking", "--subprocesses", "--function", "--format=raw"]
    command += [f"--rate={_RATE}", f"--duration={seconds}", f"--pid={process.family.leader.pid}"]
    command += [f"--output={process.folder / 'stacks'}"]
    process.resume()
    began_at, cpu_s = time.monotonic(), process.family.cpu_seconds()
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=3 * seconds + _START_S)
        printed = done.stdout + done.stderr
    except (OSError, subprocess.TimeoutExpired) as error:
        printed = str(error)
    busy_cores = (process.family.cpu_seconds() - cpu_s) / (time.monotonic() - began_at)
    process.pause()
    if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", printed)) or busy_cores <= 0:
        log.info("py-spy could not sample %s: %s", process.spec.loader.name, printed[-500:])
        return None
    # An error is a stack that changed while it was read, so its thread held the GIL.
    return min(1.0, (int(counts[1]) + int(counts[2])) / (_RATE * seconds) / busy_cores)
