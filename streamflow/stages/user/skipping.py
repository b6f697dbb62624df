"""`on_error="skip"`: an item on which the user's code raises is counted, logged and left out, and nothing else is."""

import contextlib
import logging
import time
import traceback
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, PADDING, VALUE, Envelope
from streamflow.engine.runtime.worker_step import WorkerStep
from streamflow.engine.spec import Spec
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Outcome, Task, Work
from streamflow.errors import WorkerError, check_choice, redact
from streamflow.items import Batch, Clip, copy_arrays
from streamflow.stages.padding import make_hole
from streamflow.stages.user.rows import take_rows
from streamflow.video.request import ClipRequest

OnError = Literal["raise", "skip"]

_QUIET_S = 60.0  # between two reports of one fault
_MOST_FAULTS = 16  # that are told apart

_log = logging.getLogger("streamflow")


def check_on_error(on_error: OnError) -> bool:
    """Return whether to skip."""
    check_choice("on_error", on_error, ("raise", "skip"))
    return on_error == "skip"


def describe_skips(spec: Spec, title: str) -> Spec:
    """Return the spec of these items once some have been skipped."""
    return spec.but(holes=True) if _keeps_places(spec) else spec.without_count(f"{title!r} may skip items")


def _keeps_places(spec: Spec) -> bool:
    """A dataset's clips become padding, as in `decode`. Other items go, unless something relies on their places."""
    of_videos = spec.decoded or spec.item in (ClipRequest, Clip, Batch)
    return spec.ranks > 1 or spec.serving or bool(spec.slots) or (of_videos and spec.count is not None)


class Fault(NamedTuple):
    """An error as text, which can leave any process and holds no frames."""

    kind: str  # the name of its type
    place: str  # where it was raised
    report: str

    @classmethod
    def of(cls, error: BaseException, item: Any = None) -> "Fault":
        places = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        paths = item.paths if isinstance(item, Batch) else [item.path] if isinstance(item, Clip | ClipRequest) else []
        subject = f"It was of {', '.join(map(repr, dict.fromkeys(paths)))}.\n" if paths else ""
        report = redact(subject + "".join(traceback.format_exception(error)).rstrip())
        return cls(type(error).__name__, "".join(places[-1:]), report)


@dataclass
class Spoiled:
    """Stands for a result when the item, or some rows of the batch, raised."""

    faults: dict[int | None, Fault]  # by row. None is the whole item
    result: Any = None  # of the other rows
    padded: bool = False  # the result has blank rows in the place of the bad ones
    timed_out: bool = False

    def __measure__(self, measure: Callable[[Any], tuple[int, int]]) -> tuple[int, int]:
        return measure(self.result)


# Yields each task to try, and is sent its result or thrown its error. So it serves plain and async functions alike.
_Attempts = Generator[Task, Any, Any]


class SkippingWork(Work):
    """Does other work. If that raises on a batch, each row is tried alone, and then the good ones together."""

    def __init__(self, inner: Work, spec: Spec) -> None:
        self.label, self.runs_user_code = inner.label, inner.runs_user_code
        self.always_returns, self.stateful = inner.always_returns, inner.stateful
        self._inner = inner
        self._pads = _keeps_places(spec) and not spec.serving
        self._slots = bool(spec.slots) and spec.batch is not None and spec.batch.members.batch is None

    def run(self, task: Task) -> Any:
        attempts = self._attempts(task)
        try:
            attempt = next(attempts)
            while True:
                try:
                    result = self._inner.run(attempt)
                except Exception as error:
                    attempt = attempts.throw(_as_ordinary(error))
                else:
                    attempt = attempts.send(result)
        except StopIteration as end:
            return end.value

    def after_crash(self, task: Task, error: WorkerError) -> Outcome | None:
        # The state of other cameras has died with the process, so that can't be confined to one item.
        return None if self.stateful else Outcome(Spoiled({None: Fault.of(error, task.value)}))

    def _attempts(self, task: Task) -> _Attempts:
        batch, count = task.value, task.rows or 1
        try:
            # The function may change its input before it raises, and the rows must be tried again as they were.
            return (yield task._replace(value=copy_arrays(batch)) if count > 1 else task)
        except Exception as error:
            whole = Spoiled({None: Fault.of(error, batch)})
        if count > 1:
            with contextlib.suppress(Exception):  # it has no rows to take, or the good ones fail together
                return (yield from self._without_bad_rows(batch, count)) or whole
        return whole

    def _without_bad_rows(self, batch: Any, count: int) -> _Attempts:
        faults: dict[int | None, Fault] = {}
        for row in range(count):
            alone = take_rows(batch, [row], count)
            try:
                yield Task(alone, rows=1)
            except Exception as error:
                faults[row] = Fault.of(error, alone)
        if not (good := [row for row in range(count) if row not in faults]):
            return None
        if faults and self._slots:  # rows must keep their slots, which only clips can do
            if not isinstance(batch, Batch):
                return None
            padded = _in_their_places(take_rows(batch, good, count), good, batch, count)
            return Spoiled(faults, (yield Task(padded, rows=count)), padded=True)
        result = yield Task(take_rows(batch, good, count), rows=len(good))
        if faults and self._pads and isinstance(result, Batch) and len(result) == len(good):
            return Spoiled(faults, _in_their_places(result, good, batch, count), padded=True)
        return Spoiled(faults, result)


