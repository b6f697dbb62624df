"""The user's own stages: `map` and `filter`."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from streamflow.engine.context import StageContext
from streamflow.engine.envelope import HOLE, VALUE, Envelope
from streamflow.engine.pipeline import Pipeline
from streamflow.engine.plan import Stage
from streamflow.engine.runtime.steps import ITEM_ERRORS, Apply, Operator, Step
from streamflow.engine.runtime.worker_step import Executor, Workers, WorkerStep, check_workers
from streamflow.engine.spec import Spec
from streamflow.engine.stats.counters import StageCounters
from streamflow.engine.workers.pool import Job
from streamflow.engine.workers.work import Task, Work
from streamflow.errors import UsageError
from streamflow.items import Batch, blank_like, copy_arrays, split_rows
from streamflow.stages.batch.collate import without_rows
from streamflow.stages.padding import OfferStandIn, in_place_of
from streamflow.stages.user.advice import offer_function_advice
from streamflow.stages.user.facts import keep_facts
from streamflow.stages.user.skipping import (
    AsyncSkippingWork,
    OnError,
    SkippingStep,
    SkippingWork,
    check_on_error,
    describe_skips,
)
from streamflow.video.request import ClipRequest

Function = Callable[[Any], Any]


def map(
    fn: Function,
    workers: Workers = 1,
    executor: Executor = "thread",
    ordered: bool = True,
    *,
    on_error: OnError = "raise",
    name: str | None = None,
) -> Pipeline:
    """Replace each item by `fn(item)`. `fn` may be `async`; `executor="inline"` runs a cheap one on the event loop.

    With `on_error="skip"` an item on which it raises is counted, logged and left out. A dataset's clip becomes padding.
    """
    return Pipeline(Map(fn, workers, executor, ordered, check_on_error(on_error), name=name))


def filter(
    fn: Function, workers: Workers = 1, executor: Executor = "thread", ordered: bool = True, *, name: str | None = None
) -> Pipeline:
    """Keep the items for which `fn(item)` is true. When sharded, the others become padding, so ranks stay in step."""
    return Pipeline(Filter(fn, workers, executor, ordered, name=name))


def is_async(fn: Any) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    forms = (fn, type(fn).__call__)
    return any(inspect.iscoroutinefunction(form) or inspect.isasyncgenfunction(form) for form in forms)


@dataclass(frozen=True, eq=False)
class FunctionStage(Stage):
    inline_keeps_order = True

    fn: Callable[..., Any]
    workers: Workers
    executor: Executor
    ordered: bool
    skips: bool = False

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(f"{self.kind}() takes a function, not a {type(self.fn).__name__}")
        check_workers(self.workers, self.executor)
        if self.awaited and self.executor not in ("thread", "inline"):
            raise UsageError("an async function runs on the event loop, so it takes no executor")

    @property
    def awaited(self) -> bool:
        return is_async(self.fn)

    @property
    def inline(self) -> bool:
        return self.executor == "inline" and not self.awaited

    def describe_order(self, spec: Spec) -> Spec:
        if self.ordered or (self.inline and self.inline_keeps_order):
            return spec
        if spec.slots:
            raise self.refuse("ordered=False would mix up the slots of streams()")
        return spec.without_order(f"{self.title!r} has ordered=False")

    def describe_errors(self, spec: Spec) -> Spec:
        return describe_skips(spec, self.title) if self.skips else spec

    def in_workers(self, context: StageContext, work: Work, step: type[WorkerStep] = WorkerStep) -> WorkerStep:
        options = {"workers": self.workers, "executor": self.executor, "ordered": self.ordered, "awaited": self.awaited}
        if self.skips:
            work = (AsyncSkippingWork if self.awaited else SkippingWork)(work, context.input)
        return step(context, work, **options)  # type: ignore[arg-type]


class FunctionWork(Work):
    runs_user_code = True

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.label = f"the function {getattr(fn, '__qualname__', type(fn).__qualname__)}"

    def run(self, task: Task) -> Any:
        return self.fn(task.value)


class Map(FunctionStage):
    kind = "map"

    def describe(self, spec: Spec) -> Spec:
        return self.describe_errors(self.describe_order(spec)).without_form()

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn, ordered=self.ordered)
        step: Step
        if self.inline and not self.skips:
            step = Apply(context.counters, self.fn)
        else:
            step = self.in_workers(context, FunctionWork(self.fn), SkippingStep if self.skips else WorkerStep)
        return [*keep_facts(context.input), step, *keep_facts(context.input)]


class Filter(FunctionStage):
    kind = "filter"

    def describe(self, spec: Spec) -> Spec:
        if spec.slots and not spec.batch:
            raise self.refuse("it would shift the slots of streams(). Leave the videos out of the dataset instead")
        spec = self.describe_order(spec)
        return spec.but(holes=True) if _keeps_places(spec) else spec.without_count(f"{self.title!r} drops items")

    def identity(self, output: Spec) -> dict[str, Any]:
        return {}

    def build(self, context: StageContext) -> list[Step]:
        offer_function_advice(context, self.fn, ordered=self.ordered)
        step = (
            _InlineFilter(context, self.fn)
            if self.inline
            else self.in_workers(context, FunctionWork(self.fn), _FilterStep)
        )
        steps = [step, *keep_facts(context.input, new_rng=True)]
        return [*steps, OfferStandIn(context)] if context.input.ranks > 1 else steps


def _keeps_places(spec: Spec) -> bool:
    return spec.ranks > 1 or spec.serving


def _reject(envelope: Envelope, spec: Spec) -> list[Envelope]:
    if not _keeps_places(spec):
        return []
    if not spec.serving:
        envelope.rejected = _copy_of(envelope)
        if envelope.members and _empty_batch(envelope, envelope.members):
            return [envelope]
    envelope.kind, envelope.frames, envelope.nbytes = HOLE, 0, 0
    if not isinstance(envelope.value, ClipRequest):
        envelope.value = in_place_of(envelope.value)
    return [envelope]


def _copy_of(envelope: Envelope) -> Envelope:
    twin = copy.copy(envelope)
    twin.members = envelope.members and [_copy_of(member) for member in envelope.members]
    return twin


def _empty_batch(batch: Envelope, members: list[Envelope]) -> bool:
    """Make every member a hole, and return whether the batch can say so. Later stages then see it like any other."""
    if isinstance(batch.value, Batch):
        batch.carry(copy_arrays(in_place_of(batch.value)))  # copied, since later stages may write to it
    else:
        with_rows = [member for member in members if not member.rowless]
        try:
            rows, empty = split_rows(batch.value, len(with_rows)), without_rows(batch.value, len(with_rows))
        except ValueError:
            return False
        batch.carry(empty)
        for member, row in zip(with_rows, rows, strict=True):
            member.value, member.rowless = blank_like(row), True
    for member in members:
        member.kind = HOLE
    return True


class _InlineFilter(Operator):
    stage: StageCounters

    def __init__(self, context: StageContext, fn: Function) -> None:
        super().__init__(context.counters)
        self._fn = fn
        self._spec = context.input

    def push(self, chunk: list[Envelope]) -> list[Envelope]:
        passed = []
        for envelope in chunk:
            try:
                kept = envelope.kind is not VALUE or envelope.stand_in or bool(self._fn(envelope.value))
            except ITEM_ERRORS as error:
                self.stage.errors += 1
                kept = bool(envelope.fail(error, self.stage.name))
            passed += [envelope] if kept else _reject(envelope, self._spec)
        return passed


class _FilterStep(WorkerStep):
    def _count_items(self, job: Job) -> int:
        assert job.outcome is not None
        try:
            job.outcome.value = bool(job.outcome.value)
        except Exception as error:
            self._fail(job.envelope, error, None)
            return 0
        job.frames, job.nbytes = job.envelope.frames, job.envelope.nbytes
        return int(job.outcome.value)

    def _hand_on(self, job: Job, chunk: list[Envelope]) -> bool:
        judged = job.envelope.kind is VALUE and not job.envelope.stand_in
        kept = not judged or (job.outcome is not None and job.outcome.value)
        chunk += [job.envelope] if kept else _reject(job.envelope, self._spec)
        return True
