"""Workers that are bound to a key: each camera, slot or video has an object, which gets its items in order."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Hashable
from numbers import Integral
from typing import Any

import anyio
import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ERROR, LANE_END, ROUND, VALUE, Affinity, Envelope, Sample
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.workers.backends import Backend
from streamflow.engine.workers.pool import Job, Pool, ThreadPool
from streamflow.engine.workers.work import Outcome, Work, perform
from streamflow.errors import WorkerError
from streamflow.items import Clip
from streamflow.stages.user.objects import CLOSE, CLOSE_ALL, CLOSE_S, ObjectKey, TimedBackend
from streamflow.stages.user.skipping import Fault, FaultLog, SkippingStep, Spoiled
from streamflow.video.request import VIEW

_CALL_S = 0.7  # that a stopping run waits for a call on an item
_KILL_S = 0.25
_JOBS_PER_CAMERA = 64  # more than can be on their way here by the time that the source holds a busy camera back
_POLL_S = 0.005


class KeyedStep(SkippingStep):
    """Runs a `KeyedWork`. It closes each object after the last item of its lane, or when the run stops.

    With `by_path`, videos are told apart by their paths where there are no lanes. With `finishes`, a run that
    stops first does all that waits here. `timeout_s` ends a call in a thread or a process, and skips its item.
    """

    def __init__(
        self,
        context: StageContext,
        work: Work,
        *,
        by_path: bool = False,
        finishes: bool = False,
        timeout_s: float | None = None,
        awaited: bool = False,
        **options: Any,
    ) -> None:
        self._timeout_s = timeout_s
        self._open: dict[Hashable, _Closing] = {}
        super().__init__(context, work, awaited=awaited, **options)
        self._by_path, self.finishes, self._awaited = by_path, finishes, awaited
        self._trusts_last = context.output.count is not None  # or all parts and windows of a last clip may be `last`
        self._grows = self.tuned and not self.backend.sticky  # to a worker for each camera
        self.tuned = self._grows and not self._spec.live
        self._worker_of: dict[Hashable, int] = {}
        self._stopping = threading.RLock()
        self._stopped = False

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        super().start(wake, tasks)
        if not isinstance(self.pool, _ClosingPool):
            tasks.start_soon(self._close_on_the_loop)

    def pump(self) -> None:
        with self._stopping:
            if not self._stopped:
                super().pump()

    @property
    def ended(self) -> bool:
        return super().ended and not self._open

    @property
    def starved(self) -> bool:
        """What waits behind a camera's own call keeps no other worker busy."""
        if not self._spec.live:
            return super().starved
        at_work = {job.affinity for job in self._window if not job.ready}
        return len(at_work) < self.pool.limit + self._grows and not len(self.input) and not self.input.closed

    @property
    def window_size(self) -> int:
        return max(super().window_size, _JOBS_PER_CAMERA * len(self._open) * self._spec.live)

    def stop(self) -> None:
        with self._stopping:
            if self.finishes and not self._stopped and isinstance(self.pool, _ClosingPool):
                jobs = map(self._make_job, self._take_input(len(self.input)))
                self.pool.finish_first([job for job in jobs if not job.ready])
            self._stopped = True
        super().stop()

    def threads(self) -> dict[threading.Thread, str]:
        if isinstance(self.pool, _ClosingPool):
            self.pool.wait(self._faults)
        return super().threads()

    def _overtaking(self) -> Job | None:
        """Cameras overtake each other, so that a call that hangs holds up only its own."""
        if not self._spec.live:
            return super()._overtaking()
        waiting: set[Hashable] = set()
        for job in self._window:
            key = _key_of(job.envelope)
            if job.ready and (job.envelope.kind is ROUND or not waiting or (key is not None and key not in waiting)):
                return job
            waiting.add(key)
        return None

    def _make_pool(self, limit: int, max_bytes: int) -> Pool:
        backend = self.backend if self._timeout_s is None else TimedBackend(self.backend, self._timeout_s)
        return _ClosingPool(self.stages[0].name, backend, limit, max_bytes)

    def _take_input(self, most: int) -> list[Envelope]:
        """Follow the last item of each lane with a task to close its object, as soon as it is known to be the last."""
        passed: list[Envelope] = []
        for envelope in self.input.take(most):
            lane, kind, clip = envelope.sample.lane, envelope.kind, envelope.value
            known, is_clip = self._open.get(key := _key_of(envelope)), isinstance(clip, Clip)
            if known is not None and kind is LANE_END and known.sample.lane is lane:
                passed.append(self._open.pop(key))
            elif kind is VALUE:
                if known is not None and (known.sample.lane is not lane or (is_clip and self._is_new(envelope, known))):
                    passed.append(self._open.pop(key))
                if key not in self._open:
                    self._open[key] = _Closing(envelope)
            passed.append(envelope)
            if self._trusts_last and lane is not None and is_clip and clip.last and key in self._open:
                passed.append(self._open.pop(key))
        if self.input.ended:
            passed += self._open.values()
            self._open = {}
        return passed

    def _is_new(self, envelope: Envelope, known: "_Closing") -> bool:
        clip: Clip = envelope.value
        if not self._by_path:  # a video's first item may have been skipped or rejected
            return clip.first or (known.sample.lane is None and known.video_id not in (None, clip.video_id))
        # Every crop of a video's first clip, and all that `flat_map` has made of it, may say that it is the first.
        again = clip.first and envelope.position != known.position and not _is_further_crop(clip)
        return again or (known.sample.lane is None and clip.path != known.path)

    def _make_job(self, envelope: Envelope) -> Job:
        job = super()._make_job(envelope)
        if envelope.kind is not VALUE:
            return job
        lane, item, key = envelope.sample.lane, envelope.value, _key_of(envelope)
        subject = (lane and lane.subject) or (item.path if isinstance(item, Clip) else "")
        job.task, job.affinity = job.task._replace(lane=ObjectKey(key, subject)), Affinity(key)
        job.caller = key if isinstance(key, str) else ""
        if self.backend.sticky:
            if key not in self._worker_of:
                lanes = Counter(self._worker_of.values())
                self._worker_of[key] = min(range(self.pool.limit), key=lanes.__getitem__)
            job.affinity = Affinity(self._worker_of[key], pinned=True)
            if type(envelope) is _Closing:
                del self._worker_of[key]
        if self._spec.live and job.caller:
            job.cost = 0  # the source bounds what each camera has here
            self._run.busy_lanes[key] += type(envelope) is not _Closing
            if self._grows and len(self._open) > self.pool.limit:
                self.pool.limit = len(self._open)
                self.stages[0].clock.resize(self.pool.limit)
        return job

    def _count_items(self, job: Job) -> int:
        return 0 if type(job.envelope) is _Closing else super()._count_items(job)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        if self._spec.live and job.caller and type(job.envelope) is not _Closing:
            self._run.busy_lanes[job.caller] -= 1
            self._run.wake_source()
        if type(job.envelope) is not _Closing or job.envelope.kind is ERROR:
            return super()._hand_on(job, chunk)
        if job.outcome is not None and isinstance(job.outcome.value, Spoiled):
            self._faults.note(job.outcome.value.faults[None], "failed to close")
        return True

    async def _close_on_the_loop(self) -> None:
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.move_on_after(CLOSE_S, shield=True):
                await anyio.sleep(0)  # calls that were cancelled unwind first
                closing = self.work.run(CLOSE_ALL)
                for fault in await closing if self._awaited else closing:
                    self._faults.note(fault, "failed to close")


