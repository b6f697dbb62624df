"""Request and reply: stages without a source, fed by many tasks at once."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio.abc

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ERROR, HOLE, Envelope
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.reading import running
from streamflow.engine.runtime.run import Run
from streamflow.engine.runtime.signals import Signal, require_asyncio
from streamflow.engine.runtime.steps import Head, Step
from streamflow.engine.session import Session
from streamflow.engine.spec import Spec
from streamflow.errors import OverloadedError, StreamflowError, UsageError


@dataclass(eq=False)
class _Request:
    item: Any
    number: int
    arrival: float
    answer: "asyncio.Future[Any]"


class RequestSource(Stage):
    kind = "requests"
    is_source = True

    def describe(self, spec: Spec) -> Spec:
        return spec

    def build(self, context: StageContext) -> list[Step]:
        context.counters.role = "arrivals"
        return [_Inbox(context.counters)]


class _Inbox(Head):
    def __init__(self, *stages: Any) -> None:
        super().__init__(*stages)
        self.waiting: deque[Envelope] = deque()
        self.wake = Signal()

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self.wake = wake

    def take(self, most: int) -> list[Envelope]:
        chunk = [self.waiting.popleft() for _ in range(min(most, len(self.waiting)))]
        self.stages[0].count(chunk, 0.0)
        return chunk

    @property
    def ended(self) -> bool:
        return False


class _RequestServer:
    def __init__(self, run: Run, max_pending: int) -> None:
        inbox = run.segments[0].head
        assert isinstance(inbox, _Inbox)
        self._run = run
        self._inbox = inbox
        self._max_pending = max_pending
        self._pending: set[_Request] = set()
        self._loop = asyncio.get_running_loop()
        self._count = 0
        self._closed: BaseException | None = None

    async def infer(self, item: Any) -> Any:
        if self._closed is not None:
            raise StreamflowError("the stages are no longer served") from self._closed
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError("call this on the event loop that serves it, as with asyncio.run_coroutine_threadsafe")
        if len(self._pending) >= self._max_pending:
            self._inbox.stages[0].drops += 1
            raise OverloadedError(f"{self._max_pending} requests are waiting already: try again later")
        request = _Request(item, self._count, time.monotonic(), self._loop.create_future())
        self._count += 1
        envelope = self._send(request)
        self._pending.add(request)
        try:
            return await request.answer
        except asyncio.CancelledError:
            # One that has entered the stages keeps its place in the limit, since it still holds memory there.
            with contextlib.suppress(ValueError):
                self._inbox.waiting.remove(envelope)
                self._pending.discard(request)
            raise

    async def answer(self, readable: Signal) -> None:
        try:
            while True:
                while (envelope := self._run.poll()) is not None:
                    self._answer(envelope)
                await readable.wait()
        except Exception as error:
            self.close(error)

    def close(self, reason: BaseException) -> None:
        self._closed = self._closed or reason
        for request in list(self._pending):
            self._resolve(request, error=reason)

    def _send(self, request: _Request, *, alone: bool = False) -> Envelope:
        envelope = Envelope(None, request.number, request.arrival).carry(request.item)
        envelope.reply, envelope.alone = request, alone
        self._inbox.waiting.append(envelope)
        self._inbox.wake.set()
        return envelope

    def _answer(self, envelope: Envelope) -> None:
        for member in envelope.members or ():
            if member.rowless:  # a stage has skipped it
                self._resolve(member.reply)
        requests = [member.reply for member in envelope.members or [envelope] if not member.rowless]
        try:
            value = None if envelope.kind is HOLE else self._run.deliver(envelope)
            batch = self._run.plan.spec.batch if envelope.kind is not HOLE else None
            results = batch.split(value, len(requests)) if batch else [value] * len(requests)
        except BaseException as error:
            if len(requests) == 1 or envelope.kind is not ERROR:
                failure = error if isinstance(error, Exception) else StreamflowError(f"a stage raised {error!r}")
                for request in requests:
                    self._resolve(request, error=failure)
            else:  # nothing says which request spoiled the batch, so each goes again by itself
                for request in requests:
                    if request.answer.done():
                        self._pending.discard(request)
                    else:
                        self._send(request, alone=True)
            return
        for request, result in zip(requests, results, strict=True):
            self._resolve(request, result)

    def _resolve(self, request: _Request, result: Any = None, *, error: BaseException | None = None) -> None:
        self._pending.discard(request)
        if request.answer.done():
            return
        if error is None:
            request.answer.set_result(result)
        else:
            request.answer.set_exception(error)


@contextlib.asynccontextmanager
async def serve(session: Session, max_pending: int) -> AsyncIterator[Callable[[Any], Awaitable[Any]]]:
    require_asyncio("serve()")
    if session.run is not None:
        raise UsageError("these stages are being served already: share the one `infer`, or build them again")
    run = session.begin(RequestSource())
    server = _RequestServer(run, max_pending)
    async with running(session, run) as readable:
        answering = asyncio.get_running_loop().create_task(server.answer(readable), name="streamflow")
        try:
            yield server.infer
        finally:
            server.close(StreamflowError("serve() ended before this request was answered"))
            answering.cancel()
