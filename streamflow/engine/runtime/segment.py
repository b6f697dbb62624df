"""A segment is one task on the loop: it moves items from its head, through its operators, into its queue."""

import itertools
import logging
import time
from collections import deque

import anyio.abc

from streamflow.engine.context import RunContext
from streamflow.engine.envelope import ERROR, VALUE, Envelope
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.steps import Head, Operator, Relay, Step
from streamflow.engine.stats.counters import StageCounters, State

_TURN_S = 1e-3  # then other tasks on the loop get theirs
_GIL_TURN_S = 5e-3  # then other threads get theirs
_MAX_CHUNK = 128
_HEAVY_BYTES = 2**20

_log = logging.getLogger("streamflow")


class Segment:
    def __init__(self, head: Head, operators: list[Operator], run: RunContext, *, serving: bool) -> None:
        self.head = head
        self.operators = operators
        self.output = head.output = run.make_queue()
        self.wake = self.output.writable = Signal()
        self.stages: list[StageCounters] = head.stages + [step.stage for step in operators if step.stage]
        self.clock = self.stages[0].clock
        self._counters = run.counters
        self._pending: deque[Envelope] = deque()  # made, but the queue is full
        self._gathers = head.gathered = max((step.gathers for step in operators), default=1)
        # Where no stage works on single items, a smaller chunk than a batch would only be held by the next step.
        first = next((step for step in operators if step.stage or step.gathers > 1), None)
        self._least_chunk = self._chunk_size = first.gathers if first and not run.counters.tracer else 1
        self._flushed = self._discards = False
        self._serving = serving
        self._without_nap_s = 0.0
        self.later: list[Head] = []
        self._waits_for_later = False
        self.on_starving: list[Segment] = []  # earlier segments that hold a partial result back until then

    async def run(self) -> None:
        while not self.output.closed:
            self._advance()
            if not self.output.closed:
                deadline = self._deadline() if self.clock.state is not State.BLOCKED else None
                if self.head.starved:
                    for earlier in self.on_starving:
                        if earlier._waits_for_later:
                            earlier.wake.set()
                await self.wake.wait(None if deadline is None else max(0.0, deadline - time.monotonic()))

    def begin(self, tasks: anyio.abc.TaskGroup) -> None:
        for stage in self.stages:
            stage.segment, stage.clock, stage.queue = self.stages[0].name, self.clock, self.output
            stage.calls.clear()
        self.clock.resize(self.head.workers)
        self.clock.enter(State.WORKING)
        self.head.start(self.wake, tasks)

    def discard(self) -> None:
        """From now on keep the head going, and throw its results away. Called from any thread."""
        self._discards = True
        self.wake.set()

    def finish(self) -> None:
        """Let go of every item, once the run has stopped."""
        self.head.finish()
        self.output.clear()
        self._pending.clear()
        for operator in self.operators:
            operator.finish()

    def _advance(self) -> None:
        head, output, pending = self.head, self.output, self._pending
        if self._discards:
            return self._throw_away()
        turn_ends = time.monotonic() + _TURN_S
        while True:
            head.pump()
            if pending:
                output.put(pending)
            if self._flushed and not pending:
                output.close()
                return self.clock.enter(State.FINISHED)
            if pending or not (room := output.room()):
                if not pending and head.ended and self._gathers == 1 and not self._flushed and self._flush(every=True):
                    continue
                return self.clock.enter(State.BLOCKED)
            start = time.monotonic()
            if start > turn_ends:
                self.clock.enter(State.WORKING)
                if self._chunk_size <= self._least_chunk:
                    self._share_the_gil(start - turn_ends + _TURN_S)
                return self.wake.set()
            if chunk := head.take(min(self._chunk_size, room * self._gathers)):
                self._move(chunk, start)
            elif not self._flush(every=head.ended):
                return self.clock.enter(State.STARVED if head.starved else State.WORKING)

    def _throw_away(self) -> None:
        self.head.pump()
        for envelope in (chunk := self.head.take(_MAX_CHUNK)):
            if envelope.kind is ERROR:
                _log.warning("A stage failed as the pipeline stopped.", exc_info=envelope.value)
        if chunk:
            self.wake.set()

    def _share_the_gil(self, worked_s: float) -> None:
        """A busy loop drops the GIL so briefly at each turn that no waiting thread gets it, nor ever asks for it."""
        self._without_nap_s += worked_s
        if self._without_nap_s > _GIL_TURN_S:
            self._without_nap_s = 0.0
            time.sleep(1e-5)

    def _move(self, chunk: list[Envelope], start: float) -> None:
        heavy = chunk[-1].nbytes > _HEAVY_BYTES
        if self.operators:
            self.clock.enter(State.WORKING)
            for envelope in chunk if self._serving else ():
                if envelope.kind is VALUE and not envelope.wanted:
                    envelope.empty()
            chunk = self._push(chunk, self.operators)
        self._pending.extend(chunk)
        # Small, quick items travel in chunks, which spreads the cost of each step over many.
        if heavy or (chunk and chunk[-1].nbytes > _HEAVY_BYTES) or self._counters.tracer:
            self._chunk_size = 1 if self._counters.tracer else self._least_chunk
        elif time.monotonic() - start < _TURN_S / 2:
            self._chunk_size = max(self._least_chunk, min(_MAX_CHUNK, 2 * self._chunk_size))
        else:
            self._chunk_size = max(self._least_chunk, self._chunk_size // 2)

    def _push(self, chunk: list[Envelope], operators: list[Operator]) -> list[Envelope]:
        for operator in operators:
            if not chunk:
                break
            start = time.monotonic()
            if operator.stage is not None:
                operator.stage.calls[0] = start
            chunk = operator.push(chunk)
            self._count(operator, chunk, start)
        return chunk

    def _flush(self, *, every: bool) -> bool:
        """Flush every operator, or those whose deadline has passed. Return whether that has led anywhere."""
        flushed = self._waits_for_later = False
        for number, operator in enumerate(self.operators):
            start = time.monotonic()
            due = operator.deadline is not None and operator.deadline <= start
            # A partial batch would only queue behind busy workers, so it may as well go on filling.
            if due and not every and not all(head.starved for head in self.later):
                self._waits_for_later = True
            elif due or every:
                self._count(operator, chunk := operator.flush(), start)
                self._pending.extend(self._push(chunk, self.operators[number + 1 :]))
                if every and operator.deadline is not None:
                    return False
                flushed = True
        self._flushed = every
        return flushed or every

    def _count(self, operator: Operator, chunk: list[Envelope], start: float) -> None:
        if operator.stage is not None:
            operator.stage.calls.clear()
            operator.stage.count(chunk, seconds := time.monotonic() - start)
            if chunk and self._counters.tracer:
                self._counters.tracer(operator.stage.name, "loop", start, seconds, chunk[0].start)

    def _deadline(self) -> float | None:
        first = self.head.deadline
        for step in () if self._waits_for_later else self.operators:
            if (deadline := step.deadline) is not None and (first is None or deadline < first):
                first = deadline
        return first


def cut_into_segments(steps: list[Step], run: RunContext, *, serving: bool = False) -> list[Segment]:
    """Start a segment at each head, and with fusion off at each stage, and join them by their queues."""
    groups: list[tuple[Head, list[Operator]]] = []
    for step in steps:
        if isinstance(step, Head):
            groups.append((step, []))
        elif step.stage is not None and not run.settings.fuses:
            groups.append((Relay(), [step]))
        else:
            groups[-1][1].append(step)
    segments = [Segment(head, operators, run, serving=serving) for head, operators in groups]
    for before, after in itertools.pairwise(segments):
        after.head.input = before.output
        before.output.readable = after.wake
    timed = any(isinstance(step, Operator) and step.timed for step in steps)
    for number, segment in enumerate(segments if timed else ()):
        segment.later = [later.head for later in segments[number + 1 :]]
        segment.on_starving = segments[:number]
    return segments
