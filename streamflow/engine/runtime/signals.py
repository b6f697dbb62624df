"""Wake-ups between the event loop and threads."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

from streamflow.errors import UsageError

T = TypeVar("T")


class Signal:
    """Wakes one task, from any thread. Many calls of `set` before it runs cost one wake-up."""

    def __init__(self) -> None:
        self._raised = False
        self._waiter: asyncio.Future[None] | None = None  # cheaper than an `anyio.Event`
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = 0

    def set(self) -> None:
        if self._raised:
            return
        self._raised = True
        if self._loop_thread == threading.get_ident():
            self._wake()
        elif self._loop is not None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._wake)

    async def wait(self, timeout_s: float | None = None) -> None:
        """Return after the next `set`, or early: check the condition again."""
        if self._loop is None:
            self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        if self._raised:
            await asyncio.sleep(0)
        else:
            self._waiter = self._loop.create_future()
            timer = None if timeout_s is None else self._loop.call_later(timeout_s, self._wake)
            try:
                await self._waiter
            finally:
                if timer is not None:
                    timer.cancel()
        self._raised = False

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class ThreadSignal:
    """The same for one waiting thread, at a fraction of the cost of `threading.Event`."""

    def __init__(self) -> None:
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        if self._gate.locked():
            try:  # noqa: SIM105, since that is three calls more for each item
                self._gate.release()
            except RuntimeError:  # another thread was quicker
                pass

    def wait(self) -> None:
        self._gate.acquire()


def require_asyncio(what: str) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise UsageError(
            f"{what} needs an asyncio event loop. Under trio, read the pipeline with `for` in a thread, "
            "as with trio.to_thread.run_sync"
        ) from None


async def in_thread(call: Callable[[], T]) -> T:
    """Run a short blocking call to its end, off the loop, in a thread that is gone afterwards."""
    done = Signal()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)
        done.set()

    thread = threading.Thread(target=run, name="streamflow-call", daemon=True)
    thread.start()
    with anyio.CancelScope(shield=True):
        while not results and not errors:
            await done.wait()
    thread.join()
    if errors:
        raise errors[0]
    return results[0]
