"""Long-lived workers, and which job each takes next."""

import asyncio
import contextlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator

import anyio
import anyio.abc

from streamflow.engine.envelope import Affinity, Envelope, measure
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.workers.backends import Backend
from streamflow.engine.workers.scope import await_within
from streamflow.engine.workers.work import Outcome, Outcomes, Task, Work, failure, perform

_MOST_STRETCH = 8  # of a call beyond `longest_call_s`, by waiting for a core
_LONGEST_SILENCE_S = 0.25  # for which the loop is not told of results that it can't use yet
_QUICK_AWAIT_S = 1e-3  # for which it isn't worth knowing how much of it blocked the loop


class Job:
    affinity: Affinity | None = None
    follows = False  # it goes on where the last job with its affinity ends, so one call does both for less
    countdown: Iterator[int] | None = None  # shared by jobs whose results are of use only together. 0 is the last
    outcome: Outcome | None = None
    ready = False  # may be handed on
    urgent = False  # the oldest job: it starts even when finished ones fill the byte budget
    cost = 0  # bytes that it holds from admission on
    frames = nbytes = 0  # of the result
    held = 0  # bytes that the result added
    outputs = 0  # given so far, by a step that makes several items of one
    caller = ""  # the camera that stats name its call by
    vet: Callable[["Job"], bool] | None = None  # asked as it starts, whether it is still to be done
    track = "loop"
    started = 0.0

    def __init__(self, envelope: Envelope, task: Task) -> None:
        self.envelope = envelope
        self.task = task


def settle(jobs: list[Job], outcomes: Outcomes, started: float, track: str) -> list[Job]:
    """Give the jobs of one call their outcomes, and return those that have one."""
    settled = []
    for job, outcome in zip(jobs, outcomes, strict=True):
        if outcome is None:
            continue
        try:
            job.frames, job.nbytes = measure(outcome.value)
        except Exception as error:  # measuring reads attributes of the user's result
            outcome, job.frames, job.nbytes = Outcome(error=error), 0, 0
        job.held = 0 if job.task.out is not None else job.nbytes
        job.outcome, job.started, job.track = outcome, started, track
        started += outcome.seconds
        settled.append(job)
    return settled


