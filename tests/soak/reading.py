"""The consumer of a case: it reads up to a stopping point, and lets the fault strike on the way."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import anyio

from tests.soak.pipelines import rows_of


class Consumer:
    def __init__(self, case, strike_at, strike):
        self.items = []
        self.complete = False  # the epoch ran to its end
        self._case = case
        self._strike_at = strike_at
        self._strike = strike
        self._held = []

    def read(self, pipeline, stop_at=None):
        if self._case.fault == "cancellation":
            asyncio.run(self._read_until_cancelled(pipeline, stop_at))
        elif self._case.reading == "async":
            asyncio.run(self._read_async(pipeline, stop_at))
        else:
            self._maybe_strike()
            for item in pipeline:
                if self._take(item, stop_at):
                    return
            self.complete = True

    def kept_items_are_intact(self):
        return all(rows_of(item) == rows for item, rows in self._held)

    def let_go(self):
        assert self.kept_items_are_intact(), "an item changed while the consumer held it"
        for item, _ in self._held:
            if item.frames.flags.writeable:  # padding is not
                item.frames[...] = 0
        self._held.clear()

    async def _read_async(self, pipeline, stop_at):
        self._maybe_strike()
        async with pipeline.open() as items:
            async for item in items:
                if self._take(item, stop_at):
                    return
            self.complete = True

    async def _read_until_cancelled(self, pipeline, stop_at):
        scope = anyio.CancelScope()

        async def read():
            with scope:
                await self._read_async(pipeline, stop_at)

        task = asyncio.create_task(read())
        cancel = scope.cancel if self._case.choice % 2 else task.cancel
        self._strike = lambda: asyncio.get_running_loop().call_later(delay_s(self._case), cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def _take(self, item, stop_at):
        self.items.append(rows_of(item))
        if (len(self.items) + self._case.choice) % 4 == 0:
            self._held.append((item, self.items[-1]))
        self._maybe_strike()
        return len(self.items) == stop_at

    def _maybe_strike(self):
        if len(self.items) == self._strike_at:
            self._strike_at = None
            self._strike()


def delay_s(case):
    """Return how long after its item a fault strikes, so that it meets the pipeline at any point."""
    return (case.choice % 101 / 100) ** 3 * 0.03


@contextlib.contextmanager
def later(case, action):
    """Give a function that makes another thread do `action` soon. Leaving waits for that."""
    timer = threading.Timer(delay_s(case), action)
    try:
        yield timer.start
    finally:
        if timer.ident is not None:
            timer.join()
            time.sleep(0.001)  # a signal's handler runs only now


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
