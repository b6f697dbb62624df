"""Ends an FFmpeg call that waits for the network, from another thread.

PyAV has no call for this. All that ends a blocked open or read is its time-out, which it checks ten times a second
against `time.monotonic`. So while a camera is read, that one PyAV module gets a clock that a thread can put forward
for itself. Every other thread reads the true clock through it. A PyAV that this was not made for is left alone, and
its calls then end at their own time-outs.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

import av
import av.container.core

from streamflow.forks import ForkSafeLock

_MADE_FOR = ("17.", "18.", "19.")


class _ThreadTime(threading.local):
    def __init__(self) -> None:
        self.monotonic = time.monotonic

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


_time = _ThreadTime()
_leaps = itertools.count(10**7, 10**7)  # seconds, and more than any time-out
_lock = ForkSafeLock()
_threads: set[int] = set()


class Interrupter(threading.Event):
    """Once it is set, each PyAV time-out in the thread that is `watched` expires."""

    def __init__(self) -> None:
        super().__init__()
        self._clock: dict[str, Any] = {}  # that thread's own attributes of `_time`

    def set(self) -> None:
        super().set()
        # Until now it is the plain clock, since FFmpeg asks the time at each read of a socket.
        self._clock["monotonic"] = lambda: time.monotonic() + next(_leaps)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        names = vars(av.container.core)
        self._clock = vars(_time)
        if self.is_set():
            self.set()
        with _lock:
            _threads.add(threading.get_ident())
            if av.__version__.startswith(_MADE_FOR) and names.get("time") is time:
                names["time"] = _time
        try:
            yield
        finally:
            self._clock, _time.monotonic = {}, time.monotonic
            with _lock:
                _threads.discard(threading.get_ident())
                if not _threads and names.get("time") is _time:
                    names["time"] = time
