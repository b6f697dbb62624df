"""What stages count while they run. One thread writes each counter, and any may read it."""

import enum
import itertools
import threading
import time
import weakref
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from streamflow.engine.envelope import VALUE, Cursor, Envelope
from streamflow.engine.runtime.queue import Queue
from streamflow.engine.stats.cameras import CameraTrends
from streamflow.engine.stats.cpu import CpuMeter
from streamflow.engine.stats.figures import LATENCY_BOUNDS_S, Adviser, Latency, Remarks, Role, StageStats
from streamflow.engine.stats.loop import LoopWatch
from streamflow.engine.stats.snapshot import Stats
from streamflow.forks import ForkSafeLock, ProcessBound

MAX_REMEMBERED_FILES = 10_000


class State(enum.IntEnum):
    WORKING = 0
    STARVED = 1
    BLOCKED = 2
    FINISHED = 3  # done, while later stages still run
    STOPPED = 4


class Clock:
    """Splits the wall time of a segment, or of the consumer, into states."""

    def __init__(self) -> None:
        self.state = State.STOPPED
        self.workers = 1
        self.on_switch: Callable[[State], None] | None = None  # told of the new state before it starts or stops
        self._seconds = [0.0] * len(State)
        self._worker_seconds = 0.0
        self._since = time.monotonic()
        self._lock = threading.RLock()  # a finalizer may stop a clock in the middle of a reading

    def enter(self, state: State) -> None:
        if state is not self.state:
            with self._lock:
                self._settle()
                if (
                    (state is State.STOPPED or self.state is State.STOPPED)
                    and self.on_switch
                    and state is not self.state
                ):
                    self.on_switch(state)
                self.state = state

    def resize(self, workers: int) -> None:
        with self._lock:
            self._settle()
            self.workers = workers

    def read(self) -> tuple[list[float], float]:
        """Return the seconds in each state, and the seconds that all workers together were there for."""
        with self._lock:
            self._settle()
            return list(self._seconds), self._worker_seconds

    def starved_s(self) -> float:
        return self.read()[0][State.STARVED]

    def _settle(self) -> None:
        now = time.monotonic()
        passed, self._since = now - self._since, now
        self._seconds[self.state] += passed
        if self.state is not State.STOPPED:
            self._worker_seconds += passed * self.workers


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(LATENCY_BOUNDS_S) + 1)
        self._total_s = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self._counts[bisect_left(LATENCY_BOUNDS_S, seconds)] += count
        self._total_s += seconds * count

    def read(self) -> Latency:
        return Latency(tuple(self._counts), self._total_s)


class StageCounters:
    """One stage's figures, over all epochs. Fused stages share the clock and the queue of their segment."""

    def __init__(self, name: str, kind: str) -> None:
        self.name = name
        self.kind = kind
        self.executor = "inline"
        self.segment = name
        self.role: Role = "work"
        self.advice: Adviser | None = None
        self.remarks: Remarks | None = None
        self.clock = Clock()
        self.queue: Queue | None = None
        self.items = self.frames = self.bytes = self.errors = self.skips = self.drops = 0
        self.repeats = self.timeouts = 0
        self.last_error = ""  # only its class: its text may name files
        self.busy_s = self.cpu_s = 0.0
        self.latency = Histogram()
        self.tallies: Counter[str] = Counter()
        self.calls: dict[Hashable, float] = {}  # when each call that is under way began, by worker or camera
        self.lanes: int | None = None
        self.abandoned_calls: tuple[tuple[str, float], ...] = ()  # when the consumer last gave up waiting

    def count(self, chunk: list[Envelope], seconds: float) -> None:
        """Add the items that the stage gave out, and the time that it spent on them."""
        items = 0
        for envelope in chunk:
            if envelope.kind is VALUE:
                items += 1
                if envelope.nbytes:
                    self.bytes += envelope.nbytes
                    self.frames += envelope.frames
        self.busy_s += seconds
        if items:
            self.items += items
            self.latency.add(seconds / items, items)

    def read_calls(self) -> tuple[tuple[str, float], ...]:
        calls, now = self.calls.copy(), time.monotonic()
        return tuple((key if isinstance(key, str) else "", now - began) for key, began in calls.items())

    def read(self, *, running: bool) -> StageStats:
        seconds, worker_s = self.clock.read()
        queue, latency = self.queue, self.latency.read()
        return StageStats(
            name=self.name,
            kind=self.kind,
            executor=self.executor,
            segment=self.segment,
            workers=1 if self.executor == "inline" else self.clock.workers,
            items=self.items,
            frames=self.frames,
            bytes=self.bytes,
            errors=self.errors,
            skips=self.skips,
            drops=self.drops,
            repeats=self.repeats,
            timeouts=self.timeouts,
            last_error=self.last_error,
            busy_s=self.busy_s,
            cpu_s=self.cpu_s,
            worker_s=sum(seconds[: State.STOPPED]) if self.executor == "inline" else worker_s,
            working_s=seconds[State.WORKING],
            starved_s=seconds[State.STARVED],
            blocked_s=seconds[State.BLOCKED],
            latency=latency,
            queue_depth=0 if queue is None else len(queue),
            queue_capacity=0 if queue is None else max(queue.limit, len(queue)),
            queue_bytes=0 if queue is None else queue.nbytes,
            tallies=dict(self.tallies),
            advice=self.advice,
            role=self.role,
            remarks=self.remarks,
            calls=self.read_calls() if running else self.abandoned_calls,
            usual_call_s=latency.quantile(0.99),
            lanes=self.lanes,
        )


