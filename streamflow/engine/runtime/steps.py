"""The two kinds of step that stages build. A segment is one head, then any number of operators."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import anyio.abc

from streamflow.engine.envelope import SCALARS, VALUE, Envelope
from streamflow.engine.runtime.queue import Queue
from streamflow.engine.runtime.signals import Signal
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.scope import Scope

# What a function on the loop may raise for one item. Nothing can cancel a plain call, so its CancelledError is its own.
ITEM_ERRORS = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)


class Head(ABC):
    """Where a segment gets its items: a source, or workers that read the queue before them.

    Its methods run on the loop and never wait, but for `stop`, `threads` and `finish`.
    """

    input: Queue  # for all but the source
    output: Queue  # its segment's
    straight_to: Queue | None = None  # the consumer's, where no step follows an on-demand source and so no loop need
    finishes = False  # what a live source has accepted must still reach it when the run stops
    gathered = 1  # how many of its items its segment makes into one

    def __init__(self, *stages: StageCounters) -> None:
        self.stages = list(stages)

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:  # noqa: B027
        """Begin. Set `wake`, from any thread, whenever `take` may have something new."""

    def pump(self) -> None:  # noqa: B027
        """Keep the workers fed, even while the segment's queue is full."""

    @abstractmethod
    def take(self, most: int) -> list[Envelope]:
        """Return up to `most` items that are ready."""

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @property
    def starved(self) -> bool:
        """Whether it would do more with more input."""
        return False

    @property
    def deadline(self) -> float | None:
        """When to call `take` again even without a wake-up, on the `time.monotonic` clock."""
        return None

    @property
    def workers(self) -> int:
        return 1

    def facts(self) -> list[str]:
        """Return what `explain` says about it."""
        return [self.stages[0].executor]

    def demand(self) -> Envelope | None:
        """Tell an on-demand source that the consumer waits, from its thread. With `straight_to`, it may get an item."""
        return None

    def hand_over(self, envelope: Envelope) -> bool:
        """Show an on-demand source what the consumer is about to get, or a ROUND. Return whether it should get it."""
        return True

    def wind_down(self) -> None:  # noqa: B027
        """Tell a live source, from any thread, to accept nothing more, to send what it holds, and then to end."""

    def stop(self) -> None:  # noqa: B027
        """Tell its threads to end, from any thread, without waiting. May come before `start`, or twice."""

    def threads(self) -> dict[threading.Thread, str]:
        """Return the threads to wait for, each with what it runs."""
        return {}

    def finish(self) -> None:  # noqa: B027
        """Let go of everything, once the threads have ended. Runs off the loop."""


class Operator(ABC):
    """A cheap step that runs on the loop as a plain call."""

    deadline: float | None = None  # when to call `flush`, on the `time.monotonic` clock
    gathers = 1  # how many items make one output
    timed = False  # whether it ever sets a deadline

    def __init__(self, stage: StageCounters | None) -> None:
        self.stage = stage

    @abstractmethod
    def push(self, chunk: list[Envelope]) -> list[Envelope]: ...

    def flush(self) -> list[Envelope]:
        """Give up what it holds: the input has ended, or the deadline has passed. A new deadline asks for more time."""
        return []

    def finish(self) -> None:  # noqa: B027
        """Let go of what it holds, once the run has stopped. Runs off the loop."""


Step = Head | Operator


class ScopedOperator(Operator):
    """Runs another operator within a scope."""

    def __init__(self, inner: Operator, scope: Scope) -> None:
        super().__init__(inner.stage)
        self.gathers, self.timed = inner.gathers, inner.timed
        self._inner = inner
        self._scope = scope

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        with self._scope():
            chunk = self._inner.push(chunk)
        self.deadline = self._inner.deadline
        return chunk

    def flush(self) -> list[Envelope]:
        with self._scope():
            chunk = self._inner.flush()
        self.deadline = self._inner.deadline
        return chunk

    def finish(self) -> None:
        self._inner.finish()


class Apply(Operator):
    """Replaces each value by what a function makes of it."""

    stage: StageCounters

    def __init__(self, stage: StageCounters, function: Callable[[Any], Any]) -> None:
        super().__init__(stage)
        self._function = function

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        function = self._function
        for envelope in chunk:
            if envelope.kind is VALUE:
                try:
                    value = envelope.value = function(envelope.value)
                    if envelope.nbytes or type(value) not in SCALARS:
                        envelope.carry(value)
                except ITEM_ERRORS as error:
                    self.stage.errors += 1
                    self.stage.last_error = type(error).__name__
                    envelope.fail(error, self.stage.name)
        return chunk


class Relay(Head):
    """Hands on its input, so that an operator can have a segment of its own."""

    def take(self, most: int) -> list[Envelope]:
        return self.input.take(most)

    @property
    def ended(self) -> bool:
        return self.input.ended

    @property
    def starved(self) -> bool:
        return True
