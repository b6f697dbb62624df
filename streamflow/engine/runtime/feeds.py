"""Sources made from iterators: in memory, blocking, or async."""

import asyncio
import contextlib
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Any

import anyio
import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import Envelope
from streamflow.engine.runtime.signals import Signal, ThreadSignal
from streamflow.engine.runtime.steps import ITEM_ERRORS, Head
from streamflow.engine.stats.counters import StageCounters

_CLEAN_UP_S = 1.0
_KEPT_SPECIMENS = 8


class FiniteFeed(Head):
    """A source that ends. It then offers its `specimens`, which are items of the epoch, to model padding on."""

    def __init__(self, context: StageContext, stage: StageCounters) -> None:
        super().__init__(stage)
        self.specimens: Iterable[Any] = ()
        self._counters = context.run.counters
        self._stand_ins = context.run.stand_ins
        self._position = context.run.start

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self._stand_ins.wake = wake

    def take(self, most: int) -> list[Envelope]:
        chunk = self._take(most)
        return chunk if chunk or not self._exhausted else self._stand_ins.send(self.specimens, self._position)

    @property
    def ended(self) -> bool:
        return self._exhausted and not self._stand_ins.wanted

    @abstractmethod
    def _take(self, most: int) -> list[Envelope]: ...

    @property
    @abstractmethod
    def _exhausted(self) -> bool: ...


class MemoryFeed(FiniteFeed):
    """Reads an iterator that never waits, on the loop."""

    def __init__(
        self, context: StageContext, read: Callable[[int], list[Envelope]], stage: StageCounters | None = None
    ) -> None:
        super().__init__(context, stage or context.counters)
        self._read = read
        self._ended = False

    def _take(self, most: int) -> list[Envelope]:
        start = time.monotonic()
        chunk = self._read(most)
        self._ended = not chunk
        self.stages[0].count(chunk, seconds := time.monotonic() - start)
        if chunk and self._counters.tracer:
            self._counters.tracer(self.stages[0].name, "loop", start, seconds, chunk[0].start)
        return chunk

    @property
    def _exhausted(self) -> bool:
        return self._ended


class _BufferedFeed(FiniteFeed):
    def __init__(self, context: StageContext, executor: str) -> None:
        super().__init__(context, context.counters)
        self.stages[0].executor = executor
        self._buffer = context.run.make_queue()
        self._kept: list[Any] = []
        self.specimens = self._kept

    def _take(self, most: int) -> list[Envelope]:
        return self._buffer.take(most)

    @property
    def _exhausted(self) -> bool:
        return self._buffer.ended

    def finish(self) -> None:
        self._buffer.clear()
        self._kept.clear()

    def keep_specimen(self, item: Any) -> None:
        """Note an item of an iterator, which can't be asked for it again."""
        if self._stand_ins.wanted and len(self._kept) < _KEPT_SPECIMENS:
            self._kept.append(item)
        elif self._kept and not self._stand_ins.wanted:
            self._kept.clear()

    def _ask(self) -> float:
        """Note that the iterator is asked for its next item, and return the time."""
        now = self.stages[0].calls[0] = time.monotonic()
        return now

    def _offer(self, envelope: Envelope, since: float) -> None:
        stage = self.stages[0]
        stage.calls.clear()
        stage.count([envelope], seconds := time.monotonic() - since)
        if self._counters.tracer:
            self._counters.tracer(stage.name, stage.name, since, seconds, envelope.start)
        self._position += 1
        self._buffer.put(deque([envelope]))

    def _fail(self, error: BaseException, since: float) -> None:
        self.stages[0].errors += 1
        envelope = Envelope(None, self._position, since).fail(error, self.stages[0].name, "reading the source")
        self._offer(envelope, since)


class ThreadFeed(_BufferedFeed):
    """Reads a generator that may block, on a thread of its own, where the generator is also closed.

    During long work it should yield None now and then, which lets the thread stop.
    """

    def __init__(self, context: StageContext, envelopes: Callable[[], Iterator[Envelope | None]], label: str) -> None:
        super().__init__(context, "thread")
        self._envelopes = envelopes
        self._label = label
        self._room = self._buffer.writable = ThreadSignal()
        self._stopped = False
        self._thread = threading.Thread(target=self._read, name=f"streamflow-{self.stages[0].name}", daemon=True)

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        super().start(wake, tasks)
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
                    if envelope is None and not self._stopped:
                        continue
                    if envelope is not None:
                        self._offer(envelope, since)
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
        super().start(wake, tasks)
        self._buffer.readable = wake
        self._tasks = tasks
        tasks.start_soon(self._read)

    async def _read(self) -> None:
        since, to_skip, items = self._ask(), self._position, None
        try:
            items = aiter(self._items())
            async for item in items:
                self.keep_specimen(item)
                if to_skip:
                    to_skip -= 1
                    continue
                self._offer(Envelope(item, self._position, time.monotonic()).carry(item), since)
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