class Pool(ABC):
    """Runs at most `limit` jobs at once, and starts none but the oldest while results hold `max_bytes`."""

    def __init__(self, limit: int, max_bytes: int) -> None:
        self.limit = limit
        self.done: deque[list[Job]] = deque()  # the jobs of each call
        self.threads: list[threading.Thread] = []
        self.calls: dict[Hashable, float] = {}  # when each call under way began
        self.job_s = self._job_cpu_s = 0.0  # running means
        self._max_bytes = max_bytes
        self._held = 0
        self._pending: deque[Job] = deque()
        self._running = 0
        self._stopped = False
        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)  # its own `with` is two Python calls

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._wake, self._tasks = wake, tasks

    def submit(self, jobs: list[Job], *, first: bool = False) -> None:
        with self._lock:
            if first:
                self._pending.extendleft(reversed(jobs))
            else:
                self._pending.extend(jobs)
        self.dispatch()

    def release(self, nbytes: int) -> None:
        """Note that results have left."""
        with self._lock:
            was_full = self.full
            self._held -= nbytes
        if was_full:
            self.dispatch()

    @property
    def full(self) -> bool:
        return self._held >= self._max_bytes

    @abstractmethod
    def dispatch(self) -> None:
        """Set idle workers to the jobs that may start."""

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._pending.clear()
            self._idle.notify_all()

    def finish(self) -> None:
        self.done.clear()

    def _may_start(self, job: Job) -> bool:
        return job.urgent or self._held < self._max_bytes

    def _note(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._held += job.held
            if (outcome := job.outcome) is not None:
                weight = 0.2 if self.job_s else 1.0
                self.job_s += (outcome.seconds - self.job_s) * weight
                self._job_cpu_s += (outcome.cpu_s - self._job_cpu_s) * weight
        self.done.append(jobs)


class ThreadPool(Pool):
    def __init__(self, name: str, backend: Backend, limit: int, max_bytes: int) -> None:
        super().__init__(limit, max_bytes)
        self._name = name
        self._backend = backend
        self._first_limit = limit  # pinned affinities keep their worker when the limit changes
        self._busy_keys: set[Hashable] = set()
        self._last_keys: dict[int, Hashable] = {}
        self._finished = 0
        self._woke_at = 0.0

    def dispatch(self) -> None:
        with self._lock:
            if self._stopped or not self._pending:
                return
            wanted = self.limit if self._backend.sticky else min(self.limit, self._running + len(self._pending))
            while len(self.threads) < wanted:
                worker = len(self.threads)
                name = f"streamflow-{self._name}-{worker}"
                thread = threading.Thread(target=self._serve, args=(worker,), name=name, daemon=True)
                thread.start()
                self.threads.append(thread)
            if self._running < self.limit:
                self._idle.notify(len(self.threads) if self._backend.sticky else self.limit - self._running)

    def stop(self) -> None:
        super().stop()
        if self._running:
            self._backend.interrupt()

    def finish(self) -> None:
        super().finish()
        self._backend.finish()

    def _serve(self, worker: int) -> None:
        track = f"{self._name} {worker}"
        while jobs := self._next_jobs(worker):
            self._run(worker, jobs, track)
            del jobs  # an idle worker must not keep a batch's buffer from being used again

    def _next_jobs(self, worker: int) -> list[Job]:
        with self._lock:
            while not self._stopped:
                if self._running < self.limit and (jobs := self._claim(worker)):
                    self._running += 1
                    if self._pending and self._running < self.limit:
                        self._idle.notify(len(self.threads) if self._backend.sticky else 1)
                    return jobs
                if self.done:
                    self._wake.set()
                self._idle.wait()
        return []

    def _claim(self, worker: int) -> list[Job]:
        pending = self._pending
        refused = None  # neighbours mostly share their affinity
        for job in pending:
            if job.affinity is None or job.affinity is not refused:
                if job.affinity is not None and not self._suits(job.affinity, worker):
                    refused = job.affinity
                elif self._may_start(job):
                    break
        else:
            return []
        pending.remove(job)
        jobs = [job]
        if job.affinity is not None:
            key = self._last_keys[worker] = job.affinity.key
            self._busy_keys.add(key)
            if job.affinity.merge or job.follows:
                alike = [other for other in pending if other.affinity is not None and other.affinity.key == key]
                jobs += alike if job.affinity.merge else alike[: self._most_followers(job.affinity, len(alike))]
                for other in jobs[1:]:
                    pending.remove(other)
        elif self._backend.call_cost_s and self.job_s and not self.full:
            company = min(int(10 * self._backend.call_cost_s / self.job_s), len(pending) // self.limit)
            while len(jobs) <= company and pending[0].affinity is None:
                jobs.append(pending.popleft())
        return jobs

    def _most_followers(self, affinity: Affinity, waiting: int) -> int:
        if not self.job_s or self.full:
            return 0
        # Calls start short, for the first batch's sake. Lanes that take turns leave half, or all would end together.
        # On a busy machine jobs take longer, but shorter calls would only add to its load.
        job_s = max(self._job_cpu_s, self.job_s / _MOST_STRETCH)
        most = max(0, min(int(self._backend.work.longest_call_s / job_s) - 1, self._finished))
        if affinity.pinned:
            return min(most, waiting // 2)
        return waiting if waiting <= 1.5 * most else most  # a short rest would cost a whole call

    def _suits(self, affinity: Affinity, worker: int) -> bool:
        if affinity.key in self._busy_keys:
            return False
        if not self._backend.sticky:
            return True
        if affinity.pinned:
            return hash(affinity.key) % self._first_limit == worker
        return self._last_keys.get(worker) == affinity.key or affinity.key not in self._last_keys.values()

    def _run(self, worker: int, jobs: list[Job], track: str) -> None:
        caller = jobs[0].caller or worker
        started = self.calls[caller] = time.monotonic()
        wanted = jobs if jobs[0].vet is None else [job for job in jobs if _is_wanted(job, started)]
        tasks = [job.task for job in wanted]
        try:
            outcomes: Outcomes = self._backend.run(worker, tasks) if tasks else []
        except BaseException as error:
            outcomes = failure(error, tasks)
        self.calls.pop(caller, None)
        # The work came last: before it, a process may have had to start. Its tasks share its time equally.
        if outcomes and outcomes[0] is not None:
            started = max(started, time.monotonic() - outcomes[0].seconds * (len(outcomes) - outcomes.count(None)))
        settled = settle(wanted, outcomes, started, track)
        put_off = []
        if len(settled) < len(jobs):
            settled = [job for job in jobs if job.outcome is not None]
            put_off = [job for job in reversed(jobs) if job.outcome is None]
        with self._lock:
            self._running -= 1
            if (affinity := jobs[0].affinity) is not None:
                self._busy_keys.discard(affinity.key)
            if self._stopped:
                return
            self._pending.extendleft(put_off)
            now = time.monotonic()
            of_use = len(self._pending) <= self.limit or now - self._woke_at > _LONGEST_SILENCE_S
            self._note(settled)
            self._finished += len(settled)
            for job in settled:
                of_use |= job.countdown is None or next(job.countdown) == 0 or job.outcome.error is not None  # type: ignore[union-attr]
        if of_use:
            self._woke_at = now
            self._wake.set()


class LoopPool(Pool):
    """Runs the work on the event loop: coroutines as tasks, and anything else at once."""

    def __init__(self, work: Work, limit: int, max_bytes: int, *, awaited: bool) -> None:
        super().__init__(limit, max_bytes)
        self._work = work
        self._awaited = awaited
        self._busy_keys: set[Hashable] = set()

    def dispatch(self) -> None:
        for job in list(self._pending):
            if self._running >= self.limit or self._stopped:
                return
            if not self._may_start(job) or (job.affinity is not None and job.affinity.key in self._busy_keys):
                continue
            self._pending.remove(job)
            if not _is_wanted(job, time.monotonic()):
                self._note([job])
                self._wake.set()
            elif self._awaited:
                self._running += 1
                if job.affinity is not None:
                    self._busy_keys.add(job.affinity.key)
                self._tasks.start_soon(self._await, job)
            else:
                started = self.calls[job.caller or job] = time.monotonic()
                self._complete(job, perform(self._work, [job.task])[0] or Outcome(), started)

    async def _await(self, job: Job) -> None:
        started = self.calls[job.caller or job] = time.monotonic()
        tallies = {"loop_seconds": 0.0} if self.job_s > _QUICK_AWAIT_S else None
        try:
            scope, result = self._work.scope, self._work.run(job.task)
            if tallies is not None:
                result = await_within(lambda: _timing_the_loop(tallies), result)
            outcome = Outcome(await (result if scope is None else await_within(scope, result)), tallies=tallies)
        except asyncio.CancelledError as error:
            if self._tasks.cancel_scope.cancel_called or self._stopped:
                raise
            outcome = Outcome(error=RuntimeError("the function was cancelled from within"))
            outcome.error.__cause__ = error  # type: ignore[union-attr]
        except (Exception, SystemExit, GeneratorExit) as error:
            outcome = Outcome(error=error)
        outcome.seconds = time.monotonic() - started
        self._running -= 1
        if job.affinity is not None:
            self._busy_keys.discard(job.affinity.key)
        self._complete(job, outcome, started)
        self.dispatch()

    def _complete(self, job: Job, outcome: Outcome, started: float) -> None:
        self.calls.pop(job.caller or job, None)
        self._note(settle([job], [outcome], started, "loop"))
        self._wake.set()


@contextlib.contextmanager
def _timing_the_loop(tallies: dict[str, float]) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        tallies["loop_seconds"] += time.monotonic() - start


def _is_wanted(job: Job, now: float) -> bool:
    if job.vet is None or job.vet(job):
        return True
    settle([job], [Outcome()], now, "loop")
    return False
