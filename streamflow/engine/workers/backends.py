"""Where a stage's work runs. Each of the pool's threads makes one blocking call at a time through a back end."""

import concurrent.futures
import threading
import weakref

from streamflow.engine.runtime.buffers import Buffers
from streamflow.engine.workers.work import Outcomes, Task, Work, perform
from streamflow.errors import UsageError
from streamflow.forks import ProcessBound
from streamflow.system import usable_cores


class Backend:
    """Runs the work in the calling thread."""

    label = "thread"
    sticky = False  # workers don't share memory, so items with one affinity should stay with one
    call_cost_s = 0.0  # what a call costs beyond its work, so that short tasks can travel together

    def __init__(self, work: Work) -> None:
        self.work = work

    def row_buffers(self) -> Buffers | None:
        """Return the memory that batches must lie in for workers to fill them, if not just any."""
        return None

    def default_workers(self) -> int:
        return usable_cores()

    def run(self, worker: int, tasks: list[Task]) -> Outcomes:
        return perform(self.work, tasks)

    def interrupt(self) -> None:
        """Make the calls in progress return soon. Called from another thread."""
        self.work.interrupt()

    def kill(self, worker: int) -> bool:
        """End one worker's call by force, and return whether that could be done. Called from another thread."""
        return False

    def finish(self) -> None:
        """Called once the pool's threads have ended."""
        self.work.close()


class _UsedExecutors(ProcessBound):
    """An executor that has started its workers would take a forked child's tasks and never run them."""

    def __init__(self) -> None:
        self.here = weakref.WeakSet[concurrent.futures.Executor]()
        self.before_the_fork: list[concurrent.futures.Executor] = []

    def after_fork(self) -> None:
        self.before_the_fork = [*self.before_the_fork, *self.here]


_used = _UsedExecutors()


class FuturesBackend(Backend):
    """Runs the work on the user's own `concurrent.futures.Executor`, which it leaves running."""

    label = "executor"

    def __init__(self, work: Work, executor: concurrent.futures.Executor) -> None:
        super().__init__(work)
        if executor in _used.before_the_fork:
            raise UsageError("this executor was in use before the process was forked. Make one in this process")
        self._executor = executor
        self._changed = threading.Condition()
        self._interrupted = False

    def run(self, worker: int, tasks: list[Task]) -> Outcomes:
        _used.here.add(self._executor)
        future = self._executor.submit(perform, self.work, tasks)
        future.add_done_callback(lambda _: self._notify())
        with self._changed:
            self._changed.wait_for(lambda: future.done() or self._interrupted)
        future.cancel()
        return future.result(timeout=0)

    def interrupt(self) -> None:
        super().interrupt()
        self._interrupted = True
        self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
