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
    results: list[Any] | None = None  # of its parts, if a stage has split it
    missing: int = 0


@dataclass(frozen=True)
class Ticket:
    """An envelope's `reply`: which request, or which part of one, its item answers."""

    request: _Request
    part: int | None = None
    retried: tuple[int, ...] | None = None  # the only parts that are still to be made

    @property
    def wanted(self) -> bool:
        return not self.request.answer.done()

    def split(self, count: int) -> list["Ticket"]:
        """Return a ticket for each part to make. The answer is then the list of all parts' results."""
        request = self.request
        if request.results is None:
            request.results, request.missing = [None] * count, count
        elif len(request.results) != count and self.wanted:
            request.answer.set_exception(StreamflowError("the request's item changed while it was worked on"))
        return [Ticket(request, part) for part in self.retried or range(count)]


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
        envelope = self._send(Ticket(request))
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

    def _send(self, ticket: Ticket, *, alone: bool = False) -> Envelope:
        envelope = Envelope(None, ticket.request.number, ticket.request.arrival).carry(ticket.request.item)
        envelope.reply, envelope.alone = ticket, alone
        self._inbox.waiting.append(envelope)
        self._inbox.wake.set()
        return envelope

    def _answer(self, envelope: Envelope) -> None:
        for member in envelope.members or ():
            if member.rowless:  # a stage has skipped it
                self._fill(member.reply, None)
        tickets = [member.reply for member in envelope.members or [envelope] if not member.rowless]
        try:
            value = None if envelope.kind is HOLE else self._run.deliver(envelope)
            batch = self._run.plan.spec.batch if envelope.kind is not HOLE else None
            results = batch.split(value, len(tickets)) if batch else [value] * len(tickets)
        except BaseException as error:
            if len(tickets) == 1 or envelope.kind is not ERROR:
                failure = error if isinstance(error, Exception) else StreamflowError(f"a stage raised {error!r}")
                for ticket in tickets:
                    self._resolve(ticket.request, error=failure)
            else:
                self._retry(tickets)
            return
        for ticket, result in zip(tickets, results, strict=True):
            self._fill(ticket, result)

    def _retry(self, tickets: list[Ticket]) -> None:
        """Nothing says which item spoiled the batch, so each goes again by itself."""
        for request in dict.fromkeys(ticket.request for ticket in tickets):
            parts = sorted(ticket.part for ticket in tickets if ticket.request is request and ticket.part is not None)
            if request.answer.done():
                self._pending.discard(request)
            else:
                self._send(Ticket(request, retried=tuple(parts) or None), alone=True)

    def _fill(self, ticket: Ticket, result: Any) -> None:
        request = ticket.request
        if ticket.part is None or request.results is None or not ticket.wanted:
            return self._resolve(request, result)
        request.results[ticket.part] = result
        request.missing -= 1
        if not request.missing:
            self._resolve(request, request.results)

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
