"""The parent's side of the process executor."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.runtime.buffers import Lease
from streamflow.engine.workers.backends import Backend
from streamflow.engine.workers.process import pickling
from streamflow.engine.workers.process.shared_memory import Loan, SharedBuffers
from streamflow.engine.workers.work import Outcomes, Task, Work
from streamflow.errors import UsageError, WorkerError, refusal
from streamflow.forks import ProcessBound

# Not `multiprocessing`: it would import the user's script in every worker, and leave its tracker process behind.
_PROGRAM = "import sys; sys.path[0] = sys.argv.pop(1); from streamflow.engine.workers.process.main import main; main()"
_PACKAGE_ROOT = str(Path(__file__).resolve().parents[4])
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_GRACE_S = 0.3


class _NotStarted(WorkerError):
    """No task is to blame for this."""


class WorkerProcess(ProcessBound):
    def __init__(self, buffers: SharedBuffers) -> None:
        self.started = False
        self.has_work = False
        self.busy = False
        self._buffers = buffers
        self._loans: dict[int, Loan] = {}  # by offset
        try:
            self._start()
        except OSError as error:
            raise _NotStarted(f"can't start a worker process: {error}") from error

    def _start(self) -> None:
        if (file := self._buffers.file) is None:
            raise _NotStarted("the pipeline has been closed")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            descriptors = theirs.fileno(), file.descriptor
            arguments = _PACKAGE_ROOT, *descriptors, os.getpid()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=_ONE_THREAD | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
            self._connection = Connection(ours.detach())
        self.tell("prepare", {"sys_path": sys.path, "sys_argv": sys.argv}, _find_script())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, work: bytes, tasks: list[Task]) -> Outcomes:
        try:
            payload = pickling.Pickler(self._adopt, self._lease).dumps(tasks)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UsageError(f"the item can't be pickled for a worker process: {error}") from error
        self.busy = True
        try:
            self.started = self.started or self._connection.recv() == ("started",)
            self._connection.send(("run", None if self.has_work else work, payload))
            while (message := self._connection.recv())[0] == "lease":
                memory, offset = self._lease(message[1]).block
                self._connection.send((offset, memory.size))
        except (EOFError, OSError):
            death = f"worker process {self._process.pid} {self._cause_of_death()}"
            raise (WorkerError(death) if self.started else _NotStarted(f"{death} as it started")) from None
        except BaseException:
            self.kill()  # it waits for an answer that will not come
            raise
        finally:
            self.busy = False
        _, reply, still_used = message
        loans = self._loans
        self._loans = {offset: loans[offset] for offset in still_used if offset in loans}
        outcomes = pickling.Unpickler(reply, lambda offset, size: loans[offset].lease, lambda: None).load()
        if isinstance(outcomes, BaseException):
            raise outcomes
        self.has_work = True
        return outcomes  # type: ignore[no-any-return]

    def tell(self, *message: Any) -> None:
        with contextlib.suppress(OSError):  # its death shows at the next call
            self._connection.send(message)

    def kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def hang_up(self) -> None:
        if self.busy:
            self.kill()
        else:
            self.tell("exit")  # closing is not enough while a forked child has a copy of the connection
            self._connection.close()

    def reap(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0.0, deadline - time.monotonic()))
        self.kill()
        self._process.wait()
        self._connection.close()
        self._loans = {}

    def _adopt(self, lease: Lease) -> bool:
        if lease.owner is self._buffers:
            self._loans[lease.block.offset] = self._buffers.lend(lease)
        return lease.owner is self._buffers

    def _lease(self, nbytes: int) -> Lease:
        self._adopt(lease := self._buffers.lease(nbytes))
        return lease

    def _cause_of_death(self) -> str:
        self.reap(time.monotonic() + _GRACE_S)
        code = self._process.returncode
        if code >= 0:
            return f"exited with status {code}"
        hint = ", perhaps by the system for lack of memory" if code == -signal.SIGKILL else ""
        names = {each.value: each.name for each in signal.Signals}
        return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


class StageProcesses:
    """The processes of one stage. They outlive an epoch that ran to its end."""

    def __init__(self, buffers: SharedBuffers) -> None:
        self.members: dict[int, WorkerProcess] = {}
        self._buffers = buffers
        self._lock = threading.Lock()
        self._closed = False

    def member(self, worker: int) -> WorkerProcess:
        with self._lock:
            if self._closed:
                raise WorkerError("the pipeline has been closed")
            known = self.members.get(worker)
            if known is not None and not known.has_work and not known.alive:  # died between epochs: nothing is lost
                known.reap(0)
                known = None
            if known is None:
                known = self.members[worker] = WorkerProcess(self._buffers)
            return known

    def close(self) -> None:
        with self._lock:
            self._closed = True
            members, self.members = list(self.members.values()), {}
        try:
            for member in members:
                member.hang_up()
            deadline = time.monotonic() + _GRACE_S
            for member in members:
                member.reap(deadline)
        except BaseException:  # Ctrl-C
            for member in members:
                member.reap(0)
            raise


class ProcessBackend(Backend):
    label = "process"
    sticky = True
    call_cost_s = 200e-6

    def __init__(self, work: Work, context: StageContext, *, start_together: int) -> None:
        """So many workers start at the first call. The others start each at its own."""
        super().__init__(work)
        self._start_together = start_together
        if not hasattr(os, "killpg"):
            raise refusal(context.name, 'executor="process" needs Linux or macOS. Use "thread" here')
        self._resources = context.run.resources
        self._stage = context.name
        self._processes: StageProcesses | None = None
        self._pickled = b""
        self._interrupted = False
        self._lock = threading.Lock()

    def row_buffers(self) -> SharedBuffers:
        return self._resources.keep("shared buffers", SharedBuffers)

    def run(self, worker: int, tasks: list[Task]) -> Outcomes:
        try:
            return self._call(worker, tasks)
        except WorkerError as error:
            if self._interrupted or self.work.after_crash(tasks[0], error) is None:
                raise
        # The death may have had nothing to do with this task, so it gets one more try, alone.
        try:
            outcomes = self._call(worker, tasks[:1])
        except _NotStarted:
            raise
        except WorkerError as error:
            outcomes = [self.work.after_crash(tasks[0], error)]
        return outcomes + [None] * (len(tasks) - 1)

    def interrupt(self) -> None:
        self._interrupted = True
        for member in self._members():
            member.kill()

    def kill(self, worker: int) -> bool:
        if self._processes is not None and (member := self._processes.members.get(worker)):
            member.kill()
        return True

    def finish(self) -> None:
        for member in self._members():
            member.has_work = False
            member.tell("finish")

    def _call(self, worker: int, tasks: list[Task]) -> Outcomes:
        member = self._prepare().member(worker)
        if self._interrupted:
            raise WorkerError("the pipeline has been closed")
        try:
            return member.run(self._pickled, tasks)
        except WorkerError:
            member.has_work = False
            raise

    def _prepare(self) -> StageProcesses:
        with self._lock:
            if self._processes is None:
                try:
                    self._pickled = pickle.dumps(self.work, pickle.HIGHEST_PROTOCOL)
                except Exception as error:
                    raise UsageError(
                        f"{self.work.label} can't be pickled for a worker process ({error}). "
                        'Define it at the top level of a module, or use executor="thread".'
                    ) from error
                buffers = self.row_buffers()
                self._processes = self._resources.keep(f"processes of {self._stage}", lambda: StageProcesses(buffers))
                for member in [self._processes.member(worker) for worker in range(self._start_together)]:
                    member.tell("import", self._pickled)
            return self._processes

    def _members(self) -> list[WorkerProcess]:
        return list(self._processes.members.values()) if self._processes else []


def _find_script() -> dict[str, str] | None:
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", None)
    if name and not name.endswith("__main__") and "ipykernel" not in name:
        return {"init_main_from_name": name}
    path = getattr(main, "__file__", None)
    return {"init_main_from_path": os.path.abspath(path)} if path and os.path.isfile(path) else None
