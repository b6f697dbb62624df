"""The consumer's side of a run: a plain iterator over a loop of its own, or an async one on the caller's."""

import _thread
import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

import anyio

from streamflow.engine.progress import Progress
from streamflow.engine.runtime.run import Run
from streamflow.engine.runtime.signals import Signal, ThreadSignal, in_thread, require_asyncio
from streamflow.engine.session import Session

_FINALIZER_S = 0.01


def iterate(session: Session) -> Iterator[Any]:
    """Yield one epoch. As a generator it claims that epoch only at the first `next`, and cleans up when dropped."""
    session.end_older_run()
    again = True
    while again:
        progress = session.progress
        again = progress.may_roll_over
        run = session.begin()
        try:
            readable = run.output.readable = ThreadSignal()
            run.loop_thread = threading.Thread(target=_run_loop, args=(run,), name="streamflow", daemon=True)
            run.loop_thread.start()
            while True:
                ended = run.output.closed
                if (envelope := run.poll()) is not None:
                    # Popped as it is yielded, so that no reference here keeps the item's buffer from being reused.
                    item = [run.deliver(envelope)]
                    progress.cursor, again = envelope.end, False
                    del envelope
                    yield item.pop()
                elif ended:
                    break
                else:
                    readable.wait()
            _finish(run, progress)
        except GeneratorExit:
            _end_in_finalizer(session, run)
            raise
        finally:
            session.end(run)


def _finish(run: Run, progress: Progress) -> None:
    for hook in run.context.on_exhausted:
        hook()
    progress.finish()


def _run_loop(run: Run) -> None:
    try:
        anyio.run(run.execute)
    except BaseException as error:  # a loop needs descriptors, which may have run out
        run.abort(error)


def _end_in_finalizer(session: Session, run: Run) -> None:
    """After a `break`, Python would swallow a Ctrl-C that came during the clean-up, so press it again."""
    try:
        session.end(run)
    except KeyboardInterrupt:
        threading.Timer(_FINALIZER_S, _thread.interrupt_main).start()


@contextlib.asynccontextmanager
async def running(session: Session, run: Run) -> AsyncIterator[Signal]:
    """Run on the caller's loop, and give the signal that tells of new output."""
    readable = run.output.readable = Signal()
    # A task of its own keeps our cancel scopes and exception groups away from the caller's code.
    task = asyncio.get_running_loop().create_task(run.execute(), name="streamflow")
    try:
        with run.context.counters.loop.watching():
            yield readable
    finally:
        await in_thread(lambda: session.end(run))
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task], timeout=1.0)


@contextlib.asynccontextmanager
async def open_epoch(session: Session) -> AsyncIterator[AsyncIterator[Any]]:
    require_asyncio("open()")
    if session.run is not None:
        await in_thread(session.end_older_run)
    async with contextlib.AsyncExitStack() as stack:
        reader = _AsyncReader(session, stack)
        await reader.begin()
        try:
            yield reader
        finally:
            reader.ended = True


class _AsyncReader:
    """Not a generator, so that a `wait_for` that gives up on one item does not end the epoch."""

    def __init__(self, session: Session, stack: contextlib.AsyncExitStack) -> None:
        self.ended = False
        self._session = session
        self._stack = stack

    async def begin(self) -> None:
        self._progress = self._session.progress
        self._again = self._progress.may_roll_over
        self._run = self._session.begin()
        self._readable = await self._stack.enter_async_context(running(self._session, self._run))

    def __aiter__(self) -> "_AsyncReader":
        return self

    async def __anext__(self) -> Any:
        while not self.ended:
            run = self._run
            ended = run.output.closed
            try:
                if (envelope := run.poll()) is not None:
                    item = run.deliver(envelope)
                    self._progress.cursor, self._again = envelope.end, False
                    return item
            except BaseException:
                self.ended = True
                raise
            if not ended:
                await self._readable.wait()
                continue
            _finish(run, self._progress)
            if self._again:
                await self._stack.aclose()
                await self.begin()
            else:
                self.ended = True
        raise StopAsyncIteration
