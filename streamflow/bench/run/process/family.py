"""A process and all that it starts, to be stopped, continued, measured and ended as one."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import psutil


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
            with contextlib.suppress(psutil.Error):
                total += sum(member.cpu_times()[:4])  # its own time, and that of the children it has reaped
        return total

    def memory_bytes(self) -> int:
        """Return the leader's resident memory and what only each other holds, which no other family can dilute."""
        total = 0
        for member in self.members:
            with contextlib.suppress(psutil.Error):
                total += member.memory_info().rss if member == self.leader else member.memory_full_info().uss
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


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
