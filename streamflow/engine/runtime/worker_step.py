"""The head that sends items to workers and hands their results on."""

import concurrent.futures
import contextlib
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, VALUE, Envelope
from streamflow.engine.runtime.buffers import Buffers
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Head
from streamflow.engine.stats.counters import State, Tracer
from streamflow.engine.workers.backends import Backend, FuturesBackend
from streamflow.engine.workers.gil import GilProbe
from streamflow.engine.workers.pool import Job, LoopPool, Pool, ThreadPool, settle
from streamflow.engine.workers.work import Task, Work, perform
from streamflow.errors import UsageError, WorkerError

Workers = int | Literal["auto"]
Executor = Literal["thread", "process", "inline", "ray"] | concurrent.futures.Executor

_QUICK_JOB_S = 300e-6
_QUICK_WINDOW = 32
_NONE: dict[str, float] = {}


def check_workers(workers: Workers, executor: Executor) -> None:
    if workers != "auto" and (isinstance(workers, bool) or not isinstance(workers, int) or workers < 1):
        raise UsageError(f'workers must be "auto" or a whole number from 1, not {workers!r}')
    if not isinstance(executor, concurrent.futures.Executor) and executor not in ("thread", "process", "inline", "ray"):
        raise UsageError(
            f'executor must be "thread", "process", "inline", "ray" or a concurrent.futures.Executor, not {executor!r}'
        )


def shares_memory(executor: Executor) -> bool:
    """Return whether its workers can write into this process's buffers."""
    return executor in ("thread", "process", "inline")