class AsyncSkippingWork(SkippingWork):
    async def run(self, task: Task) -> Any:
        attempts = self._attempts(task)
        try:
            attempt = next(attempts)
            while True:
                try:
                    result = await self._inner.run(attempt)
                except Exception as error:
                    attempt = attempts.throw(_as_ordinary(error))
                else:
                    attempt = attempts.send(result)
        except StopIteration as end:
            return end.value


def _as_ordinary(error: Exception) -> Exception:
    """A `StopIteration` that is thrown into a generator would pass for its end."""
    if not isinstance(error, StopIteration):
        return error
    ordinary = RuntimeError("the stage raised StopIteration").with_traceback(error.__traceback__)
    ordinary.__cause__ = error
    return ordinary


def _in_their_places(result: Batch, good: list[int], batch: Any, count: int) -> Any:
    padded = take_rows(result, [good.index(row) if row in good else None for row in range(count)], len(good))
    if isinstance(batch, Batch) and result.paths == [batch.paths[row] for row in good]:
        # A recurrent model must still learn that a slot's video has changed.
        padded.paths, padded.video_ids = batch.paths, batch.video_ids
        padded.first, padded.last = batch.first, batch.last
    return padded


class FaultLog:
    """Logs each kind of fault when it first appears, and then once a minute with a count."""

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._known: dict[str, tuple[float, int]] = {}  # when it was last logged, and how often it has come since

    def note(self, fault: Fault, what: str) -> None:
        origin = f"{fault.kind} {fault.place}"
        if origin not in self._known and len(self._known) >= _MOST_FAULTS:
            origin = "any other"
        now = time.monotonic()
        logged_at, unreported = self._known.get(origin, (None, 0))
        if logged_at is not None and now - logged_at < _QUIET_S:
            self._known[origin] = logged_at, unreported + 1
            return
        self._known[origin] = now, 0
        more = f", and {unreported} more like it since the last report" if unreported else ""
        _log.warning("Stage %r %s%s. %s", self._stage, what, more, fault.report)


class SkippingStep(WorkerStep):
    """Leaves out or pads what a `SkippingWork` says has failed."""

    def __init__(self, context: StageContext, *args: Any, **options: Any) -> None:
        super().__init__(context, *args, **options)
        self._keeps_places = _keeps_places(context.input)
        self._faults = context.run.resources.keep(f"faults of {context.name}", lambda: FaultLog(context.name))

    def _count_items(self, job: Job) -> int:
        assert job.outcome is not None
        return int(type(spoiled := job.outcome.value) is not Spoiled or None not in spoiled.faults)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        envelope, outcome = job.envelope, job.outcome
        if outcome is None or envelope.kind is not VALUE or type(spoiled := outcome.value) is not Spoiled:
            return super()._hand_on(job, chunk)
        if None not in spoiled.faults:
            self._skip_rows(envelope, spoiled)
            outcome.value = spoiled.result
            return super()._hand_on(job, chunk)
        self.stages[0].timeouts += spoiled.timed_out
        for each in envelope.members or [envelope]:
            self._note_skip(each, spoiled.faults[None])
        if self._keeps_places:
            chunk.append(make_hole(envelope))
        return True

    def _skip_rows(self, batch: Envelope, spoiled: Spoiled) -> None:
        for row, member in enumerate(batch.rows):
            if row in spoiled.faults:
                self._note_skip(member, spoiled.faults[row])
                member.kind = PADDING if spoiled.padded else HOLE
        receipts = [receipt for member in batch.rows for receipt in member.sample.receipts]
        batch.sample = batch.sample._replace(receipts=tuple(receipts))

    def _note_skip(self, envelope: Envelope, fault: Fault) -> None:
        if envelope.kind is VALUE:  # padding that fails is no loss
            self.stages[0].skips += 1
            self.stages[0].last_error = fault.kind
            self._faults.note(fault, f"skipped item {envelope.position}")
