"""Request and reply: stages without a source, fed by many tasks at once."""

import asyncio
import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio.abc

from streamflow.engine.admission import Forecast
from streamflow.engine.context import StageContext
from streamflow.engine.envelope import ERROR, HOLE, Envelope, Sample
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.reading import running
from streamflow.engine.runtime.run import Run
from streamflow.engine.runtime.signals import Signal, require_asyncio
from streamflow.engine.runtime.steps import Head, Step
from streamflow.engine.session import Session
from streamflow.engine.spec import Spec
from streamflow.engine.stats.advice import Advice, Cause, give
from streamflow.engine.stats.evidence import NEGLIGIBLE_LOSS
from streamflow.engine.stats.figures import PipelineFigures, StageStats
from streamflow.errors import OverloadedError, StreamflowError, UsageError


@dataclass(eq=False)
class _Request:
    item: Any
    number: int
    arrival: float
    deadline: float
    answer: "asyncio.Future[Any]"
    entered: float = 0.0  # the stages
    ahead: int | None = None  # the requests that were under way then
    results: list[Any] | None = None  # of its parts, if a stage has split it
    missing: int = 0


@dataclass(frozen=True)
class Ticket:
    """A sample's `reply`: which request, or which part of one, its item answers."""

    request: _Request
    part: int | None = None
    retried: tuple[int, ...] | None = None  # the only parts that are still to be made

    @property
    def wanted(self) -> bool:
        """Whether its caller still waits. Any thread may ask."""
        return not self.request.answer.done() and time.monotonic() < self.request.deadline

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
        self.under_way: set[_Request] = set()  # that have left it, and whose callers still wait
        self.limit = math.inf  # of those
        self.patience_s = 0.0  # the longest that a caller waited before giving up, since all were last answered
        self.wake = Signal()

    def start(self, wake: Signal, tasks: anyio.abc.TaskGroup) -> None:
        self.wake = wake

    def take(self, most: int) -> list[Envelope]:
        chunk: list[Envelope] = []
        while self.waiting and len(chunk) < most:
            newest = self._newest_goes_first()
            request = self.waiting[-1 if newest else 0].sample.reply.request
            if len(self.under_way) >= self.limit and request not in self.under_way:
                break
            chunk.append(self.waiting.pop() if newest else self.waiting.popleft())
            if request.ahead is None:
                request.ahead, request.entered = len(self.under_way), time.monotonic()
            if not request.answer.done():
                self.under_way.add(request)
        self.stages[0].count(chunk, 0.0)
        return chunk

    def _newest_goes_first(self) -> bool:
        """If not all can go, the newest has the best chance to be answered before its caller gives up.

        A caller who has waited far longer than any who gave up may never do so, and must not be passed for ever.
        """
        crowded = len(self.under_way) + len(self.waiting) > self.limit
        return crowded and time.monotonic() - self.waiting[0].sample.reply.request.arrival < 2 * self.patience_s

    @property
    def ended(self) -> bool:
        return False