def _is_further_crop(clip: Clip) -> bool:
    return isinstance(view := clip.extras.get(VIEW), Integral) and view != 0


def _key_of(envelope: Envelope) -> Hashable:
    return envelope.sample.lane.name if envelope.sample.lane else None


class _Closing(Envelope):
    """The task that closes the object which began with the item `first`."""

    def __init__(self, first: Envelope) -> None:
        super().__init__(CLOSE, first.position, first.arrival, Sample(lane=first.sample.lane))
        self.path = first.value.path if isinstance(first.value, Clip) else None
        self.video_id = first.value.video_id if isinstance(first.value, Clip) else None


class _ClosingPool(ThreadPool):
    """Once it is stopped, each worker closes the objects that are still open, in its own thread or process."""

    def __init__(self, name: str, backend: Backend, limit: int, max_bytes: int) -> None:
        super().__init__(name, backend, limit, max_bytes)
        self._used: set[int] = set()
        self._calling: set[threading.Thread] = set()
        self._closings: list[Outcome | None] = []
        self._finishing = False

    def finish_first(self, more: list[Job]) -> None:
        """Do these jobs, and all that wait, before stopping."""
        self._finishing = True
        self.submit(more)

    def stop(self) -> None:
        if not self._finishing:
            Pool.stop(self)  # with no interruption, which would kill processes that have something to close

    def wait(self, faults: FaultLog) -> None:
        """Give calls a moment and closing much longer, and then interrupt what is left."""
        others = [thread for thread in self.threads if thread is not threading.current_thread()]
        try:
            self._wait_for_jobs(faults, len(self.threads) - len(others))
        finally:
            Pool.stop(self)
        began = time.monotonic()
        for thread in others:
            thread.join(max(0.0, began + _CALL_S - time.monotonic()))
        for thread in others:
            if thread not in self._calling or self._backend.work.always_returns:
                thread.join(max(0.0, began + CLOSE_S - time.monotonic()))
        if any(thread.is_alive() for thread in others):
            self._backend.interrupt()
            for thread in others if self._backend.sticky else ():
                thread.join(_KILL_S)
        while self._closings:
            for fault in ((outcome := self._closings.pop()) and outcome.value) or ():
                faults.note(fault, "failed to close")

    def _wait_for_jobs(self, faults: FaultLog, own_threads: int) -> None:
        """Wait for as long as jobs keep ending. Nobody reads their results, so their errors are logged."""
        progress = time.monotonic()
        while self._finishing and not own_threads and time.monotonic() < progress + CLOSE_S:
            with self._lock:
                self._finishing = bool(self._pending or self._running)
            while self.done:
                outcome, progress = self.done.popleft()[0].outcome, time.monotonic()
                if outcome is not None and outcome.error is not None:
                    faults.note(Fault.of(outcome.error), "failed as the pipeline stopped")
            time.sleep(_POLL_S * self._finishing)

    def _may_start(self, job: Job) -> bool:
        return self._finishing or super()._may_start(job)

    def _run(self, worker: int, jobs: list[Job], track: str) -> None:
        self._used.add(worker)
        self._calling.add(threading.current_thread())
        super()._run(worker, jobs, track)
        self._calling.discard(threading.current_thread())
        if any(job.outcome and isinstance(job.outcome.error, WorkerError) for job in jobs):
            self._used.discard(worker)

    def _serve(self, worker: int) -> None:
        super()._serve(worker)
        if worker in self._used and self._backend.label == "executor":  # which the user may have shut down
            self._closings += perform(self._backend.work, [CLOSE_ALL])
        elif worker in self._used:
            with contextlib.suppress(Exception):  # its process has died, or never got the work
                self._closings += self._backend.run(worker, [CLOSE_ALL])