class Tracer(Protocol):
    def __call__(self, stage: str, track: str, start: float, seconds: float, item: Cursor) -> None:
        """Note that `stage` spent `seconds` on an item from `start` (`time.monotonic`), on the worker `track`."""


class PipelineCounters(ProcessBound):
    """All the counters of one pipeline."""

    def __init__(self, read_sources: Callable[[], dict[str, dict[str, Any]]] = dict) -> None:
        self.name: str | None = None
        self.stages: dict[str, StageCounters] = {}
        self.consumer = Clock()
        self.startup_s = 0.0
        self.items = self.frames = 0
        self.delivered_at = 0.0  # when the consumer got its last item
        self.latency = Histogram()
        self.skipped: dict[str, str] = {}
        self.warnings: deque[Warning] = deque()  # raised in the consumer's thread, where its filters apply
        self.tracer: Tracer | None = None
        self.read_sources = read_sources  # a live source's figures, by camera
        self.loop = LoopWatch(self.consumer.starved_s)
        self._warned: set[str] = set()
        self._cpu = CpuMeter()
        self._trends = CameraTrends()
        switch = weakref.WeakMethod(self._switch)  # or a cycle would keep a dropped pipeline in the exporters' list
        self.consumer.on_switch = lambda state: (method := switch()) and method(state)

    def stage(self, name: str, kind: str, *, before: str | None = None) -> StageCounters:
        if name not in self.stages:
            stages = list(self.stages.items())
            stages.insert(list(self.stages).index(before) if before else len(stages), (name, StageCounters(name, kind)))
            self.stages = dict(stages)
        return self.stages[name]

    def publish(self) -> None:
        """Give the pipeline a name if it has none, and make it known to exporters."""
        with _lock:
            self.name = self.name or f"pipeline-{next(_numbers)}"
            _published[self] = None

    def warn_once(self, subject: str, warning: Warning) -> None:
        if subject not in self._warned:
            if len(self._warned) < MAX_REMEMBERED_FILES:
                self._warned.add(subject)
            self.warnings.append(warning)

    def read(self) -> Stats:
        (seconds, _), state = self.consumer.read(), self.consumer.state
        running, sources, (process_cpu_s, machine_cpu_s) = (
            state is not State.STOPPED,
            self._trends.add_to(self.read_sources(), time.monotonic()),
            self._cpu.read(),
        )
        return Stats(
            name=self.name or "pipeline",
            stages=tuple(stage.read(running=running) for stage in list(self.stages.values())),
            running=running,
            elapsed_s=sum(seconds[: State.STOPPED]),
            consumer_wait_s=seconds[State.STARVED],
            startup_s=self.startup_s,
            items=self.items,
            frames=self.frames,
            latency=self.latency.read(),
            skipped=dict(self.skipped),
            sources=sources,
            consumer_step_s=time.monotonic() - self.delivered_at if state is State.WORKING else 0.0,
            lag_growth_s=max((figures["lag_s"] for figures in sources.values()), default=0.0),
            loop_blocked_s=self.loop.read(),
            process_cpu_s=process_cpu_s,
            machine_cpu_s=machine_cpu_s,
        )

    def _switch(self, state: State) -> None:
        self._cpu.switch(running=state is not State.STOPPED)
        self.delivered_at = time.monotonic()
        # Stopping ends or forgets the calls, but whoever pressed Ctrl-C on a hang will ask for the stats afterwards.
        for stage in list(self.stages.values()):
            stage.abandoned_calls = stage.read_calls() if self.consumer.state is State.STARVED else ()


_lock = ForkSafeLock()
_numbers = itertools.count(1)
_published: weakref.WeakKeyDictionary[PipelineCounters, None] = weakref.WeakKeyDictionary()  # a set in order


def published_counters() -> list[PipelineCounters]:
    """Return the counters of the pipelines in this process that have run and still exist, oldest first."""
    with _lock:
        return [counters for counters in _published if not counters.inherited]
