"""What a forked child, such as a DataLoader's worker, does with the things of its parent.

A child has copies of the parent's objects but none of its threads, and it shares the parent's connections, file
positions and mappings. Using such an object gives wrong results, and even freeing it may wait for ever for a thread.
"""

import ctypes
import os
import threading
import weakref
from functools import partial
from typing import Any, Self

_living: "dict[int, weakref.ref[ProcessBound]]" = {}
_forking = threading.local()


class ProcessBound:
    """The base of whatever owns a thread, process, decoder, lock, connection, file position or mapping.

    In a forked child, the values that its attributes had at the fork are never freed, and `after_fork` is called.
    """

    inherited = False  # whether its attributes are another process's, so that it must touch none of them

    def __new__(cls, *_: Any, **__: Any) -> Self:
        self = super().__new__(cls)
        # No Python code runs in this callback, where a Ctrl-C would be lost.
        _living[id(self)] = weakref.ref(self, partial(_living.pop, id(self)))
        return self

    def before_fork(self) -> None:
        """Called in the parent, in the thread that is about to fork."""

    def after_fork(self) -> None:
        """Override this to go on working in the child: assign new attributes, and call nothing on the old ones.

        It runs in every child, before any other code, so it leaves whatever is costly to the first use.
        Another thread may have been anywhere in the object's methods, `__init__` included.
        """
        self.inherited = True


class ForkGuard(ProcessBound):
    """While this lives, a forked child never frees `value`, an object of another library that has threads.

    A function that has such an object in a local variable keeps one of these in another. An error's traceback holds
    the locals, and may be garbage at the time of a fork.
    """

    def __init__(self, value: object) -> None:
        self._value = value


class ForkSafeLock(ProcessBound):
    """A reentrant lock that is free in a forked child. What it guards must be sound at every step."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _alive() -> list[ProcessBound]:
    return [owner for reference in _living.copy().values() if (owner := reference()) is not None]


def _hold() -> None:
    # Before our turn comes in the child, Python frees the other threads' locals and may collect garbage.
    _forking.held = _alive()
    for owner in _forking.held:
        owner.before_fork()


def _let_go() -> None:
    _forking.held = None


def _abandon() -> None:
    owners = _alive()
    # A reference that is never given back, since at exit Python would free what a global holds.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(vars(owner)) for owner in owners]))
    for owner in owners:
        owner.after_fork()
    _let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_let_go, after_in_child=_abandon)
