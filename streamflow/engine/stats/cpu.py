"""How much CPU time this process, and the whole machine, use while a pipeline runs."""

import os
import time
from typing import NamedTuple

import psutil

_LONGEST_CARRY_S = 0.4


def machine_cpu_s() -> float:
    """Return the time that all programs have kept busy the cores that this one may use, or 0 if that is hidden."""
    try:
        cores = psutil.cpu_times(percpu=True)
    except OSError:
        return 0.0
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return sum(core.user + core.system + getattr(core, "nice", 0) for at, core in enumerate(cores) if at in allowed)


class _CpuClocks(NamedTuple):
    wall_s: float
    process_s: float
    machine_s: float


class CpuMeter:
    def __init__(self) -> None:
        # The totals of the runs that are over, and the clocks at the start of this one. Replaced as one, for readers.
        self._state: tuple[tuple[float, float], _CpuClocks | None] = (0.0, 0.0), None
        self._latest = _CpuClocks(0.0, 0.0, 0.0)

    def switch(self, *, running: bool) -> None:
        self._latest = now = _read_clocks()
        self._state = self.read(), now if running else None

    def read(self) -> tuple[float, float]:
        """Return the seconds of this process and of the machine."""
        (process_s, machine_s), start = self._state
        if start is None:
            return process_s, machine_s
        # Asking the system gives up the GIL several times, which costs 5 ms each while a stage wants it. So a caller
        # who reads after every item gets the machine's time carried forward at its mean rate.
        now, latest = time.monotonic(), self._latest
        if now - latest.wall_s > min(_LONGEST_CARRY_S, (latest.wall_s - start.wall_s) / 2):
            self._latest = latest = _read_clocks()
        used_s = max(0.0, latest.machine_s - start.machine_s) if start.machine_s else 0.0
        carried = max(1.0, (now - start.wall_s) / max(1e-9, latest.wall_s - start.wall_s))
        return process_s + time.process_time() - start.process_s, machine_s + used_s * carried


def _read_clocks() -> _CpuClocks:
    machine_s = machine_cpu_s()
    return _CpuClocks(time.monotonic(), time.process_time(), machine_s)
