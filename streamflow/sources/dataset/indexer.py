"""Indexing files to plan an epoch. In worker processes it uses every core, and a deadly file costs only itself."""

import os
import pickle
import time
import weakref
from contextlib import closing

from streamflow.engine.workers.process.backend import WorkerProcess
from streamflow.engine.workers.process.shared_memory import SharedBuffers
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import VideoError, WorkerError
from streamflow.forks import ProcessBound
from streamflow.video.index.model import VideoIndex
from streamflow.video.index.store import known_index, load_index
from streamflow.video.io.inputs import VideoInput, describe


class _Indexing(Work):
    def run(self, task: Task) -> bytes:
        return pickle.dumps(load_index(*task.value))  # as bytes, so that it holds on to no shared memory


_WORK = pickle.dumps(_Indexing())

Idle = list[tuple[WorkerProcess, SharedBuffers]]


class IndexProcesses(ProcessBound):
    """Has a process for each thread that is asking at once."""

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._idle: Idle = []
        weakref.finalize(self, _end_all, self._idle, os.getpid())

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def load_index(self, video: VideoInput, stream: int) -> VideoIndex:
        if not hasattr(os, "killpg"):  # Windows has no process executor
            return load_index(video, stream)
        if (index := known_index(video, stream)) is not None:
            return index
        for _ in range(2):  # the first death may have had nothing to do with this file
            try:
                process, buffers = self._idle.pop()
            except IndexError:
                process, buffers = _start()
            try:
                (outcome,) = process.run(_WORK, [Task((video, stream))])
            except BaseException as error:
                _end_all([(process, buffers)], os.getpid())
                if not isinstance(error, WorkerError) or not process.started:
                    raise
                death = str(error)
                continue
            self._idle.append((process, buffers))
            assert outcome is not None
            if outcome.error is not None:
                raise outcome.error
            return pickle.loads(outcome.value)  # type: ignore[no-any-return]
        raise VideoError(describe(video), f"while indexing it, {death}.")

    def close(self) -> None:
        _end_all(self._idle, os.getpid())


def _start() -> tuple[WorkerProcess, SharedBuffers]:
    buffers = SharedBuffers()
    try:
        return WorkerProcess(buffers), buffers
    except BaseException:
        buffers.close()
        raise


def _end_all(idle: Idle, owner: int) -> None:
    while idle and owner == os.getpid():
        process, buffers = idle.pop()
        with closing(buffers):
            process.kill()
            process.reap(time.monotonic())
