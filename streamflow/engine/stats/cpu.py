"""How much CPU time this process, and the whole machine, use while a pipeline runs."""

import os
import time

import psutil


def machine_cpu_s() -> float:
    """Return the time that all programs have kept busy the cores that this one may use, or 0 if that is hidden."""
    try:
        cores = psutil.cpu_times(percpu=True)
    except OSError:
        return 0.0
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return sum(core.user + core.system + getattr(core, "nice", 0) for at, core in enumerate(cores) if at in allowed)


class CpuMeter:
    def __init__(self) -> None:
        # The totals of the runs that are over, and the clocks at the start of this one. Replaced as one, for readers.
        self._state: tuple[tuple[float, float], tuple[float, float] | None] = (0.0, 0.0), None

    def switch(self, *, running: bool) -> None:
        self._state = self.read(), _clocks() if running else None

    def read(self) -> tuple[float, float]:
        """Return the seconds of this process and of the machine."""
        before, start = self._state
        if start is None:
            return before
        now = _clocks()
        return before[0] + now[0] - start[0], before[1] + (max(0.0, now[1] - start[1]) if start[1] else 0.0)


def _clocks() -> tuple[float, float]:
    return time.process_time(), machine_cpu_s()