class WorkerStep(Head):
    """Keeps a bounded window of jobs, oldest first. A job's place in it is free again once its result has left."""

    def __init__(
        self,
        context: StageContext,
        work: Work,
        *,
        workers: Workers = 1,
        executor: Executor = "thread",
        ordered: bool = True,
        awaited: bool = False,
        jobs_per_worker: int = 4,
        follows_affinity: bool = False,
        lookahead: int = 0,  # a wider window, where the source's affinities need one
        remarks: Sequence[str] = (),  # for `explain`
        on_skip: Callable[[str, str], Exception | None] | None = None,  # may turn a skip into an error
        is_cheap: Callable[[Envelope], bool] | None = None,  # not worth the trip to an idle worker
        rows: Callable[[Buffers | None], list[Any]] | None = None,  # makes a batch, and gives (it, a row) for each
    ) -> None:
        super().__init__(context.counters, *context.fused)
        run, spec = context.run, context.input
        self.work = work
        if executor in ("thread", "inline") or isinstance(executor, concurrent.futures.ThreadPoolExecutor):
            work.scope = spec.scope
        self.tuned = workers == "auto" and executor != "inline"
        self._jobs_per_worker = jobs_per_worker
        self._lookahead = lookahead
        self._follows_affinity = follows_affinity
        self._remarks = list(remarks)
        self._on_skip = on_skip
        self._is_cheap = is_cheap
        self._new_rows = rows
        self._free_rows: list[Any] = []
        self.backend = _make_backend(context, work, executor, workers)
        self.stages[0].executor = "async" if awaited else "inline" if executor == "inline" else self.backend.label
        limit = self.backend.default_workers() if workers == "auto" else workers
        self.pool: Pool
        if awaited or executor == "inline":
            self.pool = LoopPool(work, limit, run.max_bytes, awaited=awaited)
        else:
            self.pool = self._make_pool(limit, run.max_bytes)
        for stage in context.fused:
            stage.executor, stage.advice = self.stages[0].executor, self.stages[0].advice
        self._run = run
        self._spec = spec
        self._ordered = (ordered and not spec.serving) or spec.on_demand or work.stateful
        self._window: deque[Job] = deque()
        self._staged: list[Job] = []
        self._unfinished = 0
        self._countdown: Iterator[int] | None = None
        self._cost = 0
        self._probe = GilProbe(self.stages[0].name, self.stages[0].tallies, self._keeps_consumer_waiting)
        work.fit(limit, self.window_size)

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._wake = wake
        self.pool.calls = self.stages[0].calls
        self.pool.start(wake, tasks)
        if self.work.runs_user_code and self.stages[0].executor == "thread":
            self._probe.start()

    def pump(self) -> None:
        if self.pool.done:
            self._collect()
        self._admit()
        if self.pool.full and self._window and not self._window[0].urgent:
            self._window[0].urgent = True
            self.pool.dispatch()

    def take(self, most: int) -> list[Envelope]:
        window = self._window
        chunk: list[Envelope] = []
        held = 0
        while window and len(chunk) < most:
            if not (job := window[0]).ready and not (job := self._overtaking()):  # type: ignore[assignment]
                break
            held += job.held
            if self._hand_on(job, chunk):
                window.remove(job)
                self._cost -= job.cost
                if not chunk:  # nothing came of it, so nothing else would refill the window
                    self._wake.set()
        if held:
            self.pool.release(held)
        return chunk

    @property
    def ended(self) -> bool:
        return not self._window and self.input.ended

    @property
    def starved(self) -> bool:
        return self._unfinished < self.pool.limit and not len(self.input) and not self.input.closed

    @property
    def idle(self) -> bool:
        return not self._unfinished

    @property
    def workers(self) -> int:
        return self.pool.limit

    @property
    def window_size(self) -> int:
        size = max(self._jobs_per_worker * self.pool.limit, self._lookahead)
        if self._new_rows is not None:  # so the loop need wake only once a batch, and no worker runs dry meanwhile
            size = max(size, self.gathered + 2 * self.pool.limit + 1)
        if self._run.settings.prefetch is None and 0 < self.pool.job_s < _QUICK_JOB_S and self._jobs_per_worker > 1:
            return max(size, _QUICK_WINDOW * (self.pool.limit if self.backend.call_cost_s else 1))
        return size

    def facts(self) -> list[str]:
        return [
            f"{self.stages[0].executor} x{self.workers}{', tuned' if self.tuned else ''}",
            f"{self.window_size} items and {self._run.max_bytes / 2**20:,.0f} MiB in flight",
            *["fused"] * (len(self.stages) > 1),
            *self._remarks,
        ]

    def stop(self) -> None:
        self.work.hurry()
        self.pool.stop()
        self._probe.stop()

    def threads(self) -> dict[threading.Thread, str]:
        return dict.fromkeys([self._probe.thread, *self.pool.threads], self.work.label)

    def finish(self) -> None:
        self.pool.finish()
        # A run is full of cycles, so the frames in it would otherwise wait for the garbage collector.
        self._window.clear()
        self._staged, self._free_rows = [], []

    def _overtaking(self) -> Job | None:
        """Return a job that may leave before the oldest, which is not ready."""
        return None if self._ordered else next((job for job in self._window if job.ready), None)

    def _make_pool(self, limit: int, max_bytes: int) -> Pool:
        return ThreadPool(self.stages[0].name, self.backend, limit, max_bytes)

    def _take_input(self, most: int) -> list[Envelope]:
        return self.input.take(most)

    def _keeps_consumer_waiting(self) -> bool:
        return not self.idle and self._run.counters.consumer.state is State.STARVED

    def _admit(self) -> None:
        window, size, max_bytes = self._window, self.window_size, self._run.max_bytes
        if self._new_rows is not None and self._spec.scheduling.in_runs:
            # A run of clips is long, so the batches that the queue lacks may be under way instead.
            size += self.gathered * max(0, self.output.capacity - len(self.output))
        starting: list[Job] = []
        while (room := size - len(window)) > 0 and (self._cost < max_bytes or len(window) < self.pool.limit):
            # Items that weigh nothing cost what the last one did, so it is known how many fit.
            alike = window and not self.input.nbytes
            fitting = max(1, min(room, (max_bytes - self._cost) // (window[-1].cost or 1))) if alike else 1
            if not (taken := self._take_input(fitting)):
                break
            for envelope in taken:
                job = self._make_job(envelope)
                window.append(job)
                self._cost += job.cost
                if not job.ready:
                    self._staged.append(job)
                if self._staged and (job.affinity is None or not job.affinity.more):
                    starting += self._staged
                    self._staged = []
        # A group that will not fit, or whose end will not come, must not leave the workers idle.
        stuck = self.input.ended or (len(self.input) and not window[0].ready) if self._staged else False
        if stuck and self._unfinished + len(starting) < self.pool.limit:
            starting += self._staged
            self._staged = []
        if starting:
            self._unfinished += len(starting)
            self.pool.submit(starting)

    def _make_job(self, envelope: Envelope) -> Job:
        out = countdown = None
        if self._new_rows is not None and envelope.kind in (VALUE, HOLE):
            if not self._free_rows:
                self._free_rows = self._new_rows(self.backend.row_buffers())[::-1]
                self._countdown = itertools.count(len(self._free_rows) - 1, -1)
            envelope.place = self._free_rows.pop()
            out, countdown = envelope.place[1], self._countdown
        sample = envelope.sample
        seed = (sample.seed or f"{self._spec.seed}/{envelope.key}") if self.work.random else ""
        rows = len(envelope.rows) if envelope.members else None
        job = Job(envelope, Task(envelope.value, seed, out, None, sample.row, rows))
        if self._spec.serving:
            job.vet = self._vet
        job.cost = envelope.nbytes + (0 if out is None else out.nbytes)
        if envelope.kind is not VALUE:
            job.ready = True
            if countdown is not None:
                next(countdown)
        elif self._follows_affinity:
            job.affinity, job.follows, job.countdown = sample.affinity, True, countdown
        elif self._is_cheap is not None and self.idle and self._is_cheap(envelope):
            started = time.monotonic()
            self._record(settle([job], perform(self.work, [job.task]), started, "loop"))
            job.held = 0
        return job

    def _vet(self, job: Job) -> bool:
        """Leave out the requests that were given up while they waited. Return whether any is left."""
        envelope, batch = job.envelope, self._spec.batch
        if not envelope.wanted:
            envelope.empty()
            return False
        rows = envelope.rows
        wanted = [at for at, member in enumerate(rows) if member.wanted]
        if batch is not None and 0 < len(wanted) < len(rows):
            with contextlib.suppress(ValueError):  # it has no rows to take, so it is done whole
                job.task = job.task._replace(value=batch.take(envelope.value, wanted, len(rows)), rows=len(wanted))
                envelope.value = job.task.value
                for at in set(range(len(rows))) - set(wanted):
                    rows[at].empty()
        return True

    def _collect(self) -> None:
        while self.pool.done:
            self._unfinished -= len(jobs := self.pool.done.popleft())
            self._record(jobs)

    def _record(self, jobs: list[Job]) -> None:
        """Count the jobs of one call together."""
        first, counters = self.stages[0], self._run.counters
        items = frames = nbytes = 0
        seconds: defaultdict[str, float] = defaultdict(float)  # by stage
        for job in jobs:
            outcome, envelope, job.ready = job.outcome, job.envelope, True
            assert outcome is not None
            if outcome.skipped is not None:
                envelope.kind = HOLE
            if outcome.error is not None:
                self._fail(envelope, outcome.error, outcome.failed_stage)
            for subject, warning in outcome.warnings or ():
                counters.warn_once(subject, warning)
            for name, count in (outcome.tallies or _NONE).items():
                first.tallies[name] += count  # type: ignore[assignment]
            first.cpu_s += outcome.cpu_s
            rest = outcome.seconds
            for name, share in (outcome.shares or _NONE).items():
                seconds[name] += share
                rest -= share
            seconds[first.name] += max(0.0, rest)
            if envelope.kind is VALUE and (count := self._count_items(job)):
                items, frames, nbytes = items + count, frames + job.frames, nbytes + job.nbytes
            if counters.tracer:
                self._trace(counters.tracer, job, (outcome.shares or {}) | {first.name: max(0.0, rest)})
        for stage in self.stages:
            spent = seconds[stage.name]
            stage.busy_s += spent
            stage.items += items
            stage.frames += frames
            stage.bytes += nbytes
            if spent or items:
                stage.latency.add(spent / (items or len(jobs)), items or len(jobs))

    def _trace(self, tracer: Tracer, job: Job, seconds: dict[str, float]) -> None:
        start = job.started
        for stage in self.stages:
            tracer(stage.name, job.track, start, spent := seconds.get(stage.name, 0.0), job.envelope.start)
            start += spent

    def _fail(self, envelope: Envelope, error: BaseException, stage_name: str | None) -> None:
        stage = next((stage for stage in self.stages if stage.name == stage_name), self.stages[0])
        stage.errors += 1
        stage.last_error = type(error).__name__
        envelope.fail(error, stage.name)
        if isinstance(error, WorkerError) and not self._spec.serving:
            self._run.abort(error)

    def _count_items(self, job: Job) -> int:
        return 1

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        """Add the job's result to `chunk`, and return whether the job is over."""
        envelope, outcome = job.envelope, job.outcome
        if outcome is not None and envelope.kind is VALUE:
            envelope.value, envelope.frames, envelope.nbytes = outcome.value, job.frames, job.nbytes
            if outcome.row is not None:
                envelope.sample = envelope.sample._replace(row=outcome.row)
        elif outcome is not None and outcome.skipped is not None:
            # Counted on the way out, so that the budget runs out at the same item with any number of workers.
            self.stages[0].skips += 1
            envelope.value = outcome.value or envelope.value
            if self._on_skip and (error := self._on_skip(*outcome.skipped)) is not None:
                self._fail(envelope, error, None)
        chunk.append(envelope)
        return True


def _make_backend(context: StageContext, work: Work, executor: Executor, workers: Workers) -> Backend:
    if isinstance(executor, concurrent.futures.Executor):
        return FuturesBackend(work, executor)
    if executor == "process":
        from streamflow.engine.workers.process.backend import ProcessBackend

        # A process that started in its turn would stall the cameras' frames once more.
        together = workers if workers != "auto" and context.input.on_demand else 0
        return ProcessBackend(work, context, start_together=together)
    if executor == "ray":
        from streamflow.engine.workers.ray.backend import RayBackend

        return RayBackend(work, context)
    return Backend(work)
