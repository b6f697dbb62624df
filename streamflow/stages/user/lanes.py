"""Work that keeps an object for each camera, slot or video, and closes it when that ends or the run stops."""

import asyncio
import contextlib
import inspect
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import anyio
import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ERROR, LANE_END, VALUE, Affinity, Envelope, Lane
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Operator
from streamflow.engine.spec import Spec
from streamflow.engine.workers.backends import Backend
from streamflow.engine.workers.pool import Job, Pool, ThreadPool
from streamflow.engine.workers.work import Outcome, Task, Work, perform
from streamflow.errors import WorkerError
from streamflow.items import Clip
from streamflow.stages.user.skipping import Fault, SkippingStep, Spoiled

_CALL_S = 0.7  # that a stopping run waits for a call on an item
_CLOSE_S = 30.0  # and for objects that are closing, which may have a file to complete
_KILL_S = 0.25


class _Visit(NamedTuple):
    """What a worker is told of an item's lane."""

    key: Hashable
    subject: str


class _Close(NamedTuple):
    """The value of a task that closes its lane's object, or all that are not in a call."""

    every: bool = False

    def __repr__(self) -> str:
        return "closing the object that began with it"


_CLOSE_ALL = Task(_Close(every=True))
_Report = Callable[[Outcome | None], None]


class LaneWork(Work):
    """Makes an object with `make(the camera's name or the video's path)`, and calls it with each item of that lane."""

    stateful = True

    def __init__(self, make: Callable[[str], Any]) -> None:
        self._make = make
        self._resting: dict[Hashable, Any] = {}  # an object is out of here during a call, so nobody closes it then

    def run(self, task: Task) -> Any:
        if type(task.value) is _Close:
            return [fault for each in self._to_close(task) if (fault := self._close(each, quietly=task.value.every))]
        instance = self._take(task.lane)
        try:
            return instance(task.value)
        finally:
            self._resting[task.lane.key] = instance

    def _take(self, visit: _Visit) -> Any:
        instance = self._resting.pop(visit.key, None)
        return self._make(visit.subject) if instance is None else instance

    def _to_close(self, task: Task) -> list[Any]:
        keys = list(self._resting) if task.value.every else [task.lane.key]
        return [instance for key in keys if (instance := self._resting.pop(key, None)) is not None]

    def _close(self, instance: Any, *, quietly: bool) -> Fault | None:
        try:
            if inspect.iscoroutine(closing := _call_close(instance)):
                asyncio.run(closing)
        except Exception as error:
            if not quietly:
                raise
            return Fault.of(error)
        return None


class AsyncLaneWork(LaneWork):
    async def run(self, task: Task) -> Any:
        if type(task.value) is not _Close:
            instance = self._resting[task.lane.key] = self._take(task.lane)
            return await instance(task.value)
        faults = []
        for instance in self._to_close(task):
            try:
                if inspect.isawaitable(closing := _call_close(instance)):
                    await closing
            except Exception as error:
                if not task.value.every:
                    raise
                faults.append(Fault.of(error))
        return faults


def _call_close(instance: Any) -> Any:
    close = getattr(instance, "close", None)
    return close() if callable(close) and takes(close) else None


