"""A process and all that it starts, to be stopped, continued, measured and ended as one."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

_MAPPING = re.compile(rb"^\w+-\w+ .(.).(.) .*?^Pss: +(\d+).*?^Private_Dirty: +(\d+).*?^Anonymous: +(\d+)", re.M | re.S)


class ProcessFamily:
    """The first process leads a group. Those that leave the group, as streamflow's workers do, are followed too."""

    def __init__(self, leader: int) -> None:
        self.leader = psutil.Process(leader)
        self.members = {self.leader}
        self._newest_seen = b""

    def look_for_members(self) -> bool:
        """Return whether there are new ones."""
        # The search takes milliseconds, which Linux can save us: it tells the id of the newest process or thread.
        with contextlib.suppress(OSError, IndexError):
            newest, self._newest_seen = self._newest_seen, Path("/proc/loadavg").read_bytes().split()[4]
            if newest == self._newest_seen and int(newest) >= 2:  # a sandbox may always say 0
                return False
        with contextlib.suppress(psutil.Error):
            if new := set(self.leader.children(recursive=True)) - self.members:
                self.members |= new
                return True
        return False

    def send(self, how: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.leader.pid, how)
        for member in self.members - {self.leader}:
            with contextlib.suppress(psutil.Error):
                member.send_signal(how)

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self.members:
            with contextlib.suppress(psutil.Error, OSError):
                user, system, *reaped = member.cpu_times()[:4]
                # Those count hundredths of a second. This is Linux's number for the exact clock of a process.
                total += sum(reaped) + (time.clock_gettime(~member.pid << 3 | 2) if psutil.LINUX else user + system)
        return total

    def memory_bytes(self) -> int:
        """Return the memory that it has taken since it was forked, with what its members share counted once.

        Python, torch and the libraries' code are left out, since they differ between environments.
        """
        total = 0
        for member in self.members:
            with contextlib.suppress(psutil.Error, OSError):
                total += _taken_bytes(member, inherited_from=member.parent() if member == self.leader else None)
        return total

    @property
    def is_alive(self) -> bool:
        return any(map(_is_alive, self.members))


def end_families(families: Sequence[ProcessFamily]) -> None:
    for family in families:
        family.look_for_members()
    # SIGTERM comes first because multiprocessing's tracker ignores it, and lives on to unlink shared memory.
    for how in (signal.SIGTERM, signal.SIGKILL):
        for family in families:
            family.send(how)
            family.send(signal.SIGCONT)
        deadline = time.monotonic() + 1
        while any(family.is_alive for family in families) and time.monotonic() < deadline:
            time.sleep(0.01)


def _taken_bytes(process: psutil.Process, inherited_from: psutil.Process | None) -> int:
    if not psutil.LINUX:
        return int(process.memory_full_info().uss)
    shared = dirty = anonymous = 0
    for writable, kind, *sizes in _MAPPING.findall(Path(f"/proc/{process.pid}/smaps").read_bytes()):
        if kind == b"s":
            shared += int(sizes[0]) * (writable == b"w")
        else:
            dirty, anonymous = dirty + min(int(sizes[1]), int(sizes[2])), anonymous + int(sizes[2])
    if inherited_from is None:
        return 1024 * (shared + dirty)
    parent = inherited_from.memory_info()  # what the leader filled before it forked its workers is private to nobody
    return 1024 * shared + max(0, 1024 * anonymous - (parent.rss - parent.shared))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
