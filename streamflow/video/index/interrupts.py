"""Scanning a file without losing a Ctrl-C.

PyAV drops a `KeyboardInterrupt` that comes while it builds an exception of its own, which it does at the end of every
file. Python runs signal handlers only in the main thread, so that thread waits while another scans.
"""

import _thread
import contextvars
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from streamflow.errors import StreamflowError
from streamflow.video.io.storage import Storage
from streamflow.video.limits import rule_out_low_memory

T = TypeVar("T")

_WAIT_AFTER_INTERRUPT_S = 1.0  # a request to a server may take longer, and then ends by itself


class _Stoppable(Storage):
    def __init__(self, storage: Storage) -> None:
        self.name, self.size, self.remote = storage.name, storage.size, storage.remote
        self.stream = storage.stream
        self._storage = storage
        self._stopped = False

    def read(self, offset: int, count: int) -> bytes:
        if self._stopped:
            raise StreamflowError(f"The scan of {self.name} was interrupted.")
        return self._storage.read(offset, count)

    def expect(self, spans: Iterable[tuple[int, int]]) -> None:
        self._storage.expect(spans)

    def close(self) -> None:
        self._stopped = True


def off_the_main_thread(scan: Callable[[Storage], T], storage: Storage) -> T:
    if threading.current_thread() is not threading.main_thread():
        return scan(storage)
    rule_out_low_memory()  # a thread that can't allocate its own variables ends the process
    stoppable, running = _Stoppable(storage), threading.Lock()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(scan(stoppable))
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    try:
        try:
            # Not a `Thread`: freeing one runs a callback, and an interrupt in that is dropped as well.
            _thread.start_new_thread(contextvars.copy_context().run, (run,))
        except RuntimeError:  # no more threads, or Python is ending
            run()
        running.acquire()
    except BaseException:
        stoppable.close()
        if not results and not errors:
            running.acquire(timeout=_WAIT_AFTER_INTERRUPT_S)
        raise
    if errors:
        raise errors.pop()
    return results[0]
