"""One epoch of a pipeline: its tasks, its way out to the consumer, and its end."""

import atexit
import threading
import time
import warnings
from typing import Any

import anyio

from streamflow.engine.context import RunContext
from streamflow.engine.envelope import ERROR, LANE_END, Envelope
from streamflow.engine.plan import Plan
from streamflow.engine.runtime.segment import cut_into_segments
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.runtime.tuner import tune
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.stats.counters import State
from streamflow.engine.stats.crashes import note_crash
from streamflow.errors import StreamflowError, UsageError
from streamflow.forks import ProcessBound

_STOP_S = 1.0
_EXIT_S = 60.0
_STUCK_S = 5.0  # with no item done, after which a stop gives up on what the cameras still hold
_POLL_S = 0.005


class Run(ProcessBound):
    def __init__(self, plan: Plan, context: RunContext) -> None:
        self.plan = plan
        self.context = context
        self.segments = cut_into_segments(plan.build(context), context, serving=plan.spec.serving)
        self.output = self.segments[-1].output
        self.failure: BaseException | None = None  # overtakes the items in the queue
        self.loop_thread: threading.Thread | None = None  # if the run has a loop of its own
        self._counters = context.counters
        self._stop = Signal()
        self._starting = threading.Lock()
        self._closing = threading.RLock()
        self._stopping = self._closed = False
        self._executing_in: threading.Thread | None = None
        self._on_demand = self.segments[0].head if plan.spec.on_demand else None
        if self._on_demand is not None and len(self.segments) == 1 and not self.segments[0].operators:
            self._on_demand.straight_to = self.output
        self._began = time.monotonic()
        context.abort = self.abort
        context.wake_source = self.segments[0].wake.set

    def begin(self) -> None:
        self._counters.publish()
        self._counters.consumer.enter(State.WORKING)

    async def execute(self) -> None:
        """Run until `close`. Errors reach the consumer through `poll`, and are never raised here."""
        self._executing_in = threading.current_thread()
        try:
            async with anyio.create_task_group() as tasks:
                with self._starting:
                    for segment in self.segments if not self._stopping else ():
                        segment.begin(tasks)
                        tasks.start_soon(segment.run)
                # Where items come from outside, idle workers cost nothing and waiting ones cost latency.
                if not self.plan.spec.on_demand and not self.plan.spec.serving:
                    tasks.start_soon(tune, self.segments, self.context)
                while not self._stopping:
                    await self._stop.wait()
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            error: BaseException = group
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            self.abort(error)
        finally:
            self._executing_in = None
            self.abort(StreamflowError("the pipeline's task was cancelled"), crash=False)  # unless it was told to stop
            self._enter_stopped()

    def abort(self, error: BaseException, *, crash: bool = True) -> None:
        if self.failure is None and not self._stopping:
            if crash:
                note_crash(self._counters.name, error)
            self.failure = error
            self.output.readable.set()

    def poll(self) -> Envelope | None:
        """Return the consumer's next envelope, or None if there is none yet, or will be no more."""
        if self.inherited:
            raise UsageError("this iteration began before the process was forked. Start a new one in this process")
        while self._counters.warnings:
            warnings.warn(self._counters.warnings.popleft(), stacklevel=4)
        if self.failure is not None:
            raise self.failure
        if (source := self._on_demand) is not None and (envelope := source.demand()) is not None:
            self._counters.consumer.enter(State.WORKING)
            return envelope
        while True:
            if not (taken := self.output.take(1)):
                self._counters.consumer.enter(State.STOPPED if self.output.ended else State.STARVED)
                return None
            if taken[0].kind is LANE_END:
                continue
            if source is None or source.hand_over(taken[0]):
                self._counters.consumer.enter(State.WORKING)
                return taken[0]

    def deliver(self, envelope: Envelope) -> Any:
        """Count an envelope as delivered and return its value, or raise its error."""
        if envelope.kind is ERROR:
            if not self.plan.spec.serving:
                note_crash(self._counters.name, envelope.value)
            raise envelope.value
        counters, now = self._counters, time.monotonic()
        if not counters.items:
            counters.startup_s = now - self._began
        counters.delivered_at = now
        counters.items += 1
        counters.frames += envelope.frames
        counters.latency.add(now - envelope.arrival)
        for note in self.context.on_handover:
            note(envelope, now)
        for hook in self.context.on_delivery:
            hook(envelope.value)
        return envelope.value

    def close(self, reason: BaseException | None = None) -> None:
        """Stop everything and wait for it, from any thread. A consumer that is still reading gets `reason`."""
        if self.inherited:
            return
        if reason is not None:
            self.abort(reason, crash=False)
        with self._closing:
            if self._closed:
                return
            self._closed = True
            try:
                self._wind_down()
            finally:
                with self._starting:
                    self._stopping = True
                self._stop.set()
                self._tear_down()

    def _wind_down(self) -> None:
        """A camera's frames never come again, so let those that wait reach the last stage that keeps them."""
        last = next((segment for segment in reversed(self.segments) if segment.head.finishes), None)
        if last is None or not self.plan.spec.live or self._executing_in in (None, threading.current_thread()):
            return
        last.discard()
        self.segments[0].head.wind_down()
        done, since = -1, 0.0
        while self._executing_in is not None and not last.head.ended:
            if done < (done := sum(stage.items for segment in self.segments for stage in segment.stages)):
                since = time.monotonic()
            elif time.monotonic() > since + _STUCK_S:
                return
            time.sleep(_POLL_S)

    def _tear_down(self) -> None:
        complete = self.failure is None and self.output.ended
        heads = [segment.head for segment in self.segments]
        self._enter_stopped()
        for head in heads:
            head.stop()
        self.context.shared.close()
        deadline = time.monotonic() + _STOP_S
        stuck = set()
        for head in heads:
            for thread, label in head.threads().items():
                if _has_ended(thread, deadline):
                    continue
                if isinstance(head, WorkerStep) and head.work.always_returns:
                    _wait_at_exit(thread)
                else:
                    stuck.add(f"{label}, in stage {head.stages[0].name!r},")
        if self.loop_thread is not None and not _has_ended(self.loop_thread, deadline + 0.2):
            on_loop = [stage.name for stage in self._counters.stages.values() if stage.executor in ("inline", "async")]
            stuck.add(f"a function on the event loop, in one of the stages {on_loop},")
        for segment in self.segments:
            segment.finish()
        if not complete:
            self.context.resources.close()
        for label in sorted(stuck):
            message = f"{label} has not returned. Its thread is left running, and will not keep Python from exiting."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _enter_stopped(self) -> None:
        self._counters.consumer.enter(State.STOPPED)
        for segment in self.segments:
            segment.clock.enter(State.STOPPED)


def _wait_at_exit(thread: threading.Thread) -> None:
    if threading.main_thread().is_alive():
        atexit.register(thread.join, _EXIT_S)
    else:
        thread.join(_EXIT_S)


def _has_ended(thread: threading.Thread, deadline: float) -> bool:
    if thread is threading.current_thread():  # the garbage collector can close a run from one of its own threads
        return True
    if thread.is_alive():
        thread.join(max(0.0, deadline - time.monotonic()))
    return not thread.is_alive()
