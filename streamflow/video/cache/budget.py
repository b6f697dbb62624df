"""The byte budget of a cache folder, shared by every process that uses it, and what gives way when it is spent."""

import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from streamflow.forks import ProcessBound

ENTRY_SUFFIX = ".frames"
IDLE_S = 24 * 3600.0
LOCK_TIMEOUT_S = 1.0

_LEDGER = struct.Struct("<qq")  # the bytes in use, and the same inverted, which shows damage
_IN_USE = "in-use"


class Budget(ProcessBound):
    """Counts the bytes under `root` in a locked ledger file.

    Frames in use are never evicted: under shuffling, the frames already there are as likely to be asked for as
    the one that would replace them, and LRU would drop each just before its turn.
    """

    def __init__(self, root: str, max_bytes: int, started: float) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._started = started
        self._threads = threading.Lock()
        self._ledger = -1
        self._used = 0
        self._marked: dict[str, float] = {}
        self._stale: list[str] = []
        self._next_recount = 0.0

    def after_fork(self) -> None:
        self._threads = threading.Lock()  # the ledger is opened anew for each use

    def mark_in_use(self, group: str) -> None:
        """Tell other jobs that the settings whose frames are in the folder `group` are still wanted."""
        now = time.monotonic()
        if now >= self._marked.get(group, 0.0):
            self._marked[group] = now + 0.5
            with suppress(OSError):
                os.makedirs(group, exist_ok=True)
                os.close(os.open(f"{group}/{_IN_USE}", os.O_WRONLY | os.O_CREAT, 0o666))
                os.utime(f"{group}/{_IN_USE}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, which the other methods need, and which the system frees when its holder dies."""
        import fcntl

        with self._threads:
            # Opened anew each time, since the folder may have been emptied to clear the cache.
            self._ledger = open_for_writing(f"{self._root}/ledger")
            try:
                deadline = time.monotonic() + LOCK_TIMEOUT_S
                while True:
                    try:
                        fcntl.flock(self._ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    except BlockingIOError:
                        if time.monotonic() > deadline:  # a job suspended with Ctrl-Z must not stop the others
                            raise TimeoutError("another job holds the lock") from None
                        time.sleep(0.0002)
                try:
                    self._read_ledger()
                    yield
                finally:
                    fcntl.flock(self._ledger, fcntl.LOCK_UN)  # closing isn't enough if a fork has a copy
            finally:
                os.close(self._ledger)

    def make_room(self, size: int) -> bool:
        """Return whether `size` more bytes fit, after removing as many stale entries as that takes."""
        if size + _LEDGER.size > self._max_bytes:
            return False
        if self._used + size > self._max_bytes and time.monotonic() >= self._next_recount:
            self._recount()
        while self._used + size > self._max_bytes:
            if not self._stale:
                return False
            path = self._stale.pop()
            with suppress(FileNotFoundError, PermissionError):
                if self._is_abandoned(os.path.dirname(path)) or self._is_idle(os.stat(path).st_mtime):
                    self.remove(path)
        return True

    def add(self, size: int) -> None:
        """Count `size` more bytes. Add before a file grows and subtract after it shrinks, so a kill errs high."""
        self._used += size
        os.pwrite(self._ledger, _LEDGER.pack(self._used, ~self._used), 0)

    def remove(self, path: str) -> None:
        """Delete an entry. Frames that a reader has mapped stay readable until it lets go."""
        size = os.stat(path).st_size
        os.unlink(path)
        self.add(-size)

    def recount_when_full(self) -> None:
        """Note that files changed behind the ledger's back."""
        self._next_recount = 0.0

    def _read_ledger(self) -> None:
        data = os.pread(self._ledger, _LEDGER.size, 0)
        self._used, inverted = _LEDGER.unpack(data) if len(data) == _LEDGER.size else (0, 0)
        if self._used != ~inverted or self._used < 0:
            self._recount()

    def _recount(self) -> None:
        """Count the files anew, and list those that may go, with the longest unused last."""
        began = time.monotonic()
        used, stale = _LEDGER.size, []
        for group in os.listdir(self._root):
            abandoned = self._is_abandoned(folder := f"{self._root}/{group}")
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as files:
                for file in files:
                    if file.name.endswith(ENTRY_SUFFIX):
                        status = file.stat()
                        used += status.st_size
                        if abandoned or self._is_idle(status.st_mtime):
                            stale.append((abandoned, -status.st_mtime, file.path))
        self._stale = [path for _, _, path in sorted(stale)]
        self.add(used - self._used)
        now = time.monotonic()
        self._next_recount = now + max(10.0, 200 * (now - began))

    def _is_abandoned(self, group: str) -> bool:
        """Return whether nobody has used a group's settings since this cache was set up."""
        try:
            return group not in self._marked and os.stat(f"{group}/{_IN_USE}").st_mtime < self._started
        except OSError:
            return True

    def _is_idle(self, last_used: float) -> bool:
        return last_used < min(self._started, time.time() - IDLE_S)


def open_for_writing(path: str) -> int:
    """Return a descriptor of the file at `path`, making it and its folders if need be."""
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