def takes(function: Callable[..., Any], *arguments: Any, **named: Any) -> bool:
    """Return whether a function can be called with these arguments. One that won't say is taken to want none."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return not arguments and not named
    try:
        signature.bind(*arguments, **named)
    except TypeError:
        return False
    return True


class _LaneEnd(Envelope):
    """Goes from `MarkLaneEnds` to the `LaneStep` after it, and no further."""

    def __init__(self, first: Envelope) -> None:
        super().__init__(_Close(), first.position, first.arrival)
        self.lane, self.path = first.lane, first.value.path if isinstance(first.value, Clip) else None


class MarkLaneEnds(Operator):
    """Follows the last item of each lane with a task to close its object, as soon as it is known to be the last."""

    def __init__(self, spec: Spec, *, by_path: bool = False) -> None:
        super().__init__(None)
        self._trusts_last = spec.count is not None  # or the parts and windows of a last clip may all be `last`
        self._by_path = by_path  # where there are no lanes, a clip of another video begins anew
        self._open: dict[Hashable, _LaneEnd] = {}

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed: list[Envelope] = []
        for envelope in chunk:
            lane, kind, clip = envelope.lane, envelope.kind, envelope.value
            known, is_clip = self._open.get(key := _key_of(lane)), isinstance(clip, Clip)
            if known is not None and kind is LANE_END and known.lane is lane:
                passed.append(self._open.pop(key))
            elif kind is VALUE:
                if known is not None and (known.lane is not lane or (is_clip and self._begins_anew(clip, known))):
                    passed.append(self._open.pop(key))
                if key not in self._open:
                    self._open[key] = _LaneEnd(envelope)
            passed.append(envelope)
            if self._trusts_last and lane is not None and is_clip and clip.last and key in self._open:
                passed.append(self._open.pop(key))
        return passed

    def flush(self) -> list[Envelope]:
        ends, self._open = self._open, {}
        return [*ends.values()]

    def _begins_anew(self, clip: Clip, known: _LaneEnd) -> bool:
        return clip.first or (self._by_path and known.lane is None and clip.path != known.path)


def _key_of(lane: Lane | None) -> Hashable:
    return lane.name if lane else None


class _ClosingPool(ThreadPool):
    """Once it is stopped, each worker closes the objects that are still open, in its own thread or process."""

    def __init__(self, name: str, backend: Backend, limit: int, max_bytes: int, report: _Report) -> None:
        super().__init__(name, backend, limit, max_bytes)
        self._report = report
        self._used: set[int] = set()
        self._calling: set[threading.Thread] = set()

    def stop(self) -> None:
        Pool.stop(self)  # with no interruption, which would kill processes that have something to close

    def wait(self) -> None:
        """Give calls a moment and closing much longer, and then interrupt what is left."""
        began = time.monotonic()
        others = [thread for thread in self.threads if thread is not threading.current_thread()]
        for thread in others:
            thread.join(max(0.0, began + _CALL_S - time.monotonic()))
        for thread in others:
            if thread not in self._calling or self._backend.work.always_returns:
                thread.join(max(0.0, began + _CLOSE_S - time.monotonic()))
        if any(thread.is_alive() for thread in others):
            self._backend.interrupt()
            for thread in others if self._backend.sticky else ():
                thread.join(_KILL_S)

    def _run(self, worker: int, jobs: list[Job], track: str) -> None:
        self._used.add(worker)
        self._calling.add(threading.current_thread())
        super()._run(worker, jobs, track)
        self._calling.discard(threading.current_thread())
        if any(job.outcome and isinstance(job.outcome.error, WorkerError) for job in jobs):
            self._used.discard(worker)

    def _serve(self, worker: int) -> None:
        super()._serve(worker)
        if worker in self._used and not self._backend.sticky:
            self._report(perform(self._backend.work, [_CLOSE_ALL])[0])  # the user's own executor may be shut down
        elif worker in self._used:
            with contextlib.suppress(Exception):  # its process has died, or never got the work
                self._report(self._backend.run(worker, [_CLOSE_ALL])[0])


class LaneStep(SkippingStep):
    """Runs a `LaneWork`, after a `MarkLaneEnds`."""

    def __init__(self, context: StageContext, work: Work, *, awaited: bool = False, **options: Any) -> None:
        super().__init__(context, work, awaited=awaited, **options)
        self._awaited = awaited
        self._worker_of: dict[Hashable, int] = {}
        if isinstance(self.pool, ThreadPool):
            self.pool = _ClosingPool(context.name, self.backend, self.pool.limit, context.run.max_bytes, self._report)
        self.tuned &= not self.backend.sticky

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        super().start(wake, tasks)
        if not isinstance(self.pool, _ClosingPool):
            tasks.start_soon(self._close_on_the_loop)

    def threads(self) -> dict[threading.Thread, str]:
        if isinstance(self.pool, _ClosingPool):
            self.pool.wait()
        return super().threads()

    async def _close_on_the_loop(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.move_on_after(_CLOSE_S, shield=True):
                await anyio.sleep(0)  # calls that were cancelled unwind first
                closing = self.work.run(_CLOSE_ALL)
                self._report(Outcome(await closing if self._awaited else closing))

    def _report(self, outcome: Outcome | None) -> None:
        for fault in (outcome and outcome.value) or ():
            self._faults.note(fault, "failed to close")

    def _make_job(self, envelope: Envelope) -> Job:
        job = super()._make_job(envelope)
        if envelope.kind is not VALUE:
            return job
        lane, item = envelope.lane, envelope.value
        subject = (lane and lane.subject) or (item.path if isinstance(item, Clip) else "")
        job.task = job.task._replace(lane=_Visit(key := _key_of(lane), subject))
        if self.backend.sticky:
            if key not in self._worker_of:
                lanes = Counter(self._worker_of.values())
                self._worker_of[key] = min(range(self.pool.limit), key=lanes.__getitem__)
            job.affinity = Affinity(self._worker_of[key], pinned=True)
            if type(envelope) is _LaneEnd:
                del self._worker_of[key]
        return job

    def _count_items(self, job: Job) -> int:
        return 0 if type(job.envelope) is _LaneEnd else super()._count_items(job)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        if type(job.envelope) is not _LaneEnd or job.envelope.kind is ERROR:
            return super()._hand_on(job, chunk)
        if job.outcome is not None and isinstance(job.outcome.value, Spoiled):
            self._faults.note(job.outcome.value.faults[None], "failed to close")
        return True
