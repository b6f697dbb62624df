"""Sources made from iterators: in memory, blocking, or async."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterable, Callable, Iterator
from typing import Any

import anyio
import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope
from streamflow.engine.runtime.signals import Signal, ThreadSignal
from streamflow.engine.runtime.steps import ITEM_ERRORS, Head
from streamflow.engine.stats.counters import StageCounters

_CLEAN_UP_S = 1.0


class MemoryFeed(Head):
    """Reads an iterator that never waits, on the loop."""

    def __init__(
        self, context: StageContext, read: Callable[[int], list[Envelope]], stage: StageCounters | None = None
    ) -> None:
        super().__init__(stage or context.counters)
        self._counters = context.run.counters
        self._read = read
        self._ended = False

    def take(self, most: int) -> list[Envelope]:
        start = time.monotonic()
        chunk = self._read(most)
        self._ended = not chunk
        self.stages[0].count(chunk, seconds := time.monotonic() - start)
        if chunk and self._counters.tracer:
            self._counters.tracer(self.stages[0].name, "loop", start, seconds, chunk[0].start)
        return chunk

    @property
    def ended(self) -> bool:
        return self._ended


class _BufferedFeed(Head):
    def __init__(self, context: StageContext, executor: str) -> None:
        super().__init__(context.counters)
        self._counters = context.run.counters
        self._position = context.run.start
        self.stages[0].executor = executor
        self._buffer = context.run.make_queue()

    def take(self, most: int) -> list[Envelope]:
        return self._buffer.take(most)

    @property
    def ended(self) -> bool:
        return self._buffer.ended

    def finish(self) -> None:
        self._buffer.clear()

    def _ask(self) -> float:
        """Note that the iterator is asked for its next item, and return the time."""
        now = self.stages[0].calls[0] = time.monotonic()
        return now

    def _offer(self, chunk: list[Envelope], since: float) -> None:
        stage = self.stages[0]
        stage.calls.clear()
        stage.count(chunk, seconds := time.monotonic() - since)
        if self._counters.tracer:
            self._counters.tracer(stage.name, stage.name, since, seconds, chunk[0].start)
        self._position += len(chunk)
        self._buffer.add(chunk)

    def _fail(self, error: BaseException, since: float) -> None:
        self.stages[0].errors += 1
        envelope = Envelope(None, self._position, since).fail(error, self.stages[0].name, "reading the source")
        self._offer([envelope], since)


class ThreadFeed(_BufferedFeed):
    """Reads a generator that may block, on a thread of its own, where the generator is also closed.

    It may yield a list of envelopes at once. During long work it should yield None now and then, so that it can stop.
    """

    def __init__(
        self, context: StageContext, envelopes: Callable[[], Iterator[Envelope | list[Envelope] | None]], label: str
    ) -> None:
        super().__init__(context, "thread")
        self._envelopes = envelopes
        self._label = label
        self._room = self._buffer.writable = ThreadSignal()
        self._stopped = False
        self._thread = threading.Thread(target=self._read, name=f"streamflow-{self.stages[0].name}", daemon=True)

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._buffer.readable = wake
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._room.set()

    def threads(self) -> dict[threading.Thread, str]:
        return {self._thread: self._label}

    def _read(self) -> None:
        since = self._ask()
        try:
            with contextlib.closing(self._envelopes()) as envelopes:  # type: ignore[type-var]
                for envelope in envelopes:
                    if not envelope and not self._stopped:
                        continue
                    if envelope:
                        self._offer(envelope if isinstance(envelope, list) else [envelope], since)
                    del envelope
                    while not self._stopped and not self._buffer.room():
                        self._room.wait()
                    if self._stopped:
                        break
                    since = self._ask()
        except BaseException as error:
            self._fail(error, since)
        self.stages[0].calls.clear()
        self._buffer.close()


class AsyncFeed(_BufferedFeed):
    """Reads an async iterable in a task."""

    def __init__(self, context: StageContext, items: Callable[[], AsyncIterable[Any]]) -> None:
        super().__init__(context, "async")
        self._items = items
        self._room = self._buffer.writable = Signal()

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._buffer.readable = wake
        self._tasks = tasks
        tasks.start_soon(self._read)

    async def _read(self) -> None:
        since, to_skip, items = self._ask(), self._position, None
        try:
            items = aiter(self._items())
            async for item in items:
                if to_skip:
                    to_skip -= 1
                    continue
                self._offer([Envelope(item, self._position, time.monotonic()).carry(item)], since)
                while not self._buffer.room():
                    await self._room.wait()
                since = self._ask()
        except ITEM_ERRORS as error:
            if isinstance(error, asyncio.CancelledError) and self._tasks.cancel_scope.cancel_called:
                raise
            self._fail(error, since)
        finally:
            self.stages[0].calls.clear()
            if (close := getattr(items, "aclose", None)) is not None:
                with anyio.move_on_after(_CLEAN_UP_S, shield=True):
                    await close()
        self._buffer.close()