class _RequestServer:
    def __init__(self, run: Run, max_pending: int, timeout_s: float | None) -> None:
        inbox = run.segments[0].head
        assert isinstance(inbox, _Inbox)
        self._run = run
        self._inbox = inbox
        self._counters = inbox.stages[0]
        self._counters.advice = functools.partial(_advise_on_bursts, max_pending)
        self._max_pending = max_pending
        self._timeout_s = timeout_s
        self._forecast = Forecast()
        self._pending: set[_Request] = set()
        self._loop = asyncio.get_running_loop()
        self._count = 0
        self._closed: BaseException | None = None

    async def infer(self, item: Any) -> Any:
        if self._closed is not None:
            raise StreamflowError("the stages are no longer served") from self._closed
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError("call this on the event loop that serves it, as with asyncio.run_coroutine_threadsafe")
        if refusal := self._refusal():
            self._counters.drops += 1
            raise OverloadedError(f"{refusal}: try again later")
        now = time.monotonic()
        request = _Request(item, self._count, now, now + (self._timeout_s or math.inf), self._loop.create_future())
        self._count += 1
        envelope = self._send(Ticket(request))
        self._pending.add(request)
        timer = self._loop.call_later(self._timeout_s, self._expire, request) if self._timeout_s else None
        try:
            return await request.answer
        except asyncio.CancelledError:
            self._counters.tallies["cancelled"] += 1
            self._inbox.patience_s = max(self._inbox.patience_s, time.monotonic() - now)
            raise
        finally:
            if timer:
                timer.cancel()
            self._leave(request, envelope)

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

    def _refusal(self) -> str | None:
        if len(self._pending) >= self._max_pending:
            return f"{self._max_pending} requests are waiting already"
        ahead = len(self._inbox.under_way) + len(self._inbox.waiting)
        if self._timeout_s and ahead >= self._forecast.places(self._timeout_s, self._width()):
            self._counters.tallies["too_late"] += 1
            return f"with {ahead} requests ahead of it, this one would not be answered in {self._timeout_s:g} s"
        return None

    def _width(self) -> int:
        """Return how many requests the busiest stage can work on at once."""
        segments = [segment for segment in self._run.segments if segment.stages]
        busiest = max(segments, key=lambda each: sum(stage.busy_s for stage in each.stages) / each.head.workers)
        return busiest.head.workers * max(segment.head.gathered for segment in segments)

    def _leave(self, request: _Request, envelope: Envelope) -> None:
        """Learn from a request whose caller waits no more."""
        inbox, answer = self._inbox, request.answer
        inbox.under_way.discard(request)
        if request.ahead is None:  # one that has entered the stages keeps its place, since it still holds memory there
            inbox.waiting.remove(envelope)
            self._pending.discard(request)
        elif answer.done() and not answer.cancelled() and isinstance(error := answer.exception(), TimeoutError | None):
            self._forecast.note(time.monotonic() - request.entered, request.ahead, self._width(), answered=not error)
        if not inbox.under_way and not inbox.waiting:
            inbox.patience_s = 0.0
        inbox.limit = math.inf
        if inbox.patience_s:
            # Callers who time out by themselves set no deadline to refuse by, so the rest wait here instead.
            inbox.limit = max(2 * self._width(), self._forecast.places(inbox.patience_s / 2, self._width()))
        if inbox.waiting:
            inbox.wake.set()

    def _expire(self, request: _Request) -> None:
        if not request.answer.done():
            self._counters.timeouts += 1
            request.answer.set_exception(TimeoutError(f"the request was not answered in {self._timeout_s:g} s"))

    def _send(self, ticket: Ticket, *, alone: bool = False) -> Envelope:
        sample = Sample(reply=ticket, alone=alone)
        envelope = Envelope(None, ticket.request.number, ticket.request.arrival, sample).carry(ticket.request.item)
        self._inbox.waiting.append(envelope)
        self._inbox.wake.set()
        return envelope

    def _answer(self, envelope: Envelope) -> None:
        for member in envelope.members or ():
            if member.kind is HOLE:  # a stage has skipped it
                self._fill(member.sample.reply, None)
        tickets = [member.sample.reply for member in (envelope.rows if envelope.members else [envelope])]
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
        if time.monotonic() >= request.deadline:  # its timer has yet to ring, and the stages may have passed it over
            self._expire(request)
        if request.answer.done():
            return
        if error is None:
            request.answer.set_result(result)
        else:
            request.answer.set_exception(error)


def _advise_on_bursts(max_pending: int, stage: StageStats, stats: PipelineFigures) -> Advice | None:
    if stats.drop_share <= NEGLIGIBLE_LOSS:
        return None
    more_room = give(stage.name, max_pending=4 * max_pending)
    return Advice(Cause.BURSTS, stage.name, () if stage.tallies.get("too_late") else (more_room,))


@contextlib.asynccontextmanager
async def serve(
    session: Session, max_pending: int, timeout_s: float | None
) -> AsyncIterator[Callable[[Any], Awaitable[Any]]]:
    require_asyncio("serve()")
    if session.run is not None:
        raise UsageError("these stages are being served already: share the one `infer`, or build them again")
    run = session.begin(RequestSource())
    server = _RequestServer(run, max_pending, timeout_s)
    async with running(session, run) as readable:
        answering = asyncio.get_running_loop().create_task(server.answer(readable), name="streamflow")
        try:
            yield server.infer
        finally:
            server.close(StreamflowError("serve() ended before this request was answered"))
            answering.cancel()
