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

_LEAP_S = 10**7
_MADE_FOR = ("18.", "19.")


class _ThreadTime(threading.local):
    def __init__(self) -> None:
        self.monotonic = time.monotonic

    def __getattr__(self, name: str) -> Any:
        return getattr(time, name)


_time = _ThreadTime()
_lock = ForkSafeLock()
_threads: set[int] = set()


@contextlib.contextmanager
def interrupted_by(stop: threading.Event) -> Iterator[None]:
    """Make each PyAV time-out in this thread expire as soon as `stop` is set."""
    leaps = itertools.count(_LEAP_S, _LEAP_S)
    _time.monotonic = lambda: time.monotonic() + (next(leaps) if stop.is_set() else 0)
    names = vars(av.container.core)
    with _lock:
        _threads.add(threading.get_ident())
        if av.__version__.startswith(_MADE_FOR) and names.get("time") is time:
            names["time"] = _time
    try:
        yield
    finally:
        _time.monotonic = time.monotonic
        with _lock:
            _threads.discard(threading.get_ident())
            if not _threads and names.get("time") is _time:
                names["time"] = time
