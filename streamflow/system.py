"""What this process may use of the machine."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """Return the number of cores that CPU affinity and the cgroup quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(cores, cgroup_cores(Path("/sys/fs/cgroup"), _own_cgroup()))))


def cgroup_cores(root: Path, group: str) -> float:
    """Return the tightest CPU quota on `group` and its parents, in cores, or infinity."""
    own = root / group.lstrip("/")
    limits = [_words(folder / "cpu.max") for folder in (own, *own.parents) if folder.is_relative_to(root)]
    limits.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if len(limit) == 2 and limit[0].isdigit()]
    return min(quotas, default=math.inf)


@contextlib.contextmanager
def same_priority() -> Iterator[None]:
    """Put this thread's scheduling back afterwards.

    Run as root, the SVT-AV1 encoder leaves its caller at real-time priority. Every process that the thread then
    starts inherits that, and starves all others.
    """
    if not hasattr(os, "sched_getscheduler"):
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, parameters)


def cache_folder() -> Path:
    """Return the folder for what streamflow can make again: `STREAMFLOW_CACHE_DIR`, or the user's cache."""
    if chosen := os.environ.get("STREAMFLOW_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "streamflow"


def _own_cgroup() -> str:
    return next((word[3:] for word in _words(Path("/proc/self/cgroup")) if word.startswith("0::")), "/")


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
