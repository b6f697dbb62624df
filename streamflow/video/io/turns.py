"""Letting one thread make a thing while the others wait for the result."""

import threading
from weakref import WeakValueDictionary

from streamflow.forks import ProcessBound


class Turns(ProcessBound):
    """Has a lock for each key, for as long as some thread holds on to it."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # a finalizer may come back here
        self._turns: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def of(self, key: str) -> "threading.Lock":
        with self._lock:
            return self._turns.setdefault(key, threading.Lock())
