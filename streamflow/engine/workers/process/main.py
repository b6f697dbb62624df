"""The program of a worker process."""

import contextlib
import functools
import multiprocessing.spawn
import os
import signal
import sys
import threading
import time
import weakref
from multiprocessing.connection import Connection
from typing import Any

from streamflow.engine.runtime.buffers import Lease
from streamflow.engine.workers.process import guard, pickling
from streamflow.engine.workers.process.shared_memory import MappedRange, SharedFile, window_around
from streamflow.engine.workers.work import Work, perform
from streamflow.errors import UsageError

_PARENT_CHECK_S = 0.2


def main() -> None:
    connection, memory, parent = (int(argument) for argument in sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.set_inheritable(connection, False)  # or a child of the user's function would hide this worker's death
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    os.set_inheritable(memory, False)
    try:
        Worker(Connection(connection), SharedFile(memory)).serve()
    except (EOFError, ConnectionError):
        return


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_S)
    os.killpg(0, signal.SIGKILL)  # its own group, with whatever the user's function started


class Worker:
    def __init__(self, connection: Connection, shared: SharedFile) -> None:
        self._connection = connection
        self._window = functools.cache(functools.partial(MappedRange, shared))
        self._leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self._work: Work | None = None
        self._script: dict[str, str] | None = None
        self._script_loaded = False

    def serve(self) -> None:
        self._connection.send(("started",))
        while True:
            match self._connection.recv():
                case ("prepare", surroundings, script):
                    self._script = script
                    multiprocessing.spawn.prepare(surroundings)
                case ("run", work, tasks):
                    reply = self._run(work, tasks)
                    # The parent must not reuse the blocks that the user's function has kept a view of.
                    self._connection.send(("done", reply, list(self._leases)))
                case ("import", work):
                    with contextlib.suppress(BaseException):  # the first call raises it again, to somebody
                        self._load(work)
                case ("finish",) if self._work is not None:
                    self._work.close()
                    self._work = None
                case ("exit",):
                    return

    def _run(self, work: bytes | None, tasks: bytes) -> bytes:
        try:
            if work is not None:
                self._work = self._load(work)
            assert self._work is not None
            outcomes = perform(self._work, self._load(tasks))
        except BaseException as error:
            return self._dump(pickling.PackedError(error))
        finally:
            sys.stdout.flush()
        return pickling.dump_outcomes(outcomes, self._dump)

    def _dump(self, value: Any) -> bytes:
        return pickling.Pickler(lambda lease: self._leases.get(lease.block.offset) is lease, self._ask).dumps(value)

    def _load(self, data: bytes) -> Any:
        return pickling.Unpickler(data, self._find, self._load_script).load()

    def _ask(self, nbytes: int) -> Lease:
        self._connection.send(("lease", nbytes))
        return self._find(*self._connection.recv())

    def _find(self, offset: int, size: int) -> Lease:
        return self._leases.setdefault(
            offset, Lease(self._window(*window_around(offset, size)).block(offset, size), None)
        )

    def _load_script(self) -> None:
        """Import the user's script, but only when a function or class of it is needed: it may well import torch."""
        if self._script_loaded:
            return
        if self._script is None:
            raise UsageError(
                "a function or class that was defined in a notebook or at the prompt can't be pickled for a worker "
                'process. Move it into a module, or use executor="thread".'
            )
        with guard.importing_script():
            multiprocessing.spawn.prepare(self._script)
        self._script_loaded = True
